"""Looks for the rows of an insert in the parts that its tables have gained since a snapshot.

A table takes all rows of one partition or none. It counts equal rows, so a row that came twice must be there
twice, and it never takes a row from before the snapshot for one of the insert's unless no other writer's rows
can account for the table's growth.
"""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from sidecar.clickhouse.ddl import declared_columns, stored_columns
from sidecar.clickhouse.describe import Definition
from sidecar.clickhouse.functions import is_steady
from sidecar.clickhouse.inserts import Inserter
from sidecar.clickhouse.pipeline import Node
from sidecar.clickhouse.snapshot import Mark, Snapshot
from sidecar.clickhouse.type_names import uses_type
from sidecar.clickhouse.views import rows_reaching
from sidecar.model import Shape
from sidecar.sql.quoting import quote_name, quote_string, quote_table

_NOT_COMPARED = ("JSON", "Object", "Dynamic", "Variant", "AggregateFunction")
"""The same value of these types can be written out in several ways."""


class CannotTell(Exception):
    """Its text says why."""


class Gap(NamedTuple):
    """Rows of the insert that one table lacks."""

    node: Node
    partitions: tuple[str, ...] | None = None
    """The values of the partition key that are missing. None if the table has none of the rows."""


class PartitionCount(NamedTuple):
    """How many of the insert's rows belong in one partition, and where equal rows were found."""

    key: str
    expected: int
    in_new_parts: int
    in_merged_parts: int
    """Counts the new parts too, with those in which new and older rows have been merged."""


def why_not_readable(definition: Definition) -> str:
    """What in the tables' definitions rules reading back out. Empty if nothing does."""
    if definition.has_unseen_tables:
        return "the login cannot see every view and table that an insert reaches"
    for node in definition.pipeline.walk():
        if node.cluster:
            return f"the rows of {node.table} are on its shards"
        if node.stores_rows and (node.is_replicated or not node.engine.endswith("MergeTree")):
            return f"{node.table} has the engine {node.engine}"
    return ""


def is_untouched(definition: Definition, before: Snapshot, now: Snapshot) -> bool:
    """Whether no table has taken any insert between the snapshots. This needs no query."""
    try:
        marks = _marks(definition, before, now)
    except CannotTell:
        return False
    return all(_is_untouched(*each) for each in marks)


async def find_gaps(
    inserter: Inserter,
    definition: Definition,
    shape: Shape,
    rows: Callable[[], str],
    snapshots: tuple[Snapshot, Snapshot],
    *,
    is_altered: bool,
) -> list[Gap]:
    """`rows` gives a subquery for what the first table stores. Raises `CannotTell` and `ClickHouseError`."""
    gaps = []
    for node, old, new in _marks(definition, *snapshots):
        if _is_untouched(node, old, new):
            gaps.append(Gap(node))
            continue
        expected = rows_reaching(definition.pipeline, node, rows())
        counts, is_exact = await _count(inserter, shape, node, expected, old, new)
        # Only there does a row that is not found prove anything: elsewhere it may be stored in another form.
        keeps_rows = node is definition.pipeline and _keeps_rows_as_sent(node) and not is_altered
        missing = judge(counts, new.rows - old.rows, node, proves_absence=keeps_rows and is_exact)
        if missing:
            gaps.append(Gap(node, None if len(missing) == len(counts) else missing))
    return gaps


def judge(
    counts: Sequence[PartitionCount], growth: int, node: Node, *, proves_absence: bool
) -> tuple[str, ...]:
    """The keys of the partitions that lack the insert's rows. Pure. Raises `CannotTell`."""
    complete = [count for count in counts if count.in_merged_parts == count.expected]
    has_other_writers = growth != sum(count.expected for count in complete)
    if has_other_writers and any(count.in_new_parts < count.expected for count in complete):
        raise CannotTell(f"{node.table} holds equal rows, but other inserts and a merge hide when they came")
    missing = [count for count in counts if count not in complete]
    if missing and not proves_absence:
        raise CannotTell(f"{node.table} has new rows, and need not keep rows as they were sent")
    can_be_partial = " TTL " in node.ddl or _partition_key(node) != node.partition_key
    if can_be_partial and any(count.in_merged_parts for count in missing):
        raise CannotTell(f"{node.table} holds some of the rows")
    return tuple(count.key for count in missing)


