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


class Layout(NamedTuple):
    """How a type's values lie in a block."""

    kind: str
    width: int = 0
    parts: tuple["Layout", ...] = ()


class Native(Format):
    """Splits into blocks, which lets bodies be merged end to end and their rows be counted."""

    merges = True
    is_binary = True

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


class Reader:
    """Raises IndexError at the end of the body."""

    def __init__(self, body: bytes, position: int = 0) -> None:
        self.body = body
        self.position = position

    def varint(self) -> int:
        value = 0
        for shift in range(0, 63, 7):
            byte = self.byte()
            value |= (byte & 0x7F) << shift
            if byte < 0x80:
                return value
        raise IndexError

    def skip(self, size: int) -> int:
        start = self.position
        self.position += size
        if self.position > len(self.body):
            raise IndexError
        return start

    def byte(self) -> int:
        return self.body[self.skip(1)]

    def text(self) -> str:
        return self.body[self.skip(self.varint()) : self.position].decode(errors="replace")


class _BlockReader(Reader):
    def block(self) -> int:
        columns, rows = self.varint(), self.varint()
        if not columns and (rows or self.position < len(self.body)):
            raise Unverifiable("ClickHouse stops reading at a block without columns")
        for _ in range(columns):
            self.skip(self.varint())
            name = self.body[self.skip(self.varint()) : self.position]
            if len(name) > MAX_TYPE_BYTES:
                raise Unverifiable(f"a type is longer than {MAX_TYPE_BYTES} bytes")
            try:
                layout = layout_of(name.decode(errors="replace"))
            except ValueError:
                raise Unverifiable("the name of a tuple's element is not UTF-8") from None
            if rows:
                self._prefix(layout)
                self._column(layout, rows)
        return rows

    def _uint64(self) -> int:
        return int(struct.unpack_from("<Q", self.body, self.skip(8))[0])

    def _prefix(self, layout: Layout) -> None:
        """The versions of all dictionaries in a column come before any of its data."""
        if "dictionary" in layout.kind and self._uint64() != 1:
            raise Unverifiable("a LowCardinality column has an unknown version")
        for part in layout.parts:
            self._prefix(part)

    def _column(self, layout: Layout, rows: int) -> None:
        if not rows:
            return
        if layout.kind == "string":
            self._strings(rows)
        elif "dictionary" in layout.kind:
            self._dictionary(layout.parts[0], rows)
        else:
            self.skip(layout.width * rows)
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
                self.skip(self.varint())
                position = self.position
        self.skip(position - self.position)

    def _dictionary(self, keys: Layout, rows: int) -> None:
        index_type = (self._uint64() & ~_NEW_DICTIONARY) ^ _HAS_OWN_KEYS
        if index_type > 3:
            raise Unverifiable("a LowCardinality column does not hold its own dictionary")
        self._column(keys, self._uint64())
        if self._uint64() != rows:
            raise Unverifiable("a LowCardinality column is not in one piece")
        self.skip(rows << index_type)


@lru_cache(maxsize=256)
def layout_of(name: str, depth: int = 0) -> Layout:
    if depth > MAX_TYPE_DEPTH or not re.fullmatch(r"(?as)\s*+\w++(?:\(.*\))?\s*+", name):
        raise Unverifiable(f"type {name[:80]!r}")
    family, arguments = split_call(name)
    size = int(arguments[0]) if arguments and re.fullmatch(r"[0-9]{1,9}", arguments[0]) else 0
    match family, arguments:
        case _ if family in _WIDTHS:
            return Layout("fixed", _WIDTHS[family])
        case "String", []:
            return Layout("string")
        case "FixedString", [_] if size:
            return Layout("fixed", size)
        case "Decimal", _ if size:
            return Layout("fixed", 4 if size <= 9 else 8 if size <= 18 else 16 if size <= 38 else 32)
        case "Nullable", [inner]:
            return Layout("nullable", 1, (layout_of(inner, depth + 1),))
        case ("Array", [_]) | ("Map", [_, _]):
            return Layout("array", 8, tuple(layout_of(inner, depth + 1) for inner in arguments))
        case "Tuple" | "Nested", [_, *_]:
            parts = tuple(layout_of(split_label(inner)[1], depth + 1) for inner in arguments)
            return Layout("tuple", 0, parts) if family == "Tuple" else Layout("array", 8, parts)
        case "LowCardinality", [inner]:
            keys = layout_of(inner, depth + 1)
            if keys.kind == "nullable":
                return Layout("nullable dictionary", 0, keys.parts)
            return Layout("dictionary", 0, (keys,))
        case "SimpleAggregateFunction", [_, inner]:
            return layout_of(inner, depth + 1)
        case _, [] if family in _GEO_DEPTHS:
            return layout_of("Array(" * _GEO_DEPTHS[family] + "Point" + ")" * _GEO_DEPTHS[family])
    raise Unverifiable(f"type {name[:80]!r}")
