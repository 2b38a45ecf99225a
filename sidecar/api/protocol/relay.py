"""Passes a request to ClickHouse and its reply back, or answers pings and handshakes while it is away."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import AbstractAsyncContextManager
from urllib.parse import urlencode

from aiohttp import web

from sidecar.api.protocol import patience, replies
from sidecar.api.protocol.calls import Exchange
from sidecar.api.protocol.handshakes import MAX_REPLY_BYTES, HandshakeCache
from sidecar.api.protocol.parameters import INCIDENTAL
from sidecar.clickhouse import codes
from sidecar.clickhouse.passthrough import NoReply, NotSent, Passthrough, RelayedReply
from sidecar.sql.metadata import MetadataQuery

_AWAY = (502, 503, 504)
_HUNG_SECONDS = 5
"""After one handshake has timed out, the next ones are answered from the cache for this long."""
_WATCH_SECONDS = 1
_DECIDING_HEADERS = ("Accept-Encoding", "X-ClickHouse-Format")
_LOGIN_HEADERS = ("Authorization", "X-ClickHouse-User", "X-ClickHouse-Key")
_KEPT_HEADERS = (
    "Content-Type",
    "Content-Encoding",
    "X-ClickHouse-Format",
    "X-ClickHouse-Timezone",
    "X-ClickHouse-Server-Display-Name",
)

_Callback = Callable[[], Awaitable[None]]


class Relay:
    """Each method raises `NoReply` if ClickHouse gives no answer and there is none to fall back on."""

    def __init__(self, passthrough: Passthrough, handshakes: HandshakeCache) -> None:
        self._passthrough = passthrough
        self._handshakes = handshakes
        self._hung_until: dict[str, float] = {}

    async def forward(
        self, exchange: Exchange, headers: Mapping[str, str] = {}, when_done: _Callback | None = None
    ) -> web.StreamResponse:
        """Adds `headers` to the reply. If the statement succeeds, `when_done` runs before the reply ends."""
        with _while_client_stays(exchange.request):
            async with self._send(exchange) as reply:
                reply.headers.update(headers)
                if reply.status != 200:
                    when_done = None
                if when_done:
                    await when_done()
                return await _stream(exchange.request, reply, b"", when_done)

    async def refuses_login(self, exchange: Exchange) -> bool:
        """Whether ClickHouse says that the request's login is wrong."""
        call, sent = exchange.call, exchange.request.headers
        login: dict[str, str] = {
            name: call.params[name] for name in ("user", "password") if name in call.params
        }
        target = "/?" + urlencode({"query": "SELECT 1", **login}, errors="surrogateescape")
        headers = {name: sent[name] for name in _LOGIN_HEADERS if name in sent}
        client = call.identity.tenant.client
        try:
            with _while_client_stays(exchange.request):
                async with self._passthrough.send(client, "GET", target, headers) as reply:
                    code = reply.headers.get("X-ClickHouse-Exception-Code")
                    return reply.status in (401, 403) or code in set(map(str, codes.LOGIN))
        except NoReply:
            raise NotSent("ClickHouse cannot be reached to check the login") from None

    async def ping(self, exchange: Exchange) -> web.StreamResponse:
        """For when inserts can be buffered, which makes the answer "Ok." whatever ClickHouse says."""
        return await self._forward_or(replies.pong(), codes.OVERLOADED, None, exchange)

    async def forward_or_confirm(self, exchange: Exchange, *, confirm: bool) -> web.StreamResponse:
        """With `confirm`, the statement is known to change nothing, so it succeeds without ClickHouse too."""
        fallback = web.Response(headers={"X-Sidecar-Remembered": "1"}) if confirm else None
        return await self._forward_or(fallback, codes.OVERLOADED, None, exchange)

    async def handshake(
        self, exchange: Exchange, query: MetadataQuery, *, even_if_missing: bool
    ) -> web.StreamResponse:
        """`even_if_missing` is for a table whose inserts are buffered while it is gone, as in a migration."""
        call, identity = exchange.call, exchange.call.identity
        who = identity.tenant.name, identity.tenant.server, identity.login.user, call.database
        params = sorted(item for item in call.params.items() if item[0] not in INCIDENTAL)
        headers = [exchange.request.headers.get(name) for name in _DECIDING_HEADERS]
        question = who, [item for item in params if item[0] != "query"], headers, query.tokens
        as_first_stored = who, params, headers, exchange.body.text  # by a release that kept the spelling
        fallback = None
        if old := await self._handshakes.get(question) or await self._handshakes.get(as_first_stored):
            fallback = web.Response(body=old.body, headers=old.headers | {"X-Sidecar-Remembered": "1"})
        errors = codes.OVERLOADED | codes.MISSING if even_if_missing else codes.OVERLOADED
        return await self._forward_or(fallback, errors, question, exchange)

    async def _forward_or(
        self, fallback: web.Response | None, errors: frozenset[int], question: object, exchange: Exchange
    ) -> web.StreamResponse:
        """`fallback` is given if ClickHouse is away or silent, or answers with one of `errors`."""
        server = exchange.call.identity.tenant.server
        if fallback is not None and time.monotonic() < self._hung_until.get(server, 0):
            return fallback
        try:
            with _while_client_stays(exchange.request):
                async with (
                    asyncio.timeout(None if fallback is None else patience.SECONDS) as deadline,
                    self._send(exchange) as reply,
                ):
                    body = await reply.start(MAX_REPLY_BYTES)
                    deadline.reschedule(None)
                    code = reply.headers.get("X-ClickHouse-Exception-Code", "")
                    if fallback is not None and (reply.status in _AWAY or code in set(map(str, errors))):
                        return fallback
                    if question and reply.status == 200 and not code and len(body) <= MAX_REPLY_BYTES:
                        kept = {name: reply.headers[name] for name in _KEPT_HEADERS if name in reply.headers}
                        await self._handshakes.put(question, body, kept)
                    return await _stream(exchange.request, reply, body)
        except (NoReply, TimeoutError) as error:
            if fallback is None:
                raise
            if isinstance(error, TimeoutError):
                self._hung_until[server] = time.monotonic() + _HUNG_SECONDS
            return fallback

    def _send(self, exchange: Exchange) -> AbstractAsyncContextManager[RelayedReply]:
        request, client = exchange.request, exchange.call.identity.tenant.client
        body = exchange.body.as_sent() if request.body_exists else None
        return self._passthrough.send(
            client, request.method, request.rel_url.raw_path_qs, request.headers, body
        )


