"""A lane's worker. `_deliver` holds the four steps, and `state.next_action` decides when to take them."""

import asyncio
import contextlib
import time

from sidecar.delivery.batch import Batch
from sidecar.delivery.context import LaneContext
from sidecar.delivery.errors import Interrupted, NoRoom, Stuck
from sidecar.delivery.lookups import LookupBarrier
from sidecar.delivery.order import choose_order, keeps_order_while_failing
from sidecar.delivery.reader import BatchReader
from sidecar.delivery.recovery import Recovery
from sidecar.delivery.sender import send_batch
from sidecar.delivery.servers import turn
from sidecar.delivery.state import (
    Deliver,
    Retry,
    SetAside,
    SetParking,
    SetPaused,
    Situation,
    Sleep,
    next_action,
)
from sidecar.formats.compression import compress
from sidecar.jetstream.errors import Conflict, Full, NatsAway, Refused, UnknownFormat
from sidecar.lanes import transitions
from sidecar.lanes.chunk import Cause, Chunk, Header
from sidecar.lanes.lane import Signal
from sidecar.logs import Throttle
from sidecar.model import Failure, Kind, Reason, Shape, own_fault
from sidecar.tasks import wait_for_event

_TICK_SECONDS = 0.25


class Worker:
    def __init__(self, context: LaneContext) -> None:
        self._context = context
        self._lane, self._cursor, self._state = context.lane, context.cursor, context.state
        self._wake = asyncio.Event()
        self._skip_the_line = asyncio.Event()
        self._sleeping: Sleep | None = None
        self._rows_came: float | None = None
        """When the first rows came since NATS was last asked, by the monotonic clock."""
        self._must_ask = True
        """Something other than rows may have changed since then."""
        self._recovery = Recovery(context, self._wake.set)
        self._reader = BatchReader(context)
        self._lookups = LookupBarrier(context)
        self._complaints = Throttle(60)

    @property
    def resting(self) -> bool:
        """Whether it has nothing that it could deliver now."""
        return self._sleeping is not None and not self._wake.is_set()

    async def run(self) -> None:
        """Works the lane until `retire`. Raises `UnknownFormat` if this release cannot."""
        try:
            while not self._state.retiring:
                try:
                    await self._work()
                except (Conflict, NatsAway) as error:
                    self._lane.failed("delivery", error)
                    if isinstance(error, Refused) and self._complaints.allows(error.code):
                        self._context.log.error("NATS refuses what delivery needs", error=str(error))
                    await self._reader.forget()
                    await asyncio.sleep(0.25)
        finally:
            await self._reader.forget()
            await self._cursor.close()

    async def _work(self) -> None:
        await self._cursor.load()
        self._context.ids.unload()
        self._state.orders_changed = self._must_ask = True
        while not self._state.retiring:
            try:
                await self._step()
            except Stuck as stuck:
                await self._recovery.back_off(stuck)
            except Interrupted:
                await self._cursor.flush()
            except (Conflict, NatsAway, UnknownFormat):
                raise
            except Exception as error:
                await self._survive(error)
        await self._cursor.purged()

    async def _step(self) -> None:
        now = await self._look()
        match action := next_action(self._state, self._cursor.value, now):
            case Deliver():
                await self._deliver_in_turn()
            case Retry():
                await self._recovery.probe()
                await (self._recovery.end() if now.due_in is None else self._deliver_in_turn())
            case SetAside(cause):
                await self._set_aside(cause)
            case SetPaused(paused):
                await self._set_paused(paused)
            case SetParking(parking):
                await self._recovery.set_parking(parking)
            case Sleep():
                await self._sleep(action)

    async def _deliver(self, set_aside: Cause | None = None) -> None:
        """With `set_aside`, the rows become dead letters for that cause instead of being inserted."""
        cursor = self._cursor
        # A hurry that is newer than the batch, or than the last look, can be for rows that the batch lacks.
        self._state.hurry &= self._must_ask or bool(cursor.value.intent)
        # 1. Read from the cursor: the intent's range if there is one, else up to the batch limits.
        async with self._reader.batch() as batch:
            if not await self._is_sendable(batch):
                return
            # 2. Record the intent. It is saved together with the first attempt, before that is sent.
            if not cursor.value.intent:
                in_order = await choose_order(self._context, batch, asks=not set_aside)
                cursor.note(transitions.batch_opened, batch.new_intent(in_order))
            if cursor.intent.in_order:
                batch.regroup(cursor.intent.in_order)
            # 3. Insert, one statement after another.
            await send_batch(self._context, batch, self._lookups, set_aside)
        # A half-written batch that became a letter does not show that its view works again.
        trouble = cursor.value.trouble
        if not set_aside and not (trouble and trouble.not_before):
            self._context.end_trouble()
        # 4. Commit the cursor, and purge behind it.
        await self._commit(batch)

    async def _is_sendable(self, batch: Batch) -> bool:
        cursor = self._cursor.value
        if cursor.intent and batch.digest != cursor.intent.digest:
            await self._cursor.batch_changed()
            return False
        if not batch.chunks:
            await self._close_torn_write()
        return bool(batch.chunks)

    async def _commit(self, batch: Batch) -> None:
        shared, tenant = self._context.shared, self._context.tenant
        await self._cursor.commit(batch.end, more_waits=batch.is_cut)
        if batch.rows:
            shared.metrics.delivery_seconds.labels(tenant.name).observe(max(0, time.time() - batch.oldest))

    async def _look(self) -> Situation:
        """Takes up new settings and orders, and asks NATS what waits."""
        context, state = self._context, self._state
        self._wake.clear()
        context.take_settings()
        if state.orders_changed:
            state.orders_changed = False
            state.take_orders(await self._lane.orders.load())
        running = context.shared.plugins.running
        state.verdicts = {name: verdict for name, verdict in state.verdicts.items() if name in running}
        due_in = self._due_by_signals()
        if due_in == 0 or not self._can_go_by_signals():
            due_in = await self._due_in()
        table = context.table
        keeps_order = bool(self._cursor.value.trouble) and await keeps_order_while_failing(context)
        return Situation(
            due_in, table.dead_letters.enabled, time.time(), time.monotonic(), bool(table.dedupe), keeps_order
        )

    def _can_go_by_signals(self) -> bool:
        """Whether all that NATS last showed is delivered, so that only rows that came since can be due.

        That saves two of a small batch's three looks. Rows whose signal was lost are found by the sweep.
        """
        cursor, state, lane = self._cursor.value, self._state, self._lane
        pressed = state.hurry or state.draining or lane.has_fresh(self._context.table.batch)
        unusual = self._must_ask or cursor.intent or cursor.trouble or cursor.parking or lane.has_backlog
        return not (pressed or unusual)

    def _due_by_signals(self) -> float | None:
        if self._rows_came is None:
            return None
        return self._until_due(time.monotonic() - self._rows_came)

    async def _due_in(self) -> float | None:
        self._rows_came, self._must_ask = None, False
        hurried, info = self._state.hurry, await self._cursor.reconcile()
        cursor, limits = self._cursor.value, self._context.table.batch
        if not info or not (cursor.intent or (info.state.messages and info.state.last_seq > cursor.seq)):
            self._state.hurry &= not hurried  # one that came during the look may be for rows that it missed
            return None
        full = self._lane.has_fresh(limits) or info.state.bytes >= limits.max_bytes
        return 0 if full else self._until_due(info.oldest_seconds)

    def _until_due(self, waited: float) -> float:
        """A little less than is left of `max_wait`, so that tables come due together and share a look."""
        max_wait, now = self._context.table.batch.max_wait, time.monotonic()
        if max_wait < 4 * _TICK_SECONDS:
            return max(0, max_wait - waited)
        return max(0, (now + max_wait - waited) // _TICK_SECONDS * _TICK_SECONDS - now)

    async def _deliver_in_turn(self) -> None:
        connections = self._context.shared.resources.connections(self._context.tenant.client)
        async with turn(connections, self._lane.key, self._skip_the_line) as waited:
            if not waited or await self._due_in() is not None:  # which also sees the rows that came meanwhile
                await self._recovery.check_server()
                await self._deliver()

    async def _set_aside(self, cause: Cause) -> None:
        try:
            await self._deliver(cause)
        except NoRoom:
            self._state.no_room = True
            await self._cursor.flush()
            self._context.log.debug("rows stay in the lane: the dead letters are full")
        except Stuck as stuck:  # bodies that are partly delivered have to be read by ClickHouse first
            await self._recovery.back_off(stuck)
            await self._sleep(Sleep(max(0, self._state.retry_at - time.monotonic())))
        if cause.reason == Reason.SKIPPED and not self._cursor.value.intent:
            self._state.retry_now(forced=True)

    async def _set_paused(self, paused: bool) -> None:
        await self._cursor.save(transitions.pause_changed, paused)
        self._state.retry_now()
        self._context.log.info("delivery is paused" if paused else "delivery is no longer paused")
        if paused:
            await self._context.budget.trim(self._lane.rows, delivering=False)

    async def _close_torn_write(self) -> None:
        """Adds an empty chunk, which the cursor can move to. It cannot land within a write under way."""
        context, stream = self._context, self._lane.rows
        write = stream.encode(Chunk(Header(shape=Shape(), rows=0, size=0, at=time.time()), compress(b"")))
        with contextlib.suppress(Full, NatsAway):
            await context.budget.overdraw(stream, write.size, context.tenant.settings.queue)
            await stream.append(write)
        await self._sleep(Sleep(1))

    async def _survive(self, error: Exception) -> None:
        """A fault of our own is met like any unknown one: the rows are kept, and status says so."""
        if self._complaints.allows(type(error).__name__):
            self._context.log.error("delivery met a fault, and will try again", exc_info=error)
        await self._recovery.back_off(Stuck(Failure(Kind.TABLE, 0, own_fault(error))))
        # Or a skip that meets the fault would be tried again at once, over and over.
        await self._sleep(Sleep(max(0, self._state.retry_at - time.monotonic())))

    async def _sleep(self, sleep: Sleep) -> None:
        await self._reader.forget()
        await self._cursor.purged()
        if not (sleep.until_rows and self._rows_came):
            self._sleeping = sleep
            await wait_for_event(self._wake, sleep.seconds)
            self._sleeping = None

    def hear(self, signal: Signal) -> None:
        cursor, sleep = self._cursor.value, self._sleeping
        self._state.hear(signal, cursor)
        if signal is Signal.RETRY:
            self._context.tenant.health.retry_at = 0
            self._state.retry_now()
        if signal is Signal.CRAMPED:
            self._skip_the_line.set()
        if signal is Signal.ROWS:
            self._rows_came = self._rows_came or time.monotonic()
            healthy = not (cursor.trouble or cursor.paused)
            if (sleep and sleep.until_rows) or (healthy and self._lane.has_fresh(self._context.table.batch)):
                self._wake.set()
        elif signal is not Signal.LETTERS:
            self._must_ask = True
            self._wake.set()

    def retry(self) -> None:
        """Ends a backoff, as after a change of the settings."""
        self._state.retry_now()
        self._wake.set()

    def drain(self) -> None:
        """From now on no batch waits to fill, and a failing lane gets one more try."""
        self._state.draining = True
        self.retry()

    def retire(self) -> None:
        """Makes `run` return once no insert is under way."""
        self._state.retiring = True
        self._wake.set()
