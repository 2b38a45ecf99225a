"""Turns rows of a statement into dead letters, exactly once across a crash at any step."""

import contextlib
import time
from collections.abc import Callable, Sequence

from msgspec.structs import replace

from sidecar import ranges
from sidecar.delivery import search
from sidecar.delivery.batch import Doubt, Pieces
from sidecar.delivery.context import LaneContext
from sidecar.formats.compression import compress
from sidecar.logs import Throttle
from sidecar.model import Reason
from sidecar.queue.budget import Budget
from sidecar.queue.chunk import Chunk, Header
from sidecar.queue.errors import Conflict, Full, TooLarge
from sidecar.queue.lane import Signal
from sidecar.queue.records import Diversion, Outcome, Search, Verdict
from sidecar.queue.stream import Pool, Write
from sidecar.ranges import Ranges
from sidecar.tasks import offload

_PORTION_ROWS = 10_000
_PORTION_BYTES = 2 << 20
_PORTION_VERDICT_BYTES = 400_000
"""A portion's verdicts must fit in the cursor."""
_MAX_OUTCOMES = 200

Advance = Callable[[Search, Ranges], Search]
"""Takes the diverted rows out of the search."""


class Diverter:
    """Rows leave the search in the same write of the cursor that records them as a diversion.

    It is appended only if the dead-letter lane has not moved, and this worker is its only writer.
    """

    def __init__(self, context: LaneContext) -> None:
        self._context = context
        self._progress = context.progress
        self._dead = context.lane.dead
        self._complaints = Throttle(10)

    async def divert(
        self,
        pieces: Pieces,
        verdicts: Sequence[Verdict],
        advance: Advance = search.without,
    ) -> None:
        """A letter for each piece, in portions. Raises `Full` or `TooLarge` when not even one more fits."""
        budget = self._budget.ledger.value.budget
        most = _PORTION_ROWS
        while verdicts:
            first = _fitting(verdicts)
            rows = ranges.head(ranges.union(*(verdict.rows for verdict in first)), most)
            count = ranges.count(rows)
            if count > 1 and pieces.size(rows) > min(_PORTION_BYTES, budget // 16):
                most = count // 2
                continue
            end = rows[-1][1]
            now = [replace(v, rows=ranges.within(v.rows, 0, end)) for v in first]
            try:
                await self._store(pieces, [verdict for verdict in now if verdict.rows], advance)
            except (Full, TooLarge):
                if count == 1 or self._progress.intent.diversion:  # a recorded one must not be replaced
                    raise
                most = count // 4 or 1
                continue
            rest = (replace(v, rows=ranges.minus(v.rows, rows)) for v in first)
            verdicts = [*(verdict for verdict in rest if verdict.rows), *verdicts[len(first) :]]

    async def divert_whole(self, pieces: Pieces, verdict: Verdict, doubt: Doubt | None) -> None:
        """One letter, for rows that must keep their bounds and token."""
        await self._store(
            pieces, [verdict], search.without, whole=True, doubt=doubt.encode() if doubt else ""
        )

    async def finish(self, pieces: Pieces, write: Write | None = None) -> None:
        """Completes the recorded diversion."""
        settings = self._context.tenant.settings.queue
        while diversion := self._progress.intent.diversion:
            write = write or await self._encode(pieces, diversion)
            info = await self._dead.refresh()
            last = info.state.last_seq if info and self._dead.epoch == diversion.epoch else -1
            if last > diversion.after and await self._is_stored(diversion, last):
                break
            await self._budget.overdraw(self._dead, write.size, settings)
            if last >= diversion.after:
                with contextlib.suppress(Conflict):
                    await self._dead.append(write, after=last)
                    break
            else:  # the stream was lost meanwhile
                self._progress.note_intent(diversion=await self._aim(diversion))
                await self._progress.save()
                write = None
        assert diversion
        await self._done(pieces, diversion)

    async def _is_stored(self, diversion: Diversion, last: int) -> bool:
        """The lane has moved: by this diversion, which may have left since, or by a torn write of it."""
        async with contextlib.aclosing(self._dead.read(diversion.after, last)) as chunks:
            if await anext(chunks, None):
                return True
        letters, ordinal = await self._context.lane.letters.load(), diversion.ordinal
        left = letters.store.ordinal > ordinal or ranges.within(letters.gone, ordinal, ordinal + 1)
        return letters.epoch == diversion.epoch and bool(left)

    @property
    def _budget(self) -> Budget:
        return self._context.shared.namespace.budget(self._context.tenant.name, Pool.DEAD_LETTERS)

    async def _store(
        self,
        pieces: Pieces,
        verdicts: Sequence[Verdict],
        advance: Advance,
        *,
        whole: bool = False,
        doubt: str = "",
    ) -> None:
        diversion = await self._aim(Diversion(tuple(verdicts), "", 0, 0, time.time(), whole, doubt))
        write = await self._encode(pieces, diversion)
        # Room comes first: once recorded, a diversion must be completed even if the table heals.
        await self._context.home.make_room(write.size, parking=verdicts[0].cause.reason == Reason.PARKED)
        rows = ranges.union(*(verdict.rows for verdict in verdicts))
        intent = replace(
            self._progress.intent,
            diversion=replace(diversion, epoch=diversion.epoch or self._dead.epoch),
            search=advance(self._progress.intent.search or Search(pieces.all), rows),
            doubt=None,
        )
        await self._progress.save(intent=intent)
        await self.finish(pieces, write)

    async def _aim(self, diversion: Diversion) -> Diversion:
        cursor, info = self._progress.cursor, await self._dead.refresh()
        last = info.state.last_seq if info else 0
        ordinal = cursor.dead_rows if cursor.dead_epoch == self._dead.epoch else 0
        if info and cursor.dead_epoch != self._dead.epoch:
            async for stored in self._dead.read(0, last):  # only if the cursor was lost
                ordinal = stored.chunk.header.ordinal + stored.chunk.header.rows
        return replace(diversion, epoch=self._dead.epoch, after=last, ordinal=ordinal)

    async def _encode(self, pieces: Pieces, diversion: Diversion) -> Write:
        size = sum(pieces.size(verdict.rows) for verdict in diversion.verdicts)
        return self._dead.encode(await offload(size, letters_chunk, pieces, diversion))

    async def _done(self, pieces: Pieces, diversion: Diversion) -> None:
        context, cursor, metrics = self._context, self._progress.cursor, self._context.shared.metrics
        counts = [(verdict.cause, pieces.rows(verdict.rows)) for verdict in diversion.verdicts]
        rows, cause = sum(count for _, count in counts), counts[0][0]
        parked = cause.reason == Reason.PARKED
        outcomes = cursor.outcomes + tuple(
            Outcome(seq, awaited, replace(verdict.cause, error=verdict.cause.error[:300]), diversion.at)
            for verdict in diversion.verdicts
            for seq, awaited in pieces.awaited(verdict.rows).items()
        )
        if parked and diversion.doubt and cursor.parking and not cursor.parking.witness:
            witness = letters_chunk(pieces, diversion).header.entries[0].id
            self._progress.note(parking=replace(cursor.parking, witness=witness))
        await self._progress.save(
            intent=replace(self._progress.intent, diversion=None),
            dead_epoch=diversion.epoch,
            dead_rows=diversion.ordinal + rows,
            dead_lettered_total=cursor.dead_lettered_total + (0 if parked else rows),
            outcomes=outcomes[-_MAX_OUTCOMES:],
            forgotten=max([cursor.forgotten, *(outcome.seq for outcome in outcomes[:-_MAX_OUTCOMES])]),
        )
        context.lane.tell(Signal.LETTERS)
        if parked:
            metrics.rows_parked.labels(*context.lane.labels).inc(rows)
            return
        for each, count in counts:
            metrics.rows_dead_lettered.labels(*context.lane.labels, each.reason).inc(count)
        if self._complaints.allows(cause.reason):
            # Not the message: it echoes the row, which is for those who may read dead letters.
            context.log.warning("rows became dead letters", rows=rows, reason=cause.reason, code=cause.code)


def _fitting(verdicts: Sequence[Verdict]) -> Sequence[Verdict]:
    """The first, and as many more as a portion has room for."""
    size = 0
    for count, verdict in enumerate(verdicts):
        if size >= _PORTION_VERDICT_BYTES:
            return verdicts[:count]
        size += 64 + len(verdict.cause.error)
    return verdicts


def letters_chunk(pieces: Pieces, diversion: Diversion) -> Chunk:
    statement, verdicts = pieces.statement, diversion.verdicts
    data = b"".join(pieces.data(verdict.rows) for verdict in verdicts)
    rows = sum(pieces.rows(verdict.rows) for verdict in verdicts)
    if diversion.whole:
        entry = next(pieces.entries(verdicts[0].rows, 0))
        before = statement.parts[0].chunk.header.entries
        same_letter = verdicts[0].rows == pieces.all and len(statement.parts) == 1 and len(before) == 1
        entries = [replace(entry, id=before[0].id if same_letter else entry.id, size=len(data), rows=rows)]
    else:
        entries = [
            entry for number, verdict in enumerate(verdicts) for entry in pieces.entries(verdict.rows, number)
        ]
    # The client's token stands for its whole request. On a part of it, it would have the other parts dropped.
    is_request = len(entries) == 1 and verdicts[0].rows == pieces.all
    header = Header(
        shape=statement.shape if is_request else replace(statement.shape, token=""),
        rows=rows,
        size=len(data),
        at=diversion.at,
        doubt=diversion.doubt,
        entries=entries,
        causes=[verdict.cause for verdict in verdicts],
        ordinal=diversion.ordinal,
    )
    return Chunk(header, compress(data))
