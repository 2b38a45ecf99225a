"""Passing through, against a scripted server: the engine cannot be made to stall or hang up on cue."""

import asyncio
import gzip
import random
from urllib.parse import urlsplit

import pytest

from sidecar.testing import eventually
from tests.api.protocol.support import fate, send
from tests.servers import closed_port

CHUNKED = b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n\r\n"
UPLOAD = b"POST /?database=d&query=INSERT+INTO+FUNCTION+null()+FORMAT+CSV HTTP/1.1\r\nHost: x\r\n"


class Wire:
    """A sidecar whose ClickHouse is the test itself."""

    def __init__(self):
        self.writers = []
        self.accepted = asyncio.Queue()

    async def accept(self):
        """The head of the next request, and its connection."""
        reader, writer = await self.accepted.get()
        self.writers.append(writer)
        return await reader.readuntil(b"\r\n\r\n"), reader, writer

    async def connect(self, start):
        reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(self.sidecar.url).port)
        self.writers.append(writer)
        writer.write(start)
        return reader, writer


@pytest.fixture
async def wire(start_sidecar):
    wire = Wire()
    server = await asyncio.start_server(lambda *pair: wire.accepted.put_nowait(pair), "127.0.0.1", 0)
    wire.sidecar = await start_sidecar(
        clickhouse={"url": f"http://127.0.0.1:{server.sockets[0].getsockname()[1]}", "sleeps": True}
    )
    yield wire
    server.close()
    for writer in wire.writers:
        writer.transport.abort()


async def test_bytes_and_headers_are_unchanged(wire):
    """On any path, in both directions; no login is added, and no redirect is followed."""
    target, body = "/play/a%2Fb?x=%FF+%20&x=2", gzip.compress(b"SELECT 1")
    lines = [
        b"Content-Encoding: gzip",
        b"X-Mine: caf\xc3\xa9",
        b"X-Mine: 2",
        b"Content-Length: %d" % len(body),
    ]
    client, _ = await wire.connect(
        b"\r\n".join([f"POST {target} HTTP/1.1\r\nHost: x".encode(), *lines, b"", body])
    )
    head, reader, writer = await wire.accept()
    first, _host, *rest = head.strip().split(b"\r\n")
    rest.remove(b"X-Forwarded-Host: x")
    assert (first.split()[1].decode(), rest, await reader.readexactly(len(body))) == (target, lines, body)
    progress = [b'X-ClickHouse-Progress: {"read_rows":"%d"}' % n for n in range(500)]
    sent = [b"Location: /elsewhere", *progress, lines[0], lines[-1]]
    writer.write(b"\r\n".join([b"HTTP/1.1 302 Found", *sent, b"", body]))
    status, *heard = (await client.readuntil(b"\r\n\r\n")).split(b"\r\n")
    assert (status, heard[: len(sent)], await client.readexactly(len(body))) == (
        b"HTTP/1.1 302 Found",
        sent,
        body,
    )
    assert (await wire.sidecar.request("GET", f"{wire.sidecar.url}/v1/nothing")).status == 404


async def test_both_directions_stream(wire):
    """Each side gets the other's first bytes before the last have been sent."""
    client, uploading = await wire.connect(UPLOAD + b"Transfer-Encoding: chunked\r\n\r\n5\r\nfirst\r\n")
    _, reader, writer = await wire.accept()
    await reader.readuntil(b"first")
    uploading.write(b"4\r\nlast\r\n0\r\n\r\n")
    await reader.readuntil(b"last\r\n0\r\n\r\n")
    writer.write(CHUNKED + b"3\r\none\r\n")
    await client.readuntil(b"one")
    writer.write(b"3\r\ntwo\r\n0\r\n\r\n")
    await client.readuntil(b"two\r\n0\r\n\r\n")


