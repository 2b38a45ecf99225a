"""What all lanes on one server and login share: a circuit breaker, and a limit on inserts at once."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from sidecar import resources
from sidecar.backoff import delay
from sidecar.clickhouse import codes
from sidecar.clickhouse.client import Client
from sidecar.limiter import Limiter
from sidecar.model import Failure, LaneKey
from sidecar.settings import BackoffSettings


class CircuitBreaker:
    """Has a `failure` while the server does not answer `SELECT 1`. One probe a window serves all lanes.

    A server error alone does not trip it: a timeout or a Keeper fault can be one table's own, and that
    table must not hold up the others.
    """

    def __init__(self) -> None:
        self.failure: Failure | None = None
        self.retry_at = 0.0
        self._attempts = 0
        self._probed = float("-inf")
        self._lock = asyncio.Lock()

    @property
    def login_refused(self) -> bool:
        return bool(self.failure and self.failure.code in codes.LOGIN)

    async def check(self, client: Client, settings: BackoffSettings, *, suspect: bool = False) -> bool:
        """Probes a failing server if that is due, and another only if `suspect`. Says whether it did."""
        asked = time.monotonic()
        if not (asked >= self.retry_at if self.failure else suspect):
            return False
        async with self._lock:
            if self._probed >= asked:
                return False
            self.failure = await client.ping()
            self._probed = time.monotonic()
            self._attempts = self._attempts + 1 if self.failure else 0
            self.retry_at = self._probed + delay(settings, self._attempts) if self.failure else 0
            return True


@contextlib.asynccontextmanager
async def turn(connections: Limiter, table: LaneKey, go: asyncio.Event) -> AsyncIterator[bool]:
    """Keeps many lanes from inserting at the same moment. A lane that must wait gathers a larger batch.

    Yields whether it had to wait. `go` is the lane's own, which it may set to go out of turn.
    """
    grant, timer = connections.grant(table), None
    try:
        waits = not (grant.take(1) or go.is_set())
        if waits:
            await grant.wait(1, event=go)
        timer = asyncio.get_running_loop().call_later(resources.INSERT_SECONDS, grant.release)
        yield waits
    finally:
        if timer:
            timer.cancel()
        go.clear()
        grant.release()
