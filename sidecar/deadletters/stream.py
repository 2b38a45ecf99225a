"""The dead letters that NATS holds for one lane.

A letter is marked gone by compare-and-set first, and its message is deleted afterwards, as clean-up only.
So any sidecar may do any of this at any time.
"""

import contextlib
from collections.abc import AsyncGenerator, Callable, Collection, Iterable, Sequence

from msgspec.structs import replace

from sidecar import ranges
from sidecar.deadletters.positions import Position, letters_in, may_match, rows_of
from sidecar.model import DeadLetter, Selection, UserError
from sidecar.queue.chunk import Stored
from sidecar.queue.lane import Lane
from sidecar.queue.records import Handoff, Letters

_MAX_GAPS = 50_000


class DeadLetterStream:
    def __init__(self, lane: Lane) -> None:
        self.lane = lane
        self._dead = lane.dead

    async def state(self) -> Letters:
        await self._dead.refresh()
        return self._current(await self.lane.letters.load())

    async def change(self, change: Callable[[Letters], Letters]) -> Letters:
        await self._dead.refresh()
        return await self.lane.letters.update(lambda letters: change(self._current(letters)))

    def count(self, state: Letters | None = None) -> int:
        """The rows whose home is still here, by what was last seen."""
        cursor, state = self.lane.cursor.value, state or self._current(self.lane.letters.value)
        taken = cursor.dead_rows if self._dead.held and cursor.dead_epoch == self._dead.epoch else 0
        return ranges.count(ranges.minus(ranges.span(state.store.ordinal, taken), state.gone))

    def chunks(
        self, after: int, through: int | None = None
    ) -> contextlib.aclosing[AsyncGenerator[Stored, None]]:
        last = self._dead.info.state.last_seq if self._dead.info else 0
        return contextlib.aclosing(self._dead.read(after, last if through is None else through))

    async def scan(self, selection: Selection, state: Letters) -> AsyncGenerator[DeadLetter, None]:
        after = state.store.seq
        if selection.after >= str(Position.end(state.epoch)) or selection.before <= str(
            Position(state.epoch)
        ):
            return
        if selection.after.startswith(f"{state.epoch}-"):
            after = max(after, Position.parse(selection.after).seq - 1)
        async with self.chunks(after) as chunks:
            async for stored in chunks:
                if may_match(stored, selection):
                    for letter in filter(
                        selection.matches, letters_in(self.lane.key, state.epoch, stored, state.gone)
                    ):
                        yield letter

    async def page(
        self, selection: Selection, state: Letters, limit: int, max_bytes: int
    ) -> list[DeadLetter]:
        found: list[DeadLetter] = []
        async with contextlib.aclosing(self.scan(selection, state)) as letters:
            async for letter in letters:
                found.append(letter)
                max_bytes -= len(letter.payload)
                if len(found) >= limit or max_bytes <= 0:
                    break
        return found

    async def mark_gone(self, positions: Sequence[str], rows: Sequence[int]) -> list[str]:
        """Returns the positions that are not here to mark, because their home is the store."""
        parsed = list(map(Position.parse, positions))

        def is_here(position: Position, state: Letters) -> bool:
            return position.epoch == state.epoch and position.seq > state.store.seq

        def mark(state: Letters) -> Letters:
            here = [(at, count) for at, count in zip(parsed, rows, strict=True) if is_here(at, state)]
            return with_gone(
                state, ((at.ordinal, at.ordinal + n) for at, n in here), {at.seq for at, _ in here}
            )

        state = await self.change(mark)
        return [text for text, at in zip(positions, parsed, strict=True) if not is_here(at, state)]

    async def tidy(self, observers: Collection[str]) -> bool:
        """Deletes the messages that nobody needs any more, and says whether there were any."""
        state = await self.state()
        if not (info := self._dead.info):
            return False
        cursors = [state.store, *(state.observers.get(name, Handoff()) for name in observers)]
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
                    elif stored.first == first:
                        prefix, first = stored.last, stored.last + 1
                    else:
                        scattered += range(stored.first, stored.last + 1)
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
        """What was recorded of an earlier incarnation of the stream means nothing for this one."""
        if letters.epoch == self._dead.epoch:
            return letters
        return Letters(
            self._dead.epoch, replays=letters.replays, pages=letters.pages, returned=letters.returned
        )


def with_gone(state: Letters, rows: Iterable[tuple[int, int]], sequences: Iterable[int]) -> Letters:
    gone = ranges.union(state.gone, rows)
    if len(gone) > _MAX_GAPS and len(gone) > len(state.gone):
        raise UserError(
            "the dead letters that are left are too scattered: replay or purge the oldest by time first"
        )
    return replace(state, gone=gone, untidy=ranges.union(state.untidy, ranges.of(sequences)))


def _is_being_handed(stored: Stored, cursor: Handoff) -> bool:
    """A hand-over that may be repeated must find the same letters again."""
    return cursor.seq < stored.first <= cursor.through and bool(ranges.minus(rows_of(stored), cursor.skip))
