"""Works the lanes that fall to this sidecar: takes their leases, runs their workers, and hands them over."""

import asyncio
import contextlib
import time
from collections.abc import Iterator
from dataclasses import dataclass

import structlog
from msgspec.structs import replace

from sidecar.deadletters.stream import DeadLetterStream
from sidecar.delivery.context import LaneContext, Shared
from sidecar.delivery.worker import Worker
from sidecar.jetstream.errors import Conflict, NatsAway, UnknownFormat
from sidecar.lanes.audit import needs_checkpoint, write_checkpoint
from sidecar.lanes.lane import Lane, Signal
from sidecar.lanes.members import Member, worker_for
from sidecar.lanes.stream import Pool, lane_id
from sidecar.logs import Throttle
from sidecar.tasks import Tasks, cancel, wait_for_event

log = structlog.get_logger()

_BEAT_SECONDS = 1
_SURVEY_SECONDS = 5
_SHARED_FAULTS = 20
_LANES_A_SECOND = 50
"""Sweeps are spaced out beyond this, so that an idle sidecar costs little however many lanes it has."""


@dataclass
class _Job:
    task: asyncio.Task[None] | None = None
    worker: Worker | None = None
    wanted: bool = True

    def dismiss(self) -> None:
        self.wanted = False
        if self.worker:
            self.worker.retire()


