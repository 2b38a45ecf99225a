"""Wires the parts together, and starts and stops them in order."""

import asyncio
import contextlib
import functools
import secrets
import socket
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import structlog

from sidecar.api.context import Context
from sidecar.api.server import IngestRunner, Listener, ops_runner
from sidecar.catalog import Catalog
from sidecar.control.host import PluginHost
from sidecar.control.orders import LaneControl
from sidecar.control.retirement import Retirer
from sidecar.deadletters.service import DeadLetterService
from sidecar.delivery.context import Shared
from sidecar.delivery.supervisor import LaneSupervisor
from sidecar.embedded.data_dir import lock_data_dir
from sidecar.embedded.nats import EmbeddedNats
from sidecar.intake.intake import Intake
from sidecar.jetstream.errors import NatsAway
from sidecar.lanes.members import Member
from sidecar.lanes.namespace import Namespace
from sidecar.logs import Throttle
from sidecar.metrics import Metrics
from sidecar.model import UserError
from sidecar.plugin_host.plugins import PluginPlan, Plugins
from sidecar.plugin_host.running import Services
from sidecar.reload.reloader import Reloader
from sidecar.resources import Resources
from sidecar.settings import contact
from sidecar.settings.load import Source
from sidecar.settings.types import NatsSettings, Settings
from sidecar.status.service import Status
from sidecar.tasks import Tasks, cancel
from sidecar.tenants import Tenants
from sidecar.units import Secret
from sidecar.workers.metrics import MetricSums, summable
from sidecar.workers.processes import Boot, Workers

log = structlog.get_logger()

_RETRY_SECONDS = 0.5


