"""Records that an attempt is in doubt, and later acts on what `doubt.resolve` has found out about it."""

import secrets
import time

from msgspec.structs import replace

from sidecar.clickhouse import codes
from sidecar.clickhouse.tokens import why_token_fails
from sidecar.delivery import insert, prepare
from sidecar.delivery.decide import Reject
from sidecar.delivery.doubt import (
    Landed,
    NotLanded,
    PartlyLanded,
    Question,
    Resend,
    Resolution,
    Unknown,
    resolve,
)
from sidecar.delivery.errors import Stuck
from sidecar.delivery.insert import Insert
from sidecar.delivery.open_statement import OpenStatement
from sidecar.delivery.rows import Rows, Target
from sidecar.delivery.schema_changes import ReadingPlanner
from sidecar.lanes import transitions
from sidecar.lanes.chunk import Cause
from sidecar.lanes.records import Sent, Verdict
from sidecar.model import Failure, Kind, Reason

_SLOW_SAVE_SECONDS = 1
"""After a save that took longer, this process may have been frozen, and another may have taken the lane."""


async def record_attempt(current: OpenStatement, prepared: Insert, target: Target) -> Sent:
    """Saves that the attempt is in doubt, before it is sent."""
    cursor, began = current.context.cursor, time.monotonic()
    has_token = not why_token_fails(target.definition, in_same_hour=True)
    query_id = f"sidecar-{secrets.token_hex(12)}"
    sent = cursor.intent.sent or Sent(query_id, target.snapshot, has_token, prepared.is_joined)
    if cursor.intent.sent and not target.snapshot.is_same_server(sent.before):
        cursor.note(transitions.attempt_sent_elsewhere)
    await cursor.save(transitions.attempt_sent, target.fingerprint, sent)
    if time.monotonic() - began > _SLOW_SAVE_SECONDS:
        await cursor.flush()  # it fails if the other has settled the doubt meanwhile
    return sent


async def finish_attempt(current: OpenStatement, planner: ReadingPlanner, target: Target) -> bool:
    """Acts on what became of the attempt in doubt. Returns False if it is to be sent again as it is."""
    context, cursor = current.context, current.context.cursor
    sent, search = cursor.intent.sent, await current.search()
    assert sent
    stored = Rows(await current.unpack(), search.attempt)
    rows, prepared = await prepare.prepare(stored, target, planner, context.ids, in_doubt=True, sent=sent)
    is_as_sent = prepared is not None and rows.attempt == search.attempt
    trouble = cursor.value.trouble
    question = Question(
        sent,
        current.statement.shape,
        rows if is_as_sent else None,
        is_altered=cursor.intent.doubt != target.fingerprint,
        was_refused=trouble is not None and trouble.kind is not Kind.SERVER,
        waits_for_replica=not trouble or time.time() - trouble.since < target.statement_grace,
    )
    resolution = await resolve(question, target)
    context.shared.metrics.doubts.labels(*context.lane.labels, resolution.outcome).inc()
    if isinstance(resolution, PartlyLanded):
        resolution = await _fill_gaps(current, resolution, rows, target, sent)
    match resolution:
        case Landed():
            landed = question.rows or stored
            await current.commit(landed.pieces.rows(landed.sent), landed, target)
        case NotLanded(needs_new_token):
            _start_again(current, needs_new_token)
        case Unknown(why, needs_new_token):
            await _give_up(current, why, needs_new_token, sent, target)
    return not isinstance(resolution, Resend)


async def check_unknown_code(
    failure: Failure, prepared: Insert, sent: Sent, target: Target
) -> Failure | None:
    """A code that we do not know could have come after the commit. It is a refusal once that is ruled out."""
    match await resolve(Question(sent, prepared.shape, None, was_answered=True), target):
        case NotLanded():
            return replace(failure, refused=True)
        case Resend():  # had the first try been committed, this one would be dropped with an OK
            again = await insert.send(prepared, target, sent.query_id)
            return again and replace(again, refused=again.code == failure.code)
    return failure


async def _fill_gaps(
    current: OpenStatement, partly: PartlyLanded, rows: Rows, target: Target, sent: Sent
) -> Resolution:
    for gap in partly.gaps:
        failure = await insert.fill_gap(gap, rows, target, sent)
        if failure and failure.code in codes.GRANT:
            return Unknown(f"{gap.node.table} lacks some of them, and the login may not insert there")
        if failure:
            current.context.count_failure(failure, 0)
            if gap.node is not target.definition.pipeline and failure.kind is not Kind.SERVER:
                failure = replace(failure, kind=Kind.VIEW)
            raise Stuck(failure)
    return Landed()


def _start_again(current: OpenStatement, needs_new_token: bool) -> None:
    current.context.cursor.note(transitions.doubt_cleared)
    if needs_new_token:
        current.context.cursor.note(transitions.tokens_renewed)


async def _give_up(
    current: OpenStatement, why: str, needs_new_token: bool, sent: Sent, target: Target
) -> None:
    """Nothing can tell whether the attempt has landed."""
    if target.settings.when_in_doubt == "resend":
        current.context.log.warning("a batch in doubt is sent again, and may be repeated", why=why)
        _start_again(current, needs_new_token)
        return
    table = target.definition.pipeline.table
    error = (
        f"these rows may be in {table} already: {why}. Their query_id was {sent.query_id}. Look for "
        "them in the table and behind its views. If they are there, purge this letter. "
        "If not, replay it by its id"
    )
    cause = Cause(Reason.IN_DOUBT, 0, error)
    current.require_dead_letters(cause)
    if needs_new_token:
        current.context.cursor.note(transitions.tokens_renewed)
    await current.reject(Reject((Verdict((await current.search()).attempt, cause),), may_be_written=True))
