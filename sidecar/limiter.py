"""Shares of a fixed amount: the rule behind both the byte budgets and the memory allowances."""

import asyncio
import contextlib
from collections.abc import AsyncIterator, Hashable


def share(total: int, others: int) -> int:
    """The most that one holder may have: twice what would then be left, so that something always is."""
    return max(0, 2 * (total - others) // 3)


class MemoryLimiter:
    """Bytes in memory, counted by holder, of which no holder can take all."""

    def __init__(self, total: int) -> None:
        self.total = total
        self._usage: memoryview | list[int] = [0]
        self._slot = 0
        self._held: dict[Hashable, int] = {}
        self._freed = asyncio.Event()

    @property
    def used(self) -> int:
        return sum(self._usage)

    def share_with(self, usage: memoryview, slot: int) -> None:
        """Counts what other processes hold too, each in its slot of `usage`. They do not wake `hold`."""
        usage[slot] = self.used
        self._usage, self._slot = usage, slot

    def take(self, holder: Hashable, size: int) -> bool:
        held = self._held.get(holder, 0)
        if held + size > share(self.total, self.used - held):
            return False
        self._held[holder] = held + size
        self._usage[self._slot] += size
        return True

    def give_back(self, holder: Hashable, size: int) -> None:
        self._usage[self._slot] -= size
        if left := self._held.pop(holder, 0) - size:
            self._held[holder] = left
        self._freed.set()

    @contextlib.asynccontextmanager
    async def hold(self, holder: Hashable, size: int, *, least: int = 0) -> AsyncIterator[int]:
        """Waits for room and yields the grant: in a crowd less than `size`, but `least` if that can be."""
        least = min(size, max(least, self.total // 256), self.total // 6)
        while True:
            held = self._held.get(holder, 0)
            room = share(self.total, self.used - held) - held
            # Half of the room, so that one hung insert leaves room for the holder's next.
            granted = min(size, room // 2)
            if granted >= least:
                break
            self._freed.clear()
            await self._freed.wait()
        self.take(holder, granted)
        try:
            yield granted
        finally:
            self.give_back(holder, granted)
