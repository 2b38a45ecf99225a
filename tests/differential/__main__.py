"""`python -m tests.differential --seeds 300`: random tables and requests, through a sidecar and directly.

It prints a small reproduction for each seed whose tables differ.
"""

import asyncio
import sys
import tempfile
from collections import Counter
from pathlib import Path

import click
import structlog

from sidecar.embedded import EmbeddedNats
from tests.differential.cases import draw_case, shrink
from tests.differential.dice import FEATURES, OPTIONAL
from tests.differential.rig import DifferentialRig
from tests.servers import running
from tests.shards import two_engines


@click.command(help=__doc__)
@click.option("--seeds", type=click.IntRange(1), default=300, show_default=True, help="How many to try.")
@click.option("--first", default=0, show_default=True, help="The first seed.")
@click.option(
    "--with", "extra", type=click.Choice(sorted(OPTIONAL)), multiple=True, help="A known difference."
)
@click.option(
    "--tries", default=150, show_default=True, help="How many smaller cases to try for each failure."
)
def main(seeds, first, extra, tries):
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    with tempfile.TemporaryDirectory(prefix="sidecar-differential-") as directory:
        failed = asyncio.run(
            _search(Path(directory), range(first, first + seeds), FEATURES | {*extra}, tries)
        )
    sys.exit(bool(failed))


async def _search(directory, seeds, features, tries):
    failed, totals = [], Counter()
    async with two_engines(directory) as engines, running(EmbeddedNats(directory / "nats")) as nats:
        rig = DifferentialRig(engines, nats, patience=3)
        for seed in seeds:
            case = draw_case(seed, features)
            try:
                outcome = await rig.play(case)
            except Exception as error:
                error.add_note(f"Seed {seed}:\n{case}")
                raise
            totals += outcome.counts
            if outcome.differences:
                failed.append(seed)
                case, outcome = await shrink(case, outcome, rig.play, tries)
                click.echo("\n".join([f"=== Seed {seed}", str(case), "", *outcome.differences[:12], ""]))
    figures = ", ".join(f"{name}: {count}" for name, count in totals.items())
    click.echo(f"{len(seeds)} seeds, {len(failed)} failed {failed}; {figures}")
    return failed


if __name__ == "__main__":
    main()
