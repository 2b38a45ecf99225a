"""Values, as long as each value is fixed: a literal, or a conversion of literals."""

import re
from collections.abc import Iterator
from functools import cache

from sidecar.formats.base import BOM, Format, Framed, NotBufferable, last_match

MAX_DEPTH = 16
"""How deep the brackets of a row that is buffered may nest."""

STRING = rb"'(?:[^'\\]++|\\[^x]|\\x[0-9a-fA-F]{2}|'')*+'"
# DEFAULT is left out: ClickHouse refuses it once an earlier row has needed a cast in that column.
_LITERAL = (
    STRING + rb"|[-+]?+(?:\d++\.?+\d*+|\.\d++)(?:[eE][-+]?+\d++)?+"
    rb"|(?i:null|true|false|[-+]?+(?:inf(?:inity)?+|nan))"
)
# These give the same result whenever they run. A time without a year would not: it gets the current one.
_FUNCTION = (
    rb"(?:to(?:U?Int\d+|B?Float\d+|Decimal\d+|Date(?:Time)?(?:32|64)?|Time(?:64)?|UUID|IPv[46]|Bool)"
    rb"(?:OrNull|OrZero|OrDefault)?|to(?:String|FixedString|Nullable|LowCardinality)"
    rb"|fromUnixTimestamp(?:64(?:Second|Milli|Micro|Nano))?|unhex|base64Decode|array(?:Element)?|tuple|map|(?i:cast)"
    rb"|parseDateTime(?:32|64)?BestEffort(?:OrNull|OrZero)?(?=\('\d{4}-\d\d-\d\d))\s*+(?=\()"
)


def _type(depth: int) -> bytes:
    """A type's name, with whatever stands between its parentheses."""
    inside = rb"[\w\s,=]++|-(?=\d)|" + STRING + (b"|" + _type(depth - 1) if depth else b"")
    return rb"\((?:%s)*+\)" % inside


TYPE = rb"[A-Za-z]\w*+(?:%s)?+" % _type(4)
_NUMBER = rb"(?<![\w.+])-?[\d.]++(?:[eE][-+]?\d++)?+"
_CAST_LITERAL_OR_STRING = re.compile(rb"(?s)(%s|%s)\s*+::\s*+(%s)|%s" % (STRING, _NUMBER, TYPE, STRING))


@cache
def _row_or_rest() -> re.Pattern[bytes]:
    """Captures a row, or takes all the rest and captures nothing."""
    # Inner brackets need not pair up by kind: a mismatch is a syntax error within its own row.
    function = rb"(?:%s)?+" % _FUNCTION
    casts = rb"(?:(?:\s*+::\s*+|\s++(?i:as)\s++)%s)*+" % TYPE

    def items(item: bytes) -> bytes:
        return rb"\s*+(?:(?>%s)%s\s*+(?:[,:]\s*+|(?=[)\]}])))*+" % (item, casts)

    item = _LITERAL
    for _ in range(MAX_DEPTH - 1):
        item = rb"%s|%s[(\[{]%s[)\]}]" % (_LITERAL, function, items(item))
    return re.compile(rb"(\(%s\))\s*+,?+\s*+|.+" % items(item), re.DOTALL)


def spell_out_casts(data: bytes) -> bytes:
    """Writes `1.5::T` and `'1.5'::T` as `CAST('1.5' AS T)`, which is how ClickHouse reads them.

    ClickHouse makes a template of each expression in a column, with holes for its literals. After some 60
    templates that fit no other row, it converts by other rules: a DateTime goes into a String column as a
    number. A number before `::` gets no hole, nor on 24.8 a string, so each such row would use up a template.
    """

    def spelt_out(found: re.Match[bytes]) -> bytes:
        literal, kind = found.groups()
        if literal is None:
            return found[0]
        if not literal.startswith(b"'"):
            literal = b"'%s'" % literal
        return b"CAST(%s AS %s)" % (literal, kind)

    return _CAST_LITERAL_OR_STRING.sub(spelt_out, data)


def outline(data: bytes) -> bytes:
    """The rows without their strings and white space."""
    return re.sub(rb"(?s)%s|\s+" % STRING, b"", data)


class Values(Format):
    """Rows in parentheses. A comma may follow each, the last too, and ClickHouse needs none."""

    merges = True
    has_records = True

    def frame(self, body: bytes) -> Framed:
        """Raises NotBufferable unless all rows are whole and fixed: `now()` would be another time later."""
        data = body.removeprefix(BOM).strip().removesuffix(b";")
        if not data:
            return Framed(b"", 0)
        rows, last = last_match(_row_or_rest(), data)
        if last.lastindex is None:
            raise NotBufferable(
                "expression", f"row {rows} is cut short, or has a value that is not fixed, such as now()"
            )
        return Framed(data + b"\n", rows)

    def sizes(self, data: bytes) -> Iterator[int]:
        return (match.end() - match.start() for match in _row_or_rest().finditer(data))
