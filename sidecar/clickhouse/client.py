"""One login on one shard of ClickHouse, with failover among its replicas."""

import asyncio
import contextlib
import copy
import ssl
from collections.abc import AsyncIterator, Awaitable, Callable, Iterator, Mapping, Sequence
from typing import Any, Self, TypeVar
from urllib.parse import quote

import aiohttp
import msgspec
from cachetools import TTLCache
from msgspec.structs import replace

from sidecar.batching import in_groups
from sidecar.clickhouse import codes
from sidecar.clickhouse.classify import classify
from sidecar.clickhouse.library import ChClient
from sidecar.clickhouse.version import VERSION_GUARD
from sidecar.formats.compression import compress
from sidecar.model import ClickHouseError, Failure, Kind
from sidecar.settings.convert import SettingsError
from sidecar.settings.types import ClickHouseSettings

T = TypeVar("T")
Body = bytes | Sequence[bytes]
"""Whole, or as pieces that follow each other."""

CONNECT_SECONDS = 5
CONNECT_ERRORS = (aiohttp.ClientConnectorError, aiohttp.ConnectionTimeoutError)
"""After one of these, nothing has been sent."""
KEEPALIVE_SECONDS = 2
"""A server can be set to close an idle connection after 3 s, which would put a batch in doubt."""

_PING_SECONDS = 10
_ANSWERS_REMEMBERED_SECONDS = 600
_WRITE_BYTES = 512 << 10
_LONGEST_IN_URL = 2048
"""A longer statement goes in the body, since proxies often limit a URL to 4 or 8 KB."""
_ALWAYS_SENT = {
    **VERSION_GUARD,
    # A login's profile could otherwise have a long insert answered with thousands of headers.
    "send_progress_in_http_headers": 0,
    # Before 25.11 an error is otherwise wrapped in JSON, which hides the ending that `classify` relies on.
    "http_write_exception_in_output_format": 0,
}
_QUERY_DEFAULTS = {
    "default_format": "JSONEachRow",
    "wait_end_of_query": 1,
    "output_format_json_quote_64bit_integers": 0,  # it is on by default before 25.8
}


