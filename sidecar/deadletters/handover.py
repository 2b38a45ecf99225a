"""Hands a lane's dead letters to one plugin, by the same cursor and intent as delivery."""

import functools
import hashlib
import time
from collections.abc import Sequence

from msgspec.structs import replace

from sidecar import ranges
from sidecar.deadletters import counts
from sidecar.deadletters.positions import letters_in, rows_of
from sidecar.deadletters.service import PAGE_BYTES, PAGE_LETTERS
from sidecar.deadletters.stream import DeadLetterStream
from sidecar.jetstream.errors import Conflict
from sidecar.lanes.chunk import Stored
from sidecar.lanes.records import HandoverCursor, Letters
from sidecar.model import DeadLetter
from sidecar.plugin import DeadLetters
from sidecar.plugin_host.plugins import GuardedStore
from sidecar.plugin_host.running import Running


class Handover:
    def __init__(self, stream: DeadLetterStream, plugin: Running) -> None:
        self._stream = stream
        self._plugin = plugin
        self._store = GuardedStore(plugin, plugin.store) if plugin.store else None

    async def step(self) -> bool:
        """Hands over the next letters, and says whether there were any. Raises `PluginFailed`.

        An observer gets the same letters at each try. The store is brought level with NATS instead: it gets
        the letters that are left, and is told to remove those that have gone, which an earlier try may have
        brought it.
        """
        lane, state = self._stream.lane, await self._stream.state()
        cursor = self._cursor(state)
        chunks = await self._next_chunks(cursor)
        if cursor.through <= cursor.seq:
            if not chunks:
                return False
            state = await self._stream.change(functools.partial(self._begun, state, chunks))
        left_out = state.gone if self._store else self._cursor(state).skip
        letters: list[DeadLetter] = []
        removed: list[DeadLetter] = []
        for stored in chunks:
            letters += letters_in(lane.key, state.epoch, stored, left_out)
            removed += letters_in(lane.key, state.epoch, stored, ranges.minus(rows_of(stored), left_out))
        if letters:
            digest = hashlib.sha256("".join(letter.position for letter in letters).encode()).hexdigest()[:16]
            token = f"{state.epoch}-{cursor.seq + 1:012x}-{digest}"
            tenant, table = lane.labels
            event = DeadLetters(tenant=tenant, table=table, letters=tuple(letters), token=token)
            await self._plugin.call("on_dead_letter", event)
        if self._store and removed:
            await self._store.resolve(*lane.labels, [letter.position for letter in removed])
        end = rows_of(chunks[-1])[0][1] if chunks else cursor.ordinal
        await self._stream.change(functools.partial(self._committed, state, end, letters))
        return True

    async def _next_chunks(self, cursor: HandoverCursor) -> list[Stored]:
        """Those of the open hand-over, or else a page for a new one."""
        through = cursor.through if cursor.through > cursor.seq else None
        found: list[Stored] = []
        count = size = 0
        async with self._stream.chunks(cursor.seq, through) as chunks:
            async for stored in chunks:
                count, size = count + len(stored.chunk.header.entries), size + stored.chunk.header.size
                if found and not through and (count > PAGE_LETTERS or size > PAGE_BYTES):
                    break
                found.append(stored)
        return found

    def _begun(self, before: Letters, chunks: Sequence[Stored], now: Letters) -> Letters:
        """Records which letters go next, so that a repeat brings the same."""
        if (now.epoch, self._cursor(now)) != (before.epoch, self._cursor(before)):
            raise Conflict("another sidecar has moved this hand-over")
        skip = ranges.common(now.gone, ranges.union(*map(rows_of, chunks)))
        return self._with(now, replace(self._cursor(now), through=chunks[-1].last, skip=skip))

    def _committed(self, before: Letters, end: int, letters: Sequence[DeadLetter], now: Letters) -> Letters:
        """Leaves the hand-over open, to be tried again, if what it handed over is out of date."""
        cursor = self._cursor(before)
        if now.epoch != before.epoch or self._cursor(now) != cursor:
            return now
        if self._store:
            if ranges.within(ranges.minus(now.gone, before.gone), cursor.ordinal, end):
                return now
            now = counts.with_first_parked(counts.with_stored(now, letters), letters)
            if not cursor.seq:  # else the count may lack what an earlier release handed over
                now = replace(now, counted_at=time.time())
        return self._with(now, HandoverCursor(cursor.through, end))

    def _cursor(self, state: Letters) -> HandoverCursor:
        return state.store if self._store else state.observers.get(self._plugin.name, HandoverCursor())

    def _with(self, state: Letters, cursor: HandoverCursor) -> Letters:
        if self._store:
            return replace(state, store=cursor)
        return replace(state, observers=state.observers | {self._plugin.name: cursor})
