"""Lets small writes to one stream share an fsync, while each keeps a message and an id of its own."""

import asyncio
from collections.abc import Sequence
from typing import NamedTuple

from sidecar.jetstream.api import DUPLICATE_IN_BATCH, Ack, is_full
from sidecar.jetstream.errors import InProgress, NatsAway, NoAnswer, Refused
from sidecar.lanes.stream import Stream, Write
from sidecar.tasks import Tasks

_SMALL_BYTES = 16 << 10
_LEAST_IN_BATCH = 12
"""NATS stages an atomic batch in files of its own, which costs about as much as this many fsyncs."""
_MOST_IN_BATCH = 256
_LARGE_AT_ONCE = 16
"""Well under the 50 atomic batches that a stream lets be in flight."""


class _Waiting(NamedTuple):
    write: Write
    write_id: str
    epoch: str
    ack: asyncio.Future[Ack]


class Rounds:
    """Small writes that arrive while others are in flight go out together, in the next round.

    JetStream checks the id of each message of an atomic batch, so a key holds as it does for a lone write.
    """

    def __init__(self, stream: Stream, tasks: Tasks) -> None:
        self._stream = stream
        self._tasks = tasks
        self._large = asyncio.Semaphore(_LARGE_AT_ONCE)
        self._waiting: list[_Waiting] = []
        self._busy = False

    async def append(self, write: Write, write_id: str) -> Ack:
        """As `Stream.append`. It stores the write in the stream's epoch of now, or not at all."""
        epoch = self._stream.epoch
        if write.size > _SMALL_BYTES or len(write.messages) > 1:
            async with self._large:
                return await self._append(write, write_id, epoch)
        if self._busy:
            self._waiting.append(waiting := _Waiting(write, write_id, epoch, asyncio.Future()))
            return await waiting.ack
        self._busy = True
        try:
            return await self._append(write, write_id, epoch)
        finally:
            self._busy = bool(self._waiting)
            if self._busy:
                self._tasks.spawn(self._drain(), "shared writes")

    async def _append(self, write: Write, write_id: str, epoch: str) -> Ack:
        if epoch != self._stream.epoch:
            raise NatsAway("the table's buffer was made anew")
        return await self._stream.append(write, write_id=write_id)

    async def _drain(self) -> None:
        try:
            while writes := self._waiting[:_MOST_IN_BATCH]:
                del self._waiting[:_MOST_IN_BATCH]
                if len(writes) >= _LEAST_IN_BATCH:  # an atomic batch must end with its largest message
                    writes.sort(key=lambda each: len(each.write.messages[0]) + len(each.write_id))
                for waiting, result in zip(writes, await self._round(writes), strict=True):
                    if waiting.ack.done():  # its request was cancelled
                        continue
                    if isinstance(result, BaseException):
                        waiting.ack.set_exception(result)
                    else:
                        waiting.ack.set_result(result)
        finally:
            self._busy = False

    async def _round(self, writes: list[_Waiting]) -> Sequence[Ack | BaseException]:
        if len(writes) >= _LEAST_IN_BATCH and all(each.epoch == self._stream.epoch for each in writes):
            try:
                return await self._stream.append_each([(each.write, each.write_id) for each in writes])
            except InProgress:
                pass  # Nothing of this batch was stored, and only one of its writes need be in doubt.
            except Refused as error:
                # These two are found before anything is stored. Alone, each write gets an answer of its own.
                if not (error.code == DUPLICATE_IN_BATCH or is_full(error)):
                    return [NoAnswer(str(error))] * len(writes)  # a full disk can tear a batch anywhere
            except Exception as error:
                return [error] * len(writes)
        alone = (self._append(each.write, each.write_id, each.epoch) for each in writes)
        return await asyncio.gather(*alone, return_exceptions=True)
