"""Drops, renames, masks, hashes and adds fields, by settings alone, before rows are stored."""

import asyncio
from collections import defaultdict
from typing import Any

from sidecar.plugin import BeforeStore, Host, Table, UserError, best_match, hookimpl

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
        self._threads: defaultdict[str, asyncio.Lock] = defaultdict(asyncio.Lock)
        unused, listed = set(settings.tables), [str(table) for table in host.tables]
        for database in {table.database for table in host.tables}:
            for name, rules in settings.tables.items():
                full = str(Table.parse(name, database))
                if best_match(listed, full) and Table.parse(full, "").database == database:
                    if full in self._transformers:
                        raise _needs_rules(full)
                    self._transformers[full] = Transformer(rules, settings.hash_key)
                    unused.discard(name)
        if bare := [table for table in listed if not best_match(self._transformers, table)]:
            raise _needs_rules(bare[0])
        if unused:
            raise UserError(
                f"the rules for {min(unused)} would never run: "
                f'add plugins = ["transform"] under [tables."{min(unused)}"], or remove them'
            )

    @hookimpl
    async def before_store(self, event: BeforeStore) -> list[dict[str, Any]]:
        name = best_match(self._transformers, event.table) or event.table
        transformer = self._transformers[name]
        if len(event.rows) <= _ROWS_IN_THE_LOOP:
            return transformer.apply(event)
        async with self._threads[name]:  # more threads would only compete for the GIL
            return await asyncio.to_thread(transformer.apply, event)


def _needs_rules(table: str) -> UserError:
    section = f'[plugins.transform.tables."{table}"]'
    return UserError(f"{table} names this plugin, so it needs exactly one {section}")
