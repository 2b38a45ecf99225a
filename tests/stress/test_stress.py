import sys

import pytest

from tests.stress.run import HEALTHY, draw, run
from tests.stress.troubles import TROUBLES

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="caps memory with Linux's prlimit")

SEEDS = {1: 9, 4: 10}
"""By the number of workers."""


def test_the_seeds_draw_every_trouble():
    assert {kind for seed in SEEDS.values() for kind in draw(seed)} == TROUBLES.keys()


@pytest.mark.timeout(600)
@pytest.mark.parametrize("workers", SEEDS)
async def test_healthy_tables_go_on_beside_ten_in_trouble(tmp_path, database, workers):
    """No timeout ends a trouble, so rows that waited for one would never land."""
    forever = {"clickhouse": {"timeout": "1h"}, "plugins": {"hook_timeout": "1h"}}
    outcome = await run(tmp_path, database, draw(SEEDS[workers]), workers=workers, **forever)
    assert not outcome.refusals, outcome
    assert len(outcome.delays) >= 6 * len(HEALTHY)
