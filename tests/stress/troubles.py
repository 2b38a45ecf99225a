"""What can be wrong with a table, and the load that makes it costly for the others."""

import asyncio
import collections
import contextlib
import functools
import io
import random
from collections.abc import Callable
from typing import NamedTuple

import msgspec

COLUMNS = "n UInt64, s String, v Array(Float32), bad UInt8, CONSTRAINT good CHECK bad = 0"
MB = 10**6
_FLOOD_CLIENTS = 24
_sending = collections.defaultdict(asyncio.Lock)


@functools.cache
def body(megabytes, *, bad_rows=False, floats=0):
    """Rows of 1 KB that compress to a half, or with this many floats each."""
    dice, encoder = random.Random(1), msgspec.json.Encoder()
    vector = [round(dice.random(), 6) for _ in range(floats)]
    count = int(megabytes * MB) // (1040 + 9 * floats)
    return encoder.encode_lines(
        {"n": n, "s": dice.randbytes(500).hex(), "v": vector, "bad": int(bad_rows and n % 100 == 99)}
        for n in range(count)
    )


async def send_once(data, sidecar, table, has_begun):
    """One such body at a time, by a client that obeys `Retry-After`."""
    database = sidecar.settings["clickhouse"]["database"]
    insert = {"query": f"INSERT INTO {database}.{table} FORMAT JSONEachRow"}
    async with _sending[sidecar]:
        while True:
            reply = await sidecar.request("POST", sidecar.url, params=insert, data=io.BytesIO(data()))
            if reply.status != 503:
                break
            await asyncio.sleep(1)
    assert reply.status == 200, (table, reply.status, reply.body)
    has_begun()


async def flood(sidecar, table, has_begun):
    """Many clients with bodies of 2 MB. It has begun when one is refused."""

    async def client():
        while True:
            with contextlib.suppress(OSError):  # a refusal can come before the upload's end
                if (await sidecar.post(table, body(2))).status == 200:
                    continue
            has_begun()
            await asyncio.sleep(5)

    async with _sending[sidecar]:  # the large bodies go first, since a flood leaves no room for them
        pass
    await asyncio.gather(*(client() for _ in range(_FLOOD_CLIENTS)))


async def stall_uploads(sidecar, table, has_begun):
    """Bodies of 2 MB that lack their last byte."""
    data, writers = body(2), []
    head = f"POST /v1/ingest/{table} HTTP/1.1\r\nHost: localhost\r\nContent-Length: {len(data)}\r\n\r\n"
    await send_once(functools.partial(body, 0.01), sidecar, table, lambda: None)  # so that it has a lane
    try:
        for _ in range(_FLOOD_CLIENTS):
            _, writer = await asyncio.open_connection(*sidecar.url.removeprefix("http://").split(":"))
            writers.append(writer)
            writer.write(head.encode() + data[:-1])
        has_begun()
        await asyncio.Event().wait()
    finally:
        for writer in writers:
            writer.transport.abort()


class Trouble(NamedTuple):
    load: Callable
    """Takes the sidecar, the table, and what to call once the trouble is in force."""
    settings: dict = {}  # noqa: RUF012
    """The table's own."""


def _once(megabytes, **options):
    return functools.partial(send_once, functools.partial(body, megabytes, **options))


TROUBLES = {
    "bad_rows": Trouble(_once(30, bad_rows=True)),
    "inserts_hang": Trouble(_once(30)),
    "inserts_hang_with_dedupe": Trouble(_once(30), {"dedupe": {"key": "n"}}),
    "wide_rows_for_a_plugin": Trouble(_once(10, floats=768), {"plugins": ["plain"]}),
    "hook_hangs": Trouble(flood, {"plugins": ["plain"]}),
    "async_hook_hangs": Trouble(flood, {"plugins": ["async"]}),
    "hook_is_slow": Trouble(flood, {"plugins": ["plain"]}),
    "uploads_stall": Trouble(stall_uploads),
}
"""A table's name begins with that of its trouble, by which the plugins and the proxy know what to do."""
