"""A lane: one tenant's table, with its two streams and its records."""

import asyncio
import contextlib
import time
from collections.abc import Callable, Iterator
from enum import StrEnum
from typing import Literal, NamedTuple

from sidecar import ranges
from sidecar.jetstream.api import JetStream
from sidecar.jetstream.errors import NoStorage, Refused
from sidecar.jetstream.state import Record, State
from sidecar.lanes.records import BacklogCheckpoint, Cursor, Lease, Letters, Losses, Orders
from sidecar.lanes.stream import Pool, Stream
from sidecar.model import LaneKey, Reason
from sidecar.settings.types import BatchSettings

_FIRST_POLL_SECONDS = 0.005
_POLL_SECONDS = 0.1
_REFUSAL_SECONDS = 60
FULL_SECONDS = 10.0
"""A lane counts as full for at least this long, since small writes may fit between the refused ones."""

Part = Literal["intake", "delivery"]


class Fault(NamedTuple):
    """An error from NATS."""

    message: str
    remedy: str = ""
    """Only a refusal has one. The other errors pass by themselves."""


class Signal(StrEnum):
    """A hint to whoever works a lane. One that is lost only costs time, since lanes are also swept."""

    ROWS = "rows"
    HURRY = "hurry"
    RETRY = "retry"
    """A statement is waiting for a lane that is backing off, so the next attempt should be made now."""
    CRAMPED = "cramped"
    """A request is waiting for the lane to deliver, and will be refused if it does not soon."""
    ORDERS = "orders"
    LETTERS = "letters"
    ROOM = "room"
    DAMAGE = "damage"


