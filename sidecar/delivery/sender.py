"""Sees one statement through, until each of its rows is in the table or among the dead letters."""

import time

from msgspec.structs import replace

from sidecar import ranges
from sidecar.clickhouse.codes import TOO_MANY_PARTS
from sidecar.delivery import definitions, grace, search
from sidecar.delivery.context import LaneContext, NoRoom, Stuck
from sidecar.delivery.remainder import Remainder, cause_of
from sidecar.delivery.sifter import Sifter
from sidecar.formats import Framed
from sidecar.formats.compression import compress
from sidecar.model import Failure, Kind, Reason
from sidecar.queue.chunk import Cause
from sidecar.queue.errors import Full, TooLarge
from sidecar.queue.records import Search
from sidecar.ranges import Ranges
from sidecar.schema import Options
from sidecar.tasks import offload


class Sender:
    """What an attempt covers is in the cursor before it is sent, so after a crash the same is sent."""

    def __init__(self, context: LaneContext, remainder: Remainder) -> None:
        self._context = context
        self._progress = context.progress
        self._remainder = remainder
        self._statement = remainder.statement
        self._sifter = Sifter(context, remainder)
        self._last_failure = Failure(Kind.ROW, 0, "a row is not valid")

    async def send(self, dump: Cause | None = None) -> None:
        """With `dump`, nothing is inserted: the rows become dead letters for that cause. Raises `Stuck`."""
        intent, statement, remainder = self._progress.intent, self._statement, self._remainder
        if statement.doubt and intent.search is None and intent.doubt is None:
            self._progress.note_intent(doubt=statement.doubt.fingerprint)
        try:
            await remainder.finish_diversion()
            if statement.rejected:
                await remainder.divert_rejected()
            elif dump:
                await remainder.divert_all(dump)
            while not remainder.is_empty:
                self._context.checkpoint()
                await self._attempt()
        except (Full, TooLarge) as error:
            if dump:
                raise
            why = f"a row must wait, since the dead letters are full: {error}"
            raise NoRoom(self._last_failure, why) from None

    async def _attempt(self) -> None:
        statement, intent = self._statement, self._progress.intent
        if intent.search and intent.doubt is None and search.is_hopeless(intent.search):
            await self._sifter.give_up(intent.search.rows, intent.search.bad, self._last_failure)
        elif intent.search is None and statement.shape.check is None:
            await self._insert(statement.frames(), statement.token(), statement.rows)
        else:
            pieces, which = await self._remainder.pieces(), search.attempt(await self._remainder.state())
            if (body := await self._body(which)) is not None:
                frames = await offload(len(body), compress, body)
                await self._insert(frames, pieces.token(which), pieces.rows(which))

    async def _insert(self, frames: bytes, token: str, rows: int) -> None:
        context, progress, shape = self._context, self._progress, self._statement.shape
        definition = await definitions.known(context)
        if first_try := progress.intent.doubt is None:
            progress.note_intent(doubt=definitions.fingerprint(context, definition))
        await progress.save()
        started = time.monotonic()
        failure = await context.inserter.insert(shape, frames, token)
        context.shared.metrics.insert_seconds.labels(context.tenant.name).observe(time.monotonic() - started)
        if failure:
            context.count_failure(failure, rows)
            if failure.refused and first_try:
                progress.note_intent(doubt=None)
            await self._react(failure)
        else:
            state = progress.intent.search
            progress.note_intent(search=search.inserted(state) if state else Search(()), doubt=None)
            progress.note(bad_shapes=grace.restore(progress.cursor.bad_shapes, shape))
            context.count_delivery(rows)

    async def _react(self, failure: Failure) -> None:
        self._last_failure = failure
        in_doubt = self._progress.intent.doubt is not None
        if failure.kind is Kind.STATEMENT:
            await self._divert_statement(failure)
        elif failure.kind not in (Kind.ROW, Kind.TOO_BIG):
            raise Stuck(failure)
        elif failure.kind is Kind.ROW and not failure.refused and not await self._sifter.is_unparsable():
            raise Stuck(replace(failure, kind=Kind.VIEW), "the error was cut short, and may be a view's")
        elif in_doubt and failure.kind is Kind.TOO_BIG and failure.code != TOO_MANY_PARTS:
            raise Stuck(failure, "the batch cannot be split, since an earlier try may have been written")
        elif not await self._clear_doubt():
            await self._divert_doubt(failure)
        elif failure.kind is Kind.TOO_BIG:
            await self._split(failure)
        else:
            self._need_dead_letters(failure)
            await self._sifter.sift(failure)

    async def _clear_doubt(self) -> bool:
        """If the table is as it was, the attempt in doubt met the same refusal and wrote nothing."""
        if (doubt := self._progress.intent.doubt) is not None:
            if doubt != definitions.fingerprint(self._context, await definitions.fresh(self._context)):
                return False
            self._progress.note_intent(doubt=None, search=await self._remainder.state())
        return True

    async def _split(self, failure: Failure) -> None:
        state = await self._remainder.state()
        if ranges.count(search.attempt(state)) == 1:
            # Size is not the cause, then. Once it has passed, the rows must not go one at a time.
            self._progress.note_intent(search=replace(state, ceiling=0))
            raise Stuck(failure)
        self._progress.note_intent(search=search.too_big(state))

    async def _divert_statement(self, failure: Failure) -> None:
        shape, entries = self._statement.shape, self._progress.cursor.bad_shapes
        self._need_dead_letters(failure)
        if not grace.is_spent(entries, shape, failure):
            self._hold(failure)
        if refusal := await self._context.inserter.probe():
            raise Stuck(refusal)  # not this shape's fault: a setting of ours is wrong
        self._progress.note(bad_shapes=grace.spend(entries, shape, failure))
        await self._remainder.divert_all(cause_of(Reason.BAD_STATEMENT, failure))
        self._context.end_trouble()

    async def _divert_doubt(self, failure: Failure) -> None:
        self._need_dead_letters(failure)
        self._last_failure = held = replace(failure, kind=Kind.STATEMENT)
        self._hold(held, "the batch may be in the table already, and the table has changed since")
        await self._remainder.divert_doubt(cause_of(Reason.IN_DOUBT, failure))
        self._context.end_trouble()

    def _hold(self, failure: Failure, why: str = "") -> None:
        """Raises `Stuck` until the grace is over: a replica may only be lagging an ALTER."""
        trouble = self._progress.cursor.trouble
        seconds = self._context.tenant.settings.dead_letters.statement_grace
        if not trouble or trouble.kind is not Kind.STATEMENT or time.time() - trouble.since < seconds:
            raise Stuck(failure, why)

    async def _body(self, which: Ranges) -> bytes | None:
        """What to send, after any check that intake could not make. None if that check diverted rows."""
        context, pieces = self._context, await self._remainder.pieces()
        if (options := self._statement.shape.check) is None:
            return pieces.body(which)
        await definitions.fresh(context)
        checker = context.shared.catalog.peek(context.lane.key).checker(Options.from_pairs(options))
        assert checker
        framed = Framed(pieces.data(which), ranges.count(which))
        checked = await offload(len(framed.data), checker.check, framed)
        if not checked.rejects:
            if checked.truncated:  # the reply that would have said so has long gone
                columns = sorted(checked.truncated)
                self._context.log.warning(
                    "times lost the digits that their columns do not keep", columns=columns
                )
            return checked.data
        self._last_failure = failure = Failure(Kind.ROW, 0, checked.rejects[0].error)
        self._need_dead_letters(failure)
        if await self._clear_doubt():
            numbers = list(ranges.each(which))
            await self._remainder.divert_each(
                (numbers[reject.index], Cause(Reason.INVALID, 0, reject.error)) for reject in checked.rejects
            )
        else:
            await self._divert_doubt(failure)
        return None

    def _need_dead_letters(self, failure: Failure) -> None:
        if not self._context.table.dead_letters.enabled:
            raise Stuck(failure, "rows were refused, and dead letters are off for this table")
