"""The settings in force and each tenant's ClickHouse client, swapped whole on a reload."""

import asyncio
import hashlib
import hmac
from dataclasses import dataclass

from sidecar.clickhouse.client import Client
from sidecar.clickhouse.health import Health
from sidecar.model import LaneKey
from sidecar.settings.types import ClickHouseSettings, DedupeSettings, Settings, TableSettings, TenantSettings
from sidecar.tasks import Tasks


@dataclass(frozen=True)
class Tenant:
    name: str
    settings: TenantSettings
    client: Client
    """Shared by the tenants that have the same server and login."""
    health: Health

    @property
    def server(self) -> str:
        """Equal for tenants whose rows go to the same ClickHouse."""
        return self.settings.clickhouse.name or min(self.settings.clickhouse.urls)


class Tenants:
    def __init__(self, settings: Settings) -> None:
        self.by_name: dict[str, Tenant] = {}
        self._clients: dict[object, Client] = {}
        self._keys: list[tuple[bytes, Tenant]] = []
        self._closing = Tasks()
        self.swap(settings)

    def swap(self, settings: Settings) -> None:
        """Requests and inserts under way finish with what they had."""
        old, clients = self._clients, {}
        logins = {name: _login(tenant.clickhouse) for name, tenant in settings.tenants.items()}
        for name, tenant in settings.tenants.items():
            if (login := logins[name]) not in clients:
                clients[login] = old.get(login) or Client(tenant.clickhouse)
        self.settings, self._clients = settings, clients
        self.with_plugins = list(settings.row_plugins())
        """The tables and patterns that have `plugins`, as the settings name them."""
        self._deduping = {n for n, t in settings.tenants.items() if _sets_dedupe(t)}
        known = {tenant.client: tenant.health for tenant in self.by_name.values()}
        health = {login: known.get(client) or Health(client) for login, client in clients.items()}
        self.by_name = {
            name: Tenant(name, tenant, clients[logins[name]], health[logins[name]])
            for name, tenant in settings.tenants.items()
        }
        self._keys = [(_digest(key.value), t) for t in self.by_name.values() for key in t.settings.keys]
        for login in old.keys() - clients.keys():
            self._closing.spawn(_close_later(old[login]), "close a ClickHouse client")

    def by_key(self, key: str) -> Tenant | None:
        """Takes the same time whichever key matches, and however much of one."""
        given, found = _digest(key), None
        for known, tenant in self._keys:
            if hmac.compare_digest(known, given):
                found = tenant
        return found

    def table(self, key: LaneKey) -> TableSettings:
        return self.settings.table(key.tenant, key.table)

    def on_server_of(self, tenant: Tenant) -> set[str]:
        """The names of those whose rows go to the same ClickHouse as this one's."""
        urls = set(tenant.settings.clickhouse.urls)
        return {
            other.name
            for other in self.by_name.values()
            if other.server == tenant.server or urls.intersection(other.settings.clickhouse.urls)
        }

    def row_plugins(self, key: LaneKey) -> tuple[str, ...]:
        """Those that must see the table's rows. It is quick if no table has any."""
        return self.table(key).plugins if self.with_plugins and key.tenant in self.by_name else ()

    def dedupe(self, key: LaneKey) -> DedupeSettings | None:
        """As in `table`, which would cost each request more."""
        return self.table(key).dedupe if key.tenant in self._deduping else None

    async def close(self) -> None:
        await asyncio.sleep(0)  # lets a closer that was just spawned reach its `finally`
        await self._closing.stop()
        for client in self._clients.values():
            await client.close()


def _sets_dedupe(tenant: TenantSettings) -> bool:
    return any(table.dedupe is not None for table in tenant.tables.values())


def _login(settings: ClickHouseSettings) -> object:
    certificates = tuple(file.read_bytes() for file in settings.tls_files.values())
    return settings.urls, settings.user, settings.password, settings.timeout, certificates


def _digest(key: str) -> bytes:
    return hashlib.sha256(key.encode(errors="surrogateescape")).digest()


async def _close_later(client: Client) -> None:
    try:
        await asyncio.sleep(client.settings.timeout)
    finally:
        await client.close()
