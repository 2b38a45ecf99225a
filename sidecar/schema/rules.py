"""The rule of each ClickHouse type. Numbers and times have files of their own."""

import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address
from types import GenericAlias
from typing import Any, Literal
from uuid import UUID

from sidecar.schema import columns, numbers, times
from sidecar.schema.names import Names
from sidecar.schema.options import Options
from sidecar.schema.values import Mismatch, Number, Rule, Value, dump, load, quote, shorten
from sidecar.sql import split_call, split_label, unquote

_ASCII_STRING = r'"(?:[ !#-\[\]-~]|\\[^u])*"'
_UUID = re.compile(r"(?ai)[0-9a-f]{8}(-?)(?:[0-9a-f]{4}\1){3}[0-9a-f]{12}")
_OCTET = "(?:25[0-5]|2[0-4][0-9]|1[0-9][0-9]|[1-9]?[0-9])"
_IPV4 = rf"{_OCTET}\.{_OCTET}\.{_OCTET}\.{_OCTET}"
_GROUP = "[0-9a-fA-F]{1,4}"
_IPV6 = "|".join(
    [f"(?:{_GROUP}:){{7}}{_GROUP}", f"(?:::ffff:)?{_IPV4}", f"::(?:{_GROUP}(?::{_GROUP}){{0,5}})?"]
    + [f"(?:{_GROUP}:){{{n}}}:(?:{_GROUP}(?::{_GROUP}){{0,{6 - n}}})?" for n in range(1, 7)]
)
_BOOLS = dict.fromkeys(["true", "t", "yes", "y", "1", "1.0"], "true") | dict.fromkeys(
    ["false", "f", "no", "n", "0", "0.0"], "false"
)


def rule_for(type_name: str, options: Options, timezone: str) -> Rule:
    """The rule of a type. One that is not known here leaves the verdict to ClickHouse."""
    try:
        return _known_rule(type_name, options, timezone) or Rule(dump)
    except ValueError:  # Such as an enum whose names are not UTF-8.
        return Rule(dump)


def _known_rule(type_name: str, options: Options, timezone: str) -> Rule | None:
    def inner(argument: str) -> Rule:
        return rule_for(argument, options, timezone)

    match split_call(type_name):
        case name, [] if sized := re.fullmatch(r"U?Int(8|16|32|64|128|256)", name):
            return numbers.integer(name, int(sized[1]), options)
        case "Float32" | "Float64" as name, []:
            return numbers.floating(int(name[-2:]), options)
        case "Decimal", [precision, scale]:
            return numbers.decimal(int(precision), int(scale), options)
        case "Date" | "Date32" as name, []:
            return times.day(name, options)
        case "DateTime", zone:
            return times.moment(None, unquote(zone[0]) if zone else timezone, options)
        case "DateTime64", [scale, *zone]:
            return times.moment(int(scale), unquote(zone[0]) if zone else timezone, options)
        case "String", []:
            return Rule(_string, str, _ASCII_STRING)
        case "FixedString", [size]:
            return _fixed_string(int(size))
        case "Bool", []:
            return Rule(_bool, bool, "true|false")
        case "UUID", []:
            dashed = "-".join(f"[0-9a-fA-F]{{{n}}}" for n in (8, 4, 4, 4, 12))
            return Rule(_uuid, UUID, f'"(?:{dashed}|[0-9a-fA-F]{{32}})"', columns.dashed_uuids)
        case "IPv4", []:
            return Rule(_ipv4, pattern=f'"{_IPV4}"')
        case "IPv6", []:
            return Rule(_ipv6, pattern=f'"(?:{_IPV6})"')
        case "Enum8" | "Enum16", members:
            return _enum({number: name or "" for name, number in map(split_label, members)})
        case ("LowCardinality", [wrapped]) | ("SimpleAggregateFunction", [_, wrapped]):
            return inner(wrapped)
        case "Nullable", [wrapped]:
            return _nullable(inner(wrapped))
        case "Array", [item]:
            return _from_cell(_array(inner(item)), options)
        case "Map", [key, item]:
            return _from_cell(_map(inner(key), inner(item)), options)
        case "Tuple", elements:
            parts = [split_label(element) for element in elements]
            names = [name for name, _ in parts if name is not None]
            return _from_cell(_tuple(names, [inner(part) for _, part in parts]), options)
        case "JSON", _:
            return _from_cell(Rule(dump), options)
    return None


def _string(value: Value) -> str:
    if value is None:
        raise Mismatch(value, "a string")
    return quote(value if isinstance(value, str) else dump(value))


def _fixed_string(size: int) -> Rule:
    def convert(value: Value) -> str:
        if not isinstance(value, str) or len(value.encode()) > size:
            raise Mismatch(value, f"a string of at most {size} bytes (FixedString({size}))")
        return quote(value)

    return Rule(convert, pattern=rf'"[ !#-\[\]-~]{{0,{size}}}"')


def _bool(value: Value) -> str:
    if isinstance(value, bool | str) and (word := _BOOLS.get(str(value).strip().lower())):
        return word
    raise Mismatch(value, "true or false")


def _uuid(value: Value) -> str:
    if isinstance(value, str):
        text = value.strip().removeprefix("{").removesuffix("}")
        if _UUID.fullmatch(text):
            return f'"{text}"'
    raise Mismatch(value, "a UUID such as 61f0c404-5cb3-11e7-907b-a6006ad3dba0")


