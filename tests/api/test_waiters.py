"""A client that gives up waiting for delivery, and sends the same body again, makes no copies."""

import asyncio
from urllib.parse import urlsplit

import pytest

from sidecar.api import waiters
from sidecar.testing import eventually

TARGETS = ["/?query=INSERT+INTO+{}.t+FORMAT+JSONEachRow&wait_for_async_insert=1", "/v1/ingest/{}.t?wait=true"]


@pytest.fixture
async def sidecar(start_sidecar, database):
    await database.create("t", deduplicates=False)
    sidecar = await start_sidecar()
    await sidecar.ops("POST", "pause", table="t")
    return sidecar


async def post(sidecar, target, n):
    reader, writer = await asyncio.open_connection("127.0.0.1", urlsplit(sidecar.url).port)
    head = f"POST {target} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Length: 7\r\n\r\n"
    writer.write(b'%s{"n":%d}' % (head.encode(), n))
    return reader, writer


async def stored(sidecar, rows, in_hand):
    await eventually(lambda: sidecar.app.context.in_hand, in_hand)
    await eventually(lambda: sidecar.metric("sidecar_rows_accepted_total"), rows)


async def answered(reader, writer):
    reply = await reader.read()
    writer.close()
    assert reply.startswith(b"HTTP/1.1 200"), reply
    return b"Idempotent-Replayed" in reply


@pytest.mark.parametrize("target", TARGETS)
async def test_only_a_retry_after_a_hang_up_is_the_same_request(sidecar, database, target, monkeypatch):
    """Equal bodies from clients that are still waiting, or that were answered, are each stored."""
    monkeypatch.setattr(waiters, "_HALF_CLOSE_SECONDS", 0)
    target = target.format(database.name)
    _, writer = await post(sidecar, target, 1)
    await stored(sidecar, 1, in_hand=1)
    writer.close()
    await writer.wait_closed()
    retry = await post(sidecar, target, 1)
    await stored(sidecar, 1, in_hand=2)
    another = await post(sidecar, target, 1)
    await stored(sidecar, 2, in_hand=3)
    await sidecar.ops("POST", "resume", table="t")
    assert sorted([await answered(*retry), await answered(*another)]) == [False, True]
    assert not await answered(*await post(sidecar, target, 1))
    assert await database.column("t") == [1, 1, 1]


async def test_a_client_that_only_closes_its_sending_side_has_not_hung_up(sidecar, database, monkeypatch):
    """As `nc` does. Each of its equal bodies is stored and answered."""
    monkeypatch.setattr(waiters, "_HALF_CLOSE_SECONDS", 60)
    clients = []
    for count in (1, 2):
        clients.append(await post(sidecar, TARGETS[0].format(database.name), 1))
        clients[-1][1].write_eof()
        await stored(sidecar, count, in_hand=count)
    await sidecar.ops("POST", "resume", table="t")
    assert [await answered(*client) for client in clients] == [False, False]
    assert await database.column("t") == [1, 1]
