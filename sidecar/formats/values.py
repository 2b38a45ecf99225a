"""Values, as long as it holds only literals."""

import re
from collections.abc import Iterator
from functools import cache

from sidecar.formats.base import BOM, Format, Framed, NotBufferable, last_match

MAX_DEPTH = 16
"""How deep the brackets of a row that is buffered may nest."""

# DEFAULT is left out: ClickHouse refuses it once an earlier row has needed a cast in that column.
_LITERAL = (
    rb"'(?:[^'\\]++|\\[^x]|\\x[0-9a-fA-F]{2}|'')*+'"
    rb"|[-+]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?+\d++)?+"
    rb"|(?i:null|true|false|[-+]?+(?:inf(?:inity)?+|nan))"
)


@cache
def _row_or_rest() -> re.Pattern[bytes]:
    """Captures a row, or takes all the rest and captures nothing."""
    # Inner brackets need not pair up by kind: a mismatch is a syntax error within its own row.
    items = rb"\s*+(?:(?>%s)\s*+(?:[,:]\s*+|(?=[)\]}])))*+"
    item = _LITERAL
    for _ in range(MAX_DEPTH - 1):
        item = rb"%s|[(\[{]%s[)\]}]" % (_LITERAL, items % item)
    return re.compile(rb"(\(%s\))\s*+,?+\s*+|.+" % (items % item), re.DOTALL)


class Values(Format):
    """Rows in parentheses. A comma may follow each, the last too, and ClickHouse needs none."""

    merges = True
    has_records = True

    def frame(self, body: bytes) -> Framed:
        """Raises NotBufferable for all but whole rows of literals: `now()` would mean another time later."""
        data = body.removeprefix(BOM).strip().removesuffix(b";")
        if not data:
            return Framed(b"", 0)
        rows, last = last_match(_row_or_rest(), data)
        if last.lastindex is None:
            raise NotBufferable(
                "expression", f"row {rows} is cut short, or holds more than literals, such as now()"
            )
        return Framed(data + b"\n", rows)

    def split(self, data: bytes) -> list[bytes]:
        return [match[0] for match in _row_or_rest().finditer(data)]

    def sizes(self, data: bytes) -> Iterator[int]:
        return (match.end() - match.start() for match in _row_or_rest().finditer(data))
