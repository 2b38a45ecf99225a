"""The one owner of a lane's cursor: it applies transitions, saves them, and purges behind the cursor."""

import asyncio
import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import structlog

from sidecar.queue import transitions
from sidecar.queue.batch import Batch
from sidecar.queue.jetstream import StreamInfo
from sidecar.queue.lane import Lane
from sidecar.queue.records import Cursor, Intent
from sidecar.tasks import cancel

P = ParamSpec("P")
Transition = Callable[Concatenate[Cursor, P], Cursor]

log = structlog.get_logger()

_SECOND_LOOK_SECONDS = 1


class CursorOwner:
    """Held by the lane's worker. The cursor changes only through the functions of `transitions`.

    Every save is a compare-and-set, so it also proves that nobody else has worked the lane meanwhile.
    """

    def __init__(self, lane: Lane) -> None:
        self._lane = lane
        self._value = Cursor()
        self._revision = 0
        self._purging: asyncio.Task[None] | None = None

    @property
    def value(self) -> Cursor:
        return self._value

    @property
    def intent(self) -> Intent:
        return transitions.open_intent(self._value)

    async def load(self) -> None:
        """Drops whatever was not saved."""
        await self.close()
        self._value, self._revision = await self._lane.cursor.read()

    def note(self, transition: Transition[P], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Applies a transition in memory. It must be saved before anything that depends on it is done."""
        self._value = transition(self._value, *args, **kwargs)

    async def save(self, transition: Transition[P], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Saves a transition, and all that were noted before it. If it raises, this one is not applied."""
        value = transition(self._value, *args, **kwargs)
        self._revision = await self._lane.cursor.write(value, self._revision)
        self._value = value
        self._lane.moved()

    async def flush(self) -> None:
        """Saves what was noted."""
        await self.save(lambda cursor: cursor)

    async def commit(self, batch: Batch) -> None:
        """Moves past the batch and purges it. In a backlog, the purge runs beside the next insert."""
        await self.purged()
        await self.save(transitions.batch_committed, batch, time.time())
        self._purging = asyncio.create_task(self._lane.rows.purge(self._value.epoch, batch.last))
        if not batch.is_cut:
            await self.purged()

    async def purged(self) -> None:
        """Waits for the last commit's purge. That is clean-up only: `reconcile` makes up for a failed one."""
        if purging := self._purging:
            await purging
            self._purging = None

    async def close(self) -> None:
        if purging := self._purging:
            self._purging = None
            await cancel(purging)
            await asyncio.gather(purging, return_exceptions=True)

    async def reconcile(self) -> StreamInfo | None:
        """Looks at the stream. A cursor that it contradicts starts again from what is held."""
        stream = self._lane.rows
        if not (info := await stream.refresh()):
            return None
        self.note(transitions.stream_seen, stream.epoch)
        if await self._contradiction(info):
            await asyncio.sleep(_SECOND_LOOK_SECONDS)  # a deposed leader may have answered
            if (info := await stream.refresh()) and (how := await self._contradiction(info)):
                await self.start_again(how, seq=0)
        if info and info.state.messages and info.state.first_seq <= self._value.seq and not self._purging:
            await stream.purge(self._value.epoch, self._value.seq)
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
        await self.save(transitions.restarted, self._lane.rows.epoch, seq)

    async def _contradiction(self, info: StreamInfo) -> str:
        cursor, state = self._value, info.state
        if cursor.epoch != self._lane.rows.epoch:
            return "the stream was deleted and made again"
        if state.last_seq < (cursor.intent.last if cursor.intent else cursor.seq):
            return "the stream was cut short, as by a power loss"
        unpurged = state.messages and state.first_seq <= cursor.seq
        if unpurged and await self._lane.rows.mark(cursor.seq) not in (None, cursor.mark):
            return "the stream was cut short and has reused its sequences"
        return ""
