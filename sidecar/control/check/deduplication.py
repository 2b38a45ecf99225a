"""Whether a retry could repeat rows in a table, or in any table that its inserts reach."""

import contextlib
import re
from collections.abc import Sequence
from typing import Any

from sidecar.clickhouse.client import Client
from sidecar.clickhouse.describe import deduplication_remedy, describe, window_setting
from sidecar.control.check.findings import Finding
from sidecar.model import ClickHouseError, Column, Table
from sidecar.sql import Token, TokenKind, quote_string, quote_table, tokenize

_UNSTEADY = re.compile(
    r"(?i)now(64|InBlock\w*)?|today|yesterday|current_?(date|timestamp)|UTC_?timestamp|rand\w*|generate(UUID|ULID|Snowflake)\w*"
)
_PARTITIONS_A_BATCH = 100
"""ClickHouse's default for max_partitions_per_insert_block. Each takes a place in the window."""


class Deduplication:
    def __init__(self, client: Client, start: Table) -> None:
        self._client = client
        self._start = start
        self._seen: set[Table] = set()
        self._findings: list[Finding] = []

    async def check(self) -> list[Finding]:
        """Empty only if every table on the way was seen and deduplicates."""
        await self._visit(self._start, "it")
        return self._findings

    def _warn(self, message: str, remedy: str) -> None:
        self._findings.append(Finding("warning", str(self._start), message, remedy))

    async def _visit(self, table: Table, called: str) -> None:
        if table in self._seen:
            return None
        self._seen.add(table)
        where = f"database = {quote_string(table.database)} AND name = {quote_string(table.name)}"
        found = await self._client.query(
            "SELECT engine, engine_full, partition_key, create_table_query, uuid, "
            f"dependencies_database, dependencies_table FROM system.tables WHERE {where}"
        )
        if not found:
            advice = (
                f"GRANT SHOW ON {quote_table(table)} to this user, or run the check on a server that has it"
            )
            return self._warn(
                f"{called} cannot be seen from here, so whether it deduplicates is unknown", advice
            )
        (facts,) = found
        if facts["engine"] == "MaterializedView":
            target = view_target(table, facts["create_table_query"], facts["uuid"])
            await self._visit(target, f"{target}, which the view {table} fills,")
        elif facts["engine"] == "Distributed":
            await self._distributed(table, called, facts["engine_full"])
        elif facts["engine"] != "Null":
            await self._stored(table, called, facts)
        for view in map(Table, facts["dependencies_database"], facts["dependencies_table"]):
            await self._visit(view, f"the view {view}")
        return None

    async def _distributed(self, table: Table, called: str, engine: str) -> None:
        cluster, database, name, *more = arguments(engine)
        cause = unsteady(more[0], (await describe(self._client, table)).columns) if more else ""
        if cause and await self._shards(cluster[0].value()) != 1:
            self._warn(
                f"{called} is sharded by {cause}, so a retry can repeat or lose rows on other shards",
                "shard by a hash of columns that the writer sends, such as cityHash64(id)",
            )
        local = Table(database[0].value() or table.database, name[0].value())
        await self._visit(local, f"{local}, behind {table},")

    async def _shards(self, cluster: str) -> int:
        """0 if that is not known."""
        with contextlib.suppress(ClickHouseError):
            sql = f"SELECT DISTINCT shard_num FROM system.clusters WHERE cluster = {quote_string(cluster)}"
            return len(await self._client.query(sql))
        return 0

    async def _stored(self, table: Table, called: str, facts: dict[str, Any]) -> None:
        definition, engine, key = await describe(self._client, table), facts["engine"], facts["partition_key"]
        window = re.search(rf"\b{window_setting(engine)} = '?(\d+)", facts["engine_full"])
        if not definition.deduplicates:
            self._warn(
                f"{called} does not deduplicate, so a retry can repeat rows",
                deduplication_remedy(table, engine),
            )
        elif key and window and int(window[1]) < _PARTITIONS_A_BATCH:
            message = f"{called} remembers {window[1]} blocks, too few for a batch of many partitions"
            self._warn(message, deduplication_remedy(table, engine))
        if cause := unsteady(list(tokenize(key.encode())), definition.columns):
            self._warn(
                f"{called} is partitioned by {cause}, so a retry can repeat rows in another partition",
                "partition by a column that the writer always sends",
            )


def arguments(engine: str) -> list[list[Token]]:
    """The tokens of each argument of `Engine(…)`."""
    found: list[list[Token]] = [[]]
    depth = 0
    for token in list(tokenize(engine.encode()))[2:]:
        depth += (token.text in (b"(", b"[")) - (token.text in (b")", b"]"))
        if depth < 0:
            break
        if token.text == b"," and not depth:
            found.append([])
        else:
            found[-1].append(token)
    return found


def view_target(view: Table, statement: str, uuid: str) -> Table:
    """From the statement as ClickHouse prints it: `CREATE MATERIALIZED VIEW db.view [TO db.table] …`."""
    words = list(tokenize(statement.encode()))[6:10]
    if words[0].text == b"TO" and words[2].text == b".":
        return Table(words[1].value(), words[3].value())
    return Table(view.database, f".inner_id.{uuid}" if uuid.strip("0-") else f".inner.{view.name}")


def unsteady(expression: Sequence[Token], columns: Sequence[Column]) -> str:
    """What makes it differ from one try to the next, directly or through columns' defaults; or nothing."""
    for token, following in zip(expression, [*expression[1:], None], strict=False):
        if token.kind not in (TokenKind.WORD, TokenKind.NAME):
            continue
        if following and following.text == b"(":
            if _UNSTEADY.fullmatch(token.value()):
                return f"{token.value()}()"
        elif column := next((c for c in columns if c.name == token.value()), None):
            others = [other for other in columns if other is not column]
            if cause := unsteady(list(tokenize(column.default_expression.encode())), others):
                return f"{column.name} ({column.default_kind} from {cause})"
    return ""
