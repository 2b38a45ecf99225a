"""Has a query read times in the zone that a plain insert uses under a client's `session_timezone`. Pure.

In a query, `DateTime` means the session's zone. In a table it means the server's, except that newer servers
parse text formats by the session's. The SQL finds out by itself which kind of server it runs on.
"""

import re
from collections.abc import Sequence

from sidecar.clickhouse.functions import with_names_replaced
from sidecar.clickhouse.type_names import uses_type
from sidecar.formats.binary import BINARY
from sidecar.model import Column, Shape
from sidecar.sql.quoting import quote_name, quote_string

_MARK = "the zone of a plain insert"
_STRING_OR_TIME = re.compile(
    r"""'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`|\bDateTime(?=[,)\n]|$)|\bDateTime64\(\d\)""", re.DOTALL
)
_IS_A_TIME = re.compile(r"(Nullable\()?DateTime(64\(\d\))?\)?")
_NOT_CAST_BETWEEN_ZONES = ("Variant", "JSON", "AggregateFunction")
_ZONE_OF_TEXT = (
    "if((SELECT formatRow('CSV', any(metadata_modification_time)) FROM system.tables WHERE database = '') "
    "= formatRow('CSV', toDateTime(0)), timezone(), serverTimezone())"
)


def has_session_zone(shape: Shape) -> bool:
    return bool(dict(shape.settings).get("session_timezone"))


def marked_type(name: str) -> str:
    """The type with a mark for its zone, which `with_zone` fills in, wherever it names none."""
    if any(uses_type(name, family) for family in _NOT_CAST_BETWEEN_ZONES):
        return name

    def mark(found: re.Match[str]) -> str:
        if found[0] == "DateTime":
            return f"DateTime('{_MARK}')"
        if found[0].startswith("DateTime64"):
            return f"{found[0][:-1]}, '{_MARK}')"
        return found[0]

    return _STRING_OR_TIME.sub(mark, name)


def with_zone(structure: str, shape: Shape) -> str:
    """SQL for the text of a structure, from a string literal that has marked types."""
    zone = "serverTimezone()" if shape.format in BINARY else _ZONE_OF_TEXT
    return f"replaceAll({structure}, {quote_string(_MARK)}, {zone})"


def in_server_zone(expression: str, columns: Sequence[Column]) -> str:
    """A default such as `toDate(at)` sees these columns in the server's zone, however they were parsed."""
    times = (column.name for column in columns if _IS_A_TIME.fullmatch(column.type))
    return with_names_replaced(
        expression, {name: f"toTimeZone({quote_name(name)}, serverTimezone())" for name in times}
    )
