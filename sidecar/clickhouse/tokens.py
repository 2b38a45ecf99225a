"""Whether ClickHouse is certain to drop an insert that repeats an earlier one's token. Pure."""

import re
from collections.abc import Iterator, Sequence

from sidecar.clickhouse.ddl import declared_columns
from sidecar.clickhouse.describe import Definition
from sidecar.clickhouse.functions import CLOCK, UNSTEADY, called_functions
from sidecar.clickhouse.pipeline import DISTRIBUTED, Node
from sidecar.clickhouse.snapshot import Snapshot
from sidecar.model import Column

ASSUMED_BLOCKS_PER_SECOND = 5
"""For a table whose blocks cannot be counted, as on a shard."""
SMALLEST_ASSUMED_WINDOW = 1000
"""No assumption is made for a smaller window, which a short burst of inserts could outrun."""

_PARTITIONS_A_BATCH = 100
"""ClickHouse's default for max_partitions_per_insert_block. Each takes a place in the window."""
_WHOLE_HOURS = re.compile(
    r"today|yesterday|toDate|toMonday|toYear|toYYYYMM(DD)?|toStartOf(Year|Quarter|Month|Week|Day|Hour)"
)
QUARTER_HOUR = 900
"""In every time zone, an hour or a day begins at a multiple of this."""
_MARGIN_SECONDS = 10


def why_token_fails(definition: Definition, *, in_same_hour: bool = False) -> str:
    """What in the tables' definitions could make a retry repeat rows. Empty if nothing could.

    With `in_same_hour`, both tries are known to fall into the same hour and day.
    """
    if definition.has_unseen_tables:
        return "the login cannot see every view and table that an insert reaches, so no token is sent"
    if definition.reached_twice:
        return f"one insert can reach {definition.reached_twice} twice, so no token is sent"
    for node, earlier in _with_earlier_nodes(definition.pipeline, ()):
        if node.engine == DISTRIBUTED and not definition.shard_weights:
            cause = _unsteady_input(node.sharding_key, node, earlier, in_same_hour)
            if cause:
                return f"{node.table} is sharded by {cause}()"
        elif node.stores_rows:
            if definition.window(node) < _blocks_of_a_batch(node):
                return f"{node.table} has no deduplication window that covers a batch"
            cause = _unsteady_input(node.partition_key, node, earlier, in_same_hour)
            if cause:
                return f"{node.table} is partitioned by {cause}()"
    return ""


def is_remembered(definition: Definition, before: Snapshot, now: Snapshot, *, shard_restarted: bool) -> bool:
    """Whether every table that took an insert just after `before` has its token, and has its rows too.

    Unless it is replicated, a table logs the token before it adds the part, and a crash can come between.
    """
    age = now.time - before.time
    in_same_hour = before.time // QUARTER_HOUR == (now.time + _MARGIN_SECONDS) // QUARTER_HOUR
    if why_token_fails(definition, in_same_hour=in_same_hour):
        return False
    if before.views is None or now.views != before.views:
        return False
    local = {node.table for node in definition.pipeline.walk_locally()}
    is_same_process = now.is_same_server(before) and not now.has_restarted_since(before)
    for node in definition.pipeline.stores():
        if not node.is_replicated and (not is_same_process if node.table in local else shard_restarted):
            return False
        window, old, new = definition.window(node), before.mark(node.table), now.mark(node.table)
        lags = node.is_replicated and old and new and new.blocks < old.blocks  # so its count says nothing
        if old and new and not lags:
            later_blocks: float = new.blocks - old.blocks
        elif window >= SMALLEST_ASSUMED_WINDOW:
            later_blocks = ASSUMED_BLOCKS_PER_SECOND * age + _blocks_of_a_batch(node)
        else:
            return False
        if not 0 <= later_blocks <= window:
            return False
        if node.is_replicated and later_blocks and age + _MARGIN_SECONDS > definition.window_seconds(node):
            return False
    return True


def _blocks_of_a_batch(node: Node) -> int:
    return _PARTITIONS_A_BATCH if node.partition_key else 1


def _with_earlier_nodes(node: Node, earlier: tuple[Node, ...]) -> Iterator[tuple[Node, tuple[Node, ...]]]:
    yield node, earlier
    for child in node.children:
        yield from _with_earlier_nodes(child, (*earlier, node))


def _unsteady_input(key: str, node: Node, earlier: Sequence[Node], in_same_hour: bool) -> str:
    """A function that gives `key` another value for the same row at another time. Empty if there is none."""
    if not key:
        return ""
    columns: list[Column] = [column for each in (node, *earlier) for column in declared_columns(each.ddl)]
    functions = called_functions(key, columns)
    for view in earlier:  # any column that it fills may hold the time
        functions |= {name for name in called_functions(view.select, columns) if CLOCK.fullmatch(name)}
    if in_same_hour and any(map(_WHOLE_HOURS.fullmatch, functions)):
        functions = {name for name in functions if not CLOCK.fullmatch(name)}
    return min(filter(UNSTEADY.fullmatch, functions), default="")
