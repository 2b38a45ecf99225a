"""Whether each ClickHouse answers, found out by asking it, so that an outage shows while no rows flow."""

import asyncio
import time
from dataclasses import dataclass
from datetime import UTC, datetime

from msgspec.structs import replace

from sidecar.clickhouse import codes
from sidecar.clickhouse.client import Client
from sidecar.lanes.members import ServerState, ServerStatus
from sidecar.lanes.namespace import Namespace
from sidecar.model import Failure, Table
from sidecar.status.remedies import remedy
from sidecar.tasks import Tasks
from sidecar.tenants import Tenant, Tenants

PROBE_SECONDS = 2.0
TIMEOUT_SECONDS = 4.0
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


class _Replica:
    """One URL under one login. It gets `/ping`, and `SELECT 1` only when its state is in question."""

    def __init__(self, client: Client) -> None:
        self._client = client
        self.status = ServerStatus(url=client.url, state="unknown", since=datetime.now(UTC))
        self.probing: asyncio.Task[None] | None = None
        self._hides_ping = False
        """A proxy passes queries but not `/ping`, so there is no way to watch an idle server."""

    async def probe(self, work: _Work, *, sleeps: bool) -> None:
        if sleeps and not work.active:
            return self._become("idle")
        answered = await self._client.answers_http_ping(TIMEOUT_SECONDS)
        if answered and self.status.state == "ok" and not work.late:
            return None
        if not answered and self._hides_ping and not work.active:
            return self._become("idle")
        failure = await self._client.ping(TIMEOUT_SECONDS)
        self._hides_ping = not (answered or failure)
        if not failure:
            return self._become("ok")
        return self._become("login_refused" if failure.code in codes.LOGIN else "down", failure)

    def _become(self, state: ServerState, failure: Failure | None = None) -> None:
        self.status = replace(
            self.status,
            state=state,
            since=self.status.since if state == self.status.state else datetime.now(UTC),
            error=failure and failure.message[:_MAX_ERROR],
            remedy=failure and remedy(failure, Table("", "")),
        )


class ServerWatch:
    """Probes every replica under every login, in every role, and tells the other sidecars which ones fail."""

    def __init__(self, namespace: Namespace, tenants: Tenants) -> None:
        self._namespace = namespace
        self._tenants = tenants
        self._replicas: dict[tuple[Client, str], _Replica] = {}
        self._tasks = Tasks()

    def start(self) -> None:
        self._tasks.spawn(self._watch(), "watch ClickHouse")

    async def stop(self) -> None:
        await self._tasks.stop()

    def own(self) -> list[ServerStatus]:
        return [replica.status for replica in self._replicas.values()]

    async def servers(self) -> list[ServerStatus]:
        """Ours, and those that fail only for another sidecar. Waits a second at most for a first probe."""
        self._start_probes(only_new=True)
        unknown = (replica for replica in self._replicas.values() if replica.status.state == "unknown")
        if first := [replica.probing for replica in unknown if replica.probing]:
            await asyncio.wait(first, timeout=1)
        found, members = self.own(), self._namespace.members
        failing = {(server.url, server.tenants) for server in found if server.error}
        for member in members.alive.values():
            for server in member.failing_servers if member.id != members.me.id else ():
                if (server.url, server.tenants) not in failing:
                    failing.add((server.url, server.tenants))
                    found.append(replace(server, seen_by=member.name))
        return found

    async def _watch(self) -> None:
        members = self._namespace.members
        while True:
            await asyncio.sleep(PROBE_SECONDS)
            self._start_probes()
            members.me = replace(members.me, failing_servers=tuple(s for s in self.own() if s.error))

    def _start_probes(self, *, only_new: bool = False) -> None:
        """Each in a task of its own, so that a frozen server delays no other's."""
        logins: dict[Client, list[Tenant]] = {}
        for tenant in self._tenants.by_name.values():
            logins.setdefault(tenant.client, []).append(tenant)
        for client, tenants in logins.items():
            if only_new and (client, client.settings.urls[0]) in self._replicas:
                continue
            names, work = tuple(tenant.name for tenant in tenants), self._work(tenants)
            sleeps = any(tenant.settings.clickhouse.may_sleep for tenant in tenants)
            for url in client.settings.urls:
                if not (replica := self._replicas.get((client, url))):
                    replica = self._replicas[client, url] = _Replica(client.replica(url))
                replica.status = replace(replica.status, server=tenants[0].server, tenants=names)
                if not replica.probing or replica.probing.done():
                    replica.probing = self._tasks.spawn(replica.probe(work, sleeps=sleeps), f"probe {url}")
        for key in [key for key in self._replicas if key[0] not in logins]:
            del self._replicas[key]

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
