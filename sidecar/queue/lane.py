"""A lane: one tenant's table, with its two streams and its records."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from enum import StrEnum

from sidecar.model import LaneKey
from sidecar.queue.jetstream import JetStream
from sidecar.queue.records import Cursor, Lease, Letters, Orders
from sidecar.queue.state import Record, State
from sidecar.queue.stream import Pool, Stream
from sidecar.settings import BatchSettings

_POLL_SECONDS = 0.1


class Signal(StrEnum):
    """A hint to whoever works a lane. One that is lost only costs time, since lanes are also swept."""

    ROWS = "rows"
    HURRY = "hurry"
    CRAMPED = "cramped"
    """A request is waiting for the lane to deliver, and will be refused if it does not soon."""
    ORDERS = "orders"
    LETTERS = "letters"
    ROOM = "room"


class Lane:
    """Other packages read its fields, and change them only through its methods."""

    def __init__(
        self, jetstream: JetStream, state: State, namespace: str, replicas: int, key: LaneKey
    ) -> None:
        self.key = key
        self.rows = Stream(jetstream, namespace, replicas, key, Pool.QUEUE)
        self.dead = Stream(jetstream, namespace, replicas, key, Pool.DEAD_LETTERS)
        self.id = self.rows.id
        self.cursor = Record(state, f"lane.{self.id}.cursor", Cursor())
        self.orders = Record(state, f"lane.{self.id}.orders", Orders())
        self.letters = Record(state, f"lane.{self.id}.letters", Letters())
        self.lease = Record(state, f"lane.{self.id}.lease", Lease())
        self.listeners: list[Callable[[Signal], None]] = []
        """Those who work the lane in this process; empty if it is worked elsewhere."""
        self.fresh_rows = self.fresh_bytes = 0
        """What this process has added since the last batch was read."""
        self.unreadable = ""
        """Why this release cannot work the lane, if it cannot."""
        self.writers = 0
        """Requests that are storing rows in it just now."""
        self.announced = False
        """Another sidecar has spoken of it, so it exists even if we have not seen its streams."""
        self.last_fault = ""
        """The last error from NATS that its worker in this process met."""
        self._moved = asyncio.Event()
        self._polled = 0.0

    @property
    def labels(self) -> tuple[str, str]:
        return self.key.tenant, str(self.key.table)

    @property
    def delivering(self) -> bool:
        return not (self.cursor.value.trouble or self.orders.value.paused or self.unreadable)

    @property
    def has_backlog(self) -> bool:
        """By what was last seen."""
        info, cursor = self.rows.info, self.cursor.value
        done = cursor.seq if cursor.epoch == self.rows.epoch else 0
        return bool(info and info.state.messages and info.state.last_seq != done)

    def stream(self, pool: Pool) -> Stream:
        return self.rows if pool is Pool.QUEUE else self.dead

    @contextlib.contextmanager
    def worked_by(self, *listeners: Callable[[Signal], None]) -> Iterator[None]:
        self.listeners = list(listeners)
        try:
            yield
        finally:
            self.listeners = []

    @contextlib.contextmanager
    def writing(self) -> Iterator[None]:
        self.writers += 1
        try:
            yield
        finally:
            self.writers -= 1

    def has_fresh(self, batch: BatchSettings) -> bool:
        """Whether this process alone has added a full batch since the last was read."""
        return self.fresh_rows >= batch.max_rows or self.fresh_bytes >= batch.max_bytes

    def batch_read(self) -> None:
        self.fresh_rows = self.fresh_bytes = 0

    def set_unreadable(self, why: str) -> None:
        self.unreadable = why

    def report(self, fault: str) -> None:
        self.last_fault = fault

    def tell(self, signal: Signal) -> None:
        for listener in self.listeners:
            listener(signal)

    def moved(self) -> None:
        """Called by the worker after it wrote the cursor."""
        self._moved.set()
        self._moved = asyncio.Event()

    async def until(self, reached: Callable[[Cursor], bool]) -> Cursor:
        """Waits, with no time limit, for the cursor to meet a condition, wherever the lane is worked."""
        while not reached(self.cursor.value):
            try:
                async with asyncio.timeout(_POLL_SECONDS):
                    await self._moved.wait()
            except TimeoutError:
                if not self.listeners and time.monotonic() - self._polled >= _POLL_SECONDS:
                    self._polled = time.monotonic()
                    await self.cursor.load()
        return self.cursor.value
