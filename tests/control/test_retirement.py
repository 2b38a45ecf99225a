"""Lanes are removed when their tables fall idle, and made again by the next row."""

import asyncio
import contextlib
import itertools
import re

import pytest
from structlog.testing import capture_logs

from sidecar.jetstream.connection import Connection
from sidecar.jetstream.errors import NatsAway
from sidecar.lanes import retirement
from sidecar.lanes.stream import Pool, Stream
from sidecar.model import UserError
from sidecar.testing import eventually
from tests.delivery.support import MemoryStore, drained, key_of, lane_of, order, replay


@pytest.fixture(autouse=True)
def quick_rounds(monkeypatch):
    monkeypatch.setattr("sidecar.control.retirement._ROUND_SECONDS", 0.05)
    monkeypatch.setattr("sidecar.delivery.supervisor._SURVEY_SECONDS", 0.2)


async def traces(sidecar, lane):
    """All that NATS and this sidecar still have of a lane, but for the notes that lapse by themselves."""
    namespace = sidecar.app.context.namespace
    listing = await namespace.jetstream.streams(f"sidecar.{namespace.name}.>")
    found = [info.config["name"] for info in listing.streams]
    found += [item.subject for item in await namespace.state.scan(">") if not item.subject.endswith("-end")]
    for pool in Pool:
        found += (await namespace.budget("default", pool).ledger.load()).grants
    found += [known.id for known in namespace.lanes.values()]
    metrics = (await sidecar.request("GET", f"{sidecar.ops_url}/metrics")).body.decode().splitlines()
    return [x for x in found if lane.id in x] + [x for x in metrics if f'"{lane.key.table}"' in x]


async def retire(sidecar, table):
    await drained(sidecar, table)
    assert (await order(sidecar, "retire", table=table))["confirmed"]


async def test_an_idle_lane_leaves_no_trace(start_sidecar, database):
    """On any sidecar. Its place among `max_tables` is free, and a lane that holds something stays."""
    for table in ("day_1", "day_2", "held"):
        await database.create(table)
    queue = {"max_tables": 2}
    hand, door = await start_sidecar(queue=queue), await start_sidecar(queue=queue, server={"role": "ingest"})
    await door.ingest("day_1", [{"n": 1}], wait=True)
    await door.ingest("held", [{"n": 1}, {"n": "x"}], wait=True)
    lane = lane_of(door, "day_1")
    assert await traces(hand, lane) and (await door.post("day_2", [{"n": 1}])).status == 403
    await hand.reload(queue={"retire_after": "100ms"})
    for sidecar in (hand, door):
        await eventually(lambda sidecar=sidecar: traces(sidecar, lane), [])
    await door.ingest("day_2", [{"n": 2}], wait=True)
    assert await door.field("held", "dead_letters") == 1


async def test_a_lane_is_kept_for_its_dedupe_window(start_sidecar, database):
    """Its ids would go with it, and a repeat would land."""
    for table in ("t", "plain"):
        await database.create(table)
    sidecar = await start_sidecar(tables={f"{database.name}.t": {"dedupe": {"key": "n"}}})
    for table in ("t", "plain"):
        await sidecar.ingest(table, [{"n": 1}], wait=True)
    kept, plain = lane_of(sidecar, "t"), lane_of(sidecar, "plain")
    await sidecar.reload(queue={"retire_after": "100ms"})
    await eventually(lambda: traces(sidecar, plain), [])
    assert await traces(sidecar, kept)
    await sidecar.ingest("t", [{"n": 1}], wait=True)
    assert await sidecar.field("t", "deduplicated_total") == 1


async def test_what_keeps_a_lane(start_sidecar, database):
    """The refusal says what it is, and the lane goes on as before."""
    await database.create("t")
    sidecar = await start_sidecar()

    async def refusal():
        reply = await sidecar.ops("POST", "retire", table="t")
        return f"{reply.status} {reply.json['error']}"

    assert (await refusal()).startswith("404")
    await order(sidecar, "pause", table="t")
    assert "a pause" in await refusal()
    await sidecar.ingest("t", [{"n": 1}, {"n": "x"}])
    assert "not delivered" in await refusal()
    await order(sidecar, "resume", table="t")
    await drained(sidecar, "t")
    assert "only in NATS" in await refusal()
    await order(sidecar, "dlq/purge", table="t")
    await retire(sidecar, "t")


async def test_stored_letters_and_keys_outlive_their_lane(start_sidecar, database):
    """The letters can be listed and replayed, and a request that is sent again is still known."""
    await database.create("t", "n UInt8")
    sidecar = await start_sidecar(with_plugins={"store": MemoryStore()})
    request = {"wait": True, "headers": {"Idempotency-Key": "once"}}
    await sidecar.ingest("t", [{"n": 1}, {"n": 300}], **request)
    lane = lane_of(sidecar, "t")
    await eventually(lane.dead.count_rows, 0)
    await retire(sidecar, "t")
    assert len(await sidecar.dead_letters()) == 1
    assert f"catalog.{lane.id}" in await traces(sidecar, lane)
    await sidecar.post("t", [{"n": 1}, {"n": 300}], headers=request["headers"])
    await database.query("ALTER TABLE t MODIFY COLUMN n UInt8 COMMENT 'still too narrow'")
    assert await replay(sidecar, "t") == 1
    assert await database.column("t") == [1]
    await eventually(lambda: sidecar.field("t", "dead_lettered_total"), 1)