class Lane:
    """Other packages read its fields, and change only `writers`, `announced` and `unreadable` directly."""

    def __init__(
        self, jetstream: JetStream, state: State, namespace: str, replicas: int, key: LaneKey
    ) -> None:
        self.key = key
        self.rows = Stream(jetstream, state, namespace, replicas, key, Pool.QUEUE)
        self.dead = Stream(jetstream, state, namespace, replicas, key, Pool.DEAD_LETTERS)
        self.id = self.rows.id
        self.cursor = Record(state, f"lane.{self.id}.cursor", Cursor())
        self.orders = Record(state, f"lane.{self.id}.orders", Orders())
        self.letters = Record(state, f"lane.{self.id}.letters", Letters())
        self.lease = Record(state, f"lane.{self.id}.lease", Lease())
        self.checkpoint = Record(state, f"lane.{self.id}.tally", BacklogCheckpoint())
        self.listeners: list[Callable[[Signal], None]] = []
        """Those who work the lane in this process; empty if it is worked elsewhere."""
        self.fresh_rows = self.fresh_bytes = 0
        """What this process has added since the last batch was read."""
        self.unreadable = ""
        """Why this release cannot work the lane, if it cannot."""
        self.writers = 0
        """How many requests are storing rows here. While any is, the lane is not discarded."""
        self.announced = False
        """Another sidecar has spoken of it, so it exists even if we have not seen its streams."""
        self._faults: dict[Part, tuple[Fault, float]] = {}
        self._full_at = float("-inf")
        self._full_seq: int | None = None
        """Where the cursor stood when a write found no room, unless a later write was stored."""
        self._progress: tuple[object, float] = (None, 0)
        """The cursor's progress as last looked at, and when it was first seen so."""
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

    @property
    def has_own_backlog(self) -> bool:
        """Whether rows that this process has written are not delivered yet. It needs no look at NATS."""
        cursor = self.cursor.value
        done = cursor.seq if cursor.epoch == self.rows.epoch else 0
        return self.rows.appended_through > done

    @property
    def has_parked_rows(self) -> bool:
        """Whether parked rows are yet to come back into the stream, by what was last seen."""
        cursor, letters = self.cursor.value, self.letters.value
        are_returning = any(job.selection.reason == Reason.PARKED for job in letters.replays)
        return bool(cursor.parking) or letters.returned != cursor.healed or are_returning

    @property
    def has_parked(self) -> bool:
        """Whether it may ever have parked rows. The cursor's total of dead letters leaves those out."""
        cursor = self.cursor.value
        return bool(cursor.parking) or cursor.dead_rows != cursor.dead_lettered_total

    @property
    def full(self) -> bool:
        """Whether this process refuses its writers for lack of room."""
        return self._full_seq == self.cursor.value.seq or time.monotonic() - self._full_at < FULL_SECONDS

    @property
    def unavailable(self) -> bool:
        return self.rows.unavailable or self.dead.unavailable

    @property
    def exists(self) -> bool:
        """It has a stream, or something to tell about why it has none."""
        cursor, refused = self.cursor.value, (fault := self.fault) and fault.remedy
        has_stream = self.rows.info or self.dead.info or self.unavailable
        return bool(has_stream or self.open_losses or self.checkpoint.value.covers(cursor) or refused)

    @property
    def losses(self) -> tuple[Losses, Losses]:
        return self.cursor.value.lost, self.letters.value.lost

    @property
    def open_losses(self) -> list[Losses]:
        """Those of `losses` that have grown since the operator last acknowledged them."""
        pairs = zip(self.losses, self.orders.value.acknowledged, strict=True)
        return [losses for losses, seen in pairs if losses.events and losses.at != seen]

    def known_end(self, cursor: Cursor) -> int:
        """The highest sequence that the stream of rows is known to have had."""
        checkpoint = self.checkpoint.value
        counted = checkpoint.through if checkpoint.covers(cursor) else 0
        return max(cursor.intent.last if cursor.intent else cursor.seq, counted)

    def has_uncounted_loss(self, cursor: Cursor) -> bool:
        """Whether the stream of rows, as last seen, lacks something that is not counted as lost yet."""
        if not cursor.epoch or cursor.retiring or self.rows.unavailable:
            return False
        if not (info := self.rows.info) or cursor.epoch != self.rows.epoch:
            return True
        state = info.state
        due = ranges.span(min(cursor.seq + 1, max(1, state.first_seq)), state.last_seq + 1)
        return state.last_seq < self.known_end(cursor) or state.messages < ranges.count(
            ranges.minus(due, cursor.gaps)
        )

    @property
    def fault(self) -> Fault | None:
        """A recent refusal, or else what delivery in this process has met since its last progress."""
        for fault, at in self._faults.values():
            if fault.remedy and time.monotonic() - at < _REFUSAL_SECONDS:
                return fault
        return Fault(self._faults["delivery"][0].message) if "delivery" in self._faults else None

    def stalled_seconds(self) -> float:
        """How long rows have waited with no progress, whoever works the lane and whatever the cause."""
        cursor, now = self.cursor.value, time.monotonic()
        if self._progress[0] != cursor.progress:
            self._progress = (cursor.progress, now)
        if not (self.rows.info and self.has_backlog):
            return 0
        # The stored time serves a sidecar that has just started, and our own if a clock has stepped back.
        stored = time.time() - cursor.progressed_at if cursor.progressed_at or not cursor.epoch else 0
        return min(self.rows.info.oldest_seconds, max(stored, now - self._progress[1]))

    def stream(self, pool: Pool) -> Stream:
        return self.rows if pool is Pool.QUEUE else self.dead

    @contextlib.contextmanager
    def worked_by(self, *listeners: Callable[[Signal], None]) -> Iterator[None]:
        self.listeners = list(listeners)
        try:
            yield
        finally:
            self.listeners = []

    def has_fresh(self, batch: BatchSettings) -> bool:
        """Whether this process alone has added a full batch since the last was read."""
        return self.fresh_rows >= batch.max_rows or self.fresh_bytes >= batch.max_bytes

    def batch_read(self) -> None:
        self.fresh_rows = self.fresh_bytes = 0

    def failed(self, part: Part, error: Exception) -> None:
        if isinstance(error, Refused):
            fault = Fault(error.cause, error.remedy)
        elif isinstance(error, NoStorage):
            fault = Fault(str(error), "give NATS more storage; `sidecar check` compares it with the budgets")
        else:
            fault = Fault(str(error))
        self._faults[part] = (fault, time.monotonic())

    def succeeded(self, part: Part) -> None:
        self._faults.pop(part, None)
        if part == "intake":
            self._full_seq = None

    def found_full(self) -> None:
        self._full_at = time.monotonic()
        self._full_seq = self.cursor.value.seq if self.has_backlog else None

    def tell(self, signal: Signal) -> None:
        for listener in self.listeners:
            listener(signal)

    def moved(self) -> None:
        """Called by the worker after it wrote the cursor."""
        self._moved.set()
        self._moved = asyncio.Event()

    async def until(self, reached: Callable[[Cursor], bool]) -> Cursor:
        """Waits, with no time limit, for the cursor to meet a condition, wherever the lane is worked."""
        pause = _POLL_SECONDS if self.listeners else _FIRST_POLL_SECONDS
        while not reached(self.cursor.value):
            try:
                async with asyncio.timeout(pause):
                    await self._moved.wait()
            except TimeoutError:
                if not self.listeners and time.monotonic() - self._polled >= pause:
                    self._polled = time.monotonic()
                    await self.cursor.load()
                pause = min(1.5 * pause, _POLL_SECONDS)
        return self.cursor.value
