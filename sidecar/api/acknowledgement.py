"""The 200 that nearly every insert gets, written in one go.

For a request of one row, aiohttp's general response costs about as much as checking and storing the row.
"""

from aiohttp import HttpVersion11, web
from aiohttp.abc import AbstractStreamWriter
from aiohttp.helpers import rfc822_formatted_time


class Acknowledgement(web.StreamResponse):
    """Has only what a handler and aiohttp use of a response. All its text must be printable ASCII."""

    headers: dict[str, str] = {}  # type: ignore[assignment]  # noqa: RUF012
    keep_alive = prepared = False

    def __init__(self, headers: dict[str, str], body: str = "") -> None:
        self.headers = headers
        self._text = body

    async def prepare(self, request: web.BaseRequest) -> AbstractStreamWriter:
        self.keep_alive = request.keep_alive
        if not self.keep_alive or request.version != HttpVersion11:
            self.headers["Connection"] = "keep-alive" if self.keep_alive else "close"
        head = f"HTTP/1.1 200 OK\r\nDate: {rfc822_formatted_time()}\r\nContent-Length: {len(self._text)}\r\n"
        lines = "".join([f"{name}: {value}\r\n" for name, value in self.headers.items()])
        await request.writer.write(f"{head}{lines}\r\n{self._text}".encode("ascii"))
        return request.writer

    async def write_eof(self, data: bytes = b"") -> None:
        """`prepare` has written it all."""
