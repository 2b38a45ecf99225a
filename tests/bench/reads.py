"""What a read pays for seeing the rows that were acknowledged before it."""

import itertools
import statistics
import time

from tests.bench.rig import drain

_READS = 100
_OTHERS = [f"held_{number}" for number in range(100)]
_HOLD = {"max_wait": "1h"}


async def read_latencies(rig):
    """Yields each case with its milliseconds, and those of a sidecar with `flush_before_reads = false`."""
    for table in ("counted", *_OTHERS):
        await rig.engine.query(f"CREATE OR REPLACE TABLE {table} (n UInt64) ENGINE = MergeTree ORDER BY n")
    numbers = itertools.count()

    async def insert(sidecar, table):
        await _send(sidecar, f"INSERT INTO {table} VALUES ({next(numbers)})")

    for workers, name in (1, "One process"), (2, "Two processes"):
        async with (
            rig.sidecar(rig.engine.url, batch=_HOLD, server={"workers": workers}) as ours,
            rig.sidecar(rig.engine.url, server={"workers": workers, "flush_before_reads": False}) as baseline,
        ):
            await insert(ours, "counted")
            yield f"{name}, nothing held", *await _latencies(ours, baseline)

            await insert(ours, _OTHERS[0])
            yield f"{name}, another table holds rows", *await _latencies(ours, baseline)

            for table in _OTHERS:
                await insert(ours, table)
            yield f"{name}, 100 other tables hold rows", *await _latencies(ours, baseline)

            await drain(ours)
            yield f"{name}, nothing held in 101 tables", *await _latencies(ours, baseline)

            latencies = await _latencies(ours, baseline, lambda: insert(ours, "counted"))
            yield f"{name}, its own table holds a row", *latencies


async def _latencies(ours, baseline, before_each=None):
    """The tenth percentile of each, which other programs on the machine disturb less than the median."""
    seconds = {ours: [], baseline: []}
    for _ in range(_READS):
        if before_each:
            await before_each()
        for sidecar, found in seconds.items():
            started = time.perf_counter()
            await _send(sidecar, "SELECT count() FROM counted")
            found.append(time.perf_counter() - started)
    return [1000 * statistics.quantiles(found, n=10)[0] for found in seconds.values()]


async def _send(sidecar, sql):
    reply = await sidecar.request("POST", sidecar.url, data=sql)
    assert reply.status == 200, reply.body
