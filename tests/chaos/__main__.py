"""`python -m tests.chaos --faults 200 --seed 1`: numbered rows through random faults, counted at the end."""

import asyncio
import functools
import math
import shutil
import sys
import tempfile
from pathlib import Path

import click

from tests.chaos.run import RunOptions, faults_of, run
from tests.chaos.sabotage import DEFECTS


@click.command(help=__doc__)
@click.option("--faults", type=click.IntRange(1), default=200, show_default=True)
@click.option("--seed", default=1, show_default=True)
@click.option("--minutes", default=math.inf, help="Begin no fault after this long.")
@click.option("--cluster", is_flag=True, help="Three sidecars on three NATS nodes, not one on embedded NATS.")
@click.option("--replicas", is_flag=True, help="Two ClickHouse replicas behind a balancer, not one server.")
@click.option(
    "--only", metavar="WORDS", multiple=True, help="Only the faults with these words in their name."
)
@click.option("--sabotage", type=click.Choice(list(DEFECTS)), multiple=True, help="See a check fail.")
@click.option("--without-intent", is_flag=True, help="The same as --sabotage without-intent.")
def main(faults, seed, minutes, cluster, replicas, only, sabotage, without_intent):
    known = faults_of(cluster=cluster, replicas=replicas)
    kinds = [name for name in known if any(words in name for words in only)]
    if only and not kinds:
        raise click.UsageError(f"--only matches none of: {'; '.join(known)}")
    sabotage += ("without-intent",) * without_intent
    directory = Path(tempfile.mkdtemp(prefix="sidecar-chaos-"))
    say = functools.partial(click.echo, err=True)
    say(f"The logs, a journal and the data are in {directory}, and stay there if the run fails.")
    options = RunOptions(faults, seed, cluster, kinds, sabotage, minutes=minutes, replicas=replicas)
    count = asyncio.run(run(directory, options, say))
    click.echo(count)
    if count.found:
        sys.exit(1)
    shutil.rmtree(directory)


main()
