"""A backlog of many batches, each read while the one before is being inserted."""

from sidecar.testing import eventually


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
