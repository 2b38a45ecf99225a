"""What ClickHouse says of a table. A login that may only INSERT into it can ask all of this."""

import hashlib
import re

from msgspec import Struct

from sidecar.clickhouse.client import Client
from sidecar.model import ClickHouseError, Column, Failure, Kind, Table
from sidecar.sql import quote_string, quote_table


class Definition(Struct, frozen=True):
    columns: tuple[Column, ...]
    timezone: str
    engine: str
    deduplicates: bool | None
    """Whether the table honours a token; None where that is up to other tables, as with Distributed."""
    fingerprint: str
    """Changes with whatever decides if a row is accepted; not with the table's settings."""


async def describe_columns(client: Client, table: Table) -> tuple[Column, ...]:
    lines = await client.query(f"DESCRIBE TABLE {quote_table(table)}")
    return tuple(Column(c["name"], c["type"], c["default_type"], c["default_expression"]) for c in lines)


async def describe(client: Client, table: Table) -> Definition:
    columns = await describe_columns(client, table)
    found = await client.query(
        "SELECT timezone() AS zone, any(engine) AS engine, any(engine_full) AS full, "
        "any(create_table_query) AS ddl FROM system.tables "
        f"WHERE database = {quote_string(table.database)} AND name = {quote_string(table.name)}"
    )
    if not found:  # an aggregate always gives a row
        raise ClickHouseError(Failure(Kind.SERVER, 0, f"{client.url} did not answer as ClickHouse does"))
    facts = found[0]
    engine, ddl = facts["engine"], facts["ddl"]
    rules = ddl.rpartition(" SETTINGS ")[0] if " SETTINGS " in facts["full"] else ddl
    fingerprint = hashlib.blake2b(repr((columns, rules)).encode(), digest_size=8).hexdigest()
    deduplicates = await _deduplicates(client, engine, facts["full"])
    return Definition(columns, facts["zone"], engine, deduplicates, fingerprint)


async def _deduplicates(client: Client, engine: str, engine_full: str) -> bool | None:
    if not engine.endswith("MergeTree"):
        return False if engine in ("Memory", "Log", "TinyLog", "StripeLog", "Buffer") else None
    name = window_setting(engine)
    if own := re.search(rf"\b{name} = '?(\d+)", engine_full):
        return int(own[1]) > 0
    if name == "replicated_deduplication_window":
        return True
    # The server's own configuration can give every table a window.
    shared = await client.query(f"SELECT value FROM system.merge_tree_settings WHERE name = '{name}'")
    return any(row["value"] != "0" for row in shared)


def window_setting(engine: str) -> str:
    replicated = engine.startswith(("Replicated", "Shared"))
    return "replicated_deduplication_window" if replicated else "non_replicated_deduplication_window"


def deduplication_remedy(table: Table, engine: str) -> str:
    if not engine.endswith("MergeTree"):
        return f"the {engine} engine cannot deduplicate: insert into a MergeTree table instead"
    return f"ALTER TABLE {quote_table(table)} MODIFY SETTING {window_setting(engine)} = 1000"


async def table_names(client: Client, database: str) -> list[str]:
    rows = await client.query(
        f"SELECT name FROM system.tables WHERE database = {quote_string(database)} LIMIT 10000"
    )
    return [row["name"] for row in rows]