@pytest.mark.parametrize("direction", ["up", "down"])
async def test_a_side_that_does_not_read_holds_the_other_back(wire, direction):
    """So what the sidecar holds is bounded, whatever the size."""
    size, piece = 256 << 20, bytes(1 << 20)
    _, uploading = await wire.connect(
        UPLOAD + b"Content-Length: %d\r\n\r\n1" % (size if direction == "up" else 1)
    )
    _, _, answering = await wire.accept()
    if direction == "down":
        answering.write(b"HTTP/1.1 200 OK\r\nContent-Length: %d\r\n\r\n" % size)
    writer = uploading if direction == "up" else answering
    with pytest.raises(TimeoutError):
        for _ in range(128):
            writer.write(piece)
            await asyncio.wait_for(writer.drain(), 0.3)


@pytest.mark.parametrize(
    "framing", [b"Content-Length: 99\r\n\r\n1\n", b"Transfer-Encoding: chunked\r\n\r\n2\r\n1\n\r\n"]
)
async def test_a_cut_upload_stays_cut(wire, framing):
    """ClickHouse sees the connection end, and no last chunk that would make it commit the rows so far."""
    _, uploading = await wire.connect(UPLOAD + framing)
    head, reader, _ = await wire.accept()
    start, _, body = framing.partition(b"\r\n\r\n")
    assert start in head and await reader.readexactly(len(body)) == body
    uploading.close()
    assert await reader.read() == b""


async def test_a_cut_upload_is_not_buffered(start_sidecar, database):
    """Not even the whole rows that it began with."""
    await database.create("t")
    wire = Wire()
    wire.sidecar = await start_sidecar()
    query = f"INSERT+INTO+{database.name}.t+FORMAT+CSV"
    start = f"POST /?query={query} HTTP/1.1\r\nHost: x\r\nContent-Length: 9\r\n\r\n1\n"
    client, uploading = await wire.connect(start.encode())
    uploading.write_eof()
    assert b"cut off" in await client.read()
    uploading.close()
    assert (await wire.sidecar.metric("sidecar_rows_accepted_total"), await database.count("t")) == (0, 0)


async def test_a_cut_reply_stays_cut(wire):
    """The client gets the error that ClickHouse wrote last, and no last chunk."""
    client, _ = await wire.connect(b"GET /?query=SELECT+x HTTP/1.1\r\nHost: x\r\n\r\n")
    _, _, writer = await wire.accept()
    writer.write(CHUNKED + b"9\r\nCode: 241\r\n")
    writer.close()
    assert (await client.read()).endswith(b"Code: 241\r\n")


async def test_a_lost_reply_is_not_retried(wire):
    """The request may have been carried out, and the client is told so by a 502."""
    asking = asyncio.create_task(send(wire.sidecar, "INSERT INTO t SELECT 1"))
    _, _, writer = await wire.accept()
    writer.close()
    reply = await asking
    assert (reply.status, fate(reply), wire.accepted.empty()) == (502, 210, True)


async def test_a_client_that_leaves_ends_its_query(wire):
    """We set no timeout, so nothing else would."""
    _, asking = await wire.connect(b"GET /?query=SELECT+x HTTP/1.1\r\nHost: x\r\n\r\n")
    _, reader, _ = await wire.accept()
    asking.close()
    assert await reader.read() == b""
    await eventually(lambda: wire.sidecar.app.context.in_hand, 0)


async def test_an_unreachable_replica_is_skipped(start_sidecar, database):
    """With the body whole, though some of it had been read."""
    await database.create("t", "s String")
    text = random.Random(0).randbytes(500_000).hex()
    with closed_port() as nowhere:
        urls = [f"http://{nowhere}", database.url]
        sidecar = await start_sidecar(clickhouse={"url": urls}, server={"max_body": "100KiB"})
        assert fate(await send(sidecar, "INSERT INTO t FORMAT TSV", text.encode())) == "passed"
    assert await database.column("t", "s") == [text]


async def test_a_slow_upload_is_passed_on(start_sidecar, database):
    """It streams to ClickHouse once server.body_timeout is over, and is not refused."""
    await database.create("t")
    sidecar = await start_sidecar(server={"body_timeout": "100ms"})

    async def rows():
        yield b"1\n"
        await eventually(lambda: sidecar.metric("sidecar_passthrough_requests_total", {"reason": "slow"}))
        yield b"2\n"

    assert fate(await send(sidecar, "INSERT INTO t FORMAT TSV", rows())) == "passed"
    assert await database.column("t") == [1, 2]
