"""When to try again, and the backoff that all lanes on one server and login share."""

import asyncio
import random
import time

from sidecar.clickhouse.classify import LOGIN_CODES
from sidecar.clickhouse.client import Client
from sidecar.delivery.turns import Turns
from sidecar.model import Failure
from sidecar.settings import BackoffSettings

_LONGEST_SPACING = 3600


def delay(settings: BackoffSettings, attempts: int) -> float:
    """Doubles up to the maximum. Half of it is jitter, so that lanes and sidecars fall out of step."""
    window: float = min(settings.max, settings.initial * 2 ** min(attempts - 1, 40))
    return window * random.uniform(0.5, 1)


def costly_delay(settings: BackoffSettings, attempts: int) -> float:
    """For a retry that repeats rows each time: it starts at the maximum and grows fourfold."""
    return float(min(max(_LONGEST_SPACING, settings.max), settings.max * 4 ** min(attempts - 1, 20)))


class Gate:
    """Closed while a server does not answer `SELECT 1` under our login. One probe a window serves all lanes.

    A server error alone does not close it: a timeout or a Keeper fault can be one table's own, and that
    table must not hold up the others.
    """

    def __init__(self) -> None:
        self.failure: Failure | None = None
        self.retry_at = 0.0
        self.turns = Turns()
        self._attempts = 0
        self._probed = float("-inf")
        self._lock = asyncio.Lock()

    @property
    def login_refused(self) -> bool:
        return bool(self.failure and self.failure.code in LOGIN_CODES)

    async def check(self, client: Client, settings: BackoffSettings, *, suspect: bool = False) -> bool:
        """Probes if the gate is closed and a probe is due, or open and `suspect`. Says whether it did."""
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
