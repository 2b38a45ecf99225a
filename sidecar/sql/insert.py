"""Reads the head of an INSERT statement, up to the first byte of its data."""

import re
from collections.abc import Mapping
from enum import StrEnum
from functools import lru_cache

from msgspec import Struct
from msgspec.structs import replace

from sidecar.model import Pairs
from sidecar.sql.format_names import canonical_format
from sidecar.sql.lexer import TokenKind
from sidecar.sql.quoting import quote_name
from sidecar.sql.reader import MAX_STATEMENT_BYTES, OutOfText, TokenReader

# In a URL these are not settings, so a SETTINGS clause must not be able to put them there.
_NOT_A_SETTING = re.compile(
    r"param_.*|query|query_id|database|default_format|user|password|quota_key|role|profile|(de)?compress"
    r"|session_(id|timeout|check)|close_session|stacktrace|buffer_size|wait_end_of_query|.*[^A-Za-z0-9_].*",
    re.DOTALL,
)


class PassReason(StrEnum):
    """Why an insert is passed through instead of buffered. Its values label a metric."""

    SELECT = "select"
    FUNCTION = "function"
    INFILE = "infile"
    COLUMNS = "columns"
    SETTINGS = "settings"
    TOO_LONG = "too_long"
    UNPARSABLE = "unparsable"


class NotInsert(Struct, frozen=True):
    """The statement is no INSERT."""


class Incomplete(Struct, frozen=True):
    """What the text is depends on bytes that have not come yet."""


class Unbufferable(Struct, frozen=True):
    """An insert that only ClickHouse can carry out, or refuse."""

    reason: PassReason
    format: str = ""
    data_offset: int | None = None
    """Where the data in `format` begins, if the statement takes any."""
    database: str | None = None
    table: str = ""
    """Empty if the statement names none, or could not be read that far."""


class ColumnList(Struct, frozen=True):
    """The columns that an insert fills. With no `names`, they are all the table's but the `excluded`."""

    names: tuple[str, ...] = ()
    """Unquoted. A nested column is `nest.a`, however it was spelt."""
    excluded: tuple[str, ...] = ()
    sql: str = ""
    """In canonical spelling, with its parentheses."""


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
        reader = TokenReader(text, params, complete)
        if reader.take(b"WITH"):
            return _after_with(reader)
        return _insert(reader) if reader.take(b"INSERT") else NotInsert()
    except OutOfText:
        return Unbufferable(PassReason.TOO_LONG) if len(text) > MAX_STATEMENT_BYTES else Incomplete()
    except ValueError:
        return Unbufferable(PassReason.UNPARSABLE)


@lru_cache(64)
def parse_column_list(sql: str) -> ColumnList:
    """Reads `Insert.columns`. A stored list with any other matcher reads as a name that no table has."""
    if not sql:
        return ColumnList()
    return _column_list(TokenReader(sql[1:].encode(), {}, complete=True)) or ColumnList((sql,))


def _after_with(reader: TokenReader) -> Unbufferable | NotInsert:
    """The WITH clause of an INSERT ... SELECT may stand before the INSERT."""
    depth = 0
    while reader.peek().kind is not TokenKind.ERROR and (depth or not reader.at(b"SELECT", b";")):
        word = reader.next().text.upper()
        depth += (word == b"(") - (word == b")")
        if word == b"INSERT" and reader.at(b"INTO"):
            parsed = _insert(reader)
            if isinstance(parsed, Unbufferable):
                return parsed
            return Unbufferable(PassReason.UNPARSABLE, database=parsed.database, table=parsed.table)
    return NotInsert()


def _insert(reader: TokenReader) -> Insert | Unbufferable:
    reader.expect(b"INTO")
    reader.take(b"TABLE")
    if reader.take(b"FUNCTION"):
        return _skip_to_data(reader, PassReason.FUNCTION)
    database, table = reader.table()
    try:
        parsed = _into_table(reader, database or None, table)
    except ValueError:
        parsed = Unbufferable(PassReason.UNPARSABLE)
    return parsed if isinstance(parsed, Insert) else replace(parsed, database=database or None, table=table)


