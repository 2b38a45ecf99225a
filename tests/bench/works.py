"""One round of each work. Each measures its baseline in the same round, and yields `Result`s."""

import asyncio
import itertools
import random
import time
from functools import partial
from typing import NamedTuple
from urllib.parse import urlencode

import msgspec

from sidecar.formats.compression import compress
from sidecar.settings.types import PINNED, QueueSettings
from sidecar.tasks import cancel
from sidecar.testing.ports import Port
from tests.api.tokens import SECRET, token
from tests.bench import rows
from tests.bench.loads import BULK, INGEST, PROTOCOL, SINGLE, protocol
from tests.bench.reads import read_latencies
from tests.bench.rig import Sample, drain, peak_memory, processes

MAX_MEGABYTES = 600
"""For the sidecar and its embedded NATS together, whatever they are sent."""


class Result(NamedTuple):
    work: str
    ours: float | Sample
    baseline: float | Sample
    target: float | None
    unit: str = "rows/s"
    at_most: bool = False


async def _in_turns(options, ours, baseline):
    """Short turns, each beside the baselines before and after it, since a shared machine's speed drifts."""
    before = await baseline()
    for _ in range(options.turns):
        measured, after = await ours(), await baseline()
        yield measured, Sample(*(one and (one + other) / 2 for one, other in zip(before, after, strict=True)))
        before = after


async def _against_earlier(rig, options, work, load, target, *, into_sink=True):
    url, delivered = await rig.destination(into_sink)
    async with rig.sidecar(url) as ours, rig.sidecar(url, earlier=True) as earlier:
        measures = [await rig.warmed(sidecar, load, delivered) for sidecar in (ours, earlier)]
        async for pair in _in_turns(options, *measures):
            yield Result(work, *pair, target)


def _traffic(work, load, target=None, **more):
    return partial(_against_earlier, work=work, load=load, target=target, **more)


TRAFFIC = {
    "single": _traffic("1 row a request, `/`", SINGLE, 1.5),
    "checked": _traffic("1 row a request, `/v1/ingest`", SINGLE._replace(target=INGEST)),
    "keyed": _traffic("1 row a request with an `Idempotency-Key`, `/`", SINGLE._replace(keyed=True), 4),
    "spread": _traffic("1 row a request over 100 tables, `/`", SINGLE._replace(tables=100), 3),
    "bulk": _traffic("1,000 JSON rows, `/`", BULK, 1.8),
    "bulk-checked": _traffic("1,000 JSON rows, `/v1/ingest`", BULK._replace(target=INGEST), 1.6),
    "csv": _traffic("1,000 CSV rows, `/v1/ingest`", BULK._replace(target=INGEST, form="CSV", patience=3), 5),
    "native": _traffic(
        "1,000 rows of Native, into the engine", BULK._replace(form="Native"), into_sink=False
    ),
    "rowbinary": _traffic(
        "1,000 rows of RowBinary, into the engine",
        BULK._replace(target=protocol("RowBinary"), form="RowBinary"),
        into_sink=False,
    ),
}


async def floor(rig, options):
    """A target above these ratios cannot be met by making the sidecar's own code quicker."""
    for title, load, stores in (
        ("Only answering 1 row a request", SINGLE, False),
        ("Only storing 1 row a request over 100 tables", SINGLE._replace(tables=100), True),
        ("Only storing 1,000 JSON rows", BULK, True),
    ):
        async with (
            rig.floor(load, stores=stores) as least,
            rig.sidecar(rig.sink_url, earlier=True) as earlier,
        ):
            async for pair in _in_turns(options, least, await rig.warmed(earlier, load, rig.sunk)):
                yield Result(title, *pair, None)


async def peer(rig, options):
    """Another buffer, which the user runs and points at the sink."""
    for load, title in ((SINGLE, "1 row a request"), (BULK, "1,000 JSON rows")) if options.peer else ():
        async with rig.sidecar(rig.sink_url) as sidecar:
            ours = await rig.warmed(sidecar, load, rig.sunk)
            async for pair in _in_turns(options, ours, partial(rig.sample, options.peer, load, rig.sunk)):
                yield Result(f"{title}, `/`, against the peer", *pair, None)


async def _feature(rig, options, name, changes, *, into_sink=True, **sections):
    """A table that has a feature on, against the same table in a sidecar without."""
    url, delivered = await rig.destination(into_sink)
    async with rig.sidecar(url) as plain, rig.sidecar(url, **sections) as special:
        for load, title in ((SINGLE, "1 row a request"), (BULK, "1,000 JSON rows")):
            load = load._replace(target=INGEST, **changes)
            measures = [await rig.warmed(sidecar, load, delivered) for sidecar in (special, plain)]
            async for pair in _in_turns(options, *measures):
                yield Result(f"{title}, `/v1/ingest`, with {name} against without", *pair, None)


def transform(rig, options):
    rules = {"drop_rows": [{"event": "debug"}], "drop": ["ms"], "hash": ["path"], "stamp": "at"}
    own = {"transform": {"hash_key": "0123456789abcdef", "tables": {"events": rules}}}
    return _feature(
        rig, options, "`transform`", {}, plugins=own, tables={"events": {"plugins": ["transform"]}}
    )


