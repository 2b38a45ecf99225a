"""What the routes are given."""

import asyncio
import contextlib
from dataclasses import dataclass, field

from sidecar.catalog import Catalog
from sidecar.control.orders import LaneControl
from sidecar.control.retirement import Retirer
from sidecar.deadletters.service import DeadLetterService
from sidecar.delivery.supervisor import LaneSupervisor
from sidecar.intake.intake import Intake
from sidecar.jetstream.errors import NatsAway
from sidecar.lanes.namespace import Namespace
from sidecar.metrics import Metrics
from sidecar.plugin_host.plugins import Plugins
from sidecar.reload.reloader import Reloader
from sidecar.resources import Resources
from sidecar.status.service import Status
from sidecar.status.unprotected import UnprotectedInserts
from sidecar.tenants import Tenants
from sidecar.units import Secret
from sidecar.workers.metrics import MetricSums
from sidecar.workers.processes import Workers

_OPENING_SECONDS = 2


@dataclass
class Context:
    tenants: Tenants
    namespace: Namespace
    catalog: Catalog
    intake: Intake
    supervisor: LaneSupervisor
    dead_letters: DeadLetterService
    status: Status
    orders: LaneControl
    retirer: Retirer
    reloader: Reloader
    plugins: Plugins
    metrics: Metrics
    sums: MetricSums
    workers: Workers
    resources: Resources
    opening: asyncio.Event = field(default_factory=asyncio.Event)
    """Set once NATS has been reached, and the lanes, budgets and plugins are set up."""
    unprotected: UnprotectedInserts = field(default_factory=UnprotectedInserts)
    ops_token: Secret = field(default_factory=Secret)
    """`server.ops_token`, or else the data folder's. While it is empty, /v1/ops refuses everyone."""
    stopping: bool = False
    in_hand: int = 0
    """Requests on the ingest port that a stop must let finish."""

    @property
    def opened(self) -> bool:
        return self.opening.is_set()

    @property
    def ready(self) -> bool:
        return self.opened and not self.stopping and self.namespace.connection.up and self.supervisor.healthy

    async def wait_for_opening(self) -> None:
        """The port opens first, and an application that starts beside us may write at once."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_OPENING_SECONDS):
                await self.opening.wait()

    def require_open(self) -> None:
        if not self.opened:
            if self.namespace.disk:
                self.namespace.disk.require()
            raise NatsAway("NATS has not been reached yet")

    def require_intake(self) -> None:
        if not self.opening.is_set():
            self.require_open()
        if self.stopping:
            raise NatsAway("the sidecar is stopping")
