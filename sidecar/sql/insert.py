"""Reads the head of an INSERT statement, up to the first byte of its data."""

import re
from collections.abc import Mapping
from enum import StrEnum

from msgspec import Struct
from msgspec.structs import replace

from sidecar.model import Pairs
from sidecar.sql.cursor import MAX_STATEMENT_BYTES, Cursor, OutOfText
from sidecar.sql.format_names import canonical_format
from sidecar.sql.lexer import TokenKind
from sidecar.sql.quoting import quote_name, quote_string

# In a URL these are not settings, so a SETTINGS clause must not be able to put them there.
_NOT_A_SETTING = re.compile(
    r"param_.*|query|query_id|database|default_format|user|password|quota_key|role|profile|(de)?compress"
    r"|session_(id|timeout|check)|close_session|stacktrace|buffer_size|wait_end_of_query|.*[^A-Za-z0-9_].*",
    re.DOTALL,
)


class Reason(StrEnum):
    """Why an insert cannot be buffered. Fit for a metric's label."""

    SELECT = "select"
    FUNCTION = "function"
    INFILE = "infile"
    COLUMNS = "columns"
    SETTINGS = "settings"
    TOO_LONG = "too_long"
    UNPARSABLE = "unparsable"


class NotInsert(Struct, frozen=True):
    """The text does not begin with INSERT."""


class Incomplete(Struct, frozen=True):
    """What the text is depends on bytes that have not come yet."""


class Unbufferable(Struct, frozen=True):
    """An insert that only ClickHouse can carry out, or refuse."""

    reason: Reason
    format: str = ""
    data_offset: int | None = None
    """Where the data in `format` begins, if the statement takes any."""
    database: str | None = None
    table: str = ""
    """Empty if the statement names none, or could not be read that far."""


class Insert(Struct, frozen=True):
    """An insert of data into a table."""

    database: str | None
    table: str
    columns: str
    """The column list as canonical SQL, with its parentheses; empty for all columns."""
    names: tuple[str, ...] | None
    """The columns' names, if there is a list and it holds only names."""
    settings: Pairs
    """The SETTINGS clause as URL parameters, sorted by name."""
    format: str
    """In canonical spelling; always a bare word."""
    data_offset: int


Parsed = Insert | Unbufferable | NotInsert | Incomplete


def parse_insert(text: bytes, params: Mapping[str, str] = {}, *, complete: bool = True) -> Parsed:
    """Says what `text` is, without reading its data. Never raises.

    `text` is the URL's query, a newline and the body, as ClickHouse joins them, or the body alone. `params`
    has the values of `{name:Identifier}` by name, without `param_`. With `complete=False` more text may
    follow, and any answer but `Incomplete` holds whatever follows.
    """
    try:
        cursor = Cursor(text, params, complete)
        return _insert(cursor) if cursor.take(b"INSERT") else NotInsert()
    except OutOfText:
        return Unbufferable(Reason.TOO_LONG) if len(text) > MAX_STATEMENT_BYTES else Incomplete()
    except ValueError:
        return Unbufferable(Reason.UNPARSABLE)


def _insert(cursor: Cursor) -> Insert | Unbufferable:
    cursor.expect(b"INTO")
    cursor.take(b"TABLE")
    if cursor.take(b"FUNCTION"):
        return _skip_to_data(cursor, Reason.FUNCTION)
    database, table = None, cursor.name()
    if cursor.take(b"."):
        database, table = table, cursor.name()
    try:
        parsed = _into_table(cursor, database, table)
    except ValueError:
        parsed = Unbufferable(Reason.UNPARSABLE)
    return parsed if isinstance(parsed, Insert) else replace(parsed, database=database, table=table)


