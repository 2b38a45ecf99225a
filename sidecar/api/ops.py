"""The ops port: probes, metrics, and the routes behind the operator's commands."""

import dataclasses
from collections.abc import Awaitable, Callable
from functools import partial

from aiohttp import web
from aiohttp.typedefs import Handler, Middleware
from prometheus_client.exposition import choose_encoder

from sidecar.api import access, page
from sidecar.api.context import Context
from sidecar.api.query import flag, number, parameters
from sidecar.api.refusals import Refusal, json_refusal, json_reply, refusal_for
from sidecar.check import check
from sidecar.jetstream.errors import Conflict, NatsAway
from sidecar.model import LaneKey, Table
from sidecar.settings.types import DEFAULT_TENANT
from sidecar.tenants import Tenant

_LONGEST_DRAIN_SECONDS = 600


def guard(context: Context) -> Middleware:
    """Stands before every route of the port, so that a new one cannot be left open by mistake."""

    @web.middleware
    async def middleware(request: web.Request, handler: Handler) -> web.StreamResponse:
        try:
            private = request.path.startswith("/v1/")
            access.guard_ops(request, context.tenants.settings, context.ops_token, needs_token=private)
            if private and request.path != "/v1/ops/check":  # which says why NATS is away
                context.require_open()
            return await handler(request)
        except web.HTTPException as error:
            return json_refusal(
                Refusal(error.status, f"{error.reason}: {request.method} {request.path[:200]}")
            )
        except (NatsAway, Conflict) as error:
            return json_refusal(Refusal(503, f"{error}. Try again"))
        except Exception as error:
            return json_refusal(refusal_for(error))

    return middleware


def tenant_of(request: web.Request, context: Context) -> Tenant:
    name = request.query.get("tenant", DEFAULT_TENANT)
    if not (tenant := context.tenants.by_name.get(name)):
        raise Refusal(
            404, f"there is no tenant {name[:60]!r}: there are {', '.join(context.tenants.by_name)}"
        )
    return tenant


class OpsRoutes:
    def __init__(self, context: Context) -> None:
        self._context = context

    def routes(self) -> list[web.RouteDef]:
        lanes = self._context.orders
        orders = {
            "pause": lanes.pause,
            "resume": lanes.resume,
            "skip": lanes.skip,
            "acknowledge": lanes.acknowledge,
            "retire": self._context.retirer.retire,
        }
        return [
            *page.routes(),
            web.get("/livez", self.livez),
            web.get("/readyz", self.readyz),
            web.get("/metrics", self.metrics),
            web.get("/v1/ops/status", self.status),
            web.get("/v1/ops/history", self.history),
            web.get("/v1/ops/plugins", self.plugins),
            web.get("/v1/ops/check", self.check),
            web.post("/v1/ops/reload", self.reload),
            web.post("/v1/ops/flush", self.flush),
            web.post("/v1/ops/drain", self.drain),
            *(web.post(f"/v1/ops/{name}", partial(self._order, give)) for name, give in orders.items()),
        ]

    async def livez(self, request: web.Request) -> web.Response:
        return web.Response(text="ok\n")

    async def readyz(self, request: web.Request) -> web.Response:
        if self._context.ready:
            return web.Response(text="ok\n")
        return web.Response(status=503, text="stopping\n" if self._context.stopping else "NATS is away\n")

    async def metrics(self, request: web.Request) -> web.Response:
        context = self._context
        if context.opened:
            await context.status.export(
                nats_up=context.namespace.connection.up and context.supervisor.healthy
            )
        context.sums.update(await context.workers.ask("metrics"), context.workers.channels)
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(context.sums), headers={"Content-Type": content_type})

    async def status(self, request: web.Request) -> web.Response:
        parameters(request, "recount")
        context, recount = self._context, flag(request, "recount", default=True)
        context.intake.refused.elsewhere = (await context.workers.ask("refusals")).values()
        return json_reply(await context.status.report(context.unprotected, recount=recount))

    async def history(self, request: web.Request) -> web.Response:
        parameters(request)
        return json_reply(self._context.status.history.describe())

    async def plugins(self, request: web.Request) -> web.Response:
        parameters(request)
        return json_reply({"plugins": self._context.plugins.describe()})

    async def check(self, request: web.Request) -> web.Response:
        parameters(request, "tenant", "table", repeatable=("table",))
        tenant, tables = tenant_of(request, self._context), request.query.getall("table", [])
        return json_reply(await check(self._context.tenants.settings, tenant.name, tables))

    async def reload(self, request: web.Request) -> web.Response:
        parameters(request, "dry_run")
        dry_run = flag(request, "dry_run")
        report = await self._context.reloader.reload(dry_run=dry_run)
        findings = [{"severity": found.severity, "message": found.message} for found in report.findings]
        return json_reply(
            {"adopted": report.ok and not dry_run, "valid": report.ok, "findings": findings},
            200 if report.ok else 422,
        )

    async def flush(self, request: web.Request) -> web.Response:
        parameters(request, "tenant", "table", "timeout")
        key, seconds = self._lane_key(request), number(request, "timeout", 30, _LONGEST_DRAIN_SECONDS)
        held, refused = await self._context.orders.flush(key, seconds)
        result = {
            "tenant": key.tenant,
            "table": str(key.table),
            "flushed": not held,
            "dead_lettered": refused,
        }
        if held:
            return json_reply(result | {"held": held.what, "remedy": held.remedy}, 202)
        return json_reply(result)

    async def drain(self, request: web.Request) -> web.Response:
        parameters(request, "timeout")
        waiting = await self._context.orders.drain(number(request, "timeout", 30, _LONGEST_DRAIN_SECONDS))
        holding = {lane.labels: held for lane, held in waiting.items()}
        lanes = [
            dataclasses.asdict(lane) | {"held": held.what, "remedy": lane.remedy or held.remedy}
            for lane in await self._context.status.lanes()
            if (held := holding.get((lane.tenant, lane.table)))
        ]
        return json_reply({"drained": not waiting, "tables": lanes}, 202 if waiting else 200)

    async def _order(self, give: Callable[[LaneKey], Awaitable[bool]], request: web.Request) -> web.Response:
        """202 means that the order is stored, but that no worker has confirmed it yet."""
        parameters(request, "tenant", "table")
        confirmed = await give(key := self._lane_key(request))
        return json_reply(
            {"tenant": key.tenant, "table": str(key.table), "confirmed": confirmed}, 200 if confirmed else 202
        )

    def _lane_key(self, request: web.Request) -> LaneKey:
        tenant = tenant_of(request, self._context)
        if "table" not in request.query:
            raise Refusal(400, "name the table, as in ?table=db.events")
        return LaneKey(tenant.name, Table.parse(request.query["table"], tenant.settings.clickhouse.database))
