"""Several sidecars in one namespace. Those that must be killed are in tests/e2e/test_cluster.py."""

import asyncio
import random

import pytest

from sidecar.jetstream.errors import NatsAway
from sidecar.lanes.members import Members
from sidecar.lanes.stream import Write
from sidecar.model import LaneKey, Table, UserError
from sidecar.plugin import hookimpl
from sidecar.testing import eventually
from tests.servers import Login, own_engine, users

TABLES = [f"t{n}" for n in range(24)]
"""So many that two sidecars all but surely get some each."""
CHECKED = "n UInt64, CONSTRAINT small CHECK n < 100"


@pytest.fixture
def start(start_sidecar):
    """Starts a sidecar under a name."""
    return lambda name, role="all", **more: start_sidecar(server={"name": name, "role": role}, **more)


async def worked_by(sidecar, *names):
    async def working():
        return {lane["worker"] for lane in (await sidecar.ops("GET", "status")).json["tables"]}

    await eventually(working, set(names))


async def open_lanes(sidecar, database):
    for table in TABLES:
        await database.create(table)
    await asyncio.gather(*(sidecar.ingest(table, [{"n": 0}], wait=True) for table in TABLES))


async def test_lanes_spread_and_return(start, database):
    """A sidecar that joins takes some of the lanes, and one that stops hands them back."""
    a = await start("a")
    await open_lanes(a, database)
    b = await start("b")
    await worked_by(a, "a", "b")
    await asyncio.gather(*(b.ingest(table, [{"n": 1}], wait=True) for table in TABLES))
    await b.stop()
    await worked_by(a, "a")
    assert [await database.column(table) for table in TABLES] == [[0, 1]] * len(TABLES)


async def test_failed_release_is_tried_again(start, database, monkeypatch):
    """A lease that could not be given back at once does not stay with a sidecar that left the lane."""
    a = await start("a")
    await open_lanes(a, database)
    release, tried = Members.release, set()

    async def fail_once(members, lease):
        if lease not in tried:
            tried.add(lease)
            raise NatsAway("as in a leader's election")
        await release(members, lease)

    monkeypatch.setattr(Members, "release", fail_once)
    await start("b")
    await worked_by(a, "a", "b")
    assert tried


async def test_roles(start, database):
    """One half takes rows and the other delivers them; wait=true and pause reach across."""
    await database.create("t", CHECKED)
    door = await start("door", "ingest")
    await door.ingest("t", [{"n": 1}])
    assert (await door.status("t"))["worker"] is None

    hand = await start("hand", "deliver")
    assert hand.url == ""
    await eventually(lambda: database.column("t"), [1])
    answer = await door.ingest("t", [{"n": 2}, {"n": 100}], wait=True)
    assert (answer["accepted"], [error["row"] for error in answer["errors"]]) == (1, [2])
    assert await database.column("t") == [1, 2]

    assert (await door.ops("POST", "pause", table="t")).json["confirmed"]
    await door.ingest("t", [{"n": 3}])
    await hand.restart()  # a stop delivers all that it may
    assert (await database.column("t"), await hand.field("t", "state")) == ([1, 2], "paused")
    assert (await door.ops("POST", "resume", table="t")).json["confirmed"]
    await eventually(lambda: database.column("t"), [1, 2, 3])
    assert await door.metric("sidecar_rows_delivered_total") == 0


async def test_plugins_work_is_not_doubled(start, database):
    """One sidecar runs a singleton, another takes it up, and each dead letter is handed over once."""
    running, at_once, handed = [], [], []

    class Watcher:
        @hookimpl
        async def setup(self, host):
            host.spawn(self.watch, singleton=True)

        async def watch(self):
            running.append(self)
            at_once.append(len(running))
            try:
                await asyncio.Future()
            finally:
                running.remove(self)

        @hookimpl
        async def on_dead_letter(self, event):
            handed.extend(letter.id for letter in event.letters)

    await database.create("t", CHECKED)
    sidecars = [await start(name, with_plugins={"watcher": Watcher}) for name in "abc"]
    await eventually(lambda: [len(s.app.context.namespace.members.alive) for s in sidecars], [3, 3, 3])
    for n, sidecar in enumerate(sidecars):
        await sidecar.ingest("t", [{"n": 100 + n}], wait=True)
    letters = sidecars[0].app.context.namespace.existing()[0].letters

    async def acknowledged():
        handoff = (await letters.load()).observers.get("watcher")
        return handoff and handoff.ordinal

    await eventually(acknowledged, 3)
    await eventually(lambda: len(running), 1)
    late = await start("d", with_plugins={"watcher": Watcher})
    for sidecar in sidecars:
        await sidecar.stop()
    await eventually(lambda: len(running), 1)
    await late.ingest("t", [{"n": 200}], wait=True)
    await eventually(lambda: len(set(handed)), 4)
    assert (len(handed), max(at_once)) == (4, 1)
    assert len(at_once) > 1


