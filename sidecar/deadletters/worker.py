"""Looks after one lane's dead letters while this sidecar holds its lease."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable

import structlog
from msgspec.structs import replace

from sidecar import backoff, ranges
from sidecar.deadletters import dropping
from sidecar.deadletters.handover import Handover
from sidecar.deadletters.replay import Replayer, parked_by
from sidecar.deadletters.service import DeadLetterService
from sidecar.deadletters.stream import DeadLetterStream, leaving_out
from sidecar.jetstream.errors import Conflict, Full, NatsAway, UnknownFormat
from sidecar.lanes import budget as budgets
from sidecar.lanes.lane import Lane, Signal
from sidecar.lanes.records import HandoverCursor, Letters
from sidecar.lanes.stream import Pool
from sidecar.model import DeadLetter, UserError, own_fault
from sidecar.plugin_host.calls import PluginFailed
from sidecar.tasks import Tasks, wait_for_event

log = structlog.get_logger()

_REPLAY = "<replay>"
_TIDY = "<tidy>"
_AUDIT = "<audit>"
_INDEX = "<index>"
_STORE_PATIENCE_SECONDS = 2
_FORESEEN = (PluginFailed, NatsAway, Conflict, Full, UserError)


class DeadLetterWorker:
    """Each plugin's hand-over has a task of its own, as has replaying, so that none waits for another."""

    def __init__(self, service: DeadLetterService, lane: Lane) -> None:
        self.service = service
        self.lane = lane
        self._stream = DeadLetterStream(lane)
        self._wake = asyncio.Event()
        self._tasks = Tasks()
        self._jobs: dict[str, asyncio.Task[None]] = {}
        self._again: set[str] = set()
        self._failing: set[str] = set()

    def hear(self, signal: Signal) -> None:
        if signal is Signal.LETTERS:
            self._wake.set()

    async def run(self) -> None:
        lane, plugins = self.lane, self.service.plugins
        replayer = Replayer(self.service, self._stream)
        if lane.dead.held and lane.has_parked and not lane.letters.value.first_parked:
            self._start(_INDEX, self._stream.note_parked)  # which release 0.2.0 did not record
        try:
            while True:
                letters = lane.letters.value
                if letters.replays or letters.returned != lane.cursor.value.healed:
                    self._start(_REPLAY, replayer.step, replayer.note_error)
                if lane.dead.held:
                    for name, plugin in plugins.running.items():
                        if "on_dead_letter" in plugin.hooks:
                            self._start(name, functools.partial(self._hand_over, name))
                    self._start(_TIDY, self._tidy)
                if lane.dead.held or self._stream.is_short:
                    self._start(_AUDIT, self._stream.audit)
                await wait_for_event(self._wake, None)
                with contextlib.suppress(NatsAway, UnknownFormat):
                    await self._stream.state()
        finally:
            await self._tasks.stop()

    async def make_room(self, size: int, *, parking: bool) -> None:
        """Raises `Full` or `TooLarge` unless the dead-letter stream then exists and can take `size` bytes."""
        lane, namespace = self.lane, self.service.namespace
        if lane.dead.info and lane.dead.held + size <= lane.dead.info.max_bytes:
            return
        budget = namespace.budget(lane.key.tenant, Pool.DEAD_LETTERS)

        async def grow() -> None:
            # The budget's last tenth is for tables with few dead letters, so that a flood stops no other's.
            modest = not parking and lane.dead.held + size <= budget.ledger.value.budget // 50
            settings = self.service.tenants.by_name[lane.key.tenant].settings.queue
            await budget.grow(lane.dead, size, settings, delivering=modest)

        with contextlib.suppress(Full):
            await grow()
            return
        await self._wait_for_store()
        await self._stop_waiting_for_observers()
        await namespace.reclaim(lane.key.tenant, Pool.DEAD_LETTERS)
        try:
            await grow()
            return
        except Full:
            if parking or self.service.tenants.table(lane.key).dead_letters.when_full != "drop_oldest":
                raise
            excess = lane.dead.held + size - budgets.allowed(budget.ledger.value, lane.id, delivering=False)
            if (drop := await dropping.choose(self._stream, excess)).freed < excess:
                raise
        await dropping.carry_out(drop, self.service.metrics, self.service.plugins.observers)
        await grow()

    async def find_parked(self, letter_id: str = "", after: str = "", limit: int = 1) -> list[DeadLetter]:
        """The one with this id, or the first few after a position, or else the first few of all.

        Raises `PluginFailed` if a store that may have them does not answer.
        """
        parked = parked_by(self.lane, await self._stream.state())
        ids = frozenset([letter_id]) if letter_id else None
        found = await self.service.page(
            self.lane, replace(parked, ids=ids, after=after or parked.after), limit, 1 << 20
        )
        if after and not found:
            return await self.find_parked(letter_id, "", limit)
        return found

    async def _hand_over(self, name: str) -> bool:
        plugin = self.service.plugins.running.get(name)
        if not (plugin and "on_dead_letter" in plugin.hooks and await Handover(self._stream, plugin).step()):
            return False
        await self._tidy()
        return True

    async def _tidy(self) -> None:
        if await self._stream.tidy(self.service.plugins.observers):
            self.lane.tell(Signal.ROOM)

    async def _wait_for_store(self) -> None:
        """Waits briefly for a hand-over to the store that is under way, since that frees room in NATS."""
        store = self.service.plugins.store
        if store and store.plugin.name not in self._failing and (job := self._jobs.get(store.plugin.name)):
            await asyncio.wait([job], timeout=_STORE_PATIENCE_SECONDS)

    async def _stop_waiting_for_observers(self) -> None:
        """Letters that have gone, or that the store has, wait for other plugins only while there is room."""
        names, missed = self.service.plugins.observers, dict[str, int]()
        await self._stream.state()
        async with self._stream.chunks(0) as chunks:
            oldest = await anext(chunks, None)

        def pass_over(state: Letters) -> Letters:
            missed.clear()
            moved = {}
            for name in names:
                cursor = state.observers.get(name, HandoverCursor())
                if oldest and cursor.seq < state.store.seq:
                    first = max(cursor.ordinal, oldest.chunk.header.ordinal)
                    unseen = ranges.span(first, state.store.ordinal)
                    missed[name] = ranges.count(ranges.minus(unseen, state.gone))
                    moved[name] = HandoverCursor(state.store.seq, state.store.ordinal)
                else:
                    moved[name] = leaving_out(cursor, state.gone)
            return replace(state, observers=state.observers | moved)

        if oldest:
            await self._stream.change(pass_over)
            await self._stream.tidy(names)
        for name, rows in missed.items():
            self.service.metrics.plugin_letters_missed.labels(name).inc(rows)
            log.warning(
                "dead letters left NATS before a plugin had them",
                plugin=name,
                table=self.lane.labels[1],
                rows=rows,
            )

    def _start(
        self,
        name: str,
        step: Callable[[], Awaitable[bool | None]],
        report: Callable[[str], Awaitable[None]] | None = None,
    ) -> None:
        """Runs `step` again for as long as it returns True, and backs off while it fails."""

        async def job() -> None:
            attempts = 0
            while name in self._again:
                self._again.discard(name)
                try:
                    while await step():
                        attempts = 0
                        self._failing.discard(name)
                except Exception as error:
                    if not isinstance(error, _FORESEEN) and not attempts:
                        log.exception("a job met a fault", job=name, table=self.lane.labels[1])
                    attempts += 1
                    self._again.add(name)
                    self._failing.add(name)
                    if report and not isinstance(error, NatsAway | Conflict):
                        with contextlib.suppress(NatsAway):
                            await report(str(error) if isinstance(error, _FORESEEN) else own_fault(error))
                    await asyncio.sleep(backoff.delay(self.service.tenants.settings.backoff, attempts))

        self._again.add(name)
        if name not in self._jobs or self._jobs[name].done():
            self._jobs[name] = self._tasks.spawn(job(), f"{name} of {self.lane.key.table}")
