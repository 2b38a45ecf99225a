"""Decides which lanes are retired: those that have long been idle, and those that the operator names."""

import asyncio
import contextlib
import time

import structlog

from sidecar.control.orders import NoSuchLane, holding
from sidecar.deadletters.service import DeadLetterService
from sidecar.deadletters.stream import DeadLetterStream
from sidecar.jetstream.errors import Conflict, NatsAway, UnknownFormat
from sidecar.lanes import retirement
from sidecar.lanes.lane import Lane, Signal
from sidecar.lanes.namespace import Namespace
from sidecar.lanes.stream import Pool
from sidecar.model import LaneKey, Selection, UserError
from sidecar.tenants import Tenants

log = structlog.get_logger()

_ROUND_SECONDS = 2
_PATIENCE_SECONDS = 10


class Retirer:
    def __init__(self, namespace: Namespace, tenants: Tenants, dead_letters: DeadLetterService) -> None:
        self._namespace = namespace
        self._tenants = tenants
        self._dead_letters = dead_letters
        self._removing = asyncio.Lock()
        """One removal at a time: on a cluster each starts an election, which would make another fail."""

    async def run(self) -> None:
        """Retires the idle lanes that this sidecar delivers, and completes any interrupted retirement."""
        while True:
            await asyncio.sleep(_ROUND_SECONDS)
            for lane in self._namespace.existing():
                with contextlib.suppress(Conflict, NatsAway, UnknownFormat):
                    if lane.listeners and self._is_due(lane):
                        await self._namespace.reload(lane)
                        if self._is_due(lane):
                            await self._remove(lane)

    async def retire(self, key: LaneKey) -> bool:
        """Raises `UserError` if the lane holds anything. Says False if it will be finished later."""
        await self._namespace.refresh_lanes()
        if not (lane := self._namespace.lanes.get(key)) or not lane.exists:
            raise NoSuchLane(f"{key.table} has no buffer to retire: `sidecar status` lists the tables")
        await self._namespace.reload(lane)
        if why := _in_use(lane):
            raise UserError(f"{key.table} cannot be retired, since it has {why}")
        deadline = time.monotonic() + _PATIENCE_SECONDS
        while time.monotonic() < deadline:
            try:
                if await self._remove(lane):
                    return True
                raise UserError(f"{key.table} came into use as it was being retired, and is kept")
            except (Conflict, NatsAway):  # on a cluster, sealing the stream starts an election
                self._namespace.signal(lane, Signal.HURRY)
                await asyncio.sleep(0.02)
        return False

    def _is_due(self, lane: Lane) -> bool:
        info, tenant = lane.rows.info or lane.dead.info, self._tenants.by_name.get(lane.key.tenant)
        if not (info and tenant):
            return False
        idle = min(info.idle_seconds, time.time() - lane.cursor.value.progressed_at)
        dedupe = self._tenants.table(lane.key).dedupe  # its ids would go with the lane
        kept_for = max(tenant.settings.queue.retire_after, dedupe.window if dedupe else 0)
        is_idle = bool(lane.cursor.revision) and idle > kept_for
        return info.is_sealed or (is_idle and not _in_use(lane))

    async def _remove(self, lane: Lane) -> bool:
        namespace, settings = self._namespace, self._tenants.by_name[lane.key.tenant].settings.queue
        if lane.dead.info and not lane.rows.info:  # the removal needs a stream of rows to seal
            await namespace.ensure(lane.key, settings)
        async with self._removing:
            is_gone = await retirement.remove(namespace, lane, lambda lane: not _in_use(lane))
        if not is_gone:
            await namespace.ensure(lane.key, settings)
            return False
        log.info("retired a table's buffer", tenant=lane.key.tenant, table=str(lane.key.table))
        await namespace.remove_if_retired(lane)
        for pool in Pool:
            if not lane.stream(pool).info:
                await namespace.budget(lane.key.tenant, pool).forget([lane.id])
        # A replay needs the table's old columns, to read stored letters as they were meant.
        letters = await self._dead_letters.count(Selection(tenant=lane.key.tenant, table=str(lane.key.table)))
        if not (any(letters.tables.values()) or letters.warning or lane.rows.info):
            await namespace.state.delete(f"catalog.{lane.id}")
        return True


def _in_use(lane: Lane) -> str:
    """What would be lost with the lane, and the remedy."""
    if held := holding(lane):
        return f"{held.what}: {held.remedy}"
    if lane.dead.held:
        return "dead letters that a plugin has not had yet: see `sidecar plugins`"
    if lane.orders.value.paused:
        return "a pause: `sidecar resume` it"
    if lane.open_losses or lane.has_uncounted_loss(lane.cursor.value) or DeadLetterStream(lane).is_short:
        return "a loss of rows: see `sidecar status`, and `sidecar acknowledge` it"
    return "a format that only a newer release can read" if lane.unreadable else ""
