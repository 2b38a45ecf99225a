"""The namespace's KV bucket: versioned JSON records, changed by compare-and-set."""

import asyncio
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Generic, TypeVar

import msgspec
from msgspec import Struct

from sidecar.formats.compression import compress, decompress
from sidecar.queue.errors import Conflict, TooLarge, UnknownFormat
from sidecar.queue.jetstream import JetStream, Message

T = TypeVar("T")

VERSION = 1
_RESERVED_BYTES = 64 << 20
_PACK_FROM = 8192


class _Envelope(Struct):
    version: int
    value: msgspec.Raw


class State:
    def __init__(self, jetstream: JetStream, namespace: str, replicas: int) -> None:
        self._jetstream = jetstream
        self._stream = f"KV_sidecar_{namespace}"
        self._prefix = f"$KV.sidecar_{namespace}."
        self._replicas = replicas

    async def create(self) -> None:
        info = await self._jetstream.create(
            {
                "name": self._stream,
                "subjects": [self._prefix + ">"],
                "storage": "file",
                "num_replicas": self._replicas,
                "max_msgs_per_subject": 1,
                # Reserved, so that lanes cannot take the room that their cursors need in order to drain.
                "max_bytes": _RESERVED_BYTES,
                "discard": "new",
                "allow_direct": True,
                "allow_msg_ttl": True,
                "allow_rollup_hdrs": True,
            }
        )

        if info.config["num_replicas"] < self._replicas:
            await self._jetstream.update(info.config | {"num_replicas": self._replicas})

    async def is_crowded(self) -> bool:
        """Whether half of the bucket is taken."""
        info = await self._jetstream.info(self._stream)
        return info is not None and info.state.bytes > info.max_bytes // 2

    async def get(self, key: str, kind: type[T]) -> tuple[T | None, int]:
        """The value and its revision, from the leader; `(None, 0)` if there is none."""
        found = await self._jetstream.get(self._stream, last_by_subj=self._prefix + key)
        return (decode(found.data, kind), found.seq) if found else (None, 0)

    async def put(self, key: str, value: object, revision: int | None = None, *, ttl: float = 0) -> int:
        """Raises `Conflict` unless the key is still at `revision`, if one is given. Returns the new one."""
        headers = {} if revision is None else {"Nats-Expected-Last-Subject-Sequence": str(revision)}
        if ttl:
            headers["Nats-TTL"] = f"{math.ceil(ttl)}s"
        data = msgspec.json.encode({"version": VERSION, "value": value})
        if len(data) > _PACK_FROM:
            data = compress(data)
        if len(data) > self._jetstream.connection.max_payload - 512:  # NATS would close the connection for it
            raise TooLarge(f"the record {key} has {len(data)} bytes, which is over NATS's max_payload")
        return (await self._jetstream.publish([(self._prefix + key, data)], first=headers, last={})).seq

    async def scan(self, pattern: str, after: int = 0) -> list[Message]:
        """The keys written since revision `after`, from any replica: they may be a moment old."""
        found: list[Message] = []
        while page := await self._jetstream.read(self._stream, self._prefix + pattern, after + 1, 1000):
            found += (item._replace(subject=item.subject.removeprefix(self._prefix)) for item in page)
            after = page[-1].seq
            if len(page) < 1000 and sum(len(item.data) for item in page) < 1 << 20:
                break
        return found


def decode(data: bytes, kind: type[T]) -> T:
    envelope = msgspec.json.decode(data if data.startswith(b"{") else decompress(data), type=_Envelope)
    if envelope.version != VERSION:
        raise UnknownFormat("a record in the KV bucket", envelope.version)
    return msgspec.json.decode(envelope.value, type=kind)


class Record(Generic[T]):
    """One key. `value` is the newest that this process has seen, which may be out of date."""

    def __init__(self, state: State, key: str, default: T) -> None:
        self.value = default
        self.revision = 0
        self._state = state
        self._key = key
        self._default = default
        self._updating = asyncio.Lock()

    async def read(self) -> tuple[T, int]:
        value, revision = await self._state.get(self._key, type(self._default))
        self.value, self.revision = self._default if value is None else value, revision
        return self.value, revision

    async def load(self) -> T:
        return (await self.read())[0]

    async def write(self, value: T, revision: int) -> int:
        revision = await self._state.put(self._key, value, revision)
        self.value, self.revision = value, revision
        return revision

    async def update(self, change: Callable[[T], T]) -> T:
        """Applies `change` to the current value, again if someone else wrote meanwhile."""
        async with self._updating:  # or this process's own updates would conflict with each other
            while True:
                old, revision = await self.read()
                new = change(old)
                try:
                    if new != old:
                        await self.write(new, revision)
                except Conflict:
                    await asyncio.sleep(random.uniform(0, 0.01))
                else:
                    return new

    def observe(self, message: Message) -> bool:
        """Takes a value from a scan, and says whether it is newer than the one held."""
        if message.seq <= self.revision:
            return False
        self.value, self.revision = decode(message.data, type(self._default)), message.seq
        return True


@dataclass(eq=False)
class _Update(Generic[T]):
    change: Callable[[T], T]
    outcome: T | Exception
    done: bool = False


class BusyRecord(Record[T]):
    """A record that many tasks change. Waiting changes share one write, and each must be idempotent."""

    def __init__(self, state: State, key: str, default: T) -> None:
        super().__init__(state, key, default)
        self._queued: list[_Update[T]] = []
        self._writing: asyncio.Event | None = None

    async def update(self, change: Callable[[T], T]) -> T:
        self._queued.append(update := _Update(change, self._default))
        try:
            while not update.done:
                await (self._writing.wait() if self._writing else self._write_all())
        finally:
            self._queued.remove(update)
        if isinstance(update.outcome, Exception):
            raise update.outcome
        return update.outcome

    async def _write_all(self) -> None:
        updates = [update for update in self._queued if not update.done]

        def change_all(value: T) -> T:
            for update in updates:
                try:
                    update.outcome = value = update.change(value)
                except Exception as error:
                    update.outcome = error
            return value

        self._writing = writing = asyncio.Event()
        try:
            await super().update(change_all)
            for update in updates:
                update.done = True
        finally:
            self._writing = None
            writing.set()
