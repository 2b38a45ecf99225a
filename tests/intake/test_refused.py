"""A deploy that breaks every row leaves a trace, and with `keep_refused` loses nothing."""

from sidecar.testing import eventually
from tests.api.protocol.support import insert

BROKEN = [{"n": 1, "added": "a"}, {"n": 2, "added": "b"}]


async def test_keep_refused_makes_dead_letters_of_the_whole_request(start_sidecar, database):
    """Once for each idempotency key, and only for its own table. A replay brings them in."""
    for table in ("kept", "other"):
        await database.create(table)
    sidecar = await start_sidecar(tables={"kept": {"dead_letters": {"keep_refused": True}}})
    for _ in range(2):
        reply = await sidecar.ingest("kept", BROKEN, headers={"Idempotency-Key": "k"}, wait=True)
        assert (reply["accepted"], reply["dead_lettered"], reply["errors"][1]["row"]) == (0, 2, 2)
    assert (await sidecar.post("other", BROKEN)).status == 400
    assert [(await sidecar.post("kept", body)).status for body in (b"", b'{"n":')] == [400, 400]
    assert [letter["reason"] for letter in await eventually(sidecar.dead_letters)] == ["invalid"] * 2
    await database.query("ALTER TABLE kept ADD COLUMN added String")
    await sidecar.ops("POST", "dlq/replay", table="kept")
    await eventually(lambda: database.column("kept", "added"), ["a", "b"])


async def test_keep_refused_needs_dead_letters(start_sidecar, database):
    """Set for all tables, it holds for one that has other settings, unless that keeps no letters."""
    for table in ("on", "off"):
        await database.create(f"t_{table}")
    own = {"t_on": {"buffer": True}, "t_off": {"dead_letters": {"enabled": False}}}
    sidecar = await start_sidecar(dead_letters={"keep_refused": True}, tables=own)
    assert [(await sidecar.post(table, BROKEN)).status for table in own] == [200, 400]


async def test_refusals_are_counted_by_table(start_sidecar, database):
    """On both entrances, and before the table has a lane. A name that is no table gets no series."""
    await database.create("t")
    sidecar = await start_sidecar()

    def counted(**labels):
        return sidecar.metric("sidecar_table_requests_refused_total", labels)

    await sidecar.post("t", BROKEN)
    await sidecar.post("typo", BROKEN)
    assert await counted(table=f"{database.name}.t", status="400") == await counted() == 1
    await sidecar.ingest("t", [{"n": 1}])
    assert '400: no row is valid, so nothing was stored. Row 1: column "added"' in await sidecar.field(
        "t", "last_refusal"
    )
    assert await insert(sidecar, 1, "INSERT INTO t (gone) FORMAT JSONEachRow") == 16
    assert await counted() == await sidecar.field("t", "refused_total") == 2
    assert "ClickHouse's error 16" in await sidecar.field("t", "last_refusal")