async def _stream(
    request: web.BaseRequest, reply: RelayedReply, start: bytes, at_end: _Callback | None = None
) -> web.StreamResponse:
    response = web.StreamResponse(status=reply.status, headers=reply.headers)
    try:
        await response.prepare(request)
        piece = start or await reply.next_piece()
        # ON CLUSTER sends its first rows before the statement has finished on every host.
        at_end = at_end if piece else None
        while piece:
            await response.write(piece)
            piece = await reply.next_piece()
        if at_end:
            await at_end()
        await response.write_eof()
    except (NoReply, ConnectionError):
        # Without its last chunk, so that the client cannot take a part for the whole.
        if request.transport:
            request.transport.close()
    return response


@contextlib.contextmanager
def _while_client_stays(request: web.BaseRequest) -> Iterator[None]:
    """Cancels the handler once its client has hung up, so that ClickHouse sees that too."""
    loop, handler = asyncio.get_running_loop(), asyncio.current_task()
    assert handler
    timer: asyncio.TimerHandle

    def look() -> None:
        nonlocal timer
        if not request.transport or getattr(request.protocol, "half_closed", False):
            handler.cancel()
        else:
            timer = loop.call_later(_WATCH_SECONDS, look)

    timer = loop.call_later(_WATCH_SECONDS, look)
    try:
        yield
    finally:
        timer.cancel()