async def test_a_row_that_comes_just_before_the_seal(start_sidecar, database, monkeypatch):
    """It is delivered first. If that leaves a dead letter the lane is kept, and takes rows again."""
    await database.create("t")
    sidecar, seal = await start_sidecar(), Stream.seal
    await sidecar.ingest("t", [{"n": 1}], wait=True)

    async def late(stream):
        monkeypatch.setattr(Stream, "seal", seal)
        await sidecar.ingest("t", [{"n": 2}, {"n": "x"}])
        await seal(stream)

    await drained(sidecar, "t")
    monkeypatch.setattr(Stream, "seal", late)
    await sidecar.ops("POST", "retire", table="t")
    await sidecar.ingest("t", [{"n": 3}], wait=True)
    status = await sidecar.status("t")
    assert await database.column("t") == [1, 2, 3]
    assert (status["state"], status["dead_letters"], status["delivered_total"]) == ("ok", 1, 3)


def before_each_request(monkeypatch, hooks):
    """Awaits `hooks[task](subject)` before each request to NATS that such a task makes."""
    request = Connection.request

    async def hooked(connection, subject, *arguments, **options):
        if hook := hooks.get(asyncio.current_task()):
            await hook(subject)
        return await request(connection, subject, *arguments, **options)

    monkeypatch.setattr(Connection, "request", hooked)


async def test_a_write_at_any_step_is_neither_lost_nor_repeated(start_sidecar, database, monkeypatch):
    """It comes from another sidecar, which may be retiring the lane too. No loss is reported either."""
    monkeypatch.setattr("sidecar.lanes.writer._AWAY_SECONDS", 60)
    monkeypatch.setattr("sidecar.control.retirement._ROUND_SECONDS", 3600)
    await database.create("t")
    ours, theirs = await start_sidecar(), await start_sidecar()
    numbers, hooks = itertools.count(), {}
    before_each_request(monkeypatch, hooks)

    async def race(step):
        """Says whether the retirement had so many steps."""
        await theirs.ingest("t", [{"n": next(numbers)}])
        await drained(ours, "t")
        steps, writing = itertools.count(), []

        async def hook(subject):
            if next(steps) == step:
                writing.append(asyncio.create_task(theirs.ingest("t", [{"n": next(numbers)}])))
                await asyncio.wait(writing, timeout=0.05)  # after the seal, it waits for us

        async def retire_here():
            hooks[asyncio.current_task()] = hook
            with contextlib.suppress(UserError):
                await ours.app.context.retirer.retire(key_of(ours, "t"))

        rivals = [theirs.ops("POST", "retire", table="t")] if step % 3 == 0 else []
        await asyncio.gather(retire_here(), *rivals)
        await asyncio.gather(*writing)
        return bool(writing or rivals)

    with capture_logs() as logs:
        step = 0
        while await race(step):
            step += 1
        await eventually(lambda: database.column("t"), list(range(next(numbers))))
    assert step > 20 and [entry for entry in logs if entry["log_level"] == "error"] == []


async def test_a_retirement_that_is_cut_short_at_any_write(start_sidecar, database, monkeypatch):
    """It is finished later. The table then takes rows again, and is not said to have lost any."""
    monkeypatch.setattr(retirement, "CLAIM_SECONDS", 0)
    sidecar, hooks = await start_sidecar(), {}
    before_each_request(monkeypatch, hooks)

    async def play(writes):
        await database.create(table := f"t{writes}")
        await sidecar.ingest(table, [{"n": 1}], wait=True)
        await drained(sidecar, table)
        lane = lane_of(sidecar, table)
        made = []

        async def die(subject):
            if (made or ".UPDATE." in subject) and not re.search(r"\.(INFO|GET|LIST)", subject):
                made.append(subject)
            if len(made) > writes:
                raise NatsAway("as if the sidecar had died")

        hooks[asyncio.current_task()] = die
        with contextlib.suppress(NatsAway):
            await sidecar.app.context.retirer.retire(lane.key)
        del hooks[asyncio.current_task()]

        async def is_gone():
            return all(trace.startswith("catalog.") for trace in await traces(sidecar, lane))

        if writes:
            await eventually(is_gone)
        await sidecar.ingest(table, [{"n": 2}], wait=True)
        assert (await database.column(table), await sidecar.field(table, "state")) == ([1, 2], "ok")
        return len(made) > writes

    assert set(await asyncio.gather(*map(play, [*range(10), 1000]))) == {True, False}
