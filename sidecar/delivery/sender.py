"""Sees a batch through, until each of its rows is in the table or among the dead letters.

Each attempt takes three steps: `prepare`, `insert` and `decide`. What an attempt covers is in the cursor
before it is sent, so after a crash the same rows go under the same token.
"""

import contextlib
import dataclasses
import secrets
import time
from collections.abc import Iterator

from msgspec.structs import replace

from sidecar import ranges
from sidecar.clickhouse import codes
from sidecar.clickhouse.classify import is_unexplained
from sidecar.clickhouse.tokens import why_token_fails
from sidecar.delivery import bisection, insert, prepare
from sidecar.delivery.batch import Batch, Statement, verdicts_within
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
    explained,
    needs_evidence,
    overtaken_rows,
    without_dead_letters,
)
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
from sidecar.delivery.errors import NoRoom, Stuck
from sidecar.delivery.evidence import gather_evidence, with_bad_shape, without_bad_shape
from sidecar.delivery.insert import Insert
from sidecar.delivery.lookups import LookupBarrier
from sidecar.delivery.pieces import Pieces
from sidecar.delivery.rows import Rows, Target
from sidecar.delivery.schema_changes import ReadingPlanner
from sidecar.delivery.search import MAX_BAD_ROWS, check_views
from sidecar.jetstream.errors import Full, TooLarge
from sidecar.lanes import transitions
from sidecar.lanes.chunk import Cause
from sidecar.lanes.records import NOTHING_LEFT, Doubt, Search, Sent, Verdict
from sidecar.model import Failure, Kind, Reason
from sidecar.ranges import Ranges
from sidecar.tasks import offload

