"""JSON values that keep their digits, and the rule that a column's type sets for them."""

import json
from collections.abc import Callable
from json.encoder import encode_basestring as quote
from typing import Any, NamedTuple, TypeAlias

from sidecar.schema.columns import Proof

__all__ = ["Mismatch", "Number", "Rule", "TooFine", "Value", "dump", "load", "quote", "shorten"]


class Number(str):
    """A JSON number, as it was written."""

    __slots__ = ()


Value: TypeAlias = "bool | str | list[Value] | tuple[tuple[str, Value], ...] | None"
"""An object is a tuple of pairs, so that a repeated key stays visible."""


class Mismatch(Exception):
    """A value that its column cannot hold as it is. Each container around it adds a step to `path`."""

    def __init__(self, value: Value, expected: str, remedy: str = "") -> None:
        self.value = value
        self.expected = expected
        self.remedy = remedy
        self.path = ""

    def under(self, place: int | str) -> "Mismatch":
        """Puts an index or a key before the path."""
        self.path = f"[{place if isinstance(place, int) else shorten(quote(place))}]{self.path}"
        return self


class TooFine(Mismatch):
    """A time with more digits to its second than its column keeps, as most clocks give."""


class Rule(NamedTuple):
    """What a type accepts.

    `convert` decides. The other fields are shortcuts: they may turn down a good value, but what they
    let pass must be something that `convert` accepts and ClickHouse reads rightly as it stands.
    """

    convert: Callable[[Value], str]
    """Gives JSON that ClickHouse stores as this value, or raises Mismatch."""
    annotation: Any = None
    """A type for msgspec to decode into."""
    pattern: str | None = None
    """A regular expression over the value's JSON, which is known to be well formed."""
    proof: Proof | None = None
    """Checks a whole column at once: faster than `pattern` for many values, or in place of a pattern."""
    plain: str | None = None
    """A regular expression for text, such as a cell of CSV, that `convert` gives back as it is."""


load: Callable[[str], Value] = json.JSONDecoder(
    object_pairs_hook=tuple, parse_int=Number, parse_float=Number, parse_constant=Number
).decode
"""Parses JSON, or raises ValueError or RecursionError."""


def dump(value: Value) -> str:
    """The value as JSON without spaces."""
    if isinstance(value, str):
        return value if isinstance(value, Number) else quote(value)
    if isinstance(value, list):
        return f"[{','.join(map(dump, value))}]"
    if isinstance(value, tuple):
        return f"{{{','.join([f'{quote(key)}:{dump(item)}' for key, item in value])}}}"
    return json.dumps(value)


def shorten(text: str, limit: int = 80) -> str:
    """Text that is fit for a message: short, and valid Unicode."""
    short = text if len(text) <= limit else text[: limit - 1] + "…"
    return short.encode(errors="backslashreplace").decode()
