"""The database that ClickHouse gives a login whose request names none."""

import asyncio
import base64
import contextlib
import time

from sidecar.api.protocol.logins import Caller
from sidecar.api.protocol.memory import Memory
from sidecar.api.protocol.trials import PATIENCE_SECONDS
from sidecar.clickhouse.passthrough import NoReply, Passthrough
from sidecar.model import MAX_NAME_BYTES
from sidecar.tasks import Tasks

_QUESTION = "/?query=SELECT+currentDatabase()+FORMAT+RawBLOB"
_REFRESH_SECONDS = 60
_RETRY_SECONDS = 2


class Homes:
    def __init__(self, passthrough: Passthrough, memory: Memory, tasks: Tasks) -> None:
        self._passthrough = passthrough
        self._memory = memory
        self._tasks = tasks
        self._found: dict[tuple[str, str], str] = {}
        self._asked: dict[tuple[str, str], tuple[asyncio.Task[None], float]] = {}

    async def of(self, caller: Caller) -> str:
        """If ClickHouse has never been there to ask, the tenant's own database."""
        who, now = (caller.tenant.server, caller.login.user), time.monotonic()
        asking, began = self._asked.get(who, (None, 0.0))
        pause = _REFRESH_SECONDS if who in self._found else _RETRY_SECONDS
        if not asking or (asking.done() and now > began + pause):
            asking, began = self._asked[who] = (
                self._tasks.spawn(self._ask(caller, who), "ask ClickHouse"),
                now,
            )
        if who not in self._found and (left := began + PATIENCE_SECONDS - now) > 0:
            await asyncio.wait([asking], timeout=left)
        if who not in self._found and (remembered := await self._memory.recall(who)):
            self._found.setdefault(who, remembered.body.decode(errors="replace"))
        return self._found.get(who) or caller.tenant.settings.clickhouse.database

    async def _ask(self, caller: Caller, who: tuple[str, str]) -> None:
        client, login = caller.tenant.client, caller.login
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
                await self._memory.keep(who, name, {})
