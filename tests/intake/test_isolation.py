"""A table fails alone."""

import asyncio

import pytest

from sidecar.lanes import writer
from sidecar.lanes.stream import Pool
from sidecar.testing import eventually
from tests.intake.support import PADDED, fill, insist, numbered
from tests.servers import needs_read_only, own_engine, users

BUDGET = {"max_bytes": "2MiB"}


async def create(database, table):
    await database.create(
        table, f"{PADDED}, at DateTime64(6) DEFAULT now64(6), place UInt64 DEFAULT rowNumberInAllBlocks()"
    )


async def fails_alone(sidecar, database, fail, heal, code):
    for table in ("stuck", "well"):
        await create(database, table)
    await sidecar.ingest("stuck", numbered([0]), wait=True)
    await fail()
    for start in range(1, 50_001, 10_000):
        await sidecar.ingest("stuck", numbered(range(start, start + 10_000)))
        await sidecar.ingest("well", numbered([start]), wait=True)
    await eventually(lambda: sidecar.field("stuck", "state"), "backoff")
    await eventually(lambda: sidecar.field("stuck", "backlog_rows"), 50_000)
    assert f"Code: {code}." in await sidecar.field("stuck", "last_error")

    end, refusal = await fill(sidecar, "stuck", 50_001, rows=500)
    assert "stuck" in refusal.json["error"] and refusal.headers["Retry-After"]
    await sidecar.ingest("well", numbered(range(60_000, 61_000), pad=100), wait=True)
    assert await database.count("well") == 1005

    await heal()
    await eventually(lambda: sidecar.field("stuck", "backlog_rows"), 0)
    order = "SELECT groupArray(n) AS ns FROM (SELECT n FROM stuck WHERE n > 0 ORDER BY at, place)"
    assert (await database.query(order))[0]["ns"] == list(range(1, end))
    assert await sidecar.dead_letters() == []
    await insist(sidecar, "stuck", numbered(range(end, end + 500), pad=100))


@pytest.mark.parametrize(
    ("fault", "code"), [pytest.param("read_only", 774, marks=needs_read_only), ("too_many_parts", 252)]
)
async def test_a_broken_table(start_sidecar, database, fault, code):
    """With 50,000 rows waiting it alone gets 503s; healed, it delivers every row once and in order."""
    sidecar = await start_sidecar(queue=BUDGET, batch={"max_rows": 20_000})
    await fails_alone(
        sidecar, database, lambda: database.break_table("stuck", fault), lambda: database.heal("stuck"), code
    )


async def test_a_table_dropped_and_made_again(start_sidecar, database):
    """The same: a table that has taken rows is not mistaken for a typo while it is gone."""
    sidecar = await start_sidecar(queue=BUDGET)
    await fails_alone(
        sidecar,
        database,
        lambda: database.query("DROP TABLE stuck SYNC"),
        lambda: create(database, "stuck"),
        60,
    )


async def test_a_missing_grant(start_sidecar, tmp_path):
    """The same. A name on which the login has no grant at all, and which never took rows, is a typo."""
    async with own_engine(tmp_path, "d", users=users("GRANT ALL ON *.*")) as (engine, database):
        sidecar = await start_sidecar(queue=BUDGET, clickhouse={"url": engine.url, "database": "d"})

        async def regrant(*statements):
            await engine.regrant("GRANT ALL ON *.*", *statements)

        async def revoke():
            await regrant("REVOKE INSERT ON d.stuck", "REVOKE ALL ON d.wel")
            reply = await sidecar.post("wel", numbered([1]))
            assert reply.status == 404 and "has a grant: did you mean d.well?" in reply.json["error"]

        await fails_alone(sidecar, database, revoke, regrant, 497)
        await sidecar.stop()


@pytest.mark.parametrize("busy", [False, True], ids=["idle before", "busy before"])
async def test_ten_tables_stick_in_turn(start_sidecar, database, monkeypatch, busy):
    """Each is filled until it gets 503s. A healthy table then takes the whole budget's worth, with no 503."""
    monkeypatch.setattr(writer, "_PROOF_SECONDS", 60)  # an insert may take long on a slow machine
    tables = [f"t{n}" for n in range(10)]
    for table in (*tables, "well"):
        await database.create(table, PADDED)
    sidecar = await start_sidecar(
        queue={"max_bytes": "1MiB"}, batch={"max_wait": "1s"}, backoff={"initial": "5s", "max": "5s"}
    )
    taken = {}
    for table in tables:
        starts = range(0, 700 if busy else 0, 100)
        for start in starts:
            await insist(sidecar, table, numbered(range(start, start + 100), pad=100))
        await database.break_table(table)
        taken[table], _ = await fill(sidecar, table, starts.stop)
    for start in range(0, 10_000, 200):
        await sidecar.ingest("well", numbered(range(start, start + 200), pad=100))
    for table in tables:
        await database.heal(table)
    await sidecar.restart(backoff={"initial": "20ms", "max": "200ms"})
    for table, end in (taken | {"well": 10_000}).items():
        await eventually(lambda table=table: database.column(table), list(range(end)))


async def test_a_table_beside_full_ones_still_gathers_batches(start_sidecar, database, monkeypatch):
    """On the budget's last tenth, it gets more room each time that it fills up and delivers."""
    monkeypatch.setattr(writer, "_PROOF_SECONDS", 60)
    sidecar = await start_sidecar(queue={"max_bytes": "32MiB"}, batch={"max_wait": "1h"})
    for table in ("t0", "t1", "t2", "t3", "t4", "t5", "t6", "well"):
        await database.create(table, PADDED)
        if table != "well":
            await sidecar.ops("POST", "pause", table=table)
            await fill(sidecar, table, 0, rows=500)
    for start in range(0, 40_000, 200):
        await sidecar.ingest("well", numbered(range(start, start + 200), pad=100))
    assert await database.parts_written("well") < 25  # it is 66 if the lane stays at its first 64 KiB


async def test_a_flood_for_a_full_table_is_turned_away(start_sidecar, database):
    """Many clients at once cannot push a stuck table past its share, and each 200 among them is kept."""
    await database.create("t", PADDED)
    sidecar = await start_sidecar(queue={"max_bytes": "512KiB"})
    await database.break_table("t")
    bodies = [numbered(range(n * 50, n * 50 + 50), pad=100) for n in range(100)]
    replies = await asyncio.gather(*(sidecar.post("t", rows) for rows in bodies))
    assert {reply.status for reply in replies} == {200, 503}
    assert sidecar.app.context.namespace.held("default", Pool.QUEUE) < 512 * 1024
    await database.heal("t")
    kept = [
        row["n"] for rows, reply in zip(bodies, replies, strict=True) if reply.status == 200 for row in rows
    ]
    await eventually(lambda: sidecar.field("t", "backlog_rows"), 0)
    await eventually(lambda: database.column("t"), kept)
