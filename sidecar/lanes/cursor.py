"""The one owner of a lane's cursor: it applies transitions, saves them, and purges behind the cursor."""

import asyncio
import time
from collections.abc import Callable
from typing import Concatenate, ParamSpec

import structlog

from sidecar import ranges
from sidecar.jetstream.api import StreamInfo
from sidecar.jetstream.errors import Conflict
from sidecar.lanes import transitions
from sidecar.lanes.audit import CUT, Damage, audit, is_overwritten
from sidecar.lanes.lane import Lane
from sidecar.lanes.records import Cursor, Intent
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
        self._saved = Cursor()
        self._revision = 0
        self._met_gap = False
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
        self._saved = self._value

    def note(self, transition: Transition[P], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Applies a transition in memory. It must be saved before anything that depends on it is done."""
        self._value = transition(self._value, *args, **kwargs)

    async def save(self, transition: Transition[P], /, *args: P.args, **kwargs: P.kwargs) -> None:
        """Saves a transition, and all that were noted before it. If it raises, this one is not applied."""
        value = transitions.saved(transition(self._value, *args, **kwargs), self._saved, time.time())
        self._revision = await self._lane.cursor.write(value, self._revision)
        if value.progress != self._saved.progress:
            self._lane.succeeded("delivery")
        self._value = self._saved = value
        self._lane.moved()

    async def flush(self) -> None:
        """Saves what was noted."""
        await self.save(lambda cursor: cursor)

    async def commit(self, batch: transitions.BatchEnd, *, more_waits: bool) -> None:
        """Moves past the batch and purges it. If more waits, the purge runs beside the next insert."""
        await self.purged()
        await self.save(transitions.batch_committed, batch, time.time())
        self._purging = asyncio.create_task(self._lane.rows.purge(self._value.epoch, batch.last))
        if not more_waits:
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
        """Looks at the stream. What it has lost is counted, and the cursor goes on with what it holds."""
        lane, stream = self._lane, self._lane.rows
        if (info := await stream.refresh()) and stream.epoch != self._value.epoch:
            await self._adopt(info)
        if self._value.retiring:
            return None
        if self._met_gap or lane.has_uncounted_loss(self._value) or await is_overwritten(lane, self._value):
            await self._require_current()
            await asyncio.sleep(_SECOND_LOOK_SECONDS)  # a deposed leader may have answered
            if damage := await audit(lane, self._value):
                await self._record(damage)
            self._met_gap, info = False, await stream.refresh()
        if info and info.state.messages and info.state.first_seq <= self._value.seq and not self._purging:
            await stream.purge(self._value.epoch, self._value.seq)
            info = await stream.refresh()
        return info

    async def on_gap(self, start: int, stop: int) -> bool:
        """For `Stream.read`: a batch passes only over gaps that are counted. Others raise `Conflict`."""
        if not (new := ranges.minus(ranges.span(start, stop), self._value.gaps)):
            return False
        if (await self._lane.cursor.load()).seq < new[0][0]:  # else another sidecar has delivered them
            if await self._lane.rows.find_replica(new[0][0], new[-1][1]):
                return True
            self._met_gap = True
        raise Conflict("messages are missing from the lane's stream")

    async def batch_changed(self) -> None:
        """The intent's sequences now hold other messages."""
        await self._record(Damage(CUT, self._value.epoch, self._value.seq))

    async def _adopt(self, info: StreamInfo) -> None:
        """Takes up a first stream, one that follows a retired one, or an empty one with a rebuilt config."""
        stream, cursor = self._lane.rows, self._value
        is_first = not cursor.epoch or bool(cursor.retiring)
        while is_first and info.state.first_seq > stream.origin + 1:
            if not await stream.find_replica(stream.origin + 1, info.state.first_seq):
                log.warning("a lane has no cursor, so delivery starts at its oldest row", **self._where)
                break
            info = await stream.refresh() or info
        start = max(0, info.state.first_seq - 1)
        if is_first or 0 < start == cursor.seq == self._lane.known_end(cursor):
            await self.save(transitions.stream_seen, stream.epoch, start)

    async def _require_current(self) -> None:
        """To a sidecar that was frozen, rows that another has delivered meanwhile look like lost ones."""
        if (await self._lane.cursor.read())[1] != self._revision:
            raise Conflict("another sidecar has worked the lane")

    async def _record(self, damage: Damage) -> None:
        """It logs only after the save, which fails if the cursor has become stale meanwhile."""
        repeats = bool(self._value.intent and not damage.keeps_intent) or damage.seq < self._value.seq
        await self.save(transitions.damage_found, damage, time.time())
        log.error(
            "NATS has lost rows; delivering those that are left",
            loss=str(damage),
            rows=damage.rows,
            last_batch_may_repeat=repeats,
            **self._where,
        )

    @property
    def _where(self) -> dict[str, str]:
        return dict(zip(("tenant", "table"), self._lane.labels, strict=True))
