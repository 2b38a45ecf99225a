"""The sidecars of a namespace: who is alive, and who should work what."""

import contextlib
import hashlib
import time
from collections.abc import Iterable
from datetime import datetime

from msgspec import Struct
from msgspec.structs import replace

from sidecar.clickhouse.health import ServerState
from sidecar.jetstream.errors import Conflict, UnknownFormat
from sidecar.jetstream.state import Record, State, decode
from sidecar.lanes.lane import Fault
from sidecar.lanes.records import Lease

TTL_SECONDS = 5


class ServerStatus(Struct, frozen=True, kw_only=True):
    """One ClickHouse replica under one login, as one sidecar finds it."""

    url: str
    server: str = ""
    tenants: tuple[str, ...] = ()
    state: ServerState
    since: datetime
    error: str | None = None
    remedy: str | None = None
    seen_by: str | None = None
    """Names the sidecar, if it is not the one that was asked."""


class Member(Struct, frozen=True, omit_defaults=True):
    id: str
    name: str = ""
    tenants: tuple[str, ...] = ()
    """Those whose lanes it delivers: none under `--role ingest`."""
    unable: tuple[str, ...] = ()
    """Tenants whose login ClickHouse refuses it, and ids of lanes that it cannot read."""
    plugins: tuple[str, ...] = ()
    left: bool = False
    faults: dict[str, Fault] = {}
    """By lane id, for a few of the lanes that have one, so that any sidecar's status can show it."""
    full: tuple[str, ...] = ()
    """The ids of the lanes whose writers it is refusing for lack of room."""
    waits: dict[str, str] = {}
    """By lane id, for a few of the lanes that wait for a shared resource here: its name."""
    failing_servers: tuple[ServerStatus, ...] = ()


def worker_id(main: str, number: int | str) -> str:
    """For one of `server.workers`, from the id of its main process."""
    return f"{main}-w{number}"


def choose(members: Iterable[Member], work: str) -> Member | None:
    """Rendezvous hashing: everyone picks the same member, and few choices change when one comes or goes."""
    return max(
        members, key=lambda member: hashlib.blake2b(f"{member.id} {work}".encode()).digest(), default=None
    )


def worker_for(members: Iterable[Member], tenant: str, lane: str) -> Member | None:
    """If no one is able, one still holds the lane, to go on trying and to say why."""
    willing = [member for member in members if tenant in member.tenants]
    able = [member for member in willing if tenant not in member.unable and lane not in member.unable]
    return choose(able or willing, lane)


class Members:
    def __init__(self, state: State, me: Member) -> None:
        self.me = me
        self.alive: dict[str, Member] = {}
        self._state = state
        self._beats: dict[str, tuple[int, float]] = {}
        """By member: the revision of its last heartbeat, and when we first saw that one."""

    async def beat(self) -> None:
        """Renews all of our leases with one write, and learns who else is there."""
        await self._state.put(f"member.{self.me.id}", self.me, ttl=TTL_SECONDS)
        await self.look()
        self.alive[self.me.id] = self.me

    async def look(self) -> None:
        found, asked, beats = [], time.monotonic(), await self._state.scan("member.*")
        for item in beats:
            # A member of a newer release is left out, but its leases still keep us off its lanes.
            with contextlib.suppress(UnknownFormat):
                member = decode(item.data, Member)
                if self._is_alive(member, item.seq, asked):
                    found.append(member)
        self.alive = {member.id: member for member in found}
        listed = {item.subject.removeprefix("member.") for item in beats}
        self._beats = {name: beat for name, beat in self._beats.items() if name in listed}

    def _is_alive(self, member: Member, revision: int, asked: float) -> bool:
        """NATS expires a heartbeat by its wall clock, which can step back. So its age is also timed here."""
        if self._beats.get(member.id, (0, 0))[0] != revision:
            self._beats[member.id] = (revision, time.monotonic())
        return not member.left and asked - self._beats[member.id][1] < TTL_SECONDS

    async def leave(self) -> None:
        await self._state.put(f"member.{self.me.id}", replace(self.me, left=True), ttl=1)

    async def acquire(self, lease: Record[Lease]) -> bool:
        """Takes a lease that is free, ours already, or held by a member who is gone."""
        held, revision = await lease.read()
        if held.holder == self.me.id:
            return True
        if held.holder:
            asked = time.monotonic()
            holder, beat = await self._state.get(f"member.{held.holder}", Member)
            if holder and self._is_alive(holder, beat, asked):
                return False
        try:
            await lease.write(Lease(self.me.id), revision)
        except Conflict:
            return False
        return True

    async def release(self, lease: Record[Lease]) -> None:
        await lease.update(lambda held: Lease() if held.holder == self.me.id else held)
