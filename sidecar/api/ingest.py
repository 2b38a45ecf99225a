"""`POST /v1/ingest`: rows as JSON, CSV or TSV, checked against their table."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

from aiohttp import web
from cachetools import FIFOCache
from msgspec.structs import replace

from sidecar.api import access, read_as, receipts
from sidecar.api.bodies import RequestBody
from sidecar.api.connection import Acknowledgement
from sidecar.api.context import Context
from sidecar.api.query import flag, parameters
from sidecar.api.refusals import Refusal, json_refusal, json_reply, refusal_for, row_errors
from sidecar.api.senders import sender_of
from sidecar.api.waiters import Waiters
from sidecar.intake.intake import Accepted
from sidecar.intake.rows import MAX_ERRORS, Document, Rows
from sidecar.model import LaneKey, Table
from sidecar.schema.options import Options
from sidecar.settings import Settings
from sidecar.tenants import Tenant

_MAX_TARGETS = 4096
_PARAMETERS = tuple(sorted({"table", "wait", "read_as", *Options.__struct_fields__} - {"text"}))


class _Target(NamedTuple):
    """All that a URL decides, worked out once."""

    key: LaneKey
    options: Options
    wait: bool
    read_as: str
    settings: Settings
    """Those under which it was worked out."""


class Ingest:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._waiters = Waiters(context.intake, context.tenants)
        self._targets: FIFOCache[tuple[str, str], _Target] = FIFOCache(_MAX_TARGETS)

    async def handle(self, request: web.BaseRequest, path: str) -> web.StreamResponse:
        """Every path under /v1/."""
        context, name, key, body = self._context, "", None, None
        server = context.tenants.settings.server
        try:
            access.refuse_pages(request, server.listen)
            if path == "/v1/receipt" and request.method == "GET":
                return await receipts.look_up(context, access.identify(request, context.tenants), request)
            is_ingest = path == "/v1/ingest" or path.startswith("/v1/ingest/")
            if not is_ingest or request.method != "POST":
                problem = f"{request.method} {request.path[:200]} is not served here"
                remedy = "POST rows to /v1/ingest/TABLE. /v1/ops/ is on the other port, server.ops_listen"
                return json_refusal(
                    Refusal(405 if is_ingest else 404, f"{problem}: {remedy}"), maybe_stored=False
                )
            tenant = access.identify(request, context.tenants)
            name = tenant.name
            key, options, wait, statement, _ = self._target(request, tenant)
            if not context.opened:
                await context.wait_for_opening()
            context.require_intake()
            headers = request.headers
            idempotency_key = headers.get("Idempotency-Key", "")
            context.intake.admit(key, request.content_length or 0, idempotency_key)  # before it is read
            body = RequestBody(request, name, context.memory, server)
            if body.at_once() is None:
                body.start()
                await body.read()
            rows: Rows | Document = Document(body.text, headers.get("Content-Type", ""), options)
            if statement:
                rows = await read_as.frame(context, tenant, key, statement, body.text)
            traced = headers.get("X-Sidecar-Receipt") in ("1", "true")
            sender = sender_of(request, access.key_label(request, tenant))
            if wait and not (idempotency_key or traced):
                accepting = self._waiters.accept(request, key, rows, body, sender)
            else:
                accepting = context.intake.accept(key, rows, body, idempotency_key, wait, traced, sender)
            del rows  # they no longer count against the allowance while delivery is awaited
            return _reply(await accepting, wait)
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

    def _target(self, request: web.BaseRequest, tenant: Tenant) -> _Target:
        settings = self._context.tenants.settings
        target = self._targets.get(known_as := (tenant.name, request.raw_path))
        if target and target.settings is settings:
            return target
        query = request.query
        parameters(request, *_PARAMETERS, repeatable=_PARAMETERS)
        names = {*query.getall("table", ()), *filter(None, request.path.split("/", 3)[3:])}
        if len(names) != 1:
            raise Refusal(400, "name one table, as in /v1/ingest?table=events or /v1/ingest/db.events")
        wait = flag(request, "wait")
        if "read_as" in query and (unused := query.keys() & set(Options.__struct_fields__)):
            raise Refusal(400, f"with read_as ClickHouse reads the body, so leave out {min(unused)}")
        key = access.lane_key(settings, tenant, Table.parse(names.pop(), tenant.settings.clickhouse.database))
        table, options = settings.table(tenant.name, key.table), Options.from_query(query)
        if table.ignore_unknown and "ignore_unknown" not in query:
            options = replace(options, ignore_unknown=True)
        target = _Target(key, options, wait, query.get("read_as", ""), settings)
        if len(request.raw_path) < 2048:
            self._targets[known_as] = target
        return target


def _reply(accepted: Accepted, waited: bool) -> web.StreamResponse:
    rows, invalid, truncated, refused = accepted.rows, accepted.invalid, accepted.truncated, accepted.refused
    if not (waited or invalid or accepted.duplicate or truncated or accepted.placement):
        reply = f'{{"accepted":{rows},"dead_lettered":0,"errors":[]}}'
        return Acknowledgement({"Content-Type": "application/json"}, reply)
    errors = row_errors(accepted.rejects)
    if refused:
        errors += [
            {"row": _as_sent(row, invalid) + 1, "error": refused[row].error}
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


def _as_sent(row: int, invalid: Sequence[int]) -> int:
    """A good row's index in the body, given its index among the good rows and those of the invalid ones."""
    return row + bisect.bisect_right(range(len(invalid)), row, key=lambda count: invalid[count] - count)
