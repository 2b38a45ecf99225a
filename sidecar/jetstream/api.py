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

from sidecar.jetstream.connection import Connection, status
from sidecar.jetstream.disk import FOR_NATS, Disk
from sidecar.jetstream.errors import Conflict, NatsAway, NoAnswer, NoResponder, NoStream, Refused, Sealed

T = TypeVar("T")

STREAM_FULL = 10077
STORE_FULL = (10002, 10023, 10047)
DUPLICATE_IN_BATCH = 10201
_DUPLICATE_IN_PROGRESS = 10158
_NAME_IN_USE = 10058
_NO_STREAM = 10059
_SEALED = 10109
_NO_MESSAGE = 10037
_NOT_DELETED = (10043, 10057)
_WRONG_LAST_SEQUENCE = (10071, 10164)
_TEMPORARY = (10004, 10007, 10008, 10009, 10118, 10163, 10167, 10176, 10194, 10210)
"""Elections, servers that are down, and overload."""
_REMEDIES = {
    10002: "raise the NATS account's max_file, or lower queue.max_bytes and dead_letters.max_bytes",
    10005: "start the NATS servers that are down, raise their max_file_store, or lower nats.replicas",
    10023: "raise the NATS server's max_file_store, or make room on its disk",
    10027: "raise the NATS account's max_streams: a table takes two, and more for ids",
    10047: "raise the NATS server's max_file_store or the account's max_file",
    10054: "remove the limit on the size of a message from the stream",
    10122: "raise the NATS account's disk_max_stream_bytes to at least queue.max_bytes",
}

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

    @property
    def rows(self) -> int:
        """Each subject ends in the number of rows that a message of it completes."""
        return sum(int(subject.rpartition(".")[2]) * count for subject, count in self.subjects.items())


class Peer(Struct):
    name: str
    current: bool = False


class ClusterInfo(Struct):
    name: str = ""
    """The cluster's; empty on a single server."""
    leader: str = ""
    replicas: list[Peer] = []
    """The followers."""


class StreamInfo(Struct):
    config: dict[str, Any]
    state: StreamState
    ts: datetime
    cluster: ClusterInfo = field(default_factory=ClusterInfo)
    first_seen_for: float = 0
    last_seen_for: float = 0
    """Not from NATS: how long this process has known of the first and the last message, in seconds."""

    @property
    def is_sealed(self) -> bool:
        return bool(self.config.get("sealed"))

    @property
    def has_leader(self) -> bool:
        """Without one, a server still answers for the stream, with a state that is empty or old."""
        return bool(self.cluster.leader or not self.cluster.name)

    @property
    def max_bytes(self) -> int:
        return int(self.config["max_bytes"])

    @property
    def oldest_seconds(self) -> float:
        """By the server's clock, unless that has stepped back and ours says more."""
        age = (self.ts - self.state.first_ts).total_seconds()
        return max(age, self.first_seen_for) if self.state.messages else 0.0

    @property
    def idle_seconds(self) -> float:
        return max((self.ts - self.state.last_ts).total_seconds(), self.last_seen_for)


class Listing(NamedTuple):
    streams: list[StreamInfo]
    unavailable: dict[str, StreamInfo | None]
    """By name, the streams that have no leader. Of their info, if there is any, only the config is true."""


class Message(NamedTuple):
    seq: int
    subject: str
    data: bytes
    time: str
    """When it was stored, in RFC 3339. Every replica has the same."""


class Ack(Struct):
    seq: int


class Account(Struct):
    limits: dict[str, Any]
    tiers: dict[str, "Account"] = {}

    def max_streams(self, replicas: int) -> int:
        """Not above 0 if there is no limit."""
        return int(self.tiers.get(f"R{replicas}", self).limits["max_streams"])


class _Error(Struct):
    err_code: int = 0
    description: str = ""


class _ApiReply(Struct):
    error: _Error | None = None


class _Streams(Struct):
    total: int
    limit: int
    streams: list[StreamInfo] | None
    missing: list[str] | None = None


