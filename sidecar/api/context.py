"""What the routes are given."""

from dataclasses import dataclass

from sidecar.allowance import Allowance
from sidecar.catalog import Catalog
from sidecar.control.orders import Orders
from sidecar.control.reload import Reloader
from sidecar.control.status import Status
from sidecar.deadletters.office import Office
from sidecar.delivery.crew import Crew
from sidecar.intake.intake import Intake
from sidecar.metrics import Metrics
from sidecar.plugin_host.plugins import Plugins
from sidecar.queue.errors import NatsAway
from sidecar.queue.namespace import Namespace
from sidecar.tenants import Tenants


@dataclass
class Context:
    tenants: Tenants
    namespace: Namespace
    catalog: Catalog
    intake: Intake
    crew: Crew
    office: Office
    status: Status
    orders: Orders
    reloader: Reloader
    plugins: Plugins
    metrics: Metrics
    memory: Allowance
    """For the bodies of requests in hand."""
    opened: bool = False
    """NATS has been reached, and the lanes, budgets and plugins are set up."""
    stopping: bool = False
    in_hand: int = 0
    """Requests on the ingest port that a stop must let finish."""

    @property
    def ready(self) -> bool:
        return self.opened and not self.stopping and self.namespace.connection.up and self.crew.healthy

    def require_open(self) -> None:
        if not self.opened:
            raise NatsAway("NATS has not been reached yet")

    def require_intake(self) -> None:
        self.require_open()
        if self.stopping:
            raise NatsAway("the sidecar is stopping")
