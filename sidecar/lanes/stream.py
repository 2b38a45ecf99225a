"""One JetStream stream of chunks: a table's waiting rows, or its dead letters."""

import asyncio
import contextlib
import hashlib
import itertools
import re
import secrets
import time
import zlib
from collections.abc import AsyncGenerator, Awaitable, Callable, Mapping, Sequence
from datetime import datetime
from enum import StrEnum
from typing import Any, NamedTuple

import msgspec

from sidecar.jetstream.api import READ_BYTES, Ack, JetStream, Message, StreamInfo
from sidecar.jetstream.errors import NatsAway, ReplicaAway, Sealed, TooLarge, UnknownFormat
from sidecar.jetstream.state import State
from sidecar.lanes import chunk as chunks
from sidecar.lanes.chunk import Chunk, Stored
from sidecar.model import LaneKey, Table

VERSION = "1"

_MESSAGE_BYTES = 1 << 20
_HEADER_ROOM = 512
_MAX_MESSAGES = 1000
"""JetStream's limit on an atomic batch."""
_LATE_PURGE_SECONDS = 600
"""How long a deleted stream's last sequence is remembered. NATS drops a silent connection within this."""
_UNSEEN_MESSAGES = 1 << 16
"""What other processes may have added to a stream between our last look and its deletion by hand."""
_ELECTION_SECONDS = 10
_PROBES = 12
"""Each reaches a replica at random. Of three, all 12 reach the leader once in 500,000 times."""

OnGap = Callable[[int, int], Awaitable[bool]]
"""Hears that the leader lacks the sequences from the first to before the second. True means: ask again."""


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


def identify(namespace: str, stream: str, metadata: Mapping[str, str]) -> LaneKey | None:
    """The lane that has a stream of this name, if its metadata or the name itself tells.

    The name has lost its punctuation, so the usual spellings are tried. The id proves the right one.
    """
    slug, _, wanted = stream.removeprefix(f"sidecar_{namespace}_").removesuffix("_dead").rpartition("_")
    words = slug.split("-")
    stated = [metadata.get(name, "") for name in ("tenant", "database", "table")]
    guesses = (
        [dash.join(words[:i]), "_".join(words[i:j]), "_".join(words[j:])]
        for i, j in itertools.combinations(range(1, len(words)), 2)
        for dash in "-_"
    )
    keys = (LaneKey(tenant, Table(*table)) for tenant, *table in itertools.chain([stated], guesses))
    return next((key for key in keys if lane_id(namespace, key) == wanted), None)


def stream_config(name: str, base: str, epoch: str, key: LaneKey | None) -> dict[str, Any]:
    """All of a stream's config that never changes. `base` is its subject up to the epoch."""
    return {
        "name": name,
        "subjects": [f"{base}.{epoch}.*"],
        "metadata": {"version": VERSION, "pool": base.split(".")[2], "epoch": epoch, **_names(key)},
        "storage": "file",
        "retention": "limits",
        "discard": "new",
        "allow_direct": True,
        "allow_atomic": True,
    }


def _stored_at(message: Message) -> datetime:
    return datetime.fromisoformat(message.time)


def _names(key: LaneKey | None) -> dict[str, str]:
    return {"tenant": key.tenant, "database": key.table.database, "table": key.table.name} if key else {}


