"""How fast a million letters are grouped. Not part of the suite: name this file to run it."""

import time

LETTERS = 1_000_000


async def test_a_million_letters(start, database, drained):
    """Prints the time of each grouping, and of a page of one rare cause."""
    await database.create("t", "n UInt64, CONSTRAINT small CHECK n < 100")
    sidecar = await start()
    await sidecar.ingest("t", [{"n": 1}, {"n": 100}, {"n": "x"}])
    await drained(sidecar, 2)
    await database.query(
        "INSERT INTO sidecar_dead_letters SELECT l.* REPLACE ("
        "concat(repeat('0', 12), '-', repeat('0', 12), '-', leftPad(toString(number), 12, '0')) AS position, "
        "concat(error, toString(number)) AS error, randomPrintableASCII(100) AS payload) "
        f"FROM numbers({LETTERS}) AS n, (SELECT * FROM sidecar_dead_letters WHERE reason = 'bad_row') AS l"
    )
    for by in ("sender", "cause"):
        began = time.monotonic()
        reply = (await sidecar.ops("GET", "dlq/stats", by=by)).json
        print(f"\nby {by}: {time.monotonic() - began:.1f}s")
        assert reply["total"] == LETTERS + 2
    began = time.monotonic()
    assert len(await sidecar.dead_letters(table="t", group=reply["groups"][1]["group"])) == 1
    print(f"one group: {time.monotonic() - began:.1f}s")
