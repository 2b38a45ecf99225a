"""One round of each work. Each measures its baseline in the same round, and yields `Result`s."""

import asyncio
import itertools
import random
import time
from urllib.parse import urlencode

import msgspec

from sidecar.formats.compression import compress
from sidecar.settings.types import PINNED, QueueSettings
from sidecar.tasks import cancel
from sidecar.testing.ports import Port
from tests.api.tokens import SECRET, token
from tests.bench import rows
from tests.bench.compare import compare
from tests.bench.loads import BULK, INGEST, PROTOCOL, SINGLE
from tests.bench.reads import reads
from tests.bench.result import Result
from tests.bench.rig import drain, peak_memory, processes

MAX_MEGABYTES = 600
"""For the sidecar and its embedded NATS together, whatever they are sent."""


async def _in_turns(options, ours, baseline):
    """Short turns side by side, since a shared machine's speed drifts."""
    for _ in range(options.side_turns):
        yield await ours(), await baseline()


async def _feature(rig, options, name, changes, **sections):
    """A table that has a feature on, against the same table in a sidecar without."""
    async with rig.sidecar() as plain, rig.sidecar(counted=False, **sections) as special:
        for load, title in ((SINGLE, "1 row a request"), (BULK, "1,000 JSON rows")):
            load = load._replace(target=INGEST, **changes)
            measures = [await rig.warmed(sidecar, load) for sidecar in (special, plain)]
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
    async with rig.sidecar(tenants={"default": tenant}) as sidecar:
        for load, title in ((SINGLE, "1 row a request"), (BULK, "1,000 JSON rows")):
            by_key = load._replace(target=INGEST, credentials=("key",))
            by_jwt = by_key._replace(credentials=tokens, with_user=False)
            measures = [await rig.warmed(sidecar, each) for each in (by_jwt, by_key)]
            async for pair in _in_turns(options, *measures):
                yield Result(f"{title}, `/v1/ingest`, with a JWT against a key", *pair, 0.5)


def dedupe(rig, options):
    table = {"dedupe": {"key": "id", "window": "1h"}}
    return _feature(rig, options, "`dedupe`", {"new_ids": True}, tables={"events": table})


async def backlog(rig, options):
    bodies = rows.bodies(64, 1000)
    await rig.new_table("events")
    async with rig.sidecar(counted=False) as sidecar:
        await sidecar.ops("POST", "pause", table="events")
        sent = 0
        while sent * len(bodies[0]) / 1000 < options.backlog * 1e9:
            sent += (await rig.wrk(sidecar.url, BULK, 2))[0]
        started = time.monotonic()
        await sidecar.ops("POST", "resume", table="events")
        await drain(sidecar)
        ours = await rig.engine.count("events") / (time.monotonic() - started)
    await rig.new_table("events")
    each = (32 << 20) // len(bodies[0])
    batch = b"".join(map(compress, itertools.islice(itertools.cycle(bodies), each)))
    started = time.monotonic()
    for number in range(max(1, round(sent / (each * 1000)))):
        settings = urlencode(PINNED | {"insert_deduplication_token": number})
        url = f"{rig.engine.url}{PROTOCOL.format(table='events', form='JSONEachRow')}&{settings}"
        reply = await rig.http.request("POST", url, data=batch, headers={"Content-Encoding": "zstd"})
        assert reply.status == 200, reply.body
    direct = await rig.engine.count("events") / (time.monotonic() - started)
    await rig.new_table("events")
    yield Result(
        f"Draining a {options.backlog:g} GB backlog, against ready-made batches",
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
    async with rig.sidecar(counted=False, queue=budget) as sidecar:
        await sidecar.ops("POST", "pause", table="discarded")
        while await sidecar.field("discarded", "backlog_bytes") < size:
            await asyncio.gather(*(sidecar.ingest("discarded", body) for _ in range(8)))
        sent, filling = await sidecar.field("discarded", "backlog_rows"), sidecar.peak_rss_with_nats
        await sidecar.kill()
        killed = time.monotonic()
        await sidecar.start()
        started = time.monotonic()
        await sidecar.ops("POST", "resume", table="discarded")
        while (await sidecar.ops("POST", "drain", timeout=60)).status != 200:
            pass
        assert await sidecar.field("discarded", "delivered_total") == sent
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
    budget = {"max_bytes": "32MiB"}
    await rig.new_table("events")
    async with (
        rig.sidecar(queue=budget) as well,
        rig.sidecar(queue=budget) as ill,
    ):

        async def keep_trying():
            while True:
                await asyncio.gather(asyncio.sleep(1), *(ill.post(name, body) for name in names))

        def measure(sidecar):
            async def flush(sidecar):
                while await sidecar.field("events", "backlog_rows"):
                    await sidecar.ops("POST", "drain", timeout=0.01)  # it would wait for the broken ones

            return rig.warmed(sidecar, SINGLE._replace(target=INGEST), flush)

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

    before, started = (await rig.written())["rows"], time.monotonic()
    await asyncio.gather(*(write() for _ in range(64)))
    await drain(sidecar)
    seconds = time.monotonic() - started
    assert (await rig.written())["rows"] - before == count * 100
    return seconds


async def _idle_share(sidecar, seconds=30):
    """Long enough for each periodic task to run."""
    await asyncio.sleep(2)
    process = processes(sidecar)[0]
    used = sum(process.cpu_times()[:2])
    await asyncio.sleep(seconds)
    return sum(process.cpu_times()[:2]) - used, seconds


async def tables(rig, options):
    """A longer run would outlast `max_wait` more often, so it is set for each table to get one batch."""
    for number in range(1000):
        await rig.new_table(f"events_{number}")
    title, batch = "1,000 tables against 100", {"max_wait": "1h"}
    async with rig.sidecar(counted=False, batch=batch) as sidecar:
        few, memory = await _fill_tables(rig, sidecar, 100), sidecar.peak_rss / 1e6
    async with rig.sidecar(counted=False, batch=batch) as sidecar:
        yield Result(f"{title}: time", await _fill_tables(rig, sidecar, 1000), few, None, "s")
        yield Result(f"{title}: memory", sidecar.peak_rss / 1e6, memory, 10, "MB", at_most=True)
        idle = await _idle_share(sidecar)
        yield Result("1,000 tables, idle: CPU time against wall time", *idle, 0.02, "s", at_most=True)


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
        async with rig.sidecar(counted=False) as sidecar:
            await sidecar.ingest("discarded", _tiny_rows(63 << 20, row, head))
            await drain(sidecar)
            yield _memory(f"one 63 MiB body of tiny {work} rows", sidecar)
    # The rows are taken unchecked. Making dead letters of millions takes minutes, so only its start is seen.
    away = f"http://{(port := Port()).address}"
    async with rig.sidecar(away, counted=False) as sidecar:
        await sidecar.ingest("discarded", _tiny_rows(46 << 20, b'{"user":-1%d}\n'))
        await sidecar.terminate()
        await sidecar.start(clickhouse={"url": rig.engine.url, "moved_from": away})
        while (lane := await sidecar.status("discarded"))["dead_lettered_total"] < 200_000:
            assert lane["backlog_rows"]
            await asyncio.sleep(1)
        yield _memory("46 MiB of invalid rows from an outage, through 200,000 dead letters", sidecar)
    port.release()


SPEED = {work.__name__: work for work in (compare, transform, jwt, dedupe, backlog, broken, tables)}
"""What a run measures by default."""
WORKS = SPEED | {work.__name__: work for work in (reads, memory, recovery)}
