"""The database that ClickHouse gives a login whose request names none."""

import asyncio
import base64
import contextlib
import time

from sidecar.api.protocol import patience
from sidecar.api.protocol.handshakes import HandshakeCache
from sidecar.api.protocol.logins import Identity
from sidecar.clickhouse.passthrough import NoReply, Passthrough
from sidecar.model import MAX_NAME_BYTES
from sidecar.tasks import Tasks

_QUESTION = "/?query=SELECT+currentDatabase()+FORMAT+RawBLOB"
_REFRESH_SECONDS = 60
_RETRY_SECONDS = 2


class DefaultDatabases:
    def __init__(self, passthrough: Passthrough, handshakes: HandshakeCache, tasks: Tasks) -> None:
        self._passthrough = passthrough
        self._handshakes = handshakes
        self._tasks = tasks
        self._found: dict[tuple[str, str], str] = {}
        self._asked: dict[tuple[str, str], tuple[asyncio.Task[None], float]] = {}

    async def of(self, identity: Identity) -> str:
        """If ClickHouse has never been there to ask, the tenant's own database."""
        who, now = (identity.tenant.server, identity.login.user), time.monotonic()
        asking, began = self._asked.get(who, (None, 0.0))
        pause = _REFRESH_SECONDS if who in self._found else _RETRY_SECONDS
        if not asking or (asking.done() and now > began + pause):
            asking, began = self._asked[who] = (
                self._tasks.spawn(self._ask(identity, who), "ask ClickHouse"),
                now,
            )
        if who not in self._found and (left := began + patience.SECONDS - now) > 0:
            await asyncio.wait([asking], timeout=left)
        if who not in self._found and (remembered := await self._handshakes.get(who)):
            self._found.setdefault(who, remembered.body.decode(errors="replace"))
        return self._found.get(who) or identity.tenant.settings.clickhouse.database

    async def _ask(self, identity: Identity, who: tuple[str, str]) -> None:
        client, login = identity.tenant.client, identity.login
        basic = base64.b64encode(f"{login.user}:{login.password.value}".encode()).decode()
        with contextlib.suppress(NoReply, TimeoutError):
            async with (
                asyncio.timeout(client.settings.timeout),
                self._passthrough.send(
                    client, "GET", _QUESTION, {"Authorization": f"Basic {basic}"}
                ) as reply,
            ):
                name = await reply.start(MAX_NAME_BYTES)
            if reply.status == 200 and name and (text := name.decode(errors="replace")).isprintable():
                self._found[who] = text
                await self._handshakes.put(who, name, {})
