import asyncio

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.jetstream.disk import Disk
from sidecar.jetstream.errors import DiskFull, Full, TooLarge, TooManyTables
from sidecar.lanes.budget import Ledger, allowed, floor, limit
from sidecar.lanes.records import Orders
from sidecar.lanes.stream import Pool
from sidecar.lanes.writer import Writer
from sidecar.settings.types import QueueSettings
from tests.lanes.support import (
    SETTINGS,
    KiB,
    MiB,
    OwnNats,
    chunk,
    contents,
    delete_stream,
    joined,
    key,
    noise,
    set_budget,
)

budgets = st.integers(MiB, 2**44)
seeded = settings(derandomize=True, deadline=None)


def writer(namespace, name="t"):
    return Writer(namespace, namespace.lane(key(name)))


async def grants(namespace):
    return (await namespace.budget("default", Pool.QUEUE).ledger.load()).grants


async def fill(namespace, name, size):
    """Writes to a paused lane until it is refused. Returns what it took."""
    await namespace.lane(key(name)).orders.update(lambda orders: Orders(paused=True))
    taken = []
    with pytest.raises(Full) as refusal:
        while True:
            await writer(namespace, name).append([chunk(data := noise(size, len(taken)))], SETTINGS)
            taken.append(data)
    return taken, str(refusal.value)


@seeded
@given(budgets, st.lists(st.tuples(st.sampled_from("abcdefghijkl"), st.booleans()), max_size=40))
def test_shares_never_use_up_the_budget(budget, turns):
    """In whatever order lanes take all that they may, some of the budget is left."""
    ledger = Ledger(budget, grants={})
    for lane, delivering in turns:
        ledger.grants[lane] = limit(ledger, lane, delivering=delivering)
        assert sum(ledger.grants.values()) < budget


@seeded
@given(budgets, st.integers(0, 12))
def test_stuck_lanes_leave_the_reserve(budget, stuck):
    """Lanes that do not deliver leave one that does a thirtieth of the budget and more, floors included."""
    ledger = Ledger(budget, grants={})
    for lane in range(stuck):
        ledger.grants[str(lane)] = allowed(ledger, str(lane), delivering=False)
    assert allowed(ledger, "healthy", delivering=True) > budget // 30


@seeded
@given(st.integers(KiB, 2**44), st.integers(0, 2**45), st.integers(0, 2**45))
def test_a_share_depends_only_on_the_others(budget, own, others):
    """A lane's own grant does not count against it, and it always has the floor."""
    most = allowed(Ledger(budget, grants={"a": own, "b": others}), "a", delivering=False)
    assert most == allowed(Ledger(budget, grants={"b": others}), "a", delivering=False) >= floor(budget)


async def test_growth_and_trim(namespace):
    """A lane starts small, grows before the write that needs it, and gives the room back once drained."""
    lane = await namespace.ensure(key(), SETTINGS)
    assert lane.rows.info.max_bytes == 64 * KiB
    receipt = await writer(namespace).append([chunk(noise(3 * MiB))], SETTINGS)
    assert 3 * MiB < lane.rows.info.max_bytes == (await grants(namespace))[lane.id] < 7 * MiB
    await lane.rows.purge(receipt.epoch, receipt.last)
    await namespace.reclaim("default", Pool.QUEUE)
    assert lane.rows.info.max_bytes == (await grants(namespace))[lane.id] == 64 * KiB


async def test_a_stuck_lane_stops_at_its_share(namespace):
    """It holds most of six tenths of the budget, and the refusal names the table and the setting."""
    await set_budget(namespace, MiB)
    taken, refusal = await fill(namespace, "t", 20 * KiB)
    assert 0.55 * MiB < len(taken) * 20 * KiB < 0.6 * MiB
    assert "db.t" in refusal and "queue.max_bytes" in refusal
    assert await contents(namespace.lane(key()).rows) == taken


async def test_a_shrink_deletes_nothing(tmp_path):
    """A lane above its new limit keeps every row, over a restart of NATS too, and counts as what it holds."""
    async with OwnNats(tmp_path) as server:
        async with joined(server, "n", budget=MiB) as namespace:
            taken, _ = await fill(namespace, "t", 20 * KiB)
            await set_budget(namespace, 64 * KiB)
            await namespace.reclaim("default", Pool.QUEUE)
            rows = namespace.lane(key()).rows
            assert rows.info.max_bytes < 64 * KiB < rows.held == (await grants(namespace))[rows.id]
        await server.stop()
        await server.start()
        async with joined(server, "n", budget=64 * KiB) as namespace:
            with pytest.raises(Full):
                await writer(namespace).append([chunk(b"more")], SETTINGS)
            assert await contents(namespace.lane(key()).rows) == taken


