"""Writes query parameters such as `{id:UInt64}` into the rows of Values, as casts of their text.

Rows that differ only in their parameters can then share an insert, and a dead letter shows its values.
"""

import re
from collections.abc import Mapping

from sidecar.formats.base import NotBufferable
from sidecar.formats.values import STRING, TYPE
from sidecar.sql.calls import split_call
from sidecar.sql.quoting import quote_string, unescape

MAX_GROWTH = 8
"""How many times the size of the body and its parameters the rows may take, beyond a first 64 KiB."""

_STRING_OR_PARAMETER = re.compile(rb"(?s)%s|'.*|\{\s*+([A-Za-z_]\w*+)\s*+:\s*+(%s)\s*+\}" % (STRING, TYPE))
_CONTAINER = re.compile(rb"[\[({](?:%s|[^'\t\n\r])*+" % STRING)
"""An array, tuple or map. Outside its strings, a tab or a line end would end a parameter but not a cast."""
_NUMBER = r"-?\d{1,78}(?:\.\d{1,78})?"
_TEXT = r"(?:[^\\\t\n\r]|\\[^xN\t\n\r])*"
_DAY = (
    r"(?:19[7-9]|20\d)\d-(?:0[1-9]|1[0-2])-(?:0[1-9]|1\d|2[0-8]|(?<!02-)(?:29|30)|(?<=0[13578]-|1[02]-)31)"
    r"|20(?:[02468][048]|[13579][26])-02-29"
)
_TIME = rf"(?:{_DAY}) (?:[01]\d|2[0-3]):[0-5]\d:[0-5]\d|[1-3]\d{{9}}"
# CAST and ClickHouse's parser of parameters are two parsers. They agree on these spellings.
_AGREED = {
    r"U?Int\d+": r"0|-?[1-9]\d{0,77}",
    r"Float\d+": rf"{_NUMBER}(?:[eE][-+]?\d{{1,3}})?|nan|-?inf",
    r"Decimal\d*": _NUMBER,
    "Bool": "true|false|0|1",
    "Date|Date32": _DAY,
    "DateTime": _TIME,
    "DateTime64": rf"(?:{_TIME})(?:\.\d{{1,9}})?",
    "UUID|IPv4|IPv6": r"[\da-fA-F.:-]{2,45}",
    "String|FixedString": _TEXT,
    r"Enum\d*": rf"(?![-+]?\d+\Z){_TEXT}",
}


def bind(body: bytes, arguments: Mapping[str, str]) -> bytes:
    """Raises NotBufferable for a value that only ClickHouse can be trusted to read."""
    room = 2**16 + MAX_GROWTH * (len(body) + sum(map(len, arguments.values())))

    def written(found: re.Match[bytes]) -> bytes:
        nonlocal room
        if not found[1] or (text := arguments.get(name := found[1].decode())) is None:
            return found[0]
        type_name = found[2].decode(errors="replace")
        literal = _literal(text, type_name) if found[2].isascii() else None
        if literal is None or (room := room - len(literal)) < 0:
            raise NotBufferable("expression", f"the parameter {name} cannot be written into its row")
        if type_name.startswith("Map("):  # Text cannot be cast to a Map, but can to an array of them.
            if not re.fullmatch(rb"\{(?:%s|[^'{}])*+\}" % STRING, text.encode()):
                raise NotBufferable("expression", f"the parameter {name} is not one flat map")
            array = quote_string(f"Array({type_name})")
            return f"arrayElement(CAST('[{literal[1:-1]}]', {array}), 1)".encode()
        return f"CAST({literal}, {quote_string(type_name)})".encode()

    return _STRING_OR_PARAMETER.sub(written, body)


def _literal(text: str, type_name: str) -> str | None:
    family, inner = split_call(type_name)
    if family == "Nullable" and text == r"\N":
        return "NULL"
    if family in ("Nullable", "LowCardinality") and inner:
        return _literal(text, inner[0])
    if family in ("Array", "Map", "Tuple"):
        # CAST takes more spellings of a time, and chooses other types for Dynamic.
        strings = re.findall(STRING, text.encode()) if re.search("Date|Time", type_name) else []
        agree = all(
            re.fullmatch(rf"'(?:{_DAY}|(?:{_TIME})(?:\.\d+)?)'".encode(), string) for string in strings
        )
        is_plain = _CONTAINER.fullmatch(text.encode()) and not re.search("JSON|Dynamic|Variant", type_name)
        return quote_string(text) if agree and is_plain else None
    agreed = next((pattern for names, pattern in _AGREED.items() if re.fullmatch(names, family)), None)
    if agreed is None or not re.fullmatch(agreed, text, re.ASCII):
        return None
    return quote_string(unescape(text.encode()).decode())  # A parameter is escaped as in TSV.
