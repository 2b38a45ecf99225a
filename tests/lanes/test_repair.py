"""Embedded NATS, started on damaged files."""

import errno
import os
import random
import shutil

import pytest
from structlog.testing import capture_logs

from sidecar.embedded import repair
from sidecar.embedded.nats import EmbeddedNats
from sidecar.lanes.records import Orders
from sidecar.lanes.stream import Pool
from tests.lanes.support import SETTINGS, KiB, chunk, contents, flip, folder_of, joined, key, noise
from tests.servers import running

WRITES = [noise(KiB, seed) for seed in range(60)]


def embedded(directory):
    return running(EmbeddedNats(directory, binary=os.environ.get("SIDECAR_TEST_NATS_BINARY", "")))


@pytest.fixture(scope="module")
def whole(background, tmp_path_factory):
    """A cleanly stopped store: a paused lane, with `WRITES` in several blocks of each of its streams."""
    directory = tmp_path_factory.mktemp("whole")

    async def fill():
        async with embedded(directory) as server, joined(server, "n") as namespace:
            lane = namespace.lane(key("page_views"))
            await lane.orders.write(Orders(paused=True), 0)
            for stream in (lane.rows, lane.dead):
                await namespace.budget("default", Pool.QUEUE).grow(stream, 0, SETTINGS, delivering=True)
                await stream.configure(max_bytes=256 * KiB)
                for number, data in enumerate(WRITES):  # every other one has headers
                    await stream.append(stream.encode(chunk(data)), write_id=str(number) * (number % 2))

    background(fill())
    return directory


@pytest.fixture
def store(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "nats")


def record_of(folder, rows):
    """The block that holds these rows, and where their record starts and how long it is."""
    (block,) = [path for path in folder.glob("msgs/*.blk") if rows in path.read_bytes()]
    data = block.read_bytes()
    start = data.rindex(b"sidecar.n.", 0, data.index(rows)) - 22
    return block, start, int.from_bytes(data[start : start + 3], "little")


async def reopen(store):
    """What the lane then holds, and the log."""
    with capture_logs() as logs:
        async with embedded(store) as server, joined(server, "n") as namespace:
            await namespace.refresh_lanes()
            (lane,) = namespace.existing()
            assert lane.key == key("page_views") and lane.orders.value.paused
            found = await contents(lane.rows), await contents(lane.dead)
            for stream in (lane.rows, lane.dead):
                await stream.configure(max_bytes=512 * KiB)
                await stream.append(stream.encode(chunk(b"more")))
                assert (await contents(stream))[-1] == b"more"
    return *found, [entry["event"] for entry in logs]


@pytest.mark.parametrize("file", ["meta.inf", "meta.sum", "msgs/index.db"])
@pytest.mark.parametrize("how", ["missing", "empty", "flipped"])
async def test_whole_blocks_lose_nothing(store, file, how):
    """Whatever becomes of the other files of both streams and of the bucket."""
    for path in store.glob(f"jetstream/*/streams/*/{file}"):
        data = path.read_bytes()
        if how == "missing":
            path.unlink()
        elif how == "empty":
            path.write_bytes(b"")
        else:  # in a config, this makes a limit of 1 ns on the age of a message
            flip(path, data.find(b'"max_age":0') + 10)
    rows, dead, log = await reopen(store)
    assert rows == dead == WRITES
    assert sum("rebuilt" in line for line in log) == (3 if "meta" in file else 0)


@pytest.mark.parametrize("crashed", [False, True], ids=["stopped", "crashed"])
async def test_a_flipped_bit_costs_one_message(store, crashed):
    """In any field of a record, in each block. The rest is kept, the log says so, and the original is too."""
    generator, lost = random.Random(crashed), []
    folder = folder_of(store, "page-views")
    # The length, the sequence, the time, the subject's length, the subject, the rows, and the checksum.
    for number, field in zip(range(3, 60, 8), (1, 5, 14, 20, 30, 600, -1, 2), strict=True):
        block, start, length = record_of(folder, WRITES[number])
        flip(block, start + field % length, generator.randrange(8))
        lost.append(WRITES[number])
    if crashed:
        (folder / "msgs" / "index.db").unlink()
    rows, dead, log = await reopen(store)
    assert rows == [data for data in WRITES if data not in lost] and dead == WRITES
    assert sum("was damaged" in line for line in log) == len(list(store.glob("damaged/*"))) > 1


