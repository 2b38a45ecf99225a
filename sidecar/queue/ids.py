"""The ids of the rows that a table has taken lately. Their stream is a stored format: see docs/storage.md."""

import itertools
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct

from sidecar.queue.errors import UnknownFormat
from sidecar.queue.jetstream import JetStream, Message

VERSION = 1
ID_BYTES = 16
MAX_IDS_A_MESSAGE = 20_000

_STORED_BYTES_AN_ID = 32
"""An id, and its time or its share of a message's overhead."""


class _Block(Struct, array_like=True):
    version: int
    token: str
    """Of the insert that took these rows."""
    runs: list[tuple[float, bytes]]
    """When rows came in, and their ids end to end."""

    def ids(self) -> Iterator[tuple[bytes, float]]:
        for at, ids in self.runs:
            yield from ((ids[start : start + ID_BYTES], at) for start in range(0, len(ids), ID_BYTES))


class _Kept(NamedTuple):
    seq: int
    newest: float
    block: _Block


def stream_name(namespace: str, lane: str) -> str:
    return f"sidecar-ids_{namespace}_{lane}"


class IdLog:
    """Held by the lane's worker. An id is added only after its row has landed, so losing ids loses no row."""

    def __init__(self, jetstream: JetStream, namespace: str, lane: str, capacity: int) -> None:
        self.capacity = capacity
        self._jetstream = jetstream
        self._name, self._subject = stream_name(namespace, lane), f"sidecar-ids.{namespace}.{lane}"
        self._times: dict[bytes, float] = {}
        self._kept: deque[_Kept] = deque()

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
        return self._times.get(row_id)

    def added_by(self, token: str) -> set[bytes]:
        """The ids that an earlier try of this insert added, before a crash kept the cursor from moving."""
        own = itertools.takewhile(lambda kept: kept.block.token == token, reversed(self._kept))
        return {row_id for kept in own for row_id, _ in kept.block.ids()}

    async def add(self, token: str, ids: Sequence[tuple[bytes, float]]) -> None:
        for start in range(0, len(ids), MAX_IDS_A_MESSAGE):
            runs = itertools.groupby(ids[start : start + MAX_IDS_A_MESSAGE], key=lambda pair: pair[1])
            block = _Block(VERSION, token, [(at, b"".join(pair[0] for pair in run)) for at, run in runs])
            message = (self._subject, msgspec.msgpack.encode(block))
            last = (await self._jetstream.publish([message], first={}, last={})).seq
            self._keep(last, block)

    async def forget(self, before: float, most: int) -> float | None:
        """Drops the ids from before this time. If more must go to leave `most`, returns the newest's time."""
        cut, through = None, 0
        while self._kept and (self._kept[0].newest < before or len(self._times) > most):
            through, newest, block = self._kept.popleft()
            cut = newest if newest >= before else cut
            for row_id, at in block.ids():
                if self._times.get(row_id) == at:
                    del self._times[row_id]
        await self._jetstream.purge(self._name, through)
        return cut

    def _keep(self, seq: int, block: _Block) -> None:
        # A replayed row can have come long before the last one with its id.
        self._times.update((row_id, max(at, self._times.get(row_id, at))) for row_id, at in block.ids())
        self._kept.append(_Kept(seq, max(at for at, _ in block.runs), block))