class LaneSupervisor:
    def __init__(self, shared: Shared, *, delivers: bool) -> None:
        self.healthy = False
        """Whether JetStream took our last heartbeat."""
        self._shared = shared
        self._namespace = shared.namespace
        self._delivers = delivers
        self._jobs: dict[Lane, _Job] = {}
        self._tasks = Tasks()
        self._mine: dict[Lane, bool] = {}
        self._members: list[Member] = []
        self._given_up_at: dict[Lane, int] = {}
        """For a lane that this release could not read: where its cursor stood."""
        self._draining = False
        self._complaints = Throttle()

    async def start(self) -> None:
        await self._beat()
        self._tasks.spawn(self._keep_beating(), "heartbeat")
        self._tasks.spawn(self._keep_assigning(), "assign lanes")
        self._tasks.spawn(self._keep_sweeping(), "sweep lanes")

    def settings_changed(self) -> None:
        for lane, job in self._jobs.items():
            if job.worker:
                job.worker.retry()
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
        if self.healthy:
            self._assign()
        # The last fifth is for inserts under way: cutting one off leaves its batch in doubt.
        while self.healthy and self._has_work_left() and time.monotonic() < deadline - seconds / 5:  # noqa: ASYNC110
            await asyncio.sleep(0.02)
        self._delivers, worked = False, list(self._jobs) if self.healthy else []
        for job in self._jobs.values():
            job.dismiss()
        if self.healthy and (tasks := [job.task for job in self._jobs.values() if job.task]):
            await asyncio.wait(tasks, timeout=max(0, deadline - time.monotonic()))
        await self._tasks.stop()
        with contextlib.suppress(NatsAway, Conflict, UnknownFormat, TimeoutError):
            async with asyncio.timeout(1):
                await asyncio.gather(*(write_checkpoint(lane) for lane in worked if lane.rows.held))
        with contextlib.suppress(NatsAway, TimeoutError):
            async with asyncio.timeout(1):
                await self._namespace.members.leave()

    def _has_work_left(self) -> bool:
        """Whether a lane that no other sidecar can work has rows that could be delivered now."""
        members = self._namespace.members
        others = [member for member in members.alive.values() if member.id != members.me.id]
        return any(
            not job.worker.resting if job.worker else lane.has_backlog
            for lane, job in self._jobs.items()
            if not any(_can_work(member, lane) for member in others)
        )

    async def _keep_beating(self) -> None:
        while True:
            await asyncio.sleep(_BEAT_SECONDS if self.healthy else 0.2)
            with self._until_next_round():
                try:
                    await self._beat()
                except NatsAway:
                    self.healthy = False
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
        refused = [tenant.name for tenant in tenants if tenant.health.login_refused]
        unreadable = [lane.id for lane in self._namespace.lanes.values() if lane.unreadable]
        faults = [(lane.id, fault) for lane in self._namespace.lanes.values() if (fault := lane.fault)]
        waits = list(shared.resources.waits().items())
        members.me = members.alive[members.me.id] = replace(
            members.me,
            tenants=tuple(tenant.name for tenant in tenants),
            unable=(*refused, *unreadable),
            faults=dict(sorted(faults, key=lambda pair: not pair[1].remedy)[:_SHARED_FAULTS]),
            full=tuple(lane.id for lane in self._namespace.lanes.values() if lane.full),
            waits={lane_id(self._namespace.name, key): name for key, name in waits[:_SHARED_FAULTS]},
            plugins=tuple(shared.plugins.running) if self._delivers else (),
        )

    async def _keep_assigning(self) -> None:
        while True:
            self._assign()
            await wait_for_event(self._namespace.unworked, None)
            await asyncio.sleep(0.005 + len(self._namespace.lanes) / 10_000)  # new lanes share a pass

    def _assign(self) -> None:
        members = self._namespace.members
        if (alive := sorted(members.alive.values(), key=lambda member: member.id)) != self._members:
            self._members, self._mine = alive, {}
        for lane in {**self._jobs, **dict.fromkeys(self._namespace.lanes.values())}:
            if not (lane.rows.info or lane.dead.info or lane.announced):
                self._mine.pop(lane, None)
                if lane in self._jobs:  # it was retired
                    self._jobs[lane].dismiss()
                continue
            if (mine := self._mine.get(lane)) is None:
                chosen = worker_for(alive, lane.key.tenant, lane.id)
                mine = self._mine[lane] = chosen is not None and chosen.id == members.me.id
            wanted = mine and self._delivers and not lane.unreadable
            held = lane.lease.value.holder == members.me.id
            if job := self._jobs.get(lane):
                if not mine or (job.worker and not held):
                    job.dismiss()
            elif wanted or (held and self._delivers and not mine):  # a release that failed is tried again
                job = self._jobs[lane] = _Job(wanted=wanted)
                job.task = self._tasks.spawn(self._work(lane, job), f"lane {lane.key.table}")

    async def _work(self, lane: Lane, job: _Job) -> None:
        """Takes the lease, works until dismissed, and gives the lease back. `_assign` starts it again."""
        members = self._namespace.members
        try:
            with self._until_next_round(lane):
                while job.wanted and not await members.acquire(lane.lease):  # noqa: ASYNC110
                    await asyncio.sleep(0.25)
                if job.wanted and lane.key.tenant in self._shared.tenants.by_name:
                    await self._run_workers(lane, job)
            if self._delivers:  # on the way out, one last heartbeat frees them all
                with self._until_next_round(lane):
                    await members.release(lane.lease)
                await asyncio.sleep(0.25)  # so that a lasting fault does not spin
        finally:
            del self._jobs[lane]

    async def _run_workers(self, lane: Lane, job: _Job) -> None:
        context = LaneContext(self._shared, lane)
        job.worker = worker = Worker(context)
        if self._draining:
            worker.drain()
        letters = asyncio.create_task(context.letters.run(), name=f"dead letters of {lane.key.table}")
        letters.add_done_callback(lambda _: worker.retire())
        try:
            with lane.worked_by(worker.hear, context.letters.hear):
                await worker.run()
        finally:
            await cancel(letters)
        if not letters.cancelled():
            letters.result()

    async def _keep_sweeping(self) -> None:
        """Makes up for lost signals, and gives back room that lanes no longer need."""
        while True:
            await asyncio.sleep(max(_SURVEY_SECONDS, len(self._namespace.lanes) / _LANES_A_SECOND))
            with self._until_next_round():
                await self._namespace.refresh_lanes()
            for tenant in list(self._shared.tenants.by_name.values()):
                with self._until_next_round():
                    for pool in Pool:
                        await self._namespace.release_unused_grants(tenant.name, pool)
            for lane in list(self._namespace.lanes.values()):
                with self._until_next_round(lane):
                    await self._sweep_lane(lane)

    async def _sweep_lane(self, lane: Lane) -> None:
        cursor, letters = lane.cursor.value, lane.letters.value
        if self._given_up_at.get(lane, cursor.seq) != cursor.seq and not lane.has_backlog:
            lane.unreadable = ""  # a newer release has delivered what stood in the way
            del self._given_up_at[lane]
        tenant = self._shared.tenants.by_name.get(lane.key.tenant)
        if not tenant or not lane.listeners or lane.unavailable:
            return
        if lane.has_backlog:
            lane.tell(Signal.ROWS)
        if lane.has_uncounted_loss(cursor):
            lane.tell(Signal.DAMAGE)
        elif needs_checkpoint(lane):
            with contextlib.suppress(Conflict):
                await write_checkpoint(lane)
        has_letters = lane.dead.held or DeadLetterStream(lane).is_short
        if has_letters or letters.replays or letters.returned != cursor.healed:
            lane.tell(Signal.LETTERS)
        for stream in (lane.rows, lane.dead):
            await stream.update_config(tenant.settings.queue.idempotency_window)
            budget = self._namespace.budget(tenant.name, stream.pool)
            if budget.needs_trim(stream, delivering=lane.delivering):
                await budget.trim(stream, delivering=lane.delivering)

    @contextlib.contextmanager
    def _until_next_round(self, lane: Lane | None = None) -> Iterator[None]:
        """Whatever goes wrong in here costs one round of one loop, and no other lane anything."""
        where = {"tenant": lane.key.tenant, "table": str(lane.key.table)} if lane else {}
        try:
            yield
        except NatsAway:
            pass  # the connection has said so
        except UnknownFormat as error:
            if lane:
                lane.unreadable = str(error)
                self._given_up_at[lane] = lane.cursor.value.seq
            if self._complaints.allows((lane, UnknownFormat)):
                log.error("cannot read what is stored", error=str(error), **where)
        except Exception:
            if self._complaints.allows(lane):
                log.exception("delivery met a fault, and goes on", **where)


def _can_work(member: Member, lane: Lane) -> bool:
    return lane.key.tenant in member.tenants and not {lane.key.tenant, lane.id} & {*member.unable}
