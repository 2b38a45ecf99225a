"""The benchmark. docs/performance.md says what it measures, and holds its figures."""

import argparse
import os
import platform
import shutil
import statistics
import sys
import tempfile
import time
import traceback
from pathlib import Path

import uvloop

from tests.bench.compare import TRAFFIC
from tests.bench.rig import Rig, Sample
from tests.bench.works import SPEED, WORKS

MAX_PROCESS_BYTES = 120e6


def parse():
    parser = argparse.ArgumentParser(prog="python -m tests.bench", description=__doc__)
    add = parser.add_argument
    add("works", nargs="*", metavar="WORK", help=f"any of {', '.join(WORKS)}; by default {', '.join(SPEED)}")
    add("--traffic", nargs="+", choices=TRAFFIC, help="what `compare` sends; by default all")
    add("--clickhouse", default="clickhouse-server-25.8", metavar="PROGRAM", help="a whole server")
    add("--against", metavar="COMMIT", default="43cf7d8", help="the sidecar must be no slower than this one")
    add("--workers", type=int, default=1, help="server.workers of the code under test")
    add("--turns", type=int, default=3, help="of each sidecar in `compare`; the median is reported")
    add("--side-turns", type=int, default=1, help="in the works that measure a feature's cost")
    add("--seconds", type=int, default=2, help="of load in each turn")
    add("--backlog", type=float, default=0.5, help="in GB before compression, for the work `backlog`")
    add("--stored", type=float, default=1.5, help="in GB on disk, for the work `recovery`")
    options = parser.parse_args()
    if unknown := set(options.works) - WORKS.keys():
        parser.error(f"there is no work {unknown.pop()}")
    if not shutil.which(options.clickhouse):
        parser.error(f"{options.clickhouse} is not on PATH: run .ci/tools, or name another with --clickhouse")
    if not shutil.which("wrk"):
        parser.error("wrk is needed for the load: install it")
    return options


def figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def value(measured):
    return measured.rate if isinstance(measured, Sample) else measured


def report_ways(ways):
    print("| Work | Way | Requests a second (range) | p50, ms | p99, ms | Parts a second", end=" ")
    print("| ClickHouse's CPU a request, µs | The sidecar's | Of which NATS |")
    print("|---" * 9 + "|")
    titles = [title for title, _, _ in ways]
    for (title, rows_each, way), samples in sorted(ways.items(), key=lambda item: titles.index(item[0][0])):
        rates = [sample.rate / rows_each for sample in samples]
        rest = [statistics.median(values) for values in zip(*samples, strict=True)][1:]
        print(
            f"| {title} | {way} | {with_range(rates)} | {' | '.join(figure(x) if x else '' for x in rest)} |"
        )
    print(flush=True)


def with_range(numbers):
    spread = f" ({figure(min(numbers))}-{figure(max(numbers))})" if numbers[1:] else ""
    return figure(statistics.median(numbers)) + spread


def cpu(results):
    if not isinstance(results[0].ours, Sample):
        return ""
    ours, baseline = (
        statistics.median(getattr(x, side).cpu for x in results) for side in ("ours", "baseline")
    )
    return f"{figure(ours)} ({figure(baseline)})"


def report(rounds, peaks):
    print("| Work | Measured | Baseline | Ratio (range) | Target | Met | CPU a request, µs (baseline) |")
    print("|---" * 7 + "|")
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
        cells = (first.work, f"{figure(ours)} {first.unit}", figure(baseline), with_range(ratios))
        print(f"| {' | '.join((*cells, target, verdict, cpu(results)))} |")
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
            print(f"{os.cpu_count()} cores, Python {platform.python_version()}, ClickHouse {rig.version}\n")
            for name in options.works or SPEED:
                started = time.monotonic()
                try:
                    async for result in WORKS[name](rig, options):
                        rounds.setdefault(result.work, []).append(result)
                except Exception:  # the other works' figures took minutes, and are still wanted
                    traceback.print_exc()
                    failed = True
                if name == "compare":
                    report_ways(rig.ways)
                print(f"{name} took {time.monotonic() - started:.0f} s", file=sys.stderr)
    return report(rounds, rig.peaks) and not failed


sys.exit(not uvloop.run(main(parse())))
