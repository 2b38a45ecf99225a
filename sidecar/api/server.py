"""The two ports: their routes, and the sockets that they listen on."""

import asyncio
import os
import socket
from collections.abc import Iterable
from typing import cast

from aiohttp import HttpVersion11, web

from sidecar.api.callers import Callers
from sidecar.api.connection import ClientConnection
from sidecar.api.context import Context
from sidecar.api.dlq import Dlq
from sidecar.api.ingest import Ingest
from sidecar.api.ops import OpsRoutes, guard
from sidecar.api.protocol.entrance import Entrance
from sidecar.api.tls import ServerCertificate
from sidecar.clickhouse.passthrough import Passthrough
from sidecar.model import UserError
from sidecar.settings.types import Address
from sidecar.tasks import Tasks

_MAX_URL_BYTES = 256 << 10
_IDLE_SECONDS = 120
_SHUTDOWN_SECONDS = 0.25


class IngestRunner(web.ServerRunner):
    """The ingest port, on aiohttp's low-level server: its router costs a tenth of a small request's time."""

    def __init__(self, context: Context) -> None:
        super().__init__(web.Server(self._route), shutdown_timeout=_SHUTDOWN_SECONDS)
        self._context = context
        self._tasks = Tasks()
        self._passthrough = Passthrough()
        self._ingest = Ingest(context, Callers(context, self._tasks))
        self._protocol = Entrance(context, self._passthrough, self._tasks)

    async def cleanup(self) -> None:
        await super().cleanup()
        await self._tasks.stop()
        await self._passthrough.close()

    async def _route(self, request: web.BaseRequest) -> web.StreamResponse:
        path = request.rel_url.raw_path
        self._context.in_hand += 1
        try:
            expect = request.headers.get("Expect")
            if expect and expect.lower() == "100-continue" and request.version == HttpVersion11:
                await request.writer.write(b"HTTP/1.1 100 Continue\r\n\r\n")
            if path[:1] == "/" and path[:4] != "/v1/":
                return await self._protocol.handle(request)
            return await self._ingest.handle(request, path)
        finally:
            self._context.in_hand -= 1


def ops_runner(context: Context) -> web.AppRunner:
    app = web.Application(middlewares=[guard(context)])
    app.add_routes([*OpsRoutes(context).routes(), *Dlq(context).routes()])
    return web.AppRunner(app, shutdown_timeout=_SHUTDOWN_SECONDS)


class _TooManyConnections(asyncio.Protocol):
    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        body = '{"error":"too many connections (server.max_connections): try again","maybe_stored":false}'
        head = "HTTP/1.1 503 Too Many Connections\r\nRetry-After: 1\r\nContent-Type: application/json"
        cast(asyncio.Transport, transport).write(
            f"{head}\r\nContent-Length: {len(body)}\r\n\r\n{body}".encode()
        )
        transport.close()


class Listener:
    """Serves a runner on one address, to at most `server.max_connections` clients."""

    def __init__(self, runner: web.BaseRunner, context: Context, *, tls: bool) -> None:
        self.url = ""
        server = context.tenants.settings.server
        self._tls = ServerCertificate(server.cert_file, server.key_file).context if tls else None
        self._context = context
        self._runner = runner
        self._servers: list[asyncio.Server] = []

    async def open(self, address: Address, setting: str) -> None:
        await self._runner.setup()
        try:
            loop = asyncio.get_running_loop()
            server = await loop.create_server(
                self._connect, address.host, address.port, ssl=self._tls, backlog=1024
            )
        except OSError as error:
            cause = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise UserError(
                f"cannot listen on {address}: {cause}. Stop what uses it, or change {setting}"
            ) from None
        self._servers.append(server)
        self.url = Address(address.host, server.sockets[0].getsockname()[1]).url(tls=bool(self._tls))

    @property
    def sockets(self) -> list[int]:
        return [listening.fileno() for server in self._servers for listening in server.sockets]

    async def adopt(self, sockets: Iterable[int]) -> None:
        """Listens on another process's sockets too. Whichever is free first takes a new connection."""
        await self._runner.setup()
        for descriptor in sockets:
            shared, loop = socket.socket(fileno=descriptor), asyncio.get_running_loop()
            server = await loop.create_server(self._connect, sock=shared, ssl=self._tls, backlog=1024)
            self._servers.append(server)

    def stop_listening(self) -> None:
        for server in self._servers:
            server.close()

    async def close(self) -> None:
        self.stop_listening()
        await self._runner.cleanup()

    def _connect(self) -> asyncio.Protocol:
        manager = self._runner.server
        assert manager
        if len(manager.connections) >= self._context.tenants.settings.server.max_connections:
            return _TooManyConnections()
        return ClientConnection(
            manager,
            loop=asyncio.get_running_loop(),
            access_log=None,  # type: ignore[arg-type]
            auto_decompress=False,  # `RequestBody` does it, under a limit
            keepalive_timeout=_IDLE_SECONDS,
            max_line_size=_MAX_URL_BYTES,
            read_bufsize=1 << 16,  # what a connection buffers is outside the memory allowance
        )
