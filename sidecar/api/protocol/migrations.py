"""Puts an ALTER, a DELETE or the like after the rows that were acknowledged before it."""

import asyncio
import contextlib

import structlog
from aiohttp import web

from sidecar.api.context import Context
from sidecar.api.protocol import statements
from sidecar.api.protocol.calls import Exchange
from sidecar.api.protocol.relay import Relay
from sidecar.jetstream.errors import NatsAway, UnknownFormat
from sidecar.lanes.lane import Lane
from sidecar.model import Table

log = structlog.get_logger()


async def migrate(context: Context, relay: Relay, exchange: Exchange, database: str) -> web.StreamResponse:
    """Flushes the statement's tables, passes it on, and reads their columns anew before the reply ends.

    `database` is that of a table named without one, or empty if that may be any.
    """
    if not (exchange.call.identity.known or await relay.accepts_login(exchange)):
        return await relay.forward(exchange)  # a stranger must not be able to cut every batch short
    lanes, complete = await _lanes_named(context, exchange, database)
    flushed = await asyncio.gather(*(_flush(context, lane) for lane in lanes))

    async def refresh() -> None:
        await asyncio.gather(*(context.orders.refresh(lane.key) for lane in lanes))

    return await relay.forward(exchange, {"X-Sidecar-Flushed": str(int(complete and all(flushed)))}, refresh)


async def _lanes_named(context: Context, exchange: Exchange, database: str) -> tuple[list[Lane], bool]:
    """The lanes of every tenant on this server, and whether NATS has confirmed that these are all."""
    call, namespace, complete = exchange.call, context.namespace, False
    with contextlib.suppress(NatsAway):
        context.require_open()
        await namespace.survey()
        complete = True
    named = {
        (db or database, name)
        for db, name in statements.named_tables(call.lead + exchange.body.text, call.arguments)
    }
    lanes = [
        lane
        for tenant in context.tenants.by_name.values()
        if set(tenant.settings.clickhouse.urls) & set(call.identity.tenant.settings.clickhouse.urls)
        for lane in namespace.existing(tenant.name)
        if _is_named(lane.key.table, named)
    ]
    return lanes, complete


def _is_named(table: Table, named: set[tuple[str, str]]) -> bool:
    return not named.isdisjoint([(table.database, table.name), ("", table.name), (table.database, "")])


async def _flush(context: Context, lane: Lane) -> bool:
    seconds = context.tenants.settings.server.wait_timeout
    try:
        held, _ = await context.orders.wait_for_rows(lane, seconds, through_failures=False)
        problem = held.what if held else ""
    except (NatsAway, UnknownFormat) as error:
        problem = str(error)
    if problem:
        tenant, table = lane.labels
        log.warning("a statement runs ahead of its table's rows", tenant=tenant, table=table, held=problem)
    return not problem
