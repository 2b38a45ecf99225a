"""A lane that NATS refuses, or that makes no progress, is never `ok`."""

import asyncio

import pytest
from msgspec.structs import replace
from structlog.testing import capture_logs

from sidecar.jetstream.errors import NoAnswer
from sidecar.lanes.cursor import CursorOwner
from sidecar.testing import eventually
from tests.delivery.support import hang_inserts, lane_of
from tests.lanes.support import KiB, OwnNats, limit_bucket, noise

IMPATIENT = {"max_wait": "20ms", "stalled_after": "200ms"}


@pytest.fixture
async def limited(start_sidecar, database, tmp_path, monkeypatch):
    """Starts a sidecar under a NATS account with these limits."""
    monkeypatch.setattr("sidecar.lanes.writer._AWAY_SECONDS", 0)
    servers = []

    async def start(limits):
        account = f"accounts {{ A {{ jetstream {{ {limits} }}, users: [{{user: a, password: b}}] }} }}"
        servers.append(server := OwnNats(tmp_path, account))
        await server.start()
        for table in "tu":
            await database.create(table, "n UInt64, s String")
        return await start_sidecar(nats={"url": server.url, "user": "a", "password": "b"})

    yield start
    for server in servers:
        await server.stop()


async def stuck_as(sidecar, table, why):
    await eventually(lambda: sidecar.field(table, "stuck"), why)
    status = await sidecar.status(table)
    assert status["state"] == "backoff"
    return f"{status['last_error']}: {status['remedy']}"


@pytest.mark.parametrize(
    ("limits", "size", "remedy"),
    [
        ("max_streams: 2", 1, "max_streams"),
        ("max_file: 65MB", 1024 * KiB, "max_file"),
    ],
)
async def test_an_accounts_limit_reaches_client_log_and_status(limited, limits, size, remedy):
    """With its remedy, also for a table that has no stream yet. Other tables go on."""
    sidecar = await limited(limits)
    await sidecar.ingest("t", [{"n": 1}], wait=True)
    with capture_logs() as logs:
        reply = await sidecar.post("u", [{"s": noise(size).hex()}])
    assert reply.status == 503 and remedy in reply.json["error"]
    assert [remedy in entry["error"] for entry in logs if entry["log_level"] == "error"] == [True]
    assert remedy in await stuck_as(sidecar, "u", "refused")
    await sidecar.ingest("t", [{"n": 2}], wait=True)
    assert await sidecar.field("t", "state") == "ok"


async def test_no_stream_for_dead_letters(limited):
    """The lane waits at its bad row and says why."""
    sidecar = await limited("max_streams: 2")
    await sidecar.ingest("t", [{"n": 1}, {"n": "x"}])
    assert "max_streams" in await stuck_as(sidecar, "t", "refused")
    assert await sidecar.metric("sidecar_lane_stuck", {"why": "refused"}) == 1


async def test_a_full_bucket(start_sidecar, database):
    """The cursor cannot be saved, and status still says so. With room again, the lane is `ok`."""
    await database.create("t")
    namespace = (sidecar := await start_sidecar()).app.context.namespace
    await sidecar.ingest("t", [{"n": 1}], wait=True)
    await limit_bucket(namespace, 100)
    await sidecar.ingest("t", [{"n": 2}])
    assert "KV bucket" in await stuck_as(sidecar, "t", "refused")
    await limit_bucket(namespace, 1024 * KiB)
    await sidecar.ingest("t", [{"n": 3}], wait=True)
    assert await database.column("t") == [1, 2, 3]
    await eventually(lambda: sidecar.field("t", "state"), "ok", timeout=30)  # before the refusal lapses


async def test_a_hung_insert(start_sidecar, database, monkeypatch):
    """A sidecar that starts meanwhile knows at once how long it has been."""
    await database.create("t")
    hang_inserts(monkeypatch, freed := asyncio.Event(), lambda statements: True)
    sidecar = await start_sidecar(batch=IMPATIENT)
    await sidecar.ingest("t", [{"n": 1}])
    assert "an insert is under way" in await stuck_as(sidecar, "t", "stalled")
    door = await start_sidecar(batch=IMPATIENT, server={"role": "ingest"})
    assert await door.field("t", "stuck") == "stalled"
    freed.set()
    await eventually(lambda: door.field("t", "state"), "ok")


async def test_nobody_works_the_lane(start_sidecar, database):
    """Unless its rows are not due yet."""
    await database.create("t")
    door = await start_sidecar(batch=IMPATIENT, server={"role": "ingest"})
    await door.ingest("t", [{"n": 1}])
    assert "no sidecar works it" in await stuck_as(door, "t", "stalled")
    await door.reload(batch={"max_wait": "1h"})
    assert await door.field("t", "state") == "ok"


async def test_a_fault_that_keeps_coming_back(start_sidecar, database, monkeypatch):
    """Every sidecar can say what the worker met, even if the stored time of progress is in the future."""
    await database.create("t")
    hand = await start_sidecar(batch=IMPATIENT)
    door = await start_sidecar(batch=IMPATIENT, server={"role": "ingest"})
    await door.ingest("t", [{"n": 1}], wait=True)

    async def fail(owner):
        raise NoAnswer("no word from NATS")

    monkeypatch.setattr(CursorOwner, "reconcile", fail)
    await lane_of(door, "t").cursor.update(lambda now: replace(now, progressed_at=now.progressed_at + 3600))
    await door.ingest("t", [{"n": 2}])
    for sidecar in (hand, door):

        async def says(sidecar=sidecar):
            return "no word from NATS" in await stuck_as(sidecar, "t", "stalled")

        await eventually(says)
