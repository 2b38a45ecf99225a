import asyncio

from sidecar.testing import eventually
from tests.cli.support import numbered
from tests.delivery.support import ParkAtOnce, hang_inserts


async def held(sidecar):
    reply = await sidecar.ops("POST", "drain", timeout=0)
    assert reply.status == (200 if reply.json["drained"] else 202)
    return [table["held"] for table in reply.json["tables"]]


async def test_a_pause_outlives_a_restart_while_intake_goes_on(start_sidecar, database, proxy):
    """Nothing is inserted or parked meanwhile, even though the table breaks; other tables go on."""
    await database.create("t")
    await database.create("other")
    sidecar = await start_sidecar(with_plugins={"park": ParkAtOnce}, clickhouse={"url": proxy.url})
    assert (await sidecar.ops("POST", "pause", table="t")).json["confirmed"]
    await sidecar.ingest("t", numbered(1))
    await database.break_table("t")
    await sidecar.restart()
    await sidecar.ingest("t", numbered(2))
    await sidecar.ingest("other", numbered(3), wait=True)
    assert await held(sidecar) == ["rows that are not delivered yet"]
    lane = await sidecar.status("t")
    assert (lane["state"], lane["backlog_rows"], lane["dead_letters"]) == ("paused", 2, 0)
    assert not [request for request in proxy.requests if ".`t`" in request.query]
    await database.heal("t")
    assert (await sidecar.ops("POST", "resume", table="t")).json["confirmed"]
    await eventually(lambda: database.column("t"), [1, 2])


async def test_a_pause_is_confirmed_only_after_the_insert_under_way(start_sidecar, database, monkeypatch):
    """Asked of a sidecar that does not work the lane, too."""
    await database.create("t")
    worker, other = await start_sidecar(), await start_sidecar(server={"role": "ingest"})
    await worker.ingest("t", numbered(1), wait=True)
    inserts = hang_inserts(monkeypatch, freed := asyncio.Event(), bool)
    await worker.ingest("t", numbered(2))
    await eventually(lambda: inserts)
    pausing = asyncio.create_task(other.ops("POST", "pause", table="t"))
    await eventually(lambda: worker.field("t", "state"), "paused")
    await worker.ingest("t", numbered(3))
    assert not pausing.done()
    freed.set()
    assert (await pausing).json["confirmed"]
    assert await database.column("t") == [1, 2]


async def test_a_misspelt_table_is_not_paused(start_sidecar, database):
    """Or a migration would go ahead under the real table's inserts."""
    await database.create("events")
    sidecar = await start_sidecar()
    for order in ("pause", "resume", "skip"):
        assert (await sidecar.ops("POST", order, table="evnts")).status == 404
    assert (await sidecar.ops("GET", "status")).json["tables"] == []


async def test_a_skipped_batch_is_held_as_dead_letters(start_sidecar, database):
    """`skip` frees the lane, and `drain` is not done until those letters have left NATS too."""
    await database.create("t")
    sidecar = await start_sidecar()
    await database.break_table("t", "view")
    await sidecar.ingest("t", numbered(1, 2))
    await eventually(lambda: sidecar.field("t", "state"), "backoff")
    assert (await sidecar.ops("POST", "skip", table="t")).json["confirmed"]
    assert {letter["reason"] for letter in await sidecar.dead_letters()} == {"skipped"}
    assert await held(sidecar) == ["dead letters that are only in NATS"]
    assert (await sidecar.ops("POST", "dlq/purge", table="t")).json["purged"] == 2
    assert await held(sidecar) == []


async def test_drain_does_not_wait_for_a_batch_to_fill(start_sidecar, database):
    """When it says drained, the rows are in their table."""
    await database.create("t")
    sidecar = await start_sidecar(batch={"max_wait": "1h"})
    await sidecar.ingest("t", numbered(1))
    assert (await sidecar.ops("POST", "drain", timeout=60)).json == {"drained": True, "tables": []}
    assert await database.column("t") == [1]


async def test_parked_rows_are_not_drained_until_they_return(start_sidecar, database):
    """Only this store would bring them back unasked."""
    await database.create("t")
    sidecar = await start_sidecar(with_plugins={"park": ParkAtOnce})
    await database.break_table("t")
    await sidecar.ingest("t", numbered(1))
    await eventually(lambda: held(sidecar), ["parked rows that have not returned"])
    assert await sidecar.field("t", "state") == "parked"
    await database.heal("t")
    assert (await sidecar.ops("POST", "drain", timeout=60)).json["drained"]
    assert await database.column("t") == [1]
