"""Hands a lane's dead letters to one plugin, by the same cursor and intent as delivery."""

import hashlib

from msgspec.structs import replace

from sidecar import ranges
from sidecar.deadletters.positions import Position, end_of, letters_in, rows_of
from sidecar.deadletters.service import PAGE_BYTES, PAGE_LETTERS
from sidecar.deadletters.stream import DeadLetterStream
from sidecar.lanes.records import HandoverCursor, Letters
from sidecar.model import DeadLetter, Selection
from sidecar.plugin import DeadLetters
from sidecar.plugin_host.plugins import GuardedStore
from sidecar.plugin_host.running import Running
from sidecar.ranges import Ranges


class Handover:
    def __init__(self, stream: DeadLetterStream, plugin: Running) -> None:
        self._stream = stream
        self._plugin = plugin
        self._store = GuardedStore(plugin, plugin.store) if plugin.store else None

    async def step(self) -> bool:
        """Hands over the next letters, and says whether there were any. Raises `PluginFailed`."""
        state = await self._stream.state()
        if (cursor := self._cursor(state)).through <= cursor.seq:
            state = await self._begin(state)
            if (cursor := self._cursor(state)).through <= cursor.seq:
                return False
        key, ordinal = self._stream.lane.key, cursor.ordinal
        letters: list[DeadLetter] = []
        async with self._stream.chunks(cursor.seq, cursor.through) as chunks:
            async for stored in chunks:
                letters += letters_in(key, state.epoch, stored, cursor.skip)
                ordinal = rows_of(stored)[0][1]
        if letters:
            digest = hashlib.sha256("".join(letter.position for letter in letters).encode()).hexdigest()[:16]
            token = f"{state.epoch}-{cursor.seq + 1:012x}-{digest}"
            event = DeadLetters(tenant=key.tenant, table=str(key.table), letters=tuple(letters), token=token)
            await self._plugin.call("on_dead_letter", event)
        await self._commit(state.epoch, cursor, ordinal)
        return True

    async def _begin(self, state: Letters) -> Letters:
        """Records which letters go next, so that a repeat brings the same."""
        old, count, size = self._cursor(state), 0, 0
        through = 0
        rows: Ranges = ()
        async with self._stream.chunks(old.seq) as chunks:
            async for stored in chunks:
                count, size = count + len(stored.chunk.header.entries), size + stored.chunk.header.size
                if through and (count > PAGE_LETTERS or size > PAGE_BYTES):
                    break
                through, rows = stored.last, ranges.union(rows, rows_of(stored))
        if not through:
            return state

        def begin(now: Letters) -> Letters:
            if now.epoch != state.epoch or self._cursor(now) != old:
                return now
            return self._with(
                now, replace(old, through=through, skip=ranges.within(now.gone, rows[0][0], rows[-1][1]))
            )

        return await self._stream.change(begin)

    async def _commit(self, epoch: str, cursor: HandoverCursor, ordinal: int) -> None:
        """Letters that have gone are taken out of the store before its cursor moves past them."""
        swept: Ranges = ()
        owed: Ranges = ()

        def commit(now: Letters) -> Letters:
            nonlocal owed
            owed = ()
            if now.epoch != epoch or self._cursor(now) != cursor:
                return now
            if self._store:
                owed = ranges.minus(ranges.within(now.gone, cursor.ordinal, ordinal), swept)
            return now if owed else self._with(now, HandoverCursor(cursor.through, ordinal))

        await self._stream.change(commit)
        while owed:
            await self._sweep(epoch, cursor, owed)
            swept = ranges.union(swept, owed)
            await self._stream.change(commit)

    async def _sweep(self, epoch: str, cursor: HandoverCursor, gone: Ranges) -> None:
        """Deletes `gone` from the store, which is read since an abandoned hand-over may have left some."""
        assert self._store
        tenant, table = self._stream.lane.labels
        after, before = (end_of(epoch, seq) for seq in (cursor.seq, cursor.through))
        within = Selection(tenant=tenant, table=table, after=after, before=before)
        async for page in self._store.pages(within, PAGE_LETTERS, PAGE_BYTES):
            held = {Position.parse(letter.position).ordinal: letter.position for letter in page}
            went = ranges.each(ranges.within(gone, min(held), max(held) + 1))
            if positions := tuple(held[ordinal] for ordinal in went if ordinal in held):
                await self._store.resolve(tenant, table, positions)

    def _cursor(self, state: Letters) -> HandoverCursor:
        return state.store if self._store else state.observers.get(self._plugin.name, HandoverCursor())

    def _with(self, state: Letters, cursor: HandoverCursor) -> Letters:
        if self._store:
            return replace(state, store=cursor)
        return replace(state, observers=state.observers | {self._plugin.name: cursor})
