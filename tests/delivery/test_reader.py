"""A backlog of many batches, each read while the one before is being inserted."""

import asyncio

from sidecar.testing import eventually
from sidecar.testing.proxy import writes_rows
from tests.delivery.support import lane_of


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
    await eventually(lambda: sidecar.app.context.crew._shared.batches.used, 0)


async def test_a_pause_within_a_backlog_leaves_no_delivered_row_held(start_sidecar, database, proxy):
    """The purge that was left for the next insert is made although none comes."""
    await database.create("t")
    sidecar = await start_sidecar(clickhouse={"url": proxy.url}, batch={"max_rows": 20})
    await sidecar.ops("POST", "pause", table="t")
    for start in range(0, 100, 10):
        await sidecar.ingest("t", [{"n": n} for n in range(start, start + 10)])
    proxy.hang()
    await sidecar.ops("POST", "resume", table="t")
    await eventually(lambda: any(map(writes_rows, proxy.requests)))
    pausing = asyncio.create_task(sidecar.ops("POST", "pause", table="t"))
    await eventually(lambda: lane_of(sidecar, "t").orders.value.paused)
    proxy.release()
    await pausing
    await eventually(lambda: sidecar.field("t", "backlog_rows"), 80)
    assert await database.count("t") == 20
