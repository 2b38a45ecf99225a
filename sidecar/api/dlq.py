"""`/v1/ops/dlq`: count, list, replay and purge dead letters."""

import base64
import re
from datetime import UTC, datetime
from typing import Any

from aiohttp import web
from msgspec.structs import asdict

from sidecar.api.context import Context
from sidecar.api.ops import tenant_of
from sidecar.api.query import flag, number, parameters
from sidecar.api.refusals import Refusal, json_reply
from sidecar.causes import blame
from sidecar.deadletters.service import PAGE_BYTES, Counts
from sidecar.model import DeadLetter, LetterGroup, Pairs, Reason, Selection, Table

MAX_PAGE = 10_000
_FILTERS = ("table", "reason", "code", "since", "until", "id", "group", "search")
_MAX_RENAMES = 100
_MAX_SEARCH = 1000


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
        selection, by = self._selection(request, "by", "limit"), request.query.get("by", "table")
        if by == "table":
            return _counted("total", await self._dead_letters.count(selection))
        if by not in ("cause", "sender"):
            raise Refusal(400, "by must be table, cause or sender")
        limit = int(number(request, "limit", 100, MAX_PAGE))
        counts = await self._dead_letters.group(selection, "cause" if by == "cause" else "sender")
        groups = [_describe_group(name, group, by) for name, group in counts.groups[:limit]]
        return _counted("total", counts, groups=groups, more_groups=len(counts.groups) - len(groups))

    async def page(self, request: web.Request) -> web.Response:
        selection = self._selection(request, "limit", "next")
        limit = max(1, int(number(request, "limit", 100, MAX_PAGE)))
        found = await self._dead_letters.browse(selection, request.query.get("next", ""), limit, PAGE_BYTES)
        warning = {"warning": found.warning} if found.warning else {}
        return json_reply(
            {"dead_letters": list(map(_describe, found.letters)), "next": found.next, **warning}
        )

    async def replay(self, request: web.Request) -> web.Response:
        selection, renames = self._selection(request, "dry_run", "rename", "drop"), _renames(request)
        if flag(request, "dry_run"):
            return _counted("would_queue", await self._dead_letters.count(selection), queued=0)
        settings = tenant_of(request, self._context).settings.queue
        counts = await self._dead_letters.replay(selection, settings, renames)
        return _counted("queued", counts, replay=counts.replay if counts.tables else None)

    async def purge(self, request: web.Request) -> web.Response:
        selection = self._selection(request, "dry_run", "all", "at_most")
        if flag(request, "dry_run"):
            return _counted("would_purge", await self._dead_letters.count(selection), purged=0)
        if not (flag(request, "all") or request.query.keys() & _FILTERS):
            raise Refusal(
                400, "this would delete every dead letter of the tenant: give a filter, or all=true"
            )
        if "at_most" in request.query:
            agreed = int(number(request, "at_most", 0, 1e18))
            matching = sum((await self._dead_letters.count(selection)).tables.values())
            if matching > agreed:
                why = f"{matching:,} rows match now, and only {agreed:,} were confirmed"
                raise Refusal(409, f"nothing was deleted, since {why}: look at them again")
        return _counted("purged", await self._dead_letters.purge(selection))

    def _selection(self, request: web.Request, *more: str) -> Selection:
        parameters(request, "tenant", *_FILTERS, *more, repeatable=("rename", "drop"))
        tenant, query = tenant_of(request, self._context), request.query
        if "reason" in query and query["reason"] not in tuple(Reason):
            raise Refusal(400, f"reason must be one of {', '.join(Reason)}")
        if "group" in query and not re.fullmatch(r"[cs]-[0-9a-f]{12}", query["group"]):
            raise Refusal(400, "group must be an id from `sidecar dlq stats --by cause` or `--by sender`")
        if not 0 < len(query.get("search", "any")) <= _MAX_SEARCH:
            raise Refusal(400, f"search must be a text of 1 to {_MAX_SEARCH:,} characters")
        database = tenant.settings.clickhouse.database
        return Selection(
            tenant=tenant.name,
            table=str(Table.parse(query["table"], database)) if "table" in query else None,
            reason=query.get("reason"),
            code=int(number(request, "code", 0, 1e6)) if "code" in query else None,
            since=_moment(request, "since"),
            until=_moment(request, "until"),
            ids=frozenset(query.getall("id")) if "id" in query else None,
            group=query.get("group"),
            search=query.get("search"),
        )


def _counted(name: str, counts: Counts, **more: object) -> web.Response:
    warning = {"warning": counts.warning} if counts.warning else {}
    return json_reply({name: sum(counts.tables.values()), "tables": counts.tables, **more, **warning})


def _renames(request: web.Request) -> Pairs:
    """An empty new name drops the column."""
    parts = (text.partition("=") for text in request.query.getall("rename", ()))
    pairs = [(old, new) for old, _, new in parts]
    if not all(map(all, pairs)):
        raise Refusal(400, "rename takes OLD=NEW; to leave a column out, use drop")
    pairs += [(name, "") for name in request.query.getall("drop", ())]
    olds, news = [old for old, _ in pairs], [new for _, new in pairs if new]
    if not all(olds) or len(set(olds)) < len(olds) or len(set(news)) < len(news) or len(pairs) > _MAX_RENAMES:
        raise Refusal(400, f"rename and drop must name each column once, and at most {_MAX_RENAMES} in all")
    return tuple(sorted(pairs))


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


def _describe_group(name: str, group: LetterGroup, by: str) -> dict[str, Any]:
    letter, sender = group.example, group.example.sender
    cause = {
        "table": letter.table,
        "reason": letter.reason,
        "code": letter.code,
        **blame(letter.error)._asdict(),
    }
    who = {"address": sender.address, "user_agent": sender.user_agent, "login": sender.login}
    example = _describe(letter)
    return {
        "group": name,
        "rows": group.rows,
        **(cause if by == "cause" else who),
        "first_failed_at": datetime.fromtimestamp(group.first_failed_at, UTC),
        "last_failed_at": datetime.fromtimestamp(group.last_failed_at, UTC),
        "example": {field: example[field] for field in ("id", "table", "error", "format", "payload")},
    }


def _describe(letter: DeadLetter) -> dict[str, Any]:
    shape = letter.shape
    return {
        "id": letter.id,
        "tenant": letter.tenant,
        "table": letter.table,
        "reason": letter.reason,
        "code": letter.code,
        "error": letter.error,
        "cause": letter.cause_group,
        "column": blame(letter.error).column,
        "rows": letter.rows,
        "in_doubt": bool(letter.doubt),
        "received_at": datetime.fromtimestamp(letter.received_at, UTC),
        "failed_at": datetime.fromtimestamp(letter.failed_at, UTC),
        "sidecar": letter.sidecar,
        "sender": asdict(letter.sender),
        "format": shape.format,
        "columns": shape.columns,
        "settings": dict(shape.settings),
        **_bytes("header", shape.header),
        **_bytes("payload", letter.payload),
    }


def _bytes(name: str, data: bytes) -> dict[str, str]:
    """As text; and exactly, in base64, where the text had to differ."""
    text = data.decode(errors="replace")
    if text.encode() == data:
        return {name: text}
    return {name: text, f"{name}_base64": base64.b64encode(data).decode()}
