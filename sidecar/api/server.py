"""The two ports, and the connections on them."""

import asyncio
import os
from collections.abc import Awaitable
from typing import Any, cast

from aiohttp import web

from sidecar.api.context import Context
from sidecar.api.dlq import Dlq
from sidecar.api.ingest import Ingest
from sidecar.api.ops import Ops, guard
from sidecar.api.protocol import Entrance
from sidecar.model import UserError
from sidecar.settings import Address

_MAX_URL_BYTES = 256 << 10
_IDLE_SECONDS = 120


def ingest_app(context: Context) -> web.Application:
    app = web.Application()
    app.add_routes(Ingest(context).routes())
    Entrance(context).attach(app)
    return app


def ops_app(context: Context) -> web.Application:
    app = web.Application(middlewares=[guard(context)])
    app.add_routes([*Ops(context).routes(), *Dlq(context).routes()])
    return app


def _bypass_router(app: web.Application, server: web.Server) -> None:
    """Takes a POST to a fixed path straight to its handler, which saves a tenth of a small request's time."""
    routed = server.request_handler
    routes = (route for route in app.router.routes() if route.method in ("POST", "*"))
    fixed: dict[str, Any] = {
        r.resource.canonical: r.handler for r in routes if isinstance(r.resource, web.PlainResource)
    }

    def handle(request: web.BaseRequest) -> Awaitable[web.StreamResponse]:
        plain = request.method == "POST" and "Expect" not in request.headers
        handler = fixed.get(request.rel_url.raw_path, routed) if plain else routed
        return cast(Awaitable[web.StreamResponse], handler(request))

    server.request_handler = handle


class _Connection(web.RequestHandler):
    def eof_received(self) -> bool:  # type: ignore[override]
        """Stays open a moment, so that a client that stopped in mid-upload is told what came of it."""
        asyncio.get_running_loop().call_later(0.05, self._after_eof)
        return True

    def _after_eof(self) -> None:
        if (request := self._current_request) and not request.content.is_eof():
            request.content.set_exception(ConnectionResetError())
            self.close()
            asyncio.get_running_loop().call_later(1, self.force_close)
        elif request:
            self.close()  # after the reply
        else:
            self.force_close()


class _Surplus(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        reply = b"HTTP/1.1 503 Too Many Connections\r\nRetry-After: 1\r\nContent-Length: 0\r\n\r\n"
        cast(asyncio.Transport, transport).write(reply)
        transport.close()


class Port:
    def __init__(self, app: web.Application, context: Context) -> None:
        self.url = ""
        self._context = context
        self._runner = web.AppRunner(app, shutdown_timeout=0.25)
        self._server: asyncio.Server | None = None

    async def open(self, address: Address, setting: str) -> None:
        await self._runner.setup()
        assert self._runner.server
        if not self._runner.app.middlewares:
            _bypass_router(self._runner.app, self._runner.server)
        try:
            loop = asyncio.get_running_loop()
            self._server = await loop.create_server(self._connect, address.host, address.port, backlog=1024)
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise UserError(
                f"cannot listen on {address}: {cause}. Stop what uses it, or change {setting}"
            ) from None
        self.url = f"http://{Address(address.host, self._server.sockets[0].getsockname()[1])}"

    def stop_listening(self) -> None:
        if self._server:
            self._server.close()

    async def close(self) -> None:
        self.stop_listening()
        if not self._runner.server:
            await self._runner.setup()  # or an app that was never opened would not be cleaned up
        await self._runner.cleanup()

    def _connect(self) -> asyncio.Protocol:
        manager = self._runner.server
        assert manager
        if len(manager.connections) >= self._context.tenants.settings.server.max_connections:
            return _Surplus()
        return _Connection(
            manager,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,  # we do it, under a limit
            keepalive_timeout=_IDLE_SECONDS,
            max_line_size=_MAX_URL_BYTES,
            read_bufsize=1 << 16,
        )
