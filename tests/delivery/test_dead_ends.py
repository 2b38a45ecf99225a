"""A lane that cannot go on says why, and the operator has a way out."""

import pytest

from sidecar.deadletters import replay as replaying
from sidecar.delivery import worker
from sidecar.jetstream.errors import Full
from sidecar.lanes.budget import Budget
from sidecar.lanes.chunk import Chunk, Header
from sidecar.model import Shape
from sidecar.testing import eventually
from tests.delivery.support import (
    CHECKED,
    NO_RETRY,
    ParkAtOnce,
    drained,
    lane_of,
    lines,
    numbers_in,
    order,
    store,
    stuck,
)


def fault(*_):
    raise ZeroDivisionError("a row's text")


async def test_a_torn_last_write(start_sidecar, database):
    """It was never acknowledged, so `drain` does not wait for it."""
    await database.create("t")
    sidecar = await start_sidecar()
    await sidecar.ingest("t", [{"n": 1}], wait=True)
    stream = lane_of(sidecar, "t").rows
    write = stream.encode(Chunk(Header(shape=Shape(), rows=1, size=1, at=0), bytes(2 << 20)))
    await stream.append(write._replace(messages=[write.messages[0][:100]], rows=0))
    assert (await order(sidecar, "drain", timeout=10))["drained"]
    await sidecar.ingest("t", [{"n": 2}], wait=True)
    assert await database.column("t") == [1, 2]


async def test_a_fault_of_the_worker(start_sidecar, database, monkeypatch):
    """The lane backs off, names the fault without its text, and goes on when it has passed."""
    await database.create("t")
    sidecar = await start_sidecar(backoff=NO_RETRY)
    with monkeypatch.context() as patch:
        patch.setattr(worker, "send_batch", fault)
        await store(sidecar, "t", lines([1]))
        assert (await stuck(sidecar, "t")).attempts == 1
        error = await sidecar.field("t", "last_error")
        assert "ZeroDivisionError" in error and "row's text" not in error
    await order(sidecar, "resume", table="t")
    await drained(sidecar, "t")
    assert await database.column("t") == [1]


async def test_a_fault_of_a_replay(start_sidecar, database, monkeypatch):
    """Status names it, and the replay goes on when it has passed."""
    await database.create("t", CHECKED)
    sidecar = await start_sidecar()
    await store(sidecar, "t", lines([1], refused={1}))
    await drained(sidecar, "t")
    await database.query("ALTER TABLE t DROP CONSTRAINT is_ok")

    async def error():
        return (await sidecar.field("t", "replay"))["error"]

    with monkeypatch.context() as patch:
        patch.setattr(replaying, "replay_chunks", fault)
        await order(sidecar, "dlq/replay", table="t")
        assert "ZeroDivisionError" in await eventually(error)
    await drained(sidecar, "t")
    assert await database.column("t") == [1]


async def test_nats_fills_up_under_pending_letters(start_sidecar, database, monkeypatch):
    """The rows that it took out of the search still become dead letters."""
    await database.create("t", "n UInt8")
    sidecar = await start_sidecar(backoff=NO_RETRY)

    async def full(*_):
        raise Full("NATS has no room")

    with monkeypatch.context() as patch:
        patch.setattr(Budget, "overdraw", full)
        await sidecar.ingest("t", [{"n": n} for n in (1, *range(300, 320))])
        await stuck(sidecar, "t", needs_room=True)
    await order(sidecar, "resume", table="t")
    await drained(sidecar, "t")
    assert numbers_in(await sidecar.dead_letters()) == list(range(300, 320))


@pytest.mark.parametrize("parking", [False, True])
async def test_a_table_that_is_gone_for_good(start_sidecar, database, parking):
    """Batch after batch can be set aside. Once they are purged, the lane is well and drained."""
    await database.create("t")
    sidecar = await start_sidecar(with_plugins={"park": ParkAtOnce} if parking else {}, batch={"max_rows": 1})
    await sidecar.ingest("t", [{"n": 0}], wait=True)
    await database.break_table("t", "missing")
    for n in (1, 2):
        await store(sidecar, "t", lines([n]))
    if parking:
        await drained(sidecar, "t")
        await stuck(sidecar, "t", attempts=lane_of(sidecar, "t").cursor.value.trouble.attempts + 2)
        assert await sidecar.field("t", "state") == "parked"
    else:
        for _ in range(2):
            await stuck(sidecar, "t")
            assert (await order(sidecar, "skip", table="t"))["confirmed"]
    assert numbers_in(await sidecar.dead_letters()) == [1, 2]
    await order(sidecar, "dlq/purge", table="t")
    await eventually(lambda: sidecar.field("t", "state"), "ok")
    assert (await order(sidecar, "drain", timeout=10))["drained"]
