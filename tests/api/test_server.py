"""The ingest port below the routes: its first moments, and the reply that is written by hand."""

import asyncio

import pytest

from sidecar.api import context
from sidecar.plugin import hookimpl
from sidecar.testing import SidecarClient, eventually
from sidecar.testing.ports import Port

ENTRANCES = ["/v1/ingest?table={}", "/?query=INSERT+INTO+{}+FORMAT+JSONEachRow"]


@pytest.mark.parametrize("entrance", ENTRANCES)
async def test_an_insert_during_the_start_waits_for_it(start_sidecar, database, monkeypatch, entrance):
    """An application that writes as soon as the port is open gets a 200, not a 503."""
    monkeypatch.setattr(context, "_OPENING_SECONDS", 60)
    table, port, client = await database.create("t"), Port(), SidecarClient()
    posts, waiting, wait = [], asyncio.Event(), context.Context.wait_for_opening
    monkeypatch.setattr(context.Context, "wait_for_opening", lambda self: waiting.set() or wait(self))

    class Early:
        @hookimpl
        async def setup(self, host):
            url = f"http://{port.address}{entrance.format(table)}"
            posts.append(asyncio.create_task(client.request("POST", url, data=b'{"n":1}')))
            await waiting.wait()

    await start_sidecar(with_plugins={"early": Early}, server={"listen": port.address})
    assert (await posts[0]).status == 200
    await client.close()
    await eventually(lambda: database.column("t"), [1])


@pytest.mark.parametrize("entrance", ENTRANCES)
async def test_large_and_small_requests_may_be_pipelined(start_sidecar, database, entrance):
    """Reading pauses within the large ones, and goes on for every request behind them."""
    table, sidecar = await database.create("t", deduplicates=False), await start_sidecar()
    reader, writer = await asyncio.open_connection("127.0.0.1", int(sidecar.url.rpartition(":")[2]))
    counts = [1, 40_000, 1, 1, 33_000, 100_000, 1]
    for count in counts:
        head = f"POST {entrance.format(table)} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {8 * count}"
        writer.write(f"{head}\r\n\r\n".encode() + b'{"n":1}\n' * count)
    for _ in counts:
        assert b"HTTP/1.1 200 " in await reader.readuntil(b"\r\n\r\n")
    writer.close()
    await eventually(lambda: database.count("t"), sum(counts))


@pytest.mark.parametrize("entrance", ENTRANCES)
async def test_a_client_that_asks_is_told_to_continue(start_sidecar, database, entrance):
    """Otherwise curl would wait a second before each large body."""
    table, sidecar = await database.create("t"), await start_sidecar()
    reader, writer = await asyncio.open_connection("127.0.0.1", int(sidecar.url.rpartition(":")[2]))
    head = f"POST {entrance.format(table)} HTTP/1.1\r\nHost: localhost\r\nContent-Length: 7\r\n"
    writer.write(f"{head}Expect: 100-Continue\r\n\r\n".encode())
    assert await reader.readuntil(b"\r\n\r\n") == b"HTTP/1.1 100 Continue\r\n\r\n"
    writer.write(b'{"n":1}')
    assert (await reader.readline()).startswith(b"HTTP/1.1 200 ")
    writer.close()


@pytest.mark.parametrize("entrance", ENTRANCES)
@pytest.mark.parametrize(
    ("version", "header", "stays"),
    [
        ("1.1", "", True),
        ("1.1", "Connection: close\r\n", False),
        ("1.0", "", False),
        ("1.0", "Connection: keep-alive\r\n", True),
    ],
)
async def test_the_connection_stays_open_as_asked(start_sidecar, database, entrance, version, header, stays):
    """In both versions of HTTP, the reply says whether the connection stays open, and that holds."""
    table, sidecar = await database.create("t", deduplicates=False), await start_sidecar()
    reader, writer = await asyncio.open_connection("127.0.0.1", int(sidecar.url.rpartition(":")[2]))
    head = f"POST {entrance.format(table)} HTTP/{version}\r\nHost: localhost\r\n{header}"
    for _ in range(1 + stays):
        writer.write(head.encode() + b'Content-Length: 7\r\n\r\n{"n":1}')
        reply = (await reader.readuntil(b"\r\n\r\n")).decode()
        assert reply.startswith("HTTP/1.1 200 ") and ("Connection: close" in reply) != stays
        await reader.readexactly(int(reply.partition("Content-Length: ")[2].split()[0]))
    assert stays or await reader.read() == b""
    writer.close()
    await eventually(lambda: database.count("t"), 1 + stays)
