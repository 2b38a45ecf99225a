"""The `Host` that a plugin is handed. Its public members are exactly those of the protocol."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from typing import Any

import structlog
from msgspec.structs import replace
from prometheus_client import Counter, Gauge
from structlog.typing import FilteringBoundLogger

from sidecar.catalog import Catalog
from sidecar.clickhouse.client import Client
from sidecar.control.orders import LaneControl
from sidecar.deadletters.service import DeadLetterService
from sidecar.model import LaneKey
from sidecar.plugin import ClickHouse, ClickHouseError, Column, LaneStatus, Selection, Store, Table, UserError
from sidecar.plugin_host.running import Running, Services
from sidecar.settings.types import ClickHouseSettings
from sidecar.status.service import Status
from sidecar.tenants import Tenant


class PluginHost:
    """A plain `setup` runs in a thread, so the methods that are not async must be safe to call from one."""

    def __init__(
        self,
        catalog: Catalog,
        status: Status,
        lanes: LaneControl,
        dead_letters: DeadLetterService,
        plugin: Running,
        services: Services,
    ) -> None:
        self.settings = plugin.settings
        self.tables = plugin.tables
        self.namespace = services.namespace.name
        self.log: FilteringBoundLogger = structlog.get_logger().bind(plugin=plugin.name)
        self._plugin = plugin
        self._services = services
        self._catalog, self._status, self._lanes, self._dead_letters = catalog, status, lanes, dead_letters

    def counter(self, name: str, description: str, labels: Sequence[str] = ()) -> Counter:
        return self._plugin.add_metric(Counter, name, description, labels)

    def gauge(self, name: str, description: str, labels: Sequence[str] = ()) -> Gauge:
        return self._plugin.add_metric(Gauge, name, description, labels)

    async def status(self) -> Sequence[LaneStatus]:
        return await self._status.lanes()

    def clickhouse(self, tenant: str) -> ClickHouse:
        own = self._tenant(tenant)
        return PluginClickHouse(own.client, own.settings.clickhouse)

    async def columns(self, tenant: str, table: str) -> Sequence[Column]:
        known = await self._catalog.refresh(self._lane(tenant, table))
        if known.failure:
            raise ClickHouseError(known.failure)
        return known.definition.columns if known.definition else ()

    async def replay(self, selection: Selection, renames: Mapping[str, str] = {}) -> Mapping[str, int]:
        self._refuse_in_preview()
        tenant = self._tenant(selection.tenant)
        if selection.table:
            selection = replace(selection, table=str(self._lane(tenant.name, selection.table).table))
        counts = await self._dead_letters.replay(selection, tenant.settings.queue, tuple(renames.items()))
        return counts.tables

    async def pause(self, tenant: str, table: str) -> bool:
        self._refuse_in_preview()
        return await self._lanes.pause(self._lane(tenant, table))

    async def resume(self, tenant: str, table: str) -> bool:
        self._refuse_in_preview()
        return await self._lanes.resume(self._lane(tenant, table))

    async def flush(self, tenant: str, table: str, timeout: float = 20) -> bool:
        self._refuse_in_preview()
        return not (await self._lanes.flush(self._lane(tenant, table), timeout)).held

    def spawn(self, work: Callable[[], Awaitable[None]], *, singleton: bool = False) -> None:
        self._plugin.spawn(work, singleton=singleton)

    def on_stop(self, close: Callable[[], Awaitable[None]]) -> None:
        self._plugin.closers.append(close)

    async def recall(self) -> Any:
        return (await self._services.namespace.state.get(f"{self._plugin.key}.state", object))[0]

    async def remember(self, value: Any) -> None:
        if not self._services.preview:
            await self._services.namespace.state.put(f"{self._plugin.key}.state", value)

    def add_store(self, store: Store) -> None:
        self._plugin.store = store

    def _tenant(self, name: str) -> Tenant:
        if not (tenant := self._services.tenants.by_name.get(name)):
            raise UserError(f"there is no tenant {name}")
        return tenant

    def _lane(self, tenant: str, table: str) -> LaneKey:
        return LaneKey(tenant, Table.parse(table, self.clickhouse(tenant).database))

    def _refuse_in_preview(self) -> None:
        if self._services.preview:
            raise UserError(
                "setup also runs for a reload that may not happen: give orders from a task or a hook"
            )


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
