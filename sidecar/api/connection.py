"""Subclasses of aiohttp's connection and response. tests/api/test_server.py covers what they rely on."""

import asyncio
import time

from aiohttp import HttpVersion11, web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.helpers import rfc822_formatted_time


class ClientConnection(web.RequestHandler):
    """Still answers a client that has closed its sending side, as `nc` does. aiohttp alone would hang up."""

    half_closed = False
    closed_at: float | None = None
    """When the client closed its sending side, by the monotonic clock."""
    _holding_back = False

    def pause_reading(self) -> None:
        self._holding_back = True
        super().pause_reading()

    def resume_reading(self, resume_parser: bool = True) -> None:
        """aiohttp calls this twice for each body, and runs its parser again even if it never paused."""
        if self._holding_back:
            self._holding_back = not resume_parser  # the parser may still hold bytes for a later call
            super().resume_reading(resume_parser)

    def eof_received(self) -> bool:  # type: ignore[override]
        self.closed_at = time.monotonic()
        # A request that came with the end of the stream has not reached its handler yet.
        asyncio.get_running_loop().call_later(0.05, self._after_eof)
        # A TLS transport cannot stay half open, and logs a warning if it is asked to.
        return self.transport is not None and not self.transport.get_extra_info("sslcontext")

    def _after_eof(self) -> None:
        self.half_closed = True
        request = self._current_request
        if not request:
            self.force_close()
            return
        self.close()  # after the reply
        if not request.content.is_eof():
            request.content.set_exception(ConnectionResetError())
            asyncio.get_running_loop().call_later(1, self.force_close)


class Acknowledgement(web.StreamResponse):
    """The 200 that nearly every insert gets, in one write. All its text must be printable ASCII.

    For a request of one row, `web.Response` costs about as much as checking and storing the row.
    """

    status = 200
    prepared = False
    keep_alive = False
    headers: dict[str, str] = {}  # type: ignore[assignment]  # noqa: RUF012

    def __init__(self, headers: dict[str, str], body: str = "") -> None:
        """It leaves out the base class's, which builds only what `prepare` has no use for."""
        self.headers = headers
        self._text = body

    async def prepare(self, request: web.BaseRequest) -> AbstractStreamWriter:
        self.keep_alive, headers = request.keep_alive, self.headers
        if not self.keep_alive or request.version != HttpVersion11:
            headers["Connection"] = "keep-alive" if self.keep_alive else "close"
        head = f"HTTP/1.1 200 OK\r\nDate: {rfc822_formatted_time()}\r\nContent-Length: {len(self._text)}\r\n"
        lines = "".join([f"{name}: {value}\r\n" for name, value in headers.items()])
        writer = request.writer
        await writer.write(f"{head}{lines}\r\n{self._text}".encode("ascii"))
        return writer

    async def write_eof(self, data: bytes = b"") -> None:
        """`prepare` has written it all."""
