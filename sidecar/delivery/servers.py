"""What all lanes on one server and login share: a circuit breaker, and a limit on inserts at once."""

import asyncio
import contextlib
import time
from collections.abc import AsyncIterator

from sidecar.backoff import delay
from sidecar.clickhouse import codes
from sidecar.clickhouse.client import Client
from sidecar.model import Failure
from sidecar.settings import BackoffSettings

AT_ONCE = 32
"""Well under the 100 queries that older servers run at a time."""
LONGEST_SECONDS = 1.0
"""A batch that takes longer gives up its slot, so that hung tables cannot keep them all."""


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


class InsertLimiter:
    """Keeps many lanes from inserting at the same moment. A lane that must wait gathers a larger batch."""

    def __init__(self) -> None:
        self._waiting: dict[asyncio.Event, None] = {}
        self._holding: set[asyncio.Event] = set()

    @contextlib.asynccontextmanager
    async def slot(self, go: asyncio.Event) -> AsyncIterator[bool]:
        """Yields whether it had to wait. `go` is the lane's own, which it may set to go without a slot."""
        self._waiting[go] = None
        self._admit()
        timer = None
        try:
            waited = not go.is_set()
            await go.wait()
            self._waiting.pop(go, None)
            timer = asyncio.get_running_loop().call_later(LONGEST_SECONDS, self._leave, go)
            yield waited
        finally:
            if timer:
                timer.cancel()
            go.clear()
            self._leave(go)

    def _leave(self, go: asyncio.Event) -> None:
        self._waiting.pop(go, None)
        self._holding.discard(go)
        self._admit()

    def _admit(self) -> None:
        while self._waiting and len(self._holding) < AT_ONCE:
            go = next(iter(self._waiting))
            del self._waiting[go]
            self._holding.add(go)
            go.set()


class Server:
    def __init__(self) -> None:
        self.breaker = CircuitBreaker()
        self.inserts = InsertLimiter()
