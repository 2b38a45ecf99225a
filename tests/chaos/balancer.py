"""What stands between one sidecar and ClickHouse: a proxy that can also answer as a broken balancer does."""

import asyncio
import contextlib
import re
from collections import Counter

from aiohttp import web

from sidecar.testing import Proxy, eventually

_PAGE = "<html><body><h1>Service notice</h1></body></html>"
ODD_REPLIES = {
    "empty 200": {"status": 200},
    "HTML 200": {"status": 200, "text": _PAGE, "content_type": "text/html"},
    "404": {"status": 404, "text": "404 page not found"},
    "500": {"status": 500, "text": _PAGE, "content_type": "text/html"},
}
_INSERT = re.compile(r"INSERT INTO `?\w+`?\.`?(\w+)")
_DDL = re.compile(r"(ALTER TABLE|EXCHANGE TABLES) chaos\.")


class Balancer(Proxy):
    def __init__(self, upstream_url, name, journal):
        super().__init__(upstream_url)
        self.odd_reply = None
        """One of `ODD_REPLIES`, to give in place of ClickHouse's."""
        self.still_forwards = False
        """Whether ClickHouse runs the requests that get the odd reply."""
        self.around_ddl = contextlib.nullcontext
        """Gives the context in which an ALTER from the sidecar is forwarded."""
        self.error_codes = Counter()
        self.inserts_under_way = 0
        """Of rows, into the run's own tables."""
        self._insert_began = asyncio.Event()
        self._name, self._journal = name, journal
        self._inserting = []
        self._gates = {}
        self.held = set()
        """The tables of which an insert is being held."""

    @contextlib.asynccontextmanager
    async def holding_inserts(self, table):
        """Inserts that are under way are waited for. Later ones go on, as they are, when the block ends."""
        self._gates[table] = gate = asyncio.Event()
        try:
            await eventually(lambda: table not in self._inserting)
            yield
        finally:
            del self._gates[table]
            self.held.discard(table)
            gate.set()

    async def next_insert(self):
        """Returns as an insert of rows is forwarded."""
        self._insert_began.clear()
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._insert_began.wait(), 300)
        assert self._insert_began.is_set(), "no insert came"

    async def _forward(self, request):
        body = await request.content.read()
        statement = request.query.get("query") or body[:400].decode(errors="replace")
        table = insert[1] if (insert := _INSERT.match(statement)) else None
        token = request.query.get("insert_deduplication_token")
        if _DDL.match(statement):  # It gets no odd reply: the run must know whether it was made.
            async with self.around_ddl():
                return await super()._forward(_Read(request, body))
        if token and table in self._gates:
            self.held.add(table)
            await self._gates[table].wait()
        odd = self.odd_reply
        if odd and not self.still_forwards:
            return web.Response(**odd)
        self._inserting.append(table)
        is_delivery = bool(table) and request.query.get("query_id", "").startswith("sidecar-")
        if is_delivery:
            self.inserts_under_way += 1
            self._insert_began.set()
        reply = None
        try:
            reply = await super()._forward(_Read(request, body))
        finally:
            self._inserting.remove(table)
            self.inserts_under_way -= is_delivery
            self.requests.clear()
            code = reply is not None and reply.headers.get("X-ClickHouse-Exception-Code")
            if code:
                self.error_codes[int(code)] += 1
            if token or statement.startswith("SELECT groupArray"):  # the latter reads rows by two layouts
                said = "no reply" if reply is None else "odd reply" if odd else code or reply.status
                self._journal(f"{self._name} sent {len(body)} bytes, {token}: {said}: {statement[:400]!r}")
        return web.Response(**odd) if odd else reply


class _Read:
    """A request whose body has been read, and can be read again."""

    def __init__(self, request, body):
        self._request, self._body, self.content = request, body, self

    def __getattr__(self, name):
        return getattr(self._request, name)

    async def read(self):
        return self._body
