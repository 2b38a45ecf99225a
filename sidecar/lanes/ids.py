"""The ids of what a table has taken lately. Their streams are a stored format: see docs/storage.md."""

import contextlib
import hashlib
import itertools
import math
import struct
from array import array
from collections import defaultdict, deque
from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import NamedTuple

import msgspec
from msgspec import Struct

from sidecar.jetstream.api import Message
from sidecar.jetstream.errors import NoStream, UnknownFormat
from sidecar.jetstream.state import decode
from sidecar.lanes.lane import Lane
from sidecar.lanes.namespace import Namespace
from sidecar.model import Shape

VERSION = 1
ID_BYTES = 16
MAX_IDS_A_MESSAGE = 20_000

_LEAST_STREAM_BYTES = 64 << 10
_MESSAGE_OVERHEAD = 256
_ID, _TIME = struct.Struct(f"{ID_BYTES}s"), struct.Struct("d")
_IDS_A_BUCKET = 128
"""Smaller buckets are no quicker, and waste a third of their memory as they grow and shrink."""
_MAX_BUCKETS = 1 << 16


class IdKind(StrEnum):
    """Each has a stream of its own, since each is forgotten by other rules."""

    DEDUPE = "dedupe"
    """Rows or requests that have landed, for the table's `dedupe`."""
    RETRIES = "retries"
    """Inserts on `/` that have landed in a table with a deduplication window."""
    KEYS = "keys"
    """Requests with an idempotency key, whatever became of their rows."""


class TableState(Struct, frozen=True, array_like=True):
    """The table just before an insert."""

    server: str = ""
    """The server's uuid and the table's, as `SERVER/TABLE`, if they are known."""
    blocks: int = 0
    """How many blocks it had taken."""


class _Block(Struct, array_like=True):
    version: int
    token: str
    """Of the insert that took these rows, if they are the ids of rows."""
    runs: list[tuple[float, bytes]]
    """When rows came in, and their ids end to end."""
    table: TableState = TableState()


class _Kept(NamedTuple):
    seq: int
    size: int
    newest: float
    buckets: "array[int]"
    """The bucket of each of its ids."""
    times: "array[float]"
    """The time of each, for `IdKind.RETRIES` only."""
    table: TableState


def id_of(content: bytes) -> bytes:
    return hashlib.blake2b(content, digest_size=ID_BYTES).digest()


def body_id(shape: Shape, frame: bytes) -> bytes:
    """By which `dedupe = { body = true }` knows a request. `frame` is its rows, compressed by themselves."""
    return id_of(repr(shape).encode() + frame)


def stream_name(namespace: str, lane: str, kind: IdKind) -> str:
    return f"sidecar-ids_{namespace}_{lane}" + ("" if kind is IdKind.DEDUPE else f"_{kind}")


async def forget_rows(namespace: Namespace, lane: Lane) -> None:
    """Rows have left the table, so none may be dropped for repeating them. Any process may call this."""
    for kind in set(IdKind) - {IdKind.KEYS}:
        name = stream_name(namespace.name, lane.id, kind)
        info = await namespace.jetstream.info(name)
        if info and info.state.messages:
            await namespace.jetstream.purge(name, info.state.last_seq)


async def destroy(namespace: Namespace, lane: Lane) -> None:
    """For a lane that is retired. Keys that have not lapsed stay, for the table's next lane."""
    for kind in IdKind:
        name = stream_name(namespace.name, lane.id, kind)
        info = await namespace.jetstream.info(name)
        if info and (kind is not IdKind.KEYS or info.idle_seconds > lane.rows.idempotency_window):
            await namespace.jetstream.destroy(name)


