"""Keeps dead letters in a table of their tenant's ClickHouse."""

from sidecar.plugin import DeadLetters, Host, hookimpl

from .settings import Settings
from .store import TableStore

__all__ = ["Plugin", "Settings"]


class Plugin:
    Settings = Settings

    @hookimpl
    async def setup(self, host: Host) -> None:
        self.store = TableStore(host)
        host.add_store(self.store)
        host.spawn(self.store.apply_ttl)

    @hookimpl
    async def on_dead_letter(self, event: DeadLetters) -> None:
        await self.store.add(event.tenant, event.table, event.letters)
