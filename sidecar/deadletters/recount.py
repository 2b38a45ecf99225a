"""Corrects each lane's count of stored letters for what its TTL, or anyone else, has done to the store."""

import asyncio
import contextlib
import time
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass

from msgspec.structs import replace

from sidecar.deadletters import counts
from sidecar.deadletters.service import DeadLetterService, count_stored
from sidecar.deadletters.stream import DeadLetterStream
from sidecar.jetstream.errors import Conflict, NatsAway, UnknownFormat
from sidecar.lanes.lane import Lane
from sidecar.lanes.records import LetterCount, Letters
from sidecar.model import Reason, Selection
from sidecar.plugin_host.calls import PluginFailed
from sidecar.tasks import Tasks

FRESH_SECONDS = 60
RETRY_SECONDS = 5
MAX_TRIES = 20
_PATIENCE_SECONDS = 1


@dataclass
class _LastRecount:
    task: asyncio.Task[None] | None = None
    at: float = float("-inf")
    delivered: int = -1
    """The tenant's total of delivered rows at that time."""
    failures: int = 0


class Recounter:
    """Asks the store only for an operator or after a delivery, so that an idle ClickHouse can sleep."""

    def __init__(self, service: DeadLetterService, tasks: Tasks) -> None:
        self._service = service
        self._last: defaultdict[str, _LastRecount] = defaultdict(_LastRecount)
        self._tasks = tasks

    def is_stale(self, lane: Lane) -> bool:
        """Whether the store may hold letters of this lane, and has failed to count them or has yet to."""
        state = lane.letters.value
        is_in_doubt = self._last[lane.key.tenant].failures or not state.counted_at
        return bool(self._service.plugins.store and (state.store.seq or state.stored.rows) and is_in_doubt)

    async def refresh(self, tenants: Iterable[str], *, asked: bool) -> None:
        """Waits a second at most. The answer of a slower store is there for the next call."""
        started = [task for tenant in tenants if (task := self._start_if_due(tenant, asked))]
        if started:
            await asyncio.wait(started, timeout=_PATIENCE_SECONDS)

    def _start_if_due(self, tenant: str, asked: bool) -> asyncio.Task[None] | None:
        lanes, last = self._service.namespace.existing(tenant), self._last[tenant]
        is_used = any(lane.letters.value.store.seq or lane.letters.value.pages for lane in lanes)
        if not (self._service.plugins.store and is_used) or (last.task and not last.task.done()):
            return None
        is_stale = any(map(self.is_stale, lanes))
        delivered = sum(lane.cursor.value.delivered_total for lane in lanes)
        is_old = time.monotonic() - last.at >= (RETRY_SECONDS if is_stale else FRESH_SECONDS)
        is_wanted = asked or delivered != last.delivered or (is_stale and last.failures < MAX_TRIES)
        if not (is_old and is_wanted):
            return None
        last.at, last.delivered = time.monotonic(), delivered
        last.task = self._tasks.spawn(self._recount(tenant, lanes), "count dead letters")
        return last.task

    async def _recount(self, tenant: str, lanes: list[Lane]) -> None:
        seen = {str(lane.key.table): lane.letters.value for lane in lanes}
        handing = {table: state for table, state in seen.items() if state.store.through}
        store, only_parked = self._service.plugins.store, Selection(tenant=tenant, reason=Reason.PARKED.value)
        try:
            rows = await count_stored(Selection(tenant=tenant), handing, store)
            parked = await count_stored(only_parked, handing, store)
            for lane, (table, state) in zip(lanes, seen.items(), strict=True):
                if rows[table] or state.stored.rows or self.is_stale(lane):
                    with contextlib.suppress(NatsAway, Conflict, UnknownFormat):
                        await self._correct(lane, state, LetterCount(rows[table], parked[table]), only_parked)
            self._last[tenant].failures = 0
        except PluginFailed:
            self._last[tenant].failures += 1

    async def _correct(self, lane: Lane, seen: Letters, count: LetterCount, only_parked: Selection) -> None:
        first = []
        if count.parked and not seen.first_parked:
            first = await self._service.page(lane, only_parked, 1, 1)

        def correct(now: Letters) -> Letters:
            has_moved = (now.store, now.stored) != (seen.store, seen.stored)
            if has_moved or count.parked > count.rows or any(job.page for job in now.replays):
                return now  # letters moved while the store was being asked
            return counts.with_first_parked(replace(now, stored=count, counted_at=time.time()), first)

        await DeadLetterStream(lane).change(correct)
