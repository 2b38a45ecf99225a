"""Speaks ClickHouse's protocol by hand."""

import base64
import gzip
import io
import struct
import zlib

import lz4.block
import lz4.frame
from clickhouse_cityhash.cityhash import CityHash128

from sidecar.formats.compression import compress
from sidecar.testing import eventually

JSON = "INSERT INTO t FORMAT JSONEachRow"
HOLD = {"max_wait": "1h"}
"""As `batch`, it leaves rows in their lane until something asks for them."""
ENCODERS = {"gzip": gzip.compress, "deflate": zlib.compress, "zstd": compress, "lz4": lz4.frame.compress}


async def send(sidecar, query="", body=b"", *, url=None, method="POST", headers=None, **params):
    """To the sidecar, or to `url`. In the test's database, unless `database=None`."""
    params = {"database": sidecar.settings["clickhouse"]["database"], "query": query or None} | params
    return await sidecar.request(
        method,
        f"{url or sidecar.url}/",
        params={name: str(value) for name, value in params.items() if value is not None},
        data=(io.BytesIO(body) if isinstance(body, bytes) else body) if body else None,
        headers=headers,
    )


async def insert(sidecar, n, query=JSON, **options):
    """The fate of one row."""
    return fate(await send(sidecar, query, b'{"n":%d}' % n, **options))


async def run(sidecar, *statements, **options):
    """Sends each statement, which must succeed. Gives the text of the last reply."""
    for statement in statements:
        reply = await send(sidecar, body=statement.encode(), **options)
        assert reply.status == 200, (statement, reply.body)
    return reply.body.decode().strip()


async def backlog(sidecar, table):
    return await sidecar.field(table, "backlog_rows")


def fate(reply):
    """The code of its error, or else the word buffered or passed."""
    if code := reply.headers.get("X-ClickHouse-Exception-Code"):
        assert reply.status != 200 and reply.body.startswith(b"Code: %s. DB::" % code.encode()), reply
        return int(code)
    assert reply.status == 200, reply
    return "buffered" if reply.headers.get("X-Sidecar-Buffered") == "1" else "passed"


async def passed(sidecar, reason):
    return await sidecar.metric("sidecar_passthrough_requests_total", {"reason": reason})


async def lands(database, expected, table="t", expression="n"):
    await eventually(lambda: database.column(table, expression), expected)


def basic(user, password=""):
    return {"Authorization": "Basic " + base64.b64encode(f"{user}:{password}".encode()).decode()}


def in_blocks(body):
    """The framing of `decompress=1`."""
    data = lz4.block.compress(body, store_size=False)
    block = struct.pack("<BII", 0x82, 9 + len(data), len(body)) + data
    return struct.pack("<QQ", *divmod(CityHash128(block), 1 << 64)) + block


async def in_pieces(body, size):
    for start in range(0, len(body), size):
        yield body[start : start + size]
