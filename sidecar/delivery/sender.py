"""Sees one statement through, until each of its rows is in the table or among the dead letters."""

import contextlib
import time

from msgspec.structs import replace

from sidecar import ranges
from sidecar.clickhouse import codes
from sidecar.clickhouse.classify import as_own, is_unexplained
from sidecar.clickhouse.pipeline import NULL
from sidecar.delivery import bad_rows, dedupe, schema_changes
from sidecar.delivery.attempts import Attempt, AttemptBuilder
from sidecar.delivery.binary import BodyReader, RowStatement
from sidecar.delivery.context import LaneContext, NoRoom, Stuck
from sidecar.delivery.pending import PendingRows
from sidecar.formats.compression import decompress
from sidecar.jetstream.errors import Full, TooLarge
from sidecar.lanes import transitions
from sidecar.lanes.batch import Batch, Statement
from sidecar.lanes.chunk import Cause
from sidecar.lanes.records import Search
from sidecar.model import Failure, Kind, Reason
from sidecar.ranges import Ranges

_STATEMENTS_POSTPONED = 8
_DESCRIBED_SECONDS = 0.05
"""Inserts of one statement that follow each other this closely share a look at the table."""
_UNPARSED = Failure(Kind.ROW, 0, "the row holds text that is no value of its column's type")


class _Postponed(Exception):
    """Another statement of the batch is to go first."""


