"""Finds the rule of each ClickHouse type. The rules of text, booleans, enums and addresses are here too."""

import re
from collections.abc import Sequence
from contextlib import suppress
from ipaddress import IPv4Address, IPv6Address
from typing import Literal, NamedTuple
from uuid import UUID

from sidecar.formats.json_values import Number, Value, dump, quote
from sidecar.schema import columns, containers, numbers, times, untyped, variants
from sidecar.schema.cells import parse_cell
from sidecar.schema.options import Options
from sidecar.schema.types import element_types, family_of, integer_range
from sidecar.schema.values import Mismatch, Rule, shorten
from sidecar.sql.calls import split_label, unquote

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
    """The rule of a column's type. A type that is newer than this code leaves the verdict to ClickHouse."""
    return _Place(options, timezone, is_cell=options.text).rule(type_name)


class _Place(NamedTuple):
    """Where a value stands, which decides how it is spelt and how ClickHouse parses it."""

    options: Options
    timezone: str
    is_cell: bool = False
    """Whether it is a whole cell of CSV or TSV."""
    in_json: bool = False
    """Whether it is under a typed path of a JSON column."""
    in_variant: bool = False
    is_part: bool = False
    """Whether an array, map or tuple holds it, rather than a column or a Variant."""

    def rule(self, type_name: str) -> Rule:
        try:
            family, arguments = family_of(type_name, keep_nullable=True)
            if rule := self._replace(is_cell=False, is_part=True)._container(family, arguments):
                return _from_cell(rule, self.options.delimiter) if self.is_cell else rule
            return self._scalar(family, arguments) or Rule(dump)
        except ValueError:  # Such as an enum whose names are not UTF-8.
            return Rule(dump)

    def _container(self, family: str, arguments: Sequence[str]) -> Rule | None:
        match family, arguments:
            case "Array", [item]:
                return containers.array(self.rule(item))
            case "QBit", [item, length, *_]:
                return containers.vector(self.rule(item), int(length))
            case "Map", [key, item]:
                return containers.mapping(self._key(key), self.rule(item))
            case "Tuple", _:
                parts = [split_label(element) for element in arguments]
                names = [name for name, _ in parts if name is not None]
                required = [name for name, part in parts if name is not None and _lacks_default(part)]
                return containers.record(names, [self.rule(part) for _, part in parts], required)
            case "JSON" | "Object", _:
                return self._replace(in_json=True)._json(arguments if family == "JSON" else ())
        return None

    def _key(self, type_name: str) -> Rule:
        """A key always stands in quotes, and from there ClickHouse cannot read every type."""
        family, _ = family_of(type_name)
        if family in ("Bool", "Array", "Tuple", "Map", "JSON", "QBit", "Variant"):
            remedy = f"ClickHouse cannot read a Map with {family} keys from JSON, so send it to / as Values"
            return _refusing("no entry", remedy)
        return self.rule("String" if family == "Dynamic" else type_name)

    def _json(self, arguments: Sequence[str]) -> Rule:
        typed, skipped = {}, []
        for argument in arguments:
            name, rest = split_label(argument)
            if argument.startswith("SKIP "):
                skipped += [] if rest.startswith("REGEXP '") else [unquote(rest)]
            elif name is not None and not rest.isdigit():  # not a limit, such as max_dynamic_paths=8
                typed[name] = self.rule(rest)
        few_types = any(argument.startswith("max_dynamic_types=") for argument in arguments)
        return untyped.json_object(typed, skipped, few_types=few_types)

    def _scalar(self, family: str, arguments: Sequence[str]) -> Rule | None:
        options = self.options
        match family, arguments:
            case _ if bounds := integer_range(family):
                rule = numbers.integer(family, *bounds, options)
                return _in_quotes(rule) if self.in_json and bounds[1] >= 2**64 else rule
            case "Float32" | "Float64" | "BFloat16", []:
                return numbers.floating(family, options)
            case "Decimal", _ if self.in_variant and self.is_part and not self.in_json:
                return _refusing(
                    "no value", "ClickHouse cannot read a Decimal this deep in a Variant from JSON"
                )
            case "Decimal", [precision, scale]:
                rule = numbers.decimal(int(precision), int(scale), options)
                return _in_quotes(rule) if self.in_json else rule
            case "Date" | "Date32", []:
                return times.day(family, options)
            case "DateTime", zone:
                return times.moment(None, unquote(zone[0]) if zone else self.timezone, options)
            case "DateTime64", [scale, *zone]:
                return times.moment(int(scale), unquote(zone[0]) if zone else self.timezone, options)
            case "Time" | "Time64", _:
                return times.clock(int(arguments[0]) if family == "Time64" else None, options)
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
            case "Nullable", [inner]:
                return containers.nullable(self.rule(inner))
            case "Variant", members:
                place = self._replace(is_cell=False, in_variant=True, is_part=False)
                rules = [place.rule(member) for member in members]
                delimiter = options.delimiter if self.is_cell else None
                return variants.variant(members, rules, in_json=self.in_json, delimiter=delimiter)
            case "Dynamic", _ if self.is_cell:
                return untyped.dynamic_cell(options.delimiter)
            case "Dynamic", _:
                return Rule(untyped.json_value) if self.in_json else untyped.dynamic()
            case "AggregateFunction", _:
                remedy = "send it to / as RowBinary or Native, or fill it from a materialized view"
                return _refusing("no value", f"an aggregate function's state is binary, so {remedy}")
        return None


def _lacks_default(type_name: str) -> bool:
    """ClickHouse fills a tuple's missing Enum with 0, even where no name has that number."""
    family, arguments = family_of(type_name, keep_nullable=True)
    if family == "Tuple":
        return any(map(_lacks_default, element_types(arguments)))
    return family.startswith("Enum") and all(split_label(member)[1] != "0" for member in arguments)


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
            text = value.strip()
            return f'"{IPv6Address(text if ":" in text else f"::ffff:{IPv4Address(text)}")}"'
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


def _from_cell(rule: Rule, delimiter: str) -> Rule:
    def convert(value: Value) -> str:
        return rule.convert(parse_cell(value, delimiter) if isinstance(value, str) else value)

    return Rule(convert)


def _in_quotes(rule: Rule) -> Rule:
    """Inside a JSON column, ClickHouse reads a bare number through 64 bits and would lose digits."""
    return Rule(lambda value: quote(rule.convert(value)), pattern=rule.pattern and f'(?=")(?:{rule.pattern})')


def _refusing(expected: str, remedy: str) -> Rule:
    def convert(value: Value) -> str:
        raise Mismatch(value, expected, remedy)

    return Rule(convert)
