"""The first step of delivery: turns the rows of an attempt into the insert to send and the rows to reject.

Each stage takes `Rows` and returns `Rows`. A stage can reject rows, shorten the attempt to its first rows,
or change how the rows are sent. Bodies in binary formats have been turned into rows before, by `binary`.
"""

import dataclasses

import structlog

from sidecar import ranges
from sidecar.clickhouse.describe import Isolation
from sidecar.clickhouse.inserts import MAX_ROWS_IN_BLOCKS
from sidecar.delivery import dedupe, schema_changes, times
from sidecar.delivery.batch import Statement, verdicts_of
from sidecar.delivery.insert import Insert, Select
from sidecar.delivery.rows import RewrittenRows, Rows, Target
from sidecar.delivery.search import MAX_BAD_ROWS
from sidecar.formats.compression import compress
from sidecar.lanes.chunk import Cause
from sidecar.lanes.ids import IdLogs
from sidecar.lanes.records import Sent
from sidecar.model import Reason
from sidecar.schema.checker import Checker
from sidecar.schema.options import Options
from sidecar.schema.pieces import check_stored
from sidecar.tasks import offload

log = structlog.get_logger()

_CHECK_COST = 64
"""Checking a byte takes about this many times as long as compressing it."""


def as_stored(statement: Statement, target: Target) -> Insert | None:
    """Most statements need no stage, and are sent without being decompressed. None for any other."""
    needs_a_stage = (
        _came_before_a_change(statement, target)
        or _needs_check(statement, target)
        or _isolation(statement, target) is not Isolation.NONE
        or target.settings.dedupe_key
        or target.dry_runs_views
        or times.needs_times(statement, target)
    )
    if needs_a_stage:
        return None
    return Insert(statement.shape, statement.frames(), statement.token(), statement.rows)


async def prepare(
    rows: Rows,
    target: Target,
    planner: schema_changes.ReadingPlanner,
    ids: IdLogs,
    *,
    in_doubt: bool,
    sent: Sent | None,
) -> tuple[Rows, Insert | None]:
    """There is no insert if any row is rejected. An attempt in doubt is not shortened for its size.

    `sent` is what is known of the first try of such an attempt.
    """
    statement = rows.pieces.statement
    if _came_before_a_change(statement, target):
        rows = await planner.read_as_they_came(rows, target)
    if rows.rejected:
        return rows, None
    if not in_doubt:
        rows = _limit_size(rows, target)
    was_joined = bool(sent and sent.is_joined)
    was_sent_by_0_2 = in_doubt and not sent  # with the clock's time, which may have chosen its partition
    if was_joined or (times.needs_times(statement, target) and not was_sent_by_0_2):
        isolation = _isolation(statement, target, rows)
        rows = await offload(
            rows.pieces.size(rows.attempt), times.with_times, rows, target, isolation, in_doubt, was_joined
        )
    if _needs_check(statement, target):
        rows = await _check_late(rows, target)
    if rows.rejected:
        return rows, None
    if target.settings.dedupe_key:
        rows = await dedupe.drop_repeats(rows, target, ids)
    return rows, await offload(rows.pieces.size(rows.sent), _encode, rows, target)


def _came_before_a_change(statement: Statement, target: Target) -> bool:
    if statement.renames:
        return True
    return schema_changes.may_concern(statement.shape, statement.oldest, target.versions)


def _needs_check(statement: Statement, target: Target) -> bool:
    """Whether these are rows of /v1/ingest that intake could not check, or checked by old columns."""
    if statement.shape.check is not None:
        return True
    return schema_changes.needs_new_check(statement.shape, statement.oldest, target.versions)


def _isolation(statement: Statement, target: Target, rows: Rows | None = None) -> Isolation:
    """A request that goes alone is read as it would be directly. A batch in doubt is not one request."""
    if statement.rows == 1 or statement.shape.token or (statement.alone and not statement.doubt):
        return Isolation.NONE
    cast_columns = rows.cast.old + rows.cast.new if rows and rows.cast else ()
    return target.definition.isolation_for(statement.shape.format, cast_columns)


def _limit_size(rows: Rows, target: Target) -> Rows:
    isolation = _isolation(rows.pieces.statement, target, rows)
    if isolation is Isolation.BLOCKS and rows.pieces.are_rows:
        most = MAX_ROWS_IN_BLOCKS
    elif isolation is not Isolation.NONE:
        most = 1
    elif target.settings.dedupe_key:
        most = dedupe.MAX_ROWS
    else:
        return rows
    return dataclasses.replace(rows, attempt=ranges.head(rows.attempt, most))


async def _check_late(rows: Rows, target: Target) -> Rows:
    options = Options.from_pairs(rows.shape.check or ())
    if rows.change:
        checker: Checker | None = Checker(rows.change.old, options, target.definition.timezone)
    else:
        checker = target.checker(options)
    assert checker
    return await offload(_CHECK_COST * rows.pieces.size(rows.attempt), _check, rows, checker)


def _check(rows: Rows, checker: Checker) -> Rows:
    rewritten = RewrittenRows()
    invalid: dict[int, Cause] = {}
    truncated: set[str] = set()
    for window in rows.windows(rows.attempt):
        numbers = list(ranges.each(window))
        unwritten = iter(numbers)
        for checked in check_stored(checker, rows.data(window)):
            invalid |= {numbers[each.index]: Cause(Reason.INVALID, 0, each.error) for each in checked.rejects}
            truncated |= checked.truncated
            if not invalid:
                rewritten.add(unwritten, rows.pieces.format.sizes(checked.data), checked.data)
        if len(invalid) >= MAX_BAD_ROWS:
            break
    if invalid:
        return dataclasses.replace(rows, rejected=tuple(verdicts_of(invalid)))
    if truncated:  # the reply that would have said so has long gone
        log.warning("times lost the digits that their columns do not keep", columns=sorted(truncated))
    return dataclasses.replace(rows, rewritten=rewritten)


def _encode(rows: Rows, target: Target) -> Insert:
    pieces = rows.pieces
    count = pieces.rows(rows.sent)
    if rows.sent == pieces.all and not rows.rewritten:
        frames = pieces.statement.frames()
    else:
        header = [compress(rows.shape.header)] if rows.shape.header else []
        frames = header + [compress(rows.data(window)) for window in rows.windows(rows.sent)]
    rows_apart = (
        _isolation(pieces.statement, target, rows) is Isolation.BLOCKS and count <= MAX_ROWS_IN_BLOCKS
    )
    select = None
    if rows.cast:
        select = Select(*rows.old_values(rows.sent))
    elif rows.is_timed:
        select = times.select_for(rows, target)
    return Insert(rows.shape, frames, pieces.token(rows.attempt), count, select, bool(rows.cast), rows_apart)
