"""Many lanes take turns at one server."""

import asyncio

import pytest

from sidecar import resources
from sidecar.delivery import servers
from sidecar.lanes import writer
from sidecar.limiter import Limiter
from sidecar.tasks import cancel
from sidecar.testing import eventually
from tests.delivery.support import hang_inserts, lines, store
from tests.intake.support import PADDED, numbered

SLOW = ["slow_0", "slow_1"]


@pytest.fixture
async def crowded(start_sidecar, database, monkeypatch):
    """Starts a sidecar with two turns, and has both taken by inserts that hang until the event is set."""
    freed = asyncio.Event()

    async def start(longest_seconds, **sections):
        inserts = hang_inserts(monkeypatch, freed, lambda sent: "`slow_" in sent[-1])
        monkeypatch.setattr(resources, "INSERTS_AT_ONCE", len(SLOW))
        monkeypatch.setattr(resources, "INSERT_SECONDS", longest_seconds)
        for table in (*SLOW, "well"):
            await database.create(table)
        sidecar = await start_sidecar(batch={"max_wait": "0s"}, **sections)
        for table in SLOW:
            await store(sidecar, table, lines([1]))
        await eventually(lambda: sum("`slow_" in statement for statement in inserts), len(SLOW))
        return sidecar, freed

    yield start
    freed.set()


async def test_a_lane_that_waits_its_turn_sends_all_that_came_meanwhile_as_one_batch(crowded, database):
    sidecar, freed = await crowded(600)
    for n in range(20):
        await store(sidecar, "well", lines([n]))
        assert await database.count("well") == 0
    await eventually(lambda: sidecar.field("well", "waits_for"), "a connection to ClickHouse")
    assert await sidecar.field("well", "condition") == "queued"
    freed.set()
    await eventually(lambda: database.column("well"), list(range(20)))
    assert await database.parts_written("well") == 1


async def test_hung_tables_do_not_keep_the_turns(crowded, database):
    sidecar, _ = await crowded(0.1)
    await store(sidecar, "well", lines([1]))
    await eventually(lambda: database.column("well"), [1])
    assert [await database.count(table) for table in SLOW] == [0, 0]


async def test_a_lane_whose_writer_needs_room_goes_out_of_turn(crowded, database, monkeypatch):
    """It takes twice its tenant's budget with no 503, although it never gets a turn."""
    monkeypatch.setattr(writer, "_PROOF_SECONDS", 60)
    sidecar, _ = await crowded(600, queue={"max_bytes": "1MiB"})
    await database.create("busy", PADDED)
    for start in range(0, 20_000, 500):
        await sidecar.ingest("busy", numbered(range(start, start + 500), pad=100))
    assert await database.count("busy") > 10_000


async def test_no_turn_is_lost_or_doubled(monkeypatch):
    """Not by one that runs out, nor by a lane that goes out of turn or is cancelled while it waits."""
    only_one, entered = Limiter("a connection", 2), []

    async def lane(name, go):
        async with servers.turn(only_one, name, go):
            entered.append(name)
            await asyncio.Event().wait()

    monkeypatch.setattr(resources, "INSERT_SECONDS", 0)
    async with (
        servers.turn(only_one, "y", asyncio.Event()) as first,
        servers.turn(only_one, "z", asyncio.Event()) as second,
    ):
        assert (first, second) == (False, True)
    monkeypatch.setattr(resources, "INSERT_SECONDS", 600)
    events = {name: asyncio.Event() for name in "abcde"}
    tasks = {name: asyncio.create_task(lane(name, go)) for name, go in events.items()}
    events["d"].set()
    await eventually(lambda: entered, ["a", "d"])
    await cancel(tasks["b"], tasks["d"])
    assert entered == ["a", "d"]
    await cancel(tasks["a"])
    await eventually(lambda: entered, ["a", "d", "c"])
    await cancel(*tasks.values())
