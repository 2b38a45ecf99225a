"""What clients and the sidecar ask ClickHouse before an insert, with the answers kept for an outage."""

import asyncio
import base64
import contextlib
import hashlib
import time

from msgspec import Struct

from sidecar.api.protocol import patience
from sidecar.api.protocol.logins import Identity
from sidecar.clickhouse.passthrough import NoReply, Passthrough
from sidecar.jetstream.state import Record, State
from sidecar.model import MAX_NAME_BYTES
from sidecar.tasks import Tasks

MAX_REPLY_BYTES = 256 << 10
_SHARD_BYTES = 512 << 10
_SHARDS = "0123456789abcdef"
"""Replies are spread over 16 records by their digest's first digit, so that each record stays small."""
_ENTRY_BYTES = 256
_RENEW_SECONDS = 3600
"""A reply that is still asked for is stored again this often, so that it is not the first evicted."""
_QUESTION = "/?query=SELECT+currentDatabase()+FORMAT+RawBLOB"
_REFRESH_SECONDS = 60
_RETRY_SECONDS = 2


class Remembered(Struct, frozen=True):
    body: bytes
    headers: dict[str, str]
    at: float


class _Shard(Struct, frozen=True):
    replies: dict[str, Remembered] = {}


class HandshakeCache:
    """ClickHouse's last good replies, at most 8 MiB of them, in NATS and in this process's memory."""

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


class DefaultDatabases:
    """The database that ClickHouse gives a login whose request names none."""

    def __init__(self, passthrough: Passthrough, handshakes: HandshakeCache, tasks: Tasks) -> None:
        self._passthrough = passthrough
        self._handshakes = handshakes
        self._tasks = tasks
        self._found: dict[tuple[str, str], str] = {}
        self._asked: dict[tuple[str, str], tuple[asyncio.Task[None], float]] = {}

    async def of(self, identity: Identity) -> str:
        """If ClickHouse has never been there to ask, the tenant's own database."""
        who, now = (identity.tenant.server, identity.login.user), time.monotonic()
        asking, began = self._asked.get(who, (None, 0.0))
        pause = _REFRESH_SECONDS if who in self._found else _RETRY_SECONDS
        if not asking or (asking.done() and now > began + pause):
            asking = self._tasks.spawn(self._ask(identity, who), "ask ClickHouse")
            self._asked[who] = asking, (began := now)
        if who not in self._found and (left := began + patience.SECONDS - now) > 0:
            await asyncio.wait([asking], timeout=left)
        if who not in self._found and (remembered := await self._handshakes.get(who)):
            self._found.setdefault(who, remembered.body.decode(errors="replace"))
        return self._found.get(who) or identity.tenant.settings.clickhouse.database

    async def _ask(self, identity: Identity, who: tuple[str, str]) -> None:
        client, login = identity.tenant.client, identity.login
        basic = base64.b64encode(f"{login.user}:{login.password.value}".encode()).decode()
        asking = self._passthrough.send(client, "GET", _QUESTION, {"Authorization": f"Basic {basic}"})
        with contextlib.suppress(NoReply, TimeoutError):
            async with asyncio.timeout(client.settings.timeout), asking as reply:
                name = await reply.start(MAX_NAME_BYTES)
            if reply.status == 200 and name and (text := name.decode(errors="replace")).isprintable():
                self._found[who] = text
                await self._handshakes.put(who, name, {})
