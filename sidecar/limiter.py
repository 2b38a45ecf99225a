"""Shares a fixed amount, such as memory or threads, among tables, so that those in trouble cannot take all.

1. A table may hold twice what would then be left, so something always is.
2. Work that is likely to end may use all of that. It is a table's oldest work, and up to twice what the table
   has held while its work was ending promptly. All other work is unproven, and shares a third of the amount.
3. A table whose last work took very long is stalled for a while, and all its work is unproven.
4. Whatever the others hold, a table may always have the floor, which is small.

Nobody knows that work will hang before it does. So each table that begins to hang can pin what it was using
before, once. The floor is what holds however many do that at the same time.
"""

import asyncio
import contextlib
import time
import zlib
from collections.abc import AsyncIterator, Hashable
from dataclasses import dataclass, field

from sidecar.model import LaneKey

PROMPT_SECONDS = 1.0
STALLED_SECONDS = 20.0
"""Under the default timeouts, and over what work takes on a machine that is only overloaded."""
_FORGET_SECONDS = 60
"""A table stays stalled for this long. One that has held nothing for this long starts afresh."""
_LITTLE = 32
"""A table may hold one such part of what is free without having shown that its work ends."""
_POLL_SECONDS = 0.05
"""Other processes do not tell a waiter when they give something back."""
_USED, _UNPROVEN, _FIRST_SLOT = range(3)
COUNTERS = 1 << 14
"""How many numbers each process has in the table that `Limiter.share_with` takes: two sums, and slots for
what each table holds. Two tables whose names lead to one slot are judged as one, but for their floors."""


