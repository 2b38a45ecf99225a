"""`python -m tests.differential --seeds 300`: random programs and requests, through a sidecar and directly.

It prints a small reproduction for each seed whose replies or tables differ.
"""

import asyncio
import functools
import sys
import tempfile
from collections import Counter
from pathlib import Path

import click
import structlog

from sidecar.embedded.nats import EmbeddedNats
from tests.differential.cases import draw_case, shrink
from tests.differential.dice import FEATURES, OPTIONAL
from tests.differential.program_rig import ProgramRig
from tests.differential.programs import draw_program
from tests.differential.rig import DifferentialRig
from tests.servers import running
from tests.shards import two_engines

KINDS = ("programs", "requests")


@click.command(help=__doc__)
@click.option("--seeds", type=click.IntRange(1), default=300, show_default=True, help="How many to try.")
@click.option(
    "--only", type=click.Choice(KINDS), help="Whole programs, or requests of all formats and types."
)
@click.option("--first", default=0, show_default=True, help="The first seed.")
@click.option(
    "--with", "extra", type=click.Choice(sorted(OPTIONAL)), multiple=True, help="A known difference."
)
@click.option(
    "--tries", default=150, show_default=True, help="How many smaller cases to try for each failure."
)
def main(seeds, only, first, extra, tries):
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())
    kinds = [only] if only else KINDS
    with tempfile.TemporaryDirectory(prefix="sidecar-differential-") as directory:
        run = _run(Path(directory), kinds, range(first, first + seeds), FEATURES | {*extra}, tries)
        sys.exit(bool(asyncio.run(run)))


async def _run(directory, kinds, seeds, features, tries):
    """Gives the seeds that failed."""
    async with two_engines(directory) as engines, running(EmbeddedNats(directory / "nats")) as nats:
        searches = {
            "programs": (draw_program, ProgramRig(engines[0], nats)),
            "requests": (
                functools.partial(draw_case, features=features),
                DifferentialRig(engines, nats, patience=3),
            ),
        }
        return [seed for kind in kinds for seed in await _search(kind, *searches[kind], seeds, tries)]


async def _search(kind, draw, rig, seeds, tries):
    failed, totals = [], Counter()
    for done, seed in enumerate(seeds, 1):
        case = draw(seed)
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
        if done % 50 == 0 or done == len(seeds):
            figures = ", ".join(f"{name}: {count}" for name, count in totals.items())
            click.echo(f"{kind}: {done} seeds, {len(failed)} failed {failed}; {figures}")
    return failed


if __name__ == "__main__":
    main()
