"""What becomes of a statement when the rows that it touches cannot be delivered."""

import pytest

from sidecar.testing import eventually
from tests.api.protocol.support import HOLD, fate, insert, run, send
from tests.delivery.support import ParkAtOnce

LONG = {"server": {"wait_timeout": "1h"}, "backoff": {"initial": "1h", "max": "1h"}, "batch": HOLD}
"""Whatever waits for a timeout or a backoff hangs the test."""
COPIES_AND_DELETES = [
    "INSERT INTO other SELECT * FROM t",
    "CREATE TABLE copy ENGINE = Memory AS SELECT * FROM target",
    "CREATE MATERIALIZED VIEW second TO other AS SELECT * FROM t",
    "INSERT INTO t VALUES (rand())",
    "TRUNCATE t",
    "TRUNCATE target",
    "DELETE FROM target WHERE 1",
    "ALTER TABLE t DELETE WHERE 1",
    "DROP TABLE t",
]


@pytest.fixture(autouse=True)
async def tables(database):
    for name in ("t", "target", "other"):
        await database.create(name)
    await database.query("CREATE MATERIALIZED VIEW v TO target AS SELECT * FROM t")


async def read(sidecar, table):
    reply = await send(sidecar, f"SELECT count() FROM {table}")
    return int(reply.body), reply.headers["X-Sidecar-Flushed"]


@pytest.mark.parametrize("state", ["failing", "parked", "paused"])
async def test_reads_go_ahead_and_copies_and_deletes_are_refused(start_sidecar, database, state):
    """Statements on other tables are unaffected, and nothing is refused once the rows can land."""
    sidecar = await start_sidecar(**LONG, with_plugins={"park": ParkAtOnce} if state == "parked" else {})
    if state == "paused":
        await sidecar.ops("POST", "pause", table="t")
    else:
        await database.break_table("t", "too_many_parts")
    assert await insert(sidecar, 1) == "buffered"
    assert await read(sidecar, "t") == (0, "0")
    if state == "parked":
        await sidecar.reload(batch={"max_wait": "1ms"})
        await eventually(lambda: sidecar.field("t", "dead_letters"), 1)

    assert await read(sidecar, "target") == (0, "0")
    reason = {"failing": "merges are behind", "parked": "parked rows", "paused": "sidecar resume"}[state]
    for statement in COPIES_AND_DELETES:
        reply = await send(sidecar, statement)
        assert (reply.status, fate(reply)) == (503, 202), statement
        assert f"{database.name}.t has" in reply.body.decode() and reason in reply.body.decode()
    refusals = await sidecar.metric("sidecar_statement_flushes_total", {"outcome": "refused"})
    assert refusals == len(COPIES_AND_DELETES)

    await run(sidecar, "INSERT INTO other VALUES (1), (2)", "DELETE FROM other WHERE n = 1")
    await run(sidecar, "CREATE MATERIALIZED VIEW IF NOT EXISTS v TO target AS SELECT * FROM t")
    assert await read(sidecar, "other") == (1, "1")

    if state == "paused":
        await sidecar.ops("POST", "resume", table="t")
    else:
        await database.heal("t")
    await run(sidecar, "TRUNCATE t")
    assert [await read(sidecar, name) for name in ("t", "target")] == [(0, "1"), (1, "1")]


@pytest.mark.parametrize(
    ("fault", "repair"),
    [
        ("too_many_parts", "ALTER TABLE t MODIFY SETTING parts_to_throw_insert = 3000"),
        ("missing", "RENAME TABLE t_away TO t"),
        pytest.param(
            "missing",
            "CREATE OR REPLACE TABLE t CLONE AS t_away",
            marks=pytest.mark.min_clickhouse("24.10", "CLONE AS"),
        ),
        ("view", "DROP VIEW t_broken_view"),
        ("view", "DROP TABLE t_broken_view"),
        ("view", "ALTER TABLE t_broken_view MODIFY QUERY SELECT toUInt8(0) AS x FROM t"),
    ],
)
async def test_a_repair_goes_through_and_the_next_read_has_the_rows(start_sidecar, database, fault, repair):
    sidecar = await start_sidecar(**LONG)
    await run(sidecar, "INSERT INTO t VALUES (1)", "SELECT * FROM t", "INSERT INTO t VALUES (2)")
    await database.break_table("t", fault)
    await run(sidecar, "SYSTEM RELOAD DICTIONARIES", "SYSTEM START MERGES other")
    assert await sidecar.field("t", "state") == "backoff"
    await run(sidecar, repair)
    assert await read(sidecar, "t") == (2, "1")


