"""Sees one statement through, until each of its rows is in the table or among the dead letters."""

import contextlib
import hashlib
import time
from collections.abc import Awaitable, Callable

import msgspec
from msgspec.structs import replace

from sidecar import ranges
from sidecar.clickhouse import codes
from sidecar.clickhouse.changes import Change
from sidecar.clickhouse.classify import as_own, is_unexplained
from sidecar.clickhouse.describe import Definition, Isolation
from sidecar.clickhouse.inserts import MAX_ROWS_IN_BLOCKS
from sidecar.clickhouse.pipeline import NULL
from sidecar.delivery import bad_rows, late_check, schema_changes
from sidecar.delivery.binary import BodyReader, RowStatement
from sidecar.delivery.context import LaneContext, NoRoom, Stuck
from sidecar.formats.compression import compress, decompress
from sidecar.model import Failure, Kind, Reason
from sidecar.queue import transitions
from sidecar.queue.batch import Batch, Doubt, Pieces, Statement
from sidecar.queue.chunk import Cause
from sidecar.queue.errors import Full, TooLarge
from sidecar.queue.records import Search, Verdict
from sidecar.ranges import Ranges
from sidecar.sql import quote_name
from sidecar.tasks import offload

_BAD_SHAPES_REMEMBERED = 32
_STATEMENTS_POSTPONED = 8
_DESCRIBED_SECONDS = 0.05
"""Inserts of one statement that follow each other this closely share a look at the table."""


class _Postponed(Exception):
    """Another statement of the batch is to go first."""


