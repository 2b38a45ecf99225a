"""How many dead letters the store holds for each table, remembered so that an idle ClickHouse can sleep."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from sidecar.deadletters.service import DeadLetterService
from sidecar.jetstream.errors import Conflict, NatsAway, TooLarge, UnknownFormat
from sidecar.lanes.lane import Lane
from sidecar.lanes.namespace import Namespace
from sidecar.model import Reason, Selection
from sidecar.plugin_host.calls import PluginFailed
from sidecar.tasks import Tasks

FRESH_SECONDS = 60
"""A count that is older may be too high, since the store's TTL deletes letters without telling us."""
RETRY_SECONDS = 5
MAX_TRIES = 20
_PATIENCE_SECONDS = 1
_OVERDUE_SECONDS = 5


class Parked(NamedTuple):
    rows: int = 0
    since: float = 0
    """When the first of them was parked."""


class StoreCount(Struct, frozen=True):
    """A store's answer, by table. NATS keeps the last one, for a sidecar that starts during an outage."""

    at: float = 0
    rows: Mapping[str, int] = {}
    parked: Mapping[str, Parked] = {}


@dataclass
class _TenantCount:
    last: StoreCount = field(default_factory=StoreCount)
    revision: int = -1
    """The sum of the revisions of the lanes' dead-letter records when the store was last asked."""
    delivered: int = 0
    asked_at: float = 0
    failures: int = 0
    answered: bool = False
    """Whether the last count that ended, in this process, succeeded."""
    task: asyncio.Task[None] | None = None


class StoreCounts:
    """Asks the store when dead letters have moved, and retries a failed count a few times.

    An old count is renewed only when an operator asks, or when rows have been delivered, which means that
    ClickHouse is awake anyway.
    """

    def __init__(self, namespace: Namespace, dead_letters: DeadLetterService) -> None:
        self._namespace = namespace
        self._dead_letters = dead_letters
        self._counts: defaultdict[str, _TenantCount] = defaultdict(_TenantCount)
        self._tasks = Tasks()

    def last(self, tenant: str) -> StoreCount:
        return self._counts[tenant].last

    def is_stale(self, lane: Lane) -> bool:
        """Whether the store may hold letters of this lane, and has not answered the last count."""
        count = self._counts[lane.key.tenant]
        hangs = count.failures > 0 and time.monotonic() - count.asked_at > _OVERDUE_SECONDS
        return count.task is not None and (hangs or not count.answered) and _has_used_store(lane)

    async def refresh(self, tenants: Iterable[str], *, recount: bool) -> None:
        """Waits a second at most. The answer of a slower store is there for the next call."""
        if counting := [task for tenant in tenants if (task := self._refresh(tenant, recount))]:
            await asyncio.wait(counting, timeout=_PATIENCE_SECONDS)

    async def invalidate(self, tenant: str) -> None:
        """Makes every sidecar count again, by giving one lane's dead-letter record a new revision."""
        for lane in self._lanes_with_letters(tenant)[:1]:
            with contextlib.suppress(Conflict):  # the other write has done the same
                await lane.letters.write(*await lane.letters.read())

    async def stop(self) -> None:
        await self._tasks.stop()

    def _refresh(self, tenant: str, recount: bool) -> asyncio.Task[None] | None:
        if not self._dead_letters.plugins.store or not self._lanes_with_letters(tenant):
            self._counts.pop(tenant, None)
            return None
        count, lanes = self._counts[tenant], self._namespace.existing(tenant)
        if count.task and not count.task.done():
            return count.task
        revision = sum(lane.letters.revision for lane in lanes)
        delivered = sum(lane.cursor.value.delivered_total for lane in lanes)
        is_old = time.monotonic() - count.asked_at >= (RETRY_SECONDS if count.failures else FRESH_SECONDS)
        is_wanted = recount or delivered != count.delivered or 0 < count.failures < MAX_TRIES
        if revision != count.revision:
            count.failures = 0
        elif not (is_old and is_wanted):
            return None
        count.revision, count.delivered, count.asked_at = revision, delivered, time.monotonic()
        count.task = self._tasks.spawn(self._count(tenant, count), "count dead letters")
        return count.task

    async def _count(self, tenant: str, count: _TenantCount) -> None:
        count.failures += 1
        state, key = self._namespace.state, f"counts.{tenant}"
        with contextlib.suppress(NatsAway, PluginFailed, TooLarge, UnknownFormat):
            if not count.last.at:
                count.last = (await state.get(key, StoreCount))[0] or count.last
            if not (found := await self._dead_letters.count(Selection(tenant=tenant))).warning:
                parked = await self._count_parked(tenant, found.stored, count.last.parked)
                count.last, count.failures = StoreCount(time.time(), dict(found.stored), parked), 0
                await state.put(key, count.last)
        count.answered = not count.failures

    async def _count_parked(
        self, tenant: str, stored: Mapping[str, int], before: Mapping[str, Parked]
    ) -> dict[str, Parked]:
        tables = {lane.labels[1] for lane in self._namespace.existing(tenant) if lane.has_parked}
        store, parked = self._dead_letters.plugins.store, {}
        if store and any(stored.get(table) for table in tables):
            selection = Selection(tenant=tenant, reason=Reason.PARKED.value)
            for table, rows in (await store.count(selection)).items():
                if table in before and before[table].rows <= rows:
                    parked[table] = Parked(rows, before[table].since)
                elif first := await store.page(replace(selection, table=table), 1, 1):
                    parked[table] = Parked(rows, first[0].failed_at)
        return parked

    def _lanes_with_letters(self, tenant: str) -> list[Lane]:
        return list(filter(_has_used_store, self._namespace.existing(tenant)))


def _has_used_store(lane: Lane) -> bool:
    """Whether it has ever put a letter in the store, or replayed one."""
    return bool(lane.letters.value.store.seq or lane.letters.value.pages)
