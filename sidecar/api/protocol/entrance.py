"""Every path of the ingest port outside /v1/."""

import functools
from urllib.parse import unquote_plus

from aiohttp import web

from sidecar.api import access
from sidecar.api.bodies import RequestBody
from sidecar.api.context import Context
from sidecar.api.protocol import outlines, patience, replies
from sidecar.api.protocol.barrier import FlushBarrier
from sidecar.api.protocol.calls import CallCache, Exchange
from sidecar.api.protocol.creations import Creations
from sidecar.api.protocol.grants import LoginGrants
from sidecar.api.protocol.handshakes import DefaultDatabases, HandshakeCache
from sidecar.api.protocol.parameters import cut
from sidecar.api.protocol.plan import PassThrough
from sidecar.api.protocol.planner import Planner
from sidecar.api.protocol.plugin_tables import refuse_if_unseen
from sidecar.api.protocol.probes import ShapeProbe
from sidecar.api.protocol.relay import Relay
from sidecar.api.protocol.sessions import AlteredSessions
from sidecar.api.protocol.statements import RequestSql, analyze_request, read_sql
from sidecar.api.refusals import Refusal
from sidecar.api.senders import sender_of
from sidecar.api.waiters import Waiters
from sidecar.clickhouse.passthrough import NotSent, Passthrough
from sidecar.jetstream.errors import TooLarge, TooManyTables
from sidecar.model import LaneKey
from sidecar.sql.metadata import metadata_query
from sidecar.sql.statements import Statement
from sidecar.tasks import Tasks

_STATEMENT_BYTES = 16 << 10


