import asyncio
import json
import random

import pytest
from msgspec.structs import replace

from sidecar.jetstream.errors import Conflict, Full, Refused, TooLarge, UnknownFormat
from sidecar.jetstream.state import BusyRecord, State, decode
from sidecar.lanes import members as membership
from sidecar.lanes.budget import Ledger
from sidecar.lanes.lane import Signal
from sidecar.lanes.members import Member, worker_for
from sidecar.lanes.records import Cursor, Orders
from sidecar.lanes.stream import identify
from sidecar.model import LaneKey, Table
from sidecar.testing import eventually
from tests.lanes.support import SETTINGS, KiB, MiB, OwnNats, joined, key, limit_bucket, noise


@pytest.fixture
async def other(nats_server, namespace):
    async with joined(nats_server, namespace.name) as member:
        yield member


async def test_compare_and_set(namespace, other):
    """A stale write is refused, and updates from two sidecars at once all count."""
    ours, theirs = namespace.lane(key()).orders, other.lane(key()).orders
    await ours.write(Orders(nudges=1), 0)
    with pytest.raises(Conflict):
        await theirs.write(Orders(), 0)
    await asyncio.gather(*(r.update(lambda o: replace(o, nudges=o.nudges + 1)) for r in [ours, theirs] * 15))
    assert (await ours.load()).nudges == 31


async def test_changes_of_a_busy_record_share_writes(namespace, other):
    """Each gets its own outcome. One that fails or is cancelled costs no other, nor does another sidecar."""
    ours, theirs = (BusyRecord(member.state, "busy", Ledger()) for member in (namespace, other))

    def grant(number):
        def change(ledger):
            if number == 7:
                raise Full("no room for 7")
            return replace(ledger, grants=ledger.grants | {str(number): number})

        return change

    tasks = [asyncio.create_task((ours, theirs)[n % 2].update(grant(n))) for n in range(100)]
    await asyncio.sleep(0)
    tasks[0].cancel()  # it is the one that writes for the rest
    _, *outcomes = await asyncio.gather(*tasks, return_exceptions=True)
    assert isinstance(outcomes.pop(6), Full)
    granted = [n for n in range(1, 100) if n != 7]
    assert [ledger.grants[str(n)] for n, ledger in zip(granted, outcomes, strict=True)] == granted
    ledger, writes = await ours.read()
    assert sorted(ledger.grants.values()) == granted and writes <= 4


async def test_large_records(namespace):
    """A large record is packed; one that NATS would hang up on is refused, and the connection lives."""
    with pytest.raises(TooLarge, match="max_payload"):
        await namespace.state.put("a", noise(9 * MiB))
    await namespace.state.put("a", "text" * 3 * MiB)
    assert (await namespace.state.get("a", str))[0] == "text" * 3 * MiB


