"""A lane's cursor, as its worker holds it."""

import asyncio
from typing import Any

import structlog
from msgspec.structs import replace

from sidecar.queue.jetstream import StreamInfo
from sidecar.queue.lane import Lane
from sidecar.queue.records import Cursor, Intent

log = structlog.get_logger()

_SECOND_LOOK_SECONDS = 1


class Progress:
    """Changes are noted in memory until the next `save`, which must precede whatever depends on them.

    Every `save` is a compare-and-set, so it also proves that nobody else has worked the lane meanwhile.
    """

    def __init__(self, lane: Lane) -> None:
        self.cursor = Cursor()
        self.owes_purge = False
        """A batch has been committed, and is left to `purge`."""
        self._lane = lane
        self._revision = 0

    @property
    def intent(self) -> Intent:
        assert self.cursor.intent
        return self.cursor.intent

    async def load(self) -> None:
        self.owes_purge = False
        self.cursor, self._revision = await self._lane.cursor.read()

    def note(self, **changes: Any) -> None:
        self.cursor = replace(self.cursor, **changes)

    def note_intent(self, **changes: Any) -> None:
        self.note(intent=replace(self.intent, **changes))

    async def save(self, **changes: Any) -> None:
        """If it raises, `changes` are not noted either."""
        cursor = replace(self.cursor, **changes)
        self._revision = await self._lane.cursor.write(cursor, self._revision)
        self.cursor = cursor
        self._lane.moved()

    async def purge(self) -> None:
        """Clean-up only: if it fails, `reconcile` makes up for it."""
        if self.owes_purge:
            self.owes_purge = False
            await self._lane.rows.purge(self.cursor.epoch, self.cursor.seq)

    async def reconcile(self) -> StreamInfo | None:
        """Looks at the stream. A cursor that it contradicts starts again from what is held."""
        stream = self._lane.rows
        if not (info := await stream.refresh()):
            return None
        if not self.cursor.epoch:
            self.note(epoch=stream.epoch)
        if await self._contradiction(info):
            await asyncio.sleep(_SECOND_LOOK_SECONDS)  # a deposed leader may have answered
            if (info := await stream.refresh()) and (how := await self._contradiction(info)):
                await self.start_again(how, seq=0)
        if info and info.state.messages and info.state.first_seq <= self.cursor.seq and not self.owes_purge:
            await stream.purge(self.cursor.epoch, self.cursor.seq)
            info = await stream.refresh()
        return info

    async def start_again(self, how: str, seq: int) -> None:
        log.error(
            "a lane's stream contradicts its cursor; delivering what it holds now",
            tenant=self._lane.key.tenant,
            table=str(self._lane.key.table),
            cause=how,
            consequence="rows that NATS lost are gone, and rows of the last batch may be repeated",
        )
        await self.save(epoch=self._lane.rows.epoch, seq=seq, intent=None, outcomes=(), forgotten=0)

    async def _contradiction(self, info: StreamInfo) -> str:
        cursor, state = self.cursor, info.state
        if cursor.epoch != self._lane.rows.epoch:
            return "the stream was deleted and made again"
        if state.last_seq < (cursor.intent.last if cursor.intent else cursor.seq):
            return "the stream was cut short, as by a power loss"
        unpurged = state.messages and state.first_seq <= cursor.seq
        if unpurged and await self._lane.rows.mark(cursor.seq) not in (None, cursor.mark):
            return "the stream was cut short and has reused its sequences"
        return ""
