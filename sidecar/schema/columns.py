"""Checks a whole column at once, for its most usual spelling, without a Python loop over its values.

A column is its values' JSON, each after a NUL, which JSON never holds. An absent value is empty.
"""

import re
import string
from collections.abc import Callable
from typing import TypeAlias

Proof: TypeAlias = Callable[[bytes, int], bool]
"""Takes a column and its number of values. False only means that they must be looked at one by one."""

_DIGITS = string.digits.encode()
_DIGITS_TO_ZERO = bytes.maketrans(_DIGITS, b"0" * len(_DIGITS))
_HEX_TO_ZERO = bytes.maketrans(string.hexdigits.encode(), b"0" * len(string.hexdigits))


def dashed_uuids(column: bytes, count: int) -> bool:
    return column.translate(_HEX_TO_ZERO) == b'\0"00000000-0000-0000-0000-000000000000"' * count


def naturals(most_digits: int) -> Proof:
    too_long = b"0" * (most_digits + 1)

    def proof(column: bytes, count: int) -> bool:
        return column.replace(b"\0", b"0").isdigit() and too_long not in column.translate(_DIGITS_TO_ZERO)

    return proof


def times_of_one_hour(pattern: str, scale: int) -> Proof:
    """Passes if the first time matches `pattern`, and the rest differ only from their minute on."""
    is_good = re.compile(pattern.encode()).fullmatch
    up_to_free_end = re.compile(rb'\0"[^:\0]{13}:\d\d:\d\d(?:\.\d{0,%d})?' % scale).match
    minute, second = 16, 19

    def proof(column: bytes, count: int) -> bool:
        width = len(column) // count
        first = column[:width]
        if width * count != len(column) or not (free := up_to_free_end(first)) or not is_good(first, 1):
            return False
        levelled = bytearray(column)
        for place in (minute, minute + 1, second, second + 1, *range(second + 3, free.end())):
            if column[place::width].translate(None, _DIGITS[:6] if place in (minute, second) else _DIGITS):
                return False
            levelled[place::width] = first[place : place + 1] * count
        return levelled == first * count

    return proof
