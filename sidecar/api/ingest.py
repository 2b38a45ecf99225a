"""`POST /v1/ingest`: rows as JSON, CSV or TSV, checked against their table."""

import bisect
from collections.abc import Sequence
from typing import Any, NamedTuple

from aiohttp import web
from cachetools import FIFOCache
from msgspec.structs import replace

from sidecar.api import access
from sidecar.api.acknowledgement import Acknowledgement
from sidecar.api.bodies import Body
from sidecar.api.context import Context
from sidecar.api.refusals import Refusal, json_refusal, json_reply, refusal_for
from sidecar.intake.intake import fingerprint
from sidecar.intake.validator import Validated, Validator
from sidecar.model import LaneKey, Reason, Table
from sidecar.queue.chunk import Cause
from sidecar.schema import Options, Reject
from sidecar.settings import Settings
from sidecar.tasks import offload
from sidecar.tenants import Tenant

MAX_ERRORS = 100
_MAX_TARGETS = 4096
_FLAGS = {"true": True, "1": True, "false": False, "0": False}
_PARAMETERS = {"table", "wait", *Options.__struct_fields__} - {"text"}


class _Target(NamedTuple):
    """All that a URL decides, worked out once."""

    key: LaneKey
    options: Options
    wait: bool
    dead_letters: bool
    settings: Settings
    """Those under which it was worked out."""


class Ingest:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._validator = Validator(context.catalog, context.tenants, context.intake)
        self._targets: FIFOCache[tuple[str, str], _Target] = FIFOCache(_MAX_TARGETS)

    def routes(self) -> list[web.RouteDef]:
        return [
            web.post("/v1/ingest", self.handle),
            web.post("/v1/ingest/{table:(?s:.*)}", self.handle),
            web.route("*", "/v1/{path:.*}", self._astray),
        ]

    async def _astray(self, request: web.Request) -> web.Response:
        try:
            access.refuse_pages(request, self._context.tenants.settings.server.listen)
        except Refusal as refusal:
            return json_refusal(refusal)
        status = 405 if request.path.split("/")[2] == "ingest" else 404
        problem = f"{request.method} {request.path[:200]} is not served here"
        remedy = "POST rows to /v1/ingest/TABLE. /v1/ops/ is on the other port, server.ops_listen"
        return json_refusal(Refusal(status, f"{problem}: {remedy}"))

    async def handle(self, request: web.Request) -> web.StreamResponse:
        context, name = self._context, ""
        context.in_hand += 1
        try:
            access.refuse_pages(request, context.tenants.settings.server.listen)
            tenant = access.identify(request, context.tenants)
            name = tenant.name
            return await self._ingest(request, tenant)
        except Exception as error:
            refusal = refusal_for(error)
            context.metrics.refused.labels(name, refusal.status).inc()
            return json_refusal(refusal)
        finally:
            context.in_hand -= 1

    async def _ingest(self, request: web.Request, tenant: Tenant) -> web.StreamResponse:
        context, headers, server = self._context, request.headers, self._context.tenants.settings.server
        key, options, wait, dead_letters, _ = self._target(request, tenant)
        if not context.opened:
            await context.wait_for_opening()
        context.require_intake()
        idempotency = headers.get("Idempotency-Key", "")
        if not idempotency:  # a retry must hear that it was stored, even by a lane that is full
            context.intake.admit(key, request.content_length or 0)
        with Body(request, tenant.name, context.memory, server) as upload:
            body = await upload.read()
            validated = await self._validator.check(key, body, headers.get("Content-Type", ""), options)
            good, invalid = validated.good, validated.invalid
            if not good.rows or (invalid and not dead_letters):
                raise _nothing_to_store(validated)
            if (grown := min(len(good.data), server.max_body) - len(body)) > 0:  # as CSV does
                upload.charge(grown)
            if idempotency:
                idempotency = await offload(len(body), fingerprint, idempotency, body)
            stored = await context.intake.store(
                key, validated.shape, good, idempotency=idempotency, invalid=invalid, awaited=wait
            )
        rows, rejects = good.rows, invalid.rejects if invalid else ()
        extra = {"Idempotent-Replayed": "true"} if stored.receipt.duplicate else None
        if not (wait or rejects or extra or validated.truncated):
            reply = f'{{"accepted":{rows},"dead_lettered":0,"errors":[]}}'
            return Acknowledgement({"Content-Type": "application/json"}, reply)
        result: dict[str, Any] = {"accepted": rows, "dead_lettered": len(rejects), "errors": _errors(rejects)}
        if validated.truncated:
            result["warning"] = _truncation(validated.truncated)
        if not wait:
            return json_reply(result, headers=extra)
        skips = [reject.index - count for count, reject in enumerate(rejects)]
        del body, validated, good, invalid, rejects  # no longer counted against the allowance
        diverted = await context.intake.outcome(key, stored, rows, server.wait_timeout)
        if diverted is None or any(cause.reason == Reason.PARKED for cause in diverted.values()):
            return json_reply(result | {"delivered": False}, 202, extra)
        return json_reply(_with_diverted(result, diverted, skips), headers=extra)

    def _target(self, request: web.Request, tenant: Tenant) -> _Target:
        settings = self._context.tenants.settings
        target = self._targets.get(known_as := (tenant.name, request.raw_path))
        if target and target.settings is settings:
            return target
        query = request.query
        if unknown := query.keys() - _PARAMETERS:
            raise Refusal(
                400, f"unknown parameter {min(unknown)[:60]!r}: use {', '.join(sorted(_PARAMETERS))}"
            )
        names = {*query.getall("table", ()), *filter(None, request.path.split("/", 3)[3:])}
        if len(names) != 1:
            raise Refusal(400, "name one table, as in /v1/ingest?table=events or /v1/ingest/db.events")
        if (wait := _FLAGS.get(query.get("wait", "false").lower())) is None:
            raise Refusal(400, "wait must be true or false")
        key = access.lane_key(settings, tenant, Table.parse(names.pop(), tenant.settings.clickhouse.database))
        table, options = settings.table(tenant.name, key.table), Options.from_query(query)
        if table.ignore_unknown and "ignore_unknown" not in query:
            options = replace(options, ignore_unknown=True)
        target = _Target(key, options, wait, table.dead_letters.enabled, settings)
        if len(request.raw_path) < 2048:
            self._targets[known_as] = target
        return target


