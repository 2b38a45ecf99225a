"""Turns rows of a statement into dead letters, exactly once across a crash at any step."""

import contextlib
import time
from collections.abc import Iterable, Sequence

import structlog
from msgspec.structs import replace

from sidecar import ranges
from sidecar.deadletters.stream import DeadLetterStream
from sidecar.deadletters.worker import DeadLetterWorker
from sidecar.delivery import bisection
from sidecar.delivery.pieces import Pieces
from sidecar.formats.compression import compress
from sidecar.jetstream.errors import Conflict, Full, TooLarge
from sidecar.lanes import transitions
from sidecar.lanes.chunk import Chunk, Entry, Header
from sidecar.lanes.cursor import CursorOwner
from sidecar.lanes.lane import Signal
from sidecar.lanes.records import Doubt, Outcome, PendingDeadLetters, Search, Verdict
from sidecar.lanes.stream import Pool, Write
from sidecar.logs import Throttle
from sidecar.ranges import Ranges
from sidecar.tasks import offload

log = structlog.get_logger()

_PORTION_ROWS = 10_000
_PORTION_BYTES = 2 << 20
_PORTION_VERDICT_BYTES = 400_000
"""A portion's verdicts must fit in the cursor."""


class DeadLetterWriter:
    """Records the letters in the cursor, and then appends them to the dead-letter stream.

    The append is made only if that stream has not moved, and the lane's worker is its only writer. Each
    method raises `Full` or `TooLarge` when not even one more letter fits; what it had stored stays stored.
    """

    def __init__(self, worker: DeadLetterWorker, cursor: CursorOwner) -> None:
        self._worker = worker
        self._cursor = cursor
        self._service, self._lane, self._dead = worker.service, worker.lane, worker.lane.dead
        self._budget = self._service.namespace.budget(self._lane.key.tenant, Pool.DEAD_LETTERS)
        self._complaints = Throttle(10)

    async def write(self, pieces: Pieces, verdicts: Sequence[Verdict]) -> None:
        """A letter for each piece, in portions."""
        budget = self._budget.ledger.value.budget
        most = _PORTION_ROWS
        while verdicts:
            first = _fitting(verdicts)
            rows = ranges.head(_rows_in(first), most)
            count = ranges.count(rows)
            if count > 1 and pieces.size(rows) > min(_PORTION_BYTES, budget // 16):
                most = count // 2
                continue
            end = rows[-1][1]
            now = [replace(v, rows=ranges.within(v.rows, 0, end)) for v in first]
            try:
                await self._store(pieces, [verdict for verdict in now if verdict.rows])
            except (Full, TooLarge):
                if count == 1 or self._cursor.intent.pending_letters:  # a recorded one must not be replaced
                    raise
                most = count // 4 or 1
                continue
            rest = (replace(v, rows=ranges.minus(v.rows, rows)) for v in first)
            verdicts = [*(verdict for verdict in rest if verdict.rows), *verdicts[len(first) :]]

    async def write_whole(self, pieces: Pieces, verdict: Verdict, doubt: Doubt | None) -> None:
        """One letter, for rows that must keep their bounds and token."""
        encoded = doubt.encode() if doubt else ""
        await self._store(pieces, [verdict], whole=True, doubt=encoded)

    async def finish(self, pieces: Pieces, write: Write | None = None) -> None:
        """Appends the letters that the cursor has recorded."""
        settings = self._service.tenants.by_name[self._lane.key.tenant].settings.queue
        while pending := self._cursor.intent.pending_letters:
            write = write or await self._encode(pieces, pending)
            info = await self._dead.refresh()
            last = info.state.last_seq if info and self._dead.epoch == pending.epoch else -1
            if last > pending.after and await self._is_stored(pending, last):
                break
            await self._budget.overdraw(self._dead, write.size, settings)
            if last >= pending.after:
                with contextlib.suppress(Conflict):
                    await self._dead.append(write, after=last)
                    break
            else:  # the stream was lost meanwhile
                await self._cursor.save(transitions.letters_moved, await self._aim(pending))
                write = None
        assert pending
        if pending.parks:
            await DeadLetterStream(self._lane).note_parked(pending.after)
        await self._done(pieces, pending)

    async def _is_stored(self, pending: PendingDeadLetters, last: int) -> bool:
        """Whether what was appended is these letters, even if they have left since, and not a torn write."""
        async with contextlib.aclosing(self._dead.read(pending.after, last)) as chunks:
            if await anext(chunks, None):
                return True
        letters, ordinal = await self._lane.letters.load(), pending.ordinal
        left = letters.store.ordinal > ordinal or ranges.within(letters.gone, ordinal, ordinal + 1)
        return letters.epoch == pending.epoch and bool(left)

    async def _store(
        self, pieces: Pieces, verdicts: Sequence[Verdict], *, whole: bool = False, doubt: str = ""
    ) -> None:
        pending = await self._aim(PendingDeadLetters(tuple(verdicts), "", 0, 0, time.time(), whole, doubt))
        write = await self._encode(pieces, pending)
        # Room is found before the letters are recorded, since they must then be appended in any case.
        await self._worker.make_room(write.size, parking=pending.parks)
        rest = bisection.without(self._cursor.intent.search or Search(pieces.all), _rows_in(verdicts))
        pending = replace(pending, epoch=pending.epoch or self._dead.epoch)
        await self._cursor.save(transitions.letters_recorded, pending, rest)
        await self.finish(pieces, write)

    async def _aim(self, pending: PendingDeadLetters) -> PendingDeadLetters:
        """Fills in where in the dead-letter stream the letters will go."""
        cursor, info = self._cursor.value, await self._dead.refresh()
        last = info.state.last_seq if info else 0
        ordinal = cursor.dead_rows if cursor.dead_epoch == self._dead.epoch else 0
        if info and cursor.dead_epoch != self._dead.epoch:
            async for stored in self._dead.read(0, last):  # only if the cursor was lost
                ordinal = stored.chunk.header.ordinal + stored.chunk.header.rows
        return replace(pending, epoch=self._dead.epoch, after=last, ordinal=ordinal)

    async def _encode(self, pieces: Pieces, pending: PendingDeadLetters) -> Write:
        size = sum(pieces.size(verdict.rows) for verdict in pending.verdicts)
        chunk = await offload(size, _chunk, pieces, pending)
        return self._dead.encode(await pieces.statement.as_letters(chunk, _rows_in(pending.verdicts)))

    async def _done(self, pieces: Pieces, pending: PendingDeadLetters) -> None:
        metrics, (tenant, table) = self._service.metrics, self._lane.labels
        counts = [(verdict.cause, pieces.rows(verdict.rows)) for verdict in pending.verdicts]
        rows, cause = sum(count for _, count in counts), counts[0][0]
        totals = {seq: real for seq, (_, real) in pieces.statement.recounted.items()}
        outcomes = [
            Outcome(
                seq,
                awaited,
                replace(verdict.cause, error=verdict.cause.error[:300]),
                pending.at,
                totals.get(seq, 0),
            )
            for verdict in pending.verdicts
            for seq, awaited in pieces.awaited(verdict.rows).items()
        ]
        first_id = _entries(pieces, pending)[0].id if pending.whole else ""
        replayed = pieces.rows_by_job(_rows_in(pending.verdicts))
        await self._cursor.save(transitions.letters_stored, rows, outcomes, first_id, replayed)
        self._lane.tell(Signal.LETTERS)
        if pending.parks:
            metrics.rows_parked.labels(tenant, table).inc(rows)
            return
        for each, count in counts:
            metrics.rows_dead_lettered.labels(tenant, table, each.reason).inc(count)
        if self._complaints.allows(cause.reason):
            # Not the message: it echoes the row, which is for those who may read dead letters.
            facts = {"rows": rows, "reason": cause.reason, "code": cause.code}
            log.warning("rows became dead letters", tenant=tenant, table=table, **facts)


def _rows_in(verdicts: Iterable[Verdict]) -> Ranges:
    return ranges.union(*(verdict.rows for verdict in verdicts))


def _fitting(verdicts: Sequence[Verdict]) -> Sequence[Verdict]:
    """The first, and as many more as a portion has room for."""
    size = 0
    for count, verdict in enumerate(verdicts):
        if size >= _PORTION_VERDICT_BYTES:
            return verdicts[:count]
        size += 64 + len(verdict.cause.error)
    return verdicts


def _entries(pieces: Pieces, pending: PendingDeadLetters) -> list[Entry]:
    parts, verdicts = pieces.statement.parts, pending.verdicts
    if not pending.whole:
        return [
            entry for cause, verdict in enumerate(verdicts) for entry in pieces.entries(verdict.rows, cause)
        ]
    rows, before = verdicts[0].rows, parts[0].chunk.header.entries
    entry = replace(next(pieces.entries(rows, 0)), size=pieces.size(rows), rows=pieces.rows(rows))
    is_same_letter = rows == pieces.all and len(parts) == 1 and len(before) == 1
    return [replace(entry, id=before[0].id) if is_same_letter else entry]


def _chunk(pieces: Pieces, pending: PendingDeadLetters) -> Chunk:
    statement, verdicts, entries = pieces.statement, pending.verdicts, _entries(pieces, pending)
    data = b"".join(pieces.data(verdict.rows) for verdict in verdicts)
    rows = sum(pieces.rows(verdict.rows) for verdict in verdicts)
    # Only a whole request keeps the client's token. If parts shared it, ClickHouse would drop all but one.
    is_request = len(entries) == 1 and verdicts[0].rows == pieces.all
    header = Header(
        shape=statement.shape if is_request else replace(statement.shape, token=""),
        rows=rows,
        size=len(data),
        at=pending.at,
        doubt=pending.doubt,
        entries=entries,
        causes=[verdict.cause for verdict in verdicts],
        ordinal=pending.ordinal,
    )
    return Chunk(header, compress(data))
