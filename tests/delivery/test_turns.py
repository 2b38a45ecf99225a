"""Many lanes take turns at one server."""

import asyncio

import pytest

from sidecar.clickhouse.client import Client
from sidecar.delivery import turns
from sidecar.testing import eventually
from tests.delivery.support import lines, store

SLOW = ["slow_0", "slow_1"]


@pytest.fixture
async def crowded(start_sidecar, database, monkeypatch):
    """Starts a sidecar with two turns, and has both taken by inserts that hang until the event is set."""
    insert, hanging, freed = Client.insert, [], asyncio.Event()

    async def slow(client, statement, *rest):
        if "`slow_" in statement:
            hanging.append(statement)
            await freed.wait()
        await insert(client, statement, *rest)

    async def start(longest_seconds):
        monkeypatch.setattr(Client, "insert", slow)
        monkeypatch.setattr(turns, "AT_ONCE", len(SLOW))
        monkeypatch.setattr(turns, "LONGEST_SECONDS", longest_seconds)
        for table in (*SLOW, "well"):
            await database.create(table)
        sidecar = await start_sidecar(batch={"max_wait": "0s"})
        for table in SLOW:
            await store(sidecar, table, lines([1]))
        await eventually(lambda: len(hanging), len(SLOW))
        return sidecar, freed

    yield start
    freed.set()


async def test_a_lane_that_waits_its_turn_sends_all_that_came_meanwhile_as_one_batch(crowded, database):
    sidecar, freed = await crowded(600)
    for n in range(20):
        await store(sidecar, "well", lines([n]))
        assert await database.count("well") == 0
    freed.set()
    await eventually(lambda: database.column("well"), list(range(20)))
    assert await database.parts_written("well") == 1


async def test_hung_tables_do_not_keep_the_turns(crowded, database):
    sidecar, _ = await crowded(0.1)
    await store(sidecar, "well", lines([1]))
    await eventually(lambda: database.column("well"), [1])
    assert [await database.count(table) for table in SLOW] == [0, 0]


async def test_a_turn_that_ran_out_is_given_back_once(monkeypatch):
    monkeypatch.setattr(turns, "AT_ONCE", 1)
    monkeypatch.setattr(turns, "LONGEST_SECONDS", 0)
    queue = turns.Turns()
    async with queue.take() as first, queue.take() as second:
        assert (first, second) == (False, True)
    async with queue.take() as first, queue.take() as second:
        assert (first, second) == (False, True)
