"""How long a request waits for an answer that it can do without."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from sidecar.jetstream.errors import NatsAway, TooLarge, UnknownFormat

SECONDS = 2


@contextlib.asynccontextmanager
async def best_effort() -> AsyncIterator[None]:
    """Leaves the block quietly if NATS is slow or away, or cannot give or take the record."""
    with contextlib.suppress(NatsAway, UnknownFormat, TooLarge, TimeoutError):
        async with asyncio.timeout(SECONDS):
            yield
