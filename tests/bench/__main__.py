"""The benchmark. docs/performance.md says what it measures, and holds its figures."""

import argparse
import os
import platform
import shutil
import statistics
import sys
import tempfile
import traceback
from pathlib import Path

import uvloop

from tests.bench.rig import Rig, Sample
from tests.bench.works import TRAFFIC, WORKS

MAX_PROCESS_BYTES = 120e6


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    parser.add_argument("works", nargs="*", metavar="WORK", help=f"any of {', '.join(WORKS)}; by default all")
    parser.add_argument("--short", action="store_true", help=f"only {', '.join(TRAFFIC)}")
    parser.add_argument("--against", metavar="COMMIT", default="38e031e", help="the baseline of those works")
    parser.add_argument("--workers", type=int, default=1, help="server.workers of the code under test")
    parser.add_argument(
        "--turns", type=int, default=4, help="in each round, each between two of the baseline"
    )
    parser.add_argument("--rounds", type=int, default=1, help="the median is taken over these")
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


def figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def value(measured):
    return measured.rate if isinstance(measured, Sample) else measured


def details(results):
    """The cells for p50, p99 and CPU: ours, and the baseline's in brackets."""
    if not isinstance(results[0].ours, Sample):
        return "", "", "", ""

    def median(side, name):
        found = [getattr(getattr(result, side), name) for result in results]
        return figure(statistics.median(found)) if all(found) else "-"

    return [f"{median('ours', name)} ({median('baseline', name)})" for name in Sample._fields[1:]]


def report(rounds, peaks):
    print(f"\n{os.cpu_count()} cores, {platform.machine()}, Python {platform.python_version()}\n")
    print("| Work | Measured | Baseline | Ratio (range) | Target | Met", end=" ")
    print("| p50, ms | p99, ms | CPU a row, µs | Of which NATS |")
    print("|---" * 10 + "|")
    met = [peaks["sidecar"] <= MAX_PROCESS_BYTES]
    for results in rounds.values():
        first, ratios = results[0], [value(result.ours) / value(result.baseline) for result in results]
        ratio = statistics.median(ratios)
        ours = statistics.median(value(result.ours) for result in results)
        baseline = statistics.median(value(result.baseline) for result in results)
        target = verdict = ""
        if first.target:
            met.append(ratio <= first.target if first.at_most else ratio >= first.target)
            target, verdict = f"{'≤' if first.at_most else '≥'} {first.target:g}", "yes" if met[-1] else "no"
        spread = figure(ratio) + (f" ({figure(min(ratios))}-{figure(max(ratios))})" if ratios[1:] else "")
        cells = (first.work, f"{figure(ours)} {first.unit}", figure(baseline), spread, target, verdict)
        print(f"| {' | '.join((*cells, *details(results)))} |")
    if peaks:
        print(
            f"\nUnder load, the largest sidecar process had {peaks['sidecar'] / 1e6:.0f} MB, against a "
            f"target of {MAX_PROCESS_BYTES / 1e6:.0f}. Embedded NATS had up to {peaks['NATS'] / 1e6:.0f} MB."
        )
    return all(met)


async def main(options):
    rounds, failed = {}, False
    with tempfile.TemporaryDirectory() as directory:
        async with Rig(Path(directory), options) as rig:
            for name in options.works or (TRAFFIC if options.short else WORKS):
                try:
                    for _ in range(options.rounds):
                        async for result in WORKS[name](rig, options):
                            rounds.setdefault(result.work, []).append(result)
                            figures = (figure(value(side)) for side in (result.ours, result.baseline))
                            print(result.work, " / ".join(figures), file=sys.stderr)
                except Exception:  # the other works' figures took minutes, and are still wanted
                    traceback.print_exc()
                    failed = True
    return report(rounds, rig.peaks) and not failed


sys.exit(not uvloop.run(main(parse())))
