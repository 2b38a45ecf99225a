"""Finds out how a new table can be made so that every server has it."""

import asyncio
from typing import Any

from sidecar.plugin import ClickHouse, Table, codes, quote_string

from . import schema
from .queries import try_query
from .schema import TableEngine

_SIGNS_OF_A_CLUSTER = {
    "it has replicated tables": "SELECT 1 FROM system.tables WHERE engine LIKE 'Replicated%' LIMIT 1",
    "it has a {replica} macro": "SELECT getMacro('replica')",
    "it is one of several servers in system.clusters": (
        "SELECT 1 FROM system.clusters GROUP BY cluster "
        "HAVING max(is_local) AND uniqExactIf(host_address, NOT startsWith(host_address, '127.')) > 1"
    ),
}
_HOST_PROBES = 6


async def place(clickhouse: ClickHouse, table: Table, cluster: str) -> tuple[TableEngine, str]:
    """Where the table belongs and, if that takes a cluster's name which was not given, why."""
    [found] = await clickhouse.query(
        f"SELECT (SELECT any(engine) FROM system.databases WHERE name = {quote_string(table.database)}) "
        "AS database, (SELECT count() FROM system.tables WHERE engine LIKE 'Shared%MergeTree') > 0 AS shared"
    )
    if found["database"] == "Shared" or found["shared"]:
        return schema.SHARED, ""
    if found["database"] == "Replicated":
        return schema.REPLICATED_DATABASE, ""
    sign = "" if cluster else await _sign_of_a_cluster(clickhouse)
    if not cluster and not sign:
        return schema.LOCAL, ""
    sharded = bool(await _ask(clickhouse, "SELECT getMacro('shard')"))
    return schema.on_cluster(cluster or "{cluster}", sharded=sharded), sign


async def _sign_of_a_cluster(clickhouse: ClickHouse) -> str:
    if clickhouse.replicas > 1:
        return "clickhouse.url names several servers"
    for sign, sql in _SIGNS_OF_A_CLUSTER.items():
        if await _ask(clickhouse, sql):
            return sign
    # All at once, so that each takes a connection of its own through any load balancer.
    answers = await asyncio.gather(
        *(clickhouse.query("SELECT hostName() AS host") for _ in range(_HOST_PROBES))
    )
    return "several servers answer at its URL" if len({row["host"] for [row] in answers}) > 1 else ""


async def _ask(clickhouse: ClickHouse, sql: str) -> list[dict[str, Any]] | None:
    """None if the server has no such macro, or keeps the answer from this login."""
    return await try_query(clickhouse, sql, or_code=codes.NO_ELEMENTS_IN_CONFIG)
