"""Whether each ClickHouse answers, found out by asking it, so that an outage shows while no rows flow."""

import asyncio
import time
from dataclasses import dataclass

from msgspec.structs import replace

from sidecar.clickhouse.health import TIMEOUT_SECONDS, Health, ReplicaHealth
from sidecar.lanes.members import ServerStatus
from sidecar.lanes.namespace import Namespace
from sidecar.model import Table
from sidecar.status.remedies import remedy
from sidecar.tasks import Tasks
from sidecar.tenants import Tenant, Tenants

PROBE_SECONDS = 2.0
"""A frozen server is noticed within 10 s: the time between probes, and then a ping and a query time out."""
RECENT_SECONDS = 60.0
_MAX_ERROR = 300


@dataclass
class _Work:
    """What the tenants of one login need of ClickHouse just now."""

    active: bool = False
    """Rows wait or have just been delivered, so ClickHouse is awake whether or not it is probed."""
    late: bool = False
    """Rows should have been delivered by now. A proxy can answer pings for a server that takes no query."""


class ServerWatch:
    """Probes every replica under every login, in every role, and tells the other sidecars which ones fail."""

    def __init__(self, namespace: Namespace, tenants: Tenants, tasks: Tasks) -> None:
        self._namespace = namespace
        self._tenants = tenants
        self._probes: dict[ReplicaHealth, asyncio.Task[None]] = {}
        self._tasks = tasks

    def own(self) -> list[ServerStatus]:
        logins = self._logins().items()
        return [_status(each, tenants) for health, tenants in logins for each in health.replicas.values()]

    async def servers(self) -> list[ServerStatus]:
        """Ours, and those that fail only for another sidecar. Waits a second at most for a first probe."""
        self._start_probes(only_new=True)
        first = [task for replica, task in self._probes.items() if replica.state == "unknown"]
        if first:
            await asyncio.wait(first, timeout=1)
        found, members = self.own(), self._namespace.members
        failing = {(server.url, server.tenants) for server in found if server.error}
        for member in members.alive.values():
            for server in member.failing_servers if member.id != members.me.id else ():
                if (server.url, server.tenants) not in failing:
                    failing.add((server.url, server.tenants))
                    found.append(replace(server, seen_by=member.name))
        return found

    async def watch(self) -> None:
        members = self._namespace.members
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            self._start_probes()
            members.me = replace(members.me, failing_servers=tuple(s for s in self.own() if s.error))

    def _start_probes(self, *, only_new: bool = False) -> None:
        """Each in a task of its own, so that a frozen server delays no other's."""
        probes = {}
        for health, tenants in self._logins().items():
            for replica in health.replicas.values():
                task = self._probes.get(replica)
                if not task or (task.done() and not only_new):
                    task = self._tasks.spawn(self._probe(replica, tenants), f"probe {replica.url}")
                probes[replica] = task
        self._probes = probes

    async def _probe(self, replica: ReplicaHealth, tenants: list[Tenant]) -> None:
        sleeps, work = any(tenant.settings.clickhouse.may_sleep for tenant in tenants), self._work(tenants)
        await replica.watch(sleeps=sleeps, is_needed=work.active, is_suspect=work.late)

    def _logins(self) -> dict[Health, list[Tenant]]:
        logins: dict[Health, list[Tenant]] = {}
        for tenant in self._tenants.by_name.values():
            logins.setdefault(tenant.health, []).append(tenant)
        return logins

    def _work(self, tenants: list[Tenant]) -> _Work:
        work, names, now = _Work(), {tenant.name for tenant in tenants}, time.time()
        for key, lane in self._namespace.lanes.items():
            if key.tenant not in names or lane.orders.value.paused:
                continue
            cursor, info = lane.cursor.value, lane.rows.info
            if cursor.trouble:
                work.late |= cursor.trouble.scope == "server"
            elif info and lane.has_backlog:
                work.late |= info.oldest_seconds > self._tenants.table(key).batch.max_wait + TIMEOUT_SECONDS
            work.active |= work.late or lane.has_backlog or now - cursor.progressed_at < RECENT_SECONDS
        return work


def _status(replica: ReplicaHealth, tenants: list[Tenant]) -> ServerStatus:
    status = ServerStatus(
        url=replica.url,
        state=replica.state,
        since=replica.since,
        server=tenants[0].server,
        tenants=tuple(tenant.name for tenant in tenants),
    )
    if not replica.failure:
        return status
    error = replica.failure.message[:_MAX_ERROR]
    return replace(status, error=error, remedy=remedy(replica.failure, Table("", "")))
