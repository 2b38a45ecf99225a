"""One plugin from `setup` to stop: its hooks, tasks and metrics."""

import asyncio
import contextlib
import inspect
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from prometheus_client import Counter, Gauge

from sidecar.jetstream.errors import NatsAway
from sidecar.jetstream.state import Record
from sidecar.lanes.members import choose
from sidecar.lanes.namespace import Namespace
from sidecar.lanes.records import Lease
from sidecar.limiter import Limiter
from sidecar.metrics import Metrics
from sidecar.model import LaneKey, Table, UserError
from sidecar.plugin import Host, InsertError, Store
from sidecar.plugin_host.calls import HookCaller, PluginFailed
from sidecar.plugin_host.discovery import Prepared
from sidecar.tasks import Tasks, cancel
from sidecar.tenants import Tenants

M = TypeVar("M", Counter, Gauge)

_WAITING_EVENTS = 1000


@dataclass(frozen=True)
class Services:
    """What a plugin needs of the sidecar in order to run."""

    namespace: Namespace
    tenants: Tenants
    metrics: Metrics
    threads: Limiter
    make_host: Callable[["Running", "Services"], Host]
    preview: bool = False
    """The plugin is set up only to be asked about a reload: it runs no task and remembers nothing."""

    def timeout(self) -> float:
        return self.tenants.settings.plugins.hook_timeout


def _table_of(event: object) -> LaneKey | None:
    """The table that a hook's event is about, if it is about one."""
    tenant, table = getattr(event, "tenant", None), getattr(event, "table", None)
    if not (isinstance(tenant, str) and isinstance(table, str)):
        return None
    with contextlib.suppress(UserError):
        return LaneKey(tenant, Table.parse(table, ""))
    return None


class Running:
    def __init__(self, prepared: Prepared, services: Services) -> None:
        self.name = prepared.name
        self.key = f"plugin.{self.name.encode().hex()}"
        """Begins the keys of its records in NATS."""
        self.instance = prepared.instance
        self.hooks = prepared.hooks
        self.settings = prepared.settings
        self.tables = prepared.tables
        self.store: Store | None = None
        self.closers: list[Callable[[], Awaitable[None]]] = []
        self.caller = HookCaller(self.name, services.metrics, services.timeout, services.threads)
        self._services = services
        self._loop = asyncio.get_running_loop()
        self._tasks = Tasks()
        self._singletons = Tasks()
        self._errors: asyncio.Queue[InsertError] = asyncio.Queue(_WAITING_EVENTS)
        self._collectors: list[Counter | Gauge] = []
        self._stopped = self._has_singletons = False

    async def start(self) -> None:
        if "setup" in self.hooks:
            await self.call("setup", self._services.make_host(self, self._services))
        if "on_insert_error" in self.hooks:
            self._tasks.spawn(self._pass_errors(), f"{self.name} on_insert_error")

    async def stop(self) -> None:
        self._stopped = True
        with contextlib.suppress(PluginFailed):
            await self.caller.call("stop", self._tasks.stop)
        await self.resign()
        while self.closers:
            with contextlib.suppress(PluginFailed):
                await self.caller.call("stop", self.closers.pop())
        while self._collectors:
            self._services.metrics.registry.unregister(self._collectors.pop())

    async def resign(self) -> None:
        """Ends the plugin's singleton tasks, and only then releases the lease that lets it run them."""
        if self._has_singletons:
            with contextlib.suppress(PluginFailed):
                await self.caller.call("stop", self._singletons.stop)
            await self._release_lease()

    async def call(self, hook: str, argument: object) -> Any:
        implementation = self.hooks[hook]
        arguments = (argument for _ in implementation.argnames)
        return await self.caller.call(hook, implementation.function, *arguments, table=_table_of(argument))

    def notify(self, event: InsertError) -> None:
        """Queues the event for `on_insert_error`, or drops it if the plugin is too far behind."""
        try:
            self._errors.put_nowait(event)
        except asyncio.QueueFull:
            self._services.metrics.plugin_events_dropped.labels(self.name).inc()

    def spawn(self, work: Callable[[], Awaitable[None]], *, singleton: bool = False) -> None:
        if inspect.iscoroutine(work):
            work.close()
            raise UserError("spawn takes an async function, so that it can run it again: remove the ()")

        def start() -> None:
            if self._services.preview or self._stopped:
                return
            if singleton:
                self._has_singletons = True
                self._singletons.spawn(self._lead(work), f"{self.name} lease")
            else:
                self._tasks.spawn(self._supervise(work), f"{self.name} task")

        self._loop.call_soon_threadsafe(start)

    def add_metric(self, kind: type[M], name: str, description: str, labels: Sequence[str]) -> M:
        metric = kind(f"sidecar_{name}", description, labels, registry=self._services.metrics.registry)
        self._collectors.append(metric)
        return metric

    async def _pass_errors(self) -> None:
        while True:
            with contextlib.suppress(PluginFailed):
                await self.call("on_insert_error", await self._errors.get())

    async def _supervise(self, work: Callable[[], Awaitable[None]]) -> None:
        """Runs `work` until it returns, and again after each failure."""
        pause = 0.25
        while True:
            try:
                return await work()
            except (Exception, SystemExit) as error:
                self.caller.failed("task", error)
            except asyncio.CancelledError:
                if (task := asyncio.current_task()) and task.cancelling():
                    raise
                self.caller.failed("task", RuntimeError("something that it awaited was cancelled"))
            await asyncio.sleep(pause)
            pause = min(pause * 2, 10)

    async def _lead(self, work: Callable[[], Awaitable[None]]) -> None:
        """Runs `work` whenever this sidecar holds the plugin's lease."""
        while True:
            while not await self._leads(if_away=False):  # noqa: ASYNC110
                await asyncio.sleep(0.5)
            task = self._singletons.spawn(self._supervise(work), f"{self.name} singleton")
            while not task.done() and await self._leads(if_away=True):
                await asyncio.wait([task], timeout=1)
            if task.done():
                return
            await cancel(task)
            await self._release_lease()

    async def _leads(self, *, if_away: bool) -> bool:
        """Whether this sidecar should run the plugin's singletons now; `if_away` without NATS."""
        members = self._services.namespace.members
        chosen = choose((m for m in members.alive.values() if self.name in m.plugins), self.name)
        try:
            return bool(chosen and chosen.id == members.me.id and await members.acquire(self._lease()))
        except NatsAway:
            return if_away

    async def _release_lease(self) -> None:
        with contextlib.suppress(NatsAway):
            await self._services.namespace.members.release(self._lease())

    def _lease(self) -> Record[Lease]:
        return Record(self._services.namespace.state, f"{self.key}.lease", Lease())
