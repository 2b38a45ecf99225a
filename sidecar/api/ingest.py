"""`POST /v1/ingest`: rows as JSON, CSV or TSV, checked against their table."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from aiohttp import web
from cachetools import FIFOCache
from msgspec.structs import replace

from sidecar.api import access, cors, read_as, receipts
from sidecar.api.bodies import RequestBody
from sidecar.api.callers import Caller, Callers
from sidecar.api.connection import Acknowledgement
from sidecar.api.context import Context
from sidecar.api.protocol.parameters import cut
from sidecar.api.query import flag
from sidecar.api.refusals import Refusal, json_refusal, json_reply, refusal_for, row_errors
from sidecar.api.senders import sender_of
from sidecar.api.waiters import Waiters
from sidecar.intake.intake import Accepted
from sidecar.intake.rows import MAX_ERRORS, Document, Rows
from sidecar.lanes.chunk import Cause
from sidecar.model import LaneKey, Table
from sidecar.schema.options import Options
from sidecar.settings.types import Settings
from sidecar.tenants import Tenant

_MAX_TARGETS = 4096
_PARAMETERS = sorted(
    {"table", "token", "wait", "read_as", "ignore_parameters", *Options.__struct_fields__} - {"text"}
)


class _Target(NamedTuple):
    """All that a URL decides, worked out once."""

    key: LaneKey
    options: Options
    wait: bool
    read_as: str
    settings: Settings
    """Those under which it was worked out."""


class Ingest:
    def __init__(self, context: Context, callers: Callers) -> None:
        self._context = context
        self._waiters = Waiters(context.intake, context.tenants)
        self._callers = callers
        self._targets: FIFOCache[tuple[str, bool, str], _Target] = FIFOCache(_MAX_TARGETS)

    async def handle(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        """Every path under /v1/."""
        origin = request.headers.get("Origin")
        if origin is None:
            reply = await self._serve(request, path, "")
            if reply.status == 401:  # some senders of webhooks give their password only when asked
                reply.headers.add("WWW-Authenticate", 'Basic realm="ingest"')
            return reply

        if not (_is_ingest(path) and cors.is_listed(origin, self._context.tenants.settings)):
            return await self._serve(request, path, "")
        if request.method == "OPTIONS":
            reply = cors.preflight(request)
        else:
            reply = await self._serve(request, path, origin)
        reply.headers.update(cors.reply_headers(origin))
        return reply

    async def _serve(self, request: web.BaseRequest, path: str, listed_origin: str) -> web.StreamResponse:
        context, name, key, body = self._context, "", None, None
        server = context.tenants.settings.server
        try:
            if not listed_origin:
                access.refuse_pages(request, server.listen)
            if path == "/v1/receipt" and request.method == "GET":
                return await receipts.look_up(context, await self._callers.identify(request, ""), request)
            if not (_is_ingest(path) and request.method == "POST"):
                return _not_served(request, path)
            url, url_token = _cut_token(request.raw_path)
            caller = await self._callers.identify(request, url_token)
            tenant = caller.tenant
            name = tenant.name
            if listed_origin:
                access.require_origin(tenant, listed_origin)
            key, options, wait, statement, _ = self._target(request, url, caller)
            headers = request.headers
            traced = headers.get("X-Sidecar-Receipt") in ("1", "true")
            if traced:
                receipts.refuse_jwt(caller)
            if not context.opened:
                await context.wait_for_opening()
            context.require_intake()
            idempotency_key = headers.get("Idempotency-Key", "")
            context.intake.admit(key, request.content_length or 0, idempotency_key)  # before it is read
            body = RequestBody(request, name, context.resources.bodies, server)
            if context.intake.knows(key):
                body.assign(key)
            if body.at_once() is None:
                body.start(keep_raw=bool(context.tenants.row_plugins(key)))
                await body.read()
            content_type = headers.get("Content-Type", "")
            rows: Rows | Document = Document(body.text, content_type, options, caller.claims)
            if statement:
                rows = await read_as.frame(context, tenant, key, statement, body.text)
            sender = sender_of(request, caller.label)
            if wait and not (idempotency_key or traced):
                accepting = self._waiters.accept(request, key, rows, body, sender)
            else:
                accepting = context.intake.accept(key, rows, body, idempotency_key, wait, traced, sender)
            del rows  # they no longer count against the allowance while delivery is awaited
            return _reply(await accepting, wait, caller)
        except Exception as error:
            refusal = refusal_for(error)
            context.metrics.refused.labels(name, refusal.status).inc()
            if key:
                context.intake.refused.count(key, refusal.status, str(refusal))
            if path == "/v1/receipt":  # it carries no rows, and says nothing of those that it asks about
                return json_refusal(refusal)
            return json_refusal(refusal, maybe_stored=refusal.maybe_stored)
        finally:
            if body:
                body.release()

    def _target(self, request: web.BaseRequest, url: str, caller: Caller) -> _Target:
        settings, tenant = self._context.tenants.settings, caller.tenant
        target = self._targets.get(known_as := (tenant.name, caller.has_jwt, url))
        if target and target.settings is settings:
            return target
        query = request.query
        unknown = query.keys() - set(_PARAMETERS)
        if unknown and not flag(request, "ignore_parameters"):
            raise Refusal(
                400,
                f"unknown parameter {min(unknown)[:60]!r} (ignore_parameters=true allows a sender's own): "
                f"use {', '.join(_PARAMETERS)}",
            )
        names = {*query.getall("table", ()), *filter(None, request.path.split("/", 3)[3:])}
        if len(names) != 1:
            raise Refusal(400, "name one table, as in /v1/ingest?table=events or /v1/ingest/db.events")
        wait = flag(request, "wait")
        if "read_as" in query and (unused := query.keys() & set(Options.__struct_fields__)):
            raise Refusal(400, f"with read_as ClickHouse reads the body, so leave out {min(unused)}")
        key = access.lane_key(settings, tenant, Table.parse(names.pop(), tenant.settings.clickhouse.database))
        if caller.has_jwt:
            _confine_jwt(tenant, key.table, request)
        table, options = settings.table(tenant.name, key.table), Options.from_query(query)
        if table.ignore_unknown and "ignore_unknown" not in query:
            options = replace(options, ignore_unknown=True)
        target = _Target(key, options, wait, query.get("read_as", ""), settings)
        if len(url) < 2048:
            self._targets[known_as] = target
        return target


def _is_ingest(path: str) -> bool:
    return path == "/v1/ingest" or path.startswith("/v1/ingest/")


def _not_served(request: web.BaseRequest, path: str) -> web.Response:
    problem = f"{request.method} {request.path[:200]} is not served here"
    remedy = "POST rows to /v1/ingest/TABLE. /v1/ops/ is on the other port, server.ops_listen"
    status = 405 if _is_ingest(path) else 404
    return json_refusal(Refusal(status, f"{problem}: {remedy}"), maybe_stored=False)


def _cut_token(url: str) -> tuple[str, str]:
    """The URL without its `token`, and the token. A key has no spaces, so a + in it stays a +."""
    if "token=" not in url:
        return url, ""
    path, _, query = url.partition("?")
    rest, token = cut(f"&{query}", "&token=")
    return f"{path}?{rest}", unquote(token)


def _confine_jwt(tenant: Tenant, table: Table, request: web.BaseRequest) -> None:
    jwt = tenant.settings.jwt
    if jwt and jwt.tables is not None and not tenant.settings.lists(jwt.tables, table):
        raise Refusal(403, f"a JWT of tenant {tenant.name} may not write to {table}: see its `jwt.tables`")
    if "read_as" in request.query:
        raise Refusal(403, "a JWT may not use read_as, since its claims could not be set: send JSON or CSV")


def _reply(accepted: Accepted, waited: bool, caller: Caller) -> web.StreamResponse:
    rows, invalid, truncated, refused = accepted.rows, accepted.invalid, accepted.truncated, accepted.refused
    if not (waited or invalid or accepted.duplicate or truncated or accepted.placement):
        reply = f'{{"accepted":{rows},"dead_lettered":0,"errors":[]}}'
        return Acknowledgement({"Content-Type": "application/json"}, reply)
    errors = row_errors(accepted.rejects)
    if refused:
        errors += [
            {"row": _as_sent(row, invalid) + 1, "error": _explain(refused[row], caller)}
            for row in sorted(refused)[:MAX_ERRORS]
        ]
    result: dict[str, Any] = {
        "accepted": rows - len(refused or ()),
        "dead_lettered": len(invalid) + len(refused or ()),
        "errors": sorted(errors, key=lambda error: error["row"])[:MAX_ERRORS],
    }
    if accepted.placement:
        result["receipt"] = receipts.receipt_for(accepted.placement, rows)
    if truncated:
        columns = ", ".join(sorted(truncated))
        result["warning"] = (
            f"digits of a second that are finer than the column were dropped from {columns}: "
            "truncate_times=true drops them faster and without this warning, and false refuses such rows"
        )
    headers = {"Idempotent-Replayed": "true"} if accepted.duplicate else None
    if waited and refused is None:
        return json_reply(result | {"delivered": False}, 202, headers)
    return json_reply(result, headers=headers)


def _explain(cause: Cause, caller: Caller) -> str:
    """ClickHouse's message can quote any row of the batch, and what the table's views have read."""
    if caller.has_jwt:
        return f"the row was refused ({cause.reason}, code {cause.code}); its dead letter has the details"
    return cause.error


def _as_sent(row: int, invalid: Sequence[int]) -> int:
    """A good row's index in the body, given its index among the good rows and those of the invalid ones."""
    return row + bisect.bisect_right(range(len(invalid)), row, key=lambda count: invalid[count] - count)
