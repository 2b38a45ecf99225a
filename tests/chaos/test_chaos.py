"""A short chaos run of each mode, and proof that each of its checks can fail."""

import random

import pytest

from sidecar.clickhouse import codes
from tests.chaos.count import Count
from tests.chaos.layouts import TableLayout, label
from tests.chaos.run import RunOptions, faults_of, run
from tests.chaos.watch import STUCK_SECONDS, StatusJudge
from tests.chaos.writers import Sent


@pytest.mark.timeout(600)
async def test_every_fault_on_embedded_nats(tmp_path):
    """Through every kind of fault, each row that got a 200 ends as it was sent, once."""
    faults = faults_of()
    count = await run(tmp_path, RunOptions(sum(fault.weight for fault in faults.values()), pace=0.4))
    assert not count.found, str(count)
    assert count.faults.keys() == faults.keys()
    assert count.rows["delivered"] > count.rows["dead-lettered"] > 0


@pytest.mark.timeout(600)
async def test_a_cluster(tmp_path):
    """The same holds for three sidecars on three nodes, of which one returns with a damaged disk."""
    kinds = [
        "cut block files",
        "freeze node",
        "kill sidecar",
        "rename a column",
        "balancer answers empty 200",
    ]
    count = await run(tmp_path, RunOptions(len(kinds), cluster=True, kinds=kinds, pace=0.4))
    assert not count.found, str(count)
    assert count.peak_memory.keys() >= {"n1", "n2", "n3", "s1", "s2", "s3"}
    assert count.rows["delivered"] > 0


@pytest.mark.timeout(600)
async def test_two_replicas(tmp_path):
    """And behind a balancer that goes on using a replica that is read-only, or lacks a new column."""
    kinds = ["kill a replica", "a replica is read-only", "freeze ZooKeeper", "a replica lags an added column"]
    faults = sum(faults_of(replicas=True)[kind].weight for kind in kinds)
    count = await run(tmp_path, RunOptions(faults, replicas=True, kinds=kinds, pace=0.4))
    assert not count.found, str(count)
    assert count.error_codes[codes.TABLE_IS_READ_ONLY] and count.rows["delivered"]


async def test_a_sabotaged_sidecar_fails_the_run(tmp_path):
    """Without the intent, lost replies repeat rows. The run sees that, a leak, and a false report of loss."""
    sabotage = ["without-intent", "leak", "cry-loss"]
    count = await run(tmp_path, RunOptions(6, kinds=["lose reply"], sabotage=sabotage, pace=0.4))
    assert count.found.keys() == {"repeated", "too much memory", "false loss"}


def letter(n, reason="bad_row", text=None):
    return {"payload": text or label(n), "reason": reason, "error": "why"}


@pytest.mark.parametrize(
    ("delivered", "letters", "changes", "found"),
    [
        ([1], [letter(2)], False, {}),
        ([], [letter(2)], False, {"lost": 1}),
        ([1], [], False, {"lost": 2}),
        ([1, 3, 3], [letter(2)], False, {"repeated": 3}),
        ([1], [letter(1), letter(2)], False, {"repeated": 1}),
        ([1, 4], [letter(2)], False, {"refused but stored": 4}),
        ([], [letter(1), letter(2)], False, {"misplaced": 1}),
        ([1, 2], [], False, {"misplaced": 2}),
        ([1], [letter(2, text=label(2)[:-1])], False, {"altered": 2}),
        ([], [letter(1, "schema_changed"), letter(2)], False, {"misplaced": 1}),
        ([], [letter(1, "schema_changed"), letter(2)], True, {}),
        ([], [letter(1), letter(2)], True, {"misplaced": 1}),
        ([1], [letter(1, "schema_changed"), letter(2)], True, {"repeated": 1}),
    ],
)
def test_count_names_each_problem(delivered, letters, changes, found):
    """Row 1 is good, 2 is bad, 3 got no answer and 4 was refused: each wrong end is found, and no other."""
    count = Count()
    count.add_table("t", Sent({1, 2}, unanswered={3}, bad={2}), delivered, letters, changes=changes)
    assert count.found == {problem: [("t", n)] for problem, n in found.items()}


@pytest.mark.parametrize("delivered", [[1], []])
@pytest.mark.parametrize("can_be_judged", [True, False])
def test_a_doubt_is_a_problem_where_it_could_be_judged(delivered, can_be_judged):
    count = Count()
    count.add_table("t", Sent({1}), delivered, [letter(1, "in_doubt")], can_be_judged=can_be_judged)
    assert (list(count.found), count.in_doubt) == (["needless doubt"] * can_be_judged, {"t": 1})


def test_an_altered_value_is_seen():
    """A blank, a swap, another scale, a value that was never sent, and one that has no column."""
    layout = TableLayout()
    row = {each.name: each.value(7) for each in layout.fields}
    assert layout.is_right(row, layout.roles)
    for wrong in ({"a": 0}, {"a": row["b"], "b": row["a"]}, {"d": row["d"] / 100}):
        assert not layout.is_right(row | wrong, layout.roles)
    assert not layout.is_right(row, layout.roles - {"a"})
    _, wider = layout.add(random.Random(1), 1)
    assert not layout.is_right(row, wider.roles)
    assert wider.drop(random.Random(1), 2)[1].is_right(row, wider.roles)


@pytest.mark.parametrize(
    ("meanwhile", "found"),
    [
        ({}, {"stuck while ok"}),
        ({"state": "backoff"}, set()),
        ({"delivered_total": 1}, set()),
        ({"backlog_rows": 0}, set()),
        ({"backlog_rows": 0, "lost_rows_total": 1}, {"false loss"}),
    ],
)
def test_a_lane_that_waits_for_long_must_not_be_ok(meanwhile, found):
    """Unless it has made progress, or has said meanwhile that it is not well."""
    lane = {"table": "t", "state": "ok", "backlog_rows": 1, "delivered_total": 0, "dead_lettered_total": 0}
    lane |= {"loss": None, "lost_rows_total": 0, "last_error": None}
    judge = StatusJudge("s1", count := Count())
    for now, seen in ((0, lane), (STUCK_SECONDS / 2, lane | meanwhile), (STUCK_SECONDS + 1, lane)):
        judge.see([seen], now)
    assert count.found.keys() == found