class IdLog:
    """Held by the lane's worker. An id is added after its rows are delivered, so losing ids loses no row."""

    def __init__(self, namespace: Namespace, lane: Lane, kind: IdKind, capacity: int) -> None:
        self.capacity = capacity
        self._jetstream = namespace.jetstream
        self._lane = lane
        self._kind = kind
        self._name = stream_name(namespace.name, lane.id, kind)
        self._subject = f"sidecar.{namespace.name}.ids.{lane.id}.{kind}"
        self._buckets: defaultdict[int, bytes] = defaultdict(bytes)
        """Ids and their times end to end, oldest first. A dict would take over twice the memory."""
        self._bucket_count = min(capacity // _IDS_A_BUCKET + 1, _MAX_BUCKETS)
        self._kept: deque[_Kept] = deque()
        self._count = self._size = 0
        self._room = 0
        """The stream's limit, once we have made sure of its config."""
        self._last_insert: list[_Block] = []

    async def load(self) -> None:
        info = await self._jetstream.info(self._name)
        last = max(0, info.state.first_seq - 1) if info else 0
        while info and last < info.state.last_seq:
            page = await self._jetstream.read(self._name, ">", last + 1, 1000)
            # A replica can lag or be damaged, so the leader is asked for what it leaves out.
            whole = [m for seq, m in enumerate(page, last + 1) if m.seq == seq]
            found: list[Message | None] = [*whole] or [await self._jetstream.get(self._name, seq=last + 1)]
            last += len(found)
            for message in filter(None, found):
                block = msgspec.msgpack.decode(message.data, type=_Block)
                if block.version != VERSION:
                    raise UnknownFormat(f"stream {self._name}", block.version)
                self._keep(message.seq, len(message.data), block)

    async def catch_up(self) -> None:
        """Drops the ids that `forget_rows` has purged. It must come before any of them drops a row."""
        if not self._kept:
            return
        info = await self._jetstream.info(self._name)
        while self._kept and (not info or self._kept[0].seq < info.state.first_seq):
            self._drop_oldest()

    async def follow(self, table: TableState, *, is_empty: bool) -> None:
        """Forgets all ids if the table has been emptied or made anew since the last were added."""
        if not self._kept:
            return
        (server, _, uuid), before = table.server.partition("/"), self._kept[-1].table.server
        is_new = bool(server) and before.startswith(server) and not before.endswith(uuid)
        if is_empty or is_new:
            await self.forget(math.inf, 0)

    def history(self) -> Iterator[tuple[float, TableState]]:
        """Of a log of retries: each id's time, and the table before its insert, oldest first."""
        return ((at, kept.table) for kept in self._kept for at in kept.times)

    def last_seen(self, row_id: bytes) -> float | None:
        """When the row or request came in that has this id."""
        bucket, latest, place = self._buckets.get(hash(row_id) % self._bucket_count, b""), None, 0
        # Not just the last one, since a replayed row can have come long before an earlier one with its id.
        while (place := bucket.find(row_id, place)) >= 0:
            place += ID_BYTES
            latest = max(latest or 0, *_TIME.unpack_from(bucket, place))
        return latest

    def added_by(self, token: str) -> set[bytes]:
        """The ids that an earlier try of this insert added, before a crash kept the cursor from moving."""
        runs = (ids for block in self._last_insert if block.token == token for _, ids in block.runs)
        return {row_id for ids in runs for (row_id,) in _ID.iter_unpack(ids)}

    async def add(self, ids: Mapping[bytes, float], table: TableState, token: str = "") -> None:
        """Each id comes with its time of receipt. Raises `Refused` if NATS has no room."""
        own = self.added_by(token)
        new = itertools.filterfalse(own.__contains__, ids)
        while some := list(itertools.islice(new, MAX_IDS_A_MESSAGE)):
            runs = [(at, b"".join(run)) for at, run in itertools.groupby(some, ids.__getitem__)]
            block = _Block(VERSION, token, runs, table)
            message = msgspec.msgpack.encode(block)
            await self._make_room(self._size + len(message) + _MESSAGE_OVERHEAD)
            ack = await self._jetstream.publish([(self._subject, message)], first={}, last={})
            self._keep(ack.seq, len(message), block)

    async def forget(self, before: float, most: int) -> float | None:
        """Drops the ids from before this time. If more must go to leave `most`, returns the newest's time."""
        cut, through = None, 0
        while self._kept and (self._kept[0].newest < before or self._count > most):
            dropped = self._drop_oldest()
            through = dropped.seq
            if dropped.newest >= before:
                cut = dropped.newest
        with contextlib.suppress(NoStream):
            await self._jetstream.purge(self._name, through)
        return cut

    async def _make_room(self, size: int) -> None:
        """JetStream reserves a stream's limit in full, so the stream starts small and grows."""
        if size <= self._room:
            return
        rows = self._lane.rows.info
        own = {"subjects": [self._subject], "max_bytes": max(_LEAST_STREAM_BYTES, 2 * size)}
        replicas = rows.config["num_replicas"] if rows else 1
        config = {"storage": "file", "num_replicas": replicas, "discard": "old", "allow_direct": True}
        info = await self._jetstream.create({"name": self._name, **config, **own})
        if info.config | own != info.config:
            info = await self._jetstream.update(info.config | own)
        self._room = info.max_bytes

    def _keep(self, seq: int, size: int, block: _Block) -> None:
        numbers, times = array("H"), array("d")
        for at, ids in block.runs:
            if self._kind is IdKind.RETRIES:
                times.extend([at] * (len(ids) // ID_BYTES))
            time = _TIME.pack(at)
            for (row_id,) in _ID.iter_unpack(ids):
                numbers.append(number := hash(row_id) % self._bucket_count)
                self._buckets[number] += row_id + time
        newest = max(at for at, _ in block.runs)
        self._kept.append(_Kept(seq, size + _MESSAGE_OVERHEAD, newest, numbers, times, block.table))
        self._count += len(numbers)
        self._size += self._kept[-1].size
        if block.token:
            self._last_insert = [*(other for other in self._last_insert if other.token == block.token), block]

    def _drop_oldest(self) -> _Kept:
        oldest = self._kept.popleft()
        self._count -= len(oldest.buckets)
        self._size -= oldest.size
        for number in oldest.buckets:
            self._buckets[number] = self._buckets[number][ID_BYTES + _TIME.size :]
        if not self._kept:
            self._buckets.clear()
            self._last_insert = []
        return oldest


class IdLogs:
    """A lane's logs. Each is read when it is first needed, and gets its stream with its first id."""

    def __init__(self, namespace: Namespace, lane: Lane) -> None:
        self._namespace = namespace
        self._lane = lane
        self._logs: dict[IdKind, IdLog] = {}

    def unload(self) -> None:
        """Another sidecar may have added ids."""
        self._logs.clear()

    async def get(self, kind: IdKind, capacity: int) -> IdLog:
        log = self._logs.get(kind)
        if not log or log.capacity < capacity:
            log = IdLog(self._namespace, self._lane, kind, capacity)
            await log.load()
            self._logs[kind] = log
        return log

    async def migrate_keys(self, log: IdLog, window: float) -> None:
        """Copies the keys that releases up to 0.2.0 kept in the KV bucket, where they lapse by themselves."""
        for record in await self._namespace.state.scan(f"keys.{self._lane.id}.*"):
            lapses = decode(record.data, dict[str, float])
            keys = {bytes.fromhex(key): at - window for key, at in lapses.items()}
            await log.add({key: at for key, at in keys.items() if log.last_seen(key) is None}, TableState())
