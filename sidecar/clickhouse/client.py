"""One login on one shard of ClickHouse, with failover among its replicas."""

import asyncio
import contextlib
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from typing import Any, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec
from msgspec.structs import replace

from sidecar.clickhouse import codes
from sidecar.clickhouse.classify import classify
from sidecar.clickhouse.library import ChClient
from sidecar.formats.compression import compress
from sidecar.model import ClickHouseError, Failure, Kind
from sidecar.settings import ClickHouseSettings, SettingsError

T = TypeVar("T")

_CONNECT_SECONDS = 5
_PING_SECONDS = 10
_LONGEST_IN_URL = 2048
"""A longer statement goes in the body, since proxies often limit a URL to 4 or 8 KB."""
_QUIET = {"send_progress_in_http_headers": 0}
"""A login's profile could otherwise have a long insert answered with thousands of headers."""


class Client:
    """Every method raises `ClickHouseError`, already classified, for whatever goes wrong."""

    def __init__(self, settings: ClickHouseSettings) -> None:
        self.settings = settings
        self.tls = tls_context(settings)
        self.url = settings.urls[0]
        """The replica in use. It changes when that one fails, and then stays."""
        self._login = {"Authorization": aiohttp.encode_basic_auth(settings.user, settings.password.value)}
        self._session = aiohttp.ClientSession(
            # Older servers close an idle connection after 3 s, which would put a batch in doubt.
            connector=aiohttp.TCPConnector(ssl=self.tls, limit=0, keepalive_timeout=2),
            timeout=aiohttp.ClientTimeout(total=settings.timeout, sock_connect=_CONNECT_SECONDS),
            raise_for_status=self._raise_for_reply,
            middlewares=(_no_redirects,),
            max_field_size=1 << 16,
        )

    async def insert(
        self, statement: str, body: bytes, settings: Mapping[str, Any], encoding: str = ""
    ) -> None:
        """Posts `body` untouched, and returns once ClickHouse itself has acknowledged it."""
        if len(quote(statement)) > _LONGEST_IN_URL and encoding in ("", "zstd"):
            lead = f"{statement}\n".encode()  # ClickHouse reads the URL's query and the body as one text
            statement, body = "", (compress(lead) if encoding else lead) + body
        headers = {"Content-Encoding": encoding} if encoding else {}
        await self._send(lambda client: client.insert_file(statement, body), settings, headers)

    async def query(self, sql: str, settings: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
        """Runs any statement and returns its rows. Values go in as `param_NAME` settings."""
        settings = {"default_format": "JSONEachRow", "wait_end_of_query": 1, **(settings or {})}
        rows: list[dict[str, Any]] = await self._send(lambda client: client.fetch(sql), settings, {})
        return rows

    async def ping(self) -> Failure | None:
        """None if some replica answers a query under our login."""
        for _ in self.settings.urls:
            url = self.url
            try:
                async with asyncio.timeout(_PING_SECONDS):
                    await self.query("SELECT 1 AS one")
                    return None
            except TimeoutError:
                failure = Failure(Kind.SERVER, 0, f"{url} did not answer within {_PING_SECONDS}s")
            except ClickHouseError as error:
                failure = error.failure
            self.leave(url)
        return replace(failure, kind=Kind.SERVER)

    def leave(self, url: str) -> None:
        """Moves on to the next replica, unless another caller already has."""
        urls = self.settings.urls
        if url == self.url:
            self.url = urls[(urls.index(url) + 1) % len(urls)]

    async def close(self) -> None:
        await self._session.close()

    async def _send(
        self, call: Callable[[ChClient], Awaitable[T]], settings: Mapping[str, Any], headers: dict[str, str]
    ) -> T:
        """The request is sent at most once: only a replica that takes no connection is skipped."""
        left = len(self.settings.urls)
        while True:
            client = ChClient(self._session, url=self.url, database="", json=_Lines)
            client.params = _parameters({**settings, **_QUIET})
            client.headers = self._login | headers
            try:
                async with self._attempt():
                    return await call(client)
            except _Unreachable:
                if not (left := left - 1):
                    raise

    @contextlib.asynccontextmanager
    async def _attempt(self) -> AsyncIterator[None]:
        url = self.url
        try:
            yield
        except ClickHouseError as error:
            # A replica that has lost Keeper is read-only while the others are well.
            if error.failure.kind is Kind.SERVER or error.failure.code == codes.TABLE_IS_READ_ONLY:
                self.leave(url)
            raise
        except (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError) as error:
            self.leave(url)
            cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else "timed out"
            raise _Unreachable(Failure(Kind.SERVER, 0, f"cannot connect to {url}: {cause}")) from None
        except (msgspec.DecodeError, AssertionError):  # the second is aiochclient's word for an unended line
            problem = f"the reply from {url} is not JSONEachRow: leave FORMAT out of the statement"
            raise ClickHouseError(Failure(Kind.SERVER, 0, problem, refused=False)) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            self.leave(url)
            cause = (
                f"none within {self.settings.timeout}"
                if isinstance(error, TimeoutError)
                else type(error).__name__
            )
            raise ClickHouseError(
                Failure(Kind.SERVER, 0, f"no reply from {url}: {cause}", refused=False)
            ) from None

    async def _raise_for_reply(self, reply: aiohttp.ClientResponse) -> None:
        code = reply.headers.get("X-ClickHouse-Exception-Code", "")
        is_clickhouse = any(name.lower().startswith("x-clickhouse-") for name in reply.headers)
        succeeded = reply.status == 200 and is_clickhouse and not code
        if succeeded and "query" not in reply.url.query:
            return
        # An insert has no output, so any text under a 200 is an error that came after the headers.
        text = (await reply.read()).decode(errors="replace")
        if succeeded and not text.strip():
            return
        if self.settings.password and not code:
            text = text.replace(self._login["Authorization"], "***")  # a proxy's error page may echo headers
        if reply.status == 200 and "Code: " in text:
            text = text[text.index("Code: ") :]
        failure = classify(reply.status, int(code) if code.isdecimal() else 0, text)
        if not failure.code:
            answer = f"HTTP {reply.status} {text.strip()[:300]!r}"
            failure = replace(
                failure, message=f"{reply.url.origin()} did not answer as ClickHouse does: {answer}"
            )
        raise ClickHouseError(failure)


class _Lines:
    """Stands in for the `json` module. A String in ClickHouse need not be UTF-8."""

    @staticmethod
    def loads(line: bytes) -> dict[str, Any]:
        return msgspec.json.decode(line.decode(errors="replace"), type=dict[str, Any])


class _Unreachable(ClickHouseError):
    """Nothing was sent."""


async def _no_redirects(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """A followed redirect turns an insert into a GET, whose 200 would pass for delivery."""
    reply = await send(request)
    if 300 <= reply.status < 400:
        reply.close()
        problem = f"{request.url.origin()} answered with a redirect: set clickhouse.url to where it leads"
        raise ClickHouseError(Failure(Kind.SERVER, 0, problem))
    return reply


def _parameters(settings: Mapping[str, Any]) -> dict[str, str]:
    return {name: str(int(value) if isinstance(value, bool) else value) for name, value in settings.items()}


def tls_context(settings: ClickHouseSettings) -> ssl.SSLContext | bool:
    if not settings.tls_files:
        return True
    try:
        context = ssl.create_default_context(cafile=settings.ca_file or None)
        if settings.cert_file:
            context.load_cert_chain(settings.cert_file, settings.key_file, password="")
    except OSError as error:
        names = ", ".join(f"clickhouse.{name}" for name in settings.tls_files)
        raise SettingsError(f"{names}: cannot load as PEM, with any key unencrypted: {error}") from None
    return context
