"""Keeps many lanes from falling on one server at once. A lane that waits its turn gathers a larger batch."""

import asyncio
import contextlib
from collections.abc import AsyncIterator

AT_ONCE = 32
"""Well under the 100 queries that older servers run at a time."""
LONGEST_SECONDS = 1.0
"""A batch that takes longer goes on without its turn, so that hung tables cannot keep them all."""


class Turns:
    def __init__(self) -> None:
        self._waiting: dict[asyncio.Event, None] = {}
        self._holding: set[asyncio.Event] = set()

    @contextlib.asynccontextmanager
    async def take(self, go: asyncio.Event) -> AsyncIterator[bool]:
        """Yields whether it had to wait. `go` is the lane's own, which it may set to go out of turn."""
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