class Entrance:
    """Buffers the inserts that it can, and passes every other request to ClickHouse."""

    def __init__(self, context: Context, passthrough: Passthrough, tasks: Tasks) -> None:
        self._context = context
        handshakes = HandshakeCache(context.namespace.state)
        self._calls = CallCache(context.tenants)
        self._sessions = AlteredSessions(context.namespace.state, context.workers)
        self._databases = databases = DefaultDatabases(passthrough, handshakes, tasks)
        self._planner = Planner(context.tenants, self._calls, self._sessions, databases, context.intake)
        self._probe = ShapeProbe(context, tasks)
        self._grants = LoginGrants(passthrough, handshakes, tasks)
        self._relay = Relay(passthrough, handshakes)
        self._barrier = FlushBarrier(context, self._relay)
        self._creations = Creations(context, self._relay, self._barrier, handshakes, databases)
        self._waiters = Waiters(context.intake, context.tenants)
        self._ids = replies.QueryIds()

    async def handle(self, request: web.BaseRequest) -> web.StreamResponse:
        context, exchange, tenant = self._context, None, ""
        target, query_id, session = request.raw_path, "", ""
        if "_id=" in target:
            target, query_id = cut(target.replace("?", "?&", 1), "&query_id=")
            target, session = cut(target, "&session_id=")
        try:
            access.refuse_pages(request, context.tenants.settings.server.listen)
            if not context.opened:
                await context.wait_for_opening()
            call = self._calls.of(request, target)
            tenant = call.identity.tenant.name
            body = RequestBody(request, tenant, context.resources.bodies, context.tenants.settings.server)
            exchange = Exchange(request, call, session, body)
            if session and not self._sessions.loaded and context.opened:
                await self._sessions.load()
            try:
                reply: web.StreamResponse = await self._buffer(exchange, query_id)
            except PassThrough as passing:
                reason, fault = passing.reason, passing.fault
            else:
                reason = ""
            if reason:  # outside the `except`, where the traceback would keep the body in memory
                reply = await self._pass(exchange, reason, fault)
        except Exception as error:
            reply = replies.failed(error)
            context.metrics.refused.labels(tenant, reply.status).inc()
            error_text = str(error) if reply.status != 500 else "a fault of the sidecar"
        else:
            code = reply.status >= 400 and reply.headers.get("X-ClickHouse-Exception-Code")
            error_text = f"ClickHouse's error {code}" if code else ""
        finally:
            if exchange:
                exchange.body.release()
        if error_text and exchange and exchange.key:
            context.intake.refused.count(exchange.key, reply.status, error_text)
        if not reply.prepared:
            reply.headers["X-ClickHouse-Query-Id"] = self._ids.of(request, query_id)
        return reply

    async def _buffer(self, exchange: Exchange, query_id: str) -> web.StreamResponse:
        request, call, session, body = exchange.request, exchange.call, exchange.session, exchange.body
        context, headers = self._context, request.headers
        if request.method != "POST":  # for ClickHouse, any other method only reads
            is_ping = request.path == "/ping" or request.raw_path == "/"
            raise PassThrough("ping" if is_ping and request.method in ("GET", "HEAD") else "query")
        if call.identity.refusal:
            raise Refusal(*call.identity.refusal)
        is_plain = not (call.in_blocks or "multipart/" in headers.get("Content-Type", ""))
        if not is_plain or (text := body.at_once()) is None:
            plan = await self._planner.read(exchange)
            text = body.text
        elif (known := call.plan_for(text)) and not (session and self._sessions.is_altered(session)):
            plan = known
        else:
            plan = await self._planner.plan(exchange)
        key = exchange.key = plan.key
        context.require_intake()
        table = context.catalog.get_and_schedule_refresh(key)
        rows = await plan.rows(text, table, context.catalog)
        rows.deduplication = plan.deduplication
        if not self._probe.has_passed(key, rows.shape, table):
            await self._probe.require(call.identity.tenant, key, rows.shape, table)
        if not (rows.count or rows.merges):
            raise PassThrough("empty")
        if not table.definition:
            await context.catalog.refresh_if_stale(key, patience.SECONDS)
        definition, is_our_login = table.definition, call.identity.delivers
        if definition and not context.tenants.row_plugins(key):  # plugins must see every row
            if definition.needs_own_request(is_our_login=is_our_login):
                raise PassThrough("request")
            if rows.shape.settings and definition.would_ignore_a_setting(rows.shape):
                raise PassThrough("settings")
        if not is_our_login:
            await self._grants.require(call.identity, key.table, rows.shape.columns)
        wait = plan.wait or plan.at_once or headers.get("X-Sidecar-Wait") in ("1", "true")
        sender = sender_of(request, call.identity.login.user, query_id and unquote_plus(query_id))
        idempotency_key = headers.get("Idempotency-Key", "")
        if plan.at_once:
            flush = functools.partial(self._barrier.flush_table, key)
            accepting = self._waiters.accept(request, key, rows, body, sender, idempotency_key, flush)
        elif wait and not idempotency_key:
            accepting = self._waiters.accept(request, key, rows, body, sender)
        else:
            accepting = context.intake.accept(key, rows, body, idempotency_key, wait, sender=sender)
        del text, rows  # they no longer count against the allowance while delivery is awaited
        try:
            return replies.accepted(await accepting, wait)
        except (TooLarge, TooManyTables) as error:
            raise PassThrough("too_big" if isinstance(error, TooLarge) else "too_many_tables") from None

    async def _pass(self, exchange: Exchange, reason: str, fault: str) -> web.StreamResponse:
        request, call = exchange.request, exchange.call
        context, identity = self._context, call.identity
        if identity.refusal and reason != "ping":
            raise Refusal(*identity.refusal)
        if context.tenants.with_plugins and request.method == "POST":
            refuse_if_unseen(context.tenants, call, exchange.body.text, reason, fault)
        key = await self._planner.inserted(exchange) if reason not in ("ping", "query", "refused") else None
        if not key or identity.known:
            self._count(exchange, reason, key)
            return await self._forward(exchange, reason, fault)
        reply = None
        try:
            return (reply := await self._forward(exchange, reason, fault))
        finally:  # Only once ClickHouse has taken a stranger's insert may its table become a label.
            self._count(exchange, reason, key if reply is not None and reply.status == 200 else None)

    def _count(self, exchange: Exchange, reason: str, key: LaneKey | None) -> None:
        table = self._context.unprotected.note(key, reason) if key else ""
        self._context.metrics.passed_through.labels(exchange.call.identity.tenant.name, reason, table).inc()

    async def _forward(self, exchange: Exchange, reason: str, fault: str) -> web.StreamResponse:
        request, call, session = exchange.request, exchange.call, exchange.session
        context, identity = self._context, call.identity
        if reason == "ping" and context.ready and (identity.known or identity.anonymous):
            return await self._relay.ping(exchange)

        sql = await read_sql(exchange, reason)
        words = outlines.outline(sql.text) if reason in ("query", "form", "encoding") else ""
        if session and outlines.changes_session(words):
            await self._sessions.note(session, moved=outlines.changes_database(words))
        is_short = sql.is_complete and len(sql.text) <= _STATEMENT_BYTES and reason == "query"
        query = metadata_query(sql.text, sql.arguments) if is_short else None
        may_remember = (
            is_short and request.path == "/" and identity.known and not self._sessions.is_altered(session)
        )

        try:
            if query and may_remember:
                key = query.table and await self._planner.described(call, query.table)
                in_use = bool(key and await context.intake.tables.is_in_use(key))
                return await self._relay.handshake(exchange, query, even_if_missing=in_use)
            if query:
                return await self._relay.forward(exchange)

            analyze = functools.partial(self._analyze, exchange, sql)
            if reason == "query" and outlines.begins_query(words):
                return await self._barrier.forward_query(exchange, analyze)

            statement = await analyze()
            if may_remember and request.method == "POST" and outlines.creates_if_absent(words):
                return await self._creations.create(exchange, statement)
            if identity.known and request.method == "POST" and outlines.removes_names(words):
                await self._creations.forget(call, statement)
            return await self._barrier.forward(exchange, statement)
        except NotSent as error:
            if fault:
                raise Refusal(400, fault) from None
            raise NotSent(f"{error}, and this request cannot be buffered ({reason}): try again") from None

    async def _analyze(self, exchange: Exchange, sql: RequestSql) -> Statement:
        return await analyze_request(exchange.request, sql, await self._current_database(exchange))

    async def _current_database(self, exchange: Exchange) -> str | None:
        """None if it may be any."""
        call = exchange.call
        if self._sessions.has_moved(exchange.session) or call.repeats:
            return None
        if call.database or not call.identity.known:
            return call.database or None
        return await self._databases.of(call.identity)
