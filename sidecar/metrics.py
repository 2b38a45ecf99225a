"""Every metric, in one list. Labels are bounded: tables by `queue.max_tables`, the rest by fixed words."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector

from sidecar.model import LaneKey

_LANE = ("tenant", "table")
_SECONDS = (0.001, 0.005, 0.025, 0.1, 0.25, 1, 2.5, 10, 30, 120, 900)


class _Registry(CollectorRegistry):
    def collect(self) -> Iterator[Metric]:
        """Without the `_created` twin of each counter. The library's own switch for that is process-wide."""
        for family in super().collect():
            family.samples = [sample for sample in family.samples if sample.name != f"{family.name}_created"]
            yield family


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = _Registry()
        ProcessCollector(registry=registry)
        self._lane_counters: list[Counter] = []
        self.lane_gauges: list[Gauge] = []
        """Cleared and set again at each scrape, so that a lane or tenant that is gone leaves no figure."""

        def counter(name: str, text: str, *labels: str) -> Counter:
            made = Counter(f"sidecar_{name}", text, labels, registry=registry)
            if "table" in labels:
                self._lane_counters.append(made)
            return made

        def gauge(name: str, text: str, *labels: str) -> Gauge:
            made = Gauge(f"sidecar_{name}", text, labels, registry=registry)
            if "table" in labels or "budget" in labels:
                self.lane_gauges.append(made)
            return made

        def histogram(name: str, text: str) -> Histogram:
            return Histogram(f"sidecar_{name}", text, ("tenant",), registry=registry, buckets=_SECONDS)

        self.rows_accepted = counter("rows_accepted", "Rows stored in a lane by intake", *_LANE)
        self.rows_delivered = counter("rows_delivered", "Rows that ClickHouse acknowledged", *_LANE)
        self.rows_deduplicated = counter("rows_deduplicated", "Rows that were dropped as repeats", *_LANE)
        self.rows_dead_lettered = counter(
            "rows_dead_lettered", "Rows made dead letters, parked ones aside", *_LANE, "reason"
        )
        self.rows_parked = counter("rows_parked", "Rows parked while their table was failing", *_LANE)
        self.rows_replayed = counter(
            "rows_replayed", "Dead letters and parked rows put back in their lane", *_LANE
        )
        self.rows_dropped = counter("rows_dropped", "Dead letters deleted by drop_oldest", *_LANE)
        self.rows_removed = counter(
            "rows_removed", "Rows that a before_store hook left out", *_LANE, "plugin"
        )
        self.retries = counter("ingest_retries", "Failed attempts to insert", *_LANE, "class")
        self.doubts = counter("batches_in_doubt", "Batches whose reply was missing", *_LANE, "outcome")
        self.refused = counter("requests_refused", "Requests that stored nothing", "tenant", "status")
        self.table_refused = counter("table_requests_refused", "Refused requests, by table", *_LANE, "status")
        self.passed_through = counter(
            "passthrough_requests", "Requests sent straight to ClickHouse", "tenant", "reason", "table"
        )
        self.statement_flushes = counter(
            "statement_flushes", "Statements that met held rows, by what became of them", "tenant", "outcome"
        )
        self.plugin_failures = counter(
            "plugin_failures", "Hooks and tasks that raised or hung", "plugin", "hook"
        )
        self.plugin_events_dropped = counter(
            "plugin_events_dropped", "Insert errors that a slow plugin never saw", "plugin"
        )
        self.plugin_letters_missed = counter(
            "plugin_letters_missed", "Dead-lettered rows that left NATS before a plugin had them", "plugin"
        )
        self.reloads = counter("reloads", "Reloads of the settings", "outcome")
        for outcome in ("adopted", "rejected"):
            self.reloads.labels(outcome)

        self.backlog_rows = gauge("backlog_rows", "Rows waiting in a lane", *_LANE)
        self.backlog_bytes = gauge("backlog_bytes", "Bytes waiting in a lane, compressed", *_LANE)
        self.oldest_seconds = gauge("oldest_row_seconds", "Age of the oldest waiting row", *_LANE)
        self.dead_letters = gauge("dead_letters", "Rows among the dead letters, parked ones included", *_LANE)
        self.lane_state = gauge("lane_state", "1 for the state that a lane is in", *_LANE, "state")
        self.backoff_seconds = gauge("backoff_seconds", "How long a lane has been failing", *_LANE, "scope")
        self.lane_fill = gauge("lane_fill_ratio", "What a lane holds over what it may hold", *_LANE, "budget")
        self.lane_stuck = gauge("lane_stuck", "1 for what holds a lane up, if not ClickHouse", *_LANE, "why")
        self.lane_loss = gauge("lane_loss", "1 from a loss of rows until it is acknowledged", *_LANE)
        self.lost_rows = gauge("lost_rows", "Rows that NATS has ever lost, as far as counted", *_LANE)
        self.lane_full = gauge("lane_full", "1 while a lane's writers are refused for lack of room", *_LANE)
        self.parked_rows = gauge("parked_rows", "The part of a lane's dead letters that is parked", *_LANE)
        self.oldest_parked_seconds = gauge(
            "oldest_parked_row_seconds", "Age of the oldest parked row", *_LANE
        )
        self.dead_letters_stale = gauge("dead_letters_stale", "1 while their store cannot count them", *_LANE)
        self.budget_bytes = gauge("budget_bytes", "A tenant's budget in force", "tenant", "budget")
        self.budget_used_bytes = gauge("budget_used_bytes", "What a tenant's lanes hold", "tenant", "budget")
        self.server_up = gauge("server_up", "1 while a ClickHouse replica answers", "tenant", "url")
        self.nats_up = gauge("nats_up", "1 while JetStream takes writes")
        self.settings_rejected = gauge("settings_rejected", "1 from a rejected reload until one is adopted")

        self.store_seconds = histogram("store_seconds", "Time to store a chunk in JetStream")
        self.insert_seconds = histogram("insert_seconds", "Time that ClickHouse took for an insert")
        self.delivery_seconds = histogram("delivery_seconds", "Age of a batch's oldest row at its commit")

    def forget(self, key: LaneKey) -> None:
        for counter in self._lane_counters:
            counter.remove_by_labels({"tenant": key.tenant, "table": str(key.table)})
