"""Finds the values that a rule's name means in a row. Pure."""

from collections.abc import Iterable, Iterator
from typing import Any

from sidecar.plugin import RowsRefused, fold_name

Match = tuple[str, str]
"""A key that a path names or leads into, and what is left of the path."""


class FieldFinder:
    """For one request, whose objects mostly have the same keys."""

    def __init__(self) -> None:
        self._matches: dict[tuple[str, ...], list[Match]] = {}

    def inside(self, outer: dict[str, Any], key: str, path: str) -> Iterator[tuple[dict[str, Any], str]]:
        """Each object and key that `path` names in `outer[key]`."""
        for inner in _objects(outer[key], key):
            if (matches := self._matches.get(layout := (path, *inner))) is None:
                matches = self._matches[layout] = list(match(inner, path))
            for name, rest in matches:
                yield from self.inside(inner, name, rest) if rest else [(inner, name)]


def match(keys: Iterable[str], path: str) -> Iterator[Match]:
    """For a folded `path`: `a.b` is the key `a.b`, and `b` inside `a`."""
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
