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
        self._free = asyncio.Semaphore(AT_ONCE)

    @contextlib.asynccontextmanager
    async def take(self) -> AsyncIterator[bool]:
        """Yields whether it had to wait."""
        waited = self._free.locked()
        await self._free.acquire()
        turn = contextlib.ExitStack()
        turn.callback(self._free.release)
        turn.callback(asyncio.get_running_loop().call_later(LONGEST_SECONDS, turn.close).cancel)
        with turn:
            yield waited
