"""Lanes take turns at one server."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

from sidecar import resources
from sidecar.limiter import Limiter
from sidecar.model import LaneKey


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
