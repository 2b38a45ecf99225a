"""The statement that a lane is working on: which of its rows are left, and how they leave it."""

import contextlib
import time
from collections.abc import Iterator

from sidecar import ranges
from sidecar.delivery import bisection, dedupe
from sidecar.delivery.batch import Statement, verdicts_within
from sidecar.delivery.context import LaneContext
from sidecar.delivery.decide import (
    Reject,
    explained,
    overtaken_rows,
    without_dead_letters,
)
from sidecar.delivery.errors import NoRoom, Stuck
from sidecar.delivery.evidence import with_bad_shape, without_bad_shape
from sidecar.delivery.pieces import Pieces
from sidecar.delivery.rows import Rows, Target
from sidecar.delivery.search import MAX_BAD_ROWS
from sidecar.jetstream.errors import Full, TooLarge
from sidecar.lanes import transitions
from sidecar.lanes.chunk import Cause
from sidecar.lanes.records import NOTHING_LEFT, Doubt, Search, Verdict
from sidecar.model import Failure, Kind, Reason
from sidecar.ranges import Ranges
from sidecar.tasks import offload


class OpenStatement:
    """A row leaves as delivered, as a repeat or as a dead letter. Each way is recorded in the cursor."""

    def __init__(self, context: LaneContext, statement: Statement) -> None:
        self.context = context
        self.statement = statement
        self.last_failure: Failure | None = None
        self._cursor = context.cursor
        self._pieces: Pieces | None = None
        self._memory = contextlib.AsyncExitStack()
        self._landed: Ranges = ()
        """The pieces that the table has taken, unless it took the statement as stored."""
        self._landed_in: Target | None = None

    @property
    def has_rows(self) -> bool:
        search = self._cursor.intent.search
        return search is None or bool(search.rows)

    @property
    def in_doubt(self) -> bool:
        return self._cursor.intent.doubt is not None

    def token(self, of_rows: str) -> str:
        intent = self._cursor.intent
        token = intent.token or of_rows
        return f"{token}-new{intent.new_tokens}" if intent.new_tokens else token

    async def search(self) -> Search:
        return self._cursor.intent.search or Search((await self.unpack()).all)

    async def unpack(self) -> Pieces:
        """Decompresses the statement at the first call, which a statement that goes as stored never makes."""
        if self._pieces is None:
            size, limiter = self.statement.size, self.context.shared.resources.unpacked
            await self._memory.enter_async_context(limiter.hold(self.context.lane.key, size))
            self._pieces = await offload(size, Pieces, self.statement)
        return self._pieces

    async def aclose(self) -> None:
        """Gives back the memory of the decompressed rows."""
        self._pieces = None
        await self._memory.aclose()

    async def drop_repeats(self, target: Target | None) -> bool:
        """Leaves repeated requests out of a statement that is not begun. Returns whether there were any."""
        context, cursor = self.context, self._cursor
        if cursor.intent.search is not None or self.in_doubt:
            return False
        repeats = await context.repeats.find(self.statement, self.unpack, target)
        if not repeats:
            return False
        pieces = await self.unpack()
        cursor.note(transitions.attempt_changed, Search(ranges.minus(pieces.all, repeats)))
        context.count_repeats(pieces, repeats)
        if cursor.value.parking:  # the first tries may be parked, so no client may hear of a delivery
            cursor.note(transitions.retries_parked, pieces.awaited(repeats), time.time())
        return True

    async def commit(self, count: int, rows: Rows | None, target: Target) -> None:
        context, cursor = self.context, self._cursor
        rest, overtaken = NOTHING_LEFT, NOTHING_LEFT.rows
        if rows:
            search = await self.search()
            rest, overtaken = bisection.without(search, rows.attempt), search.passed_over
        if rows and context.table.dedupe:
            warning = await dedupe.remember(rows, target, context.ids)
            if warning:
                context.warn_of_repeats(warning, context.table.dedupe.window)
            context.count_repeats(rows.pieces, rows.repeats)
        self._landed_in = target
        if rows:
            self._landed = ranges.union(self._landed, rows.attempt)
        cursor.note(transitions.attempt_delivered, count, rest)
        bad_shapes = without_bad_shape(cursor.value.bad_shapes, self.statement.shape)
        cursor.note(transitions.bad_shapes_changed, bad_shapes)
        context.count_delivery(count)
        if overtaken and count and target.keeps_order:
            await self.reject(Reject((overtaken_rows(overtaken, self.last_failure),)))

    async def remember_requests(self) -> None:
        """Called after the last attempt, so that a request that took several inserts still gets one id."""
        if self._landed_in:
            await self.context.repeats.remember(self.statement, self.unpack, self._landed_in, self._landed)

    async def reject_invalid(self) -> None:
        """Finishes the letters that a crash has cut short, and adds the rows that are known to be invalid."""
        if pending := self._cursor.intent.pending_letters:
            with _needing_room(pending.verdicts[0].cause):
                await self.context.writer.finish(await self.unpack())
        invalid = self.statement.invalid_rows()
        if not invalid:
            return
        if self.statement.rejected:
            await self.drop_repeats(None)
        verdicts = verdicts_within(invalid, (await self.search()).rows)
        if verdicts and not self.statement.rejected:
            self.require_dead_letters(verdicts[0].cause)
        if verdicts:
            await self.reject(Reject(verdicts))

    async def reject_rest(self, cause: Cause) -> None:
        if not await self.drop_repeats(None):
            await self.reject(Reject((Verdict((await self.search()).rows, cause),), self.in_doubt))

    async def reject(self, reject: Reject) -> None:
        cursor, writer = self._cursor, self.context.writer
        pieces, search, first = await self.unpack(), await self.search(), reject.verdicts[0]
        with _needing_room(first.cause):
            if reject.may_be_written:
                assert cursor.intent.doubt is not None
                doubt = Doubt(
                    self.token(pieces.token(search.attempt)), cursor.intent.doubt, cursor.intent.sent
                )
                await writer.write_whole(pieces, Verdict(search.attempt, first.cause), doubt)
                return
            # A whole request keeps its client's token.
            keeps_token = self.statement.shape.token and first.rows == pieces.all
            if reject.is_whole or (keeps_token and first.cause.reason != Reason.BAD_ROW):
                await writer.write_whole(pieces, first, None)
                return
            await writer.write(pieces, reject.verdicts)
        # The good rows among very many bad ones go next, or the cursor would have to list all the gaps.
        search = await self.search()
        if len(search.attempt) > MAX_BAD_ROWS // 2:
            cursor.note(
                transitions.attempt_changed, bisection.limited(search, search.attempt[: MAX_BAD_ROWS // 2])
            )

    def end_grace(self, cause: Cause) -> None:
        """A mistake that has held the lane for `statement_grace` has now cost its rows."""
        if cause.reason == Reason.BAD_STATEMENT:
            bad_shapes = with_bad_shape(self._cursor.value.bad_shapes, self.statement.shape, cause.error)
            self._cursor.note(transitions.bad_shapes_changed, bad_shapes)
        if cause.reason in (Reason.BAD_STATEMENT, Reason.IN_DOUBT):
            self.context.end_trouble()

    def require_dead_letters(self, cause: Cause) -> None:
        if not self.context.table.dead_letters.enabled:
            raise Stuck(without_dead_letters(Failure(Kind.ROW, cause.code, cause.error)))


@contextlib.contextmanager
def _needing_room(cause: Cause) -> Iterator[None]:
    try:
        yield
    except (Full, TooLarge) as error:
        why = f"a row must wait, since the dead letters are full: {error}"
        raise NoRoom(explained(Failure(Kind.ROW, cause.code, cause.error), why)) from None
