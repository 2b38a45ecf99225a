"""Failures that are no row's fault: of the server, the table, the statement, or the batch's size."""

import asyncio

import pytest

from sidecar.clickhouse.client import Client
from sidecar.model import ClickHouseError, Failure, Kind
from sidecar.testing import eventually
from tests.delivery.support import (
    NO_RETRY,
    ParkAtOnce,
    drained,
    key_of,
    lane_of,
    lines,
    numbers_in,
    order,
    reasons_of,
    replay,
    returned,
    store,
    stuck,
)
from tests.servers import needs_read_only

NO_GRACE = {"statement_grace": "0s"}


@pytest.mark.parametrize(
    ("fault", "code"),
    [pytest.param("read_only", 774, marks=needs_read_only), ("too_many_parts", 252), ("missing", 60)],
)
async def test_a_broken_table(start_sidecar, database, fault, code):
    """It waits alone, makes no letters, and once healed takes its rows in order."""
    for table in ("t", "other"):
        await database.create(table)
    sidecar = await start_sidecar(batch={"max_rows": 10})
    # A missing table that was never described would be taken for a misspelt name.
    await sidecar.app.context.catalog.refresh(key_of(sidecar, "t"))
    await database.break_table("t", fault)
    for start in range(0, 50, 10):
        await store(sidecar, "t", lines(range(start, start + 10)))
    await stuck(sidecar, "t", scope="table", code=code, attempts=2)
    assert (await sidecar.ingest("other", [{"n": 1}], wait=True))["accepted"] == 1
    await database.heal("t")
    await drained(sidecar, "t")
    arrived = await database.query("SELECT n FROM t ORDER BY _block_number, _part_offset")
    assert ([row["n"] for row in arrived], await sidecar.dead_letters()) == (list(range(50)), [])


async def test_too_many_partitions(start_sidecar, database):
    """The batch is split until ClickHouse takes it."""
    await database.create("t", clauses="PARTITION BY n ORDER BY n")
    sidecar = await start_sidecar()
    await store(sidecar, "t", lines(range(120)))
    await drained(sidecar, "t")
    assert (await database.column("t"), await sidecar.dead_letters()) == (list(range(120)), [])


async def test_too_little_memory_for_any_row(start_sidecar, database):
    """That is no row's fault: the lane waits, and afterwards does not write its rows one at a time."""
    await database.create("t")
    sidecar = await start_sidecar(clickhouse={"settings": {"max_memory_usage": 1, "max_untracked_memory": 0}})
    await store(sidecar, "t", lines(range(100)))
    await stuck(sidecar, "t", code=241)
    await sidecar.restart(clickhouse={"settings": {"max_memory_usage": 0}})
    await drained(sidecar, "t")
    assert (await database.column("t"), await sidecar.dead_letters()) == (list(range(100)), [])
    assert await database.parts_written("t") <= 8


async def test_a_bad_statement_within_its_grace(start_sidecar, database):
    """A column that appears in time, as on a lagging replica, costs no row."""
    await database.create("t", "other UInt8")
    sidecar = await start_sidecar()
    await store(sidecar, "t", lines([1, 2]), columns="(n)")
    await stuck(sidecar, "t", kind="statement", code=16, attempts=3)
    await database.query("ALTER TABLE t ADD COLUMN n UInt64")
    await drained(sidecar, "t")
    assert (await database.column("t"), await sidecar.dead_letters()) == ([1, 2], [])


@pytest.mark.parametrize(
    ("shape", "code"),
    [
        ({"columns": "(n, gone)"}, 16),
        ({"settings": (("no_such_setting", "1"),)}, 115),
        ({"settings": (("input_format_null_as_default", "maybe"),)}, 467),
    ],
)
async def test_a_bad_statement_after_its_grace(start_sidecar, database, shape, code):
    """Only that shape's rows become letters."""
    await database.create("t")
    sidecar = await start_sidecar(dead_letters=NO_GRACE)
    await store(sidecar, "t", lines([1, 2]), **shape)
    await store(sidecar, "t", lines([3]))
    await drained(sidecar, "t")
    letters = await sidecar.dead_letters(code=code)
    assert (numbers_in(letters), reasons_of(letters)) == ([1, 2], {"bad_statement": 2})
    assert await database.column("t") == [3]