class Sender:
    """What an attempt covers is in the cursor before it is sent, so after a crash the same is sent."""

    def __init__(self, context: LaneContext, batch: Batch, statement: Statement) -> None:
        self._context = context
        self._cursor, self._writer = context.cursor, context.writer
        self._batch, self._statement = batch, statement
        self._finder = bad_rows.BadRowFinder(context, statement.shape)
        self._bodies = BodyReader(context, batch, statement)
        self._rows = PendingRows(context, statement)
        self._attempts = AttemptBuilder(context, self._rows)
        self._described = 0.0

    async def send(self, set_aside: Cause | None = None) -> None:
        """With `set_aside`, the rows become dead letters for that cause instead. Raises `Stuck`."""
        try:
            if conversion := self._cursor.intent.conversion:
                await self._send_converted(await self._bodies.resume(conversion), set_aside)
            await self._send_rows(set_aside)
            self._cursor.note(transitions.statement_finished)
        except _Postponed:
            self._cursor.note(transitions.statement_postponed)
        except (Full, TooLarge) as error:
            if set_aside:
                raise
            why = f"a row must wait, since the dead letters are full: {error}"
            raise NoRoom(self._rows.last_failure, why) from None

    async def _send_rows(self, set_aside: Cause | None) -> None:
        intent, statement = self._cursor.intent, self._statement
        if statement.doubt and intent.search is None:
            self._cursor.note(transitions.attempt_sent, statement.doubt.fingerprint)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(self._rows.release)
            if intent.diversion:  # a crash cut it short
                await self._writer.finish(await self._rows.pieces())
            if isinstance(statement, RowStatement) and statement.unparsed:
                await self._rows.divert_unparsed(statement.unparsed)
            if statement.rejected:
                await self._rows.divert_rejected()
            elif set_aside:
                await self._rows.divert_all(set_aside)
            while (search := self._cursor.intent.search) is None or search.rows:
                self._context.checkpoint()
                if await self._describe():
                    await self._advance(search)

    async def _advance(self, search: Search | None) -> None:
        rows, settings = self._rows, self._context.table.dedupe
        may_merge = not (search or rows.in_doubt or (settings and settings.body))
        by_key = settings and settings.key
        if search and not rows.in_doubt and bad_rows.is_hopeless(search):
            await self._finder.give_up(await rows.pieces(), search.rows, search.bad, rows.last_failure)
        elif may_merge and (merged := await self._bodies.merge()):
            await self._send_converted(merged)
        elif (by_key or self._is_lone_body_for_several_views) and await self._send_row_by_row(_UNPARSED):
            pass  # only single rows can be left out, and a body that one view has taken cannot be split later
        elif by_key and await self._halve():
            pass  # fewer blocks may be small enough to take apart
        elif attempt := await self._attempts.next():
            await self._insert(attempt)

    @property
    def _is_lone_body_for_several_views(self) -> bool:
        """Many Native blocks are sent as they are, since a query for each would slow a busy table."""
        pipeline = self._context.described.pipeline
        fans_out = pipeline.null_source is not None and not pipeline.is_all_or_nothing
        return fans_out and len(self._statement.parts) == 1 and self._bodies.is_readable

    async def _send_converted(self, rows: RowStatement, set_aside: Cause | None = None) -> None:
        await Sender(self._context, self._batch, rows)._send_rows(set_aside)
        self._bodies.finish(rows)

    async def _send_row_by_row(self, failure: Failure) -> bool:
        """For an attempt in a binary format, whose pieces hold many rows. Says whether it did."""
        pieces, search = await self._rows.pieces(), await self._rows.search()
        if self._rows.in_doubt or not self._bodies.can_split(pieces, bad_rows.attempt(search)):
            return False
        # Lanes that each held some memory while they waited for more could wait for ever.
        await self._rows.release()
        if rows := await self._bodies.split(pieces, search, bad_rows.cause_of(Reason.BAD_ROW, failure)):
            await self._send_converted(rows)
        return rows is not None

    async def _halve(self) -> bool:
        """Halves an attempt of several Native blocks, if it is one. Says whether it did."""
        search = await self._rows.search()
        half = ranges.count(bad_rows.attempt(search)) // 2
        if self._rows.in_doubt or not (half and self._bodies.is_readable):
            return False
        self._cursor.note(transitions.attempt_changed, bad_rows.limited(search, half))
        return True

    async def _describe(self) -> bool:
        """Looks at the table. False if it has never existed, and the rows have become dead letters."""
        try:
            if time.monotonic() - self._described > _DESCRIBED_SECONDS:
                await self._context.describe()
                self._described = time.monotonic()
        except Stuck as stuck:
            if not await self._context.table_never_existed(stuck.failure):
                raise
            await self._rows.divert_all(bad_rows.cause_of(Reason.BAD_STATEMENT, stuck.failure))
            return False
        return True

    async def _has_changed(self) -> bool:
        before, now = self._context.described, await self._context.describe()
        self._described = time.monotonic()
        return now.columns != before.columns

    async def _insert(self, attempt: Attempt) -> None:
        context, cursor, first_try = self._context, self._cursor, not self._rows.in_doubt
        await cursor.save(transitions.attempt_sent, self._rows.fingerprint())
        started = time.monotonic()
        said = await attempt.send()
        context.shared.metrics.insert_seconds.labels(context.tenant.name).observe(time.monotonic() - started)
        if said and first_try and is_unexplained(self._interpret(said)):
            # Had that try been written, this one would be dropped with an OK, or the fault would differ.
            code, said = said.code, await attempt.send()
            first_try = said is not None and said.code == code
        if said:
            context.count_failure(said, attempt.rows)
            failure = self._interpret(said)
            if first_try and (failure.refused or is_unexplained(failure)):
                cursor.note(transitions.doubt_cleared)
            await self._react(failure, said)
        else:
            if attempt.choice:
                await dedupe.record(context, attempt.choice)
            self._rows.delivered(attempt.rows)

    def _interpret(self, failure: Failure) -> Failure:
        """What is known of the table and the attempt can say more than ClickHouse's words do."""
        table = self._context.described
        if failure.kind is Kind.VIEW and table.engine == NULL and table.pipeline.is_all_or_nothing:
            return as_own(failure)
        unreadable = (
            failure.kind is Kind.STATEMENT or is_unexplained(failure) or "TEMPORARY" in failure.message
        )
        if self._attempts.casts and unreadable:
            return replace(failure, kind=Kind.ROW, refused=True)
        return failure

    async def _react(self, failure: Failure, said: Failure) -> None:
        """`said` is the failure before it was interpreted."""
        self._rows.last_failure = failure
        if is_unexplained(failure):
            if not await self._is_rows_fault(failure, said):
                return None if await self._send_row_by_row(failure) else await self._try_other_rows(said)
            failure = replace(failure, kind=Kind.ROW, refused=True)
        if failure.kind is Kind.STATEMENT:
            return await self._rows.divert_statement(failure)
        if failure.kind is Kind.VIEW and await self._divert_refused_by_views(failure):
            return None
        if failure.kind not in (Kind.ROW, Kind.TOO_BIG):
            raise Stuck(failure)
        pieces, search = await self._rows.pieces(), await self._rows.search()
        if failure.kind is Kind.ROW and not (failure.refused or await self._is_unparsable(failure)):
            raise Stuck(replace(failure, kind=Kind.VIEW), "the error was cut short, and may be a view's")
        if self._rows.in_doubt and failure.kind is Kind.TOO_BIG and failure.code != codes.TOO_MANY_PARTS:
            raise Stuck(failure, "the batch cannot be split, since an earlier try may have been written")
        if not await self._rows.clear_doubt():
            return await self._rows.divert_changed(failure)
        if await self._send_row_by_row(failure):
            return None
        if failure.kind is Kind.TOO_BIG:
            return await self._split(failure)
        if ranges.count(bad_rows.attempt(search)) == 1 and await self._has_changed():
            return None  # since the look before this insert, so the row may only have to be read the old way
        self._rows.require_dead_letters(failure)
        cause = bad_rows.cause_of(Reason.BAD_ROW, failure)
        if self._attempts.casts:
            cause = schema_changes.cause(self._attempts.change, failure.message, failure.code)
        return await self._finder.narrow_down(
            pieces, search, failure, cause, dry_run=self._attempts.is_sent_as_stored
        )

    async def _is_rows_fault(self, failure: Failure, said: Failure) -> bool:
        """For a code that we do not know. False if other rows must be tried first; `Stuck` if none may be."""
        if refusal := await self._context.inserter.probe():
            raise Stuck(refusal)
        if await self._is_unparsable(failure):
            return True
        if self._rows.in_doubt and not (said.kind is Kind.VIEW and await self._rows.clear_doubt()):
            raise Stuck(said)
        return self._cursor.intent.landed

    async def _try_other_rows(self, failure: Failure) -> None:
        """A row is bad only if the table takes others: of this statement, of this batch, or of the next."""
        pieces, search, intent = await self._rows.pieces(), await self._rows.search(), self._cursor.intent
        search = replace(search, singles=self._finder.another_row(search), suspects=0)
        self._cursor.note(transitions.attempt_changed, search)
        if search.singles:
            return
        if intent.is_untouched and search.rows == pieces.all:
            later = self._batch.statements[intent.first + 1 : _STATEMENTS_POSTPONED]
            if later and not later[0].rejected:
                raise _Postponed
            self._cursor.note(transitions.batch_withdrawn)
        raise Stuck(failure)

    async def _divert_refused_by_views(self, failure: Failure) -> bool:
        """For a Null table with several views or shards, where some may have the rows. True if it found any.

        The other rows are then sent under the same token, which those targets drop and the others take.
        """
        pieces, search, own = await self._rows.pieces(), await self._rows.search(), as_own(failure)
        may_be_a_row = own.kind in (Kind.ROW, Kind.TABLE)  # the latter for a code that we do not know
        if not self._context.described.pipeline.null_source or self._attempts.change or not may_be_a_row:
            return False
        if not self._context.table.dead_letters.enabled:
            return False

        async def body(which: Ranges) -> bytes:
            frames = await self._attempts.frames(which) if which else None
            return self._statement.shape.header + b"".join(decompress(frame.data) for frame in frames or ())

        tried = bad_rows.attempt(search)
        count = ranges.count(tried)
        # A row that is refused alone cannot wait for others, since its attempt is in doubt and must stay.
        is_proved = own.kind is Kind.ROW or count == 1 or self._cursor.intent.landed
        bad = await self._finder.refused_by_views(tried, body, others_must_pass=not is_proved)
        if len(bad) == count:
            self._cursor.note(transitions.doubt_cleared)
            await self._writer.write_each(pieces, bad)
        elif bad:
            self._cursor.note(transitions.token_kept, self._rows.token(pieces, tried), search.rows, count)
            await self._writer.write_each(pieces, bad, bad_rows.shortened)
        return bool(bad)

    async def _is_unparsable(self, failure: Failure) -> bool:
        """If the current attempt is, it cannot have reached the table."""
        pieces, search = await self._rows.pieces(), await self._rows.search()
        return self._attempts.is_sent_as_stored and await self._finder.is_unparsable(pieces, search, failure)

    async def _split(self, failure: Failure) -> None:
        search = await self._rows.search()
        if ranges.count(bad_rows.attempt(search)) == 1:
            # Size is not the cause, then. Once the fault has passed, the rows must not go one at a time.
            self._cursor.note(transitions.attempt_changed, replace(search, ceiling=0))
            raise Stuck(failure)
        self._cursor.note(transitions.attempt_changed, bad_rows.too_big(search))