async def test_budgets_in_a_rolling_update(start, database):
    """The newest sidecar's budget holds for all, and the older one does not put its own back."""
    await database.create("t", "n UInt64, s String")
    old = await start("old", queue={"max_bytes": "256KiB"})
    await old.ingest("t", [{"n": 0}], wait=True)
    new = await start("new", queue={"max_bytes": "16MiB"})

    async def budgets():
        return [await s.metric("sidecar_budget_bytes", {"budget": "queue"}) for s in (old, new)]

    await eventually(budgets, [16 << 20] * 2)
    await database.break_table("t")
    for n in range(1, 9):  # four times what its own settings allow
        await old.ingest("t", [{"n": n, "s": random.Random(n).randbytes(128 << 10).hex()}])
    await database.heal("t")
    await eventually(lambda: database.column("t"), list(range(9)))
    assert (await old.reload(batch={"max_rows": 7})).json["adopted"]  # as when a secret is rotated
    assert await budgets() == [16 << 20] * 2


async def test_refused_login_gives_up_its_lanes(start, tmp_path):
    """A sidecar whose login is refused says so while alone, and leaves its lanes to one that can log in."""
    async with own_engine(tmp_path, "shop", users=users(writer=Login("right"))) as (engine, database):
        login = {"url": engine.url, "database": "shop", "user": "writer"}
        stale = await start("stale", clickhouse=login | {"password": "right"})
        await open_lanes(stale, database)
        await stale.reload(clickhouse={"password": "wrong"})
        await asyncio.gather(*(stale.ingest(table, [{"n": 1}]) for table in TABLES))
        await eventually(lambda: stale.field("t0", "code"), 516)

        fresh = await start("fresh", clickhouse=login | {"password": "right"})
        await worked_by(fresh, "fresh")
        for table in TABLES:
            await eventually(lambda table=table: database.column(table), [0, 1])
        await eventually(lambda: stale.field("t0", "state"), "ok")

        await stale.reload(clickhouse={"password": "right"})
        await worked_by(fresh, "fresh", "stale")


async def put_newer(namespace, key):
    message = (f"$KV.sidecar_{namespace.name}.{key}", b'{"version":99,"value":{}}')
    await namespace.jetstream.publish([message], first={}, last={})


async def newer_chunk(namespace, lane):
    await lane.rows.append(Write([bytes([99]) + b"a layout yet to come"], 1, 100))


async def newer_record(namespace, lane):
    await put_newer(namespace, f"lane.{lane.id}.cursor")


async def newer_stream(namespace, lane):
    config = (await lane.rows.refresh()).config
    await namespace.jetstream.update(config | {"metadata": config["metadata"] | {"version": "99"}})


@pytest.mark.parametrize("write", [newer_chunk, newer_record, newer_stream])
async def test_unknown_format_holds_its_lane_alone(start, database, write):
    """What a newer release stored is left as it is, its lease is given up, and every status says why."""
    await database.create("t")
    await database.create("other")
    door = await start("door", "ingest")
    await door.ingest("t", [{"n": 1}])
    namespace = door.app.context.namespace
    await write(namespace, lane := namespace.lane(LaneKey("default", Table(database.name, "t"))))
    hand = await start("hand")

    async def verdict(sidecar):
        status = await sidecar.status("t")
        return status["state"], "newer release" in (status["remedy"] or ""), status["worker"]

    await eventually(lambda: verdict(hand), ("backoff", True, None))
    assert "format version 99" in await hand.field("t", "last_error")
    await eventually(lambda: verdict(door), ("backoff", True, None))
    await door.ingest("other", [{"n": 2}], wait=True)
    assert await database.column("other") == [2]
    assert lane.rows.info.state.first_seq == lane.rows.origin + 1
    assert hand.app.context.ready


async def test_newer_member_stops_nobody(start, database):
    """The heartbeat of a release that we cannot read stops neither a start nor delivery."""
    await database.create("t")
    sidecar = await start("a")
    await put_newer(sidecar.app.context.namespace, "member.newer")
    await sidecar.restart()
    await sidecar.ingest("t", [{"n": 1}], wait=True)
    assert await database.column("t") == [1]


@pytest.mark.parametrize("role", ["all", "ingest"])
async def test_another_clickhouse_is_refused(start, database, proxy, role):
    """A sidecar pointed elsewhere than those that are running is refused, with a remedy that works."""
    await start("first", role)
    with pytest.raises(UserError, match=f'clickhouse.moved_from = "{database.url}"'):
        await start("astray", clickhouse={"url": proxy.url})
    await start("moved", clickhouse={"url": proxy.url, "moved_from": database.url})


async def test_held_rows_keep_their_clickhouse(start, database, proxy):
    """Another ClickHouse is refused at reload and at start while rows are held, and taken once none are."""
    await database.create("t")
    await database.break_table("t")
    sidecar = await start("a")
    await sidecar.ingest("t", [{"n": 1}])
    assert (await sidecar.reload(clickhouse={"url": proxy.url})).status == 422
    with pytest.raises(UserError, match="moved_from"):
        await sidecar.restart(clickhouse={"url": proxy.url})

    await database.heal("t")
    await sidecar.start(clickhouse={"url": database.url})
    await sidecar.ingest("t", [{"n": 2}], wait=True)
    await sidecar.restart(clickhouse={"url": proxy.url})
    await sidecar.ingest("t", [{"n": 3}], wait=True)
    assert await database.column("t") == [1, 2, 3]


async def test_two_clickhouses_at_once(start, proxy):
    """Of two sidecars that start at the same moment with different ClickHouses, one is refused."""
    both = await asyncio.gather(start("a"), start("b", clickhouse={"url": proxy.url}), return_exceptions=True)
    assert sorted(isinstance(outcome, UserError) for outcome in both) == [False, True]
