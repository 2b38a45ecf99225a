"""SIGTERM, SIGHUP and kill -9, sent to a real process."""

import asyncio
import random
import signal

import aiohttp
import pytest

from sidecar.testing import eventually
from sidecar.testing.proxy import writes_rows
from tests.e2e.process import is_gone

NEVER = {"max_wait": "1h"}


def rows(numbers):
    return [{"n": n} for n in numbers]


async def test_sigterm_finishes_what_is_in_hand(start_process, database):
    """SIGTERM stops intake, but an upload under way and a wait=true request both get their 200, and land."""
    await database.create("t")
    sidecar = await start_process(batch=NEVER, server={"drain_timeout": "60s"})
    await sidecar.ingest("t", rows([1]))
    reader, writer = await asyncio.open_connection(*sidecar.url.removeprefix("http://").split(":"))
    writer.write(b'POST /v1/ingest/t HTTP/1.1\r\nHost: localhost\r\nContent-Length: 16\r\n\r\n{"n":2}\n')
    waiting = asyncio.create_task(sidecar.ingest("t", rows([4]), wait=True))
    await eventually(lambda: sidecar.metric("sidecar_rows_accepted_total"), 2)

    sidecar.process.signal(signal.SIGTERM)
    await eventually(sidecar.probe, 503)
    assert (await waiting)["accepted"] == 1
    assert (await sidecar.post("t", rows([98]))).status == 503  # on a connection that was open
    with pytest.raises(aiohttp.ClientConnectorError):
        async with aiohttp.request("POST", f"{sidecar.url}/v1/ingest/t", json={"n": 99}):
            pass
    writer.write(b'{"n":3}\n')
    assert await reader.readline() == b"HTTP/1.1 200 OK\r\n"
    writer.close()

    assert await sidecar.process.wait() == 0
    assert await database.column("t") == [1, 2, 3, 4]


async def test_sigterm_with_clickhouse_hung(start_process, database, proxy):
    """A hung ClickHouse cannot hold up a stop. What was not delivered stays stored, and lands once."""
    table = await database.create("t")
    sidecar = await start_process(
        clickhouse={"url": proxy.url, "timeout": "1h"}, server={"wait_timeout": "1h"}
    )
    await sidecar.ingest("t", rows([1]), wait=True)
    proxy.hang(writes_rows)
    waiting = asyncio.create_task(sidecar.post("t", rows([2]), wait=True))
    await eventually(lambda: any(e.status is None and e.query.startswith("INSERT") for e in proxy.requests))
    await sidecar.ingest("t", rows([3]))
    nats = sidecar.nats_pid

    assert await sidecar.terminate() == 0
    assert is_gone(nats)
    reply = await waiting
    assert (reply.status, reply.json["delivered"]) == (202, False)
    assert sidecar.events('"stopped"')[0]["tables_with_rows_stored"] == [table]

    proxy.release()  # so the insert that was cut off is run after all
    await sidecar.start()
    await eventually(lambda: database.column("t"), [1, 2, 3])


async def test_sighup_reloads(start_process):
    """SIGHUP reloads even if no file has changed. Bad settings leave it running on the old ones."""
    sidecar = await start_process()
    sidecar.process.signal(signal.SIGHUP)
    await eventually(lambda: sidecar.events("nothing has changed"))

    sidecar.configure(batch={"max_rows": 7})
    sidecar.process.signal(signal.SIGHUP)
    await eventually(lambda: sidecar.events("batch.max_rows"))

    sidecar.configure(batch={"max_rose": 7})
    sidecar.process.signal(signal.SIGHUP)
    assert (await eventually(lambda: sidecar.events("max_rose")))[0]["level"] == "error"
    assert await sidecar.probe() == 200


async def test_crash_in_the_middle_of_a_resize(start_process, database):
    """NATS replaces a stream's config, then its checksum. A crash between the two loses no row."""
    sidecar = await start_process(batch=NEVER)
    for table in "ab":
        await database.create(table, "n UInt64, s String")
        await sidecar.ingest(table, rows([1]))
    checksums = {path: path.read_bytes() for path in sidecar.directory.glob("data/**/sidecar_*/meta.sum")}
    for table in "ab":
        await sidecar.ingest(table, [{"n": 2, "s": random.Random(1).randbytes(100_000).hex()}])
    nats = sidecar.nats_pid
    await sidecar.kill()
    await eventually(lambda: is_gone(nats))
    assert [path.read_bytes() != old for path, old in checksums.items()] == [True, True]
    for path, old in checksums.items():
        path.write_bytes(old)

    await sidecar.start(batch={"max_wait": "20ms"})
    for table in "ab":
        await eventually(lambda table=table: database.column(table), [1, 2])


async def test_kill_leaves_no_nats_and_loses_nothing(start_process, database):
    """After kill -9 its NATS goes too, and the next start takes the folder and delivers what was held."""
    await database.create("t")
    sidecar = await start_process(batch=NEVER)
    await sidecar.ingest("t", rows(range(100)))
    nats = sidecar.nats_pid
    assert not is_gone(nats)

    await sidecar.kill()
    await eventually(lambda: is_gone(nats))
    assert await database.count("t") == 0

    await sidecar.start(batch={"max_wait": "20ms"})
    await eventually(lambda: database.column("t"), list(range(100)))
