"""The part of JetStream's API that we use.

It goes over nats-py's public `publish` and `subscribe`. nats-py's own stream and KV calls do not serve:

- They have no batched get and no atomic publish.
- Their stream info drops the server's clock and the messages' times, and their list drops the streams that
  did not answer. Their stream config drops the fields that they do not know, which an update then resets.
- Their KV reads ask any replica, and on three nodes 2% of those were older than an acknowledged write.
- A request waits out its timeout when the connection drops, where ours fails at once.
"""

import asyncio
import base64
import contextlib
import secrets
from collections.abc import Sequence
from datetime import datetime
from typing import Any, NamedTuple, TypeVar

import msgspec
from msgspec import Struct, field

from sidecar.queue.connection import Connection, status
from sidecar.queue.errors import Conflict, NatsAway, Refused

T = TypeVar("T")

STREAM_FULL = 10077
STORE_FULL = (10002, 10023, 10047)
DUPLICATE_IN_BATCH = 10201
_NAME_IN_USE = 10058
_NO_STREAM = 10059
_NO_MESSAGE = 10037
_NOT_DELETED = (10043, 10057)
_WRONG_LAST_SEQUENCE = (10071, 10164)

READ_BYTES = 2 << 20
"""One read's replies. All reads at once stay far from the 64 MB at which NATS drops a client."""
_READS_AT_ONCE = 8


class StreamState(Struct):
    messages: int
    bytes: int
    first_seq: int
    last_seq: int
    first_ts: datetime
    last_ts: datetime
    subjects: dict[str, int] = {}


class Peer(Struct):
    name: str


class Placement(Struct):
    name: str = ""
    """The cluster's; empty on a single server."""
    leader: str = ""
    replicas: list[Peer] = []
    """The followers."""


class StreamInfo(Struct):
    config: dict[str, Any]
    state: StreamState
    ts: datetime
    cluster: Placement = field(default_factory=Placement)

    @property
    def max_bytes(self) -> int:
        return int(self.config["max_bytes"])

    @property
    def oldest_seconds(self) -> float:
        """By the server's clock alone."""
        return max(0.0, (self.ts - self.state.first_ts).total_seconds()) if self.state.messages else 0.0


class Message(NamedTuple):
    seq: int
    subject: str
    data: bytes


class Ack(Struct):
    seq: int
    duplicate: bool = False


class Account(Struct):
    limits: dict[str, Any]
    tiers: dict[str, "Account"] = {}

    def max_streams(self, replicas: int) -> int:
        """Not above 0 if there is no limit."""
        return int(self.tiers.get(f"R{replicas}", self).limits["max_streams"])


class _Error(Struct):
    err_code: int = 0
    description: str = ""


class _Reply(Struct):
    error: _Error | None = None


class _Streams(Struct):
    total: int
    streams: list[StreamInfo] | None
    missing: list[str] | None = None


