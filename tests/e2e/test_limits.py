"""Memory and disk, measured on a real process."""

import asyncio
import base64
import contextlib
import itertools
import random
import shutil
import sys

import pytest

from sidecar.testing import eventually
from tests.disks import small_disk

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc and mounts a tmpfs")

MiB = 1 << 20
SMALL = {"max_body": "4MiB", "intake_memory": "8MiB", "delivery_memory": "8MiB"}
GROWTH = 64 * MiB
"""Allowances count bytes as they came, and a body is also held parsed and compressed for a moment."""
_NOISE = base64.b64encode(random.Random(1).randbytes(MiB * 3 // 4))


def noise(n, size=MiB):
    """A row that compresses to no less than three quarters."""
    return b'{"n":%d,"s":"%s"}\n' % (n, _NOISE[:size])


async def test_memory_under_a_backlog(start_process, database):
    """Memory stays bounded while a backlog of over twelve times the allowances is taken and delivered."""
    await database.create("kept")
    await database.query("CREATE TABLE t (n UInt64, s String) ENGINE = Null")
    await database.query("CREATE MATERIALIZED VIEW keeper TO kept AS SELECT n FROM t")
    sidecar = await start_process(server=SMALL)
    await sidecar.ingest("t", [{"n": 0}], wait=True)
    before = sidecar.peak_rss
    await sidecar.ops("POST", "pause", table="t")
    for n in range(1, 140):
        await sidecar.ingest("t", noise(n))
    assert await sidecar.field("t", "backlog_bytes") > 100 * MiB

    await sidecar.ops("POST", "resume", table="t")
    await eventually(lambda: database.column("kept"), list(range(140)), timeout=120)
    assert sidecar.peak_rss - before < GROWTH


async def test_memory_under_slow_clients(start_process, database):
    """Hundreds of uploads that stall near their end take bounded memory, and once gone they hold none."""
    await database.create("t", "n UInt64, s String")
    sidecar = await start_process(server=SMALL)
    await sidecar.ingest("t", [{"n": 0}], wait=True)
    before, body = sidecar.peak_rss, noise(1)
    head = b"POST /v1/ingest/t HTTP/1.1\r\nHost: localhost\r\nContent-Length: %d\r\n\r\n" % len(body)

    async def stall():
        _, writer = await asyncio.open_connection(*sidecar.url.removeprefix("http://").split(":"))
        writer.write(head + body[:-1])
        return writer

    writers = await asyncio.gather(*(stall() for _ in range(400)))
    for _ in range(20):  # each is a turn of its loop, in which it reads all that it is willing to
        assert await sidecar.probe("livez") == 200
    grown = sidecar.peak_rss - before
    for writer in writers:
        writer.transport.abort()
    assert grown < GROWTH + len(writers) * 128 * 1024

    await eventually(lambda: status_of(sidecar.post("t", noise(2), wait=True)), 200)
    assert await database.column("t") == [0, 2]


async def status_of(request):
    return (await request).status


@pytest.fixture
def disk(tmp_path):
    """A little larger than what the sidecar keeps free."""
    (folder := tmp_path / "disk").mkdir()
    with small_disk(folder, "144m"):
        yield folder


async def fill_until_refused(sidecar, numbers):
    """Returns the numbers of the rows that got a 200, and the first refusal."""
    stored = []
    for n in numbers:
        reply = await sidecar.post("t", noise(n, 256 << 10))
        if reply.status != 200:
            return stored, reply
        stored.append(n)
    raise AssertionError("it never refused")


async def test_backlog_fills_the_disk(disk, start_process, database):
    """A backlog that outgrows the disk gets 503s that name it, and drains unaided once its table heals."""
    await database.create("t", "n UInt64, s String")
    sidecar = await start_process(server={"data_dir": str(disk / "data")})
    await database.break_table("t")
    stored, reply = await fill_until_refused(sidecar, range(1000))
    assert reply.status == 503
    assert "server.data_dir" in reply.json["error"]
    assert len(stored) > 10

    await database.heal("t")
    await eventually(lambda: database.column("t"), stored)
    await eventually(lambda: status_of(sidecar.post("t", noise(1000), wait=True)), 200)
    assert await database.column("t") == [*stored, 1000]


async def test_another_file_fills_the_disk(disk, start_process, database):
    """With no byte free it answers 503 and stays alive. Given room it goes on unaided, with nothing lost."""
    await database.create("t", "n UInt64, s String")
    sidecar = await start_process(server={"data_dir": str(disk / "data")})
    await database.break_table("t")
    for n in range(5):
        await sidecar.ingest("t", noise(n, 256 << 10))
    with contextlib.suppress(OSError), (disk / "other").open("wb", buffering=0) as other:
        for block in itertools.repeat(bytes(MiB)):
            other.write(block)
    assert shutil.disk_usage(disk).free < MiB
    stored, reply = await fill_until_refused(sidecar, range(5, 1000))
    assert reply.status == 503
    await database.heal("t")
    assert await sidecar.probe("livez") == 200

    (disk / "other").unlink()
    await eventually(sidecar.probe, 200)
    last = noise(1000)
    await eventually(lambda: status_of(sidecar.post("t", last, headers={"Idempotency-Key": "k"})), 200)
    await eventually(lambda: sidecar.field("t", "backlog_rows"), 0)
    refused = 5 + len(stored)
    in_doubt = [] if "Nothing was stored" in reply.json["error"] else [refused]
    assert await database.column("t") in ([*range(refused), 1000], [*range(refused), *in_doubt, 1000])
