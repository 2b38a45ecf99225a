"""Writes to one lane. Requests that arrive while a publish is in flight share the next chunk."""

import asyncio
import functools
import itertools
import time
from operator import itemgetter
from typing import NamedTuple

from msgspec import Struct
from prometheus_client import Counter

from sidecar.formats.compression import compress
from sidecar.formats.row_binary import is_walked
from sidecar.intake.rows import Rows
from sidecar.jetstream.errors import Full, NatsAway, TooLarge
from sidecar.lanes.chunk import Chunk, Header, Request
from sidecar.lanes.lane import Lane
from sidecar.lanes.namespace import Namespace
from sidecar.lanes.stream import Pool
from sidecar.lanes.writer import Receipt, Writer
from sidecar.metrics import Metrics
from sidecar.model import RowSender, Shape
from sidecar.tasks import Tasks, offload
from sidecar.tenants import Tenants

_GROUP_BYTES = 512 << 10
"""A group of this size goes at once, since another fsync costs little beside it."""
_THREAD_BYTES = 128 << 10
"""zstd releases the GIL, so a thread pays sooner than it does for other work."""
_FULL_SECONDS = 0.5
_STUCK_SECONDS = 5
"""How long a lane is assumed to stay full: briefly if it is delivering, and longer if it is not."""


class Placement(Struct, frozen=True, gc=False):
    """Where a request's rows are."""

    receipt: Receipt
    offset: int
    """How many rows of its chunk come before them."""


class _LastRefusal(NamedTuple):
    """The last write that did not fit."""

    until: float
    conditions: tuple[int, int, bool]
    smallest: int
    message: str


class _PendingChunk:
    __slots__ = ("awaited", "bodies", "requests", "rows", "senders", "size", "waiters")

    def __init__(self) -> None:
        self.bodies: list[bytes] = []
        self.requests: list[Request | None] = []
        self.senders: list[tuple[int, RowSender]] = []
        self.rows = self.size = 0
        self.awaited = False
        self.waiters: list[asyncio.Future[Receipt]] = []
        """One for each request, so that cancelling a request does not cancel the others."""

    def answer(self, result: Receipt | Exception) -> None:
        for waiter in self.waiters:
            if waiter.done():
                continue
            if isinstance(result, Exception):
                waiter.set_exception(result)
            else:
                waiter.set_result(result)


