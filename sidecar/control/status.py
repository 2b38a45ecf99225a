"""The state of every lane, for the operator, the metrics and the plugins."""

import asyncio
import contextlib
import time
from collections.abc import Sequence
from typing import Literal

from sidecar.control.remedies import remedy
from sidecar.deadletters.service import DeadLetterService
from sidecar.deadletters.stream import DeadLetterStream
from sidecar.metrics import Metrics
from sidecar.model import Selection
from sidecar.plugin import LaneStatus, ReplayStatus
from sidecar.queue import budget as budgets
from sidecar.queue.errors import NatsAway, UnknownFormat
from sidecar.queue.lane import Lane
from sidecar.queue.namespace import Namespace
from sidecar.queue.stream import Pool
from sidecar.tasks import Tasks
from sidecar.tenants import Tenants

_STORE_PATIENCE_SECONDS = 1
_STORE_RETRY_SECONDS = 5
_STORE_SECONDS = 60
"""How long the store's counts are trusted if no lane's dead letters have moved, as a TTL may thin them."""


class Status:
    def __init__(
        self, namespace: Namespace, tenants: Tenants, dead_letters: DeadLetterService, metrics: Metrics
    ) -> None:
        self._namespace = namespace
        self._tenants = tenants
        self._dead_letters = dead_letters
        self._metrics = metrics
        self._tasks = Tasks()
        self._counting: dict[str, asyncio.Task[None]] = {}
        self._stored: dict[tuple[str, str], int] = {}
        self._counted: dict[str, tuple[int, float]] = {}
        self._backlog: dict[Lane, tuple[object, int]] = {}

    async def lanes(self) -> Sequence[LaneStatus]:
        """As they are now. Raises `NatsAway`; a slow store only leaves its counts a little old."""
        await self._namespace.survey()
        lanes = sorted(self._namespace.existing(), key=lambda lane: lane.key)
        waiting = [lane for lane in lanes if lane.has_backlog]
        for start in range(0, len(waiting), 32):
            await asyncio.gather(*map(self._count_backlog, waiting[start : start + 32]))
        if counting := [task for tenant in self._tenants.by_name if (task := self._count_letters(tenant))]:
            await asyncio.wait(counting, timeout=_STORE_PATIENCE_SECONDS)
        totals = {
            (t, pool): sum(self._ledger(t, pool).grants.values())
            for t in {x.key.tenant for x in lanes}
            for pool in Pool
        }
        return [self._describe(lane, totals) for lane in lanes]

    def letters_changed(self, tenant: str) -> None:
        self._counted.pop(tenant, None)

    async def export(self, *, nats_up: bool) -> None:
        """Sets the gauges. Only the sidecar that works a lane reports it, so that sums are true."""
        metrics, members = self._metrics, self._namespace.members
        metrics.nats_up.set(nats_up)
        try:
            async with asyncio.timeout(3):
                lanes = await self.lanes()
        except (NatsAway, TimeoutError):
            return  # the last figures stand
        for gauge in metrics.lane_gauges:
            gauge.clear()
        others = members.alive.keys() - {members.me.id}
        theirs = {lane.labels for lane in self._namespace.existing() if lane.lease.value.holder in others}
        for lane in lanes:
            if (labels := (lane.tenant, lane.table)) in theirs:
                continue
            metrics.backlog_rows.labels(*labels).set(lane.backlog_rows)
            metrics.backlog_bytes.labels(*labels).set(lane.backlog_bytes)
            metrics.oldest_seconds.labels(*labels).set(lane.oldest_seconds)
            metrics.dead_letters.labels(*labels).set(lane.dead_letters)
            metrics.lane_state.labels(*labels, lane.state).set(1)
            metrics.lane_fill.labels(*labels, Pool.QUEUE).set(lane.queue_fill)
            metrics.lane_fill.labels(*labels, Pool.DEAD_LETTERS).set(lane.dead_letter_fill)
            if lane.scope:
                metrics.backoff_seconds.labels(*labels, lane.scope).set(lane.failing_seconds)
        for tenant in self._tenants.by_name:
            for pool in Pool:
                metrics.budget_bytes.labels(tenant, pool).set(self._ledger(tenant, pool).budget)
                metrics.budget_used_bytes.labels(tenant, pool).set(self._namespace.held(tenant, pool))

    async def stop(self) -> None:
        await self._tasks.stop()

    async def _count_backlog(self, lane: Lane) -> None:
        assert lane.rows.info
        extent = (lane.rows.epoch, lane.rows.info.state.first_seq, lane.rows.info.state.last_seq)
        if self._backlog.get(lane, (None, 0))[0] != extent:
            self._backlog[lane] = (extent, await lane.rows.count_rows())

    def _count_letters(self, tenant: str) -> asyncio.Task[None] | None:
        """Asks the store only if it has ever been used and something has moved since it was last asked."""
        lanes = self._namespace.existing(tenant)
        if not self._dead_letters.has_store or not any(
            x.letters.value.store.seq or x.letters.value.pages for x in lanes
        ):
            self._stored = {key: rows for key, rows in self._stored.items() if key[0] != tenant}
            return None
        moves = sum(lane.letters.revision for lane in lanes)
        seen, at = self._counted.get(tenant, (-1, 0))
        if seen == moves and time.monotonic() - at < _STORE_SECONDS:
            return None

        async def count() -> None:
            started = time.monotonic()
            self._counted[tenant] = (moves, started - _STORE_SECONDS + _STORE_RETRY_SECONDS)
            with contextlib.suppress(NatsAway, UnknownFormat):
                if not (counts := await self._dead_letters.count(Selection(tenant=tenant))).warning:
                    others = {key: rows for key, rows in self._stored.items() if key[0] != tenant}
                    self._stored = others | {(tenant, table): rows for table, rows in counts.stored.items()}
                    if tenant in self._counted:  # else a purge came meanwhile
                        self._counted[tenant] = (moves, started)

        if tenant not in self._counting or self._counting[tenant].done():
            self._counting[tenant] = self._tasks.spawn(count(), "count dead letters")
        return self._counting[tenant]

    def _ledger(self, tenant: str, pool: Pool) -> budgets.Ledger:
        return self._namespace.budget(tenant, pool).ledger.value

    def _fill(self, lane: Lane, pool: Pool, granted: int) -> float:
        ledger = self._ledger(lane.key.tenant, pool)
        delivering = pool is Pool.QUEUE and lane.delivering
        most = budgets.allowed(ledger, lane.id, delivering=delivering, granted=granted)
        return round(min(1, lane.stream(pool).held / most), 3)

    def _describe(self, lane: Lane, totals: dict[tuple[str, Pool], int]) -> LaneStatus:
        cursor, tenant, info = lane.cursor.value, self._tenants.by_name.get(lane.key.tenant), lane.rows.info
        trouble, holder = cursor.trouble, self._namespace.members.alive.get(lane.lease.value.holder)
        error, advice = (trouble.message, remedy(trouble, lane.key.table)) if trouble else (None, None)
        served = tenant or any(
            lane.key.tenant in member.tenants for member in self._namespace.members.alive.values()
        )
        if lane.unreadable:
            error, advice = lane.unreadable, "run the newer release that wrote it"
        elif not holder and any(lane.id in m.unable for m in self._namespace.members.alive.values()):
            error = "the sidecars that deliver it cannot read its format version. Nothing is lost"
            advice = "run the newer release that wrote it"
        elif not served and lane.has_backlog:
            error, advice = (
                f"tenant {lane.key.tenant} is not configured",
                "add the tenant again; its rows are kept",
            )
        state: Literal["ok", "backoff", "parked", "paused"] = "backoff" if error else "ok"
        if lane.orders.value.paused:
            state, advice = "paused", "`sidecar resume` when the table is ready"
        elif cursor.parking and cursor.parking.active:
            state = "parked"
        replays = lane.letters.value.replays
        progress = sum(job.done for job in replays), sum(max(job.total, job.done) for job in replays)
        backlog = info if lane.has_backlog else None
        return LaneStatus(
            tenant=lane.key.tenant,
            table=str(lane.key.table),
            state=state,
            backlog_rows=self._backlog.get(lane, (None, 0))[1] if backlog else 0,
            backlog_bytes=backlog.state.bytes if backlog else 0,
            oldest_seconds=round(backlog.oldest_seconds, 3) if backlog else 0,
            dead_letters=DeadLetterStream(lane).count() + self._stored.get(lane.labels, 0),
            last_error=error,
            remedy=advice,
            scope=trouble.scope if trouble else None,
            kind=trouble.kind if trouble else None,
            code=trouble.code if trouble else None,
            failing_seconds=round(max(0, time.time() - trouble.since), 3) if trouble else 0,
            queue_fill=self._fill(lane, Pool.QUEUE, totals[lane.key.tenant, Pool.QUEUE]),
            dead_letter_fill=self._fill(lane, Pool.DEAD_LETTERS, totals[lane.key.tenant, Pool.DEAD_LETTERS]),
            delivered_total=cursor.delivered_total,
            dead_lettered_total=cursor.dead_lettered_total,
            retries_total=cursor.retries_total,
            replay=ReplayStatus(done=progress[0], total=progress[1], error=replays[0].error or None)
            if replays
            else None,
            server=tenant.server if tenant else "",
            worker=holder.name if holder else None,
        )
