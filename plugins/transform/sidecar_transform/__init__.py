"""Drops, renames, masks, hashes and adds fields, by settings alone, before rows are stored."""

import asyncio
from typing import Any

from sidecar.plugin import BeforeStore, Host, Table, UserError, hookimpl

from .rules import Transformer
from .settings import Settings

__all__ = ["Plugin", "Settings"]

_ROWS_IN_THE_LOOP = 200
"""More rows than this go to a thread, so that other requests are not held up."""


class Plugin:
    Settings = Settings

    @hookimpl
    async def setup(self, host: Host) -> None:
        """Rules and tables must match both ways, since a misspelt name would leave a table unmasked."""
        settings: Settings = host.settings
        self._transformers: dict[str, Transformer] = {}
        self._threads = {str(table): asyncio.Lock() for table in host.tables}
        unused = set(settings.tables)
        for table in host.tables:
            names = [name for name in settings.tables if Table.parse(name, table.database) == table]
            if len(names) != 1:
                raise UserError(
                    f'{table} names this plugin, so it needs exactly one [plugins.transform.tables."{table}"]'
                )
            self._transformers[str(table)] = Transformer(settings.tables[names[0]], settings.hash_key)
            unused.discard(names[0])
        if unused:
            raise UserError(
                f"the rules for {min(unused)} would never run: "
                f'add plugins = ["transform"] under [tables."{min(unused)}"], or remove them'
            )

    @hookimpl
    async def before_store(self, event: BeforeStore) -> list[dict[str, Any]]:
        transformer = self._transformers[event.table]
        if len(event.rows) <= _ROWS_IN_THE_LOOP:
            return transformer.apply(event)
        async with self._threads[event.table]:  # more threads would only compete for the GIL
            return await asyncio.to_thread(transformer.apply, event)
