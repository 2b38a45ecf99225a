"""What the parts of delivery share: for all lanes, and for one lane while this sidecar works it."""

import time
from dataclasses import dataclass

import structlog

from sidecar.catalog import Catalog
from sidecar.clickhouse import codes
from sidecar.clickhouse.describe import Caveat, Definition
from sidecar.clickhouse.inserts import ANY_PARTITIONS, Inserter
from sidecar.deadletters.service import DeadLetterService
from sidecar.deadletters.worker import DeadLetterWorker
from sidecar.delivery.binary import BodyReader
from sidecar.delivery.errors import Interrupted, Stuck
from sidecar.delivery.evidence import digest
from sidecar.delivery.letters import DeadLetterWriter
from sidecar.delivery.pieces import Pieces
from sidecar.delivery.repeats import RepeatedRequests
from sidecar.delivery.rows import Target
from sidecar.delivery.state import WorkerState
from sidecar.lanes import transitions
from sidecar.lanes.budget import Budget
from sidecar.lanes.cursor import CursorOwner
from sidecar.lanes.ids import IdLogs
from sidecar.lanes.lane import Lane
from sidecar.lanes.namespace import Namespace
from sidecar.lanes.stream import Pool
from sidecar.metrics import Metrics
from sidecar.model import Failure, Kind
from sidecar.plugin import InsertError
from sidecar.plugin_host.plugins import Plugins
from sidecar.ranges import Ranges
from sidecar.resources import Resources
from sidecar.settings.types import TableSettings
from sidecar.tenants import Tenant, Tenants


@dataclass
class Shared:
    namespace: Namespace
    tenants: Tenants
    catalog: Catalog
    dead_letters: DeadLetterService
    plugins: Plugins
    metrics: Metrics
    resources: Resources


class LaneContext:
    def __init__(self, shared: Shared, lane: Lane) -> None:
        self.shared = shared
        self.lane = lane
        self.cursor = CursorOwner(lane)
        self.state = WorkerState()
        self.letters = DeadLetterWorker(shared.dead_letters, lane)
        self.writer = DeadLetterWriter(self.letters, self.cursor)
        self.log = structlog.get_logger().bind(tenant=lane.key.tenant, table=str(lane.key.table))
        self.bodies = BodyReader(shared.resources.unpacked, lane.key, self.warn_once, lambda: self.table)
        self.ids = IdLogs(shared.namespace, lane)
        self.repeats = RepeatedRequests(self.ids, self.warn_of_repeats)
        self.views_that_took_rows: set[str] | None = None
        """The queries of the table's views at the last delivery by this worker."""
        self.definition: Definition | None = None
        """As `describe` last found it."""
        self._warned: set[Caveat] = set()
        self.take_settings()

    @property
    def budget(self) -> Budget:
        return self.shared.namespace.budget(self.tenant.name, Pool.QUEUE)

    def take_settings(self) -> None:
        """Moves to the settings in force, which then hold until the next call."""
        tenants, key = self.shared.tenants, self.lane.key
        if key.tenant not in tenants.by_name:
            self.state.retiring = True
            return
        self.tenant: Tenant = tenants.by_name[key.tenant]
        self.table: TableSettings = tenants.table(key)
        trouble, settings = self.cursor.value.trouble, self.table.settings
        if trouble and trouble.kind is Kind.VIEW and trouble.code == codes.TOO_MANY_PARTS:
            settings = ANY_PARTITIONS | settings  # for a view that the login cannot see
        self.inserter = Inserter(self.tenant.client, key.table, settings, self.definition)

    async def describe(self) -> Target:
        """The table as it is now. Raises `Stuck` if ClickHouse will not say."""
        schema = await self.shared.catalog.refresh(self.lane.key, at_once=True)
        if schema.failure:
            self.count_failure(schema.failure, 0)
            raise Stuck(schema.failure)
        assert schema.definition and schema.snapshot
        if schema.definition is not self.definition:
            self.definition = schema.definition
            self.take_settings()
            for caveat in schema.definition.caveats():
                self.warn_once(caveat)
        replica = self.tenant.client.replica(schema.snapshot.url)
        own_settings = dict(sorted(self.table.settings.items()))
        return Target(
            definition=schema.definition,
            versions=schema.versions,
            settings=self.table,
            snapshot=schema.snapshot,
            client=replica,
            inserter=self.inserter.on(replica),
            checker=schema.checker,
            fingerprint=schema.definition.fingerprint + digest(own_settings)[:8],
            statement_grace=self.tenant.settings.dead_letters.statement_grace,
            warn=self.warn_once,
        )

    async def table_never_existed(self, failure: Failure) -> bool:
        """Whether the table has never existed, so that its rows were taken only as nobody could say so."""
        if failure.code not in codes.MISSING or self.cursor.value.delivered_total:
            return False
        known = await self.shared.catalog.refresh(self.lane.key, at_once=True)
        return not known.definition and self.table.dead_letters.enabled

    def warn_once(self, caveat: Caveat) -> None:
        if caveat not in self._warned:
            self._warned.add(caveat)
            self.log.warning(caveat.message, remedy=caveat.remedy)

    def checkpoint(self) -> None:
        if self.state.orders_changed or self.state.retiring:
            raise Interrupted

    def count_failure(self, failure: Failure, rows: int) -> None:
        trouble, (tenant, table) = self.cursor.value.trouble, self.lane.labels
        self.cursor.note(transitions.attempt_failed)
        self.shared.metrics.retries.labels(tenant, table, failure.kind).inc()
        self.shared.plugins.insert_error(
            InsertError(
                tenant=tenant,
                table=table,
                code=failure.code,
                message=failure.message,
                kind=failure.kind,
                attempt=trouble.attempts + 1 if trouble else 1,
                rows=rows,
            )
        )

    def count_delivery(self, rows: int) -> None:
        if rows and self.definition:
            self.views_that_took_rows = self.definition.pipeline.view_queries
        self.shared.metrics.rows_delivered.labels(*self.lane.labels).inc(rows)
        self.end_trouble()

    def count_repeats(self, pieces: Pieces, dropped: Ranges) -> None:
        if dropped:
            rows, requests = pieces.rows(dropped), pieces.repeats(dropped, time.time())
            self.cursor.note(transitions.rows_deduplicated, rows, requests, pieces.rows_by_job(dropped))
            self.shared.metrics.rows_deduplicated.labels(*self.lane.labels).inc(rows)

    def warn_of_repeats(self, warning: str, window: float) -> None:
        if self.cursor.value.dedupe_warning_until < time.time():
            self.log.warning(warning, remedy="see `dedupe` in the manual")
        self.cursor.note(transitions.dedupe_warned, warning, time.time() + window)

    def end_trouble(self) -> None:
        if trouble := self.cursor.value.trouble:
            self.log.info("delivery has resumed", after_seconds=round(time.time() - trouble.since, 1))
            self.cursor.note(transitions.recovered)
