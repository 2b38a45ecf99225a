"""Reads a lane's batches within the memory limit. In a backlog, it reads the next during an insert."""

import asyncio
import contextlib
import math
from collections.abc import AsyncIterator

from sidecar.delivery.batch import Batch
from sidecar.delivery.context import LaneContext
from sidecar.lanes.records import Intent
from sidecar.tasks import cancel

_MAX_CHUNKS = 20_000
_USUAL_STORED_BYTES = 10 << 20
"""A batch of rows that hardly compress ends here, since two batches can be in memory at once."""
_MAX_REQUESTS = 40_000
"""If every other one is a repeat, the cursor must list each gap."""
_LEAST_BYTES = 16 << 10
"""A batch is not cut below this for lack of memory."""


class BatchReader:
    def __init__(self, context: LaneContext) -> None:
        self._context = context
        self._ahead: tuple[object, asyncio.Task[Batch], contextlib.AsyncExitStack] | None = None

    @contextlib.asynccontextmanager
    async def batch(self) -> AsyncIterator[Batch]:
        """The chunks of the intent, if there is one; else as many after the cursor as the limits allow."""
        cursor, state = self._context.cursor.value, self._context.state
        self._context.lane.batch_read()
        if self._ahead and (cursor.intent or self._ahead[0] != self._place(cursor.seq, cursor.replayed)):
            await self.forget()
        async with contextlib.AsyncExitStack() as memory:
            if self._ahead:
                (_, reading, held), self._ahead = self._ahead, None
                memory.push_async_exit(held)
                batch = await reading
            else:
                batch = await self._read(cursor.seq, cursor.replayed, cursor.intent, memory)
            state.hurry |= batch.is_cut
            if batch.is_cut and not cursor.trouble:
                held = contextlib.AsyncExitStack()
                reading = asyncio.create_task(self._read_after(batch, held))
                self._ahead = (self._place(batch.last, batch.replayed), reading, held)
            yield batch

    async def forget(self) -> None:
        """Gives back the memory of a batch that was read ahead and will not be sent now."""
        if self._ahead:
            (_, reading, held), self._ahead = self._ahead, None
            await cancel(reading)
            if not reading.cancelled():
                reading.exception()  # it is met again when that batch is read in its turn
            await held.aclose()

    async def _read_after(self, batch: Batch, memory: contextlib.AsyncExitStack) -> Batch:
        """Waits until `batch` is on its way, since the write of its intent would queue behind these."""
        await self._context.lane.until(lambda cursor: bool(cursor.intent) or cursor.seq >= batch.last)
        return await self._read(batch.last, batch.replayed, None, memory)

    def _place(self, after: int, replayed: tuple[int, int]) -> object:
        """All that decides what is read there. After a reconnection, sequences may have been used again."""
        context = self._context
        generation = context.shared.namespace.connection.generation
        return (
            generation,
            context.cursor.value.epoch,
            context.lane.rows.epoch,
            after,
            replayed,
            context.table.batch,
        )

    async def _read(
        self, after: int, replayed: tuple[int, int], intent: Intent | None, memory: contextlib.AsyncExitStack
    ) -> Batch:
        context, stream = self._context, self._context.lane.rows
        grant = context.shared.resources.batches.grant(context.lane.key)
        memory.callback(grant.release)
        most = context.table.batch.max_bytes
        size = intent.size if intent else min(stream.held, most, max(_USUAL_STORED_BYTES, most // 3))
        least = size if intent else min(size, _LEAST_BYTES)
        await grant.wait(size, least=least)
        batch = await self._read_within(after, replayed, intent, grant.size)
        # A write is never divided, so the batch can be larger than the grant.
        if batch.stored_bytes > grant.size and not grant.take(batch.stored_bytes - grant.size):
            size = batch.stored_bytes
            del batch
            grant.release(is_done=False)
            await grant.wait(size)
            batch = await self._read_within(after, replayed, intent, size)
        grant.resize(batch.stored_bytes)
        return batch

    async def _read_within(
        self, after: int, replayed: tuple[int, int], intent: Intent | None, granted: int
    ) -> Batch:
        context, stream, limits = self._context, self._context.lane.rows, self._context.table.batch
        batch = Batch(context.cursor.value.epoch, replayed)
        # A table whose batches get decompressed takes smaller ones while memory for that is short.
        max_bytes = min(
            limits.max_bytes, context.shared.resources.unpacked.room_for(context.lane.key) or math.inf
        )
        through = intent.last if intent else stream.info.state.last_seq if stream.info else 0
        reading = stream.read(after, through, max(granted, _LEAST_BYTES), context.cursor.on_gap)
        async with contextlib.aclosing(reading) as parts:
            async for part in parts:
                header = part.chunk.header
                full = (
                    batch.rows + header.rows > limits.max_rows
                    or batch.size + header.size > max_bytes
                    or batch.stored_bytes + part.stored_bytes > max(granted, _LEAST_BYTES)
                    or batch.chunks >= _MAX_CHUNKS
                    or batch.requests >= _MAX_REQUESTS
                )
                if full and batch.chunks and not intent and part.number == 0:  # never within a write
                    batch.is_cut = True
                    break
                batch.add(part)
        return batch
