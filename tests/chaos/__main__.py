"""`python -m tests.chaos --faults 200 --seed 1`: numbered rows through random faults, counted at the end."""

import asyncio
import functools
import shutil
import sys
import tempfile
from pathlib import Path

import click

from tests.chaos.run import run


@click.command(help=__doc__)
@click.option("--faults", type=click.IntRange(1), default=200, show_default=True)
@click.option("--seed", default=1, show_default=True)
@click.option("--without-intent", is_flag=True, help="Patch the intent out, to see the count find repeats.")
def main(faults, seed, without_intent):
    directory = Path(tempfile.mkdtemp(prefix="sidecar-chaos-"))
    say = functools.partial(click.echo, err=True)
    say(f"The log and the data are in {directory}, and stay there if the run fails.")
    count = asyncio.run(run(directory, faults, seed, without_intent=without_intent, say=say))
    click.echo(count)
    if not count.is_exact or count.tracebacks:
        sys.exit(1)
    shutil.rmtree(directory)


main()