def select_missing(pipeline: Node, gap: Gap, rows: str) -> tuple[dict[str, str], str]:
    """The expression for each column, and the source, of an insert that fills the gap."""
    source = rows_reaching(pipeline, gap.node, rows)
    if gap.partitions is not None:
        keys = ", ".join(map(quote_string, gap.partitions))
        source = f"(SELECT * FROM {source} WHERE {_partition_text(gap.node)} IN ({keys}))"
    return {column.name: quote_name(column.name) for column in stored_columns(gap.node.ddl)}, source


def _marks(definition: Definition, before: Snapshot, now: Snapshot) -> list[tuple[Node, Mark, Mark]]:
    why = why_not_readable(definition)
    if why:
        raise CannotTell(why)
    if not now.is_same_server(before):
        raise CannotTell("it may have gone to another server, or to a table that has been replaced")
    marks = []
    for node in definition.pipeline.stores():
        old, new = before.mark(node.table), now.mark(node.table)
        if not (old and new):
            raise CannotTell(f"the parts that {node.table} had before are not known")
        marks.append((node, old, new))
    return marks


def _is_untouched(node: Node, old: Mark, new: Mark) -> bool:
    """Rows that cancel others can leave no part behind, but then the table has shrunk."""
    return new.blocks == old.blocks and (new.rows == old.rows or "Collapsing" not in node.engine)


async def _count(
    inserter: Inserter, shape: Shape, node: Node, expected: str, old: Mark, new: Mark
) -> tuple[list[PartitionCount], bool]:
    """Also says whether the new rows were all read, and just as they were written."""
    columns = declared_columns(node.ddl)
    compared = [
        quote_name(column.name)
        for column in stored_columns(node.ddl)
        if is_steady(column.default_expression, columns)
        and not any(uses_type(column.type, name) for name in _NOT_COMPARED)
    ]
    if not compared:
        raise CannotTell(f"{node.table} has no column that can be compared")
    row = f"{_partition_text(node)} AS ` key`, sipHash128(toString(tuple({', '.join(compared)}))) AS ` hash`"
    # A part's name is made of its partition, its first and last block, its level and any mutation.
    last_block, mutation = (f"toInt64OrZero(splitByChar('_', _part)[{place}])" for place in (3, 5))
    held = (
        f"SELECT {row}, _block_number > {old.blocks} AS ` is_new`, {mutation} > {old.blocks} AS ` mutated` "
        f"FROM {quote_table(node.table)} WHERE {last_block} > {old.blocks}"
    )
    both = (
        "SELECT ` key`, ` hash`, 1 AS sent, 0 AS held, 0 AS is_new, 0 AS mutated FROM ` batch` UNION ALL "
        "SELECT ` key`, if(` hash` IN (SELECT ` hash` FROM ` batch`), ` hash`, sipHash128('')), "
        f"0, 1, ` is_new`, ` mutated` FROM ({held})"
    )
    by_row = (
        "SELECT ` key`, sum(sent) AS need, sum(held) AS have, sum(is_new) AS have_new, "
        f"max(mutated) AS changed FROM ({both}) GROUP BY ` key`, ` hash`"
    )
    found = await inserter.query(
        f"WITH ` batch` AS (SELECT {row} FROM {expected}) "
        "SELECT ` key` AS key, sum(need) AS expected, sum(least(need, have_new)) AS in_new_parts, "
        "sum(least(need, have)) AS in_merged_parts, sum(have) AS rows_read, "
        # Under a `session_timezone`, the batch's times are shown in another zone than the table's.
        "max(changed) OR timezone() != serverTimezone() AS may_differ "
        f"FROM ({by_row}) GROUP BY ` key`",
        shape,
        more={"final": 0, "use_query_cache": 0},
    )
    counts = [PartitionCount(*(x[name] for name in PartitionCount._fields)) for x in found if x["expected"]]
    sees_every_row = sum(x["rows_read"] for x in found) >= new.rows - old.rows  # a row policy can hide some
    is_exact = sees_every_row and new.blocks > old.blocks and not any(x["may_differ"] for x in found)
    return counts, is_exact


def _keeps_rows_as_sent(node: Node) -> bool:
    """A column's TTL resets its values, and one with GROUP BY rolls rows up."""
    has_column_ttl = node.ddl.count(" TTL ") > node.engine_full.count(" TTL ")
    return node.engine == "MergeTree" and not has_column_ttl and " GROUP BY " not in node.engine_full


def _partition_key(node: Node) -> str:
    """Empty where the key cannot be computed again, so that the whole table counts as one partition."""
    return node.partition_key if is_steady(node.partition_key, declared_columns(node.ddl)) else ""


def _partition_text(node: Node) -> str:
    return f"hex(toString(tuple({_partition_key(node) or 0})))"
