"""The public keys at a JWKS URL: fetched in the background, and kept in NATS for when the URL is away."""

import asyncio
import contextlib
import hashlib
from urllib.parse import urlsplit

import aiohttp
import msgspec
import structlog
from jwt import PyJWK, PyJWKSet, PyJWTError
from msgspec import Struct

from sidecar.api.protocol import patience
from sidecar.jetstream.state import Record, State
from sidecar.logs import Throttle
from sidecar.tasks import wait_for_event

log = structlog.get_logger()

REFRESH_SECONDS = 300
SPACING_SECONDS = 2
"""The least time between two fetches, however many tokens name an unknown key."""
_RETRY_SECONDS = 15
_FETCH_SECONDS = 10
_MAX_BYTES = 256 << 10


class _KeyList(Struct, frozen=True):
    """A JWKS, and the `jwks.DIGEST` record. This is a stored format: see docs/storage.md."""

    keys: tuple[dict[str, object], ...] = ()


class RemoteKeys:
    def __init__(self, url: str, state: State, nats_opened: asyncio.Event) -> None:
        self.keys: list[PyJWK] = []
        """The last that were fetched, by this process or an earlier one."""
        self._url = url
        self._stored = Record(state, f"jwks.{hashlib.sha256(url.encode()).hexdigest()[:32]}", _KeyList())
        self._nats_opened = nats_opened
        self._wanted = asyncio.Event()
        self._refreshed = asyncio.Event()
        self._complaints = Throttle(REFRESH_SECONDS)

    async def refresh(self) -> None:
        """Waits for the next fetch to end, for a few seconds at most."""
        self._wanted.set()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(SPACING_SECONDS + patience.SECONDS):
                await self._refreshed.wait()

    async def keep_fresh(self) -> None:
        await self._nats_opened.wait()
        while True:
            if not self.keys:
                async with patience.best_effort():
                    with contextlib.suppress(PyJWTError):  # none are stored
                        self.keys = _signing_keys(await self._stored.load())
            was_fetched = await self._fetch_and_store()
            self._refreshed.set()
            self._refreshed = asyncio.Event()
            await asyncio.sleep(SPACING_SECONDS)
            await wait_for_event(self._wanted, REFRESH_SECONDS if was_fetched else _RETRY_SECONDS)

    async def _fetch_and_store(self) -> bool:
        try:
            fetched = await self._fetch()
            self.keys = _signing_keys(fetched)
        except Exception as error:  # whatever the URL gives, the next fetch must still happen
            if self._complaints.allows():
                log.warning(
                    "jwt.jwks_url gives no keys, so any that were fetched earlier stay in use",
                    host=urlsplit(self._url).hostname,
                    error=_describe(error),
                    earlier_keys=len(self.keys),
                )
            return False
        if fetched != self._stored.value:
            async with patience.best_effort():
                await self._stored.update(lambda _: fetched)
        return True

    async def _fetch(self) -> _KeyList:
        timeout = aiohttp.ClientTimeout(_FETCH_SECONDS)
        # A redirect could lead from https to http.
        async with aiohttp.request("GET", self._url, timeout=timeout, allow_redirects=False) as reply:
            if reply.status != 200:
                raise ValueError(f"the status is {reply.status}")
            body = b""
            async for piece in reply.content.iter_any():
                body += piece
                if len(body) > _MAX_BYTES:
                    raise ValueError(f"the reply is over {_MAX_BYTES} bytes")
        return msgspec.json.decode(body, type=_KeyList)


def _signing_keys(listed: _KeyList) -> list[PyJWK]:
    """Anyone could sign with a secret or a private key that is published, so those are left out."""
    public = [key for key in listed.keys if key.get("kty") != "oct" and "d" not in key]
    return PyJWKSet([key for key in public if key.get("use", "sig") == "sig"]).keys


def _describe(error: Exception) -> str:
    """aiohttp's other errors can quote the URL, whose parameters may hold a secret."""
    if isinstance(error, aiohttp.ClientError) and not isinstance(error, aiohttp.ClientConnectorError):
        return type(error).__name__
    return str(error) or type(error).__name__
