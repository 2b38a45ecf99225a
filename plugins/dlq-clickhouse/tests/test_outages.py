"""The drain, and parked rows, through faults."""

import pytest

from sidecar.testing import eventually

TABLE = "sidecar_dead_letters"


def drains(exchange):
    return TABLE in exchange.query and exchange.body_length > 0


@pytest.fixture
async def sidecar(start, database, proxy, drained):
    """Behind the proxy, with the letter of row 100 in the store."""
    await database.create("t", "n UInt64, CONSTRAINT small CHECK n < 100")
    sidecar = await start(clickhouse={"url": proxy.url})
    await sidecar.ingest("t", [{"n": 0}, {"n": 100}])
    await drained(sidecar, 1)
    return sidecar


async def payloads(sidecar):
    return [letter["payload"].strip() for letter in await sidecar.dead_letters()]


async def failures(sidecar):
    return await sidecar.metric("sidecar_plugin_failures_total", {"hook": "on_dead_letter"})


async def test_a_lost_reply(sidecar, proxy, database, drained):
    """The drain is tried again and leaves one copy, without the deduplication log's help."""
    await database.query(f"ALTER TABLE {TABLE} MODIFY SETTING non_replicated_deduplication_window = 0")
    await database.query(f"SYSTEM STOP MERGES {TABLE}")
    proxy.lose_replies(1, drains)
    await sidecar.ingest("t", [{"n": 1}, {"n": 101}, {"n": 102}])
    await drained(sidecar, 3)
    assert proxy.lost == 1
    assert await payloads(sidecar) == ['{"n":100}', '{"n":101}', '{"n":102}']


async def test_a_restart_mid_drain(sidecar, proxy, stored, in_nats, drained):
    """Letters that ClickHouse took but never acknowledged stay in NATS, and end as one copy."""

    def then_hang(exchange):
        if drains(exchange):
            proxy.hang()
        return drains(exchange)

    proxy.lose_replies(1, then_hang)
    await sidecar.ingest("t", [{"n": 1}, {"n": 101}])
    await eventually(lambda: proxy.lost, 1)
    assert await stored() == 2
    assert await in_nats(sidecar) > 0
    await sidecar.stop()
    proxy.release()
    await sidecar.start()
    await drained(sidecar, 2)
    assert await payloads(sidecar) == ['{"n":100}', '{"n":101}']


async def test_the_table_is_down(sidecar, database, stored, drained):
    """NATS holds new letters, both places are listed, delivery goes on, and the drain makes no letters."""
    await database.break_table(TABLE, "too_many_parts")
    await sidecar.ingest("t", [{"n": 1}, {"n": 101}])
    await eventually(lambda: failures(sidecar))
    await sidecar.ingest("t", [{"n": 2}], wait=True)
    assert await stored() == 1
    assert await payloads(sidecar) == ['{"n":100}', '{"n":101}']
    assert (await sidecar.ops("GET", "dlq/stats")).json == {"tables": {f"{database.name}.t": 2}, "total": 2}

    await database.heal(TABLE)
    await drained(sidecar, 2)
    assert await database.column(TABLE, "target_table") == [f"{database.name}.t"] * 2


async def test_clickhouse_is_down(sidecar, database, proxy, drained):
    """A list has what NATS holds, with a warning; a replay ordered then covers both places later."""
    await database.break_table(TABLE, "too_many_parts")
    await sidecar.ingest("t", [{"n": 1}, {"n": 101}], wait=True)
    await eventually(lambda: failures(sidecar))
    await proxy.stop()
    page = (await sidecar.ops("GET", "dlq")).json
    assert [letter["payload"] for letter in page["dead_letters"]] == ['{"n":101}\n']
    assert "the store did not answer" in page["warning"]

    await database.query("ALTER TABLE t DROP CONSTRAINT small")
    await sidecar.ops("POST", "dlq/replay")
    await database.heal(TABLE)
    await proxy.start()
    await eventually(lambda: database.column("t"), [0, 1, 100, 101])
    await drained(sidecar, 0)


async def test_parked_rows_return_from_the_store(start, database, drained):
    """Once each, after a restart, while another namespace's stay in the table that the two share."""
    await database.create("t")
    ours = await start(parks=True)
    theirs = await start(parks=True, nats={"namespace": f"{database.name}_2"})
    await database.break_table("t")
    await ours.ingest("t", [{"n": n} for n in range(500)])
    await theirs.ingest("t", [{"n": n} for n in range(500, 520)])
    await drained(ours, 520)
    await drained(theirs, 520)
    assert set(await database.column(TABLE, "reason")) == {"parked"}
    await ours.stop()
    await theirs.stop()

    await database.heal("t")
    await ours.start()
    await drained(ours, 20)
    await eventually(lambda: database.column("t"), list(range(500)))
    await theirs.start()
    await drained(theirs, 0)
    await eventually(lambda: database.column("t"), list(range(520)))
