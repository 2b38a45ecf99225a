"""Finds out what became of an attempt that may have been written. `resolve` has the four ways, in order."""

from collections.abc import Sequence
from dataclasses import dataclass

from sidecar.clickhouse import codes, query_log, read_back, tokens
from sidecar.clickhouse.client import Client
from sidecar.clickhouse.pipeline import Node
from sidecar.clickhouse.read_back import CannotTell, Gap
from sidecar.clickhouse.snapshot import Snapshot, read_snapshot, shards_restarted
from sidecar.delivery.errors import Stuck
from sidecar.delivery.rows import Rows, Target
from sidecar.lanes.records import Sent
from sidecar.model import ClickHouseError, Kind, Shape

MAX_READ_BACK_BYTES = 64 << 20
"""The rows go into the text of a query, which takes several times their size in memory."""
_LOG_KEPT_SECONDS = 12 * 3600
"""After this long, the entry may have been removed from the query log, so its absence proves nothing."""
_NEVER_WRITES = codes.ROW | codes.STATEMENT | (codes.TABLE_REFUSALS - codes.BETWEEN_COMMITS)


@dataclass(frozen=True)
class Resend:
    """The same insert is safe to send again, since ClickHouse drops it if it has the rows."""

    outcome = "resent"


@dataclass(frozen=True)
class Landed:
    outcome = "landed"


@dataclass(frozen=True)
class NotLanded:
    outcome = "not_landed"
    needs_new_token: bool = False
    """A crash may have left the token in the table without the rows."""


@dataclass(frozen=True)
class PartlyLanded:
    outcome = "partly_landed"
    gaps: tuple[Gap, ...]
    """An insert into each of these tables completes the attempt."""


@dataclass(frozen=True)
class Unknown:
    outcome = "unknown"
    why: str
    needs_new_token: bool = True


Resolution = Resend | Landed | NotLanded | PartlyLanded | Unknown


@dataclass(frozen=True)
class Question:
    sent: Sent
    shape: Shape
    rows: Rows | None
    """None if the rows can no longer be prepared as they were sent."""
    is_altered: bool = False
    """The table's definition has changed since."""
    was_refused: bool = False
    """ClickHouse has refused the last try, and so has not looked at its token."""
    was_answered: bool = False
    """ClickHouse has replied, with an error, so the request cannot still be on its way."""
    waits_for_replica: bool = True
    """If not, a replica that does not answer leaves the attempt unknown."""


async def resolve(question: Question, target: Target) -> Resolution:
    """Writes nothing. Raises `Stuck` while the attempt still runs, or a server that could tell is down."""
    try:
        return await _resolve(question, target)
    except ClickHouseError as error:
        failure = error.failure
        is_other_replica = target.replica_that_got(question.sent).url != target.snapshot.url
        # The look has just found the table on this server, so it has been renamed or detached since.
        has_just_gone = failure.code in codes.MISSING and not is_other_replica
        may_pass = failure.kind in (Kind.SERVER, Kind.TOO_BIG) or has_just_gone
        is_given_up = is_other_replica and not (question.waits_for_replica or failure.code)
        if may_pass and not is_given_up:
            raise Stuck(failure) from None
        return Unknown(f"asking ClickHouse failed: {failure.message[:300]}")


async def _resolve(question: Question, target: Target) -> Resolution:
    sent, definition = question.sent, target.definition
    before, pipeline = sent.before, definition.pipeline

    # 1. The token.
    shard_restarted = False
    if not (sent.has_token and all(node.is_replicated for node in pipeline.stores())):
        shard_restarted = await shards_restarted(target.client, pipeline, target.snapshot.time - before.time)
    is_remembered = tokens.is_remembered(definition, before, target.snapshot, shard_restarted=shard_restarted)
    is_safe_to_resend = sent.has_token and is_remembered
    # ClickHouse can refuse rows that it has already, since errors come before it looks at the token.
    if is_safe_to_resend and not (question.is_altered or question.was_refused):
        return Resend()

    # 2. The query log of the replica that got it.
    replica = target.replica_that_got(sent)
    await query_log.require_ended(replica, sent.query_id, seconds=0 if question.was_answered else 1)
    now = await read_snapshot(replica, pipeline)
    may_have_crashed = shard_restarted or now.has_restarted_since(before)
    if read_back.is_untouched(definition, before, now):  # which saves the wait for the log
        return NotLanded(may_have_crashed)
    settings = target.inserter.settings_for(question.shape)
    entries = await query_log.read_entries(replica, sent.query_id, before.time, settings)
    resolution = judge_entries(entries, pipeline, is_complete=_is_log_complete(sent, now))
    if resolution:
        return resolution
    # Rows that must now be cast are read in other blocks than at first, and newer servers take them for new.
    if is_safe_to_resend and question.rows and not question.rows.cast:
        return Resend()

    # 3. The rows themselves.
    try:
        gaps = await _find_gaps(question, target, replica, now)
        return judge_gaps(gaps, pipeline, needs_new_token=may_have_crashed)
    except CannotTell as why:
        # 4. Nothing can tell.
        log = "has no query log that this login can read"
        if entries is not None:
            log = "does not show in its query log that the insert finished"
        return Unknown(f"ClickHouse {log}, and {why}", may_have_crashed)


def judge_entries(
    entries: Sequence[query_log.Entry] | None, pipeline: Node, *, is_complete: bool
) -> Resolution | None:
    """None if the log does not settle it. `is_complete` says that no entry can be missing. Pure."""
    if entries is None:
        return None
    if any(not entry.exception_code for entry in entries):
        return Landed()
    is_one_table = not pipeline.children
    wrote_nothing = (
        not entry.written_rows or (is_one_table and entry.exception_code in _NEVER_WRITES)
        for entry in entries
    )
    return NotLanded() if is_complete and all(wrote_nothing) else None


def judge_gaps(gaps: Sequence[Gap], pipeline: Node, *, needs_new_token: bool) -> Resolution:
    """Pure. Raises `CannotTell` where filling a gap would repeat rows in the views of its table."""
    if not gaps:
        return Landed()
    empty = {gap.node.table for gap in gaps if gap.partitions is None}
    if empty == {node.table for node in pipeline.stores()}:
        return NotLanded(needs_new_token)
    reached = [node.table for node in pipeline.walk() if node.stores_rows]
    filled_by_views = set()
    for gap in gaps:
        later = {node.table for child in gap.node.children for node in child.stores()}
        is_only_source = all(reached.count(table) == 1 for table in later)
        if later and not (gap.partitions is None and later <= empty and is_only_source):
            raise CannotTell(f"{gap.node.table} lacks rows that the tables behind it may have")
        filled_by_views |= later
    return PartlyLanded(tuple(gap for gap in gaps if gap.node.table not in filled_by_views))


def _is_log_complete(sent: Sent, now: Snapshot) -> bool:
    before = sent.before
    is_same_process = now.is_same_server(before) and not now.has_restarted_since(before)
    return is_same_process and now.time - before.time < _LOG_KEPT_SECONDS


async def _find_gaps(question: Question, target: Target, replica: Client, now: Snapshot) -> list[Gap]:
    rows = question.rows
    if not rows:
        raise CannotTell("the table has changed since")
    if rows.pieces.size(rows.sent) > MAX_READ_BACK_BYTES:
        raise CannotTell("the rows are too large to be read back")
    return await read_back.find_gaps(
        target.inserter.on(replica),
        target.definition,
        rows.shape,
        lambda: rows.as_subquery(rows.sent, target),
        (question.sent.before, now),
        is_altered=question.is_altered,
    )
