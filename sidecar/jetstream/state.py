"""The namespace's KV bucket: versioned JSON records, changed by compare-and-set."""

import asyncio
import contextlib
import itertools
import math
import random
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Generic, TypeVar, cast

import msgspec
import structlog
from cachetools import LRUCache
from msgspec import Struct

from sidecar.formats.compression import compress, decompress
from sidecar.jetstream.api import STREAM_FULL, JetStream, Message, is_full
from sidecar.jetstream.errors import Conflict, NatsAway, Refused, TooLarge, UnknownFormat

T = TypeVar("T")

log = structlog.get_logger()

_RESERVED_BYTES = 64 << 20
_PACK_FROM = 1024
_ESSENTIAL = ("lane.", "member.", "ledger.", "tenant.")
"""Delivery cannot go on without these keys, so all others together may take only half of the bucket."""
_CACHES = ("catalog.", "protocol.replies.")
"""These can be learned again. They get a quarter of the bucket, and are deleted when others need the room."""
_GAPS_AT_ONCE = 64
_RESTORED = ("lane.", "ledger.", "tenant.", "catalog.")
"""If a damaged leader has lost one of these, it is copied back from another replica."""
_PROBES, _VOTES, _ENOUGH_VOTES = 12, 300, 125
"""Each request reaches a replica at random. A record that a damaged leader has lost is on two of three, or on
one of the two that are up. A deleted record that a damaged follower has kept is on one of three."""
_LAG_SECONDS = 1
"""A replica has had time to hear of a deletion by then."""


class _Envelope(Struct):
    version: int
    value: msgspec.Raw


def bucket_config(namespace: str) -> dict[str, Any]:
    return {
        "name": f"KV_sidecar_{namespace}",
        "subjects": [f"$KV.sidecar_{namespace}.>"],
        "storage": "file",
        "max_msgs_per_subject": 1,
        # Reserved, so that lanes cannot take the room that their cursors need in order to drain.
        "max_bytes": _RESERVED_BYTES,
        "discard": "new",
        "allow_direct": True,
        "allow_msg_ttl": True,
        "allow_rollup_hdrs": True,
    }


