"""Native: blocks of columns. A block is verified by walking every column to its end."""

import re
import struct
from collections.abc import Iterator
from functools import lru_cache
from io import BytesIO
from typing import NamedTuple

from sidecar.formats.base import Format, Framed, FramingError, NotBufferable
from sidecar.sql import TokenKind, tokenize

MAX_TYPE_DEPTH = 32
MAX_TYPE_BYTES = 64 * 1024

_WIDTHS = {
    name.encode(): width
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
_GEO_DEPTHS = {b"Ring": 1, b"LineString": 1, b"Polygon": 2, b"MultiLineString": 2, b"MultiPolygon": 3}
_HAS_OWN_KEYS = 1 << 9
_NEW_DICTIONARY = 1 << 10


class Unverifiable(NotBufferable):
    """A body that may be sound, but whose end cannot be found, such as one with a JSON column."""

    def __init__(self, what: str) -> None:
        super().__init__("native", f"the blocks cannot be verified: {what}")


class _Layout(NamedTuple):
    """How a type's values lie in a block."""

    kind: str
    width: int = 0
    parts: tuple["_Layout", ...] = ()


class Native(Format):
    """Pieces are blocks, so a bad value costs its block."""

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
        reader = _Reader(piece)
        reader.varint()
        return reader.varint()


def _blocks(body: bytes) -> Iterator[tuple[bytes, int]]:
    reader = _Reader(body)
    while (start := reader.position) < len(body):
        try:
            rows = reader.block()
        except IndexError:
            raise FramingError(f"the Native block at byte {start} is cut short, or is not Native") from None
        yield body[start : reader.position], rows


class _Reader:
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
            layout = _layout_of(name)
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

    def _prefix(self, layout: _Layout) -> None:
        """The versions of all dictionaries in a column come before any of its data."""
        if layout.kind == "dictionary" and self._uint64() != 1:
            raise Unverifiable("a LowCardinality column has an unknown version")
        for part in layout.parts:
            self._prefix(part)

    def _column(self, layout: _Layout, rows: int) -> None:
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

    def _dictionary(self, keys: _Layout, rows: int) -> None:
        index_type = (self._uint64() & ~_NEW_DICTIONARY) ^ _HAS_OWN_KEYS
        if index_type > 3:
            raise Unverifiable("a LowCardinality column does not hold its own dictionary")
        self._column(keys, self._uint64())
        if self._uint64() != rows:
            raise Unverifiable("a LowCardinality column is not in one piece")
        self._skip(rows << index_type)


@lru_cache(maxsize=256)
def _layout_of(name: bytes, depth: int = 0) -> _Layout:
    found = re.fullmatch(rb"(?s)\s*+(\w++)(?:\((.*)\))?\s*+", name)
    if not found or depth > MAX_TYPE_DEPTH:
        raise Unverifiable(f"type {name[:80]!r}")
    family, arguments = found[1], _arguments(found[2] or b"")
    size = int(arguments[0]) if arguments and re.fullmatch(rb"\d{1,9}", arguments[0]) else 0
    match family, arguments:
        case _ if family in _WIDTHS:
            return _Layout("fixed", _WIDTHS[family])
        case b"String", []:
            return _Layout("string")
        case b"FixedString", [_] if size:
            return _Layout("fixed", size)
        case b"Decimal", _ if size:
            return _Layout("fixed", 4 if size <= 9 else 8 if size <= 18 else 16 if size <= 38 else 32)
        case b"Nullable", [inner]:
            return _Layout("nullable", 1, (_layout_of(inner, depth + 1),))
        case (b"Array", [_]) | (b"Map", [_, _]):
            return _Layout("array", 8, tuple(_layout_of(inner, depth + 1) for inner in arguments))
        case b"Tuple" | b"Nested", [_, *_]:
            parts = tuple(_layout_of(_without_name(inner), depth + 1) for inner in arguments)
            return _Layout("tuple", 0, parts) if family == b"Tuple" else _Layout("array", 8, parts)
        case b"LowCardinality", [inner]:
            keys = _layout_of(inner, depth + 1)
            return _Layout("dictionary", 0, keys.parts if keys.kind == "nullable" else (keys,))
        case b"SimpleAggregateFunction", [_, inner]:
            return _layout_of(inner, depth + 1)
        case _, [] if family in _GEO_DEPTHS:
            return _layout_of(b"Array(" * _GEO_DEPTHS[family] + b"Point" + b")" * _GEO_DEPTHS[family])
    raise Unverifiable(f"type {name[:80]!r}")


def _arguments(text: bytes) -> list[bytes]:
    arguments, start, depth = [], 0, 0
    for token in tokenize(text):
        depth += (token.text == b"(") - (token.text == b")")
        if token.text == b"," and not depth:
            arguments.append(text[start : token.start].strip())
            start = token.end
    return [*arguments, text[start:].strip()] if text else []


def _without_name(element: bytes) -> bytes:
    """The type of a tuple's element, which may be `name Type`."""
    tokens = tokenize(element)
    _, second = next(tokens, None), next(tokens, None)
    return element[second.start :] if second and second.kind is TokenKind.WORD else element
