"""The state of a server and its tables at one moment. Two of them show what has happened in between."""

import zlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from msgspec import Struct

from sidecar.clickhouse import codes
from sidecar.clickhouse.client import Client
from sidecar.clickhouse.pipeline import DISTRIBUTED, VIEW, Node
from sidecar.clickhouse.version import parse_version
from sidecar.model import ClickHouseError, Failure, Kind, Table
from sidecar.sql.quoting import quote_string

PARTS_GRANT = "SELECT(database, table, partition_id, active, max_block_number, rows) ON system.parts"
_TOKENS_WITHOUT_UUIDS = (25, 8)
"""Before this release a view adds its uuid to the token, and each replica's view can have its own."""
_LOOK_SETTINGS = {"max_threads": 1, "empty_result_for_aggregation_by_empty_set": 0}
"""Starting threads would cost more than the query does."""


class Mark(Struct, frozen=True, array_like=True):
    """How far a MergeTree table had got."""

    table: Table
    blocks: int
    """How many blocks it had taken. Unless it is replicated, the next insert gets a higher number."""
    rows: int


class Snapshot(Struct, frozen=True, omit_defaults=True):
    """It is stored with an intent: see docs/storage.md."""

    url: str = ""
    server: str = ""
    """Names the server and the table on it. Empty if a load balancer has several servers at `url`."""
    time: float = 0
    """By the server's clock."""
    uptime: int = 0
    marks: tuple[Mark, ...] = ()
    """Empty if the login may not read system.parts."""
    views: str | None = ""
    """Stands for what the views add to a token. None if that differs among the servers at `url`."""

    def mark(self, table: Table) -> Mark | None:
        return next((mark for mark in self.marks if mark.table == table), None)

    def is_same_server(self, before: "Snapshot") -> bool:
        return bool(self.server) and self.server == before.server

    def has_restarted_since(self, before: "Snapshot") -> bool:
        """Uptime is rounded down, so no restart is missed."""
        return self.uptime <= self.time - before.time


class _Seen(NamedTuple):
    ddl_checksum: int
    views: int
    uuid: str


@dataclass(frozen=True)
class Look:
    """One query's answer on a server and some of its tables."""

    server: str
    release: str
    time: float
    uptime: int
    tables: dict[Table, _Seen]
    parts: dict[Table, list[int]] | None
    """Each table's highest block number, the sum of those of its partitions, and its rows."""


async def take_look(client: Client, pipelines: Sequence[Node], with_marks: bool) -> Look:
    """At every table that inserts into these reach. Raises `ClickHouseError`."""
    reached = [node.table for pipeline in pipelines for node in pipeline.walk()]
    facts = "(database, name, CRC32(create_table_query), length(dependencies_table), uuid)"
    columns = [
        "serverUUID() AS server, version() AS release, toFloat64(now64(6)) AS time, uptime() AS uptime",
        f"groupArray({facts}) AS tables",
    ]
    marked = [node.table for pipeline in pipelines for node in _marked(pipeline)]
    if with_marks and marked:
        partitions = (
            "SELECT database, table, max(max_block_number) AS top, sum(rows) AS held FROM system.parts "
            f"WHERE active AND {_among(marked, 'table')} GROUP BY database, table, partition_id"
        )
        totals = (
            "SELECT (database, table, max(top), sum(top + 1), sum(held)) AS mark "
            f"FROM ({partitions}) GROUP BY database, table"
        )
        columns.append(f"(SELECT groupArray(mark) FROM ({totals})) AS marks")
    sql = f"SELECT {', '.join(columns)} FROM system.tables WHERE {_among(reached, 'name')}"
    (row,) = await client.query(sql, _LOOK_SETTINGS)
    tables = {Table(database, name): _Seen(*seen) for database, name, *seen in row["tables"]}
    parts = None
    if "marks" in row:
        parts = {Table(database, name): counts for database, name, *counts in row["marks"]}
    return Look(row["server"], row["release"], row["time"], row["uptime"], tables, parts)


def is_current(pipeline: Node, look: Look) -> bool:
    """Whether each table and view of the pipeline that this server has is as it was, with the same views."""
    local = {node.table for node in pipeline.walk_locally()}
    for node in pipeline.walk():
        seen = look.tables.get(node.table)
        if node.engine and (seen or node.table in local):
            views = len(node.children) - (node.engine in (VIEW, DISTRIBUTED))
            if not seen or (seen.ddl_checksum, seen.views) != (zlib.crc32(node.ddl.encode()), views):
                return False
    return True


def snapshot_of(client: Client, pipeline: Node, look: Look) -> Snapshot:
    server = ""
    if client.always_says("server", look.server):
        server = f"{look.server}/{look.tables[pipeline.table].uuid}"
    marks = []
    if look.parts is not None:
        for node in _marked(pipeline):
            highest, of_all_partitions, rows = look.parts.get(node.table, (0, 0, 0))
            # A replicated table numbers the blocks of each partition by themselves.
            marks.append(Mark(node.table, of_all_partitions if node.is_replicated else highest, rows))
    return Snapshot(client.url, server, look.time, look.uptime, tuple(marks), _views(client, pipeline, look))


async def read_snapshot(client: Client, pipeline: Node) -> Snapshot:
    """`client` must keep to one replica. Raises `ClickHouseError`."""
    try:
        look = await take_look(client, [pipeline], with_marks=True)
    except ClickHouseError as error:
        if error.failure.code not in codes.GRANT:
            raise
        look = await take_look(client, [pipeline], with_marks=False)
    if pipeline.table not in look.tables:
        raise ClickHouseError(
            Failure(Kind.TABLE, codes.UNKNOWN_TABLE, f"{client.url} lacks {pipeline.table}")
        )
    return snapshot_of(client, pipeline, look)


async def shards_restarted(client: Client, pipeline: Node, seconds: float) -> bool:
    """Whether a shard may have restarted in the last `seconds`. Raises `ClickHouseError` if one is down."""
    for cluster in {node.cluster for node in pipeline.walk() if node.cluster}:
        try:
            sql = f"SELECT uptime() AS uptime FROM cluster({quote_string(cluster)}, system.one)"
            shards = await client.query(sql, {"skip_unavailable_shards": 0})
        except ClickHouseError as error:
            if error.failure.kind is Kind.SERVER:
                raise
            return True  # as for want of the REMOTE grant
        if any(shard["uptime"] <= seconds for shard in shards):
            return True
    return False


def _views(client: Client, pipeline: Node, look: Look) -> str | None:
    views = {node.table for node in pipeline.walk() if node.engine == VIEW}
    if not views or parse_version(look.release) >= _TOKENS_WITHOUT_UUIDS:
        return ""
    uuids = sorted(look.tables[view].uuid for view in views if view in look.tables)
    digest = f"{zlib.crc32(repr(uuids).encode()):x}"
    return digest if client.always_says(f"views of {pipeline.table}", digest) else None


def _among(tables: Sequence[Table], name_column: str) -> str:
    """It may match a few more, but ClickHouse can use it to skip the other tables."""
    databases = ", ".join(map(quote_string, sorted({table.database for table in tables})))
    names = ", ".join(map(quote_string, sorted({table.name for table in tables})))
    return f"database IN ({databases}) AND {name_column} IN ({names})"


def _marked(pipeline: Node) -> list[Node]:
    """The MergeTree tables that an insert reaches on this server, each once."""
    nodes = {node.table: node for node in pipeline.walk_locally() if node.engine.endswith("MergeTree")}
    return list(nodes.values())
