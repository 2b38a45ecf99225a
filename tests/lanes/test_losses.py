"""A whole sidecar, whose NATS has lost rows."""

import asyncio
import os
import shutil

import pytest
from structlog.testing import capture_logs

from sidecar.jetstream.errors import Conflict
from sidecar.lanes import cursor as cursors
from sidecar.lanes.audit import write_checkpoint
from sidecar.lanes.cursor import CursorOwner
from sidecar.testing import eventually
from tests.delivery.support import CHECKED, drained, lane_of, lines, numbers_in, order
from tests.lanes.support import NO_LOGIN, delete_stream, flip, folder_of, records_in

SIZES = [1, 2, 4, 8, 16, 32]
"""The rows of each write, so that a sum tells which writes are meant."""


@pytest.fixture(autouse=True)
def no_second_look(monkeypatch):
    monkeypatch.setattr(cursors, "_SECOND_LOOK_SECONDS", 0)


async def fill(sidecar, database):
    """A lane that has delivered a row, and is now paused with writes of `SIZES` waiting."""
    await database.create("t")
    await sidecar.ingest("t", [{"n": 0}], wait=True)
    await order(sidecar, "pause", table="t")
    for size in SIZES:
        await sidecar.ingest("t", [{"n": size}] * size)
    return lane_of(sidecar, "t")


async def loss_of(sidecar):
    status = await eventually(lambda: _with_loss(sidecar))
    return status["lost_rows_total"], status["loss"]


async def _with_loss(sidecar):
    tables = (await sidecar.ops("GET", "status")).json["tables"]
    return next((table for table in tables if table["loss"]), None)


@pytest.mark.parametrize("checkpointed", [True, False], ids=["checkpointed", "not checkpointed"])
@pytest.mark.parametrize(
    "gone", [[0], [2, 4], [5], range(6)], ids=["the first", "two in the middle", "the last", "all"]
)
async def test_a_gap_is_counted_once_and_passed(start_sidecar, database, gone, checkpointed, monkeypatch):
    """In rows if they were checkpointed, and else in writes. The rest is delivered, and so are later rows."""
    monkeypatch.setattr("sidecar.lanes.audit._CHECKPOINT_SECONDS", 3600)
    lane = await fill(sidecar := await start_sidecar(), database)
    if checkpointed:
        await write_checkpoint(lane)
    await lane.rows.delete([lane.cursor.value.seq + 1 + number for number in gone])
    with capture_logs() as logs:
        await order(sidecar, "resume", table="t")
        await sidecar.ingest("t", [{"n": 100}], wait=True)
    lost = sum(SIZES[number] for number in gone)
    assert await database.count("t") == 2 + sum(SIZES) - lost
    rows, words = await loss_of(sidecar)
    assert rows == (lost if checkpointed else 0)
    assert (f"{lost} in all" if checkpointed else f"up to {len(gone)} writes") in words
    assert [entry["loss"] for entry in logs if entry["log_level"] == "error"] == [words]


async def test_a_loss_shows_until_it_is_acknowledged(start_sidecar, database):
    """Through a restart, in status and metrics. The count stays for good, and a new loss shows again."""
    lane = await fill(sidecar := await start_sidecar(), database)
    assert (await sidecar.ops("POST", "acknowledge", table="t")).status == 400
    await write_checkpoint(lane)
    await lane.rows.delete([lane.cursor.value.seq + 3])
    await order(sidecar, "resume", table="t")
    await drained(sidecar, "t")
    await sidecar.restart()

    async def shown():
        figures = [await sidecar.metric(f"sidecar_{name}", {}) for name in ("lane_loss", "lost_rows")]
        return await sidecar.field("t", "state"), *figures

    assert await shown() == ("lost", 1, 4)
    await order(sidecar, "acknowledge", table="t")
    assert await shown() == ("ok", 0, 4)
    await delete_stream(sidecar.app.context.namespace, lane.rows)
    await sidecar.ingest("t", [{"n": 1}], wait=True)
    assert await shown() == ("lost", 1, 4)
    assert "how many is not known" in await sidecar.field("t", "last_error")


def write_of_16_rows(folder):
    (record,) = [record for record in records_in(folder) if record.subject.endswith(b".16")]
    return record


def flip_a_bit(folder):
    record = write_of_16_rows(folder)
    flip(record.block, record.start + record.length - 20)  # in the rows, which precede a checksum of 8 bytes


def cut_between_records(folder):
    record = write_of_16_rows(folder)
    os.truncate(record.block, record.start)
    (folder / "msgs" / "index.db").unlink()


