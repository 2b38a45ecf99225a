"""Whether a retry could repeat rows in a table, or in any table that its inserts reach."""

import contextlib
import re
from collections.abc import AsyncIterator, Sequence

from sidecar.check.findings import Finding
from sidecar.clickhouse.client import Client
from sidecar.clickhouse.describe import Caveat, Definition, describe_columns
from sidecar.clickhouse.pipeline import DISTRIBUTED, NULL, VIEW, Node, deduplication_remedy
from sidecar.model import ClickHouseError, Column, Table
from sidecar.sql import TokenKind, quote_string, quote_table, split_call, tokenize, unquote

_UNSTEADY = re.compile(
    r"(?i)now(64|InBlock\w*)?|today|yesterday|current_?(date|timestamp)|UTC_?timestamp|rand\w*|generate(UUID|ULID|Snowflake)\w*"
)
_PARTITIONS_A_BATCH = 100
"""ClickHouse's default for max_partitions_per_insert_block. Each takes a place in the window."""


async def check_pipeline(client: Client, definition: Definition) -> list[Finding]:
    """Empty only if every table on the way was seen and deduplicates."""
    caveats = list(definition.caveats())

    async def visit(node: Node, called: str) -> None:
        caveats.extend([caveat async for caveat in _caveats(client, node, called, definition.default_window)])
        for child in node.children:
            if child.engine == VIEW:
                await visit(child, f"the view {child.table}")
            elif node.engine == VIEW:
                await visit(child, f"{child.table}, which the view {node.table} fills,")
            else:
                await visit(child, f"{child.table}, behind {node.table},")

    await visit(definition.pipeline, "it")
    return [Finding("warning", str(definition.pipeline.table), *caveat) for caveat in caveats]


async def _caveats(client: Client, node: Node, called: str, default_window: int) -> AsyncIterator[Caveat]:
    table = node.table
    if not node.engine:
        message = (
            f"{called} cannot be seen from here, so whether a retry repeats or a token loses rows is unknown"
        )
        remedy = f"GRANT SHOW ON {quote_table(table)} to this user, or if it is on other servers, REMOTE"
        yield Caveat(message, remedy)
    elif node.engine == NULL and not node.children:
        message = f"{called} stores nothing, and has no view that this login can see"
        yield Caveat(message, "if it has views, GRANT SHOW TABLES on them and their targets to this user")
    elif node.engine == DISTRIBUTED:
        cluster, _, _, *key = split_call(node.engine_full)[1]
        cause = unsteady(key[0], await _columns(client, table)) if key else ""
        if cause and await _count_shards(client, unquote(cluster)) != 1:
            message = f"{called} is sharded by {cause}, so a retry can repeat or lose rows on other shards"
            yield Caveat(message, "shard by a hash of columns that the writer sends, such as cityHash64(id)")
    elif node.stores_rows:
        remedy = deduplication_remedy(table, node.engine)
        if not node.deduplicates(default_window):
            yield Caveat(f"{called} does not deduplicate, so a retry can repeat rows", remedy)
        elif node.partition_key and node.window and node.window < _PARTITIONS_A_BATCH:
            message = f"{called} remembers {node.window} blocks, too few for a batch of many partitions"
            yield Caveat(message, remedy)
        if node.partition_key and (cause := unsteady(node.partition_key, await _columns(client, table))):
            message = f"{called} is partitioned by {cause}, so a retry can repeat rows in another partition"
            yield Caveat(message, "partition by a column that the writer always sends")


async def _columns(client: Client, table: Table) -> Sequence[Column]:
    """Empty for a table that only other servers have."""
    with contextlib.suppress(ClickHouseError):
        return await describe_columns(client, table)
    return ()


async def _count_shards(client: Client, cluster: str) -> int:
    """0 if that is not known."""
    with contextlib.suppress(ClickHouseError):
        sql = f"SELECT DISTINCT shard_num FROM system.clusters WHERE cluster = {quote_string(cluster)}"
        return len(await client.query(sql))
    return 0


def unsteady(expression: str, columns: Sequence[Column]) -> str:
    """Names a function such as `now()` that it uses, directly or in a column's default; empty if none."""
    tokens = list(tokenize(expression.encode()))
    for token, following in zip(tokens, [*tokens[1:], None], strict=False):
        if token.kind not in (TokenKind.WORD, TokenKind.NAME):
            continue
        if following and following.text == b"(":
            if _UNSTEADY.fullmatch(token.value()):
                return f"{token.value()}()"
        elif column := next((c for c in columns if c.name == token.value()), None):
            others = [other for other in columns if other is not column]
            if cause := unsteady(column.default_expression, others):
                return f"{column.name} ({column.default_kind} from {cause})"
    return ""