class State:
    def __init__(self, jetstream: JetStream, namespace: str, replicas: int) -> None:
        self._jetstream = jetstream
        self._config = bucket_config(namespace)
        self._stream = self._config["name"]
        self._prefix = self._config["subjects"][0].removesuffix(">")
        self._replicas = replicas
        self._rationing = asyncio.Lock()
        self._newest = LRUCache[str, int](50_000)
        """For each key that has been compared with the replicas, the last revision that we know of."""

    async def create(self) -> None:
        info = await self._jetstream.create(self._config | {"num_replicas": self._replicas})
        if info.config["num_replicas"] < self._replicas:
            await self._jetstream.update(info.config | {"num_replicas": self._replicas})
        self._replicas = max(self._replicas, info.config["num_replicas"])

    async def get(self, key: str, kind: type[T]) -> tuple[T | None, int]:
        """The value and its revision, from the leader; `(None, 0)` if there is none."""
        expected, found = self._newest.get(key, math.inf), await self._get(key)
        if self._replicas > 1 and key.startswith(_RESTORED):
            if _revision(found) < expected and await self._copies(key, _revision(found), _PROBES):
                await asyncio.sleep(_LAG_SECONDS)
                found = await self._restore(key)
            self._newest[key] = _revision(found)
        return (decode(found.data, kind), found.seq) if found else (None, 0)

    async def _get(self, key: str) -> Message | None:
        return await self._jetstream.get(self._stream, last_by_subj=self._prefix + key)

    async def _copies(self, key: str, after: int, requests: int) -> list[Message]:
        """The answers to this many requests for a revision above `after`."""
        asking = (
            self._jetstream.read(self._stream, self._prefix + key, after + 1, 10) for _ in range(requests)
        )
        return [page[-1] for page in await asyncio.gather(*asking) if page]

    async def _restore(self, key: str) -> Message | None:
        """Writes a record again that the leader lacks or has an older revision of, and returns it.

        A replica with damaged files reports itself healthy and can be elected. Without this, a lane would
        forget its intent, its pause or the letters that it has handed over.
        """
        copies = await self._copies(key, 0, _VOTES)
        found = await self._get(key)  # afterwards, so that a sound leader is never behind a copy
        if sum(each.seq > _revision(found) for each in copies) < _ENOUGH_VOTES:
            return found
        copy = max(copies)
        for revision in (_revision(found), copy.seq):  # The leader may know the revision that it cannot read.
            with contextlib.suppress(Conflict):
                await self._store(key, copy.data, revision)
                log.warning("NATS's leader had lost a record, which another replica has supplied", key=key)
                break
        if _revision(found := await self._get(key)) >= copy.seq:
            return found
        # It cannot read this key at all, so another must lead.
        info = await self._jetstream.info(self._stream)
        if peers := [peer.name for peer in (info.cluster.replicas if info else ()) if peer.current]:
            await self._jetstream.elect(self._stream, peers[0])
        raise NatsAway(f"the leader of the KV bucket has lost the record {key}")

    def _saw(self, key: str, revision: int) -> int:
        if key in self._newest:
            self._newest[key] = max(self._newest[key], revision)
        return revision

    async def put(self, key: str, value: object, revision: int | None = None, *, ttl: float = 0) -> int:
        """Raises `Conflict` unless the key is still at `revision`, if one is given. Returns the new one.

        Raises `Refused` if the bucket has no room for a key of this kind.
        """
        data = msgspec.json.encode({"version": _version(type(value)), "value": value})
        if len(data) > _PACK_FROM:
            data = compress(data)
        if len(data) > self._jetstream.connection.max_payload - 512:  # NATS would close the connection for it
            raise TooLarge(f"the record {key} has {len(data)} bytes, which is over NATS's max_payload")
        try:
            return self._saw(key, await self._store(key, data, revision, ttl))
        except Refused as error:
            if not is_full(error):
                raise
            if key.startswith(_CACHES):
                await self.delete(key)  # or the value that it was to replace would be taken for the newest
                raise
        for cache in _CACHES:
            await self._jetstream.purge_subject(self._stream, f"{self._prefix}{cache}>")
        return await self._store(key, data, revision, ttl)

    async def _store(self, key: str, data: bytes, revision: int | None, ttl: float = 0) -> int:
        headers = {} if revision is None else {"Nats-Expected-Last-Subject-Sequence": str(revision)}
        if ttl:
            headers["Nats-TTL"] = f"{math.ceil(ttl)}s"
        message = [(self._prefix + key, data)]
        if key.startswith(_ESSENTIAL) or key.endswith(".lease"):
            try:
                return (await self._jetstream.publish(message, first=headers, last={})).seq
            except Refused as error:
                raise self._full() if is_full(error) else error from None
        async with self._rationing:  # or writes at the same moment would all see the same room
            info = await self._jetstream.info(self._stream)
            share = 1 / 4 if key.startswith(_CACHES) else 1 / 2
            if info and info.state.bytes + len(data) > info.max_bytes * share:
                raise self._full()
            return (await self._jetstream.publish(message, first=headers, last={})).seq

    def _full(self) -> Refused:
        remedy = f"raise its limit, as with `nats stream edit {self._stream} --max-bytes 256MB`"
        return Refused(STREAM_FULL, "maximum bytes exceeded in the KV bucket", remedy)

    async def delete(self, key: str, revision: int | None = None) -> None:
        """Removes a record and frees its room. With `revision`, a record that was written since is kept.

        A `scan` does not report it: other sidecars keep the value that they saw until they read the key.
        """
        if not (found := await self._get(key)) or revision not in (None, found.seq):
            return
        # NATS notes on disk that a message was deleted, but not that one was replaced. So after a crash the
        # revision before the deleted one comes back. Writing the record twice makes that its last value.
        revision = found.seq
        with contextlib.suppress(Conflict, Refused):  # a full bucket needs the room all the more
            revision = self._saw(key, await self._store(key, found.data, revision))
        await self._jetstream.delete(self._stream, revision)

    async def scan(self, pattern: str, after: int = 0) -> list[Message]:
        """The keys written since revision `after`, oldest first. None that the leader has is left out."""
        subject, found = self._prefix + pattern, list[Message]()
        while page := await self._jetstream.read(
            self._stream, subject, (found[-1].seq if found else after) + 1, 1000
        ):
            found += page
            if len(page) < 1000 and sum(len(item.data) for item in page) < 1 << 20:
                break
        if self._replicas > 1:  # the replica that answered may lag, or be damaged
            bounds = [after, *(item.seq for item in found), math.inf]
            gaps = [(int(low), high) for low, high in itertools.pairwise(bounds) if high > low + 1]
            for at in range(0, len(gaps), _GAPS_AT_ONCE):
                asking = (self._between(subject, *gap) for gap in gaps[at : at + _GAPS_AT_ONCE])
                found += itertools.chain(*await asyncio.gather(*asking))
        newest = {item.subject.removeprefix(self._prefix): item for item in sorted(found)}
        for key, item in newest.items():
            self._saw(key, item.seq)
        return sorted(item._replace(subject=key) for key, item in newest.items())

    async def _between(self, subject: str, low: int, high: float) -> list[Message]:
        """What the leader has between two revisions."""
        found = []
        while (item := await self._jetstream.get(self._stream, seq=low + 1, next_by_subj=subject)) and (
            low := item.seq
        ) < high:
            found.append(item)
        return found


def _revision(message: Message | None) -> int:
    return message.seq if message else 0


def decode(data: bytes, kind: type[T]) -> T:
    envelope = msgspec.json.decode(data if data.startswith(b"{") else decompress(data), type=_Envelope)
    if envelope.version == _version(kind):
        return msgspec.json.decode(envelope.value, type=kind)
    if not 0 < envelope.version < _version(kind):
        raise UnknownFormat("a record in the KV bucket", envelope.version)
    fields = cast(Any, kind).migrate(msgspec.json.decode(envelope.value))
    return msgspec.convert(fields, kind)


def _version(kind: type) -> int:
    """A record whose format has changed has a `version`, and a `migrate` for the fields of earlier ones."""
    return getattr(kind, "version", 1)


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

    async def delete(self, revision: int | None = None) -> None:
        """See `State.delete`. Afterwards `value` is the default, or what was written since `revision`."""
        await self._state.delete(self._key, revision)
        await self.read()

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
        self._writing = asyncio.Lock()

    async def update(self, change: Callable[[T], T]) -> T:
        self._queued.append(update := _Update(change, self._default))
        try:
            async with self._writing:
                if not update.done:
                    await self._write_all()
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

        await super().update(change_all)
        for update in updates:
            update.done = True
