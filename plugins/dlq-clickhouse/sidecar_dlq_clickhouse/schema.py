"""The table's definition, and what is asked of one that somebody else made. Pure."""

import math
import re
from collections.abc import Mapping

from msgspec import Struct

from sidecar.plugin import Table, quote_name, quote_string, quote_table

FORMAT = 1
_COMMENT = "ingest-sidecar dead letters, format "

# Nanoseconds tell any two of today's floats apart, so a time comes back exactly.
_TIME = "DateTime64(9, 'UTC')"
COLUMNS = {
    "id": "String",
    "position": "String",
    "received_at": _TIME,
    "rows": "String",
    "payload": "String",
    "failed_at": _TIME,
    "tenant": "String",
    "target_table": "String",
    "reason": "String",
    "error_code": "String",
    "error": "String",
    "format": "String",
    "shape": "String",
    "doubt": "String",
    "sidecar": "String",
    "namespace": "String",
}
LABELS = ("cause", "sender", "sender_address", "sender_agent", "sender_login", "request_id")
"""Columns that release 0.1.0 did not have. They are optional, so both releases can share a table."""
_ALL = COLUMNS | dict.fromkeys(LABELS, "String")


class TableEngine(Struct, frozen=True):
    """How a new table comes to be on every server."""

    engine: str
    cluster: str = ""


LOCAL = TableEngine("ReplacingMergeTree")
REPLICATED_DATABASE = TableEngine("ReplicatedReplacingMergeTree")
SHARED = TableEngine("SharedReplacingMergeTree")


def on_cluster(cluster: str, *, sharded: bool) -> TableEngine:
    """Every server is a replica, whatever its shard, so that it does not matter which one answers.

    The path has no `{uuid}`: a server that is added later must join the table, not start another.
    """
    path = quote_string(f"/clickhouse/sidecar/{cluster}/{{database}}/{{table}}")
    replica = "{shard}-{replica}" if sharded else "{replica}"
    return TableEngine(f"ReplicatedReplacingMergeTree({path}, '{replica}')", cluster)


def create(table: Table, placement: TableEngine, ttl: float) -> str:
    columns = ", ".join(f"{name} {kind}" for name, kind in _ALL.items())
    clauses = [
        f"CREATE TABLE IF NOT EXISTS {quote_table(table)}",
        f"ON CLUSTER {quote_name(placement.cluster)}" if placement.cluster else "",
        f"({columns}) ENGINE = {placement.engine}",
        "PARTITION BY toYYYYMM(failed_at) ORDER BY (tenant, target_table, position)",
        _ttl(ttl) if ttl else "",
        "SETTINGS non_replicated_deduplication_window = 1000" if placement == LOCAL else "",
        f"COMMENT '{_COMMENT}{FORMAT}'",
    ]
    return " ".join(filter(None, clauses))


def grant(table: Table, user: str) -> str:
    # Older servers check a lightweight delete as the update that carries it out.
    rights = "SELECT, INSERT, ALTER DELETE, ALTER UPDATE(_row_exists), ALTER TTL, ALTER ADD COLUMN"
    return f"GRANT {rights} ON {quote_table(table)} TO {quote_name(user)}"


class Existing(Struct, frozen=True):
    """A line of system.tables."""

    uuid: str
    engine: str
    engine_full: str
    sorting_key: str
    comment: str

    @property
    def format(self) -> int | None:
        """None unless it was made from our definition."""
        match = re.fullmatch(rf"{_COMMENT}(\d+)", self.comment)
        return int(match[1]) if match else None

    @property
    def is_replicated(self) -> bool:
        return self.engine.startswith(("Replicated", "Shared"))

    @property
    def keeps_every_letter(self) -> bool:
        """Whether merges leave a row for each position."""
        engine = self.engine.removeprefix("Replicated").removeprefix("Shared")
        return engine == "MergeTree" or (
            engine == "ReplacingMergeTree" and "position" in self.sorting_key.split(", ")
        )

    @property
    def may_expire_parked(self) -> bool:
        return " TTL " in self.engine_full and "'parked'" not in self.engine_full


def alter_columns(table: Table, found: Mapping[str, str], *, labels: bool = True) -> str:
    """The ALTER after which these columns would give every letter back unchanged; empty if they do."""
    changes = [
        f"{'MODIFY COLUMN' if name in found else 'ADD COLUMN IF NOT EXISTS'} {name} {kind}"
        for name, kind in _ALL.items()
        if (labels or name in COLUMNS)
        and not found.get(name, "").startswith(
            "DateTime64(9" if kind == _TIME else ("String", "LowCardinality(String)")
        )
    ]
    return f"ALTER TABLE {quote_table(table)} {', '.join(changes)}" if changes else ""


def alter_ttl(table: Table, existing: Existing, ttl: float) -> str:
    """The ALTER that gives a table of ours this TTL; empty if it has it, or is not ours."""
    match = re.search(r" TTL toDateTime\(failed_at\) \+ toIntervalSecond\((\d+)\)", existing.engine_full)
    if existing.format != FORMAT or math.ceil(ttl) == (int(match[1]) if match else 0):
        return ""
    return f"ALTER TABLE {quote_table(table)} " + (f"MODIFY {_ttl(ttl)}" if ttl else "REMOVE TTL")


def _ttl(seconds: float) -> str:
    return f"TTL toDateTime(failed_at) + toIntervalSecond({math.ceil(seconds)}) WHERE reason != 'parked'"
