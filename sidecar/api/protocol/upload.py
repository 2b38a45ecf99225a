"""Reads a body in such a way that it can still be sent on, byte for byte, if it is not to be buffered."""

import asyncio
import io
from collections import deque
from collections.abc import AsyncIterator

from aiohttp import web

from sidecar.api.bodies import REQUEST_BYTES, Arrival
from sidecar.api.protocol.plan import PassThrough
from sidecar.formats.compression import CorruptBody, Decoder, UnknownEncoding, decoder
from sidecar.limiter import MemoryLimiter, share
from sidecar.settings.types import ServerSettings

_PIECE_BYTES = 256 << 10
_STATEMENT_BYTES = 4 << 10


class Upload(Arrival):
    """What it holds counts against the allowance until it has been sent on, or `release` is called."""

    __slots__ = ("_deadline", "_decoders", "_raw", "_text")

    def __init__(self, request: web.BaseRequest, tenant: str, memory: MemoryLimiter) -> None:
        super().__init__(request, tenant, memory)
        self._deadline = 0.0
        self._decoders: list[Decoder] = []
        self._raw: deque[bytes] | None = None
        """The bytes as they were sent, if they are not the text."""
        self._text: bytes | io.BytesIO = b""

    def at_once(self, limit: int) -> bytes | None:
        """All of a body that is not encoded, if it has arrived."""
        content = self._request.content
        if not content.is_eof() or content.total_bytes > limit:
            return None
        self._text = body = content.read_nowait()
        self.charge(len(body) + REQUEST_BYTES)
        return body

    def expect(self, *encodings: str) -> None:
        """Prepares for `read`. The outermost encoding comes first."""
        try:
            self._decoders = [decoder(name) for name in encodings if name]
        except UnknownEncoding:
            raise PassThrough("encoding") from None
        self._raw, self._text = deque() if self._decoders else None, io.BytesIO()
        self.charge(REQUEST_BYTES)

    async def read(self, server: ServerSettings, enough: float = float("inf")) -> tuple[bytes, bool]:
        """The decoded body so far, once there is `enough` of it, and whether that is all."""
        text, loop = self._text, asyncio.get_running_loop()
        assert isinstance(text, io.BytesIO), "expect comes first"
        self._deadline = self._deadline or loop.time() + server.body_timeout
        try:
            while text.tell() < enough:
                if self._request.content.is_eof():  # no wait, so no timer
                    data = await self.next_piece()
                else:
                    async with asyncio.timeout_at(self._deadline):
                        data = await self.next_piece()
                if not data:
                    for each in self._decoders:
                        each.finish()
                    return text.getvalue(), True
                await self._decode(data, text, server.max_body)
        except TimeoutError:
            raise PassThrough("slow") from None
        except CorruptBody as error:
            raise PassThrough("malformed", str(error)) from None
        return text.getvalue(), False

    async def complete_if_short(self, server: ServerSettings) -> bool:
        """Reads on, for as long as the body could be a statement alone. True if `text` is then all of it."""
        if isinstance(self._text, bytes):
            return self._request.content.at_eof()
        try:
            return (await self.read(server, _STATEMENT_BYTES))[1]
        except PassThrough:
            return False

    @property
    def text(self) -> bytes:
        """As much as has been decoded."""
        return self._text if isinstance(self._text, bytes) else self._text.getvalue()

    async def as_sent(self) -> AsyncIterator[bytes]:
        """What has been read, and then the rest as it comes. Raises if the upload is cut off."""
        held = deque([self.text]) if self._raw is None else self._raw
        self._text = b""
        while held:
            for start in range(0, len(held[0]), _PIECE_BYTES):
                yield held[0][start : start + _PIECE_BYTES]
            held.popleft()
        self.release()
        while data := await self.next_piece():
            yield data

    def release(self) -> None:
        super().release()
        self._raw, self._text = None, b""

    async def _decode(self, data: bytes, text: io.BytesIO, limit: int) -> None:
        if self._raw is None:
            text.write(data)
        else:
            self._raw.append(data)
        self._grow(len(data), text, limit)
        if self._decoders:
            pieces = self._decoders[0].feed(data)
            if self._decoders[1:]:
                pieces = (inner for outer in pieces for inner in self._decoders[1].feed(outer))
            for count, piece in enumerate(pieces, 1):
                self._grow(text.write(piece), text, limit)
                if count % 8 == 0:
                    await asyncio.sleep(0)  # a few bytes can inflate for a long time

    def _grow(self, size: int, text: io.BytesIO, limit: int) -> None:
        if text.tell() > limit or self._charged + size > share(self._memory.total, 0):
            raise PassThrough("too_big")
        self.charge(size)
