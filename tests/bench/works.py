"""One round of each work. Each measures its baseline in the same round, and yields `Result`s."""

import asyncio
import itertools
import random
import time
from functools import partial
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec
import psutil

from sidecar.formats.compression import compress
from sidecar.settings.types import PINNED, QueueSettings
from sidecar.tasks import cancel
from tests.bench import rows
from tests.bench.rig import BULK, INGEST, PROTOCOL, SINGLE, drain

_TURNS = 4


class Result(NamedTuple):
    work: str
    ours: float
    baseline: float
    target: float | None
    unit: str = "rows/s"
    at_most: bool = False


async def _in_turns(ours, baseline):
    """Short turns, each beside the baselines before and after it, since a shared machine's speed drifts."""
    before = await baseline()
    for _ in range(_TURNS):
        measured, after = await ours(), await baseline()
        yield measured, (before + after) / 2
        before = after


async def _into_sink(rig, options, load, title, targets):
    bare = partial(rig.rate, rig.bare_url, load)
    async with rig.sidecar(rig.sink_url) as sidecar:
        for name, entrance, target in zip(("/", "/v1/ingest"), (PROTOCOL, INGEST), targets, strict=True):
            async for pair in _in_turns(await rig.warmed(sidecar, entrance, load, rig.sunk), bare):
                yield Result(f"{title}, sink, {name}", *pair, target)
    if options.peer:
        peer = await rig.rate(options.peer + PROTOCOL.format("events"), load, rig.sunk)
        yield Result(f"{title}, sink, the peer", peer, await bare(), None)


def single(rig, options):
    return _into_sink(rig, options, SINGLE, "1 row a request", (0.7, 0.7))


async def bulk(rig, options):
    async for result in _into_sink(rig, options, BULK, "1,000 rows a request", (0.17, 0.10)):
        yield result
    async for pair in _in_turns(
        partial(rig.rate, rig.least_url, BULK), partial(rig.rate, rig.bare_url, BULK)
    ):
        yield Result("1,000 rows a request, only framed and compressed", *pair, None)


async def transform(rig, options):
    """A table with the transform plugin, against the same table in a sidecar without."""
    rules = {"drop_rows": [{"event": "debug"}], "drop": ["ms"], "hash": ["path"], "stamp": "at"}
    own = {"transform": {"hash_key": "0123456789abcdef", "tables": {"events": rules}}}
    async with (
        rig.sidecar(rig.sink_url) as plain,
        rig.sidecar(rig.sink_url, plugins=own, tables={"events": {"plugins": ["transform"]}}) as shaping,
    ):
        for load, title in ((SINGLE, "1 row a request"), (BULK, "1,000 rows a request")):
            measures = [await rig.warmed(sidecar, INGEST, load, rig.sunk) for sidecar in (shaping, plain)]
            async for pair in _in_turns(*measures):
                yield Result(f"{title}, sink, /v1/ingest, through transform", *pair, None)


async def engine(rig, options):
    for load, title, target in ((SINGLE, "1 row a request", 25), (BULK, "1,000 rows a request", 1)):
        await rig.new_table("events")
        direct = await rig.rate(
            rig.engine.url
            + PROTOCOL.format("events")
            + "&async_insert=0&insert_deduplicate=0&deduplicate_insert=disable",
            load,
            rig.inserted,
        )
        await rig.new_table("events")
        async with rig.sidecar(rig.engine.url) as sidecar:
            measure = await rig.warmed(sidecar, PROTOCOL, load, rig.inserted)
            yield Result(f"{title}, engine", await measure(), direct, target)


async def backlog(rig, options):
    bodies = rows.bodies(64, 1000)
    await rig.new_table("events")
    async with rig.sidecar(rig.engine.url) as sidecar:
        await sidecar.ops("POST", "pause", table="events")
        sent = 0
        while sent * len(bodies[0]) / 1000 < options.backlog * 1e9:
            sent += (await rig.wrk(sidecar.url + PROTOCOL.format("events"), BULK, 2))[0]
        started = time.monotonic()
        await sidecar.ops("POST", "resume", table="events")
        await drain(sidecar)
        ours = await rig.inserted() / (time.monotonic() - started)
    await rig.new_table("events")
    each = (32 << 20) // len(bodies[0])
    batch = b"".join(map(compress, itertools.islice(itertools.cycle(bodies), each)))
    started = time.monotonic()
    for number in range(max(1, round(sent / (each * 1000)))):
        settings = urlencode(PINNED | {"insert_deduplication_token": number})
        url = f"{rig.engine.url}{PROTOCOL.format('events')}&{settings}"
        reply = await rig.http.request("POST", url, data=batch, headers={"Content-Encoding": "zstd"})
        assert reply.status == 200, reply.body
    direct = await rig.inserted() / (time.monotonic() - started)
    await rig.new_table("events")
    yield Result(f"Draining a {options.backlog:g} GB backlog, engine", ours, direct, 0.9)


