"""What the names of ClickHouse's types say, as DESCRIBE TABLE writes them."""

import re
from collections.abc import Sequence
from functools import lru_cache

from sidecar.sql.calls import split_call, split_label

ALIASES = {
    "Point": "Tuple(Float64, Float64)",
    **dict.fromkeys(["Ring", "LineString", "MultiPoint"], "Array(Point)"),
    **dict.fromkeys(["Polygon", "MultiLineString"], "Array(Ring)"),
    "MultiPolygon": "Array(Polygon)",
    "Geometry": "Variant(Point, LineString, MultiLineString, MultiPolygon)",
}


@lru_cache(4096)
def family_of(type_name: str, *, keep_nullable: bool = False) -> tuple[str, Sequence[str]]:
    """The family and arguments that decide how values are parsed: `Ring` gives `Array` and `Point`."""
    match split_call(type_name):
        case name, [] if name in ALIASES:
            inner = ALIASES[name]
        case "Nested", elements:
            inner = f"Array(Tuple({', '.join(elements)}))"
        case ("LowCardinality", [inner]) | ("SimpleAggregateFunction", [_, inner]):
            pass
        case "Nullable", [inner] if not keep_nullable:
            pass
        case other:
            return other
    return family_of(inner, keep_nullable=keep_nullable)


def element_types(arguments: Sequence[str]) -> list[str]:
    """The arguments without the names that a tuple's elements may have."""
    return [_element_type(argument) for argument in arguments]


@lru_cache(4096)
def _element_type(argument: str) -> str:
    return split_label(argument)[1]


def integer_range(family: str) -> tuple[int, int] | None:
    """The lowest and highest value of an integer type. An interval is an Int64."""
    if not (found := re.fullmatch(r"(U?)Int(\d+)|Interval[A-Z]\w+", family)):
        return None
    bits = int(found[2] or 64)
    return (0, 2**bits - 1) if found[1] else (-(2 ** (bits - 1)), 2 ** (bits - 1) - 1)
