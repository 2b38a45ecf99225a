"""The Python values that `before_store` sees, from JSON and back, with every digit kept. Pure."""

import contextlib
import json
import re
from collections.abc import Sequence
from datetime import date
from decimal import Decimal
from itertools import chain
from typing import Any
from uuid import UUID

import msgspec

from sidecar.formats.json_values import dump
from sidecar.sql.quoting import quote_string

_MAX_INT_DIGITS = 100
"""More than any integer column holds, and few enough for Python to convert."""


class _WrittenDecimal(Decimal):
    """Prints as it was written, such as `1e3`, since a String column stores that text."""

    __slots__ = ("_text",)

    def __init__(self, text: str) -> None:
        self._text = text

    def __str__(self) -> str:
        return self._text


def _integer(text: str) -> int | Decimal:
    return _WrittenDecimal(text) if text == "-0" or len(text) > _MAX_INT_DIGITS else int(text)


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(value := dict(pairs)) < len(pairs):
        raise ValueError("an object has the same key twice")
    return value


from_json = json.JSONDecoder(
    object_pairs_hook=_object, parse_int=_integer, parse_float=_WrittenDecimal, parse_constant=_WrittenDecimal
).decode
"""Raises ValueError, ArithmeticError or RecursionError."""


def _as_written(value: object) -> msgspec.Raw:
    if not isinstance(value, _WrittenDecimal):
        raise TypeError
    return msgspec.Raw(str(value))


_PLAIN = {str, int, bool, type(None), _WrittenDecimal, dict, list}
"""msgspec writes these as `dump` does. It would write others in its own way, such as NaN as null."""
_DECODER = msgspec.json.Decoder(float_hook=_WrittenDecimal)
_ENCODER = msgspec.json.Encoder(enc_hook=_as_written)
_ESCAPED_MARK = re.compile(rb"\\u002[2dD]")


def from_json_quickly(lines: bytes) -> list[Any] | None:
    """What `from_json` gives for each line, or None if that is not certain.

    msgspec reads -0 as 0, and keeps the last of two equal keys. Either shows as a mark that has gone missing.
    """
    try:
        again = _ENCODER.encode(values := _DECODER.decode_lines(lines))
    except (ValueError, ArithmeticError, RecursionError):
        return None
    is_whole = again.count(b'"') == lines.count(b'"') and again.count(b"-") == lines.count(b"-")
    return values if is_whole and not _ESCAPED_MARK.search(lines) else None


def to_json_lines(rows: Sequence[Any]) -> bytes:
    """Raises as `dump` does."""
    with contextlib.suppress(TypeError, ValueError):
        data = _ENCODER.encode_lines(rows)  # first, since it raises for a list that holds itself
        if _are_plain(rows):
            return data
    # Half of a surrogate pair goes back as the escape that it came as, and the check names it.
    return "".join([dump(row) + "\n" for row in rows]).encode(errors="backslashreplace")


def _are_plain(values: Sequence[Any]) -> bool:
    while (kinds := set(map(type, values))) <= _PLAIN:
        if not kinds & {dict, list}:
            return True
        objects = [value for value in values if type(value) is dict]
        if not set(map(type, chain(*objects))) <= {str}:
            break
        values = [*chain(*map(dict.values, objects), *(value for value in values if type(value) is list))]
    return False


def to_text(value: Any) -> str:
    """A value that is not None, as ClickHouse reads it from a cell of CSV. Raises as `dump` does."""
    if isinstance(value, str | UUID):
        return str(value)
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_element, value))}]"
    return dump(value)


def _element(value: Any) -> str:
    if isinstance(value, str | date | UUID):
        return quote_string(to_text(value))
    return "NULL" if value is None else to_text(value)
