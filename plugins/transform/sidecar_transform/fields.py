"""Finds the values that a rule's name means in a row. Pure."""

from collections.abc import Iterable, Iterator
from typing import Any

from sidecar.plugin import RowsRefused, fold_name


class FieldFinder:
    """For one request, whose rows mostly have the same keys."""

    def __init__(self) -> None:
        self._matches: dict[tuple[str, ...], list[tuple[str, str]]] = {}

    def find(self, row: dict[str, Any], path: str) -> Iterator[tuple[dict[str, Any], str]]:
        """Each object and key that the folded `path` names: `a.b` is the key `a.b`, and `b` inside `a`."""
        if (matches := self._matches.get(layout := (path, *row))) is None:
            matches = self._matches[layout] = list(_match(row, path))
        for key, rest in matches:
            if not rest:
                yield row, key
                continue
            for inner in _objects(row[key], key):
                yield from self.find(inner, rest)


def _match(keys: Iterable[str], path: str) -> Iterator[tuple[str, str]]:
    """The keys that `path` names or leads into, each with what is left of it."""
    for key in keys:
        name = fold_name(key)
        if name == path or name.startswith(f"{path}."):
            yield key, ""
        elif path.startswith(f"{name}."):
            yield key, path[len(name) + 1 :]


def _objects(value: Any, key: str) -> Iterator[dict[str, Any]]:
    if isinstance(value, dict):
        yield value
    elif isinstance(value, list):
        for item in value:
            yield from _objects(item, key)
    elif value is not None and value != "":
        # ClickHouse also reads an object from text, or a tuple from an array, where no name can be found.
        raise RowsRefused(f"transform has a rule for a field inside {key}: send that as a JSON object")
