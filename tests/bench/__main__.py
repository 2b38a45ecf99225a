"""The benchmark. docs/performance.md says what it measures, and holds its figures."""

import argparse
import os
import platform
import shutil
import statistics
import sys
import tempfile
from pathlib import Path

import uvloop

from tests.bench.rig import Rig
from tests.bench.works import WORKS

MAX_RSS = 200e6


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of {', '.join(WORKS)}; by default all")
    parser.add_argument("--rounds", type=int, default=3, help="the median is taken over these")
    parser.add_argument("--seconds", type=int, default=2, help="of load in each measurement")
    parser.add_argument("--backlog", type=float, default=2, help="in GB before compression")
    parser.add_argument("--stored", type=float, default=1.5, help="in GB on disk, for the work `recovery`")
    parser.add_argument("--peer", metavar="URL", help="a proxy of yours to measure too; point it at the sink")
    parser.add_argument("--sink-port", type=int, default=0, help="where the sink listens on 127.0.0.1")
    options = parser.parse_args()
    if unknown := set(options.works) - WORKS.keys():
        parser.error(f"there is no work {unknown.pop()}")
    if options.peer and not options.sink_port:
        parser.error("--peer needs --sink-port, the port that the peer delivers to")
    if not shutil.which("wrk"):
        parser.error("wrk is needed for the load: install it")
    return options


def figure(value):
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


def report(rounds, peak_rss):
    print(f"\n{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
    print("| Work | Measured | Baseline | Ratio (range) | Target | Met |\n|---|---|---|---|---|---|")
    met = [peak_rss <= MAX_RSS]
    for results in rounds.values():
        first, ratios = results[0], [result.ours / result.baseline for result in results]
        ratio = statistics.median(ratios)
        ours = statistics.median(result.ours for result in results)
        baseline = statistics.median(result.baseline for result in results)
        target = verdict = ""
        if first.target:
            met.append(ratio <= first.target if first.at_most else ratio >= first.target)
            target, verdict = f"{'≤' if first.at_most else '≥'} {first.target:g}", "yes" if met[-1] else "no"
        spread = f"{figure(ratio)} ({figure(min(ratios))}-{figure(max(ratios))})"
        cells = (first.work, f"{figure(ours)} {first.unit}", figure(baseline), spread, target, verdict)
        print(f"| {' | '.join(cells)} |")
    print(
        f"| Peak memory in all of these | {peak_rss / 1e6:.0f} MB | | | ≤ 200 | {'yes' if met[0] else 'no'} |"
    )
    return all(met)


async def main(options):
    rounds = {}
    with tempfile.TemporaryDirectory() as directory:
        async with Rig(Path(directory), options.seconds, options.sink_port) as rig:
            for name in options.works or WORKS:
                for _ in range(options.rounds):
                    async for result in WORKS[name](rig, options):
                        rounds.setdefault(result.work, []).append(result)
                        print(result.work, figure(result.ours), "/", figure(result.baseline), file=sys.stderr)
    return report(rounds, rig.peak_rss)


sys.exit(not uvloop.run(main(parse())))