async def jwt(rig, options):
    """The tokens of 1,000 users against one key. The table gets the same columns either way."""
    tenant = {"keys": ["key"], "jwt": {"secret": SECRET, "claims": {"user": "sub"}}}
    tokens = tuple(token(sub=10**9 + user) for user in range(1000))
    async with rig.sidecar(rig.sink_url, tenants={"default": tenant}) as sidecar:
        for load, title in ((SINGLE, "1 row a request"), (BULK, "1,000 JSON rows")):
            by_key = load._replace(target=INGEST, credentials=("key",))
            for with_user, which in ((False, "a JWT"), (True, "a JWT whose column the rows give too")):
                by_jwt = by_key._replace(credentials=tokens, with_user=with_user)
                measures = [await rig.warmed(sidecar, each, rig.sunk) for each in (by_jwt, by_key)]
                async for pair in _in_turns(options, *measures):
                    yield Result(f"{title}, `/v1/ingest`, with {which} against a key", *pair, 0.5)


def dedupe(rig, options):
    """It has ClickHouse read each batch for its keys, which the sink cannot do."""
    table = {"dedupe": {"key": "id", "window": "1h"}}
    return _feature(
        rig,
        options,
        "`dedupe`, into the engine,",
        {"new_ids": True},
        into_sink=False,
        tables={"events": table},
    )


async def engine(rig, options):
    plain = PROTOCOL + "&async_insert=0&insert_deduplicate=0&deduplicate_insert=disable"
    for load, title in ((SINGLE, "1 row a request"), (BULK, "1,000 JSON rows")):
        await rig.new_table("events")
        direct = await rig.sample(rig.engine.url, load._replace(target=plain), rig.inserted)
        await rig.new_table("events")
        async with rig.sidecar(rig.engine.url) as sidecar:
            measure = await rig.warmed(sidecar, load, rig.inserted)
            yield Result(
                f"{title} into the engine, against inserting directly", await measure(), direct, None
            )


async def backlog(rig, options):
    bodies = rows.bodies(64, 1000)
    await rig.new_table("events")
    async with rig.sidecar(rig.engine.url) as sidecar:
        await sidecar.ops("POST", "pause", table="events")
        sent = 0
        while sent * len(bodies[0]) / 1000 < options.backlog * 1e9:
            sent += (await rig.wrk(sidecar.url, BULK, 2))[0]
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
    yield Result(
        f"Draining a {options.backlog:g} GB backlog into the engine, against ready-made batches",
        ours,
        direct,
        0.9,
    )


async def recovery(rig, options):
    """A backlog builds up, the sidecar is killed, and the next run drains it. The rows hardly compress."""
    dice, size = random.Random(1), options.stored * 1e9
    row = msgspec.json.decode(rows.bodies(1, 1)[0])
    body = msgspec.json.Encoder().encode_lines(row | {"path": dice.randbytes(3000)} for _ in range(500))
    budget = {"max_bytes": int(max(QueueSettings().max_bytes, 2 * size))}  # one table may take 60% of it
    async with rig.sidecar(rig.void_url, counted=False, queue=budget) as sidecar:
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
            yield Result(
                f"{title}: memory with NATS, {step}", peak / 1e6, MAX_MEGABYTES, 1, "MB", at_most=True
            )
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
            async def flush(sidecar):
                while await sidecar.field("events", "backlog_rows"):
                    await sidecar.ops("POST", "drain", timeout=0.01)  # it would wait for the broken ones

            return rig.warmed(sidecar, SINGLE._replace(target=INGEST), rig.inserted, flush)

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

        async for pair in _in_turns(options, while_they_try, alone):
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


async def _idle_share(sidecar, seconds=15):
    await asyncio.sleep(2)
    process = processes(sidecar)[0]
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


def _tiny_rows(size, row, head=b""):
    dice = random.Random(1)
    block = b"".join(row % dice.randrange(10**5) for _ in range(100_000))
    body = head + block * (size // len(block) + 1)
    return body[: body.rindex(b"\n", 0, size) + 1]


def _memory(work, sidecar):
    return Result(
        f"Memory with NATS: {work}",
        sum(map(peak_memory, processes(sidecar))) / 1e6,
        MAX_MEGABYTES,
        1,
        "MB",
        at_most=True,
    )


async def memory(rig, options):
    """Bodies of the largest size and the shortest rows, each sent to a new sidecar."""
    for work, row, head in (("JSON", b'{"user":%d}\n', b""), ("CSV", b"%d\n", b"user\n")):
        async with rig.sidecar(rig.void_url, counted=False) as sidecar:
            await sidecar.ingest("events", _tiny_rows(63 << 20, row, head))
            await drain(sidecar)
            yield _memory(f"one 63 MiB body of tiny {work} rows", sidecar)
    # The rows are taken unchecked. Making dead letters of millions takes minutes, so only its start is seen.
    away = f"http://{(port := Port()).address}"
    async with rig.sidecar(away, counted=False) as sidecar:
        await sidecar.ingest("events", _tiny_rows(46 << 20, b'{"user":-1%d}\n'))
        await sidecar.terminate()
        await sidecar.start(clickhouse={"url": rig.void_url, "moved_from": away})
        while (lane := await sidecar.status("events"))["dead_lettered_total"] < 200_000:
            assert lane["backlog_rows"]
            await asyncio.sleep(1)
        yield _memory("46 MiB of invalid rows from an outage, through 200,000 dead letters", sidecar)
    port.release()


async def reads(rig, options):
    async for work, ours, baseline in read_latencies(rig):
        yield Result(work, ours, baseline, None, "ms")


WORKS = TRAFFIC | {
    work.__name__: work
    for work in (
        floor,
        peer,
        transform,
        jwt,
        dedupe,
        engine,
        backlog,
        broken,
        tables,
        memory,
        recovery,
        reads,
    )
}