def _into_table(cursor: Cursor, database: str | None, table: str) -> Insert | Unbufferable:
    columns: list[tuple[str, str | None]] = []
    if cursor.take(b"("):
        if cursor.at(b"SELECT", b"WITH", b"("):
            return _skip_to_data(cursor, Reason.SELECT, depth=1)
        while not columns or (cursor.take(b",") and not cursor.at(b")")):
            columns.append(_column(cursor))
        if not cursor.take(b")"):
            return _skip_to_data(cursor, Reason.COLUMNS, depth=1)

    settings: dict[str, str] = {}
    while cursor.take(b"," if settings else b"SETTINGS"):
        name = cursor.name()
        value = _setting_value(cursor) if cursor.take(b"=") else "1"
        if value is None or _NOT_A_SETTING.fullmatch(name):
            return _skip_to_data(cursor, Reason.SETTINGS)
        settings[name] = value

    if cursor.take(b"FROM"):
        return Unbufferable(Reason.INFILE) if cursor.at(b"INFILE") else _skip_to_data(cursor, Reason.SELECT)
    if cursor.at(b"SELECT", b"WITH", b"("):
        return _skip_to_data(cursor, Reason.SELECT)
    format_name, data_offset = _data(cursor)
    names = tuple(name for _, name in columns if name)
    return Insert(
        database,
        table,
        f"({', '.join(sql for sql, _ in columns)})" if columns else "",
        names if 0 < len(names) == len(columns) else None,
        tuple(sorted(settings.items())),
        format_name,
        data_offset,
    )


def _column(cursor: Cursor) -> tuple[str, str | None]:
    """One element of the column list as SQL, and the column's name unless it is a matcher."""
    if cursor.take(b"*"):
        return "*" + _exceptions(cursor), None
    is_keyword = cursor.at(b"COLUMNS")
    parts = [cursor.name()]
    if is_keyword and cursor.take(b"("):
        matcher = f"COLUMNS({_pattern_or_names(cursor, many=True)})"
        cursor.expect(b")")
        return matcher + _exceptions(cursor), None
    while cursor.take(b"."):
        parts.append(cursor.name())
    return ".".join(map(quote_name, parts)), ".".join(parts)


def _exceptions(cursor: Cursor) -> str:
    sql = ""
    while cursor.take(b"EXCEPT"):
        sql += " EXCEPT STRICT" if cursor.take(b"STRICT") else " EXCEPT"
        enclosed = cursor.take(b"(")
        sql += f" ({_pattern_or_names(cursor, many=enclosed)})"
        if enclosed:
            cursor.expect(b")")
    return sql


def _pattern_or_names(cursor: Cursor, *, many: bool) -> str:
    if cursor.peek().kind is TokenKind.STRING:
        return quote_string(cursor.next().value())
    names = [cursor.name()]
    while many and cursor.take(b","):
        names.append(cursor.name())
    return ", ".join(map(quote_name, names))


def _setting_value(cursor: Cursor) -> str | None:
    """A literal as a URL would carry it. None for anything else, such as DEFAULT or a map."""
    if cursor.peek().kind is TokenKind.STRING:
        return cursor.next().value()
    if cursor.take(b"TRUE"):
        return "1"
    if cursor.take(b"FALSE"):
        return "0"
    sign = "" if cursor.take(b"+") or not cursor.take(b"-") else "-"
    if cursor.peek().kind is not TokenKind.NUMBER:
        return None
    number = cursor.next().value().replace("_", "").lower()
    if number.isdigit():
        return sign + str(int(number))
    # A setting's type decides what becomes of 1e3 or 0x10, and a URL would not be read the same way.
    return sign + number if re.fullmatch(r"\d+\.\d*[1-9]0*", number) else None


def _data(cursor: Cursor) -> tuple[str, int]:
    """Reads `VALUES` or `FORMAT name`, and gives the format and the offset of the data."""
    if cursor.take(b"VALUES"):
        return "Values", cursor.start_of_values()
    cursor.expect(b"FORMAT")
    name = cursor.next().value() if cursor.peek().kind in (TokenKind.WORD, TokenKind.NAME) else ""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise ValueError("expected a format")
    return canonical_format(name), cursor.start_of_data()


def _skip_to_data(cursor: Cursor, reason: Reason, depth: int = 0) -> Unbufferable:
    """Passes over the rest of a statement that will not be buffered, to see whether data follows it."""
    selects, reads_input = reason is Reason.SELECT, False
    while cursor.peek().kind is not TokenKind.ERROR and not cursor.at(b";"):
        if not depth and (
            (reads_input and cursor.at(b"FORMAT")) or (not selects and cursor.at(b"FORMAT", b"VALUES"))
        ):
            return Unbufferable(reason, *_data(cursor))
        word = cursor.next().text.upper()
        depth += (word == b"(") - (word == b")")
        selects |= not depth and word in (b"SELECT", b"WITH", b"FROM")
        reads_input |= word == b"INPUT" and cursor.at(b"(")
    return Unbufferable(reason)
