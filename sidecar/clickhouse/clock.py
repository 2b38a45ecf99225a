"""Puts the time at which a row was accepted in the place of the clock that its table's defaults read. Pure.

No setting overrides `now()`. So such rows are inserted by a SELECT, which computes those defaults itself and
finds each row's time by the row's number.
"""

import functools
import re
from collections.abc import Collection, Iterable, Sequence

from msgspec.structs import replace

from sidecar.clickhouse.ddl import declared_columns
from sidecar.clickhouse.functions import NEEDS_NO_PARENTHESES, columns_read, with_defaults_inlined
from sidecar.clickhouse.pipeline import DISTRIBUTED, VIEW, Node
from sidecar.model import Column, Table
from sidecar.sql.lexer import TokenKind, tokenize

Times = Sequence[tuple[int, int]]
"""Runs of rows: the number of each run's first row, from 0, and its time in microseconds."""

_CALLS = (
    (r"now|nowInBlock|current_timestamp|localtimestamp", "toDateTime({}", ""),
    (r"now64|nowInBlock64", "toDateTime64({}", ", 3"),
    (r"today|current_date|curdate", "toDate({}", ""),
    (r"yesterday", "minus(toDate({}), 1", ""),
    (r"UTC_?timestamp", "toDateTime({}, 'UTC'", ""),
)
"""Each function that reads the clock, the start of the same call for a moment, and its defaults."""
_HAS_FRACTIONS = re.compile(r"now(InBlock)?64\(", re.IGNORECASE)


def runs_of(groups: Iterable[tuple[int, float]]) -> Times:
    """From consecutive groups of rows: how many each has, and when they were accepted."""
    runs: list[tuple[int, int]] = []
    start = 0
    for count, at in groups:
        micros = round(at * 1_000_000)
        if count and (not runs or runs[-1][1] != micros):
            runs.append((start, micros))
        start += count
    return runs


def moment_of_row(times: Times, row_number: str = "rowNumberInBlock()") -> str:
    """SQL for a row's time, as a DateTime64(6)."""
    starts, micros = [start for start, _ in times], [at for _, at in times]
    if len(times) <= 1:
        return f"fromUnixTimestamp64Micro(toInt64({sum(micros)}))"
    run = f"roundDown(toInt64({row_number}), {starts})"
    return f"fromUnixTimestamp64Micro(transform({run}, {starts}, {micros}, toInt64(0)))"


def at_moment(columns: Sequence[Column], moment: str) -> tuple[Column, ...]:
    """The same columns, with the SQL `moment` wherever a default reads the clock."""
    return tuple(
        replace(column, default_expression=_with_clock_set(column.default_expression, moment))
        for column in columns
    )


@functools.lru_cache(4096)
def reads_clock(sql: str) -> bool:
    return _with_clock_set(sql, "") != sql


@functools.lru_cache(1024)
def clock_columns(columns: tuple[Column, ...]) -> tuple[Column, ...]:
    """Those whose own default reads the clock. The table computes from them any that depend on them."""
    aliases = [column for column in columns if column.default_kind == "ALIAS"]
    return tuple(
        column
        for column in columns
        if column not in aliases and reads_clock(with_defaults_inlined(column.default_expression, aliases))
    )


def reads_fractions(columns: tuple[Column, ...]) -> bool:
    """Whether a default reads the clock more finely than in seconds."""
    used = (each for own in clock_columns(columns) for each in (own, *columns_read(own, columns)))
    return any(_HAS_FRACTIONS.search(column.default_expression) for column in used)


def computed_columns(
    columns: tuple[Column, ...], given: Sequence[Column], omissible: Collection[Column]
) -> list[Column]:
    """Those that the SELECT must compute beside the `given` ones. Rows may leave out the `omissible`.

    They include what these read, so that a default such as `rand()` is not computed a second time.
    """
    own = [column for column in clock_columns(columns) if column not in given]
    read = {each for column in (*own, *omissible) for each in columns_read(column, columns, unless=given)}
    return [column for column in columns if column in own or column in read]


def late_clocks(pipeline: Node) -> list[Table]:
    """The views and later tables that read the clock themselves, where no time can be put in its place."""
    found = []
    for node in pipeline.walk():
        if reads_clock(node.select):
            found.append(node.table)
        for target in node.children[:1] if node.engine in (VIEW, DISTRIBUTED) else ():
            arriving = {column.name for column in declared_columns(node.ddl)}
            if any(column.name not in arriving for column in clock_columns(declared_columns(target.ddl))):
                found.append(target.table)
    return list(dict.fromkeys(found))


def _with_clock_set(sql: str, moment: str) -> str:
    text, tokens = sql.encode(), list(tokenize(sql.encode()))
    for place, token in reversed(list(enumerate(tokens))):
        name = token.text.decode() if token.kind is TokenKind.WORD else ""
        call = next((call for call in _CALLS if re.fullmatch(call[0], name, re.IGNORECASE)), None)
        if not call:
            continue
        start, defaults = call[1].format(moment), call[2]
        following = tokens[place + 1 : place + 3]
        if [each.text for each in following] == [b"(", b")"]:
            new, end = f"{start}{defaults})", following[1].end
        elif following and following[0].text == b"(":
            new, end = f"{start}, ", following[0].end
        elif NEEDS_NO_PARENTHESES.fullmatch(name):
            new, end = f"{start})", token.end
        else:
            continue
        text = text[: token.start] + new.encode() + text[end:]
    return text.decode()
