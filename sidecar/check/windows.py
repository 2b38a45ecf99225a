"""Whether a table still remembers a token when its retry comes. Every writer's inserts push tokens out."""

import contextlib
import math
from dataclasses import dataclass

from sidecar.clickhouse.client import Client
from sidecar.clickhouse.describe import Caveat, Definition
from sidecar.clickhouse.pipeline import Node, window_setting
from sidecar.model import ClickHouseError
from sidecar.sql import quote_string, quote_table

_SMALLEST_DEFAULT = 1000
"""The window of a Replicated table before 25.9."""


@dataclass(frozen=True)
class Window:
    node: Node
    blocks: int
    retry_seconds: float
    recent_blocks: int
    """How many the table took in the last `retry_seconds`."""

    @property
    def is_outrun(self) -> bool:
        """Half of the window is kept for a burst."""
        return self.recent_blocks >= self.blocks / 2

    def count_sidecars(self, max_wait: float) -> int:
        """How many can each insert one block every `max_wait`. One that waits for a retry inserts none."""
        return max(1, int(self.blocks * max_wait / self.retry_seconds))

    def caveat(self) -> Caveat:
        table, setting = self.node.table, window_setting(self.node.engine)
        enough = max(10 * self.recent_blocks, _SMALLEST_DEFAULT)
        return Caveat(
            f"{table} took {self.recent_blocks} blocks in the last {self.retry_seconds:g} s and remembers "
            f"{self.blocks}, so a retry after that long may repeat rows",
            f"ALTER TABLE {quote_table(table)} MODIFY SETTING {setting} = {enough}",
        )


async def read_windows(client: Client, definition: Definition, retry_seconds: float) -> list[Window]:
    """Of the tables that an insert reaches, if they deduplicate."""
    nodes = {node.table: node for node in definition.pipeline.walk()}
    windows = []
    for node in nodes.values():
        if node.deduplicates(definition.default_window):
            blocks = node.window or await _default_blocks(client, node, definition)
            recent_blocks = await _count_recent_blocks(client, node, retry_seconds)
            windows.append(Window(node, blocks, retry_seconds, recent_blocks))
    return windows


async def _default_blocks(client: Client, node: Node, definition: Definition) -> int:
    setting = window_setting(node.engine)
    if setting == window_setting("MergeTree"):
        return definition.default_window
    with contextlib.suppress(ClickHouseError):  # as for want of the grant
        sql = f"SELECT value FROM system.replicated_merge_tree_settings WHERE name = '{setting}'"
        return sum(int(row["value"]) for row in await client.query(sql))
    return _SMALLEST_DEFAULT


async def _count_recent_blocks(client: Client, node: Node, seconds: float) -> int:
    """0 without the grant. A part that an insert made stays listed for some minutes after its merge."""
    database, name = quote_string(node.table.database), quote_string(node.table.name)
    with contextlib.suppress(ClickHouseError):
        (found,) = await client.query(
            "SELECT uniqExact(partition_id, min_block_number) AS blocks FROM system.parts "
            f"WHERE database = {database} AND table = {name} "
            f"AND level = 0 AND modification_time > now() - {math.ceil(seconds)}"
        )
        return int(found["blocks"])
    return 0
