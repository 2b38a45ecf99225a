"""Works the lanes that fall to this sidecar: takes their leases, runs their workers, and hands them over."""

import asyncio
import contextlib
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import structlog
from msgspec.structs import replace

from sidecar.delivery.shift import Home, Shared, Shift
from sidecar.delivery.worker import Worker
from sidecar.queue.errors import NatsAway, UnknownFormat
from sidecar.queue.lane import Lane, Signal
from sidecar.queue.members import Member, worker_for
from sidecar.queue.stream import Pool
from sidecar.tasks import Tasks, cancel, wait_for_event

log = structlog.get_logger()

_BEAT_SECONDS = 1
_SURVEY_SECONDS = 5


class Keeper(Home, Protocol):
    """Looks after a lane's dead letters, under the same lease as its worker."""

    async def run(self) -> None: ...

    def hear(self, signal: Signal) -> None: ...


@dataclass
class _Job:
    task: asyncio.Task[None] | None = None
    worker: Worker | None = None
    wanted: bool = True


class Crew:
    def __init__(self, shared: Shared, keeper_for: Callable[[Lane], Keeper], *, delivers: bool) -> None:
        self.healthy = False
        """Whether JetStream took our last heartbeat."""
        self._shared = shared
        self._namespace = shared.namespace
        self._keeper_for = keeper_for
        self._delivers = delivers
        self._jobs: dict[Lane, _Job] = {}
        self._tasks = Tasks()
        self._mine: dict[Lane, bool] = {}
        self._members: list[Member] = []
        self._started = self._draining = False

    async def start(self) -> None:
        await self._beat()
        self._started = True
        self._tasks.spawn(self._keep_beating(), "heartbeat")
        self._tasks.spawn(self._keep_assigning(), "assign lanes")
        self._tasks.spawn(self._keep_sweeping(), "sweep lanes")

    def settings_changed(self) -> None:
        for lane, job in self._jobs.items():
            if job.worker:
                job.worker.rouse(retry=True)
                lane.tell(Signal.LETTERS)
        self._describe_me()
        self._namespace.unworked.set()

    def hurry(self) -> None:
        """From now on no batch waits to fill."""
        self._draining = True
        for job in self._jobs.values():
            if job.worker:
                job.worker.drain()

    async def stop(self, seconds: float) -> None:
        """Delivers what it can in this time, unless other sidecars will. The rest stays stored."""
        deadline = time.monotonic() + seconds
        me, alive = self._namespace.members.me, self._namespace.members.alive.values()
        covered = {tenant for member in alive if member.id != me.id for tenant in member.tenants}
        if not self._started:
            return
        self._assign()

        def busy() -> bool:
            ours = ((lane, job) for lane, job in self._jobs.items() if lane.key.tenant not in covered)
            return self.healthy and any(
                not j.worker.resting if j.worker else lane.has_backlog for lane, j in ours
            )

        # The last fifth is for inserts under way: cutting one off leaves its batch in doubt.
        while busy() and time.monotonic() < deadline - seconds / 5:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        self._delivers = False
        for job in self._jobs.values():
            self._dismiss(job)
        if self.healthy and (tasks := [job.task for job in self._jobs.values() if job.task]):
            await asyncio.wait(tasks, timeout=max(0, deadline - time.monotonic()))
        await self._tasks.stop()
        with contextlib.suppress(NatsAway, TimeoutError):
            async with asyncio.timeout(1):
                await self._namespace.members.leave()

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS if self.healthy else 0.2)
            try:
                await self._beat()
            except NatsAway:
                self.healthy = False
                with contextlib.suppress(NatsAway):
                    await self._namespace.state.create()  # in case it was deleted
            self._namespace.unworked.set()

    async def _beat(self) -> None:
        self._describe_me()
        await self._namespace.members.beat()
        self.healthy = True
        await self._namespace.catch_up()

    def _describe_me(self) -> None:
        shared, members = self._shared, self._namespace.members
        tenants = shared.tenants.by_name.values() if self._delivers else ()
        refused = [tenant.name for tenant in tenants if shared.gate(tenant.client).login_refused]
        unreadable = [lane.id for lane in self._namespace.lanes.values() if lane.unreadable]
        members.me = members.alive[members.me.id] = replace(
            members.me,
            tenants=tuple(tenant.name for tenant in tenants),
            unable=(*refused, *unreadable),
            plugins=tuple(shared.plugins.running) if self._delivers else (),
        )

    async def _keep_assigning(self) -> None:
        while True:
            self._assign()
            await wait_for_event(self._namespace.unworked, None)
            await asyncio.sleep(0.005)  # many new lanes at once cost one pass

    def _assign(self) -> None:
        members = self._namespace.members
        if (alive := sorted(members.alive.values(), key=lambda member: member.id)) != self._members:
            self._members, self._mine = alive, {}
        for lane in self._namespace.lanes.values():
            if not (lane.rows.info or lane.dead.info or lane.announced):
                continue
            if (mine := self._mine.get(lane)) is None:
                chosen = worker_for(alive, lane.key.tenant, lane.id)
                mine = self._mine[lane] = chosen is not None and chosen.id == members.me.id
            job = self._jobs.get(lane)
            if job and job.worker and (not mine or lane.lease.value.holder != members.me.id):
                self._dismiss(job)
            elif job and not mine:
                job.wanted = False
            elif mine and not job and not lane.unreadable and self._delivers:
                job = self._jobs[lane] = _Job()
                job.task = self._tasks.spawn(self._work(lane, job), f"lane {lane.key.table}")

    def _dismiss(self, job: _Job) -> None:
        job.wanted = False
        if job.worker:
            job.worker.retire()

    async def _work(self, lane: Lane, job: _Job) -> None:
        members = self._namespace.members
        try:
            while job.wanted and not await members.acquire(lane.lease):  # noqa: ASYNC110
                await asyncio.sleep(0.25)
            try:
                if job.wanted and lane.key.tenant in self._shared.tenants.by_name:
                    await self._run_shift(lane, job)
            except UnknownFormat as error:
                lane.unreadable = str(error)
                log.error(
                    "cannot work a lane", tenant=lane.key.tenant, table=str(lane.key.table), error=str(error)
                )
            except Exception:
                log.exception("a lane's worker failed, and starts again", table=str(lane.key.table))
                await asyncio.sleep(1)
            if self._delivers:  # on the way out, one last heartbeat frees them all
                await members.release(lane.lease)
        except NatsAway:
            await asyncio.sleep(0.25)
        finally:
            del self._jobs[lane]

    async def _run_shift(self, lane: Lane, job: _Job) -> None:
        keeper = self._keeper_for(lane)
        job.worker = worker = Worker(Shift(self._shared, lane, keeper))
        if self._draining:
            worker.drain()
        lane.listeners = [worker.hear, keeper.hear]
        keeping = self._tasks.spawn(keeper.run(), f"dead letters of {lane.key.table}")
        try:
            await worker.run()
        finally:
            lane.listeners = []
            await cancel(keeping)

    async def _keep_sweeping(self) -> None:
        while True:
            await asyncio.sleep(_SURVEY_SECONDS)
            with contextlib.suppress(NatsAway, UnknownFormat):
                await self._sweep()

    async def _sweep(self) -> None:
        """Makes up for lost signals, and gives back room that lanes no longer need."""
        namespace, shared = self._namespace, self._shared
        await namespace.survey()
        for tenant in list(shared.tenants.by_name.values()):
            if shared.gate(tenant.client).login_refused:  # with its lanes given up, nobody else would look
                self._tasks.spawn(
                    shared.gate(tenant.client).check(tenant.client, shared.tenants.settings.backoff), "login"
                )
            for pool in Pool:
                await namespace.settle(tenant.name, pool)
        for lane, job in list(self._jobs.items()):
            if not job.worker:
                continue
            if lane.has_backlog:
                lane.tell(Signal.ROWS)
            letters = lane.letters.value
            if lane.dead.held or letters.replays or letters.returned != lane.cursor.value.healed:
                lane.tell(Signal.LETTERS)
            for stream in (lane.rows, lane.dead):
                if tenant_now := shared.tenants.by_name.get(lane.key.tenant):
                    await stream.keep_up(tenant_now.settings.queue.idempotency_window)
                budget = namespace.budget(lane.key.tenant, stream.pool)
                if budget.needs_trim(stream, delivering=lane.delivering):
                    await budget.trim(stream, delivering=lane.delivering)