class JetStream:
    def __init__(self, connection: Connection, disk: Disk | None = None) -> None:
        """With embedded NATS's `disk`, a write that it has no room for raises `DiskFull` and is not sent."""
        self.connection = connection
        self.disk = disk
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
                await self.destroy(name)

    async def create(self, config: dict[str, Any]) -> StreamInfo:
        """Makes the stream, or returns the one that has its name."""
        self._require_room()
        try:
            return await self._api(f"STREAM.CREATE.{config['name']}", config, StreamInfo)
        except Refused as error:
            if error.code != _NAME_IN_USE:
                raise
        return await self._api(f"STREAM.INFO.{config['name']}", {}, StreamInfo)

    async def info(self, stream: str, *, subjects: bool = False) -> StreamInfo | None:
        """The leader's view."""
        request = {"subjects_filter": ">"} if subjects else {}
        try:
            info = await self._api(f"STREAM.INFO.{stream}", request, StreamInfo)
        except NoStream:
            return None
        if not info.has_leader:
            raise NoResponder(f"stream {stream} has no leader")
        return info

    async def update(self, config: dict[str, Any]) -> StreamInfo:
        """`config` must be whole: a field left out is reset, and the default discard policy deletes."""
        self._require_room()
        return await self._api(f"STREAM.UPDATE.{config['name']}", config, StreamInfo)

    async def streams(self, subject: str) -> Listing:
        """Every stream under `subject`."""
        listing, offset = Listing([], {}), 0
        while True:
            page = await self._api("STREAM.LIST", {"subject": subject, "offset": offset}, _Streams)
            missing = dict.fromkeys(page.missing or ())
            listing.unavailable.update(missing)
            for info in page.streams or ():
                if info.config["name"] in missing or not info.has_leader:
                    listing.unavailable[info.config["name"]] = info
                else:
                    listing.streams.append(info)
            offset += page.limit
            if offset >= page.total:
                return listing

    async def destroy(self, stream: str) -> None:
        with contextlib.suppress(NoStream):
            await self._api(f"STREAM.DELETE.{stream}", {}, _ApiReply)

    async def elect(self, stream: str, server: str) -> None:
        """Asks the stream's leader to hand over to this replica. Only `info` tells whether it did."""
        await self._api(f"STREAM.LEADER.STEPDOWN.{stream}", {"placement": {"preferred": server}}, _ApiReply)

    async def purge(self, stream: str, through: int) -> None:
        """Removes messages up to `through`."""
        if through > 0:  # a bound of 0, and of 1 on older servers, means everything
            self._require_room()
            await self._api(f"STREAM.PURGE.{stream}", {"seq": through + 1}, _ApiReply)

    async def purge_subject(self, stream: str, subject: str) -> None:
        """Only for a small stream: NATS reads all of it into memory for this."""
        await self._api(f"STREAM.PURGE.{stream}", {"filter": subject}, _ApiReply)

    async def delete(self, stream: str, seq: int) -> None:
        self._require_room()
        try:
            await self._api(f"STREAM.MSG.DELETE.{stream}", {"seq": seq, "no_erase": True}, _ApiReply)
        except Refused as error:
            if error.code not in _NOT_DELETED:
                raise

    async def get(self, stream: str, **which: int | str) -> Message | None:
        """One message, from the leader: by `seq`, by `last_by_subj`, or from `seq` on with `next_by_subj`."""
        try:
            found = (await self._api(f"STREAM.MSG.GET.{stream}", which, dict))["message"]
        except Refused as error:
            if error.code != _NO_MESSAGE:
                raise
            return None
        return Message(found["seq"], found["subject"], base64.b64decode(found.get("data", "")), found["time"])

    async def read(
        self, stream: str, subject: str, start: int, count: int, size: int = READ_BYTES
    ) -> list[Message]:
        """Messages from `start` on, from any replica. One that lags or is damaged leaves some out."""
        request = {"seq": start, "next_by_subj": subject, "batch": count, "max_bytes": min(size, READ_BYTES)}
        async with self._reading:
            *stored, end = await self.connection.request(
                f"$JS.API.DIRECT.GET.{stream}", msgspec.json.encode(request), many=True
            )
        if status(end) not in ("204", "404"):
            raise NatsAway(f"reading {stream} gave {end.headers}")
        return [
            Message(int(h["Nats-Sequence"]), h["Nats-Subject"], m.data, h["Nats-Time-Stamp"])
            for m in stored
            if (h := m.headers)
        ]

    async def publish(
        self, messages: Sequence[tuple[str, bytes]], *, first: dict[str, str], last: dict[str, str]
    ) -> Ack:
        """Stores all or none, with these headers on the first and the last. The ack is the last's.

        The last must be the largest. If the stream's limit falls while nats-server 2.12.8 commits a batch, it
        skips each message that no longer fits, and reports only on the last.
        """
        self._require_room(messages)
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
                _decode(reply.data, _ApiReply)
        return _decode(reply.data, Ack)

    async def remembers(self, subject: str, message_id: str) -> bool:
        """Whether a message with this id was stored. It stores nothing, and a full stream answers too.

        JetStream has no such call. But it checks a batch's ids first, and this batch fails the next check.
        """
        self._require_room()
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

    def _require_room(self, messages: Sequence[tuple[str, bytes]] = ()) -> None:
        """NATS notes even a purge on its disk, and writes an atomic batch there twice."""
        if self.disk:
            self.disk.require(2 * sum(len(data) for _, data in messages), keep=FOR_NATS)

    async def _api(self, call: str, body: dict[str, Any], kind: type[T]) -> T:
        (reply,) = await self.connection.request(
            f"$JS.API.{call}", msgspec.json.encode(body) if body else b""
        )
        return _decode(reply.data, kind)


def is_full(error: Exception) -> bool:
    """Whether a write met its stream's `max_bytes`. The code alone also stands for a fault of the disk."""
    return isinstance(error, Refused) and error.code == STREAM_FULL and "bytes" in error.description


def _decode(data: bytes, kind: type[T]) -> T:
    if b'"error"' in data and (error := msgspec.json.decode(data, type=_ApiReply).error):
        if error.err_code in _WRONG_LAST_SEQUENCE:
            raise Conflict(error.description)
        if error.err_code == _NO_STREAM:
            raise NoStream(f"JetStream says: {error.description}")
        if error.err_code == _SEALED:
            raise Sealed("the table's buffer is being retired, and a new one follows")
        if error.err_code == _DUPLICATE_IN_PROGRESS:
            raise NoAnswer("an earlier try of this write is still being replicated")
        if error.err_code in _TEMPORARY:
            raise NatsAway(f"JetStream is not available: {error.description} ({error.err_code})")
        remedy = _REMEDIES.get(error.err_code, "see the NATS server's log")
        raise Refused(error.err_code, error.description, remedy)
    try:
        return msgspec.json.decode(data, type=kind)
    except msgspec.DecodeError as problem:
        raise NatsAway(f"JetStream's reply could not be read: {problem}") from None
