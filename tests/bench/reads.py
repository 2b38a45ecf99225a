"""What a read pays for seeing the rows that were acknowledged before it."""

import itertools
import statistics
import time

from tests.bench.result import Result
from tests.bench.rig import drain

_READS = 100
_OTHERS = [f"held_{number}" for number in range(100)]
_HOLD = {"max_wait": "1h"}


async def reads(rig, options):
    """Against a sidecar that has `flush_before_reads = false`, and holds nothing."""
    for table in ("counted", *_OTHERS):
        await rig.engine.query(f"CREATE OR REPLACE TABLE {table} (n UInt64) ENGINE = MergeTree ORDER BY n")
    for workers, name in (1, "one process"), (2, "two processes"):
        async with (
            rig.sidecar(batch=_HOLD, server={"workers": workers}) as ours,
            rig.sidecar(server={"workers": workers, "flush_before_reads": False}) as baseline,
        ):
            async for case, before_each in _cases(ours):
                figures = await _measure(rig, ours, before_each), await _measure(rig, baseline, None)
                for what, *pair in zip(("time", "sidecar's CPU", "ClickHouse's CPU"), *figures, strict=True):
                    yield Result(f"A read, {case}, {name}: {what}", *pair, None, "ms")


async def _cases(sidecar):
    """Sets each up in turn, and yields its name and what to do before each read."""
    numbers = itertools.count()

    async def insert(table="counted"):
        await _send(sidecar, f"INSERT INTO {table} VALUES ({next(numbers)})")

    await insert()
    await drain(sidecar)
    yield "nothing held", None

    yield "after an insert into its table", insert

    await insert(_OTHERS[0])
    yield "another table holds rows", None
    await _require_held(sidecar, _OTHERS[0])

    for table in _OTHERS:
        await insert(table)
    yield "100 other tables hold rows", None
    await _require_held(sidecar, _OTHERS[-1])

    await drain(sidecar)
    yield "nothing held in 101 tables", None


async def _measure(rig, sidecar, before_each):
    """Milliseconds a read. Its time is the tenth percentile, which other programs disturb least."""
    await _send(sidecar, "SELECT count() FROM counted")
    seconds, cpu_before = [], rig.cpu_used(sidecar)
    for _ in range(_READS):
        if before_each:
            await before_each()
        started = time.perf_counter()
        await _send(sidecar, "SELECT count() FROM counted")
        seconds.append(time.perf_counter() - started)
    server, own, _ = (after - before for before, after in zip(cpu_before, rig.cpu_used(sidecar), strict=True))
    return [1000 * each for each in (statistics.quantiles(seconds, n=10)[0], own / _READS, server / _READS)]


async def _require_held(sidecar, table):
    """A read flushes every table if ClickHouse takes over 2 s to describe them, as on a busy machine."""
    assert await sidecar.field(table, "backlog_rows"), "the rows were not held, so the figures are wrong"


async def _send(sidecar, sql):
    reply = await sidecar.request("POST", sidecar.url, data=sql)
    assert reply.status == 200, reply.body
