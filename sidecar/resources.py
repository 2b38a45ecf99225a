"""All that a process's tables share, each under a `Limiter`."""

import weakref
from array import array
from collections.abc import Hashable, Iterator

from sidecar.limiter import COUNTERS, PROMPT_SECONDS, Limiter
from sidecar.model import LaneKey
from sidecar.settings.types import ServerSettings

INSERTS_AT_ONCE = 32
"""Well under the 100 queries that older servers run at a time."""
INSERT_SECONDS = 1.0
"""An insert that takes longer no longer counts, so that hung tables cannot keep every connection."""
WHOLE_REQUEST_BYTES = 1 << 20
"""Rows that take no more than this as Python objects are always shown to a plugin together."""
SHARED_COUNTERS = 2 * COUNTERS
"""How many numbers each process has in the table that `Resources.share_with` takes."""
_PLUGIN_THREADS = 48
_FLOORS = 512
"""So many tables' floors make up an allowance of memory."""


class Resources:
    def __init__(self, settings: ServerSettings) -> None:
        self.bodies = Limiter("intake memory (server.intake_memory)", 0)
        """Request bodies, and what is made of them before they are stored."""
        self.plugin_rows = Limiter("memory for plugins (server.intake_memory)", 0, floor=WHOLE_REQUEST_BYTES)
        """Rows as `before_store` sees them."""
        self.plugin_threads = Limiter("a thread for its plugin", _PLUGIN_THREADS, floor=1)
        self.batches = Limiter("delivery memory (server.delivery_memory)", 0)
        """Batches as they are stored."""
        self.unpacked = Limiter("search memory (server.delivery_memory)", 0)
        """Statements that have been decompressed: to be searched, converted, compared or dead-lettered."""
        self._connections: weakref.WeakKeyDictionary[Hashable, Limiter] = weakref.WeakKeyDictionary()
        self.resize(settings)

    def resize(self, settings: ServerSettings) -> None:
        self.bodies.total = settings.intake_memory
        self.plugin_rows.total = settings.intake_memory // 2
        self.batches.total = self.unpacked.total = settings.delivery_memory
        for memory in (self.bodies, self.batches, self.unpacked):
            memory.floor = memory.total // _FLOORS

    def connections(self, client: Hashable) -> Limiter:
        """For the batches that go to one server under one login."""
        if client not in self._connections:
            # A share is two thirds of what is free, so the very last is never given out.
            self._connections[client] = Limiter(
                "a connection to ClickHouse", INSERTS_AT_ONCE + 1, stalled_after=0.9 * INSERT_SECONDS
            )
        return self._connections[client]

    def share_with(self, counters: memoryview, process: int) -> None:
        """Memory for intake is one allowance for all of `server.workers`."""
        for limiter, own in self._shared(counters):
            limiter.share_with(own, process)

    def forget_process(self, counters: memoryview, process: int) -> None:
        """Gives back what a process held when it ended."""
        for _, own in self._shared(counters):
            own[COUNTERS * process : COUNTERS * (process + 1)] = array("q", [0] * COUNTERS)

    def waits(self) -> dict[LaneKey, str]:
        """The tables that have been waiting for a while, each with what it waits for."""
        own = (self.plugin_rows, self.plugin_threads, self.batches, self.unpacked)
        limiters = (*self._connections.values(), *own)
        return {table: each.name for each in limiters for table in each.tables_waiting(PROMPT_SECONDS)}

    def _shared(self, counters: memoryview) -> Iterator[tuple[Limiter, memoryview]]:
        half = len(counters) // 2
        yield self.bodies, counters[:half]
        yield self.plugin_rows, counters[half:]