def _ipv4(value: Value) -> str:
    if isinstance(value, str):
        with suppress(ValueError):
            return f'"{IPv4Address(value.strip())}"'
    raise Mismatch(value, "an IPv4 address such as 192.0.2.1")


def _ipv6(value: Value) -> str:
    # ClickHouse has no room for a %scope.
    if isinstance(value, str) and "%" not in value:
        with suppress(ValueError):
            return f'"{IPv6Address(("" if ":" in value else "::ffff:") + value.strip())}"'
    raise Mismatch(value, "an IP address such as 2001:db8::1")


def _enum(by_number: dict[str, str]) -> Rule:
    names = dict.fromkeys(by_number.values())
    expected = "one of " + shorten(", ".join(map(quote, names)), 200)

    def convert(value: Value) -> str:
        if isinstance(value, str):
            if value in names and not (isinstance(value, Number) and value in by_number):
                return quote(value)
            if value in by_number:
                return quote(by_number[value])
        raise Mismatch(value, expected)

    pattern = "|".join(re.escape(quote(name)) for name in names)
    return Rule(convert, Literal.__getitem__(tuple(names)), pattern)


def _nullable(rule: Rule) -> Rule:
    def convert(value: Value) -> str:
        if value is None:
            return "null"
        try:
            return rule.convert(value)
        except Mismatch:
            if value in ("NULL", "null"):
                return "null"
            raise

    annotation = rule.annotation and rule.annotation | None
    return Rule(convert, annotation, rule.pattern and f"{rule.pattern}|null")


def _from_cell(rule: Rule, options: Options) -> Rule:
    """In CSV and TSV, a value with parts is JSON inside a cell."""

    def convert(value: Value) -> str:
        if isinstance(value, str):
            try:
                value = load(value)
            except ValueError:
                raise Mismatch(value, "JSON in the cell", 'write it like ["a","b"] or {"a":1}') from None
        return rule.convert(value)

    return Rule(convert) if options.text else rule


def _part(convert: Callable[[Value], str], value: Value, place: int | str) -> str:
    try:
        return convert(value)
    except Mismatch as mismatch:
        raise mismatch.under(f"[{place if isinstance(place, int) else shorten(quote(place))}]") from None


def _generic(container: type, *rules: Rule) -> Any:
    annotations = tuple(rule.annotation for rule in rules)
    return None if None in annotations else GenericAlias(container, annotations)


def _repeated(opening: str, item: str, closing: str) -> str:
    # Atomic, so that a bad item does not make the search retry the items before it.
    return rf"{opening}(?>\s*(?:{item})\s*(?:,|(?={closing})))*\s*{closing}"


def _array(item: Rule) -> Rule:
    def convert(value: Value) -> str:
        if not isinstance(value, list):
            raise Mismatch(value, "an array")
        return f"[{','.join([_part(item.convert, part, n) for n, part in enumerate(value, 1)])}]"

    return Rule(convert, _generic(list, item), item.pattern and _repeated(r"\[", item.pattern, r"\]"))


def _map(key: Rule, item: Rule) -> Rule:
    def entry(name: str, part: Value) -> str:
        text = _part(key.convert, name, name)
        if key.annotation is bool:
            raise Mismatch(name, "no entry", "ClickHouse cannot read a Map with Bool keys from JSON")
        return (text if text[0] == '"' else quote(text)) + ":" + _part(item.convert, part, name)

    def convert(value: Value) -> str:
        if not isinstance(value, tuple):
            raise Mismatch(value, "an object")
        return f"{{{','.join([entry(name, part) for name, part in value])}}}"

    pattern = key.pattern and item.pattern and rf"(?:{key.pattern})\s*:\s*(?:{item.pattern})"
    annotation = _generic(dict, key, item) if key.annotation is str else None
    return Rule(convert, annotation, pattern and _repeated(r"\{", pattern, r"\}"))


def _tuple(names: Sequence[str], rules: Sequence[Rule]) -> Rule:
    """ClickHouse wants a tuple with names as an object, and one without as an array."""
    by_name, lookup = dict(zip(names, rules, strict=False)), Names(names)
    expected = f"an object with the keys {', '.join(names)}" if names else f"an array of {len(rules)} values"

    def convert(value: Value) -> str:
        if isinstance(value, list) and len(value) == len(rules):
            if not names:
                parts = enumerate(zip(rules, value, strict=True), 1)
                return f"[{','.join([_part(rule.convert, part, n) for n, (rule, part) in parts])}]"
            value = tuple(zip(names, value, strict=True))
        if not (names and isinstance(value, tuple)):
            raise Mismatch(value, expected)
        done: dict[str, str] = {}
        for key, part in value:
            found = lookup.matches(key)
            if len(found) != 1 or found[0] in done:
                raise Mismatch(value, expected, f"the key {shorten(quote(key))} is unknown or repeated")
            done[found[0]] = f"{quote(found[0])}:{_part(by_name[found[0]].convert, part, key)}"
        return f"{{{','.join(done.values())}}}"

    labels = [rf"{re.escape(quote(name))}\s*:\s*" for name in names] or [""] * len(rules)
    inside = ",".join(rf"\s*{label}(?:{rule.pattern})\s*" for label, rule in zip(labels, rules, strict=True))
    pattern = rf"(?>\{{{inside}\}})" if names else rf"(?>\[{inside}\])"
    annotation = _generic(tuple, *rules) if rules and not names else None
    return Rule(convert, annotation, pattern if all(rule.pattern for rule in rules) else None)
