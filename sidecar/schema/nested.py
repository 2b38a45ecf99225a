"""Columns with dots in their names, as which ClickHouse stores the parts of a Nested column."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence

from sidecar.formats.json_values import Object, Value, load, quote
from sidecar.model import Column
from sidecar.schema.names import Names
from sidecar.schema.types import family_of
from sidecar.schema.values import Mismatch, shorten
from sidecar.sql.calls import split_call, split_label


class NestedColumns:
    """`it Nested(sku String, qty UInt8)` is the arrays `it.sku` and `it.qty`, which must be equally long."""

    def __init__(self, columns: Sequence[Column]) -> None:
        self._arrays: defaultdict[str, dict[str, Column]] = defaultdict(dict)
        parents = []
        for column in columns:
            parents += [column.name[: dot.start()] for dot in re.finditer(r"(?<=.)\.(?=.)", column.name)]
            parent, _, part = column.name.partition(".")
            if parent and part and family_of(column.type, keep_nullable=True)[0] == "Array":
                self._arrays[parent][part] = column
        self._parents = Names(parents)
        self._parts = {parent: Names(parts) for parent, parts in self._arrays.items()}
        self._groups = [list(parts.values()) for parts in self._arrays.values() if len(parts) > 1]

    @property
    def groups(self) -> list[list[str]]:
        """The names of the arrays that must be equally long."""
        return [[column.name for column in group] for group in self._groups]

    def parent(self, key: str, value: Value) -> str | None:
        """The name before a dot that the key means: that of a Nested column, or of any with an object."""
        found = self._parents.matches(key)
        return found[0] if found and (found[0] in self._arrays or isinstance(value, Object)) else None

    def spread(self, parent: str, value: Value) -> Iterator[tuple[str, Value]]:
        """The columns' own keys and values, from an object of them or from an array of objects."""
        if isinstance(value, Object):
            yield from ((f"{parent}.{key}", part) for key, part in value)
            return
        parts = self._arrays[parent]
        if not isinstance(value, list):
            raise Mismatch(value, "an array of objects", _keys(parent, parts))
        elements = [self._element(parent, element, place) for place, element in enumerate(value, 1)]
        # A part with a default is left to it, unless some element has a value for it.
        plain = [name for name, column in parts.items() if not (elements and column.default_kind)]
        for name in dict.fromkeys([*plain, *(name for element in elements for name in element)]):
            lacking = next((place for place, element in enumerate(elements) if name not in element), None)
            if lacking is not None and name in parts and not _holds_nulls(parts[name]):
                expected, remedy = f"an object with the key {quote(name)}", "give it in every element"
                raise Mismatch(value[lacking], expected, remedy).under(lacking + 1)
            yield f"{parent}.{name}", [element.get(name) for element in elements]

    def check_lengths(self, row: str) -> None:
        """An array that is left out is empty, unless it has a default, whose length is not known here."""
        pairs = load(row) if self._groups else ()
        values = dict(pairs) if isinstance(pairs, Object) else {}
        for group in self._groups:
            lengths = {
                column.name: len(value) if isinstance(value := values.get(column.name), list) else 0
                for column in group
                if column.name in values or not column.default_kind
            }
            if len(set(lengths.values())) > 1:
                short, long = min(lengths, key=lengths.__getitem__), max(lengths, key=lengths.__getitem__)
                raise UnevenArrays(
                    short,
                    values.get(short, []),
                    f"an array as long as {quote(long)}, which has {lengths[long]}",
                    "the arrays of a Nested column must have the same length",
                )

    def _element(self, parent: str, element: Value, place: int) -> dict[str, Value]:
        parts = self._arrays[parent]
        if isinstance(element, list) and len(element) == len(parts):
            return dict(zip(parts, element, strict=True))
        if not isinstance(element, Object):
            raise Mismatch(element, "an object", _keys(parent, parts)).under(place)
        found: dict[str, Value] = {}
        for key, part in element:
            name = names[0] if len(names := self._parts[parent].matches(key)) == 1 else key
            if name in found:
                remedy = f"the key {shorten(quote(key))} is repeated, so give it once"
                raise Mismatch(element, "each key once", remedy).under(place)
            found[name] = part
        return found


class UnevenArrays(Mismatch):
    def __init__(self, column: str, value: Value, expected: str, remedy: str) -> None:
        super().__init__(value, expected, remedy)
        self.column = column


def part_names(column: Column) -> list[str]:
    """The dotted names of the parts of a Tuple, or of a Nested column that was not flattened."""
    family, elements = split_call(column.type)
    labels = [split_label(element)[0] for element in elements] if family in ("Nested", "Tuple") else []
    return [f"{column.name}.{label}" for label in labels if label]


def _holds_nulls(column: Column) -> bool:
    _, (item,) = family_of(column.type)
    return family_of(item, keep_nullable=True)[0] in ("Nullable", "Variant")


def _keys(parent: str, parts: Mapping[str, Column]) -> str:
    columns = shorten(", ".join(quote(f"{parent}.{part}") for part in parts), 200)
    return f"or send its arrays {columns}"
