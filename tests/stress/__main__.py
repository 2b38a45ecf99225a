"""Several troubles at once, beside healthy tables. docs/performance.md says what it measures."""

import argparse
import sys
import tempfile
from pathlib import Path

import uvloop

from sidecar.embedded.clickhouse import EmbeddedClickHouse
from sidecar.testing import Database, running
from tests.stress.run import draw, run
from tests.stress.troubles import TROUBLES

MAX_P99_SECONDS = 3
MAX_MEGABYTES = 600
MEGABYTES_A_WORKER = 100
"""For each beyond the first, as the charts advise."""


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.stress", description=__doc__)
    parser.add_argument("--seeds", type=int, nargs="+", default=[1, 2, 3])
    parser.add_argument("--workers", type=int, nargs="+", default=[1, 4], help="server.workers")
    parser.add_argument("--requests", type=int, default=80, help="for each healthy table, two a second")
    parser.add_argument("--troubles", nargs="+", choices=TROUBLES, help="one for each table, and not drawn")
    return parser.parse_args()


async def measure(directory, troubles, workers, requests):
    async with running(EmbeddedClickHouse(directory / "clickhouse")) as engine:
        database = Database(engine.url, "default")
        try:
            return await run(directory / "sidecar", database, troubles, workers=workers, requests=requests)
        finally:
            await database.close()


async def main(options):
    met = True
    for seed in options.seeds:
        for workers in options.workers:
            with tempfile.TemporaryDirectory() as directory:
                troubles = options.troubles or draw(seed)
                outcome = await measure(Path(directory), troubles, workers, options.requests)
            print(f"seed {seed}, workers {workers}: {outcome}", *outcome.refusals[:3], sep="\n  ", flush=True)
            most = 1e6 * (MAX_MEGABYTES + MEGABYTES_A_WORKER * (workers - 1))
            met &= not outcome.refusals and outcome.p99 < MAX_P99_SECONDS and outcome.peak_memory < most
    return met


sys.exit(not uvloop.run(main(parse())))
