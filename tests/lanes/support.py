"""What the tests of the queue share."""

import os
import random
import secrets
import signal
import struct
from contextlib import asynccontextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from sidecar.embedded.nats import _find_binary
from sidecar.formats.compression import compress
from sidecar.lanes.chunk import Chunk, Header
from sidecar.lanes.members import Member
from sidecar.lanes.namespace import Namespace
from sidecar.lanes.stream import Pool
from sidecar.model import LaneKey, Shape, Table
from sidecar.settings.load import Source
from sidecar.settings.types import QueueSettings
from sidecar.testing import eventually
from sidecar.testing.ports import Port
from tests.servers import Process

KiB, MiB = 2**10, 2**20
SETTINGS = QueueSettings()
NO_LOGIN = {"user": "", "password": ""}
_RECORD_HEAD = struct.Struct("<IQQH")
"""A record's length, its sequence, its time and the length of its subject."""
_HAS_HEADERS = 1 << 31


def key(name="t"):
    return LaneKey("default", Table("db", name))


def noise(size, seed=0):
    """Bytes that do not compress."""
    return random.Random(seed).randbytes(size)


def chunk(data, rows=1):
    return Chunk(Header(shape=Shape(), rows=rows, size=len(data), at=0), compress(data))


async def contents(stream):
    info = await stream.refresh()
    return [stored.chunk.data() async for stored in stream.read(0, info.state.last_seq)]


async def set_budget(namespace, size):
    await namespace.budget("default", Pool.QUEUE).ledger.update(lambda ledger: replace(ledger, budget=size))


def joined(server, name, **options):
    """A new member of the namespace `name`."""
    login = {"user": server.user, "password": server.password}
    return joined_to({"url": server.url, "namespace": name, **login}, **options)


@asynccontextmanager
async def joined_to(nats, *, budget=256 * MiB, disk=None):
    """The same, for a sidecar's `[nats]`."""
    settings = (
        Source(None, environment={}, overrides={"nats": nats, "clickhouse": {"url": "http://unused"}})
        .load()
        .nats
    )
    namespace = Namespace(settings, Member(secrets.token_hex(4), "test"), disk)
    await namespace.connection.connect()
    try:
        await namespace.state.create()
        await set_budget(namespace, budget)
        yield namespace
    finally:
        await namespace.connection.close()


async def delete_stream(namespace, stream):
    await namespace.connection.request(f"$JS.API.STREAM.DELETE.{stream.name}", b"")


async def limit_bucket(namespace, size):
    bucket = await namespace.jetstream.info(f"KV_sidecar_{namespace.name}")
    await namespace.jetstream.update(bucket.config | {"max_bytes": size})


def folder_of(store, slug, *, dead=False):
    """Of the one stream under `store` whose name holds `slug`."""
    (folder,) = [path for path in store.rglob(f"streams/*{slug}_*") if path.name.endswith("_dead") == dead]
    return folder


class BlockRecord(NamedTuple):
    """A message in one of NATS's files."""

    block: Path
    start: int
    length: int
    subject: bytes


def records_in(folder):
    """A stream's messages, found by their lengths. A search for bytes could match a time or a checksum."""
    for block in sorted(folder.glob("msgs/*.blk")):
        data, start = block.read_bytes(), 0
        while start < len(data):
            length, _, _, subject_length = _RECORD_HEAD.unpack_from(data, start)
            length &= ~_HAS_HEADERS
            subject_start = start + _RECORD_HEAD.size
            yield BlockRecord(block, start, length, data[subject_start : subject_start + subject_length])
            start += length


def flip(file, offset, bit=0):
    """As a disk does it: the file's time stays."""
    data, before = bytearray(file.read_bytes()), file.stat()
    data[offset] ^= 1 << bit
    file.write_bytes(data)
    os.utime(file, ns=(before.st_atime_ns, before.st_mtime_ns))


class OwnNats:
    """A nats-server as an operator would run it, with these lines of configuration."""

    user = password = ""

    def __init__(self, directory, config="", *, jetstream="", binary=""):
        self.store = directory / "store"
        self._directory = directory
        self._binary = binary or _find_binary(os.environ.get("SIDECAR_TEST_NATS_BINARY", ""))
        self._port = Port()
        store = "" if jetstream is None else f'jetstream {{ store_dir: "{self.store}"\n{jetstream} }}'
        (directory / "nats.conf").write_text(f"host: 127.0.0.1\n{store}\n{config}\n")

    @property
    def url(self):
        return f"nats://{self._port.address}"

    @property
    def pid(self):
        return self._process.pid

    async def start(self):
        log = self._directory / "nats.log"
        log.write_text("")
        arguments = ["--config", self._directory / "nats.conf", "--port", self._port.number]
        self._process = Process([self._binary, *arguments], log)
        await eventually(lambda: "Server is ready" in log.read_text())

    async def stop(self):
        self._process.signal(signal.SIGTERM)
        await self._process.wait()

    async def __aenter__(self):
        await self.start()
        return self

    async def __aexit__(self, *exception):
        await self._process.kill()