@pytest.mark.parametrize(
    ("damage", "lost", "words"),
    [
        (flip_a_bit, 16, "16 in all"),
        (cut_between_records, 48, "at least 48"),
        (shutil.rmtree, 63, "at least 63"),
    ],
)
async def test_embedded_damage_is_counted(start_sidecar, database, tmp_path, damage, lost, words):
    """By the checkpoint of the last stop, even if the stream has left no trace."""
    sidecar = await start_sidecar(nats=NO_LOGIN | {"url": ""}, server={"data_dir": str(tmp_path)})
    await fill(sidecar, database)
    await sidecar.stop()
    damage(folder_of(tmp_path, "-t"))
    await sidecar.start()
    if damage is not flip_a_bit:  # that one is found only when it is read
        await loss_of(sidecar)
    await sidecar.ingest("t", [{"n": 100}])
    await order(sidecar, "resume", table="t")
    await drained(sidecar, "t")
    assert await database.count("t") == 2 + sum(SIZES) - lost
    rows, loss = await loss_of(sidecar)
    assert rows == lost and words in loss and lane_of(sidecar, "t").cursor.value.lost.events == 1


async def test_a_cut_is_seen_after_new_rows_have_covered_it(start_sidecar, database, tmp_path, monkeypatch):
    """The stream is then as long as before and has no gap."""
    sidecar = await start_sidecar(nats=NO_LOGIN | {"url": ""}, server={"data_dir": str(tmp_path)})
    await fill(sidecar, database)
    await sidecar.stop()
    cut_between_records(folder_of(tmp_path, "-t"))
    covered, load = asyncio.Event(), CursorOwner.load

    async def late(owner):
        await covered.wait()
        await load(owner)

    monkeypatch.setattr(CursorOwner, "load", late)
    await sidecar.start()
    for _ in range(3):
        await sidecar.ingest("t", [{"n": 100}] * 5)
    covered.set()
    assert (await loss_of(sidecar))[0] == 48


async def test_an_empty_lane_with_no_config_has_lost_nothing(start_sidecar, database, tmp_path):
    """The repair gives it a new epoch, which is not taken for a stream that was deleted."""
    await database.create("t")
    sidecar = await start_sidecar(nats=NO_LOGIN | {"url": ""}, server={"data_dir": str(tmp_path)})
    await sidecar.ingest("t", [{"n": 1}], wait=True)
    await drained(sidecar, "t")
    await sidecar.stop()
    (folder_of(tmp_path, "-t") / "meta.inf").unlink()
    await sidecar.start()
    await sidecar.ingest("t", [{"n": 2}], wait=True)
    assert (await database.column("t"), await sidecar.field("t", "state")) == ([1, 2], "ok")


async def test_a_stale_cursor_is_no_loss(start_sidecar, database):
    """A worker wakes from a freeze, and another has delivered and purged all that it was about to read."""
    lane = await fill(sidecar := await start_sidecar(), database)
    await write_checkpoint(lane)
    await (frozen := CursorOwner(lane)).load()
    await order(sidecar, "resume", table="t")
    await drained(sidecar, "t")
    after = frozen.value.seq
    with capture_logs() as logs:
        with pytest.raises(Conflict):
            await anext(lane.rows.read(after, after + len(SIZES), on_gap=frozen.on_gap))
        for step in (frozen.reconcile, frozen.batch_changed):
            with pytest.raises(Conflict):
                await step()
    assert (logs, await sidecar.field("t", "state")) == ([], "ok")


@pytest.mark.parametrize("gone", [[0], [2], [3], None], ids=["first", "middle", "last", "the stream"])
async def test_lost_dead_letters_are_counted(start_sidecar, database, gone):
    """Exactly, and apart from those that were purged on purpose."""
    await database.create("t", CHECKED)
    lane = lane_of(sidecar := await start_sidecar(), "t")
    writes = [range(size, 2 * size) for size in SIZES[:4]]
    for numbers in writes:
        await sidecar.ingest("t", lines([0, *numbers], unparsable=numbers), wait=True)
    purged = [letter["id"] for letter in await sidecar.dead_letters() if numbers_in([letter])[0] in writes[1]]
    await order(sidecar, "dlq/purge", table="t", id=purged)
    await eventually(lambda: lane.dead.count_rows(), 13)
    assert await sidecar.field("t", "state") == "ok"
    if gone:
        await lane.dead.delete([lane.dead.origin + 1 + number for number in gone])
    else:
        await delete_stream(sidecar.app.context.namespace, lane.dead)
    await sidecar.restart()
    left = [n for number in {0, 2, 3} - {*(gone or range(4))} for n in writes[number]]
    assert (await loss_of(sidecar))[0] == 13 - len(left)
    assert numbers_in(await sidecar.dead_letters()) == sorted(left)
    assert await sidecar.field("t", "dead_letters") == len(left)
