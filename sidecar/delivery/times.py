"""The stage of `prepare` that gives defaults the time at which their row was accepted.

The insert becomes a SELECT, in one of two forms. Where it can, it streams the body through `input`, which
costs ClickHouse little. `input` ignores defaults, so a column that rows may leave out is read as Nullable,
and NULL stands for its default. Where that does not work, the body goes into the query's text, for `format`.
"""

import dataclasses
import re
import time
from collections.abc import Sequence

from sidecar import ranges
from sidecar.clickhouse import clock, zones
from sidecar.clickhouse.describe import Isolation
from sidecar.clickhouse.functions import columns_read, default_of
from sidecar.clickhouse.inserts import filled_columns, ignores_defaults, structure_of
from sidecar.clickhouse.tokens import QUARTER_HOUR
from sidecar.delivery.batch import Statement
from sidecar.delivery.insert import Select
from sidecar.delivery.rows import Rows, Target
from sidecar.formats.native import block_columns
from sidecar.formats.registry import setting
from sidecar.formats.row_binary import read_header
from sidecar.model import Column
from sidecar.ranges import Ranges
from sidecar.schema.checker import was_checked
from sidecar.sql.quoting import quote_name

PROMPT_SECONDS = 1.5
"""Rows that have waited less go as a plain insert, if their defaults read only whole seconds."""
MAX_ROWS_BYTES = 8 << 20
"""Of the rows in one query's text. A plain insert parses this much as one block."""
MAX_BODY_BYTES = 32 << 20
"""A larger body that can be neither divided nor streamed gets the time of its delivery."""

_SAME_AS_NO_DEFAULT = ("", "NULL", "[]", "map()")
_CAN_BE_NULLABLE = re.compile(r"U?Int|Float|Decimal|String|FixedString|Date|Enum|UUID|IPv|Bool")
_READS_NULL_AS_DEFAULT = re.compile(r"(JSONEachRow|JSONCompactEachRow|CSV|TSV)(WithNames)?")
_HAS_TEXT_TYPES = re.compile(r"(?!RowBinary).*AndTypes")
"""Formats that a query cannot read in the zone of a plain insert, since their header fixes the types."""
_MAY_MEAN_DEFAULT = re.compile(rb"(?i)null|default")


def needs_times(statement: Statement, target: Target) -> bool:
    columns = target.definition.columns
    if target.settings.default_time == "delivered" or not clock.clock_columns(columns):
        return False
    # Where the time is a row's version, a prompt row must not get a later one than a row that came after it.
    is_exact = target.definition.reads_fractions or target.keeps_order
    now = time.time()
    # A retry must meet the partition of the first try, so that one never gets a later hour or day.
    is_same_hour = statement.oldest // QUARTER_HOUR == now // QUARTER_HOUR
    return is_exact or not is_same_hour or now - statement.oldest > PROMPT_SECONDS


