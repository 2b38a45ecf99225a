"""A flush waits for the rows that were acknowledged before it, and says so if it cannot."""

import asyncio
import itertools

from sidecar.testing import eventually
from tests.cli.support import Command, numbered
from tests.delivery.support import ParkAtOnce

SLOW = {"max_wait": "1h"}


async def test_it_returns_under_traffic_and_beside_a_broken_table(start_sidecar, database):
    """Asked of a sidecar that neither took the rows nor works the lane."""
    for table in ("t", "broken"):
        await database.create(table)
    worker, other = await start_sidecar(batch=SLOW), await start_sidecar(server={"role": "ingest"})
    await database.break_table("broken")
    await worker.ingest("broken", numbered(0))
    acknowledged = []

    async def write():
        for n in itertools.count():
            await worker.ingest("t", numbered(n))
            acknowledged.append(n)

    writing = asyncio.create_task(write())
    try:
        for _ in range(3):
            seen = len(acknowledged)
            await eventually(lambda seen=seen: len(acknowledged) > seen)
            before = acknowledged[:]
            assert (await other.ops("POST", "flush", table="t", timeout=200)).json["flushed"]
            assert (await database.column("t"))[: len(before)] == before
    finally:
        writing.cancel()


async def test_it_says_what_holds_the_rows(start_sidecar, database, tmp_path):
    """A pause at once, a failure at the timeout. Dead letters are counted, and a typo is no success."""
    await database.create("t", "n UInt64, CONSTRAINT small CHECK n < 100")
    sidecar = await start_sidecar(batch=SLOW)
    command = Command(tmp_path, sidecar)
    assert (await sidecar.ops("POST", "flush", table="t")).json["flushed"]
    assert (await sidecar.ops("POST", "flush", table="typo")).status == 404
    await sidecar.ingest("t", numbered(1, 100))
    assert "dead letters meanwhile: 1 row" in (await command("flush", "t")).out

    await sidecar.ops("POST", "pause", table="t")
    await sidecar.ingest("t", numbered(2))
    assert "sidecar resume" in (await command("flush", "t", "--timeout", "10m", status=1)).err
    await database.break_table("t", "too_many_parts")
    await sidecar.ops("POST", "resume", table="t")

    async def blames_the_table():
        reply = await sidecar.ops("POST", "flush", table="t", timeout=0.05)
        assert (reply.status, reply.json["flushed"]) == (202, False)
        return "Code: 252" in reply.json["held"]

    await eventually(blames_the_table)
    assert await database.column("t") == [1]


async def test_parked_rows_are_not_delivered_rows(start_sidecar, database):
    """Their lane is empty, but the flush ends only when they have returned and landed."""
    await database.create("t")
    sidecar = await start_sidecar(with_plugins={"park": ParkAtOnce})
    await database.break_table("t")
    await sidecar.ingest("t", numbered(1, 2))
    await eventually(lambda: sidecar.field("t", "dead_letters"), 2)
    assert "parked" in (await sidecar.ops("POST", "flush", table="t", timeout=0)).json["held"]
    await sidecar.reload(batch=SLOW)
    flushing = asyncio.create_task(sidecar.ops("POST", "flush", table="t", timeout=200))
    await database.heal("t")
    assert (await flushing).json["flushed"]
    assert await database.column("t") == [1, 2]
