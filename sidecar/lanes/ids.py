"""The ids of the rows that a table has taken lately. Their stream is a stored format: see docs/storage.md."""

import itertools
import struct
from array import array
from collections import defaultdict, deque
from collections.abc import Mapping
from typing import NamedTuple

import msgspec
from msgspec import Struct

from sidecar.jetstream.api import JetStream, Message
from sidecar.jetstream.errors import UnknownFormat

VERSION = 1
ID_BYTES = 16
MAX_IDS_A_MESSAGE = 20_000

_STORED_BYTES_AN_ID = 32
"""An id, and its time or its share of a message's overhead."""
_ID, _TIME = struct.Struct(f"{ID_BYTES}s"), struct.Struct("d")
_IDS_A_BUCKET = 32


class _Block(Struct, array_like=True):
    version: int
    token: str
    """Of the insert that took these rows."""
    runs: list[tuple[float, bytes]]
    """When rows came in, and their ids end to end."""


class _Kept(NamedTuple):
    seq: int
    newest: float
    buckets: "array[int]"
    """The bucket of each of its ids."""


def stream_name(namespace: str, lane: str) -> str:
    return f"sidecar-ids_{namespace}_{lane}"


class IdLog:
    """Held by the lane's worker. An id is added only after its row has landed, so losing ids loses no row."""

    def __init__(self, jetstream: JetStream, namespace: str, lane: str, capacity: int) -> None:
        self.capacity = capacity
        self._jetstream = jetstream
        self._name, self._subject = stream_name(namespace, lane), f"sidecar-ids.{namespace}.{lane}"
        self._buckets: defaultdict[int, bytes] = defaultdict(bytes)
        """Ids and their times end to end, oldest first. A dict would take over twice the memory."""
        self._bucket_count = capacity // _IDS_A_BUCKET + 1
        self._kept: deque[_Kept] = deque()
        self._count = 0
        self._last_insert: list[_Block] = []

    async def load(self, replicas: int) -> None:
        """Makes the stream if need be, and reads it."""
        config = {
            "name": self._name,
            "subjects": [self._subject],
            "storage": "file",
            "num_replicas": replicas,
            "max_bytes": _STORED_BYTES_AN_ID * self.capacity + (8 << 20),
            "discard": "old",
            "allow_direct": True,
        }
        info = await self._jetstream.create(config)
        if info.max_bytes != config["max_bytes"]:
            await self._jetstream.update(info.config | {"max_bytes": config["max_bytes"]})
        last = max(0, info.state.first_seq - 1)
        while last < info.state.last_seq:
            page = await self._jetstream.read(self._name, self._subject, last + 1, 1000)
            # A replica can lag or be damaged, so the leader is asked for what it leaves out.
            whole = [m for seq, m in enumerate(page, last + 1) if m.seq == seq]
            found: list[Message | None] = [*whole] or [await self._jetstream.get(self._name, seq=last + 1)]
            last += len(found)
            for message in filter(None, found):
                block = msgspec.msgpack.decode(message.data, type=_Block)
                if block.version != VERSION:
                    raise UnknownFormat(f"stream {self._name}", block.version)
                self._keep(message.seq, block)

    def last_seen(self, row_id: bytes) -> float | None:
        """When the row came in that has this id and has landed."""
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

    async def add(self, token: str, ids: Mapping[bytes, float]) -> None:
        own = self.added_by(token)
        new = itertools.filterfalse(own.__contains__, ids)
        while some := list(itertools.islice(new, MAX_IDS_A_MESSAGE)):
            runs = [(at, b"".join(run)) for at, run in itertools.groupby(some, ids.__getitem__)]
            block = _Block(VERSION, token, runs)
            message = (self._subject, msgspec.msgpack.encode(block))
            self._keep((await self._jetstream.publish([message], first={}, last={})).seq, block)

    async def forget(self, before: float, most: int) -> float | None:
        """Drops the ids from before this time. If more must go to leave `most`, returns the newest's time."""
        cut, through = None, 0
        while self._kept and (self._kept[0].newest < before or self._count > most):
            through, newest, buckets = self._kept.popleft()
            cut = newest if newest >= before else cut
            self._count -= len(buckets)
            for number in buckets:
                self._buckets[number] = self._buckets[number][ID_BYTES + _TIME.size :]
        await self._jetstream.purge(self._name, through)
        return cut

    def _keep(self, seq: int, block: _Block) -> None:
        numbers = array("I")
        for at, ids in block.runs:
            time = _TIME.pack(at)
            for (row_id,) in _ID.iter_unpack(ids):
                numbers.append(number := hash(row_id) % self._bucket_count)
                self._buckets[number] += row_id + time
        self._kept.append(_Kept(seq, max(at for at, _ in block.runs), numbers))
        self._count += len(numbers)
        self._last_insert = [*(other for other in self._last_insert if other.token == block.token), block]
