"""Random tables and requests end the same through the sidecar as they do directly."""

import itertools
import re
from collections import Counter

from tests.differential.cases import Case, draw_case, shrink
from tests.differential.columns import INTEGER, KEY, NUMBER, Field
from tests.differential.inserts import InsertRequest
from tests.differential.rig import DifferentialRig
from tests.differential.tables import Schema, Target
from tests.differential.values import bare

SEEDS = range(20)


def uses_newer_types(case):
    return re.search(r"\b(JSON|Dynamic|Variant)\b", repr(case))


async def test_the_tables_end_up_the_same(shard_engines, nats_server, database):
    """The replies too; except that a bad row is dead-lettered, and its neighbours land."""
    rig, totals = DifferentialRig(shard_engines, nats_server), Counter()
    seeds = SEEDS
    if not await database.is_at_least("25.3"):
        plain = (seed for seed in itertools.count() if not uses_newer_types(draw_case(seed)))
        seeds = list(itertools.islice(plain, len(SEEDS)))
    for seed in seeds:
        outcome = await rig.play(draw_case(seed))
        assert not outcome.differences, (
            f"cut it down with: python -m tests.differential --first {seed} --seeds 1"
        )
        totals += outcome.counts
    assert totals["requests"] > totals["buffered"] > totals["requests"] / 2
    assert totals["rows"] > totals["letters"] > totals["schema_changed"] > 0


async def test_a_difference_is_found_and_cut_down(shard_engines, nats_server):
    """A default that numbers the rows of a block does differ, and two requests are enough to show it."""
    rig = DifferentialRig(shard_engines, nats_server)
    case = Case(
        Schema((NUMBER, KEY, Field("place", INTEGER, "MATERIALIZED rowNumberInBlock()")), Target("t")),
        tuple(InsertRequest("CSV", (), {}, ({"n": n, "k": n},)) for n in bare(1, 2, 3, 4)),
    )
    case, outcome = await shrink(case, await rig.play(case), rig.play, tries=1)
    assert len(case.steps) == 2
    assert outcome.differences == ["t lacks (4,4,0)", "t has instead (4,4,1)"]