class Sidecar:
    """`async with Sidecar(source) as sidecar:` runs one in the current loop."""

    context: Context

    def __init__(
        self,
        source: Source,
        *,
        plugins: Mapping[str, Any] | None = None,
        on_settings: Callable[[Settings], None] = lambda settings: None,
    ) -> None:
        """`plugins` count as installed under these names. `on_settings` hears of each adopted reload."""
        self.url = self.ops_url = ""
        self.nats: EmbeddedNats | None = None
        self.workers = Workers()
        self._given_plugins = bool(plugins)
        self._source = source
        self._plugins = Plugins(plugins or {})
        self._on_settings = on_settings
        self._tasks = Tasks()
        self._complaints = Throttle()
        self._exit = contextlib.AsyncExitStack()

    async def __aenter__(self) -> "Sidecar":
        try:
            await self._start()
        except BaseException:
            await self._exit.aclose()
            raise
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._exit.aclose()

    async def failed(self) -> None:
        """Raises if the sidecar cannot go on, as when NATS turns out to be too old. It never returns."""
        await asyncio.shield(self._connecting)

    async def _start(self) -> None:
        settings = self._source.load()
        plan = self._plugins.plan(settings)
        if self._given_plugins and settings.server.workers > 1:
            raise UserError("server.workers needs installed plugins, since each worker loads its own")
        self._boot = boot = await self._find_nats(settings)
        namespace = boot.namespace()
        self._exit.push_async_callback(namespace.connection.close)
        self.context = context = self._wire(settings, namespace, delivers=settings.server.role != "ingest")
        for close in (context.tenants.close, context.catalog.stop, context.status.stop, self._plugins.stop):
            self._exit.push_async_callback(close)

        server = settings.server
        self._ingest = ingest = Listener(IngestRunner(context), context, tls=bool(server.cert_file))
        ops = Listener(ops_runner(context), context, tls=server.ops_tls)
        context.ops_token = _ops_token(settings)
        for close in (self.workers.stop, self._tasks.stop, ops.close, context.intake.stop, ingest.close):
            self._exit.push_async_callback(close)
        # The ports come first: probes are answered while NATS is away, and one in use changes nothing stored.
        await ops.open(server.ops_listen, "server.ops_listen")
        if server.role != "deliver":
            await ingest.open(server.listen, "server.listen")
        self.url, self.ops_url = ingest.url, ops.url
        self._write_addresses(settings)
        self._exit.push_async_callback(self._drain, ingest)

        await self._connect(plan)
        self._connecting = asyncio.create_task(self._stay_connected(plan))
        self._exit.push_async_callback(cancel, self._connecting)
        log.info(
            "started", listen=self.url or None, ops=self.ops_url, role=server.role, plugins=list(plan.plugins)
        )

    def _write_addresses(self, settings: Settings) -> None:
        server = settings.server
        url = self.url or server.listen.url(tls=bool(server.cert_file))
        cert_file = server.cert_file and str(Path(server.cert_file).absolute())
        with contextlib.suppress(OSError):  # the commands then go by the settings
            contact.write_addresses(Path(server.data_dir), contact.Addresses(url, self.ops_url, cert_file))

    async def _find_nats(self, settings: Settings) -> Boot:
        name, nats = settings.server.name or socket.gethostname(), settings.nats
        if nats.urls:
            return Boot(settings, nats, Member(secrets.token_hex(8), name), None)
        if settings.server.role == "ingest":
            raise UserError(
                "with the role ingest on embedded NATS, nobody could deliver the rows: "
                "set nats.url and nats.namespace, or leave the role out"
            )
        directory = Path.cwd() / settings.server.data_dir
        self._exit.enter_context(lock_data_dir(directory))
        self.nats = server = EmbeddedNats(directory / "nats", binary=nats.binary)
        await server.start()
        self._exit.push_async_callback(server.stop)
        own = NatsSettings(server.url, "embedded", user=server.user, password=Secret(server.password))
        # The folder's lock makes us the only member, so a fixed id takes over the last run's leases at once.
        return Boot(settings, own, Member("embedded", name), directory)

    def _wire(self, settings: Settings, namespace: Namespace, *, delivers: bool) -> Context:
        metrics, tenants, plugins, server = Metrics(), Tenants(settings), self._plugins, settings.server
        catalog = Catalog(namespace, tenants)
        dead_letters = DeadLetterService(namespace, tenants, plugins, metrics)
        resources = Resources(server)
        shared = Shared(namespace, tenants, catalog, dead_letters, plugins, metrics, resources)
        supervisor = LaneSupervisor(shared, delivers=delivers)
        intake = Intake(namespace, tenants, catalog, metrics, plugins, resources)
        status = Status(namespace, tenants, dead_letters, intake.refused, metrics)

        async def adopted(new: Settings) -> None:
            resources.resize(new.server)
            if new.nats.urls:
                namespace.connection.use_login(new.nats)
            supervisor.settings_changed()
            self._on_settings(new)
            if self.workers.is_main:
                self.context.ops_token = _ops_token(new)
                await self.workers.tell("settings", new)

        sums = MetricSums(metrics.registry)
        self.workers.handlers["metrics"] = lambda: summable(metrics.registry)
        self.workers.handlers["refusals"] = intake.refused.counts

        namespace.on_retired += (metrics.forget, sums.forget, catalog.forget, intake.forget)
        orders = LaneControl(namespace, tenants, catalog)
        make_host = functools.partial(PluginHost, catalog, status, orders, dead_letters)
        services = Services(namespace, tenants, metrics, resources.plugin_threads, make_host)
        return Context(
            tenants=tenants,
            namespace=namespace,
            catalog=catalog,
            intake=intake,
            supervisor=supervisor,
            dead_letters=dead_letters,
            status=status,
            orders=orders,
            retirer=Retirer(namespace, tenants, dead_letters),
            reloader=Reloader(self._source, plugins, services, adopted),
            plugins=plugins,
            metrics=metrics,
            sums=sums,
            workers=self.workers,
            resources=resources,
        )

    async def _stay_connected(self, plan: PluginPlan) -> None:
        while True:
            await asyncio.sleep(_RETRY_SECONDS)
            await self._connect(plan)

    async def _connect(self, plan: PluginPlan) -> None:
        """One try at whatever is not done yet. Until the first success, a fault in the settings is fatal."""
        context, connection = self.context, self.context.namespace.connection
        try:
            if not connection.generation:
                await connection.connect()
            if not context.opened:
                await self._open(plan)
        except (NatsAway, UserError) as error:
            if isinstance(error, UserError) and not context.opened:
                raise
            if self._complaints.allows():
                log.warning("waiting for NATS; inserts get 503 meanwhile", error=str(error))

    async def _open(self, plan: PluginPlan) -> None:
        context, namespace = self.context, self.context.namespace
        await namespace.state.create()
        await namespace.members.beat()  # to be seen by a sidecar that starts now with another ClickHouse
        await namespace.refresh_lanes()
        await context.reloader.start(plan)
        await context.supervisor.start()
        context.status.start()
        self._tasks.spawn(namespace.carry_signals(), "carry signals")
        self._tasks.spawn(context.reloader.watch(), "watch the settings")
        self._tasks.spawn(context.reloader.keep_asking(), "retry deferred budgets")
        self._tasks.spawn(context.retirer.run(), "retire idle lanes")
        self.workers.start(self._current_boot, self._ingest.sockets, context.resources)
        context.opening.set()

    def _current_boot(self) -> Boot:
        settings = self.context.tenants.settings
        nats = settings.nats if settings.nats.urls else self._boot.nats
        return self._boot._replace(settings=settings, nats=nats)

    async def _finish_requests(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while self.context.in_hand and time.monotonic() < deadline:  # noqa: ASYNC110
            await asyncio.sleep(0.01)

    async def _drain(self, ingest: Listener) -> None:
        """Stops intake, lets the requests in hand finish, and delivers what it can in the time left."""
        context, seconds = self.context, self.context.tenants.settings.server.drain_timeout
        deadline = time.monotonic() + seconds
        context.stopping = True
        ingest.stop_listening()
        context.supervisor.hurry()  # some of those requests are waiting for delivery
        await asyncio.gather(self._finish_requests(seconds / 2), self.workers.finish(seconds * 0.6))
        if self.workers.channels:  # a signal about a worker's last rows may not have come
            with contextlib.suppress(NatsAway, TimeoutError):
                await asyncio.wait_for(context.namespace.refresh_lanes(), seconds / 10)
            context.supervisor.hurry()
        await self._plugins.resign()
        await context.supervisor.stop(deadline - time.monotonic())
        context.intake.stop_waiting()
        if context.opened:
            left = [str(lane.key.table) for lane in context.namespace.existing() if lane.has_backlog]
            log.info("stopped", tables_with_rows_stored=left[:20])


def _ops_token(settings: Settings) -> Secret:
    """A folder that cannot be written, as on a full disk, closes /v1/ops but stops no delivery."""
    server = settings.server
    try:
        return server.ops_token or contact.ensure_token(Path(server.data_dir))
    except OSError as error:
        log.warning(
            "/v1/ops is closed, since no token can be kept: set server.ops_token, or mend server.data_dir",
            error=str(error),
        )
        return Secret()
