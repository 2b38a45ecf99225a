"""How fast parked rows reach the store and return. Not part of the suite: name this file to run it."""

import time

from sidecar.testing import eventually

ROWS = 200_000


async def test_round_trip(start, database, drained):
    """Prints both times, and every row must end in its table once."""
    await database.create("t", "n UInt64, s String")
    sidecar = await start(parks=True)
    await database.break_table("t")
    rows = [{"n": n, "s": f"{n:080}"} for n in range(ROWS)]
    began = time.monotonic()
    await sidecar.ingest("t", rows)
    await drained(sidecar, ROWS)
    parked = time.monotonic()
    await database.heal("t")
    await drained(sidecar, 0)
    await eventually(lambda: database.count("t"), ROWS)
    print(f"\n{ROWS} rows: in the store in {parked - began:.1f}s, back in {time.monotonic() - parked:.1f}s")
    assert await database.column("t") == list(range(ROWS))
