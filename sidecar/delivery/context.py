"""What the parts of delivery share: for all lanes, and for one lane while this sidecar works it."""

import time
import weakref
from dataclasses import dataclass, field
from typing import Protocol

import structlog
from msgspec.structs import replace

from sidecar.catalog import Catalog
from sidecar.clickhouse.client import Client
from sidecar.clickhouse.inserts import Inserter
from sidecar.delivery.backoff import Gate
from sidecar.delivery.progress import Progress
from sidecar.limiter import MemoryLimiter
from sidecar.metrics import Metrics
from sidecar.model import DeadLetter, Failure
from sidecar.plugin import InsertError
from sidecar.plugin_host.plugins import Plugins
from sidecar.queue.lane import Lane
from sidecar.queue.namespace import Namespace
from sidecar.settings import TableSettings
from sidecar.tenants import Tenant, Tenants


class Stuck(Exception):
    """The lane cannot go on for now, and must back off."""

    def __init__(self, failure: Failure, why: str = "") -> None:
        self.failure = (
            replace(failure, message=f"{why}. ClickHouse said: {failure.message}") if why else failure
        )


class NoRoom(Stuck):
    """A row must become a dead letter, and they are full."""


class Interrupted(Exception):
    """An order came, or the lane is to be handed over. All is recorded, so the batch can be left."""


def own_fault(error: Exception) -> str:
    """For status. The error's own text may hold a row."""
    return f"the sidecar met a fault of its own ({type(error).__name__}): see its log"


class Home(Protocol):
    """The lane's dead letters, as far as delivery needs them."""

    async def make_room(self, size: int, *, parking: bool) -> None:
        """Raises `Full` or `TooLarge` unless the dead-letter lane then exists and can take `size` bytes."""

    async def find_parked(self, letter_id: str = "") -> DeadLetter | None:
        """The one with this id, or any. Raises `PluginFailed` if a store that may have it does not answer."""

    async def forget(self, letter: DeadLetter) -> None: ...


@dataclass
class Shared:
    namespace: Namespace
    tenants: Tenants
    catalog: Catalog
    plugins: Plugins
    metrics: Metrics
    batches: MemoryLimiter
    """For batches as stored."""
    unpacked: MemoryLimiter
    """For statements that have been decompressed, to be searched or dead-lettered."""
    gates: weakref.WeakKeyDictionary[Client, Gate] = field(default_factory=weakref.WeakKeyDictionary)

    def gate(self, client: Client) -> Gate:
        if client not in self.gates:
            self.gates[client] = Gate()
        return self.gates[client]


class LaneContext:
    def __init__(self, shared: Shared, lane: Lane, home: Home) -> None:
        self.shared = shared
        self.lane = lane
        self.home = home
        self.progress = Progress(lane)
        self.log = structlog.get_logger().bind(tenant=lane.key.tenant, table=str(lane.key.table))
        self.orders_changed = True
        self.retiring = False
        self.warned_of_repeats = False
        self.take_settings()

    def take_settings(self) -> None:
        """Moves to the settings in force, which then hold until the next call."""
        tenants, key = self.shared.tenants, self.lane.key
        if key.tenant not in tenants.by_name:
            self.retiring = True
            return
        self.tenant: Tenant = tenants.by_name[key.tenant]
        self.table: TableSettings = tenants.table(key)
        self.inserter = Inserter(self.tenant.client, key.table, self.table.settings)

    def checkpoint(self) -> None:
        if self.orders_changed or self.retiring:
            raise Interrupted

    def count_failure(self, failure: Failure, rows: int) -> None:
        cursor, (tenant, table) = self.progress.cursor, self.lane.labels
        self.progress.note(retries_total=cursor.retries_total + 1)
        self.shared.metrics.retries.labels(tenant, table, failure.kind).inc()
        self.shared.plugins.insert_error(
            InsertError(
                tenant=tenant,
                table=table,
                code=failure.code,
                message=failure.message,
                kind=failure.kind,
                attempt=cursor.trouble.attempts + 1 if cursor.trouble else 1,
                rows=rows,
            )
        )

    def count_delivery(self, rows: int) -> None:
        self.progress.note(delivered_total=self.progress.cursor.delivered_total + rows)
        self.shared.metrics.rows_delivered.labels(*self.lane.labels).inc(rows)
        self.end_trouble()

    def end_trouble(self) -> None:
        if trouble := self.progress.cursor.trouble:
            self.log.info("delivery has resumed", after_seconds=round(time.time() - trouble.since, 1))
            self.progress.note(trouble=None)
