"""Reads and writes JSON values so that a number keeps its digits and an object keeps a repeated key."""

import json
from collections.abc import Callable
from datetime import date
from decimal import Decimal
from json.encoder import encode_basestring
from typing import TypeAlias
from uuid import UUID


class Number(str):
    """A JSON number, as it was written."""

    __slots__ = ()


class Object(tuple[tuple[str, "Value"], ...]):
    """A JSON object, as the pairs that were written."""

    __slots__ = ()


Value: TypeAlias = "bool | str | list[Value] | Object | None"

quote = encode_basestring

load: Callable[[str], Value] = json.JSONDecoder(
    object_pairs_hook=Object, parse_int=Number, parse_float=Number, parse_constant=Number
).decode
"""Parses JSON, or raises ValueError or RecursionError."""


def dump(value: object) -> str:
    """Writes a `Value`, or a value that a plugin made, without spaces. Raises TypeError for any other."""
    if isinstance(value, str):
        return value if isinstance(value, Number) else quote(value)
    if isinstance(value, (Object, dict)):
        pairs = value.items() if isinstance(value, dict) else value
        return "{" + ",".join([f"{quote(key)}:{dump(item)}" for key, item in pairs]) + "}"
    if isinstance(value, (list, tuple)):
        return "[" + ",".join(map(dump, value)) + "]"
    if value is None:
        return "null"
    if isinstance(value, bool):
        return "true" if value else "false"
    if isinstance(value, (int, Decimal)):
        return str(value)
    if isinstance(value, float):
        return json.dumps(value)
    if isinstance(value, date):
        return f'"{value.isoformat()}"'
    if isinstance(value, UUID):
        return f'"{value}"'
    raise TypeError(f"{type(value).__name__} cannot be stored")
