"""Sees a batch through, until each of its rows is in the table or among the dead letters.

Each attempt takes three steps: `prepare`, `insert` and `decide`. What an attempt covers is in the cursor
before it is sent, so after a crash the same rows go under the same token.
"""

import contextlib
import dataclasses

from sidecar.clickhouse.classify import is_unexplained
from sidecar.delivery import bisection, in_doubt, insert, prepare
from sidecar.delivery.batch import Batch
from sidecar.delivery.binary import RowStatement
from sidecar.delivery.context import LaneContext
from sidecar.delivery.decide import (
    Commit,
    Evidence,
    Reject,
    Retry,
    Split,
    cause_of,
    decide,
    needs_evidence,
)
from sidecar.delivery.errors import Stuck
from sidecar.delivery.evidence import gather_evidence
from sidecar.delivery.insert import Insert
from sidecar.delivery.lookups import LookupBarrier
from sidecar.delivery.open_statement import OpenStatement
from sidecar.delivery.rows import Rows, Target
from sidecar.delivery.schema_changes import ReadingPlanner
from sidecar.delivery.search import check_views
from sidecar.lanes import transitions
from sidecar.lanes.chunk import Cause
from sidecar.lanes.records import Search, Verdict
from sidecar.model import Failure, Kind, Reason


async def send_batch(
    context: LaneContext, batch: Batch, lookups: LookupBarrier, set_aside: Cause | None = None
) -> None:
    """With `set_aside`, the rows become dead letters for that cause instead. Raises `Stuck`."""
    cursor = context.cursor
    window = context.tenant.settings.queue.idempotency_window
    await context.repeats.mark_retries(batch, window)
    converted: RowStatement | None = None
    while stored := batch.next_statement(cursor.intent):
        if cursor.intent.conversion and not converted:
            with contextlib.suppress(Stuck):  # tells the inserter which settings this server has
                await context.describe()
            converted = await context.bodies.resume(batch, cursor.intent, context.inserter)
        async with contextlib.aclosing(OpenStatement(context, converted or stored)) as current:
            next_rows = await Sender(current, batch, lookups).send(set_aside)
        if next_rows:
            cursor.note(transitions.conversion_opened, next_rows.conversion)
        elif converted:
            cursor.note(transitions.conversion_finished)
            context.shared.metrics.rows_accepted.labels(*context.lane.labels).inc(converted.uncounted)
        else:
            cursor.note(transitions.statement_finished)
        converted = next_rows
    await context.repeats.remember_keys(batch, window)


