"""Answers `CREATE … IF NOT EXISTS` during an outage, for what is known to exist."""

import asyncio
import secrets

from aiohttp import web

from sidecar.api.context import Context
from sidecar.api.protocol import patience
from sidecar.api.protocol.barrier import FlushBarrier
from sidecar.api.protocol.calls import Call, Exchange
from sidecar.api.protocol.handshakes import DefaultDatabases, HandshakeCache
from sidecar.api.protocol.relay import Relay
from sidecar.clickhouse import codes
from sidecar.clickhouse.dependencies import table_exists
from sidecar.model import ClickHouseError, LaneKey, Table
from sidecar.sql.references import ANYTHING, Reference
from sidecar.sql.statements import Statement

_GONE = b"gone"


class Creations:
    """Notes each name that such a statement has succeeded for, until one that removes it passes through."""

    def __init__(
        self,
        context: Context,
        relay: Relay,
        barrier: FlushBarrier,
        handshakes: HandshakeCache,
        databases: DefaultDatabases,
    ) -> None:
        self._context = context
        self._relay = relay
        self._barrier = barrier
        self._handshakes = handshakes
        self._databases = databases

    async def create(self, exchange: Exchange, statement: Statement) -> web.StreamResponse:
        call, made = exchange.call, next(iter(statement.redefines), ANYTHING)
        if made == ANYTHING:
            return await self._barrier.forward(exchange, statement)
        table = await self._resolved(call, made)
        mark = b"exists " + await self._recall(call, "dropped", table.database)
        noted = await self._recall(call, "exists", table)
        exists = noted == mark or (
            not noted and await self._is_in_use(LaneKey(call.identity.tenant.name, table))
        )
        if (exists and not statement.touches_rows) or await self._changes_nothing(call, table, exists):
            reply = await self._relay.forward_or_confirm(exchange, confirm=exists)
        else:
            reply = await self._barrier.forward(exchange, statement)
        if reply.status == 200 and "X-Sidecar-Remembered" not in reply.headers:
            await self._handshakes.put(("exists", call.identity.tenant.server, table), mark, {})
        return reply

    async def forget(self, call: Call, statement: Statement) -> None:
        """For a DROP, DETACH or RENAME. If that then fails, it costs only an answer in the next outage."""
        server = call.identity.tenant.server
        for reference in statement.redefines:
            table = await self._resolved(call, reference)
            await self._handshakes.put(("exists", server, table), _GONE, {})
            if not table.name:  # A new mark makes every note on that database's tables void.
                await self._handshakes.put(("dropped", server, table.database), secrets.token_bytes(8), {})

    async def _changes_nothing(self, call: Call, table: Table, is_remembered: bool) -> bool:
        """Whether it is there already. Then a program's start must not wait for a failing table's rows."""
        if not table.name:
            return True  # A new database touches no rows.
        try:
            async with asyncio.timeout(patience.SECONDS):
                return await table_exists(call.identity.tenant.client, table)
        except (ClickHouseError, TimeoutError):
            return is_remembered

    async def _resolved(self, call: Call, named: Reference) -> Table:
        """For a whole database, the table's name is empty."""
        return Table(named.database or call.database or await self._databases.of(call.identity), named.name)

    async def _recall(self, call: Call, fact: str, about: object) -> bytes:
        found = await self._handshakes.get((fact, call.identity.tenant.server, about))
        return found.body if found else b""

    async def _is_in_use(self, key: LaneKey) -> bool:
        if not await self._context.intake.tables.is_in_use(key):
            return False
        failure = self._context.catalog.get_and_schedule_refresh(key).failure
        return not (failure and failure.code in codes.MISSING)
