"""The state of every lane, for the operator, the metrics and the plugins."""

import asyncio
import contextlib
import time
from collections.abc import Mapping, Sequence
from typing import Any, Literal
from weakref import WeakKeyDictionary

from sidecar.deadletters.recount import Recounter
from sidecar.deadletters.replay import progress
from sidecar.deadletters.service import DeadLetterService
from sidecar.deadletters.stream import DeadLetterStream
from sidecar.intake.refused import RefusedRequests
from sidecar.jetstream.errors import NatsAway
from sidecar.lanes import budget as budgets
from sidecar.lanes.lane import Lane
from sidecar.lanes.namespace import Namespace
from sidecar.lanes.records import LetterCount, Trouble
from sidecar.lanes.stream import Pool
from sidecar.metrics import Metrics
from sidecar.model import Reason
from sidecar.plugin import LaneStatus
from sidecar.status import history
from sidecar.status.health import problem, unidentified
from sidecar.status.remedies import command
from sidecar.status.report import report
from sidecar.status.servers import ServerWatch
from sidecar.status.unprotected import UnprotectedInserts
from sidecar.tasks import Tasks
from sidecar.tenants import Tenants

_Granted = dict[tuple[str, Pool], int]
"""The bytes that each tenant's lanes have reserved of a budget, summed once for all of them."""