def with_times(rows: Rows, target: Target, isolation: Isolation, in_doubt: bool, was_joined: bool) -> Rows:
    """Marks the rows for `select_for`, if any may need the time. It can shorten an attempt not in doubt."""
    columns = rows.cast.old if rows.cast else target.definition.columns
    given = filled_columns(rows.shape, columns)
    omissible = _omissible(rows, given)
    is_needed = any(column in omissible or column not in given for column in clock.clock_columns(columns))
    if not is_needed or (zones.has_session_zone(rows.shape) and _HAS_TEXT_TYPES.fullmatch(rows.shape.format)):
        return rows
    if not rows.cast and _can_stream(rows, omissible):
        return dataclasses.replace(rows, is_timed=True, omissible=tuple(omissible), streams=True)

    size, is_one_block = rows.pieces.size(rows.attempt), rows.pieces.are_rows and isolation is Isolation.NONE
    if in_doubt:
        # Newer servers know a token again only if the body is parsed into as many blocks as before.
        is_safe = was_joined or rows.cast or (is_one_block and size <= MAX_ROWS_BYTES)
        return dataclasses.replace(rows, is_timed=bool(is_safe), omissible=tuple(omissible))
    attempt = rows.attempt
    read = {each for column in omissible for each in (column, *columns_read(column, columns))}
    if not is_one_block and read.intersection(clock.clock_columns(columns)):
        attempt = _first_request(rows)  # since `format` numbers the rows of each block from 0
    while rows.pieces.size(attempt) > MAX_ROWS_BYTES and ranges.count(attempt) > 1:
        attempt = ranges.head(attempt, ranges.count(attempt) // 2)
    is_timed = rows.pieces.size(attempt) <= MAX_BODY_BYTES
    return dataclasses.replace(rows, attempt=attempt, is_timed=is_timed, omissible=tuple(omissible))


def select_for(rows: Rows, target: Target) -> Select:
    """The query for rows that `with_times` has marked, and that need no cast."""
    columns = target.definition.columns
    given = filled_columns(rows.shape, columns)
    computed = clock.computed_columns(columns, given, rows.omissible)
    values = {c.name: quote_name(c.name) for c in (*given, *computed) if c.default_kind != "ALIAS"}
    if not rows.streams:
        return Select(values, rows.as_subquery(rows.sent, target), without_rows=rows.as_subquery((), target))
    return Select(values, _streamed(rows, given, computed), streams=True)


def _streamed(rows: Rows, given: Sequence[Column], computed: Sequence[Column]) -> str:
    """A subquery for the given and the computed columns, over `input`."""
    moment = clock.moment_of_row(rows.pieces.times(rows.sent), "rowNumberInAllBlocks()")
    parsed: list[Column] = []
    inner, outer = [f"{moment} AS ` time`"], []
    all_columns = (*given, *computed)
    for column, timed in zip(all_columns, clock.at_moment(all_columns, "` time`"), strict=True):
        name, default = quote_name(column.name), default_of(timed)
        if column in computed:
            outer.append(f"{default} AS {name}")
        elif column in rows.omissible:
            raw = quote_name(f" {len(parsed)}")
            parsed.append(Column(column.name, _nullable(column.type)))
            inner.append(f"{name} AS {raw}")
            outer.append(f"if(isNull({raw}), {default}, assumeNotNull({raw})) AS {name}")
        else:
            parsed.append(Column(column.name, column.type))
            inner.append(name)
            outer.append(name)
    source = f"input({structure_of(parsed)})"
    return f"(SELECT {', '.join(outer)} FROM (SELECT {', '.join(inner)} FROM {source}))"


def _omissible(rows: Rows, given: Sequence[Column]) -> list[Column]:
    """The given columns whose default some of the rows may need."""
    shape = rows.shape
    candidates = [column for column in given if column.default_expression not in _SAME_AS_NO_DEFAULT]
    if not candidates or ignores_defaults(shape) or shape.format == "RowBinary":
        return []
    if shape.format.startswith("RowBinaryWithNames") and shape.header:
        _, names, _ = read_header(shape.format, shape.header)
        return [column for column in candidates if column.name not in names]
    if shape.format == "Values":
        may_omit = any(_MAY_MEAN_DEFAULT.search(rows.data(window)) for window in rows.windows(rows.attempt))
        return candidates if may_omit else []
    if shape.format == "Native" and rows.pieces.format.merges:
        blocks = [block_columns(block) for block in rows.pieces.records(rows.attempt)]
        return [c for c in candidates if not all(_has_values(block, c) for block in blocks)]
    return candidates


def _has_values(block: dict[str, str], column: Column) -> bool:
    sent_type = block.get(column.name)
    return sent_type is not None and (sent_type == column.type or "Nullable(" not in sent_type)


def _can_stream(rows: Rows, omissible: Sequence[Column]) -> bool:
    shape = rows.shape
    if zones.has_session_zone(shape):
        return False  # `input` takes only a literal structure, which cannot ask the server for its zone
    if not omissible:
        return True
    # A checked row has no null where its column takes none. In any other, that null must stay an error.
    is_checked = shape.check is not None or was_checked(shape)
    takes_nulls = is_checked or setting(dict(shape.settings), "input_format_null_as_default", "1") == "1"
    is_text = rows.pieces.format.has_records and _READS_NULL_AS_DEFAULT.fullmatch(shape.format)
    return bool(takes_nulls and is_text) and all(_nullable(column.type) for column in omissible)


def _nullable(kind: str) -> str:
    """Empty for a type that has a NULL of its own, or can have none."""
    if kind.startswith("LowCardinality("):
        kind = kind.removeprefix("LowCardinality(").removesuffix(")")
    return f"Nullable({kind})" if _CAN_BE_NULLABLE.match(kind) else ""


def _first_request(rows: Rows) -> Ranges:
    first = rows.attempt[0][0]
    origins = [(span, at) for span, at, _ in rows.pieces.origins() if span[1] > first]
    stop = next((span[0] for span, at in origins if at != origins[0][1]), origins[-1][0][1])
    return ranges.within(rows.attempt, 0, stop)