async def test_a_missing_table_can_be_put_back_after_its_rows_were_parked(start_sidecar, database):
    sidecar = await start_sidecar(with_plugins={"park": ParkAtOnce}, server={"wait_timeout": "1h"})
    await run(
        sidecar, "INSERT INTO other VALUES (1)", "RENAME TABLE other TO away", "INSERT INTO other VALUES (2)"
    )
    await eventually(lambda: sidecar.field("other", "dead_letters"), 1)
    assert (await send(sidecar, "DROP TABLE IF EXISTS other")).status == 503
    await run(sidecar, "RENAME TABLE away TO other")
    await eventually(lambda: read(sidecar, "other"), (2, "1"))


async def test_a_table_whose_view_lacks_its_target_is_not_taken_for_missing(start_sidecar, database):
    sidecar = await start_sidecar(**LONG)
    await run(sidecar, "INSERT INTO t VALUES (1)", "RENAME TABLE target TO away", "INSERT INTO t VALUES (2)")
    assert (await send(sidecar, "RENAME TABLE t TO old")).status == 503


async def test_a_paused_table_can_be_changed_and_swapped(start_sidecar, database):
    """Its rows go to the table that has the name when it is resumed."""
    sidecar = await start_sidecar(**LONG)
    await sidecar.ops("POST", "pause", table="t")
    await insert(sidecar, 1)
    for statement in ("ALTER TABLE t ADD COLUMN a UInt8", "EXCHANGE TABLES t AND other"):
        reply = await send(sidecar, statement)
        assert (reply.status, reply.headers["X-Sidecar-Flushed"]) == (200, "0")
    await sidecar.ops("POST", "resume", table="t")
    assert await read(sidecar, "t") == (1, "1")


async def test_a_failing_table_is_not_swapped_away_from_its_rows(start_sidecar, database):
    sidecar = await start_sidecar(**LONG)
    await database.break_table("t", "too_many_parts")
    await insert(sidecar, 1)
    assert (await send(sidecar, "EXCHANGE TABLES t AND other")).status == 503


async def test_a_refusal_says_when_it_rests_on_a_doubt(start_sidecar, database):
    sidecar = await start_sidecar(**LONG)
    await database.break_table("t")
    await insert(sidecar, 1)
    reply = await send(sidecar, "INSERT INTO other SELECT count() FROM system.parts")
    assert reply.status == 503 and b"may not touch that table" in reply.body


async def test_rows_that_nobody_delivers_delay_only_the_first_read(start_sidecar):
    sidecar = await start_sidecar(server={"role": "ingest", "wait_timeout": "50ms"})
    await insert(sidecar, 1)
    assert await read(sidecar, "t") == (0, "0")
    await sidecar.reload(server={"wait_timeout": "1h"})
    assert await read(sidecar, "t") == (0, "0")
    assert (await send(sidecar, "TRUNCATE t")).status == 503


async def test_a_replay_delays_no_statement(start_sidecar, database):
    """Its rows are like those of another writer, and it can take hours."""
    sidecar = await start_sidecar(**LONG)
    await database.query("ALTER TABLE other ADD CONSTRAINT small CHECK n < 10")
    await run(sidecar, "INSERT INTO other VALUES (1), (10)", "SELECT * FROM other")
    await sidecar.restart(server={"role": "ingest"})  # Nothing works on the replay.
    assert (await sidecar.ops("POST", "dlq/replay", table="other")).json["replay"]
    assert await read(sidecar, "other") == (1, "1")


async def test_the_first_read_after_an_outage_has_its_rows(start_sidecar, proxy):
    sidecar = await start_sidecar(**LONG, clickhouse={"url": proxy.url})
    await run(sidecar, "INSERT INTO t VALUES (1)")
    await proxy.stop()
    assert [fate(await send(sidecar, sql)) for sql in ("SELECT * FROM t", "TRUNCATE t")] == [210, 210]
    await proxy.start()
    assert await read(sidecar, "t") == (1, "1")


async def test_without_nats_only_what_cannot_lose_rows_goes_ahead(start_sidecar):
    sidecar = await start_sidecar(tables={"other": {"buffer": False}})
    await sidecar.app.context.namespace.connection.close()
    assert await read(sidecar, "t") == (0, "0")
    reply = await send(sidecar, "TRUNCATE t")
    assert reply.status == 503 and b"NATS is away" in reply.body
    await run(sidecar, "INSERT INTO other VALUES (1)", "ALTER TABLE t ADD COLUMN a UInt8")
