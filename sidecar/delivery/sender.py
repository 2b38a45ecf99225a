"""Sees one statement through, until each of its rows is in the table or among the dead letters."""

import contextlib
import hashlib
import time

import msgspec
from msgspec.structs import replace

from sidecar import ranges
from sidecar.clickhouse import codes
from sidecar.clickhouse.describe import Definition, deduplication_remedy
from sidecar.delivery import bad_rows
from sidecar.delivery.context import LaneContext, NoRoom, Stuck
from sidecar.formats import Framed
from sidecar.formats.compression import compress
from sidecar.model import Failure, Kind, Reason
from sidecar.queue import transitions
from sidecar.queue.batch import Batch, Doubt, Pieces, Statement
from sidecar.queue.chunk import Cause
from sidecar.queue.errors import Full, TooLarge
from sidecar.queue.records import Search, Verdict
from sidecar.ranges import Ranges
from sidecar.schema import Options
from sidecar.tasks import offload

_BAD_SHAPES_REMEMBERED = 32


class Sender:
    """What an attempt covers is in the cursor before it is sent, so after a crash the same is sent."""

    def __init__(self, context: LaneContext, batch: Batch, statement: Statement) -> None:
        self._context = context
        self._cursor, self._writer = context.cursor, context.writer
        self._batch, self._statement = batch, statement
        self._finder = bad_rows.BadRowFinder(context, statement.shape)
        self._memory = contextlib.AsyncExitStack()
        self._unpacked: Pieces | None = None
        self._last_failure = Failure(Kind.ROW, 0, "a row is not valid")

    async def send(self, set_aside: Cause | None = None) -> None:
        """With `set_aside`, the rows become dead letters for that cause instead. Raises `Stuck`."""
        intent, statement = self._cursor.intent, self._statement
        if statement.doubt and intent.search is None:
            self._cursor.note(transitions.attempt_sent, statement.doubt.fingerprint)
        try:
            async with self._memory:
                if intent.diversion:  # a crash cut it short
                    await self._writer.finish(await self._pieces())
                if statement.rejected:
                    await self._divert_rejected()
                elif set_aside:
                    await self._divert_all(set_aside)
                while (search := self._cursor.intent.search) is None or search.rows:
                    self._context.checkpoint()
                    await self._attempt()
            self._cursor.note(transitions.statement_finished)
        except (Full, TooLarge) as error:
            if set_aside:
                raise
            why = f"a row must wait, since the dead letters are full: {error}"
            raise NoRoom(self._last_failure, why) from None

    async def _attempt(self) -> None:
        statement, search = self._statement, self._cursor.intent.search
        if search and not self._in_doubt and bad_rows.is_hopeless(search):
            await self._finder.give_up(await self._pieces(), search.rows, search.bad, self._last_failure)
        elif search is None and statement.shape.check is None:
            await self._insert(statement.frames(), statement.token(), statement.rows)
        else:
            pieces, which = await self._pieces(), bad_rows.attempt(await self._search())
            if (body := await self._body(which)) is not None:
                frames = await offload(len(body), compress, body)
                await self._insert(frames, pieces.token(which), pieces.rows(which))

    async def _insert(self, frames: bytes, token: str, rows: int) -> None:
        context, cursor, first_try = self._context, self._cursor, not self._in_doubt
        await cursor.save(transitions.attempt_sent, self._fingerprint(await self._definition()))
        started = time.monotonic()
        failure = await context.inserter.insert(self._statement.shape, frames, token)
        context.shared.metrics.insert_seconds.labels(context.tenant.name).observe(time.monotonic() - started)
        if failure:
            context.count_failure(failure, rows)
            if failure.refused and first_try:
                cursor.note(transitions.doubt_cleared)
            await self._react(failure)
        else:
            search = cursor.intent.search
            cursor.note(
                transitions.attempt_delivered, rows, bad_rows.inserted(search) if search else Search(())
            )
            cursor.note(transitions.bad_shapes_changed, self._other_bad_shapes())
            context.count_delivery(rows)

    async def _react(self, failure: Failure) -> None:
        self._last_failure = failure
        if failure.kind is Kind.STATEMENT:
            await self._divert_statement(failure)
        elif failure.kind not in (Kind.ROW, Kind.TOO_BIG):
            raise Stuck(failure)
        elif failure.kind is Kind.ROW and not failure.refused and not await self._is_unparsable():
            raise Stuck(replace(failure, kind=Kind.VIEW), "the error was cut short, and may be a view's")
        elif self._in_doubt and failure.kind is Kind.TOO_BIG and failure.code != codes.TOO_MANY_PARTS:
            raise Stuck(failure, "the batch cannot be split, since an earlier try may have been written")
        elif not await self._clear_doubt():
            await self._divert_changed(failure)
        elif failure.kind is Kind.TOO_BIG:
            await self._split(failure)
        else:
            self._require_dead_letters(failure)
            await self._finder.narrow_down(await self._pieces(), await self._search(), failure)

    async def _is_unparsable(self) -> bool:
        return await self._finder.is_unparsable(await self._pieces(), await self._search())

    async def _clear_doubt(self) -> bool:
        """If the table is as it was, the attempt in doubt met the same refusal and wrote nothing."""
        if self._in_doubt:
            if self._cursor.intent.doubt != self._fingerprint(await self._context.describe()):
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

    async def _body(self, which: Ranges) -> bytes | None:
        """What to send, after any check that intake could not make. None if that check diverted rows."""
        context, pieces = self._context, await self._pieces()
        if (options := self._statement.shape.check) is None:
            return pieces.body(which)
        await context.describe()
        checker = context.shared.catalog.peek(context.lane.key).checker(Options.from_pairs(options))
        assert checker
        framed = Framed(pieces.data(which), ranges.count(which))
        checked = await offload(len(framed.data), checker.check, framed)
        if not checked.rejects:
            if checked.truncated:  # the reply that would have said so has long gone
                columns = sorted(checked.truncated)
                context.log.warning("times lost the digits that their columns do not keep", columns=columns)
            return checked.data
        self._last_failure = failure = Failure(Kind.ROW, 0, checked.rejects[0].error)
        self._require_dead_letters(failure)
        if await self._clear_doubt():
            numbers = list(ranges.each(which))
            causes = ((numbers[r.index], Cause(Reason.INVALID, 0, r.error)) for r in checked.rejects)
            await self._writer.write_each(pieces, causes)
        else:
            await self._divert_changed(failure)
        return None

    # The ways in which rows become dead letters without a search.

    async def _divert_rejected(self) -> None:
        """For a statement of rows that intake found invalid."""
        header, rows = self._statement.parts[0].chunk.header, ranges.each((await self._search()).rows)
        causes = ((row, header.causes[header.entries[row].cause]) for row in rows)
        await self._writer.write_each(await self._pieces(), causes)

    async def _divert_statement(self, failure: Failure) -> None:
        """A mistake holds the lane once. Its shape or its error is enough to know it again, since a client
        that varies a setting sends many shapes that all miss the same column.
        """
        self._require_dead_letters(failure)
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
        if self._statement.shape.token and rows == pieces.all:
            await self._writer.write_whole(pieces, Verdict(rows, cause), None)
        elif rows:
            await self._writer.write(pieces, [Verdict(rows, cause)])
        self._cursor.note(transitions.attempt_changed, Search(()))

    async def _divert_doubt(self, cause: Cause) -> None:
        """The attempt in doubt, if there is one, as one letter that keeps its token."""
        if (fingerprint := self._cursor.intent.doubt) is not None:
            pieces, which = await self._pieces(), bad_rows.attempt(await self._search())
            await self._writer.write_whole(
                pieces, Verdict(which, cause), Doubt(pieces.token(which), fingerprint)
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

    async def _definition(self) -> Definition | None:
        """As last seen. Warns once of a table that does not deduplicate."""
        context, key = self._context, self._context.lane.key
        known = context.shared.catalog.peek(key)
        if known.failure or not known.definition:
            known = await context.shared.catalog.look(key)
        definition = known.definition
        if definition and definition.deduplicates is False and not context.warned_of_repeats:
            context.warned_of_repeats = True
            context.log.warning(
                "this table does not deduplicate, so a retry after a crash or a lost reply can repeat rows",
                remedy=deduplication_remedy(key.table, definition.engine),
            )
        return definition

    def _fingerprint(self, definition: Definition | None) -> str:
        """All that decides whether a row is refused. Empty if unknown, which equals no later one."""
        return (
            definition.fingerprint + _digest(dict(sorted(self._context.table.settings.items())))[:8]
            if definition
            else ""
        )

    def _shape_digest(self) -> str:
        return _digest(replace(self._statement.shape, token=""))

    def _other_bad_shapes(self) -> tuple[str, ...]:
        return tuple(e for e in self._cursor.value.bad_shapes if not e.startswith(self._shape_digest()))


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:12]
