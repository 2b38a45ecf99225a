"""Variant. ClickHouse stores a value as the first of the types, in an order of its own, that can parse it.

Its parsers are lax: `"007"` parses as a number, `"May"` as a time, and 1.239 as a Decimal(9, 2). So a value
is accepted for one of the types only if no type that is tried earlier could take it and change it.
"""

import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import repeat

from sidecar.formats.json_values import Number, Object, Value, dump, load, quote
from sidecar.schema.cells import parse_cell
from sidecar.schema.types import element_types, family_of, integer_range
from sidecar.schema.values import Mismatch, Rule, TooFine, shorten
from sidecar.sql.calls import split_label

_ORDER = """
    Array Tuple Map AggregateFunction Enum8 Enum16 UUID IPv4 IPv6 Int8 UInt8 Int16 UInt16 Int32 UInt32 Int64
    UInt64 Int128 UInt128 Int256 UInt256 Decimal32 Decimal64 Decimal128 Decimal256 Float32 Float64
    Date Date32 DateTime DateTime64 FixedString String
"""
_PRIORITIES = {name: rank for rank, name in enumerate(reversed(_ORDER.split()), 1)}
_PRIORITIES["Bool"] = _PRIORITIES["Int8"] + 1

_NUMERIC = r"(?i)\s*[-+]?(?:[\d.]*(?:e[-+]?\d*)?|inf(?:inity)?|nan|true|false)\s*"
_MONTH = "jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec"
# For each family, text that its parser might take. A family that is not listed might take any text.
_TEXTS = {
    r"U?Int\d+|B?Float\d+|Decimal|Interval\w+": _NUMERIC,
    "Bool": _NUMERIC + r"|\s*(?:[tfyn]|yes|no|on|off|(?:en|dis)abled?)\s*",
    "UUID": r"(?s).{32,38}",
    "IPv4": r"[\d.]+",
    "IPv6": r"(?i)[\d.]+|[\da-f.]*:[\da-f.:]*",
    "Date|Date32": r"\d[^:]*",
    "DateTime|DateTime64": rf"(?is).*(?:\d|{_MONTH}).*",
    "Time|Time64": r"(?s)-?\d.*",
}


def variant(members: Sequence[str], rules: Sequence[Rule], *, in_json: bool, delimiter: str | None) -> Rule:
    """`in_json` is for a typed path of a JSON column. `delimiter` is given if the value is a whole cell."""
    ranked = sorted(zip(members, rules, strict=True), key=lambda pair: _priority(pair[0]), reverse=True)
    rivals = {
        member: [other for other in members if other != member and _priority(other) >= _priority(member)]
        for member in members
    }
    expected = shorten(f"a value for one of {', '.join(members)}", 200)

    def convert(value: Value) -> str:
        if delimiter is not None and isinstance(value, str) and value[:1] != '"':
            with suppress(Mismatch):
                value = parse_cell(value, delimiter)
        if value is None:
            return "null"
        (texts, remedy), sent = _fitting(ranked, value), dump(value)
        # A type that keeps the value as it is written comes first: "7" is a String rather than a UInt8.
        for member, text in sorted(texts.items(), key=lambda pair: pair[1] != sent):
            parsed = load(text)
            takers = [r for r in rivals[member] if texts.get(r) != text and _may_parse(r, parsed, in_json)]
            if not takers:
                return text
            if family_of(member)[0] == "String" and parsed and not in_json and _ignore_escapes(takers):
                return _escaped(str(parsed))
            remedy = f"ClickHouse would read it as {shorten(takers[0])}, so give it a column of its own"
            if text == sent:
                break
        raise Mismatch(value, expected, remedy)

    return Rule(convert)


def _fitting(ranked: Sequence[tuple[str, Rule]], value: Value) -> tuple[dict[str, str], str]:
    """The JSON to send for each type that can hold the value, and the first remedy that another gave."""
    texts, too_fine, remedy = {}, None, ""
    for member, rule in ranked:
        try:
            texts[member] = rule.convert(value)
        except TooFine as error:
            too_fine = error
        except Mismatch as mismatch:
            remedy = remedy or (mismatch.remedy and f"for {shorten(member)}, {mismatch.remedy}")
    if too_fine and not texts:
        raise too_fine
    return texts, remedy


def _ignore_escapes(types: Sequence[str]) -> bool:
    """The parsers of numbers, times and addresses fail on an escape. Those of text read it."""
    return not any(family_of(name)[0].startswith(("Enum", "Fixed", "Aggregate", "String")) for name in types)


def _escaped(text: str) -> str:
    return f'"\\u{ord(text[0]):04x}{quote(text[1:])[1:]}' if text[0].isascii() else quote(text)


def _priority(type_name: str) -> tuple[int, int]:
    """Deeper types are tried first, then those whose parts stand earlier in _ORDER."""
    family, arguments = family_of(type_name)
    if family in ("Array", "Tuple", "Map", "Variant"):
        depths, ranks = zip(*[_priority(part) for part in element_types(arguments)] or [(0, 0)], strict=True)
        if family == "Variant":
            return max(depths), max(ranks)
        return max(depths) + 1, sum(ranks) + _PRIORITIES[family]
    if family == "Decimal":
        family += next(str(bits) for digits, bits in _DECIMAL_BITS if int(arguments[0]) <= digits)
    return 0, _PRIORITIES.get(family, 0)


_DECIMAL_BITS = ((9, 32), (18, 64), (38, 128), (76, 256))


def _may_parse(type_name: str, value: Value, in_json: bool) -> bool:
    """False only if ClickHouse is sure to fail when it reads the value as this type."""
    family, arguments = family_of(type_name)
    parts = element_types(arguments) if family in ("Array", "Tuple", "Map", "Variant") else []
    if value is None or family in ("String", "Dynamic"):
        return True
    match family:
        case "Variant":
            return any(_may_parse(part, value, in_json) for part in parts)
        case "Array":
            return isinstance(value, list) and all(_may_parse(parts[0], part, in_json) for part in value)
        case "Map":
            return isinstance(value, Object) and all(_may_parse(parts[1], part, in_json) for _, part in value)
        case "Tuple":
            if isinstance(value, list):
                return len(value) == len(parts) and all(map(_may_parse, parts, value, repeat(in_json)))
            return isinstance(value, Object) and any(split_label(argument)[0] for argument in arguments)
        case "QBit":
            return isinstance(value, list)
        case "JSON":
            return isinstance(value, Object)
        case "Enum8" | "Enum16":
            number = (
                str(int(value)) if isinstance(value, str) and re.fullmatch(r"[-+]?\d{1,9}", value) else value
            )
            return any(value == name or number == its for name, its in map(split_label, arguments))
        case "FixedString":
            return len((value if isinstance(value, str) else dump(value)).encode()) <= int(arguments[0])
    if isinstance(value, Number):
        if family == "Bool":
            return in_json or value in ("0", "1")
        if bounds := integer_range(family):
            # Only the parsers of up to 64 bits notice an overflow.
            is_whole = re.fullmatch(r"-?\d{1,99}", value)
            return bool(is_whole) and (bounds[1] >= 2**64 or bounds[0] <= int(value) <= bounds[1])
        return family not in ("UUID", "IPv4", "IPv6")
    if isinstance(value, str):
        texts = next((text for families, text in _TEXTS.items() if re.fullmatch(families, family)), "(?s).*")
        return bool(re.fullmatch(texts, value))
    return isinstance(value, bool) and family == "Bool"