class Stream:
    """Nothing is deleted unasked: a full stream refuses, and a lowered limit only refuses more."""

    def __init__(
        self, jetstream: JetStream, state: State, namespace: str, replicas: int, key: LaneKey, pool: Pool
    ) -> None:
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
        self.appended_through = 0
        """The highest sequence that this process has written."""
        self.unavailable = False
        """It exists, but had no leader when last listed. `info` is then old, or None."""
        self.resizing = asyncio.Lock()
        """Held from a grant until the stream has it. Per stream, so a slow resize delays no other."""
        self._jetstream = jetstream
        self._state = state
        self._end_key = f"lane.{self.id}.{pool}-end"
        self._base = f"sidecar.{namespace}.{pool}.{self.id}"
        self._replicas = replicas
        self._earlier_end = 0
        """The last sequence that this process knows of in the stream's previous incarnation."""
        self._trusted_leader = ""
        self._first_seen = self._last_seen = (0, 0.0)
        """The first and the last sequence, each with the monotonic time at which it was first seen there."""

    @property
    def origin(self) -> int:
        """The sequence before the stream's first message ever."""
        return max(0, int(self.info.config.get("first_seq", 0)) - 1) if self.info else 0

    @property
    def has_taken_rows(self) -> bool:
        return self.info is not None and (self.held > 0 or self.info.state.last_seq > self.origin)

    @property
    def idempotency_window(self) -> float:
        """In seconds, as its config has it."""
        return self.info.config["duplicate_window"] / 1e9 if self.info else 0

    def learn(self, info: StreamInfo | None) -> None:
        self.info, self.unavailable = info, False
        epoch = info.config["metadata"]["epoch"] if info else ""
        if epoch != self.epoch:
            if self.epoch:
                self._earlier_end = max(self._last_seen[0], self.appended_through)
            self.epoch, self.appended_through = epoch, 0
        self.held = info.state.bytes if info else 0
        if info:
            now, first = time.monotonic(), info.state.first_seq if info.state.messages else 0
            if self._first_seen[0] != first:
                self._first_seen = (first, now)
            if self._last_seen[0] != info.state.last_seq:
                self._last_seen = (info.state.last_seq, now)
            info.first_seen_for, info.last_seen_for = now - self._first_seen[1], now - self._last_seen[1]

    async def refresh(self) -> StreamInfo | None:
        self.learn(info := await self._jetstream.info(self.name))
        if info and (version := info.config["metadata"]["version"]) != VERSION:
            raise UnknownFormat(f"stream {self.name}", version)
        return info

    async def create(self, max_bytes: int, idempotency_window: float) -> None:
        config = stream_config(self.name, self._base, secrets.token_hex(6), self.key) | {
            "num_replicas": self._replicas,
            "max_bytes": max_bytes,
            "duplicate_window": int(idempotency_window * 1e9),
            "first_seq": await self._first_sequence(),
        }
        self.learn(await self._jetstream.create(config))

    async def _first_sequence(self) -> int:
        """Above those of a stream of this name that was just deleted, so that its late purges take nothing.

        Otherwise it is as low as can be: after a short write, NATS can take 8 bytes for each lower sequence.
        """
        noted, _ = await self._state.get(self._end_key, int)
        end = max(noted or 0, self._earlier_end)
        return end + _UNSEEN_MESSAGES if end else 1

    async def configure(self, **changes: object) -> None:
        if (info := await self.refresh()) and any(
            info.config[name] != value for name, value in changes.items()
        ):
            self.learn(await self._jetstream.update(info.config | changes))

    async def seal(self) -> None:
        """On return the stream takes no more messages, ever, and its info shows all that it has taken."""
        await self.configure(sealed=True, deny_delete=True, deny_purge=True)
        if self._followers:  # a new leader first applies the writes that were accepted before the seal
            await self._elect(self._followers[0])

    async def destroy(self) -> None:
        if self.info:
            await self._state.put(self._end_key, self.info.state.last_seq, ttl=_LATE_PURGE_SECONDS)
        await self._jetstream.destroy(self.name)
        self.learn(None)

    async def update_config(self, idempotency_window: float) -> None:
        """Brings a stream that was made under other settings up to these. Replicas are only ever added."""
        if self.info:
            config = self.info.config
            replicas = max(config["num_replicas"], self._replicas)
            wanted = {"duplicate_window": int(idempotency_window * 1e9), "num_replicas": replicas}
            wanted["metadata"] = config["metadata"] | _names(self.key)  # a repair may not have known them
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
        self.appended_through = max(self.appended_through, ack.seq)
        return ack

    async def remembers(self, write_id: str) -> bool:
        return bool(self.info) and await self._jetstream.remembers(f"{self._base}.{self.epoch}.0", write_id)

    async def count_rows(self) -> int:
        info = await self.info_with_counts()
        return info.state.rows if info else 0

    async def info_with_counts(self) -> StreamInfo | None:
        """The leader's info, with the messages counted by subject."""
        return await self._jetstream.info(self.name, subjects=True)

    async def read(
        self, after: int, through: int, page_bytes: int = READ_BYTES, on_gap: OnGap | None = None
    ) -> AsyncGenerator[Stored, None]:
        """Every whole chunk that is held in this range, in order.

        Any replica may supply a message, but a sequence is passed over only if the leader lacks it too.
        """
        assembler, subject, after = chunks.Assembler(), self._subject, max(after, self.origin)
        await self.check_leader()
        while after < through:
            count = min(through - after, 2000)
            page = await self._jetstream.read(self.name, subject, after + 1, count, page_bytes)
            if page and self._followers and not await self._leader_agrees(page[-1]):
                page = []
            while after < through:
                if page and page[0].seq == after + 1:
                    message = page.pop(0)
                elif not (found := await self._next(subject, after + 1, through + 1, on_gap)):
                    return
                else:
                    message, page = found, [later for later in page if later.seq > found.seq]
                after = message.seq
                for stored in assembler.add(after, message.data):
                    yield stored
                if not page:
                    break

    async def _next(self, subject: str, start: int, stop: int, on_gap: OnGap | None) -> Message | None:
        """The leader's first message from `start` to before `stop`."""
        while True:
            found = await self._jetstream.get(self.name, seq=start, next_by_subj=subject)
            end = min(found.seq, stop) if found else stop
            if end == start or not on_gap or not await on_gap(start, end):
                return found if end < stop else None

    async def check_leader(self) -> None:
        """Compares a new leader's last message with the other replicas', and replaces it if it is behind.

        On nats-server 2.12, a replica that has lost its newest messages can go on from where it ends. It then
        has every later message under a lower sequence than the others have. Raises `NatsAway` if it was so.
        """
        if self.info and self._followers and (leader := self.info.cluster.leader) != self._trusted_leader:
            last, successor = self.info.state.last_seq, self._followers[0]
            probes = (self._jetstream.read(self.name, self._subject, last, 2) for _ in range(_PROBES))
            for theirs in {page[-1] for page in await asyncio.gather(*probes) if page}:
                ours = await self._jetstream.get(self.name, seq=theirs.seq)
                if _stored_at(ours) > _stored_at(theirs) if ours else theirs.seq > last:
                    await self._elect(successor)
                    raise NatsAway(f"the leader of stream {self.name} was behind another replica")
            self._trusted_leader = leader

    async def _leader_agrees(self, theirs: Message) -> bool:
        ours = await self._jetstream.get(self.name, seq=theirs.seq)
        if ours and _stored_at(ours) > _stored_at(theirs):  # it was elected since `check_leader`
            self._trusted_leader = ""
            raise NatsAway(f"the leader of stream {self.name} is behind another replica")
        return not ours or ours.data == theirs.data

    async def find_replica(self, start: int, stop: int) -> bool:
        """Makes a replica the leader that has a message from `start` to before `stop`, if any has one.

        A damaged replica reports itself healthy and can be elected, and only a leader can be asked by name.
        So each is made the leader in turn. Raises `NatsAway` while one cannot be asked.
        """
        if not (info := await self.refresh()):
            return False
        for server in [info.cluster.leader, *self._followers]:
            await self._elect(server)
            if await self._next(self._subject, start, stop, None):
                return True
            if not (info := await self.refresh()) or info.cluster.leader != server:
                raise NatsAway(f"the leader of stream {self.name} changed while it was being searched")
        return False

    async def _elect(self, server: str) -> None:
        asked, deadline = False, time.monotonic() + _ELECTION_SECONDS
        while time.monotonic() < deadline:
            with contextlib.suppress(NatsAway):
                if not (info := await self.refresh()) or info.cluster.leader == server:
                    return
                if not any(peer.name == server and peer.current for peer in info.cluster.replicas):
                    asked = False
                elif not asked:
                    asked = True
                    await self._jetstream.elect(self.name, server)
            await asyncio.sleep(0.1)
        raise ReplicaAway(self.name, server)

    @property
    def _followers(self) -> list[str]:
        """Those that are up to date come first."""
        peers = self.info.cluster.replicas if self.info else []
        return [peer.name for peer in sorted(peers, key=lambda peer: not peer.current)]

    @property
    def _subject(self) -> str:
        """Of any epoch: a resize that arrives very late can put back that of a stream that was retired."""
        return f"{self._base}.>"

    async def mark(self, seq: int) -> int | None:
        found = await self._jetstream.get(self.name, seq=seq)
        return zlib.crc32(found.data) if found else None

    async def has_after(self, seq: int) -> bool:
        return await self._next(self._subject, seq + 1, 1 << 63, None) is not None

    async def purge(self, epoch: str, through: int) -> None:
        """Removes the messages through this sequence, unless the stream has been made anew since `epoch`.

        A subject filter would say that too, but it makes NATS read the rest of the stream into memory.
        """
        if not self.info:
            await self.refresh()
        if epoch == self.epoch:
            with contextlib.suppress(Sealed):
                await self._jetstream.purge(self.name, through)

    async def delete(self, sequences: Sequence[int]) -> None:
        for seq in sequences:
            await self._jetstream.delete(self.name, seq)
