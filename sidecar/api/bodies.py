"""Reads a request's body, within the limit on its size and the allowance that all bodies share."""

import asyncio
import io
import math
from collections import deque
from collections.abc import AsyncIterator, Mapping

from aiohttp import web
from aiohttp.http import HttpProcessingError

from sidecar.api.refusals import Refusal
from sidecar.formats.compression import Decoder, decoder
from sidecar.limiter import Limiter, share
from sidecar.model import LaneKey
from sidecar.settings.types import ServerSettings

_REQUEST_BYTES = 8 << 10
"""What a request costs beside its body."""
_RELAY_BYTES = 256 << 10


class BodyTooLarge(Refusal):
    def __init__(self, limit: int) -> None:
        problem = f"the body is over server.max_body ({limit}, after decompression)"
        super().__init__(413, f"{problem}: send it in pieces, as `sidecar send` does")


class BodyTimeout(Refusal):
    def __init__(self, seconds: float) -> None:
        super().__init__(408, f"the body had not arrived after server.body_timeout ({seconds})")


class RequestBody:
    """Its bytes count against the allowance as they arrive, until `release`: at first, as its tenant's."""

    def __init__(
        self, request: web.BaseRequest, tenant: str, memory: Limiter, settings: ServerSettings
    ) -> None:
        self._request = request
        self._memory = memory
        self._settings = settings
        # Bodies that have already arrived have a share of their own, which slow uploads cannot use up.
        self._grant = memory.grant(None, (tenant, request.content.is_eof()))
        self._sent = 0
        self._deadline = 0.0
        self._decoders: list[Decoder] = []
        self._raw: deque[bytes] | None = None
        """The bytes as they were sent, if they are encoded and may have to be sent on."""
        self._text: bytes | io.BytesIO = b""

    @property
    def text(self) -> bytes:
        """As much as has been decoded."""
        return self._text if isinstance(self._text, bytes) else self._text.getvalue()

    @property
    def headers(self) -> Mapping[str, str]:
        return self._request.headers

    def exact_body(self) -> bytes:
        """What has been read, as it was sent. An encoded body needs `keep_raw`."""
        return self.text if self._raw is None else b"".join(self._raw)

    def at_once(self) -> bytes | None:
        """The whole body, if it has arrived and has no Content-Encoding. Otherwise `start` and `read`."""
        content, encoded = self._request.content, "Content-Encoding" in self._request.headers
        if encoded or not content.is_eof() or content.total_bytes > self._settings.max_body:
            return None
        self._text = text = content.read_nowait()
        if self._grant.table or len(text) > _REQUEST_BYTES:  # a small one need only count once it is assigned
            self._charge(len(text))
        return text

    def start(self, *, in_blocks: bool = False, keep_raw: bool = False) -> None:
        """Raises `UnknownEncoding`. `in_blocks` is for `decompress=1`, and `keep_raw` keeps what is sent."""
        encodings = (self._request.headers.get("Content-Encoding"), in_blocks and "clickhouse")
        self._decoders = [decoder(name) for name in encodings if name]
        self._raw = deque() if keep_raw and self._decoders else None
        self._text = io.BytesIO()
        self._deadline = asyncio.get_running_loop().time() + self._settings.body_timeout
        self._charge(0)

    async def read(self, enough: float = math.inf) -> bool:
        """Reads until `text` has `enough` bytes, or is the whole body. True if it is whole.

        Raises `BodyTooLarge`, `BodyTimeout` or `CorruptBody`, after which `as_sent` still gives every byte.
        """
        text, request, limit = self._text, self._request, self._settings.max_body
        if isinstance(text, bytes):  # `at_once` took it all, or `start` was not called
            return request.content.at_eof()
        if not self._decoders and min(request.content_length or 0, enough) > limit:
            raise BodyTooLarge(limit)
        to_come = (request.content_length or 0) - self._sent
        if enough == math.inf and not self._grant.could_take(min(to_come, limit)):
            raise self._refuse()  # now, and not after its start has taken the room that smaller bodies need
        try:
            while text.tell() < enough:
                if request.content.is_eof():  # there is no wait, so no timer is needed
                    data = await self._next_bytes()
                else:
                    async with asyncio.timeout_at(self._deadline):
                        data = await self._next_bytes()
                if not data:
                    for each in self._decoders:
                        each.finish()
                    return True
                await self._decode(data, text)
        except TimeoutError:
            raise BodyTimeout(self._settings.body_timeout) from None
        return False

    async def as_sent(self) -> AsyncIterator[bytes]:
        """What has been read, and then the rest as it comes. Raises if the upload is cut off."""
        held = deque([self.text]) if self._raw is None else self._raw
        self._text = b""
        while held:
            for start in range(0, len(held[0]), _RELAY_BYTES):
                yield held[0][start : start + _RELAY_BYTES]
            held.popleft()
        self.release()
        while data := await self._next_bytes():
            yield data

    def assign(self, table: LaneKey) -> None:
        """From now on it counts as this table's, so a table that hangs uses up only its own share."""
        if self._grant.table != table:
            size = self._grant.size
            self._grant.move(table)
            if size:
                self._charge(size - _REQUEST_BYTES)
            elif self._text:
                self._charge(len(self.text))

    def reserve(self, size: int) -> None:
        """Counts the request as holding `size` bytes, or `server.max_body` if that is less."""
        self._charge(min(size, self._settings.max_body))

    def release(self) -> None:
        self._grant.release()
        self._raw, self._text = None, b""

    async def _next_bytes(self) -> bytes:
        try:
            return await self._request.content.readany()
        except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
            raise Refusal(400, "the upload was cut off before its end: send it again") from None

    async def _decode(self, data: bytes, text: io.BytesIO) -> None:
        self._sent += len(data)
        if not self._decoders:
            text.write(data)
        elif self._raw is not None:
            self._raw.append(data)
        self._count(text.tell())
        if self._decoders:
            pieces = self._decoders[0].feed(data)
            if self._decoders[1:]:
                pieces = (inner for outer in pieces for inner in self._decoders[1].feed(outer))
            for number, piece in enumerate(pieces, 1):
                self._count(text.tell() + len(piece))
                text.write(piece)
                if number % 8 == 0:
                    await asyncio.sleep(0)  # a few bytes can inflate for a long time

    def _count(self, decoded: int) -> None:
        limit, sent = self._settings.max_body, self._sent
        # Bytes not yet decoded count too: a decoder keeps a block of megabytes until its last byte comes.
        held = max(decoded, min(sent, limit)) if self._raw is None else decoded + sent
        longest_encoding = limit + limit // 8 + 1024
        if decoded > limit or sent > longest_encoding or held + _REQUEST_BYTES > share(self._memory.total, 0):
            raise BodyTooLarge(limit)
        self._charge(held)

    def _charge(self, size: int) -> None:
        more = _REQUEST_BYTES + size - self._grant.size
        if more > 0 and not self._grant.take(more):
            raise self._refuse()

    def _refuse(self) -> Refusal:
        self._grant.release(is_done=False)
        whose = self._grant.table.table if self._grant.table else "this tenant"
        return Refusal(
            503, f"the requests for {whose} have used their share of {self._memory.name}: try again"
        )