class Sender:
    """Sends the open statement of a batch, one attempt after another."""

    def __init__(self, current: OpenStatement, batch: Batch, lookups: LookupBarrier) -> None:
        self._current = current
        self._context, self._cursor = current.context, current.context.cursor
        self._statement = current.statement
        self._batch = batch
        self._lookups = lookups
        self._planner = ReadingPlanner(current.context.checkpoint)

    async def send(self, set_aside: Cause | None) -> RowStatement | None:
        """Returns early with the rows of binary bodies, if those are to be sent in the bodies' place."""
        cursor, statement = self._cursor, self._statement
        if statement.doubt and cursor.intent.search is None:
            cursor.note(transitions.attempt_sent, statement.doubt.fingerprint, statement.doubt.sent)
        await self._current.reject_invalid()
        converted = None
        while not converted and self._current.has_rows:
            if set_aside:
                await self._current.reject_rest(set_aside)
            else:
                converted = await self._attempt()
        await self._current.remember_requests()
        return converted

    async def _attempt(self) -> RowStatement | None:
        context, cursor = self._context, self._cursor
        context.checkpoint()
        try:
            target = await context.describe()
        except Stuck as stuck:
            if not await context.table_never_existed(stuck.failure):
                raise
            await self._current.reject_rest(cause_of(Reason.BAD_STATEMENT, stuck.failure))
            return None

        if cursor.intent.sent and await in_doubt.finish_attempt(self._current, self._planner, target):
            return None
        if await self._lookups.wait(self._batch, target):
            return None  # the look is old by now

        # 1. Prepare.
        if await self._current.drop_repeats(target):
            return None
        if converted := await self._convert_bodies(target):
            return converted
        rows, prepared = await self._prepare(target)
        if not prepared:
            return None

        # 2. Insert.
        failure = await self._insert(prepared, rows, target)

        # 3. Decide.
        evidence = None
        if failure:
            self._current.last_failure = failure
            context.count_failure(failure, prepared.rows)
            evidence = await self._evidence(failure, rows, target)
        match decision := decide(evidence):
            case Commit():
                await self._current.commit(prepared.rows, rows, target)
            case Retry():
                await self._retry(decision)
            case Split():
                cursor.note(transitions.doubt_cleared)
                cursor.note(transitions.attempt_changed, decision.search)
                return decision.converted
            case Reject():
                await self._current.reject(decision)
                self._current.end_grace(decision.verdicts[0].cause)
        return None

    async def _convert_bodies(self, target: Target) -> RowStatement | None:
        """Binary bodies become rows in order to share an insert, or so that `dedupe` can leave some out."""
        intent = self._cursor.intent
        self._context.bodies.make_readable(self._statement, target)
        if self._current.in_doubt:
            return None
        if intent.search is None:
            merged = await self._context.bodies.merge(self._batch, intent, target)
            if merged:
                return merged
        if target.settings.dedupe_key:
            failure = Failure(Kind.ROW, 0, "the row holds text that is no value of its column's type")
            return await self._take_apart(target, failure)
        return None

    async def _take_apart(self, target: Target, failure: Failure) -> RowStatement | None:
        if not self._statement.has_bodies:
            return None
        pieces, search = await self._current.unpack(), await self._current.search()
        # Lanes that each held some memory while they waited for more could wait for ever.
        await self._current.aclose()
        return await self._context.bodies.take_apart(
            pieces, search, target, cause_of(Reason.BAD_ROW, failure)
        )

    async def _prepare(self, target: Target) -> tuple[Rows | None, Insert | None]:
        """There are no rows if the statement goes as stored, and no insert if some rows were rejected."""
        cursor = self._cursor
        if cursor.intent.search is None and (whole := prepare.as_stored(self._statement, target)):
            return None, whole
        search = await self._current.search()
        rows = Rows(await self._current.unpack(), search.attempt)
        rows, prepared = await prepare.prepare(
            rows,
            target,
            self._planner,
            self._context.ids,
            in_doubt=self._current.in_doubt,
            sent=cursor.intent.sent,
        )
        if rows.rejected:
            self._current.require_dead_letters(rows.rejected[0].cause)
        if self._current.in_doubt and (rows.rejected or rows.attempt != search.attempt):
            cause = Cause(Reason.IN_DOUBT, 0, "its table changed while its rows were coming")
            if rows.rejected:
                cause = Cause(Reason.IN_DOUBT, 0, rows.rejected[0].cause.error)
            await self._current.reject(Reject((Verdict(search.attempt, cause),), may_be_written=True))
            return rows, None
        if rows.rejected:
            await self._current.reject(Reject(rows.rejected, is_whole=rows.is_rejected_whole))
        elif not self._current.in_doubt:
            cursor.note(transitions.attempt_changed, bisection.limited(search, rows.attempt))
        return rows, prepared

    async def _insert(self, prepared: Insert, rows: Rows | None, target: Target) -> Failure | None:
        context, cursor, was_in_doubt = self._context, self._cursor, self._current.in_doubt
        if rows and target.dry_runs_views and not was_in_doubt:
            failure = await check_views(rows, target, rows.sent)
            if failure:
                return failure
        sent = await in_doubt.record_attempt(self._current, prepared, target)
        prepared = dataclasses.replace(prepared, token=self._current.token(prepared.token))
        with context.shared.metrics.insert_seconds.labels(context.tenant.name).time():
            failure = await insert.send(prepared, target, sent.query_id)
        if failure and is_unexplained(failure):
            failure = await in_doubt.check_unknown_code(failure, prepared, sent, target)
        if failure and failure.refused and not was_in_doubt:
            cursor.note(transitions.doubt_cleared)
        return failure

    async def _evidence(self, failure: Failure, rows: Rows | None, before: Target) -> Evidence:
        if not needs_evidence(failure):
            return Evidence(failure)
        target = await self._context.describe()
        old, new = before.definition, target.definition
        if (old.columns, old.pipeline.view_queries) != (new.columns, new.pipeline.view_queries):
            return Evidence(failure, table_changed=True)
        if not rows:
            pieces = await self._current.unpack()
            rows = Rows(pieces, pieces.all)
        later = (statement for _, statement in self._batch.after(self._cursor.intent))
        # Rows that landed before a view was made, or on a replica without it, do not show that it works.
        same_views = self._context.views_that_took_rows in (None, new.pipeline.view_queries)
        evidence = await gather_evidence(
            failure, rows, target, self._cursor.value, later, self._context.checkpoint, same_views=same_views
        )
        if evidence.probe_failure or failure.kind is Kind.STATEMENT:
            return evidence
        return dataclasses.replace(evidence, converted=await self._take_apart(target, failure))

    async def _retry(self, retry: Retry) -> None:
        cursor = self._cursor
        if retry.from_start:
            left = (await self._current.search()).rows
            cursor.note(transitions.doubt_cleared)
            cursor.note(transitions.attempt_changed, Search(left))
            if cursor.intent.is_untouched and left == (await self._current.unpack()).all:
                cursor.note(transitions.batch_withdrawn)
        if retry.failure:
            raise Stuck(retry.failure)