class Status:
    def __init__(
        self,
        namespace: Namespace,
        tenants: Tenants,
        dead_letters: DeadLetterService,
        refused: RefusedRequests,
        metrics: Metrics,
    ) -> None:
        self._namespace = namespace
        self._tenants = tenants
        self._refused = refused
        self._metrics = metrics
        self._plugins = dead_letters.plugins
        self._tasks = Tasks()
        self._recounter = Recounter(dead_letters, self._tasks)
        self._servers = ServerWatch(namespace, tenants, self._tasks)
        self._backlog: WeakKeyDictionary[Lane, tuple[object, int]] = WeakKeyDictionary()
        self.history = history.History()

    def start(self) -> None:
        self._tasks.spawn(self._servers.watch(), "watch ClickHouse")
        self._tasks.spawn(self._keep_history(), "keep the backlog's history")

    async def report(self, unprotected: UnprotectedInserts, *, recount: bool) -> dict[str, Any]:
        """The lanes and the servers, with what they mean in words."""
        lanes, servers = await asyncio.gather(self.lanes(recount=recount), self._servers.servers())
        # A table whose every request is refused has no lane, and must show all the same.
        laneless = set(self._refused.tables()) - {lane.key for lane in self._namespace.existing()}
        refusing = [
            LaneStatus(
                tenant=key.tenant,
                table=str(key.table),
                refused_total=self._refused.total(key),
                last_refusal=self._refused.recent(key),
            )
            for key in sorted(laneless)
        ]
        shortage = self._namespace.disk and self._namespace.disk.shortage()
        return report(lanes, servers, refusing, unprotected, shortage.description if shortage else "")

    async def lanes(self, *, recount: bool = False) -> Sequence[LaneStatus]:
        """As they are now. Raises `NatsAway`. Only with `recount` can it wake an idle ClickHouse."""
        await self._namespace.refresh_lanes()
        lanes = sorted(self._namespace.existing(), key=lambda lane: lane.key)
        await self._count_backlogs()
        await self._recounter.refresh(self._tenants.by_name, asked=recount)
        granted = {
            (tenant, pool): sum(self._ledger(tenant, pool).grants.values())
            for tenant in {lane.key.tenant for lane in lanes}
            for pool in Pool
        }
        probes: dict[str, float] = {}
        for lane in lanes:
            if (trouble := lane.cursor.value.trouble) and trouble.scope == "server":
                probes[lane.key.tenant] = max(trouble.retry_at, probes.get(lane.key.tenant, 0))
        described = [self._describe(lane, granted, probes) for lane in lanes]
        return [*described, *map(unidentified, self._namespace.unidentified)]

    async def export(self, *, nats_up: bool) -> None:
        """Sets the gauges. Only the sidecar that works a lane reports it, so that sums are true."""
        metrics, members = self._metrics, self._namespace.members
        metrics.nats_up.set(nats_up)
        metrics.server_up.clear()
        for server in self._servers.own():
            for tenant in server.tenants if server.state not in ("idle", "unknown") else ():
                metrics.server_up.labels(tenant, server.url).set(not server.error)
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
            if lane.dead_letters_counted_at or not lane.dead_letters_stale:
                metrics.dead_letters.labels(*labels).set(lane.dead_letters)
                metrics.parked_rows.labels(*labels).set(lane.parked_rows)
                metrics.oldest_parked_seconds.labels(*labels).set(lane.parked_oldest_seconds)
            metrics.lane_state.labels(*labels, lane.state).set(1)
            metrics.lane_fill.labels(*labels, Pool.QUEUE).set(lane.queue_fill)
            metrics.lane_fill.labels(*labels, Pool.DEAD_LETTERS).set(lane.dead_letter_fill)
            metrics.lost_rows.labels(*labels).set(lane.lost_rows_total)
            if lane.dead_letters_stale:
                metrics.dead_letters_stale.labels(*labels).set(1)
            if lane.full:
                metrics.lane_full.labels(*labels).set(1)
            if lane.loss:
                metrics.lane_loss.labels(*labels).set(1)
            if lane.stuck:
                metrics.lane_stuck.labels(*labels, lane.stuck).set(1)
            if lane.scope:
                metrics.backoff_seconds.labels(*labels, lane.scope).set(lane.failing_seconds)
        for tenant in self._tenants.by_name:
            for pool in Pool:
                metrics.budget_bytes.labels(tenant, pool).set(self._ledger(tenant, pool).budget)
                metrics.budget_used_bytes.labels(tenant, pool).set(self._namespace.held(tenant, pool))

    async def stop(self) -> None:
        await self._tasks.stop()

    async def _keep_history(self) -> None:
        """Uses what the supervisor last read of the lanes, so it asks NATS nothing while no rows wait."""
        while True:
            with contextlib.suppress(NatsAway):
                if self._namespace.connection.up:
                    waiting = await self._count_backlogs()
                    backlog = {lane.key: self._backlog[lane][1] for lane in waiting}
                    parked = (lane for lane in self._namespace.existing() if lane.letters.value.first_parked)
                    self.history.add(backlog, {lane.key: self._letters(lane).parked for lane in parked})
            await asyncio.sleep(history.STEP_SECONDS)

    async def _count_backlogs(self) -> list[Lane]:
        """Returns the lanes that have one."""
        lanes = self._namespace.lanes.values()
        waiting = [lane for lane in lanes if lane.has_backlog and not lane.rows.unavailable]
        for start in range(0, len(waiting), 32):
            await asyncio.gather(*map(self._count_backlog, waiting[start : start + 32]))
        return waiting

    async def _count_backlog(self, lane: Lane) -> None:
        info = lane.rows.info
        extent = info and (lane.rows.epoch, info.state.first_seq, info.state.last_seq)
        if lane not in self._backlog or self._backlog[lane][0] != extent:
            self._backlog[lane] = (extent, await lane.rows.count_rows())

    def _letters(self, lane: Lane) -> LetterCount:
        return DeadLetterStream(lane).total(with_store=bool(self._plugins.store))

    def _ledger(self, tenant: str, pool: Pool) -> budgets.Ledger:
        return self._namespace.budget(tenant, pool).ledger.value

    def _fill(self, lane: Lane, pool: Pool, granted: _Granted) -> float:
        ledger = self._ledger(lane.key.tenant, pool)
        delivering = pool is Pool.QUEUE and lane.delivering
        most = budgets.allowed(ledger, lane.id, delivering=delivering, granted=granted[lane.key.tenant, pool])
        return round(min(1, lane.stream(pool).held / most), 3)

    def _describe(self, lane: Lane, granted: _Granted, probes: Mapping[str, float]) -> LaneStatus:
        cursor, tenant, info = lane.cursor.value, self._tenants.by_name.get(lane.key.tenant), lane.rows.info
        trouble, members = cursor.trouble, self._namespace.members.alive
        holder = members.get(lane.lease.value.holder)
        loss = "; ".join(losses.last for losses in lane.open_losses) or None
        batch = self._tenants.table(lane.key).batch if tenant else None
        error, advice, stuck = problem(lane, members, batch)
        state: Literal["ok", "backoff", "parked", "paused", "lost"] = "backoff" if error else "ok"
        if loss and not error:
            state, error = "lost", loss
            acknowledge = command("acknowledge", *lane.labels)
            advice = f"check NATS's disks, send the rows again if you can, and run {acknowledge}"
        if lane.orders.value.paused:
            state, advice = "paused", f"{command('resume', *lane.labels)} when the table is ready"
        elif cursor.parking and cursor.parking.active:
            state = "parked"
        replay, finished_replays = progress(lane)
        backlog = info if lane.has_backlog else None
        letters = self._letters(lane)
        first_parked = lane.letters.value.first_parked if letters.parked else None
        returning = cursor.healed != lane.letters.value.returned or any(
            job.selection.reason == Reason.PARKED for job in lane.letters.value.replays
        )
        return LaneStatus(
            tenant=lane.key.tenant,
            table=str(lane.key.table),
            state=state,
            backlog_rows=self._backlog.get(lane, (None, 0))[1] if backlog else 0,
            backlog_bytes=backlog.state.bytes if backlog else 0,
            oldest_seconds=round(backlog.oldest_seconds, 3) if backlog else 0,
            dead_letters=letters.rows,
            dead_letters_stale=self._recounter.is_stale(lane),
            dead_letters_counted_at=lane.letters.value.counted_at or None,
            parked_rows=letters.parked,
            parked_since=first_parked.parked_at if first_parked else None,
            parked_oldest_seconds=_seconds_since(first_parked.received_at) if first_parked else 0,
            parked_rows_return=cursor.parking.returns if cursor.parking else returning,
            full=lane.full or any(lane.id in member.full for member in members.values()),
            last_error=error,
            remedy=advice,
            scope=trouble.scope if trouble else None,
            kind=trouble.kind if trouble else None,
            code=trouble.code if trouble else None,
            failing_seconds=_seconds_since(trouble.since) if trouble else 0,
            failing_since=trouble.since if trouble else None,
            next_retry_at=_next_retry(trouble, probes.get(lane.key.tenant, 0)) if trouble else None,
            paused_since=cursor.progressed_at if cursor.paused and state == "paused" else None,
            queue_fill=self._fill(lane, Pool.QUEUE, granted),
            dead_letter_fill=self._fill(lane, Pool.DEAD_LETTERS, granted),
            delivered_total=cursor.delivered_total,
            dead_lettered_total=cursor.dead_lettered_total,
            retries_total=cursor.retries_total,
            deduplicated_total=cursor.deduplicated_total,
            dedupe_warning=cursor.dedupe_warning if time.time() < cursor.dedupe_warning_until else None,
            stuck=stuck,
            waits_for=next((each.waits[lane.id] for each in members.values() if lane.id in each.waits), None),
            loss=loss,
            refused_total=self._refused.total(lane.key),
            last_refusal=self._refused.recent(lane.key),
            lost_rows_total=sum(losses.rows for losses in lane.losses),
            replay=replay,
            finished_replays=finished_replays,
            server=tenant.server if tenant else "",
            worker=holder.name if holder else None,
        )


def _next_retry(trouble: Trouble, next_probe: float) -> float | None:
    """Lanes that wait for their server share one probe, and only the lane that made it records the next."""
    planned = next_probe if trouble.scope == "server" else trouble.retry_at
    return max(planned, trouble.not_before) or None


def _seconds_since(moment: float) -> float:
    return round(max(0, time.time() - moment), 3)
