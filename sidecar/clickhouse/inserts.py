"""The statements that delivery sends: the insert, its probe and its dry run."""

from collections.abc import Mapping, Sequence
from typing import Any

from sidecar.clickhouse.client import Client
from sidecar.model import ClickHouseError, Column, Failure, Shape, Table
from sidecar.settings.types import PINNED
from sidecar.sql import quote_name, quote_string, quote_table

_DEFAULTS = {
    # The default blocks for minutes on a read-only replica; our own backoff does the waiting.
    "insert_keeper_max_retries": "3",
    # Off before 26.1, where a retry would repeat rows in a view's target or leave them out.
    "deduplicate_blocks_in_dependent_materialized_views": "1",
    # Every partition is written before any is committed. Else a want of memory, or a row that breaks the
    # sorting key, leaves the first partitions behind, and splitting the batch would repeat them.
    "max_insert_delayed_streams_for_parallel_write": "1000000",
}


class Inserter:
    """Inserts into one table. Each method returns the failure, or None."""

    def __init__(self, client: Client, table: Table, settings: Mapping[str, Any]) -> None:
        self._client = client
        self._table = quote_table(table)
        self._settings = settings

    async def insert(self, shape: Shape, frames: bytes, token: str) -> Failure | None:
        """`frames` is the body as zstd frames, end to end."""
        return await self._post(self._table, shape, frames, "zstd", insert_deduplication_token=token)

    async def probe(self, shape: Shape | None = None) -> Failure | None:
        """An insert of no rows: it meets an unwritable table or a bad setting, but runs no view."""
        return await self._post(self._table, shape or Shape(), b"", "")

    async def dry_run(self, shape: Shape, body: bytes, columns: Sequence[Column]) -> Failure | None:
        """Parses `body` as the table would and writes nothing. Constraints and expressions are not run."""
        kinds = ("", "DEFAULT", "EPHEMERAL") if shape.columns else ("", "DEFAULT")
        structure = ", ".join(f"{quote_name(c.name)} {c.type}" for c in columns if c.default_kind in kinds)
        return await self._post(f"FUNCTION null({quote_string(structure)})", shape, body, "")

    async def _post(
        self, target: str, shape: Shape, body: bytes, encoding: str, **more: str
    ) -> Failure | None:
        statement = " ".join(filter(None, ("INSERT INTO", target, shape.columns, "FORMAT", shape.format)))
        settings = {**_DEFAULTS, **self._settings, **dict(shape.settings), **PINNED, **more}
        try:
            await self._client.insert(statement, body, settings, encoding)
        except ClickHouseError as error:
            return error.failure
        return None
