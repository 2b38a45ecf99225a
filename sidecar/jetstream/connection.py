"""The connection to NATS: requests that fail at once when it drops, and reconnection for ever."""

import asyncio
import contextlib
import itertools
import ssl
from collections.abc import Callable
from typing import Any

import nats.errors
import structlog
from nats.aio.client import Client
from nats.aio.msg import Msg

from sidecar.jetstream.errors import NatsAway, NoAnswer, NoResponder
from sidecar.jetstream.version import check_version
from sidecar.logs import Throttle
from sidecar.model import UserError
from sidecar.settings.types import NatsSettings
from sidecar.tasks import Tasks

log = structlog.get_logger()

REQUEST_SECONDS = 5.0


class _Request:
    """The replies to one request. With `many`, they end at the first that is not a stored message."""

    __slots__ = ("done", "many", "replies")

    def __init__(self, many: bool) -> None:
        self.done: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self.many = many
        self.replies: list[Msg] = []

    def fail(self, why: str) -> None:
        if not self.done.done():
            self.done.set_exception(NoAnswer(why))


class Connection:
    def __init__(self, settings: NatsSettings, name: str) -> None:
        self.generation = 0
        """Rises at each connection. What was learned under an earlier one may no longer hold."""
        self._settings = settings
        self._name = name
        self._client = Client()
        self._inbox = self._client.new_inbox()
        self._numbers = itertools.count()
        self._requests: dict[str, _Request] = {}
        self._listeners: dict[str, Callable[[bytes], None]] = {}
        self._problem = "not connected yet"
        self._complaints = Throttle()
        self._closing = self._reconnecting = False
        self._discovered: list[str] = []
        self._tasks = Tasks()

    @property
    def up(self) -> bool:
        return self._client.is_connected and not self._problem

    @property
    def max_payload(self) -> int:
        return self._client.max_payload

    @property
    def version(self) -> str:
        found = self._client.connected_server_version
        return f"{found.major}.{found.minor}.{found.patch}"

    def listen(self, subject: str, listener: Callable[[bytes], None]) -> None:
        """Call before `connect`."""
        self._listeners[subject] = listener

    async def connect(self) -> None:
        """One try. Raises `NatsAway` if no server answers, and `UserError` if waiting would not help.

        Once it has succeeded, a lost connection is made again unasked until `close`.
        """
        self._client = client = Client()
        faults: list[Exception] = []

        async def note(error: Exception) -> None:
            # A server that refuses the login hangs up, which can be reported after its reason.
            if not faults or not isinstance(error, ConnectionResetError | BrokenPipeError):
                faults[:] = [error]
            if self.generation and self._complaints.allows():
                log.warning("NATS reported a fault", error=str(error) or type(error).__name__)

        try:
            await client.connect(**self._options(), error_cb=note)
        except (nats.errors.Error, OSError, TimeoutError) as error:
            with contextlib.suppress(Exception):
                await client.close()
            raise self._explain(faults[-1] if faults else error) from None
        try:
            check_version(self.version)
        except UserError:
            await client.close()
            raise
        await client.subscribe(f"{self._inbox}.*", cb=self._on_reply, pending_bytes_limit=1 << 30)
        for subject in self._listeners:
            await client.subscribe(subject, cb=self._on_signal)
        self._problem = ""
        self.generation += 1

    def use_login(self, settings: NatsSettings) -> None:
        """Takes effect at the next reconnection, which NATS forces when it drops the old login."""
        self._settings = settings

    async def close(self) -> None:
        self._closing = True
        await self._tasks.stop()
        with contextlib.suppress(Exception):
            async with asyncio.timeout(2):
                await self._client.close()

    async def send(
        self, subject: str, payload: bytes, headers: dict[str, str] | None = None, reply: str = ""
    ) -> None:
        if not self.up:
            raise NatsAway(f"NATS is away: {self._problem or 'the connection is closed'}")
        try:
            await self._client.publish(subject, payload, reply=reply, headers=headers)
        except nats.errors.Error as error:
            raise NatsAway(f"NATS is away: {error}") from None
        except (OSError, RuntimeError):  # The socket has just closed. nats-py keeps the message for the next.
            raise NoAnswer("the connection to NATS was lost") from None

    async def request(
        self, subject: str, payload: bytes, headers: dict[str, str] | None = None, *, many: bool = False
    ) -> list[Msg]:
        inbox = f"{self._inbox}.{next(self._numbers)}"
        request = self._requests[inbox] = _Request(many)
        timer = asyncio.get_running_loop().call_later(
            REQUEST_SECONDS, request.fail, "NATS did not answer in time"
        )
        try:
            await self.send(subject, payload, headers, inbox)
            await request.done
        finally:
            timer.cancel()
            del self._requests[inbox]
        if status(request.replies[-1]) == "503":
            raise NoResponder("JetStream is not answering: it is starting, electing a leader, or not enabled")
        return request.replies

    async def _on_reply(self, message: Msg) -> None:
        request = self._requests.get(message.subject)
        if request and not request.done.done():
            request.replies.append(message)
            if not (request.many and message.headers and "Nats-Sequence" in message.headers):
                request.done.set_result(None)

    async def _on_signal(self, message: Msg) -> None:
        self._listeners[message.subject](message.data)

    async def _on_disconnect(self) -> None:
        if not self._problem and not self._closing:
            log.warning("lost the connection to NATS; inserts get 503 until it is back")
        self._problem = "the connection was lost"
        if found := self._client.discovered_servers:
            self._discovered = [url.geturl() for url in found]
        for request in self._requests.values():
            request.fail("the connection to NATS was lost")

    async def _on_reconnect(self) -> None:
        try:
            check_version(self.version)
        except UserError as error:
            self._problem = str(error)
            log.error("reconnected to a NATS server that is not safe to use", error=str(error))
            return
        self._problem = ""
        self.generation += 1
        log.info("reconnected to NATS")

    async def _on_close(self) -> None:
        if self.generation and not self._closing and not self._reconnecting:
            self._reconnecting = True
            self._tasks.spawn(self._reconnect(), "reconnect to NATS")

    async def _reconnect(self) -> None:
        """nats-py tries each server twice. Then new clients take over, which use the current login."""
        while not self.up:
            try:
                await self.connect()
                log.info("reconnected to NATS")
            except (NatsAway, UserError, nats.errors.Error) as error:
                if self._complaints.allows("reconnect"):
                    log.warning("waiting for NATS; inserts get 503 meanwhile", error=str(error))
                await asyncio.sleep(0.1)
        self._reconnecting = False

    def _options(self) -> dict[str, Any]:
        settings = self._settings
        return {
            "servers": [*settings.urls, *self._discovered],
            "name": self._name,
            "user": settings.user or None,
            "password": settings.password.value or None,
            "token": settings.token.value or None,
            "user_credentials": settings.creds_file or None,
            "tls": _tls(settings),
            "no_echo": True,
            # With a buffer, a publish that we gave up on in an outage would still be sent afterwards.
            "pending_size": 0,
            "max_reconnect_attempts": 1,
            "reconnect_time_wait": 0.1,
            "ping_interval": 2,
            "max_outstanding_pings": 3,
            "disconnected_cb": self._on_disconnect,
            "reconnected_cb": self._on_reconnect,
            "closed_cb": self._on_close,
        }

    def _explain(self, error: Exception) -> Exception:
        where = ", ".join(self._settings.urls)
        if isinstance(error, ssl.SSLError):
            return UserError(
                f"TLS to NATS at {where} failed: {error}. Check nats.ca_file, cert_file and key_file"
            )
        if "authoriz" in str(error).lower() or "authentic" in str(error).lower():
            return UserError(
                f"NATS at {where} refused our login: check nats.user and password, token or creds_file"
            )
        if isinstance(error, FileNotFoundError):
            return UserError(f"nats.creds_file: cannot read {error.filename}")
        if isinstance(error, nats.errors.SecureConnWantedError):
            return UserError(
                f"NATS at {where} offers no TLS: enable it there, or use nats:// and no nats.ca_file"
            )
        self._problem = f"cannot connect to {where}: {str(error) or type(error).__name__}"
        return NatsAway(self._problem)


def status(message: Msg) -> str:
    return message.headers.get("Status", "") if message.headers else ""


def _tls(settings: NatsSettings) -> ssl.SSLContext | None:
    if not (settings.ca_file or settings.cert_file or any(url.startswith("tls:") for url in settings.urls)):
        return None
    try:
        context = ssl.create_default_context(cafile=settings.ca_file or None)
        if settings.cert_file:
            context.load_cert_chain(settings.cert_file, settings.key_file or None)
    except OSError as error:
        raise UserError(f"cannot load nats.ca_file, cert_file or key_file as PEM: {error}") from None
    return context
