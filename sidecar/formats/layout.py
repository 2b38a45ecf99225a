"""How the values of a ClickHouse type lie in the binary formats Native and RowBinary."""

import re
from functools import lru_cache
from typing import NamedTuple

from sidecar.formats.base import NotBufferable
from sidecar.sql.calls import split_call, split_label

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


class Unverifiable(NotBufferable):
    """A body that may be sound, but whose end cannot be found, such as one with a JSON column."""

    def __init__(self, what: str) -> None:
        super().__init__("native", f"the blocks cannot be verified: {what}")


class Layout(NamedTuple):
    """How a type's values lie in a body."""

    kind: str
    width: int = 0
    parts: tuple["Layout", ...] = ()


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


@lru_cache(maxsize=256)
def layout_of(name: str, depth: int = 0) -> Layout:
    """Raises `Unverifiable` for a type whose values only ClickHouse can find the end of."""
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
        case "Variant", [_, *_] if list(arguments) == sorted(set(arguments)):  # it numbers them in this order
            return Layout("variant", 1, tuple(layout_of(inner, depth + 1) for inner in arguments))
        case "SimpleAggregateFunction", [_, inner]:
            return layout_of(inner, depth + 1)
        case _, [] if family in _GEO_DEPTHS:
            return layout_of("Array(" * _GEO_DEPTHS[family] + "Point" + ")" * _GEO_DEPTHS[family])
    raise Unverifiable(f"type {name[:80]!r}")
