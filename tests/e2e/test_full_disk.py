"""A sidecar on embedded NATS whose disk fills."""

import itertools
import random
import sys

import psutil
import pytest

from sidecar.testing import eventually
from tests.disks import cap_memory, fill, small_disk

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="needs Linux's tmpfs and prlimit")

AS_RELEASE_0_2 = """
from sidecar.cli import main
from sidecar.lanes.stream import Stream

async def large(stream):
    return 10**14

Stream._first_sequence = large
main()
"""


class Writer:
    """Keeps the numbers of the rows that were acknowledged, and of those that may have been stored."""

    def __init__(self, sidecar, database):
        self.sidecar, self.database = sidecar, database
        self.numbers, self.stored, self.in_doubt = itertools.count(), set(), set()

    async def post(self):
        number = next(self.numbers)
        reply = await self.sidecar.post("t", [{"n": number, "s": random.Random(number).randbytes(30_000)}])
        if reply.status == 200:
            self.stored.add(number)
        elif reply.json["maybe_stored"]:
            self.in_doubt.add(number)
        return reply

    async def is_taken(self):
        return (await self.post()).status == 200

    async def all_have_landed_once(self):
        landed = [row["n"] for row in await self.database.query("SELECT n FROM t")]
        return len(landed) == len(set(landed)) and self.stored <= set(landed) <= self.stored | self.in_doubt


@pytest.fixture
def disk(tmp_path_factory):
    with small_disk(tmp_path_factory.mktemp("disk"), "64m") as folder:
        yield folder


@pytest.mark.parametrize("workers", [1, 2])
async def test_a_full_disk_is_named_and_costs_no_restart(database, disk, start_process, workers):
    """Rows that wait are delivered while any room is left, and inserts resume when there is enough."""
    await database.create("t", "n UInt64, s String")
    sidecar = await start_process(server={"data_dir": str(disk / "data"), "workers": workers})
    cap_memory(sidecar.pid)
    writer, nats = Writer(sidecar, database), sidecar.nats_pid
    assert await writer.is_taken()
    await eventually(writer.all_have_landed_once)
    await sidecar.ops("POST", "pause", table="t")
    assert await writer.is_taken()

    for leave in (8 * 2**20, 0):
        filler = fill(disk, leave)
        reply = await writer.post()
        assert reply.status == 503 and str(disk) in reply.json["error"] and not reply.json["maybe_stored"]
        health = (await sidecar.ops("GET", "status")).json["health"]
        assert health["level"] == "error" and str(disk) in health["summary"]
        if leave:
            await sidecar.ops("POST", "resume", table="t")
            await eventually(writer.all_have_landed_once)

    async def is_unready():
        return await sidecar.probe() == 503

    await eventually(is_unready)
    assert any(event["level"] == "error" for event in sidecar.events(str(disk)))
    filler.unlink()
    await eventually(writer.is_taken)
    await eventually(writer.all_have_landed_once)
    assert sidecar.nats_pid == nats


async def test_a_start_on_a_full_disk_waits_for_room(database, disk, start_process):
    await database.create("t", "n UInt64, s String")
    sidecar = await start_process(server={"data_dir": str(disk / "data")}, batch={"max_wait": "1h"})
    writer = Writer(sidecar, database)
    assert await writer.is_taken()
    await sidecar.kill()

    filler = fill(disk)
    await sidecar.start(ready=False, batch={"max_wait": "20ms"})
    cap_memory(sidecar.pid)
    assert str(disk) in (await writer.post()).json["error"]
    assert str(disk) in (await sidecar.ops("GET", "status")).json["error"]
    filler.unlink()
    await eventually(writer.is_taken)
    await eventually(writer.all_have_landed_once)


async def test_a_short_write_to_a_stream_of_an_earlier_release(database, start_process):
    """As a quota does it, with no sign beforehand. NATS's memory runs away, so NATS is replaced."""
    await database.create("t", "n UInt64, s String")
    sidecar = await start_process(launcher=("-c", AS_RELEASE_0_2))
    cap_memory(sidecar.pid)
    writer = Writer(sidecar, database)
    assert await writer.is_taken()
    await eventually(writer.all_have_landed_once)
    await sidecar.ops("POST", "flush", table="t")

    psutil.Process(sidecar.nats_pid).rlimit(psutil.RLIMIT_FSIZE, (20_000, 20_000))
    await eventually(writer.is_taken)
    await eventually(writer.all_have_landed_once)
    (event,) = sidecar.events("memory ran away")
    assert event["memory"].endswith("MiB") and event["directory"].startswith(str(sidecar.directory))
