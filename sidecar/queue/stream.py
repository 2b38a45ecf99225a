"""One JetStream stream of chunks: a table's waiting rows, or its dead letters."""

import asyncio
import hashlib
import re
import secrets
import zlib
from collections.abc import AsyncGenerator, Sequence
from enum import StrEnum
from typing import NamedTuple

import msgspec

from sidecar.model import LaneKey, Table
from sidecar.queue import chunk as chunks
from sidecar.queue.chunk import Chunk, Stored
from sidecar.queue.errors import TooLarge, UnknownFormat
from sidecar.queue.jetstream import READ_BYTES, Ack, JetStream, StreamInfo

VERSION = "1"

_MESSAGE_BYTES = 1 << 20
_HEADER_ROOM = 512
_MAX_MESSAGES = 1000
"""JetStream's limit on an atomic batch."""


class Pool(StrEnum):
    """A tenant's two budgets, named as in the settings."""

    QUEUE = "queue"
    DEAD_LETTERS = "dead_letters"


class Write(NamedTuple):
    """Chunks as messages, to be stored all or none."""

    messages: list[bytes]
    rows: int
    size: int
    """A little more than it will count against a stream's limit."""


def lane_id(namespace: str, key: LaneKey) -> str:
    """Stands for the tenant and table in names and subjects, so that no user's text has to."""
    return hashlib.blake2b(msgspec.json.encode((namespace, key)), digest_size=8).hexdigest()


def identify(info: StreamInfo) -> tuple[LaneKey, Pool]:
    metadata = info.config["metadata"]
    return LaneKey(metadata["tenant"], Table(metadata["database"], metadata["table"])), Pool(metadata["pool"])


class Stream:
    """Only `purge` and `delete` delete: a full stream refuses, and a lowered limit only refuses more."""

    def __init__(self, jetstream: JetStream, namespace: str, replicas: int, key: LaneKey, pool: Pool) -> None:
        self.key = key
        self.pool = pool
        self.id = lane_id(namespace, key)
        slug = re.sub(r"[^A-Za-z0-9]+", "-", f"{key.tenant} {key.table}")[:64]
        self.name = f"sidecar_{namespace}_{slug}_{self.id}" + ("_dead" if pool is Pool.DEAD_LETTERS else "")
        self.info: StreamInfo | None = None
        """As last seen; None if the stream does not exist."""
        self.epoch = ""
        """Random for each incarnation of the stream, and part of its subject."""
        self.held = 0
        """Its bytes as last seen, and what we have added since."""
        self.resizing = asyncio.Lock()
        """Held from a grant until the stream has it. Per stream, so a slow resize delays no other."""
        self._jetstream = jetstream
        self._base = f"sidecar.{namespace}.{pool}.{self.id}"
        self._replicas = replicas

    @property
    def origin(self) -> int:
        """The sequence before the stream's first message ever."""
        return max(0, int(self.info.config.get("first_seq", 0)) - 1) if self.info else 0

    @property
    def has_taken_rows(self) -> bool:
        return self.info is not None and (self.held > 0 or self.info.state.last_seq > self.origin)

    def learn(self, info: StreamInfo | None) -> None:
        self.info = info
        self.epoch = info.config["metadata"]["epoch"] if info else ""
        self.held = info.state.bytes if info else 0

    async def refresh(self) -> StreamInfo | None:
        self.learn(info := await self._jetstream.info(self.name))
        if info and (version := info.config["metadata"]["version"]) != VERSION:
            raise UnknownFormat(f"stream {self.name}", version)
        return info

    async def create(self, max_bytes: int, idempotency_window: float) -> None:
        epoch, table = secrets.token_hex(6), self.key.table
        metadata = {"tenant": self.key.tenant, "database": table.database, "table": table.name}
        config = {
            "name": self.name,
            "subjects": [f"{self._base}.{epoch}.*"],
            "metadata": {"version": VERSION, "pool": self.pool, "epoch": epoch, **metadata},
            "storage": "file",
            "retention": "limits",
            "discard": "new",
            "num_replicas": self._replicas,
            "max_bytes": max_bytes,
            "duplicate_window": int(idempotency_window * 1e9),
            "allow_direct": True,
            "allow_atomic": True,
        }
        self.learn(await self._jetstream.create(config))

    async def configure(self, **changes: int) -> None:
        if (info := await self.refresh()) and any(
            info.config[name] != value for name, value in changes.items()
        ):
            self.learn(await self._jetstream.update(info.config | changes))

    async def keep_up(self, idempotency_window: float) -> None:
        """Brings a stream that was made under other settings up to these. Replicas are only ever added."""
        if self.info:
            config = self.info.config
            replicas = max(config["num_replicas"], self._replicas)
            wanted = {"duplicate_window": int(idempotency_window * 1e9), "num_replicas": replicas}
            if config | wanted != config:
                await self.configure(**wanted)

    def encode(self, *contents: Chunk) -> Write:
        limit = min(self._jetstream.connection.max_payload, _MESSAGE_BYTES) - _HEADER_ROOM
        messages = chunks.encode(contents, limit)
        if len(messages) > _MAX_MESSAGES:
            raise TooLarge(
                "it needs more than 1,000 NATS messages: send less at once, or raise NATS's max_payload"
            )
        size = sum(len(part) + len(self._base) + 220 for part in messages)
        return Write(messages, sum(chunk.header.rows for chunk in contents), size)

    async def append(self, write: Write, *, write_id: str = "", after: int | None = None) -> Ack:
        """A `write_id` is stored only once. `after`, if given, must be the stream's last sequence."""
        # The row count in the subject lets JetStream count a backlog that nobody has to read.
        *parts, last = write.messages
        base = f"{self._base}.{self.epoch}."
        messages = [(f"{base}0", part) for part in parts] + [(f"{base}{write.rows}", last)]
        ack = await self._jetstream.publish(
            messages,
            first={} if after is None else {"Nats-Expected-Last-Sequence": str(after)},
            last={"Nats-Msg-Id": write_id} if write_id else {},  # so that a torn write has not used it up
        )
        self.held += write.size
        return ack

    async def remembers(self, write_id: str) -> bool:
        return bool(self.info) and await self._jetstream.remembers(f"{self._base}.{self.epoch}.0", write_id)

    async def count_rows(self) -> int:
        info = await self._jetstream.info(self.name, subjects=True)
        subjects = info.state.subjects if info else {}
        return sum(int(subject.rpartition(".")[2]) * count for subject, count in subjects.items())

    async def read(
        self, after: int, through: int, page_bytes: int = READ_BYTES
    ) -> AsyncGenerator[Stored, None]:
        """Every whole chunk held in this range, in order. It ends early only if the leader has no more."""
        assembler, subject = chunks.Assembler(), f"{self._base}.{self.epoch}.*"
        while after < through:
            page = await self._jetstream.read(
                self.name, subject, after + 1, min(through - after, 2000), page_bytes
            )
            if not page:
                following = await self._jetstream.get(self.name, seq=after + 1, next_by_subj=subject)
                if not following:
                    return
                page = [following]
            for after, _, data in page:
                if after > through:
                    return
                for stored in assembler.add(after, data):
                    yield stored

    async def mark(self, seq: int) -> int | None:
        found = await self._jetstream.get(self.name, seq=seq)
        return zlib.crc32(found.data) if found else None

    async def purge(self, epoch: str, through: int) -> None:
        await self._jetstream.purge(self.name, f"{self._base}.{epoch}.*", through)

    async def delete(self, sequences: Sequence[int]) -> None:
        for seq in sequences:
            await self._jetstream.delete(self.name, seq)
