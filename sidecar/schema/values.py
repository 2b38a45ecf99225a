"""The rule that a column's type sets for JSON values, and the ways in which a value can break it."""

from collections.abc import Callable
from typing import Any, NamedTuple

from sidecar.formats.json_values import Value, quote
from sidecar.schema.columns import Proof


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


def shorten(text: str, limit: int = 80) -> str:
    """Text that is fit for a message: short, and valid Unicode."""
    short = text if len(text) <= limit else text[: limit - 1] + "…"
    return short.encode(errors="backslashreplace").decode()
