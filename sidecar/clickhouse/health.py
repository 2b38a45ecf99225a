"""Whether ClickHouse answers under one login. Delivery and status share this one probe, and its result."""

import asyncio
import contextlib
import math
import time
from datetime import UTC, datetime
from typing import Literal

from sidecar.backoff import delay
from sidecar.clickhouse import codes
from sidecar.clickhouse.client import Client
from sidecar.model import ClickHouseError, Failure
from sidecar.settings.types import BackoffSettings

TIMEOUT_SECONDS = 4.0

ServerState = Literal["ok", "down", "login_refused", "idle", "unknown"]


class ReplicaHealth:
    def __init__(self, client: Client) -> None:
        self.url = client.url
        self.state: ServerState = "unknown"
        self.since = datetime.now(UTC)
        self.failure: Failure | None = None
        self._client = client
        self._hides_ping = False
        """A proxy passes queries but not `/ping`, so there is no way to watch an idle server."""

    async def probe(self) -> None:
        """Asks it for `SELECT 1`."""
        failure = await self._client.ping(TIMEOUT_SECONDS)
        if not failure:
            self._become("ok")
        elif failure.code in codes.LOGIN:
            self._become("login_refused", failure)
        else:
            self._become("down", failure)

    async def watch(self, *, sleeps: bool, is_needed: bool, is_suspect: bool) -> None:
        """Costs ClickHouse only a `/ping` while all is well, and nothing if it `sleeps` and is not needed."""
        if sleeps and not is_needed:
            self._become("idle")
            return
        answered = await self._client.answers_http_ping(TIMEOUT_SECONDS)
        if not answered and self._hides_ping and not is_needed:
            self._become("idle")
        elif not answered or is_suspect or self.state != "ok":
            await self.probe()
            self._hides_ping = not (answered or self.failure)

    def _become(self, state: ServerState, failure: Failure | None = None) -> None:
        if state != self.state:
            self.since = datetime.now(UTC)
        self.state, self.failure = state, failure


class Health:
    """All lanes of the login back off together while it has a `failure`.

    An insert's server error alone is none: a timeout or a Keeper fault can be one table's own.
    """

    def __init__(self, client: Client) -> None:
        self.replicas = {url: ReplicaHealth(client.replica(url)) for url in client.settings.urls}
        self.retry_at = 0.0
        """When the lanes are to try again, by the monotonic clock."""
        self._client = client
        self._attempts = 0
        self._checked_at = -math.inf
        self._lock = asyncio.Lock()

    @property
    def failure(self) -> Failure | None:
        """Set if every replica has failed its last probe. ClickHouse's own answer says more than none."""
        failures = [replica.failure for replica in self.replicas.values() if replica.failure]
        if len(failures) < len(self.replicas):
            return None
        return max(failures, key=lambda failure: failure.code != 0)

    @property
    def login_refused(self) -> bool:
        return bool(self.failure and self.failure.code in codes.LOGIN)

    async def check(self, backoff: BackoffSettings, *, suspect: bool = False) -> bool:
        """Probes a failing server if that is due, and another only if `suspect`. Says whether it did.

        Of the lanes that ask at the same time, one probes for all.
        """
        asked = time.monotonic()
        if not self.failure:
            self._attempts, self.retry_at = 0, 0
        if asked < self.retry_at or not (self.failure or suspect):
            return False
        async with self._lock:
            if self._checked_at >= asked:
                return False
            with contextlib.suppress(ClickHouseError):
                await self._client.failover(self._require_answer)
            self._checked_at = time.monotonic()
            if self.failure:
                self._attempts += 1
                self.retry_at = self._checked_at + delay(backoff, self._attempts)
            return True

    async def _require_answer(self, client: Client) -> None:
        replica = self.replicas[client.url]
        await replica.probe()
        if replica.failure:
            raise ClickHouseError(replica.failure)