class JetStream:
    def __init__(self, connection: Connection) -> None:
        self.connection = connection
        self._reading = asyncio.Semaphore(_READS_AT_ONCE)

    async def account(self) -> Account:
        return await self._api("INFO", {}, Account)

    async def try_stream(self, replicas: int, size: int) -> StreamInfo:
        """Makes an empty stream outside every namespace and deletes it, to see whether it is `Refused`."""
        name = f"sidecar-check-{secrets.token_hex(6)}"
        try:
            return await self.create(
                {"name": name, "storage": "file", "num_replicas": replicas, "max_bytes": size}
            )
        finally:
            with contextlib.suppress(Refused):
                await self._api(f"STREAM.DELETE.{name}", {}, _Reply)

    async def create(self, config: dict[str, Any]) -> StreamInfo:
        """Makes the stream, or returns the one that has its name."""
        try:
            return await self._api(f"STREAM.CREATE.{config['name']}", config, StreamInfo)
        except Refused as error:
            if error.code != _NAME_IN_USE:
                raise
        return await self._api(f"STREAM.INFO.{config['name']}", {}, StreamInfo)

    async def info(self, stream: str, *, subjects: bool = False) -> StreamInfo | None:
        """The leader's view."""
        try:
            return await self._api(
                f"STREAM.INFO.{stream}", {"subjects_filter": ">"} if subjects else {}, StreamInfo
            )
        except Refused as error:
            if error.code != _NO_STREAM:
                raise
        return None

    async def update(self, config: dict[str, Any]) -> StreamInfo:
        """`config` must be whole: a field left out is reset, and the default discard policy deletes."""
        return await self._api(f"STREAM.UPDATE.{config['name']}", config, StreamInfo)

    async def streams(self, subject: str) -> list[StreamInfo]:
        """The streams under `subject`, but for any that has no leader just now."""
        found: list[StreamInfo] = []
        offset = 0
        while True:
            page = await self._api("STREAM.LIST", {"subject": subject, "offset": offset}, _Streams)
            found += page.streams or ()
            offset += (size := len(page.streams or ()) + len(page.missing or ()))
            if not size or offset >= page.total:
                return found

    async def purge(self, stream: str, subject: str, through: int) -> None:
        """Removes messages up to `through`. The subject keeps a late purge off a stream made anew."""
        if through > 0:  # a bound of 0, and of 1 on older servers, means everything
            await self._api(f"STREAM.PURGE.{stream}", {"filter": subject, "seq": through + 1}, _Reply)

    async def delete(self, stream: str, seq: int) -> None:
        try:
            await self._api(f"STREAM.MSG.DELETE.{stream}", {"seq": seq, "no_erase": True}, _Reply)
        except Refused as error:
            if error.code not in _NOT_DELETED:
                raise

    async def get(self, stream: str, **which: int | str) -> Message | None:
        """One message, from the leader: by `seq` or by `last_by_subj`."""
        try:
            found = (await self._api(f"STREAM.MSG.GET.{stream}", which, dict))["message"]
        except Refused as error:
            if error.code != _NO_MESSAGE:
                raise
            return None
        return Message(found["seq"], found["subject"], base64.b64decode(found.get("data", "")))

    async def read(
        self, stream: str, subject: str, start: int, count: int, size: int = READ_BYTES
    ) -> list[Message]:
        """Messages from `start` on, from any replica: a short or empty answer may only mean "ask again"."""
        request = {"seq": start, "next_by_subj": subject, "batch": count, "max_bytes": min(size, READ_BYTES)}
        async with self._reading:
            *stored, end = await self.connection.request(
                f"$JS.API.DIRECT.GET.{stream}", msgspec.json.encode(request), many=True
            )
        if status(end) not in ("204", "404"):
            raise NatsAway(f"reading {stream} gave {end.headers}")
        return [
            Message(int(m.headers["Nats-Sequence"]), m.headers["Nats-Subject"], m.data)
            for m in stored
            if m.headers
        ]

    async def publish(
        self, messages: Sequence[tuple[str, bytes]], *, first: dict[str, str], last: dict[str, str]
    ) -> Ack:
        """Stores all or none, with these headers on the first and the last. The ack is the last's."""
        if len(messages) == 1:
            return _decode((await self.connection.request(*messages[0], first | last or None))[0].data, Ack)
        batch = secrets.token_hex(8)
        for number, (subject, data) in enumerate(messages, 1):
            headers = {"Nats-Batch-Id": batch, "Nats-Batch-Sequence": str(number)}
            if number == 1:
                headers |= first
            if number == len(messages):
                headers |= last | {"Nats-Batch-Commit": "1"}
            # Each is answered before the next is sent, which keeps a large write out of the client's buffer.
            (reply,) = await self.connection.request(subject, data, headers)
            if reply.data:
                _decode(reply.data, _Reply)
        return _decode(reply.data, Ack)

    async def remembers(self, subject: str, message_id: str) -> bool:
        """Whether a message with this id was stored. It stores nothing, and a full stream answers too.

        JetStream has no such call. But it checks a batch's ids first, and this batch fails the next check.
        """
        headers = {
            "Nats-Batch-Id": secrets.token_hex(8),
            "Nats-Batch-Sequence": "1",
            "Nats-Batch-Commit": "1",
            "Nats-Msg-Id": message_id,
            "Nats-Expected-Last-Subject-Sequence": str(2**59),
        }
        try:
            _decode((await self.connection.request(subject, b"", headers))[0].data, Ack)
        except Conflict:
            pass
        except Refused as error:
            if error.code != DUPLICATE_IN_BATCH:
                raise
            return True
        return False

    async def _api(self, call: str, body: dict[str, Any], kind: type[T]) -> T:
        (reply,) = await self.connection.request(
            f"$JS.API.{call}", msgspec.json.encode(body) if body else b""
        )
        return _decode(reply.data, kind)


def _decode(data: bytes, kind: type[T]) -> T:
    if b'"error"' in data and (error := msgspec.json.decode(data, type=_Reply).error):
        if error.err_code in _WRONG_LAST_SEQUENCE:
            raise Conflict(error.description)
        raise Refused(error.err_code, error.description)
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as problem:
        raise NatsAway(f"JetStream's reply could not be read: {problem}") from None