async def recovery(rig, options):
    """A backlog builds up, the sidecar is killed, and the next run drains it. The rows hardly compress."""
    dice, size = random.Random(1), options.stored * 1e9
    row = msgspec.json.decode(rows.bodies(1, 1)[0])
    body = msgspec.json.Encoder().encode_lines(row | {"path": dice.randbytes(3000)} for _ in range(500))
    budget = {"max_bytes": int(max(QueueSettings().max_bytes, 2 * size))}  # one table may take 60% of it
    async with rig.sidecar(rig.void_url, queue=budget) as sidecar:
        await sidecar.ops("POST", "pause", table="events")
        while await sidecar.field("events", "backlog_bytes") < size:
            await asyncio.gather(*(sidecar.ingest("events", body) for _ in range(8)))
        sent, filling = await sidecar.field("events", "backlog_rows"), sidecar.peak_rss_with_nats
        await sidecar.kill()
        killed = time.monotonic()
        await sidecar.start()
        started = time.monotonic()
        await sidecar.ops("POST", "resume", table="events")
        while (await sidecar.ops("POST", "drain", timeout=60)).status != 200:
            pass
        assert await sidecar.field("events", "delivered_total") == sent
        title = f"A backlog of {options.stored:g} GB on disk"
        for step, peak in (("filling", filling), ("draining", sidecar.peak_rss_with_nats)):
            yield Result(f"{title}: memory with NATS, {step}", peak / 1e6, 600, 1, "MB", at_most=True)
        seconds = started - killed, time.monotonic() - started
        yield Result(f"{title}: the start after a kill, against the drain", *seconds, None, "s")


async def broken(rig, options):
    """Two sidecars take turns. The broken tables' writers try once a second, as `Retry-After` asks."""
    names, (body,) = [f"broken_{number}" for number in range(10)], rows.bodies(1, 1000)
    budget = {"max_bytes": "256MiB"}
    await rig.new_table("events")
    async with (
        rig.sidecar(rig.engine.url, queue=budget) as well,
        rig.sidecar(rig.engine.url, queue=budget) as ill,
    ):

        async def keep_trying():
            while True:
                await asyncio.gather(asyncio.sleep(1), *(ill.post(name, body) for name in names))

        def measure(sidecar):
            async def flush():
                while await sidecar.field("events", "backlog_rows"):
                    await sidecar.ops("POST", "drain", timeout=0.01)  # it would wait for the broken ones

            return rig.warmed(sidecar, INGEST, SINGLE, rig.inserted, flush)

        for name in names:
            await rig.new_table(name)
            await rig.engine.break_table(name)
            while (await ill.post(name, body)).status == 200:
                pass
        alone, beside = await measure(well), await measure(ill)

        async def while_they_try():
            trying = asyncio.create_task(keep_trying())
            rate = await beside()
            await cancel(trying)
            return rate

        async for pair in _in_turns(while_they_try, alone):
            yield Result("A healthy table beside 10 broken and full ones", *pair, 0.95)


async def _fill_tables(rig, sidecar, count):
    """From nothing, each table gets ten requests of ten rows. Gives the seconds until all are delivered."""
    work = ((f"events_{number}", body) for body in rows.bodies(10, 10) for number in range(count))

    async def write():
        for table, body in work:
            await sidecar.ingest(table, body)

    before, started = await rig.sunk(), time.monotonic()
    await asyncio.gather(*(write() for _ in range(64)))
    await drain(sidecar)
    seconds = time.monotonic() - started
    assert await rig.sunk() - before == count * 100
    return seconds


async def _idle_share(sidecar, seconds=30):
    await asyncio.sleep(2)
    process = psutil.Process(sidecar.pid)
    used = sum(process.cpu_times()[:2])
    await asyncio.sleep(seconds)
    return sum(process.cpu_times()[:2]) - used, seconds


async def tables(rig, options):
    """A longer run outlasts `max_wait` more often, so only with a long one is each table the same work."""
    title = "1,000 tables against 100"
    for kind, batch in (("one batch a table", {"max_wait": "1h"}), ("default max_wait", {})):

        async def few(batch=batch):
            async with rig.sidecar(rig.sink_url, batch=batch) as sidecar:
                return await _fill_tables(rig, sidecar, 100), sidecar.peak_rss / 1e6

        before, memory = await few()
        async with rig.sidecar(rig.sink_url, batch=batch) as sidecar:
            seconds = await _fill_tables(rig, sidecar, 1000)
            if not batch:
                idle = await _idle_share(sidecar)
                yield Result("1,000 tables, idle: CPU time against wall time", *idle, 0.02, "s", at_most=True)
                yield Result(f"{title}: memory", sidecar.peak_rss / 1e6, memory, 10, "MB", at_most=True)
        after, _ = await few()
        yield Result(f"{title}: time, {kind}", seconds, (before + after) / 2, 10, "s", at_most=True)


WORKS = {work.__name__: work for work in (single, bulk, transform, engine, backlog, recovery, broken, tables)}
