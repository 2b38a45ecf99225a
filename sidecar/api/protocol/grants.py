"""Whether a login in `clickhouse.logins` may insert, since its rows are delivered under the tenant's own."""

import asyncio
import math
import time
from dataclasses import dataclass
from typing import NamedTuple
from urllib.parse import quote

import aiohttp
from cachetools import LRUCache

from sidecar.api.protocol import patience
from sidecar.api.protocol.handshakes import HandshakeCache
from sidecar.api.protocol.logins import Identity
from sidecar.api.refusals import Refusal
from sidecar.clickhouse import codes
from sidecar.clickhouse.passthrough import NoReply, Passthrough
from sidecar.model import Table
from sidecar.settings.types import Login
from sidecar.sql.quoting import quote_table
from sidecar.tasks import Tasks
from sidecar.tenants import Tenant

REFRESH_SECONDS = 10
"""After this long, an insert has ClickHouse asked again in the background."""
STALE_SECONDS = 60
"""After this long, the insert also waits for the answer."""
_MAX_QUESTIONS = 8192
_READONLY_USER = 164
_DENIED = codes.GRANT | {_READONLY_USER}


class _Question(NamedTuple):
    server: str
    user: str
    target: str
    """What follows INSERT INTO: a table, and perhaps a list of columns."""


@dataclass
class _Answer:
    is_allowed: bool | None = None
    """None until ClickHouse has said, to this process or to an earlier one."""
    asking: asyncio.Task[None] | None = None
    began_at: float = -math.inf
    ended_at: float = -math.inf


class LoginGrants:
    """Asks with an insert of no rows under the login. The last answer holds while ClickHouse gives none."""

    def __init__(self, passthrough: Passthrough, handshakes: HandshakeCache, tasks: Tasks) -> None:
        self._passthrough = passthrough
        self._handshakes = handshakes
        self._tasks = tasks
        self._answers: LRUCache[_Question, _Answer] = LRUCache(_MAX_QUESTIONS)

    async def require(self, identity: Identity, table: Table, columns: str) -> None:
        """Raises `Refusal` unless the login may insert. `columns` is the statement's list, if it has one."""
        tenant, user = identity.tenant, identity.login.user
        whole_table = _Question(tenant.server, user, quote_table(table))
        some_columns = _Question(tenant.server, user, f"{quote_table(table)} {columns}")
        # A grant on the whole table covers every list, even one that is first seen in an outage.
        earlier = self._answers.get(some_columns)
        if earlier and earlier.is_allowed:
            is_allowed = await self._answer(tenant, some_columns)
        else:
            is_allowed = await self._answer(tenant, whole_table)
            if is_allowed is False and columns:
                is_allowed = await self._answer(tenant, some_columns)

        if is_allowed is None:
            raise Refusal(
                503, f"ClickHouse has not yet said whether {user} may insert into {table}: try again"
            )
        if not is_allowed:
            raise Refusal(
                403,
                f"ClickHouse does not let {user} insert into {table}: grant it INSERT, and see that it is "
                "not readonly and that clickhouse.logins has its current password",
            )

    async def _answer(self, tenant: Tenant, question: _Question) -> bool | None:
        """Only a recent yes is given without waiting, so a new grant works at once."""
        answer, now = self._answers.setdefault(question, _Answer()), time.monotonic()
        age = now - answer.ended_at if answer.is_allowed else math.inf
        if not answer.asking and age > REFRESH_SECONDS:
            answer.asking = self._tasks.spawn(self._refresh(tenant, question, answer), "ask about a grant")
            answer.began_at = now
        patience_left = answer.began_at + patience.SECONDS - now
        if answer.asking and age > STALE_SECONDS and patience_left > 0:
            await asyncio.wait([answer.asking], timeout=patience_left)
        if answer.asking and answer.is_allowed is None:
            await asyncio.wait([answer.asking])
        return answer.is_allowed

    async def _refresh(self, tenant: Tenant, question: _Question, answer: _Answer) -> None:
        stored_as = ("may insert", *question)
        try:
            if answer.is_allowed is None and (remembered := await self._handshakes.get(stored_as)):
                answer.is_allowed = remembered.body == b"yes"
            is_allowed = await self._ask(tenant, question)
            if is_allowed is not None:
                answer.is_allowed = is_allowed
                await self._handshakes.put(stored_as, b"yes" if is_allowed else b"no", {})
        finally:
            answer.asking, answer.ended_at = None, time.monotonic()

    async def _ask(self, tenant: Tenant, question: _Question) -> bool | None:
        """Tries each listed password of the user, since only one of them works while they rotate."""
        for login in tenant.settings.clickhouse.logins:
            if login.user != question.user:
                continue
            code = await self._insert_nothing(tenant, login, question.target)
            if code in _DENIED:
                return False
            if code == 0 or code in codes.UNWRITABLE:  # ClickHouse checks the grant before the table's state
                return True
            if code not in codes.LOGIN:
                return None
        return False

    async def _insert_nothing(self, tenant: Tenant, login: Login, target: str) -> int | None:
        """ClickHouse's error code, 0 if there was no error, or None if it did not answer."""
        url = "/?query=" + quote(f"INSERT INTO {target} FORMAT JSONEachRow")
        headers = {"Authorization": aiohttp.encode_basic_auth(login.user, login.password.value)}
        try:
            async with (
                asyncio.timeout(tenant.client.settings.timeout),
                self._passthrough.send(tenant.client, "POST", url, headers) as reply,
            ):
                code = reply.headers.get("X-ClickHouse-Exception-Code", "")
        except (NoReply, TimeoutError):
            return None
        if code.isdecimal():
            return int(code)
        is_clickhouses = "X-ClickHouse-Query-Id" in reply.headers  # a proxy's own page may come with a 200
        return 0 if reply.status == 200 and is_clickhouses else None
