"""A proxy in front of ClickHouse for the faults that the engine cannot be made to show."""

import asyncio
import contextlib
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import aiohttp
from aiohttp import web
from multidict import CIMultiDict
from yarl import URL

from sidecar.formats.compression import decoder
from sidecar.model import UserError
from sidecar.testing.ports import Port

_HOP_BY_HOP = ("Connection", "Keep-Alive", "Transfer-Encoding", "Expect")
_TABLE_INSERT = re.compile(rb"\s*INSERT\s+INTO\s++(?!(TABLE\s+)?FUNCTION\b)", re.IGNORECASE)
_FORMAT_AND_ROWS = re.compile(rb"\sFORMAT\s+\w++[ \t]*+\n?+.", re.IGNORECASE | re.DOTALL)
_MAX_STATEMENT = 1 << 18
_MAX_LINE = 1 << 20
_MAX_HEADERS = 1 << 20


@dataclass
class ProxiedRequest:
    """A request that reached the proxy."""

    method: str
    query: str
    """The `query` parameter; empty for a statement that travels in the body."""
    params: Mapping[str, str]
    headers: Mapping[str, str]
    body_length: int
    """As sent, so after compression."""
    status: int | None = None
    """What ClickHouse answered, even if that was then lost; None until it does."""
    text: bytes = field(default=b"", repr=False)
    """For a statement that travels in the body: the start of that body, decoded."""


def writes_rows(exchange: ProxiedRequest) -> bool:
    """True for an INSERT into a table with rows in its body: neither an empty probe nor a dry run."""
    if exchange.query:
        return exchange.body_length > 0 and bool(_TABLE_INSERT.match(exchange.query.encode(errors="replace")))
    return bool(_TABLE_INSERT.match(exchange.text) and _FORMAT_AND_ROWS.search(exchange.text))


class Proxy:
    """Passes bytes and headers unchanged in both directions, until told to misbehave."""

    def __init__(self, upstream_url: str) -> None:
        self.requests: list[ProxiedRequest] = []
        """All but pings, which a sidecar sends all the time."""
        self.pings = 0
        self.lost = 0
        self._upstream = upstream_url.rstrip("/")
        self._port = Port()
        self._to_lose = 0
        self._lose_when: Callable[[ProxiedRequest], bool] = writes_rows
        self._hang_when: Callable[[ProxiedRequest], bool] | None = None
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._listener: asyncio.Server | None = None
        self._handlers: set[asyncio.Task[object]] = set()

    @property
    def url(self) -> str:
        return f"http://{self._port.address}"

    async def start(self) -> None:
        """Listens, always on the same port."""
        if self._listener:
            return
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, force_close=True),
            timeout=aiohttp.ClientTimeout(),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            max_headers=_MAX_HEADERS,  # ClickHouse can report progress in any number of them.
        )
        self._server = web.Server(
            self._handle, auto_decompress=False, access_log=None, max_line_size=_MAX_LINE
        )
        loop = asyncio.get_running_loop()
        self._listener = await loop.create_server(self._server, "127.0.0.1", self._port.number)

    async def stop(self) -> None:
        """Cuts every connection and refuses new ones. Requests that were held are never forwarded."""
        listener, self._listener = self._listener, None
        if not listener:
            return
        listener.close()
        for connection in self._server.connections:
            connection.force_close()
        for handler in self._handlers:
            handler.cancel()
        await asyncio.gather(*self._handlers, return_exceptions=True)
        await self._session.close()

    def lose_replies(self, n: int = 1, when: Callable[[ProxiedRequest], bool] = writes_rows) -> None:
        """Lets ClickHouse finish the next `n` requests that `when` accepts, then hangs up unanswered."""
        self._to_lose, self._lose_when = n, when

    def hang(self, when: Callable[[ProxiedRequest], bool] | None = None) -> None:
        """Holds new requests, or those that `when` accepts, unforwarded and unanswered until `release`."""
        self._hang_when = when
        self._flowing.clear()

    def release(self) -> None:
        """Forwards what was held, even if its sender has given up, as a server that thaws would run it."""
        self._flowing.set()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        handler = asyncio.current_task()
        assert handler
        self._handlers.add(handler)
        try:
            if self._listener and (response := await self._forward(request)) is not None:
                return response
        except (aiohttp.ClientError, ConnectionError):
            pass  # One side went away, and so does the other.
        finally:
            self._handlers.discard(handler)
        if request.transport:
            request.transport.abort()
        return web.Response()

    async def _forward(self, request: web.BaseRequest) -> web.Response | None:
        if request.headers.get("Expect", "").lower() == "100-continue":
            await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            request.writer.output_size = 0
        body = await request.content.read()
        params = dict(request.query)
        exchange = ProxiedRequest(request.method, params.get("query", ""), params, request.headers, len(body))
        if not exchange.query:
            exchange.text = _beginning(body, request.headers.get("Content-Encoding", ""))
        if request.path == "/ping":
            self.pings += 1
        else:
            self.requests.append(exchange)
        if not self._hang_when or self._hang_when(exchange):
            await self._flowing.wait()
        async with self._session.request(
            request.method,
            URL(self._upstream + request.raw_path, encoded=True),
            headers=_end_to_end(request.headers),
            data=body or None,
            allow_redirects=False,
        ) as reply:
            answer = await reply.read()
        exchange.status = reply.status
        if self._to_lose and self._lose_when(exchange):
            self._to_lose -= 1
            self.lost += 1
            return None
        return web.Response(status=reply.status, headers=_end_to_end(reply.headers), body=answer)


def _beginning(body: bytes, encoding: str) -> bytes:
    """Enough of the decoded body to hold a statement, or as much as can be decoded."""
    text = b""
    with contextlib.suppress(UserError):
        for piece in decoder(encoding).feed(body):
            text += piece
            if len(text) > _MAX_STATEMENT:
                break
    return text


def _end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    kept = CIMultiDict(headers)
    for name in _HOP_BY_HOP:
        kept.popall(name, None)
    return kept
