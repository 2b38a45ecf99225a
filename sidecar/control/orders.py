"""The operator's orders to a lane. They are stored, so they reach whichever sidecar works it, and outlive it."""

import asyncio
import contextlib
import time
from collections.abc import Callable

from msgspec.structs import replace

from sidecar.deadletters.held import Held
from sidecar.model import LaneKey, UserError
from sidecar.queue.lane import Lane, Signal
from sidecar.queue.namespace import Namespace
from sidecar.queue.records import Cursor
from sidecar.tenants import Tenants

_CONFIRM_SECONDS = 30


class NoSuchLane(UserError):
    pass


class Orders:
    def __init__(self, namespace: Namespace, tenants: Tenants) -> None:
        self._namespace = namespace
        self._tenants = tenants

    async def pause(self, key: LaneKey) -> bool:
        """Says whether the worker has confirmed, which it does once no insert is under way."""
        lane = await self._namespace.ensure(key, self._tenants.by_name[key.tenant].settings.queue)
        await lane.orders.update(lambda orders: replace(orders, paused=True))
        return await self._confirmed(lane, lambda cursor: cursor.paused)

    async def resume(self, key: LaneKey) -> bool:
        """Also makes a lane that is backing off try again now."""
        lane = await self._existing(key)
        await lane.orders.update(lambda orders: replace(orders, paused=False, nudges=orders.nudges + 1))
        return await self._confirmed(lane, lambda cursor: not cursor.paused)

    async def skip(self, key: LaneKey) -> bool:
        """Sends the batch that the lane is stuck on to the dead letters."""
        lane = await self._existing(key)
        cursor = await lane.cursor.load()
        if not self._tenants.table(key).dead_letters.enabled:
            raise UserError(
                f"dead letters are off for {key.table}, so its batch has nowhere to go: turn them on"
            )
        if not (cursor.trouble and (stuck := cursor.intent)):
            raise UserError(f"{key.table} is not stuck on a batch: see `sidecar status`")
        await lane.orders.update(lambda orders: replace(orders, skip=stuck.digest))
        return await self._confirmed(
            lane, lambda cursor: not cursor.intent or cursor.intent.digest != stuck.digest
        )

    async def drain(self, seconds: float) -> list[Lane]:
        """Waits until NATS holds no row, dead letters included. Returns the lanes that still do when time is up."""
        deadline = time.monotonic() + seconds
        while True:
            await self._namespace.survey()
            waiting = [lane for lane in self._namespace.existing() if _holds_rows(lane)]
            if not waiting or time.monotonic() >= deadline:
                return waiting
            for lane in waiting:
                self._namespace.signal(lane, Signal.HURRY)
            await asyncio.sleep(0.2)

    async def _existing(self, key: LaneKey) -> Lane:
        await self._namespace.survey()
        if not (lane := self._namespace.lanes.get(key)) or not lane.rows.info:
            raise NoSuchLane(
                f"tenant {key.tenant} has sent nothing to {key.table}: `sidecar status` lists the tables"
            )
        return lane

    async def _confirmed(self, lane: Lane, done: Callable[[Cursor], bool]) -> bool:
        self._namespace.signal(lane, Signal.ORDERS)
        await lane.cursor.load()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_CONFIRM_SECONDS):
                return done(await lane.until(done))
        return False


def _holds_rows(lane: Lane) -> bool:
    letters = lane.letters.value
    returning = letters.replays or letters.returned != lane.cursor.value.healed
    # Parked rows may be safe in a store, but only this lane would bring them back unasked.
    return lane.has_backlog or bool(returning or lane.cursor.value.parking or Held(lane).count())
