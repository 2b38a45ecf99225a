"""The dead letters that NATS holds for one lane: an outbox, which they leave from the front for the store.

NATS answers for the letters ahead of the store's cursor, and the store for all others.

A letter is marked gone by compare-and-set first, and its message is deleted afterwards, as clean-up only.
So any sidecar may do any of this at any time.
"""

import contextlib
import time
from collections.abc import AsyncGenerator, AsyncIterator, Awaitable, Callable, Collection, Sequence
from typing import TypeVar

import structlog
from msgspec.structs import replace

from sidecar import ranges
from sidecar.deadletters import counts
from sidecar.deadletters.counts import in_nats
from sidecar.deadletters.positions import Position, end_of, letters_in, may_match, rows_of, start_of
from sidecar.jetstream.errors import Conflict
from sidecar.lanes.audit import DELETED, HOLES
from sidecar.lanes.chunk import Stored
from sidecar.lanes.lane import Lane
from sidecar.lanes.records import HandoverCursor, LetterCount, Letters, Losses
from sidecar.model import DeadLetter, Reason, Selection, UserError
from sidecar.ranges import Ranges

log = structlog.get_logger()

T = TypeVar("T")

_MAX_GAPS = 50_000
_MAX_PARKED_RANGES = 10_000
"""Keeps the record small. Parked rows beyond these still return, but count as ordinary letters in NATS."""


class _Overtaken(Exception):
    """Letters left for the store before a reader had reached them."""