def share(total: int, others: int) -> int:
    """The most that one holder may have: twice what would then be left, so that something always is."""
    return max(0, 2 * (total - others) // 3)


@dataclass(slots=True)
class _Holder:
    """One table's use of a limiter in this process."""

    slot: int
    grants: dict["Grant", None] = field(default_factory=dict)
    """Oldest first."""
    held: int = 0
    proven: int = 0
    """The most that it has held when work ended promptly, since any work last ended slowly."""
    stalled_until: float = 0
    last_ended: float = 0


@dataclass(slots=True)
class _Waiter:
    size: int
    least: int
    granted: asyncio.Event
    since: float


class Limiter:
    def __init__(
        self, name: str, total: int, *, floor: int = 0, stalled_after: float = STALLED_SECONDS
    ) -> None:
        self.name = name
        """As an operator is told it, such as `delivery memory (server.delivery_memory)`."""
        self.total = total
        self.floor = floor
        self._stalled_after = stalled_after
        self._counters: memoryview | list[int] = [0, 0]
        self._processes = 1
        self._ours = 0
        self._holders: dict[Hashable, _Holder] = {}
        self._waiters: dict[Grant, _Waiter] = {}
        self._forgotten_at = time.monotonic()

    @property
    def used(self) -> int:
        return sum(self._counters[_USED::COUNTERS])

    def share_with(self, counters: memoryview, process: int) -> None:
        """Counts what other processes hold too. Each writes only its own `COUNTERS` numbers."""
        ours = COUNTERS * process
        for kind in (_USED, _UNPROVEN):
            counters[ours + kind] = self._counters[kind]
        for holder in self._holders.values():
            counters[ours + holder.slot] += holder.held
        self._counters, self._ours = counters, ours
        self._processes = len(counters) // COUNTERS

    def grant(self, table: LaneKey | None, part: Hashable = None) -> "Grant":
        """An empty grant. Work with another `part` is judged apart, as if it were another table's."""
        return Grant(self, table, part)

    @contextlib.asynccontextmanager
    async def hold(self, table: LaneKey, size: int, *, least: int | None = None) -> AsyncIterator["Grant"]:
        """Waits for a grant as `Grant.wait` does, and releases it at the end."""
        grant = self.grant(table)
        try:
            await grant.wait(size, least=least)
            yield grant
        finally:
            grant.release()

    def room_for(self, table: LaneKey) -> int | None:
        """About what the table's next work can have without a wait. None if it has not used this of late."""
        if (table, None) not in self._holders:
            return None
        room, _ = self._room(self.grant(table))
        return max(self.floor, room + self._holders[table, None].held)

    def tables_waiting(self, seconds: float) -> set[LaneKey]:
        """Those that have been waiting for at least this long."""
        since = time.monotonic() - seconds
        return {
            grant.table for grant, waiter in self._waiters.items() if grant.table and waiter.since <= since
        }

    def _room(self, grant: "Grant") -> tuple[int, int]:
        """How much more the grant may take: in all, and of that as proven work."""
        holder, used = self._holder(grant), self.used
        held = self._held(holder)
        most = share(self.total, used - held)
        if grant.size:
            is_oldest = next(iter(holder.grants)) is grant and (grant.began_alone or held == holder.held)
        else:
            is_oldest = not held
        if time.monotonic() < holder.stalled_until:
            trusted = 0
        elif is_oldest:
            trusted = most
        else:  # A little needs no proof, or a table's first requests could not overlap.
            trusted = min(most, max(2 * holder.proven, (self.total - used) // _LITTLE))
        trusted_room = max(0, trusted - held, self.floor - holder.held)

        unproven = sum(self._counters[_UNPROVEN::COUNTERS])
        unproven_room = max(0, self.total // 3 - unproven)
        if is_oldest and unproven == grant.unproven:  # or a stalled table's large work could never go
            unproven_room = most
        return max(trusted_room, min(most - held, trusted_room + unproven_room)), trusted_room

    def _held(self, holder: _Holder) -> int:
        """In all processes."""
        return sum(self._counters[holder.slot :: COUNTERS]) if self._processes > 1 else holder.held

    def _holder(self, grant: "Grant") -> _Holder:
        if (holder := self._holders.get(grant.holder)) is None:
            slot = _FIRST_SLOT + zlib.crc32(ascii(grant.holder).encode()) % (COUNTERS - _FIRST_SLOT)
            holder = self._holders[grant.holder] = _Holder(slot)
        return holder

    def _take(self, grant: "Grant", size: int, *, force: bool = False) -> bool:
        holder, unproven = self._holder(grant), 0
        held = self._held(holder)
        is_little = not holder.stalled_until and held + size <= (self.total - self.used) // _LITTLE
        if not is_little and holder.held + size > self.floor:  # nearly every request is spared `_room`
            room, trusted_room = self._room(grant)
            if size > room and not force:
                return False
            unproven = max(0, size - trusted_room)
        if grant not in holder.grants:
            holder.grants[grant] = None
            grant.began, grant.began_alone = time.monotonic(), held == holder.held
        self._count(grant, holder, size, unproven)
        return True

    def _give_back(self, grant: "Grant", holder: _Holder, size: int) -> None:
        self._count(grant, holder, -size, -min(size, grant.unproven))
        if not grant.size:
            holder.grants.pop(grant, None)
        if self._waiters:
            self._admit_waiters()

    def _count(self, grant: "Grant", holder: _Holder, size: int, unproven: int) -> None:
        grant.size += size
        holder.held += size
        self._counters[self._ours + _USED] += size
        if self._processes > 1:
            self._counters[self._ours + holder.slot] += size
        if unproven:
            grant.unproven += unproven
            self._counters[self._ours + _UNPROVEN] += unproven

    def _judge(self, grant: "Grant", holder: _Holder, proves: bool) -> None:
        """Learns from how long the work took."""
        now = time.monotonic()
        seconds, holder.last_ended = now - grant.began, now
        if seconds >= self._stalled_after:
            holder.stalled_until, holder.proven = now + _FORGET_SECONDS, 0
        elif proves:
            holder.stalled_until = 0
            holder.proven = max(holder.proven, self._held(holder)) if seconds < PROMPT_SECONDS else 0
        if now - self._forgotten_at > _FORGET_SECONDS:
            self._forgotten_at, recently = now, now - _FORGET_SECONDS
            holders = self._holders.items()
            self._holders = {
                name: each for name, each in holders if each.grants or each.last_ended > recently
            }

    def _offer(self, grant: "Grant", size: int, least: int) -> bool:
        """Grants `size`, or in a crowd as little as `least`. What is over a third needs only a third free."""
        room, _ = self._room(grant)
        if room < min(least, max(1, self.total // 3)):
            return False
        return self._take(grant, min(size, max(least, room // 2, min(room, self.floor))), force=True)

    def _admit_waiters(self) -> None:
        """In the order in which they came. One that does not fit holds up no other."""
        for grant, waiter in list(self._waiters.items()):
            if not self.floor and self.used >= self.total - 1:  # no share is left for anyone
                return
            if self._offer(grant, waiter.size, waiter.least):
                del self._waiters[grant]
                waiter.granted.set()

    async def _wait(self, grant: "Grant", waiter: _Waiter) -> None:
        self._waiters[grant] = waiter
        pause = _POLL_SECONDS if self._processes > 1 else None
        try:
            while not waiter.granted.is_set():
                try:
                    async with asyncio.timeout(pause):
                        await waiter.granted.wait()
                except TimeoutError:
                    if not grant.size and self._offer(grant, waiter.size, waiter.least):
                        return
        finally:
            self._waiters.pop(grant, None)


class Grant:
    """What one piece of work holds of a limiter. Its owner must `release` it, also after a cancelled wait."""

    __slots__ = ("_limiter", "began", "began_alone", "holder", "size", "table", "unproven")

    def __init__(self, limiter: Limiter, table: LaneKey | None, part: Hashable) -> None:
        self._limiter = limiter
        self.table = table
        self.holder = (table, part)
        self.size = self.unproven = 0
        self.began = 0.0
        self.began_alone = False
        """No other process held anything for its table then."""

    def take(self, size: int) -> bool:
        """Adds `size` if there is room now. Work that holds something must not wait for more."""
        return self._limiter._take(self, size)

    def move(self, table: LaneKey) -> None:
        """Releases what it holds, and counts as this table's from now on."""
        if self.size:
            self.release()
        self.table, self.holder = table, (table, self.holder[1])

    def could_take(self, size: int) -> bool:
        return size <= self._limiter._room(self)[0]

    async def wait(self, size: int, *, least: int | None = None, event: asyncio.Event | None = None) -> None:
        """Waits, holding nothing, until it has `size`. Work that can do with less gives the `least`.

        Setting `event` ends the wait with nothing granted.
        """
        assert not self.size, "work that waits while it holds something could wait for ever"
        least = size if least is None else min(size, max(1, least))
        if size and not self._limiter._offer(self, size, least):
            await self._limiter._wait(self, _Waiter(size, least, event or asyncio.Event(), time.monotonic()))

    def resize(self, size: int) -> None:
        """Counts what the work has turned out to hold, whether or not there is room."""
        if size > self.size:
            self._limiter._take(self, size - self.size, force=True)
        elif size < self.size:
            self._limiter._give_back(self, self._limiter._holder(self), self.size - size)

    def release(self, *, is_done: bool = True) -> None:
        """Work that was refused or given up is not done, and its end says nothing good of its table."""
        if self.size:
            holder = self._limiter._holder(self)
            self._limiter._judge(self, holder, is_done)
            self._limiter._give_back(self, holder, self.size)
