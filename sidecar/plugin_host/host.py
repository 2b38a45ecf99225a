"""The `Host` that a plugin is handed. Its public members are exactly those of the protocol."""

from collections.abc import Awaitable, Callable, Sequence
from typing import Any

import structlog
from prometheus_client import Counter, Gauge
from structlog.typing import FilteringBoundLogger

from sidecar.plugin import ClickHouse, LaneStatus, Store
from sidecar.plugin_host.running import Running
from sidecar.plugin_host.services import Services


class PluginHost:
    """A plain `setup` runs in a thread, so the methods that are not async must be safe to call from one."""

    def __init__(self, plugin: Running, services: Services) -> None:
        self.settings = plugin.settings
        self.tables = plugin.tables
        self.namespace = services.namespace.name
        self.log: FilteringBoundLogger = structlog.get_logger().bind(plugin=plugin.name)
        self._plugin = plugin
        self._services = services

    def counter(self, name: str, description: str, labels: Sequence[str] = ()) -> Counter:
        return self._plugin.add_metric(Counter, name, description, labels)

    def gauge(self, name: str, description: str, labels: Sequence[str] = ()) -> Gauge:
        return self._plugin.add_metric(Gauge, name, description, labels)

    async def status(self) -> Sequence[LaneStatus]:
        return await self._services.status()

    def clickhouse(self, tenant: str) -> ClickHouse:
        return self._services.clickhouse(tenant)

    def spawn(self, work: Callable[[], Awaitable[None]], *, singleton: bool = False) -> None:
        self._plugin.spawn(work, singleton=singleton)

    def on_stop(self, close: Callable[[], Awaitable[None]]) -> None:
        self._plugin.closers.append(close)

    async def recall(self) -> Any:
        return await self._services.recall(self._plugin.name)

    async def remember(self, value: Any) -> None:
        if not self._services.trial:
            await self._services.remember(self._plugin.name, value)

    def add_store(self, store: Store) -> None:
        self._plugin.store = store