class DeadLetterStream:
    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self._dead = lane.dead

    async def state(self) -> Letters:
        await self._dead.refresh()
        return self._current(await self.lane.letters.load())

    async def change(self, change: Callable[[Letters], Letters]) -> Letters:
        before = self.lane.letters.value
        await self._dead.refresh()

        def apply(letters: Letters) -> Letters:
            nonlocal before
            if letters.epoch not in (before.epoch, self._dead.epoch):
                raise Conflict("the dead letters' stream has changed since it was looked at")
            before = letters
            return counts.without_departed(change(self._current(letters)))

        after = await self.lane.letters.update(apply)
        if after.lost != before.lost:
            tenant, table = self.lane.labels
            log.error("NATS has lost dead letters", tenant=tenant, table=table, loss=after.lost.last)
        return after

    @property
    def is_short(self) -> bool:
        """Whether the stream, as last seen, is empty or gone although it should hold letters."""
        return not (self._dead.held or self._dead.unavailable) and bool(self._owed(self.lane.letters.value))

    async def audit(self) -> None:
        """Counts the letters that NATS has lost, if it holds fewer than it should."""
        await self.lane.cursor.load()
        state = await self.change(lambda letters: letters)
        if info := await self._dead.info_with_counts():
            if info.state.last_seq < state.store.seq:  # new letters would seem to be in the store
                await self._dead.purge(state.epoch, state.store.seq)
            if info.state.rows < ranges.count(self._owed(await self.state())):
                async with self.chunks(state.store.seq) as chunks:
                    async for _ in chunks:
                        pass

    def count(self, state: Letters | None = None) -> int:
        """The rows that have neither gone nor moved on to the store, by what was last seen."""
        state = state or self._current(self.lane.letters.value)
        return ranges.count(self._owed(state)) if self._dead.held else 0

    def total(self, *, with_store: bool) -> LetterCount:
        """The lane's letters wherever they are, from one revision of its record."""
        state = self._current(self.lane.letters.value)
        stored = state.stored if with_store else LetterCount()
        rows = ranges.count(ranges.union(self._owed(state), state.parked))
        return LetterCount(rows + stored.rows, ranges.count(state.parked) + stored.parked)

    async def note_parked(self, after: int = 0) -> None:
        """Records which of the letters after this sequence are parked rows. It is safe to repeat."""
        epoch, rows, first = (await self.state()).epoch, list[tuple[int, int]](), list[DeadLetter]()
        async with self.chunks(after) as chunks:
            async for stored in chunks:
                if stored.chunk.header.causes[0].reason == Reason.PARKED:
                    rows += rows_of(stored)
                    first = first or [next(letters_in(self.lane.key, epoch, stored, ()))]

        def note(now: Letters) -> Letters:
            parked = ranges.union(now.parked, rows if now.epoch == epoch else ())[:_MAX_PARKED_RANGES]
            return counts.with_first_parked(replace(now, parked=parked), first)

        await self.change(note)

    def chunks(
        self, after: int, through: int | None = None
    ) -> contextlib.aclosing[AsyncGenerator[Stored, None]]:
        """Letters that are missing are looked for on every replica, and else counted as lost."""
        return contextlib.aclosing(self._checked(after, through))

    async def _checked(self, after: int, through: int | None) -> AsyncGenerator[Stored, None]:
        """Replays and purges leave gaps in the sequences, so a loss is found by the rows' ordinals instead.

        When some are missing, it reads the next chunk again with `searching`, which asks every replica.
        """
        epoch, searching = self._dead.epoch, False
        ordinal = 0 if after <= self._current(self.lane.letters.value).store.seq else None
        while True:
            # The cursor counts letters only once they are stored, so it is looked at before the stream.
            owed = self._owed(self._current(self.lane.letters.value))
            info = await self._dead.refresh() if searching else self._dead.info
            if not info or self._dead.epoch != epoch:
                return
            last = info.state.last_seq if through is None else through
            reading = self._dead.read(after, last, on_gap=self._dead.find_replica if searching else None)
            async with contextlib.aclosing(reading) as chunks:
                async for stored in chunks:
                    start = stored.chunk.header.ordinal
                    if ordinal is not None and (missing := await self._missing(ranges.span(ordinal, start))):
                        if not searching:
                            break
                        await self._write_off(epoch, missing)
                    yield stored
                    after, ordinal = stored.last, start + stored.chunk.header.rows
                    if searching:
                        break
                else:
                    rest = ranges.minus(owed, ranges.span(0, ordinal)) if ordinal is not None else ()
                    missing = await self._missing(rest) if through is None or after < through else ()
                    if searching and missing and through is None:
                        if await self._dead.find_replica(last + 1, 1 << 48):
                            continue
                        await self._write_off(epoch, missing)
                    if searching or not missing:
                        return
            searching = not searching

    def _owed(self, state: Letters) -> Ranges:
        """The rows that the stream of `state`'s epoch should hold, by the records as last seen."""
        cursor = self.lane.cursor.value
        return in_nats(state, ranges.span(0, cursor.dead_rows if cursor.dead_epoch == state.epoch else 0))

    async def _missing(self, rows: Ranges) -> Ranges:
        """Those of these absent rows that nobody has deleted. A letter is marked before it is deleted."""
        rows = in_nats(self._current(self.lane.letters.value), rows)
        return rows and in_nats(self._current(await self.lane.letters.load()), rows)

    async def _write_off(self, epoch: str, rows: Ranges) -> None:
        def write_off(state: Letters) -> Letters:
            if state.epoch != epoch or not (lost := in_nats(state, rows)):
                return state
            return replace(state, gone=ranges.union(state.gone, lost), lost=_plus(state, lost, HOLES))

        await self.change(write_off)

    async def read(
        self, selection: Selection, reader: Callable[[AsyncIterator[DeadLetter]], Awaitable[T]]
    ) -> tuple[Letters, T]:
        """Gives `reader` the matching letters in order, and returns the state that they belong to."""
        while True:
            state = await self.state()
            with contextlib.suppress(_Overtaken):
                async with contextlib.aclosing(self._scan(selection, state)) as letters:
                    return state, await reader(letters)

    async def _scan(self, selection: Selection, state: Letters) -> AsyncGenerator[DeadLetter, None]:
        after = state.store.seq
        if selection.after >= end_of(state.epoch) or selection.before <= start_of(state.epoch):
            return
        if selection.after.startswith(f"{state.epoch}-"):
            after = max(after, Position.parse(selection.after).seq - 1)
        async with self.chunks(after) as chunks:
            async for stored in chunks:
                if stored.first > after + 1:
                    await self._require_ahead(state.epoch, after)
                after = stored.last
                if may_match(stored, selection):
                    for letter in letters_in(self.lane.key, state.epoch, stored, state.gone):
                        if selection.matches(letter):
                            yield letter
        await self._require_ahead(state.epoch, after)

    async def _require_ahead(self, epoch: str, seq: int) -> None:
        now = await self.lane.letters.load()
        if now.epoch == epoch == self._dead.epoch and now.store.seq > seq:
            raise _Overtaken

    async def mark_gone(self, letters: Sequence[DeadLetter], *, for_room: bool = False) -> list[DeadLetter]:
        """Returns the letters that it cannot mark, because the store answers for them.

        With `for_room`, no hand-over keeps their messages, and the store keeps any that it has taken.
        """
        placed = [(Position.parse(letter.position), letter) for letter in letters]

        def is_here(position: Position, state: Letters) -> bool:
            return position.epoch == state.epoch and position.seq > state.store.seq

        def mark(state: Letters) -> Letters:
            here = [(at, letter.rows) for at, letter in placed if is_here(at, state)]
            rows = ranges.union((at.ordinal, at.ordinal + count) for at, count in here)
            gone = ranges.union(state.gone, rows)
            if len(gone) > max(_MAX_GAPS, len(state.gone)):
                raise UserError(
                    "the remaining dead letters are too scattered: replay or purge the oldest by time first"
                )
            if for_room:
                observers = {name: leaving_out(cursor, rows) for name, cursor in state.observers.items()}
                state = replace(state, store=leaving_out(state.store, rows), observers=observers)
            untidy = ranges.union(state.untidy, ranges.of({at.seq for at, _ in here}))
            return replace(state, gone=gone, untidy=untidy)

        state = await self.change(mark)
        return [letter for at, letter in placed if not is_here(at, state)]

    async def tidy(self, observers: Collection[str]) -> bool:
        """Deletes the messages that nobody needs any more, and says whether there were any."""
        state = await self.state()
        if not (info := self._dead.info):
            return False
        cursors = [state.store, *(state.observers.get(name, HandoverCursor()) for name in observers)]
        passed = min(cursor.seq for cursor in cursors)
        prefix = passed if info.state.messages and info.state.first_seq <= passed else 0
        first = max(info.state.first_seq, passed + 1)
        scattered: list[int] = []
        kept: list[int] = []
        for start, stop in state.untidy:
            async with self.chunks(max(start - 1, passed)) as chunks:
                async for stored in chunks:
                    if stored.first >= stop:
                        break
                    if ranges.minus(rows_of(stored), state.gone):
                        continue
                    if any(_is_being_handed(stored, cursor) for cursor in cursors):
                        kept.append(stored.first)
                    elif stored.first == first and not in_nats(state, ranges.span(0, rows_of(stored)[0][0])):
                        prefix, first = stored.last, stored.last + 1
                    else:
                        scattered += range(stored.first, stored.last + 1)
        if 0 < prefix < info.state.last_seq and not await self._dead.has_after(prefix):
            # NATS miscounts a stream that a purge empties short of its end, and a later purge then takes
            # newer messages too. If letters are missing, another replica may have them, so nothing is purged.
            prefix = 0 if self._owed(state) else info.state.last_seq
        await self._dead.purge(state.epoch, prefix)
        await self._dead.delete(scattered)

        def tidied(now: Letters) -> Letters:
            if (now.epoch, now.gone) != (state.epoch, state.gone):
                return now
            behind = ranges.span(0, min(cursor.ordinal for cursor in cursors))
            return replace(now, untidy=ranges.of(kept), gone=ranges.minus(now.gone, behind))

        if state.untidy or prefix:
            await self.change(tidied)
        return bool(prefix or scattered)

    def _current(self, letters: Letters) -> Letters:
        """Starts afresh if the stream was deleted and made again, and counts the letters lost with it."""
        if letters.epoch == self._dead.epoch:
            return letters
        lost = _plus(letters, owed, DELETED) if (owed := self._owed(letters)) else letters.lost
        positions = {"gone": (), "untidy": (), "parked": (), "store": HandoverCursor(), "observers": {}}
        return replace(letters, epoch=self._dead.epoch, lost=lost, **positions)


def _plus(state: Letters, rows: Ranges, cause: str) -> Losses:
    count = ranges.count(rows)
    return state.lost.plus(count, f"dead letters were lost, {count:,} rows in all: {cause}", time.time())


def leaving_out(cursor: HandoverCursor, rows: Ranges) -> HandoverCursor:
    """Takes gone rows out of a hand-over that keeps failing, so that their messages can be deleted."""
    if cursor.through <= cursor.seq:
        return cursor
    return replace(cursor, skip=ranges.union(cursor.skip, rows))


def _is_being_handed(stored: Stored, cursor: HandoverCursor) -> bool:
    """A hand-over that may be repeated must find the same letters again."""
    return cursor.seq < stored.first <= cursor.through and bool(ranges.minus(rows_of(stored), cursor.skip))
