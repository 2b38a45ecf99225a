"""Adds a write to a lane exactly once, finding room for it on the way."""

import asyncio
import contextlib
import itertools
import math
import secrets
import time
from collections.abc import Sequence
from typing import NamedTuple

import structlog

from sidecar.jetstream.api import DUPLICATE_IN_BATCH, STORE_FULL, Ack, is_full
from sidecar.jetstream.errors import Full, NatsAway, NoAnswer, NoStorage, Refused, TooLarge
from sidecar.lanes.chunk import Chunk
from sidecar.lanes.lane import Lane, Signal
from sidecar.lanes.namespace import Namespace
from sidecar.lanes.records import Cursor
from sidecar.lanes.stream import Pool, Write
from sidecar.settings.types import QueueSettings
from sidecar.tasks import offload

log = structlog.get_logger()

_DOUBT_SECONDS = 15
"""How long a write that may have been stored is tried again, so that the client gets a true answer."""
_AWAY_SECONDS = 2
_PROOF_SECONDS = 3
_MAX_LOST_RACES = 100
_ENTRY_BYTES = 50
_SMALL_BYTES = 16 << 10
_LARGE_AT_ONCE = 16
"""Well under the 50 atomic batches that a stream lets be in flight."""


class Receipt(NamedTuple):
    epoch: str
    first: int
    """0 if the write was stored before, at a place that JetStream does not tell. `last` is then a bound."""
    last: int
    duplicate: bool = False
    """Intake knew the request by its idempotency key, so nothing was added."""


class Writer:
    def __init__(self, namespace: Namespace, lane: Lane) -> None:
        self._large_writes = asyncio.Semaphore(_LARGE_AT_ONCE)
        self._ids = map(f"{secrets.token_urlsafe(12)}{{:x}}".format, itertools.count())
        self._namespace = namespace
        self._lane = lane
        self._stalled_at: tuple[str, int] | None = None

    async def append(self, chunks: Sequence[Chunk], settings: QueueSettings) -> Receipt:
        """Raises `Full` or `NatsAway`. After `NoAnswer`, the write may be stored all the same."""
        try:
            if disk := self._namespace.disk:
                disk.require(sum(len(chunk.frame) for chunk in chunks))
            receipt = await self._append(chunks, settings)
        except (Refused, NoStorage) as error:
            self._lane.failed("intake", error)
            if self._namespace.complaints.allows(self._lane.id):
                tenant, table = self._lane.labels
                log.error("a table's rows cannot be stored", tenant=tenant, table=table, error=str(error))
            raise
        except Full:
            self._lane.found_full()
            raise
        self._lane.succeeded("intake")
        return receipt

    async def _append(self, chunks: Sequence[Chunk], settings: QueueSettings) -> Receipt:
        stream = self._lane.rows
        size = sum(len(chunk.frame) + _ENTRY_BYTES * len(chunk.header.entries) for chunk in chunks)
        write = await offload(size, stream.encode, *chunks)
        write_id = next(self._ids)
        failed_at, lost_races, crowded, tried = 0.0, 0, False, ""
        in_doubt = False  # An earlier try may have stored the write.
        while True:
            try:
                if crowded or not stream.info or stream.held + write.size > stream.info.max_bytes:
                    try:
                        await self._make_room(write, settings)
                    except (Full, TooLarge):
                        # The lane may be full because an earlier try of this write was stored.
                        if in_doubt and await stream.remembers(write_id):
                            return await self._stored_before()
                        raise
                epoch = stream.epoch
                if in_doubt and epoch != tried:  # this stream cannot tell whether the last took the write
                    failed_at = -math.inf
                    raise NoAnswer("the table's buffer was made anew")
                tried = epoch
                ack = await self._send(write, write_id, epoch)
                break
            except NatsAway as error:
                code = error.code if isinstance(error, Refused) else 0
                if code == DUPLICATE_IN_BATCH:
                    return await self._stored_before()
                if code in STORE_FULL and not in_doubt:
                    raise NoStorage("NATS is out of storage: raise its JetStream storage limit") from None
                if isinstance(error, NoAnswer):
                    in_doubt = True
                # Another writer took the room. That is no fault: the budget decides whether there is more.
                if crowded := is_full(error):
                    lost_races += 1
                    if lost_races < _MAX_LOST_RACES:
                        continue
                failed_at = failed_at or time.monotonic()
                if time.monotonic() - failed_at >= (_DOUBT_SECONDS if in_doubt else _AWAY_SECONDS):
                    raise NoAnswer(str(error)) if in_doubt else error from None
                await asyncio.sleep(0.1)
                with contextlib.suppress(NatsAway):
                    await stream.refresh()  # it may have been made anew
        for chunk in chunks:
            self._lane.fresh_rows += chunk.header.rows
            self._lane.fresh_bytes += chunk.header.size
        self._namespace.signal(self._lane, Signal.ROWS)
        return Receipt(epoch, ack.seq - len(write.messages) + 1, ack.seq)

    async def _send(self, write: Write, write_id: str, epoch: str) -> Ack:
        """Stores the write in the stream of this epoch, or not at all."""
        if write.size <= _SMALL_BYTES:
            return await self._lane.rows.append(write, write_id=write_id)
        async with self._large_writes:
            if epoch != self._lane.rows.epoch:
                raise NatsAway("the table's buffer was made anew")
            return await self._lane.rows.append(write, write_id=write_id)

    async def _stored_before(self) -> Receipt:
        info = await self._lane.rows.refresh()
        last = info.state.last_seq if info else 0
        self._namespace.signal(self._lane, Signal.ROWS)
        return Receipt(self._lane.rows.epoch, 0, last)

    async def _make_room(self, write: Write, settings: QueueSettings) -> None:
        """The budget's last tenth goes only to a lane that shows, now, that it is delivering."""
        lane, budget = self._lane, self._namespace.budget(self._lane.key.tenant, Pool.QUEUE)
        try:
            await budget.grow(lane.rows, write.size, settings, delivering=False)
            return
        except Full:
            needed, before = lane.rows.held + write.size, await lane.cursor.load()
            await lane.orders.load()
            busy = lane.has_backlog
            if not lane.delivering or (busy and not await self._delivers(before)):
                raise
        if busy:  # with no spare room it would fill up again at once, and send only tiny batches
            with contextlib.suppress(Full):
                await budget.lend(lane.rows, 2 * needed, settings)
        try:
            await budget.grow(lane.rows, write.size, settings, delivering=True)
        except Full:
            await self._namespace.reclaim(lane.key.tenant, Pool.QUEUE)
            await budget.grow(lane.rows, write.size, settings, delivering=True)

    async def _delivers(self, before: Cursor) -> bool:
        self._namespace.signal(self._lane, Signal.CRAMPED)
        # Requests that each waited for a hung insert would hold the memory that other tables need.
        if self._stalled_at == (before.epoch, before.seq):
            return False
        idle = (before.seq, self._lane.rows.origin)  # taking up a new stream is no delivery
        try:
            async with asyncio.timeout(_PROOF_SECONDS):
                cursor = await self._lane.until(lambda now: now.seq not in idle or bool(now.trouble))
        except TimeoutError:
            cursor = self._lane.cursor.value
            self._stalled_at = (cursor.epoch, cursor.seq)
            return False
        if not cursor.trouble:  # the worker's own purge may be a moment away
            await self._lane.rows.purge(cursor.epoch, cursor.seq)
        return not cursor.trouble