async def test_a_scan_reads_every_page(namespace):
    """Keys beyond one read's bytes are found too."""
    for n in range(8):
        await namespace.state.put(f"many.{n}", noise(MiB // 2, n))
    assert [item.subject for item in await namespace.state.scan("many.*")] == [f"many.{n}" for n in range(8)]


async def test_a_record_can_be_deleted(namespace):
    """Its room is freed and it can be made anew. A deletion of an older revision spares a newer one."""
    record = namespace.lane(key()).orders
    first = await record.write(Orders(nudges=1), 0)
    await record.write(Orders(nudges=2), first)
    await record.delete(first)
    assert record.value.nudges == 2
    await record.delete()
    assert (record.value, await namespace.state.scan("lane.>")) == (Orders(), [])
    await record.write(Orders(nudges=3), 0)


async def test_a_crash_brings_back_no_older_value_of_a_deleted_record(tmp_path):
    """A retired lane's older cursor would report a loss, and its older orders a pause."""
    async with OwnNats(tmp_path) as server, joined(server, "n") as namespace:
        record = namespace.lane(key()).orders
        await record.write(Orders(nudges=1), await record.write(Orders(paused=True), 0))
        await record.delete()
        await namespace.state.put("later", 1)
    async with OwnNats(tmp_path) as server, joined(server, "n") as namespace:
        assert await namespace.lane(key()).orders.load() in (Orders(), Orders(nudges=1))


async def test_nothing_crowds_out_the_cursors(namespace):
    """Caches stop first and are given up first; then the other optional records. No old cache value stays."""
    state = namespace.state
    await limit_bucket(namespace, 400 * KiB)

    async def fill(prefix):
        tries = (state.put(f"{prefix}.{n}", noise(9 * KiB, n)) for n in range(60))
        outcomes = await asyncio.gather(*tries, return_exceptions=True)
        assert all(isinstance(found, int | Refused) for found in outcomes)
        return sum(len(item.data) for item in await state.scan(f"{prefix}.*")) // KiB

    assert 80 < await fill("catalog") <= 100
    with pytest.raises(Refused):
        await state.put("catalog.0", noise(30 * KiB))
    assert await state.get("catalog.0", bytes) == (None, 0)
    assert 180 < await fill("plugin") <= 200
    assert await state.scan("catalog.*") == []
    assert await fill("lane") > 180
    with pytest.raises(Refused, match=r"KV bucket.*raise its limit"):
        await state.put("lane.x", noise(30 * KiB))


async def test_a_bucket_that_an_earlier_release_filled_is_cleared(namespace):
    """Its catalog records give way to a cursor."""
    await limit_bucket(namespace, 64 * KiB)
    with pytest.raises(Refused):
        for n in range(1000):
            message = (f"$KV.sidecar_{namespace.name}.catalog.{n}", bytes(KiB))
            await namespace.jetstream.publish([message], first={}, last={})
    assert await namespace.state.put("lane.x.cursor", noise(4 * KiB))


@pytest.mark.parametrize(
    ("tenant", "database", "table"),
    [("default", "db", "t"), ("team-a", "my_db", "page_views_2"), ("team_a", "db", "T")],
)
async def test_a_lane_is_known_by_its_streams_name(namespace, tenant, database, table):
    """That is all that NATS gives of a stream whose server has just gone. A wrong guess is never taken."""
    lane = namespace.lane(LaneKey(tenant, Table(database, table)))
    assert identify(namespace.name, lane.rows.name, {}) == lane.key
    assert identify(namespace.name, lane.dead.name, {"tenant": "wrong"}) == lane.key
    assert identify(namespace.name, namespace.lane(key("a b")).rows.name, {}) is None


def test_a_newer_record_is_not_guessed_at():
    """Its version is looked at before its fields."""
    with pytest.raises(UnknownFormat, match="version 3"):
        decode(b'{"version":3,"value":[]}', Orders)


@pytest.mark.parametrize(
    ("search", "attempt"),
    [
        ({}, ((2, 5), (7, 20))),
        ({"window": 4}, ((2, 5), (7, 8))),
        ({"suspects": 6, "stride": 4}, ((2, 4),)),
        ({"singles": [9, 12]}, ((9, 10),)),
    ],
)
def test_a_search_of_an_earlier_version_keeps_its_attempt(search, attempt):
    """Those rows may be in the table under a token that is made from their numbers."""
    intent = {"last": 9, "digest": "d", "size": 1, "search": {"rows": [[2, 5], [7, 20]], **search}}
    cursor = decode(json.dumps({"version": 2, "value": {"intent": intent}}).encode(), Cursor)
    assert (cursor.intent.search.rows, cursor.intent.search.attempt) == (((2, 5), (7, 20)), attempt)


@pytest.mark.parametrize("how", ["released", "left", "silent", "silent, and the clock stepped back"])
async def test_a_lease_has_one_holder(namespace, other, how, monkeypatch):
    """It changes hands only when its holder lets go, leaves, or stops beating."""
    ours, theirs = namespace.lane(key()).lease, other.lane(key()).lease
    await namespace.members.beat()
    await other.members.beat()
    assert await namespace.members.acquire(ours)
    await other.members.release(theirs)
    assert not await other.members.acquire(theirs)
    if how == "released":
        await namespace.members.release(ours)
    elif how == "left":
        await namespace.members.leave()
    elif how != "silent":  # NATS will keep this heartbeat for an hour
        monkeypatch.setattr(membership, "TTL_SECONDS", 1)
        await namespace.state.put(f"member.{namespace.members.me.id}", namespace.members.me, ttl=3600)
    else:
        await namespace.state.put(f"member.{namespace.members.me.id}", namespace.members.me, ttl=1)
    await eventually(lambda: other.members.acquire(theirs))
    await other.members.beat()
    assert how == "released" or list(other.members.alive) == [other.members.me.id]
    assert not await namespace.members.acquire(ours)


async def test_a_race_for_a_lease_has_one_winner(namespace, other):
    """Both see it free, and only one gets it."""
    for member in (namespace, other):
        await member.members.beat()
    for name in "abcde":
        tries = (member.members.acquire(member.lane(key(name)).lease) for member in (namespace, other))
        assert sorted(await asyncio.gather(*tries)) == [False, True]


def test_lanes_are_spread_and_move_little():
    """Only the lanes of a member that goes change hands, and only to members that can work them."""
    members = [Member(name, tenants=("t",)) for name in "abc"]
    unfit = [Member("idle"), Member("refused", tenants=("t",), unable=("t",))]
    before = {lane: worker_for(members + unfit, "t", lane).id for lane in map(str, range(300))}
    assert set(before.values()) == set("abc")
    assert all(worker_for(members[1:], "t", lane).id == was for lane, was in before.items() if was != "a")
    assert worker_for(unfit, "t", "1").id == "refused"


async def test_news_reaches_the_other_sidecar(namespace, other):
    """A refresh finds its lanes and orders, and a signal reaches the worker."""
    lane, heard = await namespace.ensure(key("ü.*>"), SETTINGS), []
    await lane.orders.update(lambda orders: Orders(paused=True))
    await other.refresh_lanes()
    (found,) = other.existing()
    assert (found.key, found.orders.value.paused) == (lane.key, True)
    found.listeners.append(heard.append)
    carrier = asyncio.create_task(namespace.carry_signals())
    namespace.signal(lane, Signal.HURRY)
    await eventually(lambda: heard, [Signal.HURRY])
    carrier.cancel()


async def test_a_scan_has_all_that_the_leader_has(namespace, monkeypatch):
    """Here every read from a replica lacks some keys, as those of a damaged one do."""
    for n in range(200):
        await namespace.state.put(f"{'many' if n % 7 else 'other'}.{n}", n)
    whole, read, generator = await namespace.state.scan("many.*"), namespace.jetstream.read, random.Random(1)

    async def damaged(*arguments):
        return [item for item in await read(*arguments) if generator.random() < share]

    monkeypatch.setattr(namespace.jetstream, "read", damaged)
    for share in (0, 0.1, 0.5, 0.9):
        found = await State(namespace.jetstream, namespace.name, replicas=3).scan("many.*", whole[4].seq)
        assert [item[:3] for item in found] == [item[:3] for item in whole[5:]], share
