"""ClickHouse's last good replies to what clients ask before they insert, kept in NATS for an outage."""

import asyncio
import contextlib
import hashlib
import time

from msgspec import Struct

from sidecar.api.protocol.trials import PATIENCE_SECONDS
from sidecar.queue.errors import NatsAway, TooLarge, UnknownFormat
from sidecar.queue.state import Record, State

MAX_REPLY_BYTES = 256 << 10
_SHELF_BYTES = 512 << 10
_SHELVES = "0123456789abcdef"
_ENTRY_BYTES = 256
_RENEW_SECONDS = 3600
"""A reply that is still asked for is stored again this often, so that it is not the one to make room."""


class Remembered(Struct, frozen=True):
    body: bytes
    headers: dict[str, str]
    at: float


class _Shelf(Struct, frozen=True):
    replies: dict[str, Remembered] = {}


class Memory:
    """At most 8 MiB for the namespace. While NATS is away it makes do with what this process has seen."""

    def __init__(self, state: State) -> None:
        self._shelves = {digit: Record(state, f"protocol.replies.{digit}", _Shelf()) for digit in _SHELVES}

    async def recall(self, question: object) -> Remembered | None:
        """`question` is whatever decides the reply, as plain values. Only its digest is stored."""
        name = _digest(question)
        shelf = self._shelves[name[0]]
        if seen := shelf.value.replies.get(name):
            return seen
        with contextlib.suppress(NatsAway, UnknownFormat, TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                await shelf.load()
        return shelf.value.replies.get(name)

    async def keep(self, question: object, body: bytes, headers: dict[str, str]) -> None:
        name, new = _digest(question), Remembered(body, headers, time.time())
        shelf = self._shelves[name[0]]
        old = shelf.value.replies.get(name)
        if old and (old.body, old.headers) == (body, headers) and new.at < old.at + _RENEW_SECONDS:
            return
        with contextlib.suppress(NatsAway, UnknownFormat, TooLarge, TimeoutError):
            async with asyncio.timeout(PATIENCE_SECONDS):
                await shelf.update(lambda stored: _fit(stored.replies | {name: new}))


def _fit(replies: dict[str, Remembered]) -> _Shelf:
    kept, room = {}, _SHELF_BYTES
    for name, reply in sorted(replies.items(), key=lambda item: -item[1].at):
        if (size := len(reply.body) + _ENTRY_BYTES) <= room:
            kept[name], room = reply, room - size
    return _Shelf(kept)


def _digest(question: object) -> str:
    return hashlib.sha256(ascii(question).encode()).hexdigest()[:32]