def _into_table(reader: TokenReader, database: str | None, table: str) -> Insert | Unbufferable:
    columns = ColumnList()
    if reader.take(b"("):
        if reader.at(b"SELECT", b"WITH", b"("):
            return _skip_to_data(reader, PassReason.SELECT, depth=1)
        listed = _column_list(reader)
        if listed is None:
            return _skip_to_data(reader, PassReason.COLUMNS, depth=1)
        columns = listed

    settings: dict[str, str] = {}
    while reader.take(b"," if settings else b"SETTINGS"):
        name = reader.name()
        value = _setting_value(reader) if reader.take(b"=") else "1"
        if value is None or _NOT_A_SETTING.fullmatch(name):
            return _skip_to_data(reader, PassReason.SETTINGS)
        settings[name] = value

    if reader.take(b"FROM"):
        if reader.at(b"INFILE"):
            return Unbufferable(PassReason.INFILE)
        return _skip_to_data(reader, PassReason.SELECT)
    if reader.at(b"SELECT", b"WITH", b"("):
        return _skip_to_data(reader, PassReason.SELECT)
    format_name, data_offset = _data(reader)
    return Insert(
        database,
        table,
        columns.sql,
        columns.names or None,
        tuple(sorted(settings.items())),
        format_name,
        data_offset,
    )


def _column_list(reader: TokenReader) -> ColumnList | None:
    """Reads from after the opening parenthesis. None if only ClickHouse can tell which columns it means."""
    if reader.take(b"*"):
        return _asterisk(reader)
    paths: list[list[str]] = []
    while not paths or (reader.take(b",") and not reader.at(b")")):
        if reader.at(b"*"):
            return None
        paths.append(_names(reader, b"."))
    if not reader.take(b")"):
        return None
    spelt = ", ".join(".".join(map(quote_name, path)) for path in paths)
    return ColumnList(names=tuple(map(".".join, paths)), sql=f"({spelt})")


def _asterisk(reader: TokenReader) -> ColumnList | None:
    """Reads what follows `*`, which may be `EXCEPT a` or `EXCEPT (a, b)`."""
    if reader.take(b")"):
        return ColumnList(sql="(*)")
    if not reader.take(b"EXCEPT") or reader.at(b"STRICT") or reader.peek().kind is TokenKind.STRING:
        return None
    if reader.take(b"("):
        if reader.peek().kind is TokenKind.STRING:
            reader.next()
            reader.expect(b")")
            return None
        excluded = _names(reader, b",")
        reader.expect(b")")
    else:
        excluded = [reader.name()]
    if not reader.take(b")"):
        return None
    return ColumnList(excluded=tuple(excluded), sql=f"(* EXCEPT ({', '.join(map(quote_name, excluded))}))")


def _names(reader: TokenReader, separator: bytes) -> list[str]:
    names = [reader.name()]
    while reader.take(separator):
        names.append(reader.name())
    return names


def _setting_value(reader: TokenReader) -> str | None:
    """A literal as a URL would carry it. None for anything else, such as DEFAULT or a map."""
    if reader.peek().kind is TokenKind.STRING:
        return reader.next().value()
    if reader.take(b"TRUE"):
        return "1"
    if reader.take(b"FALSE"):
        return "0"
    sign = "" if reader.take(b"+") or not reader.take(b"-") else "-"
    if reader.peek().kind is not TokenKind.NUMBER:
        return None
    number = reader.next().value().replace("_", "").lower()
    if number.isdigit():
        return sign + str(int(number))
    # A setting's type decides what becomes of 1e3 or 0x10, and a URL would not be read the same way.
    return sign + number if re.fullmatch(r"\d+\.\d*[1-9]0*", number) else None


def _data(reader: TokenReader) -> tuple[str, int]:
    """Reads `VALUES` or `FORMAT name`, and gives the format and the offset of the data."""
    if reader.take(b"VALUES"):
        return "Values", reader.start_of_values()
    reader.expect(b"FORMAT")
    name = reader.next().value() if reader.peek().kind in (TokenKind.WORD, TokenKind.NAME) else ""
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,99}", name):
        raise ValueError("expected a format")
    return canonical_format(name), reader.start_of_data()


def _skip_to_data(reader: TokenReader, reason: PassReason, depth: int = 0) -> Unbufferable:
    """Passes over the rest of a statement that will not be buffered, to see whether data follows it."""
    selects, reads_input = reason is PassReason.SELECT, False
    while reader.peek().kind is not TokenKind.ERROR and not reader.at(b";"):
        if not depth and (
            (reads_input and reader.at(b"FORMAT")) or (not selects and reader.at(b"FORMAT", b"VALUES"))
        ):
            return Unbufferable(reason, *_data(reader))
        word = reader.next().text.upper()
        depth += (word == b"(") - (word == b")")
        selects |= not depth and word in (b"SELECT", b"WITH", b"FROM")
        reads_input |= word == b"INPUT" and reader.at(b"(")
    return Unbufferable(reason)
