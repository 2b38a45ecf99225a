"""Finds the values that a rule's name means in a row. Pure."""

from collections.abc import Iterator
from functools import lru_cache
from typing import Any

from sidecar.plugin import RowsRefused, fold_name

_fold_short = lru_cache(4096)(fold_name)


def fold(name: str) -> str:
    """`fold_name`, remembered, since the same few keys come back in every row."""
    return _fold_short(name) if len(name) <= 256 else name


def find(row: dict[str, Any], path: str) -> Iterator[tuple[dict[str, Any], str]]:
    """Each object and key that the folded `path` names. `a.b` is the key `a.b`, and also `b` inside `a`."""
    for key in list(row):
        name = fold(key)
        if name == path or (name.startswith(path) and name[len(path)] == "."):
            yield row, key
        elif path.startswith(name) and path[len(name)] == ".":
            for inner in _objects(row[key], key):
                yield from find(inner, path[len(name) + 1 :])


def _objects(value: Any, key: str) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _objects(item, key)
    elif value is not None and value != "":
        # ClickHouse also reads an object from text, or a tuple from an array, where no name can be found.
        raise RowsRefused(f"transform has a rule for a field inside {key}: send that as a JSON object")
