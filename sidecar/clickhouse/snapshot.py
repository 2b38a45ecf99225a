"""The state of a server and its tables at one moment. Two of them show what has happened in between."""

import zlib
from collections.abc import Mapping, Sequence
from typing import Any

from msgspec import Struct

from sidecar.clickhouse import codes
from sidecar.clickhouse.client import Client
from sidecar.clickhouse.pipeline import DISTRIBUTED, VIEW, Node, table_facts
from sidecar.model import ClickHouseError, Failure, Kind, Table
from sidecar.sql import quote_string

PARTS_GRANT = "SELECT(database, table, partition_id, active, max_block_number, rows) ON system.parts"
_TOKENS_WITHOUT_UUIDS = (25, 8)
"""Before this release a view adds its uuid to the token, and each replica's view can have its own."""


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


def snapshot_columns(pipeline: Node, *, with_marks: bool) -> str:
    """What `table_facts` must select as well, for `snapshot_of` and `is_current`."""
    columns = ["serverUUID() AS server", "toFloat64(now64(6)) AS time", "uptime() AS uptime"]
    later = [node.table for node in pipeline.walk()][1:]
    if later:
        facts = "(database, name, CRC32(create_table_query), length(dependencies_table), uuid)"
        columns.append(
            f"(SELECT groupArray({facts}) FROM system.tables WHERE {_among(later, 'name')}) AS later"
        )
        columns.append("version() AS release")
    marked = [node.table for node in _marked(pipeline)]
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
    return ", ".join(columns)


def is_current(pipeline: Node, facts: Mapping[str, Any]) -> bool:
    """Whether each table and view of the pipeline that this server has is as it was, with the same views."""
    found = {Table(database, name): (crc, views) for database, name, crc, views, _ in facts.get("later", ())}
    found[pipeline.table] = zlib.crc32(facts["create_table_query"].encode()), len(facts["dependencies_table"])
    local = {node.table for node in pipeline.walk_locally()}
    for node in pipeline.walk():
        if node.engine and (node.table in found or node.table in local):
            views = len(node.children) - (node.engine in (VIEW, DISTRIBUTED))
            if found.get(node.table) != (zlib.crc32(node.ddl.encode()), views):
                return False
    return True


def snapshot_of(client: Client, pipeline: Node, facts: Mapping[str, Any]) -> Snapshot:
    server = ""
    if client.always_says("server", facts["server"]):
        server = f"{facts['server']}/{facts['uuid']}"
    marks = []
    if "marks" in facts:
        found = {Table(database, name): counts for database, name, *counts in facts["marks"]}
        for node in _marked(pipeline):
            highest, of_all_partitions, rows = found.get(node.table, (0, 0, 0))
            # A replicated table numbers the blocks of each partition by themselves.
            marks.append(Mark(node.table, of_all_partitions if node.is_replicated else highest, rows))
    return Snapshot(
        client.url, server, facts["time"], facts["uptime"], tuple(marks), _views(client, pipeline, facts)
    )


async def read_snapshot(client: Client, pipeline: Node) -> Snapshot:
    """`client` must keep to one replica. Raises `ClickHouseError`."""
    try:
        facts = await table_facts(client, pipeline.table, more=snapshot_columns(pipeline, with_marks=True))
    except ClickHouseError as error:
        if error.failure.code not in codes.GRANT:
            raise
        facts = await table_facts(client, pipeline.table, more=snapshot_columns(pipeline, with_marks=False))
    if not facts:
        raise ClickHouseError(
            Failure(Kind.TABLE, codes.UNKNOWN_TABLE, f"{client.url} lacks {pipeline.table}")
        )
    return snapshot_of(client, pipeline, facts)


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


def _views(client: Client, pipeline: Node, facts: Mapping[str, Any]) -> str | None:
    views = {node.table for node in pipeline.walk() if node.engine == VIEW}
    if not views or tuple(map(int, facts["release"].split(".")[:2])) >= _TOKENS_WITHOUT_UUIDS:
        return ""
    uuids = sorted(uuid for database, name, _, _, uuid in facts["later"] if Table(database, name) in views)
    digest = f"{zlib.crc32(repr(uuids).encode()):x}"
    return digest if client.always_says(f"views of {pipeline.table}", digest) else None


def _among(tables: Sequence[Table], name_column: str) -> str:
    """It may match a few more, but ClickHouse can use it to skip the other tables."""
    databases = ", ".join(quote_string(table.database) for table in tables)
    names = ", ".join(quote_string(table.name) for table in tables)
    return f"database IN ({databases}) AND {name_column} IN ({names})"


def _marked(pipeline: Node) -> list[Node]:
    """The MergeTree tables that an insert reaches on this server, each once."""
    nodes = {node.table: node for node in pipeline.walk_locally() if node.engine.endswith("MergeTree")}
    return list(nodes.values())
