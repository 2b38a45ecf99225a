import asyncio
import datetime
import sys

import psutil
import pytest

from sidecar.jetstream.api import STREAM_FULL
from sidecar.jetstream.errors import Conflict, Full, NoAnswer, Refused, UnknownFormat
from sidecar.lanes import writer as writing
from sidecar.lanes.stream import Pool
from sidecar.lanes.writer import Writer
from sidecar.tasks import cancel
from sidecar.testing import eventually
from tests.lanes.support import (
    SETTINGS,
    KiB,
    MiB,
    OwnNats,
    chunk,
    contents,
    delete_stream,
    flip,
    folder_of,
    joined,
    key,
    noise,
    set_budget,
)

SIZES = pytest.mark.parametrize("size", [100, 2 * MiB + 1], ids=["one message", "three messages"])


@pytest.fixture
def lane(namespace):
    return namespace.lane(key())


@pytest.fixture
def writer(namespace, lane):
    return Writer(namespace, lane)


async def test_writes_read_back_in_order(lane, writer):
    """Small and large writes come back whole, across pages, and their rows are counted without a read."""
    sent = [noise(size, size) for size in (1, 3 * MiB, 10, MiB, 500)]
    receipts = [await writer.append([chunk(data, rows)], SETTINGS) for rows, data in enumerate(sent, 1)]
    found = [stored async for stored in lane.rows.read(0, receipts[-1].last, 64 * KiB)]
    assert [stored.chunk.data() for stored in found] == sent
    assert [(s.first, s.last) for s in found] == [(r.first, r.last) for r in receipts]
    assert await lane.rows.count_rows() == 15


async def test_a_purge_takes_no_more_than_it_was_told(lane, writer):
    """NATS reads a bound of 0, and once read 1, as everything."""
    for data in (b"a", b"b", b"c"):
        await writer.append([chunk(data)], SETTINGS)
    first = lane.rows.origin + 1
    for through, left in ((0, b"abc"), (first, b"bc"), (first, b"bc"), (first + 2, b"")):
        await lane.rows.purge(lane.rows.epoch, through)
        assert b"".join(await contents(lane.rows)) == left


@pytest.mark.parametrize("first", [1, 10**14], ids=["usual", "as release 0.2.0 made it"])
@pytest.mark.parametrize("by", ["hand", "another sidecar"])
async def test_a_stream_deleted_is_made_again(nats_server, namespace, lane, writer, first, by):
    """Writes go on under a new epoch, which a late purge leaves alone even if it was already on its way."""
    config = (await namespace.ensure(key(), SETTINGS)).rows.info.config
    await delete_stream(namespace, lane.rows)
    lane.rows.learn(await namespace.jetstream.create(config | {"first_seq": first}))
    old = await writer.append([chunk(b"old")], SETTINGS)
    if by == "hand":
        await delete_stream(namespace, lane.rows)
        new = await writer.append([chunk(b"new")], SETTINGS)
    else:
        await lane.rows.refresh()
        await lane.rows.destroy()
        async with joined(nats_server, namespace.name) as newcomer:
            new = await Writer(newcomer, newcomer.lane(key())).append([chunk(b"new")], SETTINGS)
    assert new.epoch != old.epoch and new.last < 16**12
    await namespace.jetstream.purge(lane.rows.name, old.last)
    assert await contents(lane.rows) == [b"new"]


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's prlimit")
async def test_a_short_write_costs_an_external_server_no_memory(tmp_path):
    """After a large first sequence, it would list every lower one as lost, before it logs the error."""
    async with OwnNats(tmp_path) as server, joined(server, "n") as namespace:
        rows = (await namespace.ensure(key(), SETTINGS)).rows
        await rows.purge(rows.epoch, (await rows.append(rows.encode(chunk(b"delivered")))).seq)
        process = psutil.Process(server.pid)
        process.rlimit(psutil.RLIMIT_DATA, (1024 * MiB, 1024 * MiB))
        process.rlimit(psutil.RLIMIT_FSIZE, (4 * KiB, 4 * KiB))
        writing = asyncio.create_task(rows.append(rows.encode(chunk(noise(20 * KiB)))))
        await eventually(lambda: "file too large" in (tmp_path / "nats.log").read_text())
        await cancel(writing)
        assert process.memory_info().rss < 100 * MiB


@pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's count of the bytes read")
async def test_a_purge_does_not_read_the_backlog(tmp_path):
    """With a subject filter NATS would load every block, and run out of memory after a long outage."""
    async with OwnNats(tmp_path) as server:
        async with joined(server, "n") as namespace:
            writer, data = Writer(namespace, namespace.lane(key())), chunk(noise(MiB // 2))
            receipts = [await writer.append([data], SETTINGS) for _ in range(128)]
        await server.stop()
        await server.start()
        async with joined(server, "n") as namespace:
            before = psutil.Process(server.pid).io_counters().read_chars
            await namespace.lane(key()).rows.purge(receipts[0].epoch, receipts[0].last)
            assert psutil.Process(server.pid).io_counters().read_chars - before < 16 * MiB
            assert await namespace.lane(key()).rows.count_rows() == 127


async def test_writers_that_race_for_room_all_get_it(namespace, lane, writer, monkeypatch):
    """Losing room to another writer is not an outage, so no patience with NATS is spent on it."""
    monkeypatch.setattr(writing, "_AWAY_SECONDS", 0)
    write = [chunk(noise(100 * KiB))]
    await asyncio.gather(*(writer.append(write, SETTINGS) for _ in range(60)))
    assert await lane.rows.count_rows() == 60


async def test_a_message_from_the_future_still_ages(lane, writer):
    """After NATS's clock has stepped back an hour, a batch falls due and idle room is returned on time."""
    await writer.append([chunk(b"a")], SETTINGS)

    async def ages():
        info = await lane.rows.info_with_counts()
        info.ts -= datetime.timedelta(hours=1)
        lane.rows.learn(info)
        return min(info.oldest_seconds, info.idle_seconds) > 0.05

    await eventually(ages)


async def test_a_stream_cut_short(tmp_path):
    """After a power loss has torn a write, the writes before it are read, and later ones too."""
    async with OwnNats(tmp_path) as server:
        async with joined(server, "n") as namespace:
            for data in (b"before", noise(2 * MiB + 100 * KiB)):
                await Writer(namespace, lane := namespace.lane(key())).append([chunk(data)], SETTINGS)
        await server.stop()
        folder = server.store / "jetstream" / "$G" / "streams" / lane.rows.name / "msgs"
        (folder / "index.db").unlink(missing_ok=True)
        block = max(folder.glob("*.blk"), key=lambda path: int(path.stem))
        block.write_bytes(block.read_bytes()[: -50 * KiB])
        await server.start()
        async with joined(server, "n") as namespace:
            await Writer(namespace, lane := namespace.lane(key())).append([chunk(b"after")], SETTINGS)
            assert await contents(lane.rows) == [b"before", b"after"]


async def test_a_large_write_is_all_or_nothing_to_the_byte(namespace):
    """At every limit near its size, a write of several messages is acknowledged and whole, or unread."""
    rows = (await namespace.ensure(key(), SETTINGS)).rows
    await rows.configure(max_bytes=4 * MiB)
    write = rows.encode(chunk(data := noise(MiB)))
    assert len(write.messages) == 2
    await rows.append(write)
    size = (await rows.refresh()).state.bytes
    assert size <= write.size
    outcomes = set()
    for slack in (-100 * KiB, -1, 0, 1, 2):
        await rows.purge(rows.epoch, (await rows.refresh()).state.last_seq)
        await rows.configure(max_bytes=size + slack)
        try:
            await rows.append(write)
            expected = [data]
        except Refused as error:
            assert error.code == STREAM_FULL
            expected = []
        assert await contents(rows) == expected
        outcomes.add(bool(expected))
    assert outcomes == {True, False}


@SIZES
async def test_a_write_can_name_its_place(namespace, size):
    """`after` lets only one of two workers add the same dead letters."""
    rows = (await namespace.ensure(key(), SETTINGS)).rows
    await rows.configure(max_bytes=8 * MiB)
    write = rows.encode(chunk(noise(size)))
    await rows.append(write, after=rows.origin)
    with pytest.raises(Conflict):
        await rows.append(write, after=rows.origin)
    assert len(await contents(rows)) == 1


@SIZES
async def test_a_lost_acknowledgement_repeats_nothing(lane, writer, size):
    """The write is tried again under its id."""
    append, calls = lane.rows.append, []

    async def lossy(*arguments, **options):
        calls.append(None)
        ack = await append(*arguments, **options)
        if len(calls) == 1:
            raise NoAnswer("lost")
        return ack

    lane.rows.append = lossy
    receipt = await writer.append([chunk(noise(size))], SETTINGS)
    assert await contents(lane.rows) == [noise(size)]
    assert (len(calls), receipt.last) == (2, lane.rows.info.state.last_seq)


async def test_a_lost_acknowledgement_on_a_lane_that_it_filled(namespace, lane, writer, monkeypatch):
    """The client must not hear that nothing was stored, or it would send the rows again."""
    monkeypatch.setattr(writing, "_PROOF_SECONDS", 0)
    await set_budget(namespace, 4 * MiB)
    append = lane.rows.append

    async def lossy(*arguments, **options):
        lane.rows.append = append
        await append(*arguments, **options)
        raise NoAnswer("lost")

    lane.rows.append = lossy
    await writer.append([chunk(noise(2 * MiB))], SETTINGS)
    assert await contents(lane.rows) == [noise(2 * MiB)]


async def test_a_hung_lane_is_waited_for_once(namespace, lane, writer, monkeypatch):
    """Once a full lane has failed to deliver in time, later writes are refused without that wait."""
    await set_budget(namespace, MiB)
    write = [chunk(noise(400 * KiB))]
    await writer.append(write, SETTINGS)
    await lane.rows.refresh()
    for patience in (0.01, 3600):
        monkeypatch.setattr(writing, "_PROOF_SECONDS", patience)
        with pytest.raises(Full):
            await asyncio.wait_for(writer.append(write, SETTINGS), 60)


async def test_reads_writes_and_resizes_at_once(namespace, lane, writer):
    """All that a busy lane does at the same time loses nothing and hangs nothing."""
    sent = [noise(MiB if n % 100 == 0 else 50, n) for n in range(600)]
    await namespace.ensure(key(), SETTINGS)
    found, done = [], 0

    async def write(share):
        for data in share:
            await writer.append([chunk(data)], SETTINGS)

    async with asyncio.TaskGroup() as group:
        writers = [group.create_task(write(sent[n::6])) for n in range(6)]
        while True:
            finished = all(task.done() for task in writers)
            async for stored in lane.rows.read(done, (await lane.rows.refresh()).state.last_seq):
                found.append(stored.chunk.data())
                done = stored.last
            await lane.rows.purge(lane.rows.epoch, done)
            await namespace.budget("default", Pool.QUEUE).trim(lane.rows, delivering=True, now=True)
            if finished:
                break
    assert sorted(found) == sorted(sent)


async def test_a_newer_stream_is_left_alone(namespace):
    """A stream that a later release made is neither read nor resized."""
    rows = (await namespace.ensure(key(), SETTINGS)).rows
    config = rows.info.config
    await namespace.jetstream.update(config | {"metadata": config["metadata"] | {"version": "2"}})
    with pytest.raises(UnknownFormat, match="newer release"):
        await rows.configure(max_bytes=KiB)


@pytest.mark.parametrize("bad", [0, 3, 9])
async def test_a_message_that_fails_its_checksum_is_a_gap_of_one(tmp_path, bad):
    """After a clean stop it is found only when it is read. What follows it can be read and purged."""
    sent, gaps = [noise(KiB, seed) for seed in range(10)], []

    async def on_gap(start, stop):
        gaps.append((start - rows.origin - 1, stop - start))

    async with OwnNats(tmp_path) as server:
        async with joined(server, "n") as namespace:
            for data in sent:
                last = (await Writer(namespace, namespace.lane(key())).append([chunk(data)], SETTINGS)).last
        await server.stop()
        (block,) = [p for p in folder_of(tmp_path, "-t").glob("msgs/*.blk") if sent[bad] in p.read_bytes()]
        flip(block, block.read_bytes().index(sent[bad]))
        await server.start()
        async with joined(server, "n") as namespace:
            await (rows := namespace.lane(key()).rows).refresh()
            found = [stored.chunk.data() async for stored in rows.read(0, last, on_gap=on_gap)]
            assert (found, gaps) == (sent[:bad] + sent[bad + 1 :], [(bad, 1)])
            await rows.purge(rows.epoch, last - 1)
            await Writer(namespace, namespace.lane(key())).append([chunk(b"more")], SETTINGS)
            assert (await contents(rows))[-1] == b"more"
