"""A sidecar of several processes is still one sidecar."""

import asyncio
import contextlib
import itertools
import os
import signal

import aiohttp
import pytest

from sidecar.testing import eventually
from tests.e2e.process import is_gone


async def workers_of(sidecar, count):
    """The ids of the workers that have begun to listen, once there have been `count`."""
    await eventually(lambda: len(sidecar.events("a worker is taking inserts")) >= count)
    return [event["pid"] for event in sidecar.events("a worker is taking inserts")]


@contextlib.contextmanager
def frozen(pid):
    """New connections then all go to the other process."""
    os.kill(pid, signal.SIGSTOP)
    try:
        yield
    finally:
        os.kill(pid, signal.SIGCONT)


async def post(sidecar, path, body, headers=None):
    """On a connection of its own."""
    async with aiohttp.request("POST", sidecar.url + path, data=body, headers=headers) as reply:
        return reply.status, await reply.text()


@pytest.fixture
async def sidecar(start_process, database):
    await database.create("t")
    return await start_process(server={"workers": 2, "max_body": "1MiB", "intake_memory": "2MiB"})


async def test_status_shows_a_table_that_only_a_worker_has_refused(sidecar):
    await workers_of(sidecar, 1)
    with frozen(sidecar.pid):
        assert (await post(sidecar, "/v1/ingest?table=t", '{"n": "x"}'))[0] == 400
    [table] = (await sidecar.ops("GET", "status")).json["unbuffered_tables"]
    assert table["condition"] == "rejecting"


async def test_one_sidecar_to_its_operator_and_clients(sidecar, database):
    """Keys, metrics, status, memory, sessions and reloads hold for whichever process a request reaches."""
    (worker,), path, key = await workers_of(sidecar, 1), "/v1/ingest?table=t", {"Idempotency-Key": "k"}
    for other in (sidecar.pid, worker):
        with frozen(other):
            assert (await post(sidecar, path, '{"n": 1}', key))[0] == 200
            assert (await post(sidecar, path, '{"n": 2}'))[0] == 200
            assert (await post(sidecar, path, '{"n": "x"}'))[0] == 400
    await eventually(lambda: database.column("t"), [1, 2, 2])
    assert await sidecar.metric("sidecar_rows_accepted_total", {}) == 4
    assert await sidecar.metric("sidecar_rows_deduplicated_total", {}) == 1
    assert await sidecar.field("t", "refused_total") == 2

    with frozen(sidecar.pid):  # an upload that stalls in the worker holds memory
        _, upload = await asyncio.open_connection(*sidecar.url.removeprefix("http://").split(":"))
        head = f"POST {path} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 1000000\r\n\r\n"
        upload.write(head.encode() + b" " * 990_000)
        await post(sidecar, "/ping", "")

    async def large():
        with frozen(worker):
            return (await post(sidecar, path, " " * 900_000 + "{"))[0]

    await eventually(large, 503)
    upload.close()
    await eventually(large, 400)

    session = f"/?session_id=s&database={database.name}"
    await post(sidecar, session, "INSERT INTO t VALUES (3)")
    with frozen(sidecar.pid):
        assert (await post(sidecar, session, "INSERT INTO t VALUES (3)"))[0] == 200
    async with aiohttp.ClientSession() as client:
        with frozen(worker):  # the connection stays with the main process
            await (await client.get(f"{sidecar.url}/ping")).read()
        made = await client.post(sidecar.url + session, data="CREATE TEMPORARY TABLE t (n UInt8)")
        assert made.status == 200
    # A statement on `t` would wait for the frozen process to deliver these.
    assert (await sidecar.ops("POST", "flush", table="t")).json["flushed"]
    with frozen(sidecar.pid):
        await post(sidecar, session, "INSERT INTO t VALUES (4)")
        assert await post(sidecar, session, "SELECT n FROM t") == (200, "4\n")

    sidecar.configure(tenants={"default": {"keys": ["a-new-key"]}})
    assert (await sidecar.ops("POST", "reload")).json["adopted"]
    with frozen(sidecar.pid):
        assert (await post(sidecar, path, '{"n": 5}'))[0] == 401


async def test_workers_die_and_stop_without_losing_a_row(sidecar, database):
    """One that is killed is replaced, and its counts stay. None outlives the main process."""
    numbers, taken = itertools.count(), []

    async def write():
        while sidecar.running:
            with contextlib.suppress(aiohttp.ClientError):
                if (await post(sidecar, "/v1/ingest?table=t", f'{{"n": {(n := next(numbers))}}}'))[0] == 200:
                    taken.append(n)

    async def flowing():
        before = len(taken)
        await eventually(lambda: len(taken) > before + 30)

    (first,), writers = await workers_of(sidecar, 1), [asyncio.create_task(write()) for _ in range(4)]
    with frozen(sidecar.pid):
        await flowing()
    counted = await sidecar.metric("sidecar_rows_accepted_total", {})
    sidecar.config.write_text("a file that is refused, which a new worker must not read")
    os.kill(first, signal.SIGKILL)
    _, second = await workers_of(sidecar, 2)
    assert await sidecar.metric("sidecar_rows_accepted_total", {}) >= counted > 25
    await flowing()
    assert await sidecar.terminate() == 0 and is_gone(second)
    await asyncio.gather(*writers)
    stored = await database.column("t")
    assert set(taken) <= set(stored) and len(stored) == len(set(stored))

    await sidecar.start()
    *_, third = await workers_of(sidecar, 3)
    await sidecar.kill()
    await eventually(lambda: is_gone(third))
