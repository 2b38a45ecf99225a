"""ClickHouse's last good replies to what clients ask before they insert, kept in NATS for an outage."""

import hashlib
import time

from msgspec import Struct

from sidecar.api.protocol import patience
from sidecar.queue.state import Record, State

MAX_REPLY_BYTES = 256 << 10
_SHARD_BYTES = 512 << 10
_SHARDS = "0123456789abcdef"
"""Replies are spread over 16 records by their digest's first digit, so that each record stays small."""
_ENTRY_BYTES = 256
_RENEW_SECONDS = 3600
"""A reply that is still asked for is stored again this often, so that it is not the first evicted."""


class Remembered(Struct, frozen=True):
    body: bytes
    headers: dict[str, str]
    at: float


class _Shard(Struct, frozen=True):
    replies: dict[str, Remembered] = {}


class HandshakeCache:
    """At most 8 MiB for the namespace. While NATS is away, it has only what this process has seen."""

    def __init__(self, state: State) -> None:
        self._shards = {digit: Record(state, f"protocol.replies.{digit}", _Shard()) for digit in _SHARDS}

    async def get(self, question: object) -> Remembered | None:
        """`question` is whatever decides the reply, as plain values. Only its digest is stored."""
        name = _digest(question)
        shard = self._shards[name[0]]
        if seen := shard.value.replies.get(name):
            return seen
        async with patience.best_effort():
            await shard.load()
        return shard.value.replies.get(name)

    async def put(self, question: object, body: bytes, headers: dict[str, str]) -> None:
        name, new = _digest(question), Remembered(body, headers, time.time())
        shard = self._shards[name[0]]
        old = shard.value.replies.get(name)
        if old and (old.body, old.headers) == (body, headers) and new.at < old.at + _RENEW_SECONDS:
            return
        async with patience.best_effort():
            await shard.update(lambda stored: _fit(stored.replies | {name: new}))


def _fit(replies: dict[str, Remembered]) -> _Shard:
    kept, room = {}, _SHARD_BYTES
    for name, reply in sorted(replies.items(), key=lambda item: -item[1].at):
        if (size := len(reply.body) + _ENTRY_BYTES) <= room:
            kept[name], room = reply, room - size
    return _Shard(kept)


def _digest(question: object) -> str:
    return hashlib.sha256(ascii(question).encode()).hexdigest()[:32]