class Client:
    """Every method raises `ClickHouseError`, already classified, for whatever goes wrong."""

    def __init__(self, settings: ClickHouseSettings) -> None:
        self.settings = settings
        self.tls = tls_context(settings)
        self.url = settings.urls[0]
        """The replica in use. It changes when that one fails, and then stays."""
        self._urls = settings.urls
        self._origin = self
        self._answers: dict[tuple[str, str], TTLCache[str, None]] = {}
        self._login = {"Authorization": aiohttp.encode_basic_auth(settings.user, settings.password.value)}
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(ssl=self.tls, limit=0, keepalive_timeout=KEEPALIVE_SECONDS),
            timeout=aiohttp.ClientTimeout(total=settings.timeout, sock_connect=CONNECT_SECONDS),
            raise_for_status=self._raise_for_reply,
            middlewares=(_no_redirects,),
            max_field_size=1 << 16,
        )

    async def insert(
        self, statement: str, body: Body, settings: Mapping[str, Any], encoding: str = ""
    ) -> None:
        """Posts `body` untouched, and returns once ClickHouse itself has acknowledged it."""
        pieces = [body] if isinstance(body, bytes) else body
        if len(quote(statement)) > _LONGEST_IN_URL and encoding in ("", "zstd"):
            lead = f"{statement}\n".encode()  # ClickHouse reads the URL's query and the body as one text
            statement, pieces = "", [compress(lead) if encoding else lead, *pieces]
        headers = {"Content-Encoding": encoding} if encoding else {}
        size = sum(map(len, pieces))
        if size <= _WRITE_BYTES:
            await self._send(
                lambda client: client.insert_file(statement, b"".join(pieces)), settings, headers
            )
            return
        headers["Content-Length"] = str(size)
        await self._send(lambda client: client.insert_file(statement, _writes(pieces)), settings, headers)

    async def query(self, sql: str, settings: Mapping[str, Any] | None = None) -> list[dict[str, Any]]:
        """Runs any statement and returns its rows. Values go in as `param_NAME` settings."""
        settings = {**_QUERY_DEFAULTS, **(settings or {})}
        rows: list[dict[str, Any]] = await self._send(lambda client: client.fetch(sql), settings, {})
        return rows

    async def ping(self, seconds: float = _PING_SECONDS) -> Failure | None:
        """None if some replica answers a query under our login. Each has `seconds` to do so."""

        async def ask(replica: Client) -> None:
            try:
                async with asyncio.timeout(seconds):
                    await replica.query("SELECT 1 AS one")
                    return
            except TimeoutError:
                failure = Failure(Kind.SERVER, 0, f"{replica.url} did not answer within {seconds:g}s")
            except ClickHouseError as error:
                failure = replace(error.failure, kind=Kind.SERVER, refused=True)
            raise ClickHouseError(failure)

        try:
            await self.failover(ask)
        except ClickHouseError as error:
            return error.failure
        return None

    async def answers_http_ping(self, seconds: float) -> bool:
        """Whether the replica in use answers `/ping`, which runs no query and checks no login."""
        with contextlib.suppress(ClickHouseError), self._translating_errors():
            request = self._session.get(f"{self.url}/ping", headers=self._login)
            async with asyncio.timeout(seconds), request as reply:
                return await reply.read() == b"Ok.\n"
        return False

    def replica(self, url: str) -> Self:
        """A client that never leaves this replica. It shares our connections, and is closed with them.

        A failure that it meets makes this client move on.
        """
        pinned = copy.copy(self)
        pinned.url, pinned._urls = url, (url,)
        return pinned

    def always_says(self, question: str, answer: str) -> bool:
        """Notes an answer from `url`. False if it has lately given another, as happens behind a balancer."""
        answers = self._answers.setdefault((self.url, question), TTLCache(16, _ANSWERS_REMEMBERED_SECONDS))
        answers[answer] = None
        return len(answers) == 1

    async def failover(self, attempt: Callable[[Self], Awaitable[T]]) -> T:
        """Runs `attempt` on the replica in use, and on the next for as long as one refuses it outright.

        Whatever may have been carried out is never tried again here.
        """
        start = self._urls.index(self.url)
        refusals: list[ClickHouseError] = []
        for url in self._urls[start:] + self._urls[:start]:
            try:
                result = await attempt(self.replica(url))
            except ClickHouseError as error:
                failure = error.failure
                # A replica that has lost Keeper is read-only while the others are well.
                if failure.kind is Kind.SERVER or failure.code == codes.TABLE_IS_READ_ONLY:
                    self._origin._leave(url)
                if not (failure.refused and (failure.kind is Kind.SERVER or failure.code in codes.MISSING)):
                    raise
                refusals.append(error)
            else:
                if refusals:
                    self.url = url
                return result
        # An answer of ClickHouse says more than a refused connection.
        raise next((error for error in refusals if error.failure.code), refusals[0])

    async def close(self) -> None:
        await self._session.close()

    def _leave(self, url: str) -> None:
        """Moves on to the next replica, unless another caller already has."""
        if url == self.url:
            self.url = self._urls[(self._urls.index(url) + 1) % len(self._urls)]

    async def _send(
        self, call: Callable[[ChClient], Awaitable[T]], settings: Mapping[str, Any], headers: dict[str, str]
    ) -> T:
        async def attempt(replica: Client) -> T:
            client = ChClient(self._session, url=replica.url, database="", json=_Lines)
            client.params = _parameters({**settings, **_ALWAYS_SENT})
            client.headers = self._login | headers
            with replica._translating_errors():
                return await call(client)

        return await self.failover(attempt)

    @contextlib.contextmanager
    def _translating_errors(self) -> Iterator[None]:
        try:
            yield
        except CONNECT_ERRORS as error:
            raise cannot_connect(self.url, error) from None
        except (msgspec.DecodeError, AssertionError):  # the second is aiochclient's word for an unended line
            problem = f"the reply from {self.url} is not JSONEachRow: leave FORMAT out of the statement"
        except TimeoutError:
            problem = f"no reply from {self.url}: none within {self.settings.timeout}"
        except aiohttp.ClientError as error:
            problem = f"no reply from {self.url}: {type(error).__name__}"
        else:
            return
        raise ClickHouseError(Failure(Kind.SERVER, 0, problem, refused=False)) from None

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


async def _writes(pieces: Sequence[bytes]) -> AsyncIterator[bytes]:
    """The body in runs of about `_WRITE_BYTES`, so that a batch is never in memory twice."""
    for run in in_groups(pieces, len, _WRITE_BYTES):
        yield b"".join(run)


class _Lines:
    """Stands in for the `json` module. A String in ClickHouse need not be UTF-8."""

    @staticmethod
    def loads(line: bytes) -> dict[str, Any]:
        return msgspec.json.decode(line.decode(errors="replace"), type=dict[str, Any])


def cannot_connect(url: str, error: aiohttp.ClientError) -> ClickHouseError:
    """For one of `CONNECT_ERRORS`."""
    cause = error.os_error if isinstance(error, aiohttp.ClientConnectorError) else "timed out"
    return ClickHouseError(Failure(Kind.SERVER, 0, f"cannot connect to {url}: {cause}"))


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
