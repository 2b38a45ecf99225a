"""Runs a request's rows through the `before_store` hooks of its table's plugins."""

import asyncio
import contextlib
import dataclasses
from collections import defaultdict
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from typing import Any, TypeVar

from sidecar.formats.base import Framed, FramingError
from sidecar.limiter import Limiter
from sidecar.metrics import Metrics
from sidecar.model import LaneKey, Shape, UserError
from sidecar.plugin import BeforeStore, RowsRefused
from sidecar.plugin_host.calls import ROW_HOOK, PluginFailed
from sidecar.plugin_host.pieces import RowPieces
from sidecar.plugin_host.plugins import Plugins
from sidecar.plugin_host.rows import Row, RowCodec
from sidecar.plugin_host.running import Running
from sidecar.resources import WHOLE_REQUEST_BYTES
from sidecar.tasks import THREAD_BYTES, in_thread, offload
from sidecar.tenants import Tenants

T = TypeVar("T")

_PIECE_BYTES = 16 << 20
"""The most that the rows of one call of a hook take as Python objects, unless it is a single row."""


class RowHooks:
    def __init__(self, plugins: Plugins, tenants: Tenants, metrics: Metrics, memory: Limiter) -> None:
        self._plugins = plugins
        self._tenants = tenants
        self._metrics = metrics
        self._memory = memory
        self._threads: defaultdict[LaneKey, asyncio.Lock] = defaultdict(asyncio.Lock)

    async def apply(
        self, key: LaneKey, shape: Shape, framed: Framed, event: BeforeStore, on_growth: Callable[[int], None]
    ) -> tuple[Shape, Framed]:
        """The rows to store in place of these, which may be none. `event` has all but the rows.

        `on_growth` hears of their size so far. Raises `RowsRefused` if the request is at fault, and
        `PluginFailed` if a plugin is.
        """
        with _unseen(key):
            codec = RowCodec(shape, event.columns)
        pieces, written = await offload(len(framed.data), codec.pieces, framed), 0
        plugins: Sequence[Running] = ()
        while pieces:
            async with self._memory_for(key, pieces) as size:
                with _unseen(key):
                    rows = await self._offload(key, size, lambda: codec.read(pieces.take(size)))
                plugins = await self._plugins_of(key)
                rows = await self._ask_each(plugins, key, dataclasses.replace(event, rows=rows))
                if rows:
                    with _unwritable(key, plugins):
                        written += await self._offload(key, size, codec.write, rows)
                del rows
            on_growth(written)
        with _unwritable(key, plugins):
            return await self._offload(key, written, codec.finish)

    @contextlib.asynccontextmanager
    async def _memory_for(self, key: LaneKey, pieces: RowPieces) -> AsyncIterator[int]:
        """Yields what the next piece may take, which is less in a crowd."""
        least = pieces.size
        if least > WHOLE_REQUEST_BYTES:
            with _unseen(key):
                least = max(WHOLE_REQUEST_BYTES, await offload(pieces.size, pieces.next_row_size))
        grant, seconds = self._memory.grant(key), self._tenants.settings.plugins.hook_timeout
        try:
            try:
                async with asyncio.timeout(seconds):
                    await grant.wait(max(least, min(pieces.size, _PIECE_BYTES)), least=least)
            except TimeoutError:
                behind = f"the plugins of {key.table} are behind with earlier requests"
                raise PluginFailed(f"{behind}, which leave no {self._memory.name}") from None
            yield grant.size
        finally:
            grant.release()

    async def _ask_each(self, plugins: Sequence[Running], key: LaneKey, event: BeforeStore) -> list[Row]:
        rows = event.rows
        for plugin in plugins:
            before, rows = len(rows), await _ask(plugin, dataclasses.replace(event, rows=rows))
            if len(rows) < before:
                self._metrics.rows_removed.labels(key.tenant, event.table, plugin.name).inc(
                    before - len(rows)
                )
            if not rows:
                break
        return rows

    async def _offload(self, key: LaneKey, size: int, work: Callable[..., T], *arguments: Any) -> T:
        """One thread for each table. More would be no faster, and would starve the loop of the GIL."""
        if size < THREAD_BYTES:
            return work(*arguments)
        async with self._threads[key]:
            return await in_thread(work, *arguments)

    async def _plugins_of(self, key: LaneKey) -> Sequence[Running]:
        """Waits out a reload, so that no row meets a plugin that has not been given its new settings."""
        while self._plugins.changing.intersection(self._tenants.row_plugins(key)):
            await self._plugins.switched.wait()
        names, running = self._tenants.row_plugins(key), self._plugins.running
        if off := [name for name in names if name not in running]:
            raise PluginFailed(f"plugin {off[0]} is not running: `sidecar plugins` says why")
        return [running[name] for name in names]


@contextlib.contextmanager
def _unseen(key: LaneKey) -> Iterator[None]:
    try:
        yield
    except RowsRefused as error:
        raise RowsRefused(f"plugins must see every row of {key.table}, but {error}") from None


@contextlib.contextmanager
def _unwritable(key: LaneKey, plugins: Sequence[Running]) -> Iterator[None]:
    try:
        yield
    except FramingError as error:
        raise RowsRefused(
            f"the rows that the plugins of {key.table} gave cannot be stored: {error}"
        ) from None
    except (TypeError, ValueError, RecursionError) as error:
        cause = error if isinstance(error, TypeError) else type(error).__name__
        problem = UserError(f"it, or a plugin before it, gave a row that cannot be written ({cause})")
        raise plugins[-1].caller.failed(ROW_HOOK, problem) from None


async def _ask(plugin: Running, event: BeforeStore) -> list[Row]:
    try:
        answer = await plugin.call(ROW_HOOK, event)
    except PluginFailed:
        event.rows.clear()  # or a thread that hangs would keep them in memory
        raise
    rows = event.rows if answer is None else answer
    if not isinstance(rows, list) or not all(isinstance(row, dict) for row in rows):
        raise plugin.caller.failed(ROW_HOOK, UserError("it must return a list of dicts, or None"))
    return rows
