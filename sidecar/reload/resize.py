"""Changes of a budget: what each would do, whether the plugins let it, and applying it."""

import contextlib
from collections.abc import AsyncIterator
from dataclasses import dataclass

from msgspec.structs import replace

from sidecar import ranges
from sidecar.deadletters import dropping
from sidecar.deadletters.stream import DeadLetterStream
from sidecar.jetstream.errors import UnknownFormat
from sidecar.lanes.budget import floor
from sidecar.lanes.lane import Signal
from sidecar.lanes.namespace import Namespace
from sidecar.lanes.stream import Pool
from sidecar.metrics import Metrics
from sidecar.plugin import Allow, Defer, Resize, ResizeVerdict
from sidecar.plugin_host.plugins import Plugins
from sidecar.settings.types import Settings
from sidecar.units import Size


@dataclass(frozen=True)
class Decision:
    event: Resize
    verdict: ResizeVerdict
    drops: tuple[dropping.Drop, ...] = ()

    @property
    def subject(self) -> str:
        event = self.event
        return (
            f"{event.budget}.max_bytes of tenant {event.tenant}, from {Size(event.old)} to {Size(event.new)}"
        )


def judge(event: Resize, verdict: ResizeVerdict | None) -> ResizeVerdict:
    """With no plugin answering, a change that would delete is deferred."""
    if verdict:
        return verdict
    return Defer(f"it would delete {event.would_delete} dead letters") if event.would_delete else Allow()


class Resizer:
    """The budgets in force are the namespace's. A sidecar proposes its own only at start and reload."""

    def __init__(self, namespace: Namespace, metrics: Metrics) -> None:
        self._namespace = namespace
        self._metrics = metrics
        self._had: dict[tuple[str, Pool], int] = {}
        """By tenant and pool: the last budget from this sidecar's own settings that was in force."""

    async def decide(
        self, settings: Settings, plugins: Plugins, *, dry_run: bool = False, only_deferred: bool = False
    ) -> list[Decision]:
        """Asks the plugins about each budget that differs from `settings`. It changes nothing."""
        decisions = []
        changes = [change async for change in self._changes(settings, only_deferred)]
        if changes:
            await self._namespace.refresh_lanes()
        for tenant, pool, old, new in changes:
            shrinks = pool is Pool.DEAD_LETTERS and new < old
            drops = await self._drops(settings, tenant, new) if shrinks else ()
            event = Resize(
                tenant=tenant,
                budget="queue" if pool is Pool.QUEUE else "dead_letters",
                old=old,
                new=new,
                held=self._namespace.held(tenant, pool),
                would_delete=sum(drop.rows for drop in drops),
                dry_run=dry_run,
            )
            # Plugins are not asked about a tenant's first budget, nor when a deferred change is withdrawn.
            verdict = None if old in (0, new) else await plugins.before_resize(event)
            decisions.append(Decision(event, judge(event, verdict), drops))
        return decisions

    async def apply(self, decision: Decision, plugins: Plugins) -> int:
        """Returns how many dead-lettered rows it deleted."""
        event, pool = decision.event, Pool(decision.event.budget)
        budget = self._namespace.budget(event.tenant, pool)
        if not isinstance(decision.verdict, Allow):
            wanted = event.new if isinstance(decision.verdict, Defer) else 0
            await budget.ledger.update(lambda ledger: replace(ledger, wanted=wanted))
            return 0
        await budget.ledger.update(lambda ledger: replace(ledger, budget=event.new, wanted=0))
        self._had[event.tenant, pool] = event.new
        deleted = 0
        for drop in decision.drops:
            deleted += await dropping.carry_out(drop, self._metrics, plugins.observers)
        for lane in self._namespace.existing(event.tenant):
            stream = lane.stream(pool)
            if event.new < event.old and stream.info and stream.info.max_bytes > floor(event.new):
                with contextlib.suppress(UnknownFormat):
                    await budget.trim(stream, delivering=lane.delivering, now=True)
            if stream.held and pool is Pool.DEAD_LETTERS:
                self._namespace.signal(lane, Signal.ROOM)
        return deleted

    async def _changes(
        self, settings: Settings, only_deferred: bool
    ) -> AsyncIterator[tuple[str, Pool, int, int]]:
        """Tenant, pool, the budget in force and the one in `settings`."""
        for name, tenant in settings.tenants.items():
            budgets = {Pool.QUEUE: tenant.queue.max_bytes, Pool.DEAD_LETTERS: tenant.dead_letters.max_bytes}
            for pool, new in budgets.items():
                record = self._namespace.budget(name, pool).ledger
                if only_deferred and record.value.wanted != new:
                    continue
                ledger = await record.load()
                if ledger.budget == new:
                    self._had[name, pool] = new
                elif ledger.budget and self._had.get((name, pool)) == new:
                    continue  # another sidecar has changed it since, and our settings have not
                is_pending = ledger.wanted == new if only_deferred else ledger.budget != new or ledger.wanted
                if is_pending:
                    yield name, pool, ledger.budget, int(new)

    async def _drops(self, settings: Settings, tenant: str, budget: int) -> tuple[dropping.Drop, ...]:
        lanes = [lane for lane in self._namespace.existing(tenant) if lane.dead.held and not lane.unreadable]
        policy = {lane.id: settings.table(tenant, lane.key.table).dead_letters.when_full for lane in lanes}
        droppable = {lane_id for lane_id, when_full in policy.items() if when_full == "drop_oldest"}
        level = max(
            floor(budget), dropping.level({lane.id: lane.dead.held for lane in lanes}, droppable, budget)
        )
        over = [lane for lane in lanes if lane.id in droppable and lane.dead.held > level]
        return tuple([await _oldest(DeadLetterStream(lane), lane.dead.held - level) for lane in over])


async def _oldest(held: DeadLetterStream, size: int) -> dropping.Drop:
    """The letters in the oldest `size` bytes.

    Room comes back by whole chunks, but one chunk can hold every letter of a table. So the chunk that
    straddles the limit keeps its newest letters, and its bytes, until the lane needs the room.
    """
    drop = await dropping.choose(held, size)
    if not drop.chunks or drop.freed <= size:
        return drop
    last = max(drop.chunks)
    async with held.chunks(last - 1) as chunks:
        stored = await anext(chunks, None)
    if stored and stored.first == last:
        header = stored.chunk.header
        spare, end = header.size * (drop.freed - size) // stored.stored_bytes, header.ordinal + header.rows
        for entry in reversed(header.entries):
            if (spare := spare - entry.size) < 0:
                break
            end -= entry.rows
        drop.chunks[last] = ranges.within(drop.chunks[last], 0, end)
    return drop