async def test_a_flipped_bit_that_no_checksum_covers_is_put_right(store):
    """NATS would hand out these two messages shifted by a byte."""
    folder = folder_of(store, "page-views")
    block, start, _ = record_of(folder, WRITES[10])
    flip(block, start + 20)  # the subject's length
    block, start, _ = record_of(folder, WRITES[41])
    flip(block, block.read_bytes().index(b"NATS/1.0", start) - 4)  # the headers' length
    assert (await reopen(store))[0] == WRITES


@pytest.mark.parametrize(("size", "says"), [(5001, "was damaged"), (4096, "unfinished")])
async def test_a_cut_block_keeps_its_start_and_the_blocks_after_it(store, size, says):
    """A cut in the newest block that a crash can explain is not called damage."""
    blocks = sorted(folder_of(store, "page-views").glob("msgs/*.blk"))
    for block in (blocks[0], blocks[-1]):
        os.truncate(block, size)
    left = b"".join(block.read_bytes() for block in blocks)
    rows, _, log = await reopen(store)
    assert rows == [data for data in WRITES if data in left] != WRITES
    assert "was damaged" in log[0] and says in log[1]


async def test_a_flipped_bit_in_the_bucket_spares_the_records_after_it(store):
    """The first record is a ledger, which is written again at each start."""
    flip(next(store.glob("jetstream/*/streams/KV_*/msgs/1.blk")), 80)
    rows, _, log = await reopen(store)
    assert rows == WRITES and "was damaged" in log[0]


async def test_a_lane_whose_name_is_lost_is_found_by_its_next_insert(tmp_path):
    """Until then its stream is reported, and afterwards the name is stored again."""
    odd = key("größe")
    async with embedded(tmp_path) as server, joined(server, "n") as namespace:
        rows = (await namespace.ensure(odd, SETTINGS)).rows
        await rows.append(rows.encode(chunk(b"kept")))
    (folder_of(tmp_path, "gr-e") / "meta.inf").write_bytes(b"")
    async with embedded(tmp_path) as server:
        async with joined(server, "n") as namespace:
            await namespace.refresh_lanes()
            assert namespace.unidentified == [rows.name]
            rows = (await namespace.ensure(odd, SETTINGS)).rows
            await rows.update_config(120)
        async with joined(server, "n") as namespace:
            await namespace.refresh_lanes()
            assert [await contents(lane.rows) for lane in namespace.existing()] == [[b"kept"]]


async def test_after_a_crash_only_what_was_being_written_is_checked(store, monkeypatch):
    """That is the bucket, and each stream's newest block."""
    monkeypatch.setattr(repair, "_RECENT_BYTES", 0)
    for index in store.glob("jetstream/*/streams/*/msgs/index.db"):
        index.unlink()
    blocks = [sorted(stream.glob("msgs/*.blk")) for stream in repair.streams(store)]
    assert sum(map(len, blocks)) > 2 * len(blocks)
    assert list(repair.block_groups(store, thorough=False)) == [[each[-1] for each in blocks]]


async def test_damage_that_the_server_meets_first_costs_the_rest_of_one_block(store, monkeypatch):
    """A server that gives up on the stream for that, as 2.12 does, is not let run without it."""
    monkeypatch.setattr(repair, "_RECENT_BYTES", 0)
    folder = folder_of(store, "page-views")
    (folder / "msgs" / "index.db").unlink()
    block, start, _ = record_of(folder, WRITES[3])
    lost = [data for data in WRITES[3:] if data in block.read_bytes()]
    flip(block, start + 600)
    rows, dead, _ = await reopen(store)
    assert rows == [data for data in WRITES if data not in lost] and dead == WRITES


async def test_with_no_room_for_the_check_an_unfinished_write_is_still_removed(store, monkeypatch):
    def no_room(blocks, scratch):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(repair, "copy_blocks", no_room)
    newest = sorted(folder_of(store, "page-views").glob("msgs/*.blk"))[-1]
    newest.write_bytes(newest.read_bytes() + bytes(100))
    rows, _, log = await reopen(store)
    assert rows == WRITES and any("unfinished" in line for line in log)
