"""What a request's URL and headers decide. It is worked out once for all that differ only in their ids."""

import re
import time
from urllib.parse import parse_qsl

from aiohttp import web

from sidecar.api.protocol.logins import identify
from sidecar.api.protocol.plan import Plan
from sidecar.sql import Insert, parse_insert
from sidecar.tenants import Tenants

_FRESH_SECONDS = 5
_MAX_BYTES = 4 << 20
_ENTRY_BYTES = 1024
"""What a call or a plan costs beside its text."""
_NOT_UTF8 = re.compile("[\ud800-\udfff]")


class Call:
    def __init__(self, request: web.BaseRequest, tenants: Tenants) -> None:
        headers = request.headers
        pairs = parse_qsl(request.rel_url.raw_query_string, keep_blank_values=True, errors="surrogateescape")
        self.params = params = dict(reversed(pairs))  # the first counts, as in ClickHouse
        self.caller = identify(headers, params, tenants)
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
        self.plans: dict[int, dict[bytes, Plan]] = {}
        """By the start of the body that settles the statement, and first by the length of that."""

    def plan_for(self, body: bytes) -> Plan | None:
        for length, plans in self.plans.items():
            if plan := plans.get(body[:length]):
                return plan
        return None


class Calls:
    """Bounded, and emptied every few seconds and at a reload. It keeps no login but the tenants' own."""

    def __init__(self, tenants: Tenants) -> None:
        self._tenants = tenants
        self._clear()

    def of(self, request: web.BaseRequest, target: str) -> Call:
        """`target` is the request's, without its ids."""
        if self._settings is not self._tenants.settings or time.monotonic() > self._stale or self._room < 0:
            self._clear()
        header = request.headers.get
        key = (
            target,
            header("Authorization"),
            header("X-ClickHouse-User"),
            header("X-ClickHouse-Key"),
            header("X-ClickHouse-Database"),
            header("X-Tenant-ID"),
        )
        if not (call := self._calls.get(key)):
            call = Call(request, self._tenants)
            if call.caller.known:
                self._calls[key] = call
                self._room -= _ENTRY_BYTES + sum(len(part) for part in key if part)
        return call

    def keep(self, call: Call, body: bytes, insert: Insert, plan: Plan) -> None:
        """From now on, a body that begins with the same statement is not parsed."""
        for head in (body[: plan.skip], body[: plan.skip + 1]):
            if parse_insert(call.lead + head, call.arguments, complete=False) == insert:
                call.plans.setdefault(len(head), {})[head] = plan
                self._room -= _ENTRY_BYTES + len(head)
                return

    def _clear(self) -> None:
        self._calls: dict[tuple[str | None, ...], Call] = {}
        self._settings = self._tenants.settings
        self._stale = time.monotonic() + _FRESH_SECONDS
        self._room = _MAX_BYTES
