"""Tables share the query that looks at them, and each still gets an answer of its own."""

import asyncio

import pytest

from sidecar.clickhouse import looks
from sidecar.clickhouse.client import Client
from sidecar.clickhouse.describe import describe
from sidecar.model import ClickHouseError, Table
from sidecar.settings.types import ClickHouseSettings
from sidecar.tasks import Tasks
from sidecar.testing import eventually

NAMES = [f"t{n}" for n in range(5)]


@pytest.fixture
async def look(database, proxy):
    """A function that looks at a table again, and returns its columns and its rows."""
    client, tasks = Client(ClickHouseSettings(proxy.url)), Tasks()
    shared, known = looks.SharedLooks(tasks), {}
    for name in NAMES:
        await database.create(name)
        known[name], _ = await describe(client, Table(database.name, name))
    proxy.requests.clear()

    async def look(name):
        definition, snapshot = await describe(client, Table(database.name, name), known[name], shared)
        return [column.name for column in definition.columns], snapshot.marks[0].rows

    yield look
    await tasks.stop()
    await client.close()


async def test_one_query_for_all(look, database, proxy):
    await database.query("INSERT INTO t3 VALUES (1), (2)")
    assert await asyncio.gather(*map(look, NAMES)) == [(["n"], 2 * (name == "t3")) for name in NAMES]
    assert len(proxy.requests) == 1


async def test_a_change_concerns_its_own_table(look, database):
    await database.query("ALTER TABLE t1 ADD COLUMN x UInt8")
    await database.query("DROP TABLE t2")
    found = await asyncio.gather(*map(look, NAMES[:3]), return_exceptions=True)
    assert found[:2] == [(["n"], 0), (["n", "x"], 0)]
    assert isinstance(found[2], ClickHouseError) and found[2].failure.code == 60


async def test_a_query_under_way_answers_no_later_caller(look, database, monkeypatch):
    """It may have been answered before a change that the caller knows of."""
    take_look, answered, freed = looks.take_look, asyncio.Event(), asyncio.Event()

    async def slow_reply(*arguments):
        result = await take_look(*arguments)
        if not answered.is_set():
            answered.set()
            await freed.wait()
        return result

    monkeypatch.setattr(looks, "take_look", slow_reply)
    first = asyncio.create_task(look("t0"))
    await answered.wait()
    await database.query("ALTER TABLE t0 ADD COLUMN x UInt8")
    assert await look("t0") == (["n", "x"], 0)
    freed.set()
    assert await first == (["n"], 0)


async def test_a_table_that_hangs_the_query_holds_up_no_other(look, monkeypatch):
    take_look = looks.take_look

    async def hangs_on_t0(client, pipelines, with_marks):
        if any(pipeline.table.name == "t0" for pipeline in pipelines):
            await asyncio.Future()
        return await take_look(client, pipelines, with_marks)

    monkeypatch.setattr(looks, "take_look", hangs_on_t0)
    monkeypatch.setattr(looks, "_SLOW_SECONDS", 0.01)
    hung, *others = [asyncio.create_task(look(name)) for name in NAMES]
    await eventually(lambda: all(task.done() for task in others))
    assert ([task.result() for task in others], hung.done()) == ([(["n"], 0)] * 4, False)
    hung.cancel()
