"""What a request's URL and headers decide. It is worked out once for all that differ only in their ids."""

import re
import time
from urllib.parse import parse_qsl

from aiohttp import web
from cachetools import FIFOCache
from msgspec import Struct

from sidecar.api.bodies import RequestBody
from sidecar.api.protocol.logins import identify
from sidecar.api.protocol.plan import InsertPlan
from sidecar.model import LaneKey
from sidecar.sql.insert import Insert, parse_insert
from sidecar.tenants import Tenants

_FRESH_SECONDS = 5
"""A plan names the login's default database, which can change."""
_MAX_BYTES = 4 << 20
_ENTRY_BYTES = 1024
"""What a call or a plan costs beside its text."""
_NOT_UTF8 = re.compile("[\ud800-\udfff]")

_Key = tuple[str | None, ...]


class Call:
    """A request's parameters and login, and the plans for the statements that have come with them."""

    def __init__(self, request: web.BaseRequest, tenants: Tenants, key: _Key) -> None:
        self.key, self.settings, self.expires = key, tenants.settings, time.monotonic() + _FRESH_SECONDS
        self.size = _ENTRY_BYTES + sum(len(part) for part in key if part)
        headers = request.headers
        pairs = parse_qsl(request.rel_url.raw_query_string, keep_blank_values=True, errors="surrogateescape")
        self.params = params = dict(reversed(pairs))  # the first counts, as in ClickHouse
        self.identity = identify(headers, params, tenants)
        query = params.get("query", "").encode(errors="surrogateescape")
        self.lead = query + b"\n" if query else b""
        """What ClickHouse reads before the body."""
        self.database = headers.get("X-ClickHouse-Database") or params.get("database", "")
        self.arguments = {n.removeprefix("param_"): v for n, v in params.items() if n.startswith("param_")}
        self.in_blocks = params.get("decompress", "0").lower() in ("1", "true")
        self.repeats = any(params[name] != value for name, value in pairs if name != "role")
        self.is_text = not _NOT_UTF8.search(
            "".join([self.database, *(n + v for n, v in pairs if n not in ("query", "password"))])
        )
        self.plans: dict[int, dict[bytes, InsertPlan]] = {}
        """By the length of the body's prefix that holds the statement, and then by that prefix."""

    def plan_for(self, body: bytes) -> InsertPlan | None:
        for length, plans in self.plans.items():
            if plan := plans.get(body[:length]):
                return plan
        return None


class Exchange(Struct, gc=False):
    """One request, with what has been worked out and read of it."""

    request: web.BaseRequest
    call: Call
    session: str
    """Its `session_id`, still encoded."""
    body: RequestBody
    key: LaneKey | None = None
    """Set once it is known to be an insert that could be buffered in this lane."""


class CallCache:
    """An entry is used for a few seconds, and never after a reload. Only tenants' own logins are kept."""

    def __init__(self, tenants: Tenants) -> None:
        self._tenants = tenants
        self._calls: FIFOCache[_Key, Call] = FIFOCache(_MAX_BYTES, lambda call: call.size)

    def of(self, request: web.BaseRequest, target: str) -> Call:
        """`target` is the request's, without its ids."""
        header = request.headers.get
        key = (
            target,
            header("Authorization"),
            header("X-ClickHouse-User"),
            header("X-ClickHouse-Key"),
            header("X-ClickHouse-Database"),
            header("X-Tenant-ID"),
        )
        try:
            call = self._calls[key]
            if call.settings is self._tenants.settings and time.monotonic() <= call.expires:
                return call
        except KeyError:
            pass
        call = Call(request, self._tenants, key)
        if call.identity.known:
            self._calls[key] = call
        return call

    def keep(self, call: Call, body: bytes, insert: Insert, plan: InsertPlan) -> None:
        """From now on, a body that begins with the same statement is not parsed."""
        if (size := call.size + _ENTRY_BYTES + plan.skip) > _MAX_BYTES:
            return
        for head in (body[: plan.skip], body[: plan.skip + 1]):
            if parse_insert(call.lead + head, call.arguments, complete=False) == insert:
                call.plans.setdefault(len(head), {})[head] = plan
                call.size = size
                self._calls[call.key] = call  # stored again, so that the cache counts its new size
                return
