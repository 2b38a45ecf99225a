"""A backlog of many batches, each read while the one before is being inserted."""

import asyncio

import pytest
from msgspec.structs import replace

from sidecar.lanes.cursor import CursorOwner
from sidecar.lanes.lane import Signal
from sidecar.testing import eventually
from tests.delivery.support import hang_inserts, lane_of


async def test_reading_ahead_keeps_order_through_failures(start_sidecar, database, proxy):
    """With a lost reply and a bad row on the way, each row lands once, in order, and no memory stays held."""
    await database.create("t", "n UInt64, CONSTRAINT c CHECK n != 55")
    await database.query("SYSTEM STOP MERGES t")
    sidecar = await start_sidecar(clickhouse={"url": proxy.url}, batch={"max_rows": 20})
    await sidecar.ops("POST", "pause", table="t")
    for start in range(0, 200, 10):
        await sidecar.ingest("t", [{"n": n} for n in range(start, start + 10)])
    proxy.lose_replies(1)
    await sidecar.ops("POST", "resume", table="t")
    await eventually(lambda: sidecar.field("t", "backlog_rows"), 0)
    assert proxy.lost == 1
    rows = await database.query("SELECT n FROM t ORDER BY _block_number, n")
    assert [row["n"] for row in rows] == [n for n in range(200) if n != 55]
    assert len(set(await database.column("t", "_part"))) == 10
    await eventually(lambda: sidecar.app.context.resources.batches.used, 0)


@pytest.fixture
async def backlog(start_sidecar, database, monkeypatch):
    """Starts on three batches of 20 rows, and returns once the insert of one hangs until the event is set."""
    freed = asyncio.Event()

    async def start(hanging):
        await database.create("t")
        sidecar = await start_sidecar(batch={"max_rows": 20})
        await sidecar.ops("POST", "pause", table="t")
        for first in range(0, 60, 10):
            await sidecar.ingest("t", [{"n": n} for n in range(first, first + 10)])
        inserts = hang_inserts(monkeypatch, freed, lambda sent: len(sent) == hanging)
        await sidecar.ops("POST", "resume", table="t")
        await eventually(lambda: len(inserts), hanging)
        return sidecar, freed

    yield start
    freed.set()


@pytest.mark.parametrize(("hanging", "left"), [(2, 40), (3, 20)])
async def test_a_batch_is_purged_although_the_next_insert_hangs(backlog, hanging, left):
    sidecar, _ = await backlog(hanging)
    await eventually(lambda: sidecar.field("t", "backlog_rows"), left)


@pytest.mark.parametrize("handed_over", [False, True])
async def test_a_batch_is_purged_although_no_insert_follows(backlog, database, handed_over):
    sidecar, freed = await backlog(1)
    lane = lane_of(sidecar, "t")
    await lane.orders.update(lambda orders: replace(orders, paused=True))
    if handed_over:
        sidecar.app.context.supervisor._jobs[lane].dismiss()
    else:
        lane.tell(Signal.ORDERS)
    freed.set()
    await eventually(lambda: sidecar.field("t", "backlog_rows"), 40)
    assert await database.count("t") == 20


async def test_a_hurry_during_a_look_covers_the_rows_that_the_look_missed(
    start_sidecar, database, monkeypatch
):
    await database.create("t")
    sidecar = await start_sidecar(batch={"max_wait": "1h"})
    await sidecar.ingest("t", [{"n": 1}])
    lane, late_rows, reconcile = lane_of(sidecar, "t"), [{"n": 2}], CursorOwner.reconcile

    async def look_and_then_take_a_row(cursor):
        info = await reconcile(cursor)
        if late_rows:
            await sidecar.ingest("t", [late_rows.pop()])
            lane.rows.learn(info)
            lane.tell(Signal.HURRY)
        return info

    monkeypatch.setattr(CursorOwner, "reconcile", look_and_then_take_a_row)
    lane.tell(Signal.RETRY)  # only to make it look
    await eventually(lambda: database.column("t"), [1, 2])
