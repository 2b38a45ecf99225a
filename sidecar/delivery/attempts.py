"""Chooses the rows of a statement's next insert, and the way in which they are sent."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator
from typing import NamedTuple

from msgspec.structs import replace

from sidecar import ranges
from sidecar.clickhouse.changes import Change
from sidecar.clickhouse.describe import Isolation
from sidecar.clickhouse.inserts import MAX_ROWS_IN_BLOCKS, are_rows_apart
from sidecar.delivery import bad_rows, dedupe, late_check, schema_changes
from sidecar.delivery.context import LaneContext
from sidecar.delivery.dedupe import Choice
from sidecar.delivery.pending import Frame, PendingRows
from sidecar.formats.compression import compress, decompress
from sidecar.lanes import transitions
from sidecar.lanes.batch import Pieces
from sidecar.lanes.chunk import Cause
from sidecar.model import Failure, Kind, Reason
from sidecar.ranges import Ranges
from sidecar.tasks import offload

_FRAME_BYTES = 512 << 10
"""About how much of a statement's rows is in memory at once, as they are compressed or their keys read."""


class Attempt(NamedTuple):
    send: Callable[[], Awaitable[Failure | None]]
    rows: int
    choice: Choice | None = None
    """Set for a table with `dedupe`."""


class AttemptBuilder:
    """Most statements go whole and as they are stored. Any other is taken apart, and goes a run at a time."""

    def __init__(self, context: LaneContext, rows: PendingRows) -> None:
        self.change: Change | None = None
        """The change of the table that the current attempt's rows came before, if it matters to them."""
        self._context, self._cursor, self._writer = context, context.cursor, context.writer
        self._rows, self._statement, self._shape = rows, rows.statement, rows.statement.shape
        self._plan = schema_changes.Plan()
        self._planned_for: float | None = None

    async def next(self) -> Attempt | None:
        """None if rows had to be diverted or the search changed first, so that it must be asked again."""
        context, statement = self._context, self._statement
        is_old = statement.renames or schema_changes.may_concern(
            self._shape, statement.oldest, context.known.versions
        )
        is_special = (
            is_old or self._needs_check or context.table.dedupe or self._isolation is not Isolation.NONE
        )
        if not (self._cursor.intent.search or is_special):
            whole, token = statement.frames(), statement.token()
            return Attempt(lambda: context.inserter.insert(self._shape, whole, token), statement.rows)
        if (is_old and await self._divert_misread()) or not (which := await self._next_rows()):
            return None
        if (frames := await self.frames(which)) is None:
            return None
        pieces, choice = await self._rows.pieces(), None
        token = self._rows.token(pieces, which)
        if settings := context.table.dedupe:
            columns = self.change.old if self.change else context.described.columns
            choice = await dedupe.choose(context, settings, pieces, which, token, frames, columns)
            if not choice.rows:
                return Attempt(lambda: asyncio.sleep(0), 0, choice)
            if choice.rows != which and (frames := await self.frames(choice.rows)) is None:
                return None
        rows = pieces.rows(choice.rows if choice else which)
        return Attempt(await self._way_to_send(frames, token, rows), rows, choice)

    @property
    def casts(self) -> bool:
        """Whether the current attempt's rows are read by the old columns and then cast to the new."""
        return self.change is not None and not self.change.needs_only_a_list

    @property
    def is_sent_as_stored(self) -> bool:
        """Only then does a dry run of the stored rows say anything about the insert."""
        return not (self._needs_check or self._plan.old)

    async def frames(self, which: Ranges) -> list[Frame] | None:
        """The rows to send. None if a check that intake could not make has diverted some."""
        pieces = await self._rows.pieces()
        if not self._needs_check:
            return await offload(pieces.size(which), list, _compressed(pieces, which))
        columns = self.change.old if self.change else None
        frames, rejects = await late_check.check(self._context, self._shape, pieces.data(which), columns)
        if not rejects:
            return frames
        self._rows.last_failure = failure = Failure(Kind.ROW, 0, rejects[0].error)
        self._rows.require_dead_letters(failure)
        if await self._rows.clear_doubt():
            search = bad_rows.limited(await self._rows.search(), late_check.ROWS_AT_ONCE)
            self._cursor.note(transitions.attempt_changed, search)
            errors = {reject.index: reject.error for reject in rejects}
            checked_rows = enumerate(ranges.each(ranges.head(which, max(errors) + 1)))
            causes = ((row, Cause(Reason.INVALID, 0, errors[i])) for i, row in checked_rows if i in errors)
            await self._writer.write_each(pieces, causes)
        else:
            await self._rows.divert_changed(failure)
        return None

    async def _divert_misread(self) -> bool:
        """Decides how rows from before a change of the table are read. Says whether some became letters."""
        pieces, search = await self._rows.pieces(), await self._rows.search()
        newest = self._context.known.versions[-1]
        if self._planned_for == newest.since:
            return False
        self._plan = await schema_changes.ReadingPlanner(self._context, pieces).plan(search.rows)
        if self._plan.letters:
            cause = self._plan.letters[0].cause
            self._rows.require_dead_letters(Failure(Kind.ROW, 0, cause.error))
            if self._rows.in_doubt:
                await self._rows.divert_doubt(replace(cause, reason=Reason.IN_DOUBT))
                return True
            await self._writer.write(pieces, self._plan.letters)
        self._planned_for = newest.since
        return bool(self._plan.letters)

    async def _next_rows(self) -> Ranges:
        """The rows of the next attempt, which are all read in one way. Empty if the search had to change."""
        search = await self._rows.search()
        which = bad_rows.attempt(search)
        alike, self.change = self._plan.first_run(which)
        if self._rows.in_doubt and alike != which:
            await self._rows.divert_doubt(
                Cause(Reason.IN_DOUBT, 0, "its table changed while its rows were coming")
            )
            return ()
        # Where a piece is a block of many rows, even a few may be too many to keep apart.
        apart = MAX_ROWS_IN_BLOCKS if (await self._rows.pieces()).are_rows else 1
        limits = {Isolation.BLOCKS: apart, Isolation.INSERTS: 1}
        usual = dedupe.MAX_ROWS if self._context.table.dedupe else ranges.count(alike)
        most = min(ranges.count(alike), limits.get(self._isolation, usual))
        if self._rows.in_doubt or most == ranges.count(which):
            return which
        self._cursor.note(transitions.attempt_changed, bad_rows.limited(search, most))
        return ()

    async def _way_to_send(
        self, frames: list[Frame], token: str, rows: int
    ) -> Callable[[], Awaitable[Failure | None]]:
        inserter, change, shape = self._context.inserter, self.change, self._shape
        body = b"".join([shape.header and compress(shape.header), *(frame.data for frame in frames)])
        apart = are_rows_apart(self._isolation, rows)
        if change and self.casts:
            values = await offload(8 * len(body), lambda: change.old_values(decompress(body)))
            return lambda: inserter.insert_select(shape, *values, token, rows_apart=apart)
        shape = replace(shape, columns=change.column_list()) if change else shape
        return lambda: inserter.insert(shape, body, token, rows_apart=apart)

    @property
    def _needs_check(self) -> bool:
        shape, versions = self._shape, self._context.known.versions
        return shape.check is not None or schema_changes.needs_new_check(
            shape, self._statement.oldest, versions
        )

    @property
    def _isolation(self) -> Isolation:
        """A request that goes alone is read as it would be directly. A batch in doubt is not one request."""
        statement, change = self._statement, self.change
        if statement.rows == 1 or self._shape.token or (statement.alone and not statement.doubt):
            return Isolation.NONE
        cast = change.old + change.new if change and self.casts else ()
        return self._context.described.isolation_for(self._shape.format, cast)


def _compressed(pieces: Pieces, which: Ranges) -> Iterator[Frame]:
    step = max(1, ranges.count(which) * _FRAME_BYTES // max(1, pieces.size(which)))
    while some := ranges.head(which, step):
        yield Frame(compress(pieces.data(some)), ranges.count(some))
        which = ranges.minus(which, some)
