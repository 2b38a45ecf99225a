"""Has the tables that a lane's views and defaults read take their earlier rows first."""

import asyncio
import contextlib
import time
from weakref import WeakKeyDictionary

from sidecar.clickhouse.dependencies import Dependencies, ServerFacts, looked_up_by
from sidecar.clickhouse.pipeline import UNSEEN, Node
from sidecar.delivery.batch import Batch
from sidecar.delivery.context import LaneContext
from sidecar.delivery.errors import Stuck
from sidecar.delivery.rows import Target
from sidecar.lanes.lane import Lane, Signal
from sidecar.model import ClickHouseError, Kind, Table
from sidecar.sql.references import Reference

_GRAPH_SECONDS = 10
"""For how long it is trusted which tables lie behind a view or a dictionary."""
_LOOK_SECONDS = 5
_POLL_SECONDS = 0.2


class LookupBarrier:
    """For one lane. It never waits for a lane that is failing or paused, since a table fails alone."""

    def __init__(self, context: LaneContext) -> None:
        self._context = context
        self._cleared = ""
        """The digest of the last batch that has waited."""
        self._looked_up: dict[frozenset[Reference], set[Table]] = {}
        self._looked_up_until = 0.0
        self._stalled_at: WeakKeyDictionary[Lane, object] = WeakKeyDictionary()
        """For a lane that was waited for in vain: its cursor's progress at that time."""

    async def wait(self, batch: Batch, target: Target) -> bool:
        """Waits until those tables have the rows that came before the batch's last. Raises `Stuck`.

        Returns whether there were any.
        """
        if batch.digest == self._cleared or not looked_up_by(target.definition.pipeline):
            return False
        own = self._context.lane
        held = await self._held_lanes() - {own}
        try:
            sources = await self._sources(own, held)
            # Of tables that read each other, neither can go first.
            waited_for = [lane for lane in sources if not await self._waits_for(lane, own, held)]
        except ClickHouseError as error:
            if error.failure.kind is Kind.SERVER:
                raise Stuck(error.failure) from None
            waited_for = []
        newest = max(part.chunk.header.at for part in batch.parts)
        for lane in waited_for:
            await self._wait_for_rows(lane, newest)
        self._cleared = batch.digest
        return bool(waited_for)

    async def _held_lanes(self) -> set[Lane]:
        """Those whose rows wait for this lane's ClickHouse."""
        shared = self._context.shared
        held = await shared.namespace.lanes_holding_rows()
        tenants = shared.tenants.on_server_of(self._context.tenant)
        return {lane for lane in held if lane.key.tenant in tenants and not _is_failing(lane)}

    async def _sources(self, reader: Lane, lanes: set[Lane]) -> set[Lane]:
        """Those of `lanes` whose rows reach a table that is looked up when `reader` inserts."""
        names = looked_up_by(await self._pipeline(reader))
        if not (names and lanes):
            return set()
        tables, found = await self._tables_behind(names), set()
        for lane in lanes:
            filled = {lane.key.table} | {node.table for node in (await self._pipeline(lane)).walk()}
            if filled & tables:
                found.add(lane)
        return found

    async def _waits_for(self, lane: Lane, own: Lane, held: set[Lane]) -> bool:
        reached, pending = {lane}, [lane]
        while pending and own not in reached:
            sources = await self._sources(pending.pop(), (held | {own}) - reached)
            reached |= sources
            pending += sources
        return own in reached

    async def _pipeline(self, lane: Lane) -> Node:
        catalog = self._context.shared.catalog
        schema = catalog.get_and_schedule_refresh(lane.key)
        is_known = schema.definition and schema.definition.pipeline is not UNSEEN
        if not (is_known or schema.failure):
            await catalog.refresh(lane.key, patience=_LOOK_SECONDS, at_once=True)
        return schema.definition.pipeline if schema.definition else UNSEEN

    async def _tables_behind(self, names: frozenset[Reference]) -> set[Table]:
        if time.monotonic() > self._looked_up_until:
            self._looked_up, self._looked_up_until = {}, time.monotonic() + _GRAPH_SECONDS
        if names not in self._looked_up:
            graph = Dependencies(self._context.tenant.client, ServerFacts())
            self._looked_up[names] = await graph.tables(await graph.follow(names, lambda links: links.reads))
        return self._looked_up[names]

    async def _wait_for_rows(self, lane: Lane, newest: float) -> None:
        """Gives up on a lane that makes no progress for `server.wait_timeout`, until it makes some."""
        context = self._context
        patience = context.shared.tenants.settings.server.wait_timeout
        info, first = await lane.rows.refresh(), await lane.cursor.load()
        if not info or self._stalled_at.get(lane) == first.progress:
            return
        epoch, end = lane.rows.epoch, info.state.last_seq
        progress, progressed_at = first.progress, time.monotonic()
        while info and info.state.messages and time.time() - info.oldest_seconds <= newest + _POLL_SECONDS:
            cursor = await lane.cursor.load()
            is_delivered = cursor.epoch == epoch and cursor.seq >= end
            has_failed_again = cursor.trouble and cursor.trouble != first.trouble
            if is_delivered or has_failed_again or _is_failing(lane):
                return
            if cursor.progress != progress:
                progress, progressed_at = cursor.progress, time.monotonic()
            elif time.monotonic() - progressed_at > patience:
                self._stalled_at[lane] = progress
                context.log.warning("rows go ahead of a table that they look up", other=str(lane.key.table))
                return

            context.checkpoint()
            context.shared.namespace.signal(lane, Signal.RETRY if cursor.trouble else Signal.HURRY)
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(_POLL_SECONDS):
                    await lane.until(lambda now: now.epoch == epoch and now.seq >= end)
                    return
            info = await lane.rows.refresh()


def _is_failing(lane: Lane) -> bool:
    """A lane that has only met an outage of the server is not, since the server has just answered."""
    cursor = lane.cursor.value
    has_own_trouble = cursor.trouble and cursor.trouble.scope == "table"
    return bool(has_own_trouble or cursor.parking or lane.orders.value.paused or lane.unreadable)
