"""The Python values that `before_store` sees, from JSON and back, with every digit kept. Pure."""

import json
import math
from datetime import date
from decimal import Decimal
from json.encoder import encode_basestring
from typing import Any
from uuid import UUID

from sidecar.sql import quote_string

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


def to_json(value: Any) -> str:
    """Raises TypeError for a value that JSON cannot hold."""
    if isinstance(value, str):
        return encode_basestring(value)
    if isinstance(value, dict):
        return f"{{{','.join([f'{encode_basestring(k)}:{to_json(v)}' for k, v in value.items()])}}}"
    if isinstance(value, list | tuple):
        return f"[{','.join(map(to_json, value))}]"
    if value is None:
        return "null"
    return f'"{to_text(value)}"' if isinstance(value, date | UUID) else to_text(value)


def to_text(value: Any) -> str:
    """A value that is not None, as ClickHouse reads it from a cell of CSV."""
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, float) and not math.isfinite(value):
        return json.dumps(value)
    if isinstance(value, int | Decimal | float | str | UUID):
        return str(value)
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, list | tuple):
        return f"[{','.join(map(_element, value))}]"
    if isinstance(value, dict):
        return to_json(value)
    raise TypeError(f"{type(value).__name__} cannot be stored")


def _element(value: Any) -> str:
    if isinstance(value, str | date | UUID):
        return quote_string(to_text(value))
    return "NULL" if value is None else to_text(value)
