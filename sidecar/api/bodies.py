"""Reads a request's body, within the limit on its size and the allowance that all bodies share."""

import asyncio
import contextlib
import io
from collections.abc import AsyncIterator
from types import TracebackType
from typing import Self

from aiohttp import web
from aiohttp.http_exceptions import HttpProcessingError

from sidecar.api.refusals import Refusal
from sidecar.formats.compression import decoder
from sidecar.limiter import MemoryLimiter
from sidecar.settings.types import ServerSettings

REQUEST_BYTES = 8 << 10
"""What a request costs beside its body."""
_WORST_SWELLING = 8
"""No encoder makes a body longer by more than one part in this many."""


class Arrival:
    """A body on its way in, whose bytes count against the allowance as they come, until `release`."""

    __slots__ = ("_charged", "_holder", "_memory", "_request")

    def __init__(self, request: web.BaseRequest, tenant: str, memory: MemoryLimiter) -> None:
        self._request = request
        self._memory = memory
        # Bodies that have already arrived have a share of their own, which slow uploads cannot use up.
        self._holder = (tenant, request.content.is_eof())
        self._charged = 0

    def charge(self, size: int) -> None:
        if not self._memory.take(self._holder, size):
            raise Refusal(503, "too many bytes are being uploaded at once (server.intake_memory): try again")
        self._charged += size

    def release(self) -> None:
        self._memory.give_back(self._holder, self._charged)
        self._charged = 0

    async def next_piece(self) -> bytes:
        """The next bytes as they were sent; empty at the end."""
        try:
            return await self._request.content.readany()
        except (ConnectionError, HttpProcessingError, web.RequestPayloadError):
            raise Refusal(400, "the upload was cut off before its end: send it again") from None


class Body(Arrival):
    """One that is read whole or refused. It is released when the `with` block ends."""

    __slots__ = ("_settings",)

    def __init__(
        self, request: web.BaseRequest, tenant: str, memory: MemoryLimiter, settings: ServerSettings
    ) -> None:
        super().__init__(request, tenant, memory)
        self._settings = settings

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, error: object, trace: TracebackType | None) -> None:
        self.release()

    async def read(self) -> bytes:
        """The whole body, decompressed."""
        request, limit = self._request, self._settings.max_body
        encoding = request.headers.get("Content-Encoding")
        if not encoding and request.content.is_eof() and len(data := request.content.read_nowait()) <= limit:
            self.charge(len(data) + REQUEST_BYTES)
            return data
        if not encoding and (request.content.is_eof() or (request.content_length or 0) > limit):
            raise self._too_big()
        self.charge(REQUEST_BYTES)
        decoding, body, sent = decoder(encoding or ""), io.BytesIO(), 0
        async with self.deadline():
            while data := await self.next_piece():
                # What was sent counts too: a decoder keeps a block of megabytes until its last byte comes.
                if (sent := sent + len(data)) > limit + limit // _WORST_SWELLING + 1024:
                    raise self._too_big()
                self._charge_up_to(min(sent, limit))
                for count, piece in enumerate(decoding.feed(data), 1):
                    if body.tell() + len(piece) > limit:
                        raise self._too_big()
                    self._charge_up_to(body.tell() + len(piece))
                    body.write(piece)
                    if count % 8 == 0:
                        await asyncio.sleep(0)  # a few bytes can inflate for a long time
        decoding.finish()
        return body.getvalue()

    @contextlib.asynccontextmanager
    async def deadline(self) -> AsyncIterator[None]:
        limit = self._settings.body_timeout
        try:
            async with asyncio.timeout(limit):
                yield
        except TimeoutError:
            raise Refusal(408, f"the body had not arrived after server.body_timeout ({limit})") from None

    def _charge_up_to(self, size: int) -> None:
        if (more := REQUEST_BYTES + size - self._charged) > 0:
            self.charge(more)

    def _too_big(self) -> Refusal:
        return Refusal(
            413,
            f"the body is over server.max_body ({self._settings.max_body}, after decompression): "
            "send it in pieces, as `sidecar send` does",
        )