async def test_two_sidecars_share_one_ledger(nats_server, namespace):
    """Lanes that grow at once, from two processes, stay within the budget together."""
    async with joined(nats_server, namespace.name, budget=2 * MiB) as other:
        await asyncio.gather(*(fill((namespace, other)[n % 2], f"t{n}", 30 * KiB) for n in range(6)))
        await namespace.refresh_lanes()
    reserved = {lane.id: lane.rows.info.max_bytes for lane in namespace.existing()}
    assert reserved == await grants(namespace)
    assert MiB < sum(reserved.values()) < 2 * MiB


async def test_what_can_never_fit_is_told_apart(namespace):
    """A write over any share is `TooLarge`, so that a client does not retry it for ever."""
    await set_budget(namespace, MiB)
    with pytest.raises(TooLarge, match=r"queue\.max_bytes"):
        await writer(namespace).append([chunk(noise(MiB))], SETTINGS)
    assert await grants(namespace) == {}


async def test_deleted_streams_free_their_place(nats_server, namespace):
    """`max_tables` holds, and a stream that was deleted while no sidecar ran stops counting."""
    one = QueueSettings(max_tables=1)
    lane = await namespace.ensure(key("a"), one)
    with pytest.raises(TooManyTables, match=r"queue\.max_tables"):
        await namespace.ensure(key("b"), one)
    assert list(namespace.lanes) == [key("a")]
    await delete_stream(namespace, lane.rows)
    async with joined(nats_server, namespace.name) as later:
        for _ in range(2):
            assert lane.id in await grants(later)
            await later.refresh_lanes()
            await later.release_unused_grants("default", Pool.QUEUE)
        assert (await later.ensure(key("b"), one)).rows.info


async def test_the_stores_own_limit(tmp_path):
    """When NATS has less room than the budget, the refusal says so, and no grant is left over."""
    async with (
        OwnNats(tmp_path, jetstream="max_file_store: 68MB") as server,
        joined(server, "n") as namespace,
    ):
        taken, refusal = await fill(namespace, "t", 200 * KiB)
        assert "JetStream storage limit" in refusal
        with pytest.raises(Full, match="JetStream storage limit"):
            await writer(namespace, "new").append([chunk(noise(5 * MiB))], SETTINGS)
        rows = namespace.lane(key()).rows
        assert await contents(rows) == taken != []
        assert await grants(namespace) == {rows.id: rows.info.max_bytes}


async def test_a_nearly_full_disk_is_kept_for_lanes_that_deliver(nats_server, tmp_path):
    """And its very end for their cursors."""
    disk = Disk(tmp_path)
    disk.free = lambda: 100 * MiB
    async with joined(nats_server, "test_small_disk", disk=disk) as namespace:
        await namespace.lane(key("paused")).orders.write(Orders(paused=True), 0)
        with pytest.raises(Full, match=r"server\.data_dir"):
            await writer(namespace, "paused").append([chunk(noise(MiB))], SETTINGS)
        await writer(namespace).append([chunk(noise(MiB))], SETTINGS)

        disk.free = lambda: 10 * MiB
        with pytest.raises(DiskFull, match=str(tmp_path)):
            await writer(namespace).append([chunk(b"row")], SETTINGS)
        await namespace.lane(key()).orders.write(Orders(paused=True), 0)


async def test_a_slow_stream_delays_no_other(namespace):
    """While one lane's resize hangs, another grows."""
    slow = await namespace.ensure(key("slow"), SETTINGS)
    slow.rows.refresh = asyncio.Event().wait  # as a stream without a leader does not answer
    hung = asyncio.create_task(writer(namespace, "slow").append([chunk(noise(MiB))], SETTINGS))
    await asyncio.sleep(0)
    await writer(namespace).append([chunk(noise(MiB))], SETTINGS)
    assert hung.cancel()


async def test_loans_leave_half_of_the_last_tenth(namespace):
    """However many lanes borrow all that they can."""
    await set_budget(namespace, 64 * MiB)
    budget = namespace.budget("default", Pool.QUEUE)
    lanes = [await namespace.ensure(key(f"t{n}"), SETTINGS) for n in range(40)]
    for lane in lanes:
        await budget.lend(lane.rows, 64 * MiB, SETTINGS)
    assert 64 * MiB * 0.9 < sum((await grants(namespace)).values()) <= 64 * MiB * 0.95


async def test_a_smaller_loan_does_not_undo_another_sidecars(nats_server, namespace):
    await set_budget(namespace, 64 * MiB)
    async with joined(nats_server, namespace.name) as other:
        lanes = [await member.ensure(key(), SETTINGS) for member in (namespace, other)]
        for member, lane, size in zip((namespace, other), lanes, (4 * MiB, MiB), strict=True):
            await member.budget("default", Pool.QUEUE).ledger.load()
            await member.budget("default", Pool.QUEUE).lend(lane.rows, size, SETTINGS)
    assert (await lanes[0].rows.refresh()).max_bytes == 4 * MiB
