"""Carries a client's own request to ClickHouse. It adds no login of ours, and decodes nothing."""

import contextlib
from collections.abc import AsyncIterable, AsyncIterator, Mapping

import aiohttp
from multidict import CIMultiDict
from yarl import URL

from sidecar.clickhouse.client import (
    CONNECT_ERRORS,
    CONNECT_SECONDS,
    KEEPALIVE_SECONDS,
    Client,
    cannot_connect,
)
from sidecar.clickhouse.library import unread
from sidecar.model import ClickHouseError

_HOP_BY_HOP = frozenset(
    {"connection", "expect", "host", "keep-alive", "te", "trailer", "transfer-encoding", "upgrade"}
    | {"proxy-authorization", "proxy-connection"}
    | {"x-clickhouse-ssl-certificate-auth"}  # it would log a client in by our own certificate
)


class NoReply(Exception):
    """ClickHouse gave no reply, or only part of one. The request may have been carried out."""


class NotSent(NoReply):
    """Nothing was sent."""


class RelayedReply:
    def __init__(self, response: aiohttp.ClientResponse) -> None:
        self.status = response.status
        self.headers = end_to_end(response.headers)
        self._content = response.content

    async def next_piece(self) -> bytes:
        """Empty at the end. A reply that was cut off gives all that came, and then raises `NoReply`."""
        try:
            return await self._content.readany()
        except aiohttp.ClientError:
            # ClickHouse writes a late error just before it hangs up, and aiohttp would discard it unread.
            if rest := unread(self._content):
                return rest
            raise NoReply("ClickHouse's reply was cut off") from None

    async def start(self, size: int) -> bytes:
        """The whole body if it has at most `size` bytes; else a longer start of it."""
        body = bytearray()
        while len(body) <= size and (piece := await self.next_piece()):
            body += piece
        return bytes(body)


class Passthrough:
    def __init__(self) -> None:
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=KEEPALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            skip_auto_headers=("Accept", "Accept-Encoding", "Content-Type", "User-Agent"),
            auto_decompress=False,
            max_field_size=1 << 16,
            max_headers=32_000,  # a long query sends a header for each report of its progress
        )

    @contextlib.asynccontextmanager
    async def send(
        self,
        client: Client,
        method: str,
        target: str,
        headers: Mapping[str, str],
        body: AsyncIterable[bytes] | None = None,
    ) -> AsyncIterator[RelayedReply]:
        """Sends at most once, to the first of `client`'s replicas that takes a connection.

        `target` is the path and query, still encoded. If `body` raises, ClickHouse sees the upload cut off.
        """
        forwarded = end_to_end(headers)
        if "Host" in headers:  # by this the embedded ClickHouse tells a web page from a local program
            forwarded["X-Forwarded-Host"] = headers["Host"]

        async def request(replica: Client) -> aiohttp.ClientResponse:
            url = URL(replica.url + target, encoded=True)
            try:
                return await self._session.request(
                    method, url, headers=forwarded, data=body, ssl=replica.tls, allow_redirects=False
                )
            except CONNECT_ERRORS as error:
                raise cannot_connect(replica.url, error) from None

        try:
            response = await client.failover(request)
        except ClickHouseError:
            raise NotSent("ClickHouse cannot be reached") from None
        except aiohttp.ClientError as error:  # its text may hold the URL, and so a password
            raise NoReply(f"ClickHouse did not reply ({type(error).__name__})") from None
        async with response:
            yield RelayedReply(response)

    async def close(self) -> None:
        await self._session.close()


def end_to_end(headers: Mapping[str, str]) -> CIMultiDict[str]:
    """Without the headers that concern only one connection."""
    return CIMultiDict([(name, value) for name, value in headers.items() if name.lower() not in _HOP_BY_HOP])
