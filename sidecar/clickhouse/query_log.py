"""Asks a server what became of a query. Each function takes a client that keeps to one replica."""

import asyncio
import contextlib
import secrets
import time
from collections.abc import Mapping
from typing import Any, NamedTuple

from sidecar.clickhouse import codes
from sidecar.clickhouse.client import Client
from sidecar.model import ClickHouseError, Kind
from sidecar.sql.quoting import quote_string

LOG_GRANT = "SELECT(event_date, query_id, type, exception_code, written_rows) ON system.query_log"

_TABLES = ("system.user_query_log", "system.query_log")
"""The first needs no grant, but only newer servers have it."""
_FLUSH_SECONDS = 30
"""How long a new entry may take to show. By default the log is written every 7.5 s."""
_POLL_SECONDS = 0.5
_LOGS_EVERY_QUERY = (
    "getSetting('log_queries') AND getSetting('log_queries_probability') >= 1 "
    "AND toString(getSetting('log_queries_min_query_duration_ms')) = '0' "
    "AND toString(getSetting('log_queries_min_type')) IN ('QUERY_START', 'QUERY_FINISH')"
)


class Entry(NamedTuple):
    """The end of one run of a query."""

    exception_code: int
    """0 if it succeeded."""
    written_rows: int
    """How many rows it had begun to write."""


async def require_ended(replica: Client, query_id: str, *, seconds: float) -> None:
    """Raises `ClickHouseError` while a query with this id runs.

    It holds the id for `seconds`, so that a request which a frozen server has yet to read is refused.
    """
    settings = {"query_id": query_id, "log_queries": 0, "replace_running_query": 0}
    await replica.query(f"SELECT sleep({seconds}) AS slept", settings)


async def read_entries(
    replica: Client, query_id: str, since: float, settings: Mapping[str, Any]
) -> list[Entry] | None:
    """For a query that has ended, and that ran under `settings`. None if the log cannot say.

    The list is empty only once a later query shows in the log, since the log is written with a delay.
    """
    marker = f"sidecar-marker-{secrets.token_hex(8)}"
    (row,) = await replica.query(f"SELECT {_LOGS_EVERY_QUERY} AS logs", {**settings, "query_id": marker})
    with contextlib.suppress(ClickHouseError):  # without this grant, the wait below does the same
        await replica.query("SYSTEM FLUSH LOGS")
    deadline = time.monotonic() + _FLUSH_SECONDS
    while True:
        found = await _select(replica, [query_id, marker], since)
        if found is None:
            return None
        entries = [Entry(x["exception_code"], x["written_rows"]) for x in found if x["query_id"] == query_id]
        if any(not entry.exception_code for entry in entries):
            return entries
        if not row["logs"] or time.monotonic() > deadline:
            return None
        if any(x["query_id"] == marker for x in found):
            return entries
        await asyncio.sleep(_POLL_SECONDS)


async def is_readable(replica: Client, settings: Mapping[str, Any]) -> bool:
    """Whether the server logs each query under `settings`, and the login may read that."""
    (row,) = await replica.query(f"SELECT {_LOGS_EVERY_QUERY} AS logs", settings)
    return bool(row["logs"]) and await _select(replica, [""], time.time()) is not None


async def _select(replica: Client, query_ids: list[str], since: float) -> list[dict[str, Any]] | None:
    ids = ", ".join(map(quote_string, query_ids))
    where = f"event_date >= toDate({int(since)}) - 1 AND query_id IN ({ids}) AND type != 'QueryStart'"
    for table in _TABLES:
        try:
            return await replica.query(
                f"SELECT query_id, exception_code, written_rows FROM {table} WHERE {where}",
                {"log_queries": 0},
            )
        except ClickHouseError as error:
            if error.failure.kind is Kind.SERVER or error.failure.code == codes.MEMORY_LIMIT_EXCEEDED:
                raise
    return None
