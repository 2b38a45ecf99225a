"""Integers, decimals and floats, in the ways that people and programs write them."""

import math
import operator
import re
import struct
from decimal import Decimal
from typing import Annotated

from msgspec import Meta

from sidecar.formats.json_values import Number, Value
from sidecar.schema import columns
from sidecar.schema.options import Options
from sidecar.schema.values import Mismatch, Rule

_PLAIN = r"[+-]?(?:[0-9]+(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][+-]?[0-9]{1,6})?"
_NOT_FINITE = {"nan": "nan", "inf": "inf", "infinity": "inf", "-inf": "-inf", "-infinity": "-inf"}
_SPACES = " \u00a0\u202f\u2009'\u2019"
# How each is packed, up to where it holds every whole number, and a bound just below its largest value.
_FLOATS = {
    "BFloat16": ("<f", 2**8, 3.38e38),
    "Float32": ("<f", 2**24, 3.4e38),
    "Float64": ("<d", 2**53, 1.79e308),
}
_FLAGS = {"true": 1, "false": 0}


class _NumberReader:
    """Reads a number exactly. Each value is judged alone, so a file reads the same however it is cut."""

    def __init__(self, options: Options, expected: str, *, whole: bool = False) -> None:
        self._expected = expected
        self._marks = options.decimal or ".,"
        self._plain = re.compile(_PLAIN).fullmatch
        self._grouped = {
            mark: re.compile(
                rf"[+-]?[1-9][0-9]{{0,2}}([{group}{_SPACES}])[0-9]{{3}}(?:\1[0-9]{{3}})*(?:[{mark}][0-9]+)?"
            ).fullmatch
            for mark, group in (".,", ",.")
        }
        # 1,234 always has two readings. 1.234 has too where a point may well group thousands: in a file
        # with semicolons, and in a whole number.
        doubtful = ".," if whole or not _point_is_sure(options) else ","
        self._doubtful = re.compile(
            "(?!)" if options.decimal else rf"[+-]?[1-9][0-9]{{0,2}}[{doubtful}][0-9]{{3}}"
        ).fullmatch

    def __call__(self, value: Value) -> Decimal:
        if not isinstance(value, str):
            raise Mismatch(value, self._expected)
        if isinstance(value, Number):
            if self._plain(value):
                return Decimal(value)
            raise Mismatch(value, self._expected)
        text = value.strip().replace("\u2212", "-")
        if self._doubtful(text):
            raise Mismatch(
                value,
                self._expected,
                "its mark may be a decimal mark or divide thousands, so add decimal=point or decimal=comma",
            )
        for mark in self._marks:
            grouped = self._grouped[mark](text)
            digits = text.replace(grouped[1], "") if grouped else text
            if (mark == "." or "." not in digits) and self._plain(digits := digits.replace(mark, ".")):
                return Decimal(digits)
        raise Mismatch(value, self._expected)


def _point_is_sure(options: Options) -> bool:
    return options.decimal == "." if options.decimal else options.delimiter != ";"


def integer(name: str, low: int, high: int, options: Options) -> Rule:
    is_short = high < 2**64
    expected = (
        f"a whole number from {low} to {high} ({name})" if is_short else f"a whole number that fits {name}"
    )
    read = _NumberReader(options, expected, whole=True)
    digits = f"{'-?' if low else ''}(?:{_up_to(high)})|0"
    is_good = re.compile(digits).fullmatch

    def convert(value: Value) -> str:
        if isinstance(value, str) and is_good(value):
            return value
        word = str(value).lower() if isinstance(value, bool | str) else ""
        number = _FLAGS[word] if word in _FLAGS else read(value)
        if not low <= number <= high or number != int(number):
            raise Mismatch(value, expected)
        return str(int(number))

    pattern = f'{digits}|"(?:{digits})"'
    if high >= 2**63:  # where msgspec's bounds end
        return Rule(convert, None, pattern, columns.naturals(len(str(high)) - 1), digits)
    return Rule(convert, Annotated[int, Meta(ge=low, le=high)], pattern, plain=digits)


def _up_to(limit: int) -> str:
    """A pattern for 1 to `limit`."""
    text = str(limit)
    ways = [f"[1-9][0-9]{{0,{len(text) - 2}}}"]
    for place, digit in enumerate(map(int, text)):
        if digit > (lowest := 0 if place else 1):
            ways.append(f"{text[:place]}[{lowest}-{digit - 1}][0-9]{{{len(text) - place - 1}}}")
    return "|".join([*ways, text])


def decimal(precision: int, scale: int, options: Options) -> Rule:
    before = precision - scale
    expected = (
        f"a number with at most {before} digits before the point and {scale} after it "
        f"(Decimal({precision}, {scale}))"
    )
    read = _NumberReader(options, expected)

    def convert(value: Value) -> str:
        number = read(value)
        if not number:
            return "0"
        if -scale <= number.adjusted() < before:
            whole, _, fraction = f"{number:f}".partition(".")
            if len(fraction := fraction.rstrip("0")) <= scale:
                return f"{whole}.{fraction}" if fraction else whole
        raise Mismatch(value, expected, "round it, or widen the column")

    digits = f"-?(?:0|[1-9][0-9]{{0,{before - 1}}})" if before else "-?0"
    digits += rf"(?:\.[0-9]{{1,{scale}}}|)" if scale else ""
    return Rule(convert, pattern=f'{digits}|"{digits}"' if _point_is_sure(options) else digits)


def floating(name: str, options: Options) -> Rule:
    expected = f"a number that fits {name}"
    read = _NumberReader(options, expected)
    layout, exact, largest = _FLOATS[name]
    survives = operator.eq if name == "BFloat16" else _survives
    digits = min(len(str(exact)) - 1, 7)
    fraction = r"(?:\.[0-9]+)?" if _point_is_sure(options) else ""
    plain = f"-?(?:0|[1-9][0-9]{{0,{digits - 1}}}){fraction}"
    is_good = re.compile(plain).fullmatch

    def convert(value: Value) -> str:
        if isinstance(value, str) and is_good(value):
            return value
        if isinstance(value, str) and (word := _NOT_FINITE.get(value.strip().lower().removeprefix("+"))):
            return f'"{word}"'
        number = read(value)
        try:
            packed = struct.pack(layout, near := float(number))
        except OverflowError:
            raise Mismatch(value, expected) from None
        # ClickHouse makes a BFloat16 by dropping the lower half of a Float32.
        (stored,) = struct.unpack(layout, b"\0\0" + packed[2:] if name == "BFloat16" else packed)
        if math.isinf(stored):
            raise Mismatch(value, expected)
        # A fraction is expected to be rounded. A whole number is more likely an id or a count.
        is_whole = number.as_tuple().exponent == 0 and "e" not in str(value).lower()
        if abs(near) >= exact and is_whole and not survives(number, stored):
            raise Mismatch(value, expected, f"it would be stored as {stored:.0f}, so use a wider type")
        return value if isinstance(value, Number) else repr(near)

    annotation = Annotated[int, Meta(ge=-exact, le=exact)] | Annotated[float, Meta(ge=-largest, le=largest)]
    return Rule(convert, annotation, rf"-?[0-9]{{1,{digits}}}|-?[0-9]{{1,30}}\.[0-9]+", plain=plain)


def _survives(number: Decimal, stored: float) -> bool:
    """Whether the float, rounded to the number's significant digits, is the number again."""
    significant = len(f"{number.copy_abs():f}".rstrip("0"))
    return Decimal(f"{stored:.{significant - 1}e}") == number
