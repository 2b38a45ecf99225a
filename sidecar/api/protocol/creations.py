"""Answers `CREATE … IF NOT EXISTS` during an outage, for what is known to exist."""

import secrets

from aiohttp import web

from sidecar.api.context import Context
from sidecar.api.protocol import statements
from sidecar.api.protocol.calls import Call, Exchange
from sidecar.api.protocol.handshakes import DefaultDatabases, HandshakeCache
from sidecar.api.protocol.relay import Relay
from sidecar.clickhouse import codes
from sidecar.model import LaneKey, Table

_GONE = b"gone"


class Creations:
    """Notes each name that such a statement has succeeded for, until one that removes it passes through."""

    def __init__(
        self, context: Context, relay: Relay, handshakes: HandshakeCache, databases: DefaultDatabases
    ) -> None:
        self._context = context
        self._relay = relay
        self._handshakes = handshakes
        self._databases = databases

    async def create(self, exchange: Exchange, database: str, name: str) -> web.StreamResponse:
        call = exchange.call
        table = await self._resolved(call, database, name)
        mark = b"exists " + await self._recall(call, "dropped", table.database)
        noted = await self._recall(call, "exists", table)
        exists = noted == mark or (
            not noted and await self._is_in_use(LaneKey(call.identity.tenant.name, table))
        )
        reply = await self._relay.forward_or_confirm(exchange, confirm=exists)
        if reply.status == 200 and "X-Sidecar-Remembered" not in reply.headers:
            await self._handshakes.put(("exists", call.identity.tenant.server, table), mark, {})
        return reply

    async def forget(self, exchange: Exchange) -> None:
        """For a DROP, DETACH or RENAME. If that then fails, it costs only an answer in the next outage."""
        call, server = exchange.call, exchange.call.identity.tenant.server
        for database, name in statements.named_tables(call.lead + exchange.body.text, call.arguments):
            table = await self._resolved(call, database, name)
            await self._handshakes.put(("exists", server, table), _GONE, {})
            if not name:  # A new mark makes every note on that database's tables void.
                await self._handshakes.put(("dropped", server, database), secrets.token_bytes(8), {})

    async def _resolved(self, call: Call, database: str, name: str) -> Table:
        return Table(database or call.database or await self._databases.of(call.identity), name)

    async def _recall(self, call: Call, fact: str, about: object) -> bytes:
        found = await self._handshakes.get((fact, call.identity.tenant.server, about))
        return found.body if found else b""

    async def _is_in_use(self, key: LaneKey) -> bool:
        if not await self._context.intake.tables.is_in_use(key):
            return False
        failure = self._context.catalog.get_and_schedule_refresh(key).failure
        return not (failure and failure.code in codes.MISSING)
