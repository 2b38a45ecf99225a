"""Native: blocks of columns. A block is verified by walking every column to its end."""

import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from io import BytesIO
from typing import NamedTuple

from sidecar.formats.base import Format, Framed, FramingError, NotBufferable
from sidecar.sql import split_call, split_label

MAX_TYPE_DEPTH = 32
MAX_TYPE_BYTES = 64 * 1024

_WIDTHS = {
    name: width
    for width, names in {
        1: "Int8 UInt8 Bool Enum8 Nothing",
        2: "Int16 UInt16 Date Enum16 BFloat16",
        4: "Int32 UInt32 Float32 Date32 DateTime Time IPv4 Decimal32",
        8: "Int64 UInt64 Float64 DateTime64 Time64 Decimal64",
        16: "Int128 UInt128 UUID IPv6 Decimal128 Point",
        32: "Int256 UInt256 Decimal256",
    }.items()
    for name in names.split()
}
_GEO_DEPTHS = {"Ring": 1, "LineString": 1, "Polygon": 2, "MultiLineString": 2, "MultiPolygon": 3}
_HAS_OWN_KEYS = 1 << 9
_NEW_DICTIONARY = 1 << 10


class Unverifiable(NotBufferable):
    """A body that may be sound, but whose end cannot be found, such as one with a JSON column."""

    def __init__(self, what: str) -> None:
        super().__init__("native", f"the blocks cannot be verified: {what}")


class _ColumnLayout(NamedTuple):
    """How a type's values lie in a block."""

    kind: str
    width: int = 0
    parts: tuple["_ColumnLayout", ...] = ()


class Native(Format):
    """Splits into blocks, not rows, so one bad value makes a dead letter of its whole block."""

    merges = True

    def frame(self, body: bytes) -> Framed:
        out, total = BytesIO(), 0
        for block, rows in _blocks(body):
            if rows:
                out.write(block)
                total += rows
        return Framed(out.getvalue(), total)

    def split(self, data: bytes) -> list[bytes]:
        return [block for block, _ in _blocks(data)]

    def count(self, piece: bytes) -> int:
        reader = _BlockReader(piece)
        reader.varint()
        return reader.varint()


def _blocks(body: bytes) -> Iterator[tuple[bytes, int]]:
    reader = _BlockReader(body)
    while (start := reader.position) < len(body):
        try:
            rows = reader.block()
        except IndexError:
            raise FramingError(f"the Native block at byte {start} is cut short, or is not Native") from None
        yield body[start : reader.position], rows


class _BlockReader:
    """Raises IndexError at the end of the body."""

    def __init__(self, body: bytes) -> None:
        self.body = body
        self.position = 0

    def block(self) -> int:
        columns, rows = self.varint(), self.varint()
        if not columns and (rows or self.position < len(self.body)):
            raise Unverifiable("ClickHouse stops reading at a block without columns")
        for _ in range(columns):
            self._skip(self.varint())
            name = self.body[self._skip(self.varint()) : self.position]
            if len(name) > MAX_TYPE_BYTES:
                raise Unverifiable(f"a type is longer than {MAX_TYPE_BYTES} bytes")
            try:
                layout = _layout_of(name.decode(errors="replace"))
            except ValueError:
                raise Unverifiable("the name of a tuple's element is not UTF-8") from None
            if rows:
                self._prefix(layout)
                self._column(layout, rows)
        return rows

    def varint(self) -> int:
        value = 0
        for shift in range(0, 63, 7):
            byte = self.body[self._skip(1)]
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise IndexError

    def _skip(self, size: int) -> int:
        start = self.position
        self.position += size
        if self.position > len(self.body):
            raise IndexError
        return start

    def _uint64(self) -> int:
        return int(struct.unpack_from("<Q", self.body, self._skip(8))[0])

    def _prefix(self, layout: _ColumnLayout) -> None:
        """The versions of all dictionaries in a column come before any of its data."""
        if layout.kind == "dictionary" and self._uint64() != 1:
            raise Unverifiable("a LowCardinality column has an unknown version")
        for part in layout.parts:
            self._prefix(part)

    def _column(self, layout: _ColumnLayout, rows: int) -> None:
        if not rows:
            return
        if layout.kind == "string":
            self._strings(rows)
        elif layout.kind == "dictionary":
            self._dictionary(layout.parts[0], rows)
        else:
            self._skip(layout.width * rows)
            if layout.kind == "array":
                self.position -= 8  # The last offset is the number of elements.
                rows = self._uint64()
            for part in layout.parts:
                self._column(part, rows)

    def _strings(self, rows: int) -> None:
        body, position = self.body, self.position
        for _ in range(rows):
            size = body[position]
            if size < 0x80:
                position += size + 1
            else:
                self.position = position
                self._skip(self.varint())
                position = self.position
        self._skip(position - self.position)

    def _dictionary(self, keys: _ColumnLayout, rows: int) -> None:
        index_type = (self._uint64() & ~_NEW_DICTIONARY) ^ _HAS_OWN_KEYS
        if index_type > 3:
            raise Unverifiable("a LowCardinality column does not hold its own dictionary")
        self._column(keys, self._uint64())
        if self._uint64() != rows:
            raise Unverifiable("a LowCardinality column is not in one piece")
        self._skip(rows << index_type)


@lru_cache(maxsize=256)
def _layout_of(name: str, depth: int = 0) -> _ColumnLayout:
    if depth > MAX_TYPE_DEPTH or not re.fullmatch(r"(?as)\s*+\w++(?:\(.*\))?\s*+", name):
        raise Unverifiable(f"type {name[:80]!r}")
    family, arguments = split_call(name)
    size = int(arguments[0]) if arguments and re.fullmatch(r"[0-9]{1,9}", arguments[0]) else 0
    match family, arguments:
        case _ if family in _WIDTHS:
            return _ColumnLayout("fixed", _WIDTHS[family])
        case "String", []:
            return _ColumnLayout("string")
        case "FixedString", [_] if size:
            return _ColumnLayout("fixed", size)
        case "Decimal", _ if size:
            return _ColumnLayout("fixed", 4 if size <= 9 else 8 if size <= 18 else 16 if size <= 38 else 32)
        case "Nullable", [inner]:
            return _ColumnLayout("nullable", 1, (_layout_of(inner, depth + 1),))
        case ("Array", [_]) | ("Map", [_, _]):
            return _ColumnLayout("array", 8, tuple(_layout_of(inner, depth + 1) for inner in arguments))
        case "Tuple" | "Nested", [_, *_]:
            parts = tuple(_layout_of(split_label(inner)[1], depth + 1) for inner in arguments)
            return _ColumnLayout("tuple", 0, parts) if family == "Tuple" else _ColumnLayout("array", 8, parts)
        case "LowCardinality", [inner]:
            keys = _layout_of(inner, depth + 1)
            return _ColumnLayout("dictionary", 0, keys.parts if keys.kind == "nullable" else (keys,))
        case "SimpleAggregateFunction", [_, inner]:
            return _layout_of(inner, depth + 1)
        case _, [] if family in _GEO_DEPTHS:
            return _layout_of("Array(" * _GEO_DEPTHS[family] + "Point" + ")" * _GEO_DEPTHS[family])
    raise Unverifiable(f"type {name[:80]!r}")
