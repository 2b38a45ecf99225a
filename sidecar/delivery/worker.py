"""A lane's worker: read from the cursor, record the intent, insert, commit."""

import asyncio
import contextlib
import time

from sidecar.delivery.batch import Batch
from sidecar.delivery.context import Interrupted, LaneContext, Stuck, own_fault
from sidecar.delivery.diverter import Diverter
from sidecar.delivery.reader import Reader
from sidecar.delivery.recovery import Recovery
from sidecar.delivery.remainder import Remainder
from sidecar.delivery.sender import Sender
from sidecar.formats.compression import compress
from sidecar.logs import Throttle
from sidecar.model import Failure, Kind, Reason, Shape
from sidecar.queue.chunk import Cause, Chunk, Header
from sidecar.queue.errors import Conflict, Full, NatsAway, TooLarge, UnknownFormat
from sidecar.queue.lane import Signal
from sidecar.queue.records import Intent, Orders
from sidecar.queue.stream import Pool
from sidecar.queue.writer import note_keys
from sidecar.tasks import wait_for_event

_OUTCOME_SECONDS = 60


class Worker:
    def __init__(self, context: LaneContext) -> None:
        self.resting = False
        """It has nothing that it could deliver now."""
        self._context = context
        self._lane = context.lane
        self._progress = context.progress
        self._wake = asyncio.Event()
        self._go = asyncio.Event()
        self._recovery = Recovery(context, self._wake.set)
        self._reader = Reader(context)
        self._diverter = Diverter(context)
        self._complaints = Throttle(60)
        self._orders = Orders()
        self._nudges: int | None = None
        self._wants_rows = True
        self._hurry = self._draining = self._no_room = False

    async def run(self) -> None:
        """Works the lane until `retire`. Raises `UnknownFormat` if this release cannot."""
        try:
            await self._work()
            with contextlib.suppress(NatsAway):
                await self._progress.purge()
        finally:
            await self._reader.forget()

    async def _work(self) -> None:
        loaded = False
        while not self._context.retiring:
            try:
                if not loaded:
                    await self._progress.load()
                    loaded = self._context.orders_changed = True
                try:
                    await self._turn()
                except Stuck as stuck:
                    self._no_room = False
                    await self._recovery.back_off(stuck)
                except Interrupted:
                    await self._progress.save()
                except (Conflict, NatsAway, UnknownFormat):
                    raise
                except Exception as error:
                    await self._survive(error)
            except (Conflict, NatsAway):
                loaded = False
                await self._reader.forget()
                await asyncio.sleep(0.25)

    async def _deliver_in_turn(self) -> None:
        async with self._context.shared.gate(self._context.tenant.client).turns.take(self._go) as waited:
            if not waited or await self._due_in() is not None:  # which also sees the rows that came meanwhile
                await self._recovery.check_server()
                await self._deliver()

    async def _deliver(self, dump: Cause | None = None) -> None:
        context, progress = self._context, self._progress
        intent = progress.cursor.intent
        self._hurry = False
        self._lane.fresh_rows = self._lane.fresh_bytes = 0
        async with self._reader.batch() as batch:
            self._hurry |= batch.is_cut
            if intent and batch.digest != intent.digest:
                return await progress.start_again(
                    "the chunks of the open batch have changed", progress.cursor.seq
                )
            if not batch.chunks:
                return await self._close_torn_write()
            if not intent:  # it is saved before anything is sent
                progress.note(intent=Intent(batch.last, batch.digest, batch.stored_bytes))
            for statement in batch.statements[progress.intent.done :]:
                async with contextlib.AsyncExitStack() as memory:
                    await Sender(context, Remainder(context, self._diverter, statement, memory)).send(dump)
                progress.note_intent(done=progress.intent.done + 1, search=None, doubt=None)
        if not dump:
            context.end_trouble()
        return await self._commit(batch)

    async def _commit(self, batch: Batch) -> None:
        context, cursor, now = self._context, self._progress.cursor, time.time()
        window = context.tenant.settings.queue.idempotency_window
        await note_keys(
            context.shared.namespace, self._lane, batch.last, {k: at + window for k, at in batch.keys.items()}
        )
        old = [o for o in cursor.outcomes if o.at < now - _OUTCOME_SECONDS and o.seq <= cursor.seq]
        await self._progress.save(
            seq=batch.last,
            mark=batch.mark,
            intent=None,
            replayed=batch.replayed,
            outcomes=tuple(outcome for outcome in cursor.outcomes if outcome not in old),
            forgotten=max([cursor.forgotten, *(outcome.seq for outcome in old)]),
        )
        self._progress.owes_purge = True
        if not self._reader.is_ahead:  # in a backlog, it is done during the next insert
            await self._progress.purge()
        if batch.rows:
            context.shared.metrics.delivery_seconds.labels(context.tenant.name).observe(
                max(0, now - batch.oldest)
            )

    async def _close_torn_write(self) -> None:
        """Adds an empty chunk, which the cursor can move to. It cannot land within a write under way."""
        context, stream = self._context, self._lane.rows
        write = stream.encode(Chunk(Header(shape=Shape(), rows=0, size=0, at=time.time()), compress(b"")))
        budget = context.shared.namespace.budget(context.tenant.name, Pool.QUEUE)
        with contextlib.suppress(Full, NatsAway):
            await budget.overdraw(stream, write.size, context.tenant.settings.queue)
            await stream.append(write)
        await self._rest(1)

    async def _survive(self, error: Exception) -> None:
        """A fault of our own is met like any unknown one: the rows are kept, and status says so."""
        if self._complaints.allows(type(error).__name__):
            self._context.log.error("delivery met a fault, and will try again", exc_info=error)
        await self._recovery.back_off(Stuck(Failure(Kind.TABLE, 0, own_fault(error))))
        self._wants_rows = False
        await self._rest(self._recovery.seconds_left)  # or a skip that meets the fault would spin

    async def _turn(self) -> None:
        """Does the one thing that is due, or rests until something may be."""
        self._context.take_settings()
        if await self._is_paused():
            self._wants_rows = False
            return await self._rest(None)
        cursor = self._progress.cursor
        if cursor.place == self._orders.skip and not self._no_room and await self._due_in() is not None:
            return await self._skip()
        failing = bool(cursor.trouble or cursor.parking)
        if failing and (left := self._recovery.seconds_left):
            return await self._park_or_rest(left)
        if failing:
            await self._recovery.probe()
        due = await self._due_in()
        if due == 0 or (failing and due):
            return await self._deliver_in_turn()
        if self._progress.cursor.trouble:
            self._context.end_trouble()
            await self._progress.save()
        return await self._rest(due)

    async def _due_in(self) -> float | None:
        """Seconds until the next batch should go; None if nothing waits."""
        self._wants_rows = True
        info = await self._progress.reconcile()
        cursor, limits = self._progress.cursor, self._context.table.batch
        if not info or not (cursor.intent or (info.state.messages and info.state.last_seq > cursor.seq)):
            self._hurry = False
            return None
        self._wants_rows = False
        if (
            cursor.intent
            or self._hurry
            or self._draining
            or self._is_full()
            or info.state.bytes >= limits.max_bytes
        ):
            return 0
        return max(0, limits.max_wait - info.oldest_seconds)

    def _is_full(self) -> bool:
        limits = self._context.table.batch
        return self._lane.fresh_rows >= limits.max_rows or self._lane.fresh_bytes >= limits.max_bytes

    async def _park_or_rest(self, left: float) -> None:
        cause = await self._recovery.parking_cause()
        self._wants_rows = False
        due = await self._due_in() if cause and not self._no_room else None
        if cause and due == 0:
            return await self._dump(cause)
        return await self._rest(min(left, due or left))

    async def _skip(self) -> None:
        trouble = self._progress.cursor.trouble
        code, error = (trouble.code, trouble.message) if trouble else (0, "")
        if self._progress.cursor.place == self._orders.skip:  # or it has just started again
            await self._dump(Cause(Reason.SKIPPED, code, error))
        if not self._progress.cursor.intent:
            self._recovery.retry_soon(even_if_costly=True)

    async def _dump(self, cause: Cause) -> None:
        try:
            await self._deliver(cause)
        except (Full, TooLarge) as error:
            self._no_room = True
            await self._progress.save()
            self._context.log.debug(
                "rows stay in the lane, since the dead letters are full", error=str(error)
            )

    async def _is_paused(self) -> bool:
        if self._context.orders_changed:
            self._context.orders_changed = False
            self._orders = await self._lane.orders.load()
            if self._nudges is not None and self._nudges != self._orders.nudges:
                self._recovery.retry_soon(even_if_costly=True)
            self._nudges = self._orders.nudges
        paused = self._orders.paused
        if paused != self._progress.cursor.paused:
            # A pause is no part of a failure: the clock that leads to parking starts again after it.
            await self._progress.save(paused=paused, trouble=None)
            self._recovery.retry_soon()
            self._context.log.info("delivery is paused" if paused else "delivery is no longer paused")
            if paused:
                budget = self._context.shared.namespace.budget(self._context.tenant.name, Pool.QUEUE)
                await budget.trim(self._lane.rows, delivering=False)
        return paused

    async def _rest(self, seconds: float | None) -> None:
        await self._reader.forget()
        await self._progress.purge()
        self.resting = not self._wake.is_set()
        await wait_for_event(self._wake, seconds)
        self.resting = False

    def hear(self, signal: Signal) -> None:
        trouble = self._progress.cursor.trouble
        if signal is Signal.ROWS and not (self._wants_rows or (not trouble and self._is_full())):
            return
        if signal is Signal.LETTERS:
            return
        if signal is Signal.ROOM:
            self._no_room = False
            if trouble and trouble.needs_room:
                self._recovery.retry_soon()
        if signal is Signal.CRAMPED:
            self._go.set()
        self._hurry |= signal in (Signal.HURRY, Signal.CRAMPED)
        self._context.orders_changed |= signal is Signal.ORDERS
        self.rouse()

    def rouse(self, *, retry: bool = False) -> None:
        if retry:
            self._recovery.retry_soon()
        self.resting = False
        self._wake.set()

    def drain(self) -> None:
        """From now on no batch waits to fill, and a failing lane gets one more try."""
        self._draining = True
        self.rouse(retry=True)

    def retire(self) -> None:
        """Makes `run` return once no insert is under way."""
        self._context.retiring = True
        self.rouse()
