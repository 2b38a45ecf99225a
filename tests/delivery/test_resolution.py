"""Each line of the decision about a batch in doubt, with no server."""

import pytest
from msgspec.structs import replace

from sidecar.clickhouse import tokens
from sidecar.clickhouse.describe import Definition
from sidecar.clickhouse.pipeline import Node
from sidecar.clickhouse.query_log import Entry
from sidecar.clickhouse.read_back import CannotTell, Gap, PartitionCount, judge
from sidecar.clickhouse.snapshot import Mark, Snapshot
from sidecar.delivery.doubt import Landed, NotLanded, PartlyLanded, judge_entries, judge_gaps
from sidecar.model import Table

T = Table("d", "t")
WINDOW = "MergeTree SETTINGS non_replicated_deduplication_window = 1000"
NOON = 43_200


def table(engine="MergeTree", *children, name="t", partition=""):
    ddl = "CREATE TABLE t (`n` UInt64, `at` DateTime DEFAULT now(), `r` UInt32 DEFAULT rand())"
    kind = engine.partition(" ")[0].partition("(")[0]
    return Node(Table("d", name), kind, engine, partition, ddl, children=children)


def view(target, select="SELECT n FROM t"):
    return Node(Table("d", f"to_{target.table.name}"), "MaterializedView", select=select, children=(target,))


def sharded(key, shard):
    return table(f"Distributed('c', 'd', 'kept', {key})", table(shard, name="kept"))


def later(seconds, blocks=1, **changes):
    """The snapshot so long after `BEFORE`, when the table has taken so many more blocks."""
    marks = () if blocks is None else (Mark(T, 5 + blocks, 0),)
    return replace(Snapshot("url", "server", NOON + seconds, 100 + seconds, marks), **changes)


BEFORE = later(0, 0)
REPLICATED = "ReplicatedMergeTree"
TOKENS = {
    "no window": (table(), later(1), False),
    "a window": (table(WINDOW), later(86_400), True),
    "a window that is just enough": (table(WINDOW), later(1, 1000), True),
    "a window that is outrun": (table(WINDOW), later(1, 1001), False),
    "a crash": (table(WINDOW), later(10, uptime=9), False),
    "another server": (table(WINDOW), later(1, server="other"), False),
    "a crash of a replica": (table(REPLICATED), later(10, uptime=9, server="other"), True),
    "a replica after an hour": (table(REPLICATED), later(3600), False),
    "the same with nothing inserted": (table(REPLICATED), later(3600, 0), True),
    "blocks that cannot be counted": (table(REPLICATED), later(60, None), True),
    "the same much later": (table(REPLICATED), later(600, None), False),
    "a replica that lags in rows": (table(REPLICATED), later(60, -3, server=""), True),
    "the same when the window may be outrun": (table(REPLICATED), later(600, -3, server=""), False),
    "a partition by the day": (table(REPLICATED, partition="toDate(at)"), later(60), True),
    "the same when the day may have changed": (table(REPLICATED, partition="toDate(at)"), later(900), False),
    "a partition by the second": (table(REPLICATED, partition="at"), later(1), False),
    "a random partition": (table(REPLICATED, partition="r % 2"), later(1), False),
    "a view into a window": (table(WINDOW, view(table(WINDOW, name="out"))), later(1), True),
    "a view into no window": (table(WINDOW, view(table(name="out"))), later(1), False),
    "a view that stamps its partition": (
        table(WINDOW, view(table(WINDOW, name="out", partition="n"), "SELECT now() AS n FROM t")),
        later(1),
        False,
    ),
    "views that another replica made": (table(REPLICATED), later(1, views="other"), False),
    "shards by a hash": (sharded("cityHash64(n)", REPLICATED), later(1), True),
    "shards by a random default": (sharded("r", REPLICATED), later(1), False),
}


@pytest.mark.parametrize(("pipeline", "now", "is_certain"), TOKENS.values(), ids=TOKENS)
def test_whether_a_token_is_certain(pipeline, now, is_certain):
    definition = Definition((), "UTC", "", pipeline=pipeline)
    assert tokens.is_remembered(definition, BEFORE, now, shard_restarted=False) == is_certain


@pytest.mark.parametrize(("shard", "is_certain"), [(WINDOW, False), (REPLICATED, True)])
def test_a_token_on_a_shard_that_has_restarted(shard, is_certain):
    definition = Definition((), "UTC", "", pipeline=sharded("n", shard))
    assert tokens.is_remembered(definition, BEFORE, later(1), shard_restarted=True) == is_certain


FIRST, SECOND = table(name="first"), table(name="second")
VIEWED = table("MergeTree", view(FIRST), view(SECOND))
LOGS = {
    "no log": (None, table(), True, None),
    "finished": ([Entry(216, 0), Entry(0, 10)], table(), False, Landed()),
    "never came": ([], table(), True, NotLanded()),
    "silence after a crash": ([], table(), False, None),
    "failed before writing": ([Entry(33, 0)], VIEWED, True, NotLanded()),
    "a bad row": ([Entry(469, 10)], table(), True, NotLanded()),
    "a bad row, perhaps in a view": ([Entry(469, 10)], VIEWED, True, None),
    "failed while writing": ([Entry(159, 10)], table(), True, None),
}


@pytest.mark.parametrize(("entries", "pipeline", "is_complete", "expected"), LOGS.values(), ids=LOGS)
def test_what_the_log_says(entries, pipeline, is_complete, expected):
    assert judge_entries(entries, pipeline, is_complete=is_complete) == expected


COUNTS = {
    "all new": ([("a", 3, 3, 3)], 50, True, ()),
    "merged, with no other writer": ([("a", 3, 0, 3)], 3, True, ()),
    "merged, with another writer": ([("a", 3, 0, 3)], 4, True, CannotTell),
    "none": ([("a", 3, 0, 0)], 50, True, ("a",)),
    "another writer's equal row": ([("a", 3, 1, 1)], 1, True, ("a",)),
    "one of two partitions": ([("a", 3, 3, 3), ("b", 2, 0, 0)], 3, True, ("b",)),
    "not found where rows are summed": ([("a", 3, 0, 0)], 1, False, CannotTell),
}


@pytest.mark.parametrize(("counts", "growth", "proves_absence", "missing"), COUNTS.values(), ids=COUNTS)
def test_what_the_rows_say(counts, growth, proves_absence, missing):
    try:
        found = judge([PartitionCount(*x) for x in counts], growth, table(), proves_absence=proves_absence)
    except CannotTell:
        found = CannotTell
    assert found == missing


def test_which_gaps_are_filled():
    """An insert into a table also fills its views, so those must lack the rows too."""
    source, first, second = Gap(VIEWED), Gap(FIRST), Gap(SECOND)
    assert judge_gaps([], VIEWED, needs_new_token=True) == Landed()
    assert judge_gaps([source, first, second], VIEWED, needs_new_token=True) == NotLanded(True)
    assert judge_gaps([second], VIEWED, needs_new_token=True) == PartlyLanded((second,))
    for gaps in ([source, second], [Gap(VIEWED, ("a",)), first, second]):
        with pytest.raises(CannotTell):
            judge_gaps(gaps, VIEWED, needs_new_token=True)
