"""Brings the sidecar up to date after a statement has changed or emptied tables, before its reply ends."""

import asyncio
import contextlib
from collections.abc import Iterable
from operator import attrgetter

import structlog

from sidecar.api.context import Context
from sidecar.api.protocol import patience
from sidecar.api.protocol.logins import Identity
from sidecar.clickhouse.dependencies import Dependencies, ServerFacts, any_names_table
from sidecar.clickhouse.pipeline import DISTRIBUTED, NULL, VIEW
from sidecar.jetstream.errors import NatsAway, UnknownFormat
from sidecar.lanes import ids
from sidecar.lanes.lane import Lane
from sidecar.model import ClickHouseError, LaneKey, Table
from sidecar.sql.references import Reference
from sidecar.sql.statements import Statement

log = structlog.get_logger()


class TableChanges:
    def __init__(self, context: Context, facts: ServerFacts) -> None:
        self._context = context
        self._facts = facts

    async def follow(self, identity: Identity, statement: Statement, left_behind: Iterable[Lane]) -> None:
        """`left_behind` are the lanes that could not be flushed for it. It may have been their repair."""
        context = self._context
        tenants = context.tenants.on_server_of(identity.tenant)
        lanes = [lane for lane in context.namespace.lanes.values() if lane.key.tenant in tenants]
        if statement.deletes_in:
            emptied = await self._lanes_emptied(identity, statement.deletes_in, lanes)
            await asyncio.gather(*map(self._forget_ids, emptied))

        redefined = [lane for lane in lanes if any_names_table(statement.redefines, lane.key.table)]
        keys = {lane.key for lane in redefined} | await self._described(
            identity, statement.redefines, tenants
        )
        await asyncio.gather(*map(context.orders.refresh, keys))
        await asyncio.gather(*map(self._retry, {*redefined, *left_behind}))

    async def _lanes_emptied(
        self, identity: Identity, deleted: set[Reference], lanes: list[Lane]
    ) -> set[Lane]:
        """Those of the tables themselves, and of Null or Distributed tables whose rows end in them."""
        emptied = {lane for lane in lanes if any_names_table(deleted, lane.key.table)}
        others = {lane: Reference.to(lane.key.table) for lane in lanes if lane not in emptied}
        graph = Dependencies(identity.tenant.client, self._facts)
        try:
            async with asyncio.timeout(patience.SECONDS):
                await graph.tables(others.values())
                for lane, source in others.items():
                    if graph.links(lane.key.table).stores_rows:
                        continue
                    filled = await graph.follow([source], attrgetter("feeds"))
                    if any(each.table and any_names_table(deleted, each.table) for each in filled):
                        emptied.add(lane)
        except (ClickHouseError, TimeoutError):
            # A repeat does less harm than a row that is dropped.
            emptied.update(filter(self._may_pass_rows_on, others))
        return emptied

    def _may_pass_rows_on(self, lane: Lane) -> bool:
        definition = self._context.catalog.get_and_schedule_refresh(lane.key).definition
        return not definition or definition.engine in (NULL, DISTRIBUTED, VIEW)

    async def _forget_ids(self, lane: Lane) -> None:
        """So that `dedupe` does not drop rows that are loaded again."""
        try:
            await ids.forget_rows(self._context.namespace, lane)
        except NatsAway as error:
            log.warning(
                "rows were deleted, but their ids could not be, so the same rows may be dropped as repeats",
                table=str(lane.key.table),
                error=str(error),
                remedy="run `sidecar retire` for the table before you load them again",
            )

    async def _described(self, identity: Identity, named: set[Reference], tenants: set[str]) -> set[LaneKey]:
        """The tables among them whose columns are on record. Such a table need not have a lane yet."""
        default = identity.tenant.settings.clickhouse.database
        tables = [Table(each.database or default, each.name) for each in named if each.name]
        described = set()
        async with patience.best_effort():
            for key in (LaneKey(tenant, table) for tenant in tenants for table in tables):
                if await self._context.catalog.has_described(key):
                    described.add(key)
        return described

    async def _retry(self, lane: Lane) -> None:
        with contextlib.suppress(NatsAway, UnknownFormat):
            await self._context.orders.retry(lane, patience.SECONDS)
