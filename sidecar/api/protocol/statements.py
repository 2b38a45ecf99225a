"""Finds the statement in a request that passes through: in the URL, the body or a multipart form."""

import contextlib
from collections.abc import Mapping
from email.parser import BytesParser
from typing import NamedTuple

from aiohttp import web

from sidecar.api.bodies import RequestBody
from sidecar.api.protocol.calls import Exchange
from sidecar.api.protocol.plan import PassThrough, passing_on_failure
from sidecar.sql.reader import MAX_STATEMENT_BYTES
from sidecar.sql.references import ANYTHING
from sidecar.sql.statements import Effect, Statement, analyze, rows_follow
from sidecar.tasks import offload

_UNREADABLE = ("too_big", "slow", "malformed", "encoding")
"""The reasons for passing a request through after which no more of its body can be decoded."""
_THREAD_FROM_BYTES = 16 << 10
_OWN_PAGES = (
    "ping",
    "play",
    "dashboard",
    "binary",
    "merges",
    "js",
    "metrics",
    "replicas_status",
    "favicon.ico",
)


class RequestSql(NamedTuple):
    text: bytes
    """Up to one byte more than the longest statement that is read."""
    arguments: Mapping[str, str]
    is_complete: bool
    names_database: bool = False
    """The form has a `database` field."""


async def read_sql(exchange: Exchange, reason: str) -> RequestSql:
    """Reads as much of the body as may be SQL. `reason` is why the request passes through."""
    call, body = exchange.call, exchange.body
    if reason == "form":
        return await _read_form(exchange)

    is_complete = False
    if reason == "query" or not (reason in _UNREADABLE or rows_follow(_start(exchange), call.arguments)):
        is_complete = await _read_start(body)
    return RequestSql(_start(exchange), call.arguments, is_complete)


async def analyze_request(request: web.BaseRequest, sql: RequestSql, database: str | None) -> Statement:
    def analyze_text() -> Statement:
        current = None if sql.names_database else database
        return analyze(sql.text, sql.arguments, current, complete=sql.is_complete)

    page = request.path.split("/")[1]
    if page in _OWN_PAGES and not sql.text:
        return Statement(Effect.READ)
    statement = await offload(len(sql.text), analyze_text, thread_from=_THREAD_FROM_BYTES)
    if request.method != "POST":  # For ClickHouse, any other method only reads.
        statement = Statement(Effect.READ, statement.names)
    if request.path not in ("/", "/query"):  # The server's configuration can give a path any query.
        statement.names.tables.add(ANYTHING)
    return statement


def _start(exchange: Exchange) -> bytes:
    limit = MAX_STATEMENT_BYTES + 1
    return (exchange.call.lead + exchange.body.text[:limit])[:limit]


async def _read_start(body: RequestBody) -> bool:
    """Reads as far as a statement can reach. True if that is the whole body."""
    with contextlib.suppress(PassThrough), passing_on_failure():
        return await body.read(MAX_STATEMENT_BYTES + 1)
    return False


async def _read_form(exchange: Exchange) -> RequestSql:
    """A form can hold the query and its parameters, beside the rows of external tables."""
    call, body = exchange.call, exchange.body
    with contextlib.suppress(PassThrough), passing_on_failure():
        body.start(keep_raw=True)
    is_whole = await _read_start(body)

    header = f"Content-Type: {exchange.request.headers['Content-Type']}\r\n\r\n".encode(errors="replace")
    form = BytesParser().parsebytes(header + body.text[:MAX_STATEMENT_BYTES])
    parts = list(form.walk())[1:]
    if not is_whole or len(body.text) > MAX_STATEMENT_BYTES:
        parts = parts[:-1]

    text, arguments, names_database = call.lead.removesuffix(b"\n"), dict(call.arguments), False
    for part in parts:
        name, value = str(part.get_param("name", header="Content-Disposition")), part.get_payload(decode=True)
        if part.get_filename() or not isinstance(value, bytes):
            continue
        if name == "query":
            text += value
        elif name.startswith("param_"):
            arguments[name.removeprefix("param_")] = value.decode(errors="replace")
        names_database |= name == "database"
    return RequestSql(text, arguments, is_whole or bool(text), names_database)