def _errors(rejects: Sequence[Reject]) -> list[dict[str, Any]]:
    return [
        {"row": r.index + 1, "error": r.error, "column": r.column, "value": r.value, "expected": r.expected}
        for r in rejects[:MAX_ERRORS]
    ]


def _truncation(columns: frozenset[str]) -> str:
    return (
        f"digits of a second that are finer than the column were dropped from {', '.join(sorted(columns))}: "
        "truncate_times=true drops them faster and without this warning, and false refuses such rows"
    )


def _nothing_to_store(validated: Validated) -> Refusal:
    if not validated.invalid:
        return Refusal(
            400,
            "the body holds no rows: send a JSON object, an array, NDJSON, or CSV with a header "
            "(curl needs --data-binary, since -d drops a file's line breaks)",
        )
    rejects = validated.invalid.rejects
    what = (
        "some rows are invalid, and dead letters are off for this table"
        if validated.good.rows
        else "no row is valid"
    )
    first = f"Row {rejects[0].index + 1}: {rejects[0].error}"
    return Refusal(400, f"{what}, so nothing was stored. {first}", errors=_errors(rejects))


def _with_diverted(result: dict[str, Any], diverted: dict[int, Cause], skips: list[int]) -> dict[str, Any]:
    """Adds the rows that ClickHouse refused. `skips` counts the good rows before each invalid one."""
    late = [
        {"row": row + bisect.bisect_right(skips, row) + 1, "error": diverted[row].error}
        for row in sorted(diverted)[:MAX_ERRORS]
    ]
    return result | {
        "accepted": result["accepted"] - len(diverted),
        "dead_lettered": result["dead_lettered"] + len(diverted),
        "errors": sorted(result["errors"] + late, key=lambda error: error["row"])[:MAX_ERRORS],
    }
