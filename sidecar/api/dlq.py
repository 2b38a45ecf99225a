"""`/v1/ops/dlq`: count, list, replay and purge dead letters."""

import base64
from datetime import UTC, datetime
from typing import Any

from aiohttp import web

from sidecar.api.context import Context
from sidecar.api.ops import flag, number, parameters, tenant_of
from sidecar.api.refusals import Refusal, json_reply
from sidecar.deadletters.service import PAGE_BYTES, Counts
from sidecar.model import DeadLetter, Reason, Selection, Table

MAX_PAGE = 10_000
_FILTERS = ("table", "reason", "code", "since", "until", "id")


class Dlq:
    def __init__(self, context: Context) -> None:
        self._context = context
        self._dead_letters = context.dead_letters

    def routes(self) -> list[web.RouteDef]:
        return [
            web.get("/v1/ops/dlq", self.page),
            web.get("/v1/ops/dlq/stats", self.stats),
            web.post("/v1/ops/dlq/replay", self.replay),
            web.post("/v1/ops/dlq/purge", self.purge),
        ]

    async def stats(self, request: web.Request) -> web.Response:
        return _counted("total", await self._dead_letters.count(self._selection(request)))

    async def page(self, request: web.Request) -> web.Response:
        selection = self._selection(request, "limit", "next")
        limit = max(1, int(number(request, "limit", 100, MAX_PAGE)))
        found, following = await self._dead_letters.browse(
            selection, request.query.get("next", ""), limit, PAGE_BYTES
        )
        warning = {"warning": found.warning} if found.warning else {}
        return json_reply({"dead_letters": list(map(_describe, found.letters)), "next": following, **warning})

    async def replay(self, request: web.Request) -> web.Response:
        selection = self._selection(request, "dry_run")
        if flag(request, "dry_run"):
            return _counted("would_queue", await self._dead_letters.count(selection), queued=0)
        return _counted(
            "queued",
            await self._dead_letters.replay(selection, tenant_of(request, self._context).settings.queue),
        )

    async def purge(self, request: web.Request) -> web.Response:
        selection = self._selection(request, "dry_run", "all")
        if flag(request, "dry_run"):
            return _counted("would_purge", await self._dead_letters.count(selection), purged=0)
        if not (flag(request, "all") or request.query.keys() & _FILTERS):
            raise Refusal(
                400, "this would delete every dead letter of the tenant: give a filter, or all=true"
            )
        counts = await self._dead_letters.purge(selection)
        await self._context.status.letters_changed(selection.tenant)
        return _counted("purged", counts)

    def _selection(self, request: web.Request, *more: str) -> Selection:
        parameters(request, "tenant", *_FILTERS, *more)
        tenant, query = tenant_of(request, self._context), request.query
        if "reason" in query and query["reason"] not in tuple(Reason):
            raise Refusal(400, f"reason must be one of {', '.join(Reason)}")
        return Selection(
            tenant=tenant.name,
            table=str(Table.parse(query["table"], tenant.settings.clickhouse.database))
            if "table" in query
            else None,
            reason=query.get("reason"),
            code=int(number(request, "code", 0, 1e6)) if "code" in query else None,
            since=_moment(request, "since"),
            until=_moment(request, "until"),
            ids=frozenset(query.getall("id")) if "id" in query else None,
        )


def _counted(name: str, counts: Counts, **more: int) -> web.Response:
    warning = {"warning": counts.warning} if counts.warning else {}
    return json_reply({name: sum(counts.tables.values()), "tables": counts.tables, **more, **warning})


def _moment(request: web.Request, name: str) -> float | None:
    if name not in request.query:
        return None
    try:
        moment = datetime.fromisoformat(request.query[name])
    except ValueError:
        raise Refusal(
            400, f"{name} must be a time like 2026-12-31T23:00:00Z; without a zone it is UTC"
        ) from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()


def _describe(letter: DeadLetter) -> dict[str, Any]:
    shape = letter.shape
    return {
        "id": letter.id,
        "tenant": letter.tenant,
        "table": letter.table,
        "reason": letter.reason,
        "code": letter.code,
        "error": letter.error,
        "rows": letter.rows,
        "in_doubt": bool(letter.doubt),
        "received_at": datetime.fromtimestamp(letter.received_at, UTC),
        "failed_at": datetime.fromtimestamp(letter.failed_at, UTC),
        "sidecar": letter.sidecar,
        "format": shape.format,
        "columns": shape.columns,
        "settings": dict(shape.settings),
        **_bytes("header", shape.header),
        **_bytes("payload", letter.payload),
    }


def _bytes(name: str, data: bytes) -> dict[str, str]:
    """As text; and exactly, in base64, where the text had to differ."""
    text = data.decode(errors="replace")
    return {name: text} | (
        {} if text.encode() == data else {f"{name}_base64": base64.b64encode(data).decode()}
    )
