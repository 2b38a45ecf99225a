"""Runs a request's rows through the `before_store` hooks of its table's plugins."""

import asyncio
import dataclasses
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from sidecar.formats.base import Framed, FramingError
from sidecar.metrics import Metrics
from sidecar.model import LaneKey, Shape, UserError
from sidecar.plugin import BeforeStore, RowsRefused
from sidecar.plugin_host.calls import ROW_HOOK, PluginFailed
from sidecar.plugin_host.plugins import Plugins
from sidecar.plugin_host.rows import Row, RowCodec
from sidecar.plugin_host.running import Running
from sidecar.tasks import THREAD_BYTES
from sidecar.tenants import Tenants

T = TypeVar("T")

_COST = 16
"""A byte takes about this many times as long here as in framing, for which `THREAD_BYTES` is tuned."""


class RowHooks:
    def __init__(self, plugins: Plugins, tenants: Tenants, metrics: Metrics) -> None:
        self._plugins = plugins
        self._tenants = tenants
        self._metrics = metrics
        self._bytes_in_hooks: Counter[LaneKey] = Counter()
        self._threads: defaultdict[LaneKey, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def apply(
        self, key: LaneKey, shape: Shape, framed: Framed, event: BeforeStore
    ) -> tuple[Shape, Framed]:
        """The rows to store in place of these, which may be none. `event` has all but the rows.

        Raises `RowsRefused` if the request is at fault, and `PluginFailed` if a plugin is.
        """
        size, busy = len(framed.data), self._bytes_in_hooks[key]
        # Requests that wait for a hung hook must leave memory for the tenant's other tables.
        if busy and busy + size > self._tenants.settings.server.intake_memory // 4:
            raise PluginFailed(f"the plugins of {key.table} are behind with earlier requests")
        self._bytes_in_hooks[key] += size
        try:
            return await self._apply(key, shape, framed, event)
        finally:
            self._bytes_in_hooks[key] -= size

    async def _apply(
        self, key: LaneKey, shape: Shape, framed: Framed, event: BeforeStore
    ) -> tuple[Shape, Framed]:
        size = _COST * len(framed.data)
        try:
            codec = RowCodec(shape, event.columns)
            rows = await self._offload(key, size, codec.read, framed)
        except RowsRefused as error:
            raise RowsRefused(f"plugins must see every row of {key.table}, but {error}") from None
        if not (plugins := await self._plugins_of(key)):
            return shape, framed
        for plugin in plugins:
            before, rows = len(rows), await _ask(plugin, key, dataclasses.replace(event, rows=rows))
            if len(rows) < before:
                self._metrics.rows_removed.labels(key.tenant, event.table, plugin.name).inc(
                    before - len(rows)
                )
            if not rows:
                return shape, Framed(b"", 0)
        try:
            return await self._offload(key, size, codec.write, rows)
        except FramingError as error:
            raise RowsRefused(
                f"the rows that the plugins of {key.table} gave cannot be stored: {error}"
            ) from None
        except (TypeError, ValueError, RecursionError) as error:
            cause = error if isinstance(error, TypeError) else type(error).__name__
            problem = UserError(f"it, or a plugin before it, gave a row that cannot be written ({cause})")
            raise plugins[-1].caller.failed(ROW_HOOK, problem) from None

    async def _offload(self, key: LaneKey, size: int, work: Callable[[Any], T], argument: Any) -> T:
        """One thread for each table. More would be no faster, and would starve the loop of the GIL."""
        if size < THREAD_BYTES:
            return work(argument)
        async with self._threads[key]:
            return await asyncio.to_thread(work, argument)

    async def _plugins_of(self, key: LaneKey) -> Sequence[Running]:
        """Waits out a reload, so that no row meets a plugin that has not been given its new settings."""
        while self._plugins.changing.intersection(self._tenants.row_plugins.get(key, ())):
            await self._plugins.switched.wait()
        names, running = self._tenants.row_plugins.get(key, ()), self._plugins.running
        if off := [name for name in names if name not in running]:
            raise PluginFailed(f"plugin {off[0]} is not running: `sidecar plugins` says why")
        return [running[name] for name in names]


async def _ask(plugin: Running, key: LaneKey, event: BeforeStore) -> list[Row]:
    answer = await plugin.before_store(key, event)
    rows = event.rows if answer is None else answer
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise plugin.caller.failed(ROW_HOOK, UserError("it must return a list of dicts, or None"))
    return rows
