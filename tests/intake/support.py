"""What the tests of intake share."""

import asyncio
import itertools
import logging
import random
from contextlib import asynccontextmanager

import pytest
import structlog
from yarl import URL

from sidecar import logs
from sidecar.intake import tables
from sidecar.settings.types import LogSettings
from sidecar.testing import eventually

PADDED = "n UInt64, pad String"


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """On a slow machine, ClickHouse must not be given up on while it describes a table."""
    monkeypatch.setattr(tables, "_PATIENCE_SECONDS", 60)


def numbered(numbers, pad=0):
    """Rows that keep about `pad` bytes each when compressed."""
    return [{"n": n, "pad": random.Random(n).randbytes(pad).hex()} if pad else {"n": n} for n in numbers]


async def fill(sidecar, table, start=0, *, rows=100, pad=100, **options):
    """Posts numbered rows until the table is refused. Returns the first number not taken, and the refusal."""
    for at in itertools.count(start, rows):
        reply = await sidecar.post(table, numbered(range(at, at + rows), pad), **options)
        if reply.status != 200:
            assert reply.status == 503, reply.body
            return at, reply
    raise AssertionError


async def insist(sidecar, table, rows, **options):
    """Retries a 503, as a client does."""

    async def taken():
        reply = await sidecar.post(table, rows, **options)
        assert reply.status in (200, 503), reply.body
        return reply.status == 200

    await eventually(taken)


@asynccontextmanager
async def logging_as(style):
    """Logs as `sidecar serve` does at its most talkative, and puts the old configuration back."""
    before, handlers = structlog.get_config(), logging.root.handlers[:]
    logs.configure(LogSettings("debug", style))
    try:
        yield
    finally:
        structlog.configure(**before)
        logging.root.handlers[:] = handlers
        logging.getLogger("aiohttp.server").disabled = False


class Upload:
    """A request whose bytes the test sends when it likes."""

    def __init__(self, reader, writer):
        self.reader, self.writer = reader, writer

    @classmethod
    async def begin(cls, sidecar, table, *headers, body=b""):
        url = URL(sidecar.url)
        upload = cls(*await asyncio.open_connection(url.host, url.port))
        lines = [f"POST /v1/ingest/{table} HTTP/1.1", "Host: localhost", *headers, "", ""]
        upload.writer.write("\r\n".join(lines).encode() + body)
        return upload

    async def answer(self):
        head = (await self.reader.readuntil(b"\r\n\r\n")).decode().lower()
        length = int(head.partition("content-length:")[2].split()[0])
        body = await self.reader.readexactly(length)
        self.writer.close()
        return int(head.split()[1]), body.decode()
