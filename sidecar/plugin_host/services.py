"""The parts of the sidecar that stand behind every plugin's `Host`."""

import contextlib
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

from sidecar.catalog import Catalog
from sidecar.clickhouse.client import Client
from sidecar.metrics import Metrics
from sidecar.model import LaneKey, Pairs, Selection, UserError
from sidecar.plugin import ClickHouse, LaneStatus
from sidecar.queue.errors import NatsAway
from sidecar.queue.members import choose
from sidecar.queue.namespace import Namespace
from sidecar.queue.records import Lease
from sidecar.queue.state import Record
from sidecar.settings import ClickHouseSettings
from sidecar.settings.types import QueueSettings
from sidecar.tenants import Tenant, Tenants


class LaneOrders(Protocol):
    """What plugins may ask of `control`, which is a layer above."""

    async def pause(self, key: LaneKey) -> bool: ...

    async def resume(self, key: LaneKey) -> bool: ...

    async def flush(self, key: LaneKey, seconds: float) -> tuple[object, ...]:
        """The first item is None unless rows are still held."""


class ReplayCounts(Protocol):
    @property
    def tables(self) -> Mapping[str, int]: ...


@dataclass(frozen=True)
class Services:
    namespace: Namespace
    tenants: Tenants
    metrics: Metrics
    status: Callable[[], Awaitable[Sequence[LaneStatus]]]
    catalog: Catalog
    lanes: LaneOrders
    replay: Callable[[Selection, QueueSettings, Pairs], Awaitable[ReplayCounts]]
    trial: bool = False
    """The plugin is set up only to be asked about a reload: it runs no task and remembers nothing."""

    def timeout(self) -> float:
        return self.tenants.settings.plugins.hook_timeout

    def tenant(self, name: str) -> Tenant:
        if name not in self.tenants.by_name:
            raise UserError(f"there is no tenant {name}")
        return self.tenants.by_name[name]

    def clickhouse(self, tenant: str) -> ClickHouse:
        own = self.tenant(tenant)
        return PluginClickHouse(own.client, own.settings.clickhouse)

    async def leads(self, plugin: str, *, leading: bool) -> bool:
        """Whether this sidecar should run a plugin's singletons now. Without NATS, nothing changes."""
        members = self.namespace.members
        chosen = choose((member for member in members.alive.values() if plugin in member.plugins), plugin)
        try:
            return bool(chosen and chosen.id == members.me.id and await members.acquire(self._lease(plugin)))
        except NatsAway:
            return leading

    async def resign(self, plugin: str) -> None:
        with contextlib.suppress(NatsAway):
            await self.namespace.members.release(self._lease(plugin))

    async def recall(self, plugin: str) -> Any:
        return (await self.namespace.state.get(f"plugin.{plugin.encode().hex()}.state", object))[0]

    async def remember(self, plugin: str, value: Any) -> None:
        await self.namespace.state.put(f"plugin.{plugin.encode().hex()}.state", value)

    def _lease(self, plugin: str) -> Record[Lease]:
        return Record(self.namespace.state, f"plugin.{plugin.encode().hex()}.lease", Lease())


class PluginClickHouse:
    """A tenant's client without its settings, which hold the password."""

    def __init__(self, client: Client, settings: ClickHouseSettings) -> None:
        self.database = settings.database
        self.replicas = len(settings.urls)
        self._client = client

    async def query(self, sql: str, settings: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
        return await self._client.query(sql, settings)

    async def insert(
        self, statement: str, body: bytes, settings: Mapping[str, Any], encoding: str = ""
    ) -> None:
        await self._client.insert(statement, body, settings, encoding)