class GroupCommit:
    def __init__(
        self, namespace: Namespace, tenants: Tenants, metrics: Metrics, tasks: Tasks, lane: Lane
    ) -> None:
        self.lane = lane
        self._origin = namespace.members.me.name
        self._tenants = tenants
        self._metrics = metrics
        self._store_seconds = metrics.store_seconds.labels(lane.key.tenant)
        self._tasks = tasks
        self._loop = asyncio.get_running_loop()
        self._writer = Writer(namespace, lane)
        self._ledger = namespace.budget(lane.key.tenant, Pool.QUEUE).ledger
        self._waiting: dict[Shape, _PendingChunk | None] = {}
        """For each shape with a publish in flight: the group that goes next."""
        self._full: _LastRefusal | None = None

    def admit(self, size: int) -> None:
        """Raises `Full` if a request of this size or less just found no room, and no room was made since."""
        if full := self._full:
            if time.monotonic() > full.until or full.conditions != self._conditions():
                self._full = None
            elif size >= full.smallest:
                raise Full(full.message)

    def _conditions(self) -> tuple[int, int, bool]:
        return self._ledger.value.budget, self.lane.cursor.value.seq, self.lane.delivering

    async def store(self, rows: Rows, awaited: bool) -> Placement:
        """Adds a request's rows to the next chunk of their shape, if they can share one, and stores that."""
        if rows.invalid or rows.compressed or rows.shape.token or not rows.merges:
            size = rows.size + (rows.invalid.rows.size if rows.invalid else 0)
            return Placement(await self._write(rows, size, awaited), 0)
        shape, limit = rows.shape, min(_GROUP_BYTES, self._ledger.value.budget // 32)
        if (group := self._waiting.get(shape)) is None:
            if shape not in self._waiting:
                self._tasks.spawn(self._flush(shape), "group commit")
            group = self._waiting[shape] = _PendingChunk()
        elif rows.size >= limit:
            group = _PendingChunk()  # alone, so that its size cannot get the small ones refused
        offset = group.rows
        group.bodies.append(rows.data)
        group.requests.append(rows.requests[0] if rows.requests else None)
        group.senders += rows.senders
        group.rows += rows.count
        group.size += rows.size
        group.awaited |= awaited
        group.waiters.append(waiter := self._loop.create_future())
        if group.size >= limit:
            if group is self._waiting[shape]:
                self._waiting[shape] = None
            self._tasks.spawn(self._commit(shape, group), "group commit")
        return Placement(await waiter, offset)

    async def _write(self, rows: Rows, smallest: int, awaited: bool) -> Receipt:
        """One write. `smallest` is the size of the smallest request in it."""
        tenant = self._tenants.by_name.get(self.lane.key.tenant)
        if not tenant:
            raise NatsAway("its tenant was removed by a reload")
        chunks = []
        if rows.count:
            chunks.append(chunk := await self._chunk(rows))
            chunk.header.alone, chunk.header.awaited = not rows.merges or bool(rows.shape.token), awaited
        if invalid := rows.invalid:
            chunks.append(chunk := await self._chunk(invalid.rows))
            header = chunk.header
            header.rejected, header.entries, header.causes = True, invalid.entries, invalid.causes
        started = time.monotonic()
        try:
            receipt = await self._writer.append(chunks, tenant.settings.queue)
        except Full as error:
            seconds = _FULL_SECONDS if self.lane.delivering else _STUCK_SECONDS
            self._full = _LastRefusal(time.monotonic() + seconds, self._conditions(), smallest, str(error))
            raise
        self._store_seconds.observe(time.monotonic() - started)
        self._rows_accepted.inc(rows.count + (invalid.rows.count if invalid else 0))
        return receipt

    @functools.cached_property
    def _rows_accepted(self) -> Counter:
        """Made at first use, so that a table that is refused gets no series."""
        return self._metrics.rows_accepted.labels(*self.lane.labels)

    async def _chunk(self, rows: Rows) -> Chunk:
        header = Header(
            shape=rows.shape,
            rows=rows.count,
            size=rows.size,
            at=time.time(),
            origin=self._origin,
            senders=rows.senders,
            requests=rows.requests,
        )
        if rows.compressed:
            return Chunk(header, rows.data)
        return Chunk(header, await offload(rows.size, compress, rows.data, thread_from=_THREAD_BYTES))

    async def _flush(self, shape: Shape) -> None:
        try:
            while group := self._waiting[shape]:
                self._waiting[shape] = None
                error = await self._commit(shape, group)
                if isinstance(error, NatsAway) and (behind := self._waiting[shape]):
                    behind.answer(NatsAway(str(error)))  # they have waited out the same outage
                    return
        finally:
            del self._waiting[shape]

    async def _commit(self, shape: Shape, group: _PendingChunk) -> Receipt | Exception:
        runs = itertools.groupby(group.senders, key=itemgetter(1))
        senders = [(sum(map(itemgetter(0), run)), sender) for sender, run in runs]
        rows = Rows(shape, b"".join(group.bodies), group.rows, group.size, senders=senders)
        # After a change of the table, each request of RowBinary may have been meant for other columns.
        # A receipt counts the repeats of its own request only.
        if any(group.requests) or is_walked(shape) or group.awaited:
            pairs = zip(group.requests, group.bodies, strict=True)
            rows.requests = [request or Request(len(body)) for request, body in pairs]
        result: Receipt | Exception
        try:
            result = await self._write(rows, min(map(len, group.bodies)), group.awaited)
        except Exception as error:
            result = Full(str(error)) if isinstance(error, TooLarge) and len(group.bodies) > 1 else error
        group.answer(result)
        return result