_SLOW_SAVE_SECONDS = 1
"""After a save that took longer, this process may have been frozen, and another may have taken the lane."""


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
        async with contextlib.aclosing(Sender(context, batch, converted or stored, lookups)) as sender:
            next_rows = await sender.send(set_aside)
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

    def __init__(
        self, context: LaneContext, batch: Batch, statement: Statement, lookups: LookupBarrier
    ) -> None:
        self._context = context
        self._lookups = lookups
        self._cursor = context.cursor
        self._batch = batch
        self._statement = statement
        self._planner = ReadingPlanner(context.checkpoint)
        self._pieces: Pieces | None = None
        self._memory = contextlib.AsyncExitStack()
        self._landed: Ranges = ()
        """The pieces that the table has taken, unless it took the statement as stored."""
        self._landed_in: Target | None = None
        self._last_failure: Failure | None = None

    async def send(self, set_aside: Cause | None) -> RowStatement | None:
        """Returns early with the rows of binary bodies, if those are to be sent in the bodies' place."""
        cursor, statement = self._cursor, self._statement
        if statement.doubt and cursor.intent.search is None:
            cursor.note(transitions.attempt_sent, statement.doubt.fingerprint, statement.doubt.sent)
        await self._reject_invalid()
        converted = None
        while not converted and (cursor.intent.search is None or cursor.intent.search.rows):
            if set_aside:
                await self._reject_rest(set_aside)
            else:
                converted = await self._attempt()
        if self._landed_in:  # only now, so that a request that took several inserts still gets one id
            await self._context.repeats.remember(statement, self._unpack, self._landed_in, self._landed)
        return converted

    async def aclose(self) -> None:
        """Gives back the memory of the decompressed rows."""
        self._pieces = None
        await self._memory.aclose()

    async def _attempt(self) -> RowStatement | None:
        context, cursor = self._context, self._cursor
        context.checkpoint()
        try:
            target = await context.describe()
        except Stuck as stuck:
            if not await context.table_never_existed(stuck.failure):
                raise
            await self._reject_rest(cause_of(Reason.BAD_STATEMENT, stuck.failure))
            return None

        if cursor.intent.sent and await self._resolve_doubt(target):
            return None
        if await self._lookups.wait(self._batch, target):
            return None  # the look is old by now

        # 1. Prepare.
        if await self._drop_repeats(target):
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
            self._last_failure = failure
            context.count_failure(failure, prepared.rows)
            evidence = await self._evidence(failure, rows, target)
        match decision := decide(evidence):
            case Commit():
                await self._commit(prepared.rows, rows, target)
            case Retry():
                await self._retry(decision)
            case Split():
                cursor.note(transitions.doubt_cleared)
                cursor.note(transitions.attempt_changed, decision.search)
                return decision.converted
            case Reject():
                await self._reject(decision)
                self._end_grace(decision.verdicts[0].cause)
        return None

    async def _drop_repeats(self, target: Target | None) -> bool:
        """Leaves repeated requests out of a statement that is not begun. Returns whether there were any."""
        context, cursor = self._context, self._cursor
        if cursor.intent.search is not None or self._in_doubt:
            return False
        repeats = await context.repeats.find(self._statement, self._unpack, target)
        if not repeats:
            return False
        pieces = await self._unpack()
        cursor.note(transitions.attempt_changed, Search(ranges.minus(pieces.all, repeats)))
        context.count_repeats(pieces, repeats)
        if cursor.value.parking:  # the first tries may be parked, so no client may hear of a delivery
            cursor.note(transitions.retries_parked, pieces.awaited(repeats), time.time())
        return True

    async def _resolve_doubt(self, target: Target) -> bool:
        """Acts on what became of the attempt in doubt. Returns False if it is to be sent again as it is."""
        context, cursor = self._context, self._cursor
        sent, search = cursor.intent.sent, await self._search()
        assert sent
        stored = Rows(await self._unpack(), search.attempt)
        rows, prepared = await prepare.prepare(
            stored, target, self._planner, context.deduplicator, in_doubt=True, sent=sent
        )
        is_as_sent = prepared is not None and rows.attempt == search.attempt
        trouble = cursor.value.trouble
        question = Question(
            sent,
            self._statement.shape,
            rows if is_as_sent else None,
            is_altered=cursor.intent.doubt != target.fingerprint,
            was_refused=trouble is not None and trouble.kind not in (Kind.SERVER, Kind.TABLE),
            waits_for_replica=not trouble or time.time() - trouble.since < target.statement_grace,
        )
        resolution = await resolve(question, target)
        context.count_resolution(resolution)
        if isinstance(resolution, PartlyLanded):
            resolution = await self._fill_gaps(resolution, rows, target, sent)
        match resolution:
            case Landed():
                landed = question.rows or stored
                await self._commit(landed.pieces.rows(landed.sent), landed, target)
            case NotLanded(needs_new_token):
                self._start_again(needs_new_token)
            case Unknown(why, needs_new_token):
                await self._give_up(why, needs_new_token, sent, target)
        return not isinstance(resolution, Resend)

    async def _fill_gaps(self, partly: PartlyLanded, rows: Rows, target: Target, sent: Sent) -> Resolution:
        for gap in partly.gaps:
            failure = await insert.fill_gap(gap, rows, target, sent)
            if failure and failure.code in codes.GRANT:
                return Unknown(f"{gap.node.table} lacks some of them, and the login may not insert there")
            if failure:
                self._context.count_failure(failure, 0)
                if gap.node is not target.definition.pipeline and failure.kind is not Kind.SERVER:
                    failure = replace(failure, kind=Kind.VIEW)
                raise Stuck(failure)
        return Landed()

    def _start_again(self, needs_new_token: bool) -> None:
        self._cursor.note(transitions.doubt_cleared)
        if needs_new_token:
            self._cursor.note(transitions.tokens_renewed)

    async def _give_up(self, why: str, needs_new_token: bool, sent: Sent, target: Target) -> None:
        """Nothing can tell whether the attempt has landed."""
        if target.settings.when_in_doubt == "resend":
            self._context.log.warning("a batch in doubt is sent again, and may be repeated", why=why)
            self._start_again(needs_new_token)
            return
        table = target.definition.pipeline.table
        error = (
            f"these rows may be in {table} already: {why}. Their query_id was {sent.query_id}. Look for "
            "them in the table and behind its views. If they are there, purge this letter. "
            "If not, replay it by its id"
        )
        cause = Cause(Reason.IN_DOUBT, 0, error)
        self._require_dead_letters(cause)
        if needs_new_token:
            self._cursor.note(transitions.tokens_renewed)
        await self._reject(Reject((Verdict((await self._search()).attempt, cause),), may_be_written=True))

    async def _convert_bodies(self, target: Target) -> RowStatement | None:
        """Binary bodies become rows in order to share an insert, or so that `dedupe` can leave some out."""
        intent = self._cursor.intent
        self._context.bodies.make_readable(self._statement, target)
        if self._in_doubt:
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
        pieces, search = await self._unpack(), await self._search()
        await self.aclose()  # lanes that each held some memory while they waited for more could wait for ever
        return await self._context.bodies.take_apart(
            pieces, search, target, cause_of(Reason.BAD_ROW, failure)
        )

    async def _prepare(self, target: Target) -> tuple[Rows | None, Insert | None]:
        """There are no rows if the statement goes as stored, and no insert if some rows were rejected."""
        cursor = self._cursor
        if cursor.intent.search is None and (whole := prepare.as_stored(self._statement, target)):
            return None, whole
        search = await self._search()
        rows = Rows(await self._unpack(), search.attempt)
        rows, prepared = await prepare.prepare(
            rows,
            target,
            self._planner,
            self._context.deduplicator,
            in_doubt=self._in_doubt,
            sent=cursor.intent.sent,
        )
        if rows.rejected:
            self._require_dead_letters(rows.rejected[0].cause)
        if self._in_doubt and (rows.rejected or rows.attempt != search.attempt):
            cause = Cause(Reason.IN_DOUBT, 0, "its table changed while its rows were coming")
            if rows.rejected:
                cause = Cause(Reason.IN_DOUBT, 0, rows.rejected[0].cause.error)
            await self._reject(Reject((Verdict(search.attempt, cause),), may_be_written=True))
            return rows, None
        if rows.rejected:
            await self._reject(Reject(rows.rejected))
        elif not self._in_doubt:
            cursor.note(transitions.attempt_changed, bisection.limited(search, rows.attempt))
        return rows, prepared

    async def _insert(self, prepared: Insert, rows: Rows | None, target: Target) -> Failure | None:
        context, cursor, was_in_doubt = self._context, self._cursor, self._in_doubt
        if rows and target.dry_runs_views and not was_in_doubt:
            failure = await check_views(rows, target, rows.sent)
            if failure:
                return failure
        sent = await self._record_attempt(prepared, target)
        prepared = dataclasses.replace(prepared, token=self._token(prepared.token))
        with context.shared.metrics.insert_seconds.labels(context.tenant.name).time():
            failure = await insert.send(prepared, target, sent.query_id)
        if failure and is_unexplained(failure):
            failure = await _check_unknown_code(failure, prepared, sent, target)
        if failure and failure.refused and not was_in_doubt:
            cursor.note(transitions.doubt_cleared)
        return failure

    async def _record_attempt(self, prepared: Insert, target: Target) -> Sent:
        """Saves that the attempt is in doubt, before it is sent."""
        cursor, began = self._cursor, time.monotonic()
        has_token = not why_token_fails(target.definition, in_same_hour=True)
        query_id = f"sidecar-{secrets.token_hex(12)}"
        sent = cursor.intent.sent or Sent(query_id, target.snapshot, has_token, prepared.is_joined)
        if cursor.intent.sent and not target.snapshot.is_same_server(sent.before):
            cursor.note(transitions.attempt_sent_elsewhere)
        await cursor.save(transitions.attempt_sent, target.fingerprint, sent)
        if time.monotonic() - began > _SLOW_SAVE_SECONDS:
            await cursor.flush()  # it fails if the other has settled the doubt meanwhile
        return sent

    async def _evidence(self, failure: Failure, rows: Rows | None, before: Target) -> Evidence:
        if not needs_evidence(failure):
            return Evidence(failure)
        target = await self._context.describe()
        old, new = before.definition, target.definition
        if (old.columns, old.pipeline.view_queries) != (new.columns, new.pipeline.view_queries):
            return Evidence(failure, table_changed=True)
        if not rows:
            pieces = await self._unpack()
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

    async def _commit(self, count: int, rows: Rows | None, target: Target) -> None:
        context, cursor = self._context, self._cursor
        rest, overtaken = NOTHING_LEFT, NOTHING_LEFT.rows
        if rows:
            search = await self._search()
            rest, overtaken = bisection.without(search, rows.attempt), search.passed_over
        if rows and context.table.dedupe:
            warning = await context.deduplicator.remember(rows, target)
            if warning:
                context.warn_of_repeats(warning, context.table.dedupe.window)
            context.count_repeats(rows.pieces, rows.repeats)
        self._landed_in = target
        if rows:
            self._landed = ranges.union(self._landed, rows.attempt)
        cursor.note(transitions.attempt_delivered, count, rest)
        bad_shapes = without_bad_shape(cursor.value.bad_shapes, self._statement.shape)
        cursor.note(transitions.bad_shapes_changed, bad_shapes)
        context.count_delivery(count)
        if overtaken and count and target.keeps_order:
            await self._reject(Reject((overtaken_rows(overtaken, self._last_failure),)))

    async def _retry(self, retry: Retry) -> None:
        cursor = self._cursor
        if retry.from_start:
            left = (await self._search()).rows
            cursor.note(transitions.doubt_cleared)
            cursor.note(transitions.attempt_changed, Search(left))
            if cursor.intent.is_untouched and left == (await self._unpack()).all:
                cursor.note(transitions.batch_withdrawn)
        if retry.failure:
            raise Stuck(retry.failure)

    async def _reject_invalid(self) -> None:
        """Finishes the letters that a crash has cut short, and adds the rows that are known to be invalid."""
        if pending := self._cursor.intent.pending_letters:
            with _needing_room(pending.verdicts[0].cause):
                await self._context.writer.finish(await self._unpack())
        invalid = self._statement.invalid_rows()
        if not invalid:
            return
        if self._statement.rejected:
            await self._drop_repeats(None)
        verdicts = verdicts_within(invalid, (await self._search()).rows)
        if verdicts and not self._statement.rejected:
            self._require_dead_letters(verdicts[0].cause)
        if verdicts:
            await self._reject(Reject(verdicts))

    async def _reject_rest(self, cause: Cause) -> None:
        if not await self._drop_repeats(None):
            await self._reject(Reject((Verdict((await self._search()).rows, cause),), self._in_doubt))

    async def _reject(self, reject: Reject) -> None:
        cursor, writer = self._cursor, self._context.writer
        pieces, search, first = await self._unpack(), await self._search(), reject.verdicts[0]
        with _needing_room(first.cause):
            if reject.may_be_written:
                assert cursor.intent.doubt is not None
                doubt = Doubt(
                    self._token(pieces.token(search.attempt)), cursor.intent.doubt, cursor.intent.sent
                )
                await writer.write_whole(pieces, Verdict(search.attempt, first.cause), doubt)
                return
            if (
                self._statement.shape.token
                and first.rows == pieces.all
                and first.cause.reason != Reason.BAD_ROW
            ):
                await writer.write_whole(pieces, first, None)  # a whole request keeps its client's token
                return
            await writer.write(pieces, reject.verdicts)
        # The good rows among very many bad ones go next, or the cursor would have to list all the gaps.
        search = await self._search()
        if len(search.attempt) > MAX_BAD_ROWS // 2:
            cursor.note(
                transitions.attempt_changed, bisection.limited(search, search.attempt[: MAX_BAD_ROWS // 2])
            )

    def _end_grace(self, cause: Cause) -> None:
        """A mistake that has held the lane for `statement_grace` has now cost its rows."""
        if cause.reason == Reason.BAD_STATEMENT:
            bad_shapes = with_bad_shape(self._cursor.value.bad_shapes, self._statement.shape, cause.error)
            self._cursor.note(transitions.bad_shapes_changed, bad_shapes)
        if cause.reason in (Reason.BAD_STATEMENT, Reason.IN_DOUBT):
            self._context.end_trouble()

    def _require_dead_letters(self, cause: Cause) -> None:
        if not self._context.table.dead_letters.enabled:
            raise Stuck(without_dead_letters(Failure(Kind.ROW, cause.code, cause.error)))

    @property
    def _in_doubt(self) -> bool:
        return self._cursor.intent.doubt is not None

    def _token(self, of_rows: str) -> str:
        intent = self._cursor.intent
        token = intent.token or of_rows
        return f"{token}-new{intent.new_tokens}" if intent.new_tokens else token

    async def _search(self) -> Search:
        return self._cursor.intent.search or Search((await self._unpack()).all)

    async def _unpack(self) -> Pieces:
        """Decompresses the statement at the first call, which a statement that goes as stored never makes."""
        if self._pieces is None:
            size, limiter = self._statement.size, self._context.shared.resources.unpacked
            await self._memory.enter_async_context(limiter.hold(self._context.lane.key, size))
            self._pieces = await offload(size, Pieces, self._statement)
        return self._pieces


async def _check_unknown_code(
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


@contextlib.contextmanager
def _needing_room(cause: Cause) -> Iterator[None]:
    try:
        yield
    except (Full, TooLarge) as error:
        why = f"a row must wait, since the dead letters are full: {error}"
        raise NoRoom(explained(Failure(Kind.ROW, cause.code, cause.error), why)) from None