async def test_a_mistake_has_one_grace(start_sidecar, database):
    """Later rows that miss the same column hold the lane no more, in whichever shape they come."""
    await database.create("t")
    sidecar = await start_sidecar(dead_letters=NO_GRACE)
    await store(sidecar, "t", lines([0]), columns="(n, gone)")
    await drained(sidecar, "t")
    await sidecar.restart(dead_letters={"statement_grace": "1h"})
    await store(sidecar, "t", lines([1]), columns="(n, gone)")
    await store(sidecar, "t", lines([2]))
    await store(sidecar, "t", lines([3]), columns="(n, gone)", settings=(("log_comment", "job 7"),))
    await drained(sidecar, "t")
    await database.query("ALTER TABLE t ADD COLUMN gone UInt8")
    assert await replay(sidecar, "t") == 3
    assert await database.column("t") == [0, 1, 2, 3]


@pytest.mark.parametrize("setting", [{"no_such_setting": 1}, {"input_format_null_as_default": "maybe"}])
async def test_a_bad_setting_of_our_own(start_sidecar, database, setting):
    """It is the operator's to mend, and makes no letters however long that takes."""
    await database.create("t")
    sidecar = await start_sidecar(clickhouse={"settings": setting}, dead_letters=NO_GRACE)
    await store(sidecar, "t", lines([1, 2]))
    await stuck(sidecar, "t", kind="statement", attempts=4)
    assert (await sidecar.dead_letters(), await sidecar.field("t", "backlog_rows")) == ([], 2)


async def test_a_server_outage(start_sidecar, database, proxy, monkeypatch):
    """It makes no letters even if a plugin says to park, and one probe a window serves all lanes."""
    tables, pings = [f"t{n}" for n in range(6)], []
    for table in tables:
        await database.create(table)
    sidecar = await start_sidecar(
        clickhouse={"url": proxy.url}, with_plugins={"park": ParkAtOnce}, backoff=NO_RETRY
    )
    await proxy.stop()
    for table in tables:
        await store(sidecar, table, lines([1, 2]))
        await stuck(sidecar, table, scope="server")
    context = sidecar.app.context
    health = context.tenants.by_name["default"].health
    probe = health._require_answer  # status probes too, by its own clock
    monkeypatch.setattr(health, "_require_answer", lambda replica: pings.append(1) or probe(replica))

    async def end_window():
        health.retry_at = 0
        await asyncio.gather(*(order(sidecar, "resume", table=table) for table in tables))

    for window in (1, 2, 3):
        await end_window()
        await eventually(lambda: health.retry_at)
        await eventually(lambda: all(job.worker.resting for job in context.supervisor._jobs.values()))
        assert len(pings) == window
    assert await sidecar.dead_letters() == []
    await proxy.start()
    await end_window()
    for table in tables:
        await drained(sidecar, table)
        assert await database.column(table) == [1, 2]
    assert len(pings) <= 4


@pytest.mark.parametrize("fault", ["keeper", "hang"])
async def test_a_fault_of_the_server_that_meets_one_table(start_sidecar, database, monkeypatch, fault):
    """Neither a server's error code nor a hanging insert of one table holds up another."""
    insert, met, healed = Client.insert, asyncio.Event(), asyncio.Event()

    async def faulty(client, statement, *rest):
        if "`sick`" in statement and not healed.is_set():
            met.set()
            if fault == "keeper":
                raise ClickHouseError(Failure(Kind.SERVER, 999, "Session expired", refused=False))
            await healed.wait()
        await insert(client, statement, *rest)

    monkeypatch.setattr(Client, "insert", faulty)
    for table in ("sick", "well"):
        await database.create(table)
    sidecar = await start_sidecar()
    await store(sidecar, "sick", lines([1]))
    await met.wait()
    if fault == "keeper":
        await stuck(sidecar, "sick", scope="table", code=999, attempts=2)
    for n in range(3):
        await sidecar.ingest("well", [{"n": n}], wait=True)
    assert await database.column("well") == [0, 1, 2]
    assert lane_of(sidecar, "well").cursor.value.retries_total == 0
    healed.set()
    await drained(sidecar, "sick")
    assert await database.column("sick") == [1]


async def test_parked_rows_wait_for_a_failing_view(start_sidecar, database):
    """The empty probe, which a failing view lets pass, does not bring them back; its healing does."""
    await database.create("t")
    await database.break_table("t", "view")
    sidecar = await start_sidecar(with_plugins={"park": ParkAtOnce})
    for numbers in ([0, 1], [2, 3]):
        await store(sidecar, "t", lines(numbers))
        await drained(sidecar, "t")
    await stuck(sidecar, "t", attempts=lane_of(sidecar, "t").cursor.value.trouble.attempts + 3)
    assert await sidecar.field("t", "state") == "parked"
    assert (await database.column("t"), await sidecar.metric("sidecar_rows_replayed_total")) == ([], 0)
    await sidecar.stop()
    await database.heal("t")
    await sidecar.start()
    await returned(sidecar, "t")
    assert (await database.column("t"), await sidecar.dead_letters()) == ([0, 1, 2, 3], [])
