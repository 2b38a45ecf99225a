"""A short chaos run, and proof that its count can fail."""

import pytest

from tests.chaos.count import Count
from tests.chaos.faults import FAULTS
from tests.chaos.run import run
from tests.chaos.writers import Sent


@pytest.mark.timeout(600)
async def test_every_fault(tmp_path):
    """Through every kind of fault, each row that got a 200 ends in its table or the dead letters, once."""
    count = await run(tmp_path, faults=sum(fault.weight for fault in FAULTS.values()), seed=1)
    assert count.is_exact, str(count)
    assert count.tracebacks == 0
    assert count.faults.keys() == FAULTS.keys()
    assert count.rows["delivered"] > count.rows["dead-lettered"] > 0


async def test_without_the_intent_rows_are_repeated(tmp_path):
    """With the intent patched out, lost replies repeat rows, and the count sees it."""
    count = await run(tmp_path, faults=6, seed=1, kinds=["lose reply"], without_intent=True)
    assert count.problems["repeated"]
    assert not count.problems["lost"]


@pytest.mark.parametrize(
    ("delivered", "dead", "problem", "row"),
    [
        ([], [2], "lost", 1),
        ([1], [], "lost", 2),
        ([1, 3, 3], [2], "repeated", 3),
        ([1], [1, 2], "repeated", 1),
        ([1, 4], [2], "refused but stored", 4),
        ([], [1, 2], "misplaced", 1),
        ([1, 2], [], "misplaced", 2),
    ],
)
def test_count_names_each_problem(delivered, dead, problem, row):
    """Row 1 is good, 2 is bad, 3 got no answer and 4 was refused: each wrong end is found, and no other."""
    count = Count()
    count.add_table("t", Sent(acknowledged={1, 2}, unanswered={3}, bad={2}), delivered, dead)
    assert {name: rows for name, rows in count.problems.items() if rows} == {problem: [("t", row)]}