class Sender:
    """What an attempt covers is in the cursor before it is sent, so after a crash the same is sent."""

    def __init__(self, context: LaneContext, batch: Batch, statement: Statement) -> None:
        self._context = context
        self._cursor, self._writer = context.cursor, context.writer
        self._batch, self._statement, self._shape = batch, statement, statement.shape
        self._finder = bad_rows.BadRowFinder(context, statement.shape)
        self._bodies = BodyReader(context, batch, statement)
        self._memory = contextlib.AsyncExitStack()
        self._unpacked: Pieces | None = None
        self._described = 0.0
        self._plan = schema_changes.Plan()
        self._planned_for: float | None = None
        self._change: Change | None = None
        """The change of the table that the current attempt's rows came before, if it matters to them."""
        self._last_failure = Failure(Kind.ROW, 0, "a row is not valid")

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
            raise NoRoom(self._last_failure, why) from None

    async def _send_rows(self, set_aside: Cause | None) -> None:
        intent, statement = self._cursor.intent, self._statement
        if statement.doubt and intent.search is None:
            self._cursor.note(transitions.attempt_sent, statement.doubt.fingerprint)
        async with self._memory:
            if intent.diversion:  # a crash cut it short
                await self._writer.finish(await self._pieces())
            if isinstance(statement, RowStatement) and statement.unparsed:
                await self._divert_unparsed(statement.unparsed)
            if statement.rejected:
                await self._divert_rejected()
            elif set_aside:
                await self._divert_all(set_aside)
            while (search := self._cursor.intent.search) is None or search.rows:
                self._context.checkpoint()
                if not await self._describe():
                    continue
                if not (search or self._in_doubt) and (rows := await self._bodies.merge()):
                    await self._send_converted(rows)
                else:
                    await self._attempt()

    async def _send_converted(self, rows: RowStatement, set_aside: Cause | None = None) -> None:
        await Sender(self._context, self._batch, rows)._send_rows(set_aside)
        self._bodies.finish(rows)

    async def _send_row_by_row(self, failure: Failure) -> bool:
        """For a refused attempt in a binary format, whose pieces hold many rows. Says whether it did."""
        pieces, search = await self._pieces(), await self._search()
        if self._in_doubt or not self._bodies.can_split(pieces, bad_rows.attempt(search)):
            return False
        # Lanes that each held some memory while they waited for more could wait for ever.
        await self._memory.aclose()
        self._unpacked = None
        if rows := await self._bodies.split(pieces, search, bad_rows.cause_of(Reason.BAD_ROW, failure)):
            await self._send_converted(rows)
        return rows is not None

    # Choosing what to send.

    async def _describe(self) -> bool:
        """Looks at the table. False if it has never existed, and the rows have become dead letters."""
        try:
            if time.monotonic() - self._described > _DESCRIBED_SECONDS:
                await self._context.describe()
                self._described = time.monotonic()
        except Stuck as stuck:
            if not await self._context.is_misspelt(stuck.failure):
                raise
            await self._divert_all(bad_rows.cause_of(Reason.BAD_STATEMENT, stuck.failure))
            return False
        return True

    async def _attempt(self) -> None:
        statement, search, inserter = self._statement, self._cursor.intent.search, self._context.inserter
        versions = self._context.known.versions
        is_old = bool(statement.renames) or schema_changes.may_concern(
            self._shape, statement.oldest, versions
        )
        if search and not self._in_doubt and bad_rows.is_hopeless(search):
            await self._finder.give_up(await self._pieces(), search.rows, search.bad, self._last_failure)
        elif not (search or is_old or self._needs_check or self._isolation is not Isolation.NONE):
            frames, token = statement.frames(), statement.token()
            await self._insert(lambda: inserter.insert(self._shape, frames, token), statement.rows)
        elif not (is_old and await self._divert_misread()) and (which := await self._next_rows()):
            await self._insert_rows(which)

    async def _divert_misread(self) -> bool:
        """Decides how rows from before a change of the table are read. Says whether some became letters."""
        pieces, search, newest = await self._pieces(), await self._search(), self._context.known.versions[-1]
        if self._planned_for == newest.since:
            return False
        self._plan = await schema_changes.Planner(self._context, pieces).plan(search.rows)
        if self._plan.letters:
            cause = self._plan.letters[0].cause
            self._require_dead_letters(Failure(Kind.ROW, 0, cause.error))
            if self._in_doubt:
                await self._divert_doubt(replace(cause, reason=Reason.IN_DOUBT))
                return True
            await self._writer.write(pieces, self._plan.letters)
        self._planned_for = newest.since
        return bool(self._plan.letters)

    async def _next_rows(self) -> Ranges:
        """The rows of the next attempt, which are all read in one way. Empty if the search had to change."""
        search = await self._search()
        which = bad_rows.attempt(search)
        alike, self._change = self._plan.first_run(which)
        if self._in_doubt and alike != which:
            await self._divert_doubt(
                Cause(Reason.IN_DOUBT, 0, "its table changed while its rows were coming")
            )
            return ()
        limits = {Isolation.BLOCKS: MAX_ROWS_IN_BLOCKS, Isolation.INSERTS: 1}
        most = min(ranges.count(alike), limits.get(self._isolation, ranges.count(alike)))
        if self._in_doubt or most == ranges.count(which):
            return which
        self._cursor.note(transitions.attempt_changed, bad_rows.limited(search, most))
        return ()

    async def _insert_rows(self, which: Ranges) -> None:
        pieces, inserter, change = await self._pieces(), self._context.inserter, self._change
        if (frames := await self._frames(which)) is None:
            return
        token, rows, shape = self._token(pieces, which), pieces.rows(which), self._shape
        if change and not change.needs_only_a_list:
            values = await offload(pieces.size(which), lambda: change.old_values(decompress(frames)))
            await self._insert(lambda: inserter.insert_select(shape, *values, token), rows)
        else:
            shape = replace(shape, columns=change.column_list()) if change else shape
            apart = self._isolation is Isolation.BLOCKS and rows <= MAX_ROWS_IN_BLOCKS
            await self._insert(lambda: inserter.insert(shape, frames, token, rows_apart=apart), rows)

    async def _frames(self, which: Ranges) -> bytes | None:
        """The body to send, compressed. None if a check that intake could not make has diverted rows."""
        pieces = await self._pieces()
        if not self._needs_check:
            return await offload(pieces.size(which), lambda: compress(pieces.body(which)))
        columns = self._change.old if self._change else None
        checked = await late_check.check(self._context, self._shape, pieces.data(which), columns)
        if not checked.rejects:
            return checked.data
        self._last_failure = failure = Failure(Kind.ROW, 0, checked.rejects[0].error)
        self._require_dead_letters(failure)
        if await self._clear_doubt():
            search = bad_rows.limited(await self._search(), late_check.ROWS_AT_ONCE)
            self._cursor.note(transitions.attempt_changed, search)
            errors = {reject.index: reject.error for reject in checked.rejects}
            checked_rows = enumerate(ranges.each(ranges.head(which, max(errors) + 1)))
            causes = ((row, Cause(Reason.INVALID, 0, errors[i])) for i, row in checked_rows if i in errors)
            await self._writer.write_each(pieces, causes)
        else:
            await self._divert_changed(failure)
        return None

    # Sending it, and meeting a refusal.

    async def _insert(self, send: Callable[[], Awaitable[Failure | None]], rows: int) -> None:
        context, cursor, first_try = self._context, self._cursor, not self._in_doubt
        await cursor.save(transitions.attempt_sent, self._fingerprint())
        started = time.monotonic()
        said = await send()
        context.shared.metrics.insert_seconds.labels(context.tenant.name).observe(time.monotonic() - started)
        if said and first_try and is_unexplained(self._interpret(said)):
            # Had that try been written, this one would be dropped with an OK, or the fault would differ.
            code, said = said.code, await send()
            first_try = said is not None and said.code == code
        if said:
            context.count_failure(said, rows)
            failure = self._interpret(said)
            if first_try and (failure.refused or is_unexplained(failure)):
                cursor.note(transitions.doubt_cleared)
            await self._react(failure, said)
        else:
            rest = bad_rows.inserted(cursor.intent.search) if cursor.intent.search else Search(())
            cursor.note(transitions.attempt_delivered, rows, rest)
            cursor.note(transitions.bad_shapes_changed, self._other_bad_shapes())
            context.count_delivery(rows)

    def _interpret(self, failure: Failure) -> Failure:
        """What is known of the table and the attempt can say more than ClickHouse's words do."""
        if (
            failure.kind is Kind.VIEW
            and self._definition.engine == NULL
            and self._definition.pipeline.is_all_or_nothing
        ):
            return as_own(failure)
        unreadable = (
            failure.kind is Kind.STATEMENT or is_unexplained(failure) or "TEMPORARY" in failure.message
        )
        if self._change and not self._change.needs_only_a_list and unreadable:
            return replace(failure, kind=Kind.ROW, refused=True)
        return failure

    async def _react(self, failure: Failure, said: Failure) -> None:
        """`said` is the failure before it was interpreted."""
        self._last_failure = failure
        if is_unexplained(failure):
            if not await self._is_rows_fault(failure, said):
                return None if await self._send_row_by_row(failure) else await self._try_other_rows(said)
            failure = replace(failure, kind=Kind.ROW, refused=True)
        if failure.kind is Kind.STATEMENT:
            return await self._divert_statement(failure)
        if failure.kind is Kind.VIEW and await self._divert_refused_by_views(failure):
            return None
        if failure.kind not in (Kind.ROW, Kind.TOO_BIG):
            raise Stuck(failure)
        pieces, search = await self._pieces(), await self._search()
        if failure.kind is Kind.ROW and not (failure.refused or await self._is_unparsable(failure)):
            raise Stuck(replace(failure, kind=Kind.VIEW), "the error was cut short, and may be a view's")
        if self._in_doubt and failure.kind is Kind.TOO_BIG and failure.code != codes.TOO_MANY_PARTS:
            raise Stuck(failure, "the batch cannot be split, since an earlier try may have been written")
        if not await self._clear_doubt():
            return await self._divert_changed(failure)
        if await self._send_row_by_row(failure):
            return None
        if failure.kind is Kind.TOO_BIG:
            return await self._split(failure)
        self._require_dead_letters(failure)
        cause = bad_rows.cause_of(Reason.BAD_ROW, failure)
        if self._change and not self._change.needs_only_a_list:
            cause = schema_changes.cause(self._change, failure.message, failure.code)
        return await self._finder.narrow_down(pieces, search, failure, cause, dry_run=self._is_sent_as_stored)

    async def _is_rows_fault(self, failure: Failure, said: Failure) -> bool:
        """For a code that we do not know. False if other rows must be tried first; `Stuck` if none may be."""
        if refusal := await self._context.inserter.probe():
            raise Stuck(refusal)
        if await self._is_unparsable(failure):
            return True
        if self._in_doubt and not (said.kind is Kind.VIEW and await self._clear_doubt()):
            raise Stuck(said)
        return self._cursor.intent.landed

    async def _try_other_rows(self, failure: Failure) -> None:
        """A row is bad only if the table takes others: of this statement, of this batch, or of the next."""
        pieces, search, intent = await self._pieces(), await self._search(), self._cursor.intent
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
        pieces, search, own = await self._pieces(), await self._search(), as_own(failure)
        may_be_a_row = own.kind in (Kind.ROW, Kind.TABLE)  # the latter for a code that we do not know
        if not self._definition.pipeline.null_source or self._change or not may_be_a_row:
            return False
        if not self._context.table.dead_letters.enabled or bad_rows.attempt(search) != search.rows:
            return False

        async def body(which: Ranges) -> bytes:
            return decompress(await self._frames(which) or b"") if which else pieces.body(())

        bad = await self._finder.refused_by_views(
            search.rows, body, others_must_pass=own.kind is not Kind.ROW
        )
        if bad:
            self._cursor.note(transitions.token_kept, self._token(pieces, search.rows), search.rows)
            await self._writer.write_each(pieces, bad)
        return bool(bad)

    async def _is_unparsable(self, failure: Failure) -> bool:
        """If the current attempt is, it cannot have reached the table."""
        pieces, search = await self._pieces(), await self._search()
        return self._is_sent_as_stored and await self._finder.is_unparsable(pieces, search, failure)

    async def _clear_doubt(self) -> bool:
        """If the table is as it was, the attempt in doubt met the same refusal and wrote nothing."""
        if self._in_doubt:
            await self._context.describe()
            if self._cursor.intent.doubt != self._fingerprint():
                return False
            self._cursor.note(transitions.doubt_cleared)
            self._cursor.note(transitions.attempt_changed, await self._search())
        return True

    async def _split(self, failure: Failure) -> None:
        search = await self._search()
        if ranges.count(bad_rows.attempt(search)) == 1:
            # Size is not the cause, then. Once the fault has passed, the rows must not go one at a time.
            self._cursor.note(transitions.attempt_changed, replace(search, ceiling=0))
            raise Stuck(failure)
        self._cursor.note(transitions.attempt_changed, bad_rows.too_big(search))

    # The ways in which rows become dead letters without a search.

    async def _divert_rejected(self) -> None:
        """For a statement of rows that intake found invalid."""
        header, rows = self._statement.parts[0].chunk.header, ranges.each((await self._search()).rows)
        causes = ((row, header.causes[header.entries[row].cause]) for row in rows)
        await self._writer.write_each(await self._pieces(), causes)

    async def _divert_unparsed(self, rows: Ranges) -> None:
        """For rows of a binary body that hold text which their column's type cannot parse."""
        conversion = self._cursor.intent.conversion
        assert conversion
        if left := ranges.common((await self._search()).rows, rows):
            self._last_failure = Failure(Kind.ROW, conversion.cause.code, conversion.cause.error)
            self._require_dead_letters(self._last_failure)
            await self._writer.write(await self._pieces(), [Verdict(left, conversion.cause)])

    async def _divert_statement(self, failure: Failure) -> None:
        """A mistake holds the lane once. Its shape or its error is enough to know it again, since a client
        that varies a setting sends many shapes that all miss the same column.
        """
        self._require_dead_letters(failure)
        await self._context.describe()
        if name := schema_changes.dropped_column(failure.message, self._context.known.versions):
            change = f"column {quote_name(name)} is gone"
            await self._divert_all(schema_changes.cause(change, schema_changes.GONE, failure.code))
            return
        marks = self._shape_digest(), _digest(failure.message)
        if not any(mark in entry.split(":") for entry in self._cursor.value.bad_shapes for mark in marks):
            self._wait_out_grace(failure)
        if refusal := await self._context.inserter.probe():
            raise Stuck(refusal)  # not this shape's fault: a setting of ours is wrong
        remembered = (*self._other_bad_shapes(), ":".join(marks))[-_BAD_SHAPES_REMEMBERED:]
        self._cursor.note(transitions.bad_shapes_changed, remembered)
        await self._divert_all(bad_rows.cause_of(Reason.BAD_STATEMENT, failure))
        self._context.end_trouble()

    async def _divert_changed(self, failure: Failure) -> None:
        """For an attempt in doubt that the table refuses now that it has changed."""
        self._require_dead_letters(failure)
        self._last_failure = held = replace(failure, kind=Kind.STATEMENT)
        self._wait_out_grace(held, "the batch may be in the table already, and the table has changed since")
        await self._divert_doubt(bad_rows.cause_of(Reason.IN_DOUBT, failure))
        self._context.end_trouble()

    async def _divert_all(self, cause: Cause) -> None:
        await self._divert_doubt(cause)
        pieces, rows = await self._pieces(), (await self._search()).rows
        if self._shape.token and rows == pieces.all:
            await self._writer.write_whole(pieces, Verdict(rows, cause), None)
        elif rows:
            await self._writer.write(pieces, [Verdict(rows, cause)])
        self._cursor.note(transitions.attempt_changed, Search(()))

    async def _divert_doubt(self, cause: Cause) -> None:
        """The attempt in doubt, if there is one, as one letter that keeps its token."""
        if (fingerprint := self._cursor.intent.doubt) is not None:
            pieces, which = await self._pieces(), bad_rows.attempt(await self._search())
            if not which:  # views have refused them all
                self._cursor.note(transitions.doubt_cleared)
                return
            await self._writer.write_whole(
                pieces, Verdict(which, cause), Doubt(self._token(pieces, which), fingerprint)
            )

    def _wait_out_grace(self, failure: Failure, why: str = "") -> None:
        """Raises `Stuck` until `statement_grace` is over: a replica may only be lagging an ALTER."""
        trouble = self._cursor.value.trouble
        seconds = self._context.tenant.settings.dead_letters.statement_grace
        if not trouble or trouble.kind is not Kind.STATEMENT or time.time() - trouble.since < seconds:
            raise Stuck(failure, why)

    def _require_dead_letters(self, failure: Failure) -> None:
        if not self._context.table.dead_letters.enabled:
            raise Stuck(failure, "rows were refused, and dead letters are off for this table")

    # What is known of the statement and its table.

    @property
    def _in_doubt(self) -> bool:
        return self._cursor.intent.doubt is not None

    async def _pieces(self) -> Pieces:
        """Decompresses the statement at the first call, which the healthy path never makes."""
        if self._unpacked is None:
            size, limiter = self._statement.size, self._context.shared.unpacked
            await self._memory.enter_async_context(limiter.hold(self._context.lane.id, size, least=size))
            self._unpacked = await offload(size, Pieces, self._statement)
        return self._unpacked

    async def _search(self) -> Search:
        return self._cursor.intent.search or Search((await self._pieces()).all)

    @property
    def _definition(self) -> Definition:
        assert self._context.definition
        return self._context.definition

    @property
    def _needs_check(self) -> bool:
        shape, versions = self._shape, self._context.known.versions
        return shape.check is not None or schema_changes.needs_new_check(
            shape, self._statement.oldest, versions
        )

    @property
    def _is_sent_as_stored(self) -> bool:
        """Only then does a dry run of the stored rows say anything about the insert."""
        return not (self._needs_check or self._plan.old)

    @property
    def _isolation(self) -> Isolation:
        """A request that goes alone is read as it would be directly. Binary values are not parsed at all."""
        statement, isolation = self._statement, self._definition.isolation_for(self._shape.format)
        unparsed = isolation is Isolation.BLOCKS and statement.format.is_binary
        return Isolation.NONE if statement.alone or statement.rows == 1 or unparsed else isolation

    def _token(self, pieces: Pieces, which: Ranges) -> str:
        return self._cursor.intent.token or pieces.token(which)

    def _fingerprint(self) -> str:
        """All that decides whether a row is refused."""
        return self._definition.fingerprint + _digest(dict(sorted(self._context.table.settings.items())))[:8]

    def _shape_digest(self) -> str:
        return _digest(replace(self._shape, token=""))

    def _other_bad_shapes(self) -> tuple[str, ...]:
        return tuple(e for e in self._cursor.value.bad_shapes if not e.startswith(self._shape_digest()))


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:12]
