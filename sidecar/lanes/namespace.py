"""All that the sidecars of one namespace share in JetStream."""

import asyncio
import contextlib
from collections.abc import Callable
from typing import Any

import msgspec

from sidecar.jetstream.api import JetStream, Message
from sidecar.jetstream.connection import Connection
from sidecar.jetstream.disk import Disk
from sidecar.jetstream.errors import NatsAway, NoResponder, Refused, UnknownFormat
from sidecar.jetstream.state import Record, State, decode
from sidecar.lanes.budget import Budget, floor
from sidecar.lanes.lane import Lane, Signal
from sidecar.lanes.members import Member, Members
from sidecar.lanes.records import BacklogCheckpoint
from sidecar.lanes.stream import Pool, Stream, identify
from sidecar.logs import Throttle
from sidecar.model import LaneKey
from sidecar.settings.types import NatsSettings, QueueSettings

_SIGNAL_SECONDS = 0.02


class Namespace:
    def __init__(
        self, settings: NatsSettings, me: Member, disk: Disk | None = None, workers: int = 1
    ) -> None:
        self.disk = disk
        """That of embedded NATS."""
        self.name = settings.namespace
        self.connection = Connection(settings, f"sidecar {me.name}")
        self.jetstream = JetStream(self.connection, disk)
        self.state = State(self.jetstream, self.name, settings.replicas)
        self.members = Members(self.state, me)
        self.lanes: dict[LaneKey, Lane] = {}
        self.unworked = asyncio.Event()
        """Set when a lane that nobody here works gets a signal, so that a worker can be assigned to it."""
        self.unidentified: list[str] = []
        """Streams that may hold rows, but whose lane is not known: their names, as last listed."""
        self.on_retired: list[Callable[[LaneKey], None]] = []
        """Called when a lane that was in use is forgotten, whichever sidecar retired it."""
        self.complaints = Throttle()
        self._is_alone = disk is not None and workers == 1
        """Only the sidecar that runs embedded NATS can reach it."""
        self._replicas = settings.replicas
        self._by_id: dict[str, Lane] = {}
        self._epochs: dict[Lane, str] = {}
        """For each lane in use: the stream of rows that it had at the last `refresh_lanes`."""
        self._budgets: dict[tuple[str, Pool], Budget] = {}
        self._unused_grants: dict[tuple[str, Pool], set[str]] = {}
        self._scanned = (0, 0)
        """The connection's generation and the bucket's revision at the last scan of the lanes' records."""
        self._unsent: set[tuple[LaneKey, Signal]] = set()
        self._has_signals = asyncio.Event()
        self._subject = f"sidecar.{self.name}.signals"
        self.connection.listen(self._subject, self._receive)

    def lane(self, key: LaneKey) -> Lane:
        if (lane := self.lanes.get(key)) is None:
            lane = Lane(self.jetstream, self.state, self.name, self._replicas, key)
            self.lanes[key] = self._by_id[lane.id] = lane
        return lane

    def discard(self, lane: Lane) -> bool:
        """Forgets a lane that was retired or never made, so that it costs no memory."""
        unused = not (lane.exists or lane.announced or lane.writers or lane.listeners)
        if unused and self.lanes.get(lane.key) is lane:
            del self.lanes[lane.key], self._by_id[lane.id]
            if self._epochs.pop(lane, None) is not None:
                for forget in self.on_retired:
                    forget(lane.key)
        return unused

    def existing(self, tenant: str | None = None) -> list[Lane]:
        lanes = (lane for key, lane in self.lanes.items() if tenant in (None, key.tenant))
        return [lane for lane in lanes if lane.exists]

    def held(self, tenant: str, pool: Pool) -> int:
        return sum(lane.stream(pool).held for lane in self.existing(tenant))

    def budget(self, tenant: str, pool: Pool) -> Budget:
        if (tenant, pool) not in self._budgets:
            self._budgets[tenant, pool] = Budget(self.state, tenant, pool, self.disk)
        return self._budgets[tenant, pool]

    async def ensure(self, key: LaneKey, settings: QueueSettings) -> Lane:
        """The lane, made now if it has taken no rows yet."""
        lane = self.lane(key)
        lane.writers += 1
        try:
            if not await lane.rows.refresh():
                await self.budget(key.tenant, Pool.QUEUE).grow(lane.rows, 0, settings, delivering=True)
        finally:
            lane.writers -= 1
            self.discard(lane)
        return lane

    async def refresh_lanes(self) -> None:
        """Brings what we know of every lane up to date."""
        listing = await self.jetstream.streams(f"sidecar.{self.name}.*.*.*.*")  # no stream of ids
        listed, unidentified = set(), []
        available = {info.config["name"]: info for info in listing.streams}
        for name, info in (available | listing.unavailable).items():
            if not (stream := self._stream_named(name, info.config["metadata"] if info else {})):
                if not info or name in listing.unavailable or info.state.messages:
                    unidentified.append(name)
                continue
            listed.add(stream)
            if name in listing.unavailable:
                stream.unavailable = True
            else:
                stream.learn(info)
        self.unidentified = unidentified
        for lane in list(self.lanes.values()):
            for stream in (lane.rows, lane.dead):
                if (stream.info or stream.unavailable) and stream not in listed:
                    with contextlib.suppress(NatsAway):
                        await stream.refresh()
        await self.catch_up()
        for lane in list(self.lanes.values()):
            known = self._epochs.get(lane)
            if known is not None and not lane.unavailable and (not known or known != lane.rows.epoch):
                with contextlib.suppress(NatsAway, UnknownFormat):
                    await self.remove_if_retired(lane)
            elif lane.exists or lane.announced:
                self._epochs[lane] = lane.rows.epoch

    async def lanes_holding_rows(self) -> set[Lane]:
        """Every lane that may hold rows which any process acknowledged before this call."""
        if self._is_alone:  # this process has written them all, so NATS need not be asked
            return {
                lane
                for lane in self.lanes.values()
                if lane.has_own_backlog or lane.has_backlog or lane.has_parked_rows or lane.rows.unavailable
            }
        revisions = {lane: lane.letters.revision for lane in self.lanes.values()}
        listing = await self.jetstream.streams(f"sidecar.{self.name}.{Pool.QUEUE}.>")
        holding = set()
        available = {info.config["name"]: info for info in listing.streams}
        for name, info in (available | listing.unavailable).items():
            stream = self._stream_named(name, info.config["metadata"] if info else {})
            if stream and (not info or info.state.messages or name in listing.unavailable):
                holding.add(self.lanes[stream.key])

        # The records are read second, to show rows that were parked or put back while streams were listed.
        await self.catch_up()
        for lane in self.lanes.values():
            if lane.has_parked_rows or lane.letters.revision != revisions.get(lane, 0):
                holding.add(lane)
        return holding

    async def reload(self, lane: Lane) -> None:
        """Reads a lane's records, and then looks at its streams."""
        for record in _records(lane).values():
            await record.load()
        await lane.dead.refresh()
        await lane.rows.refresh()

    async def remove_if_retired(self, lane: Lane) -> None:
        """For a lane whose stream is gone or new. If it was retired, what is left of it is removed.

        No scan reports a deleted record, so they are all read again.
        """
        lane.announced = False
        self._epochs.setdefault(lane, "")
        records = [(record, (await record.read())[1]) for record in _records(lane).values()]
        claim, has_cursor = lane.cursor.value.retiring, lane.cursor.revision
        if not any([await lane.dead.refresh(), await lane.rows.refresh()]):
            if (claim and claim.whole) or not has_cursor:
                for record, revision in records:
                    if revision and record in (lane.cursor, lane.lease, lane.checkpoint):
                        await record.delete(revision)
                if lane.lease.revision:  # its worker gave it back just now, so the next refresh deletes it
                    return
            # It needs a worker to count a loss, or for a replay that was ordered as the lane went.
            lane.announced |= lane.has_uncounted_loss(lane.cursor.value) or bool(lane.letters.value.replays)
        if not self.discard(lane) and lane in self._epochs:
            self._epochs[lane] = lane.rows.epoch

    def _stream_named(self, name: str, metadata: dict[str, str]) -> Stream | None:
        if not (lane := self._by_id.get(name.removesuffix("_dead").rpartition("_")[2])):
            if not (key := identify(self.name, name, metadata)):
                return None
            lane = self.lane(key)
            self._scanned = (0, 0)  # its records may have been passed over
        return lane.dead if name == lane.dead.name else lane.rows

    async def catch_up(self) -> None:
        """Reads the lanes' records that have changed, and tells their workers."""
        generation = self.connection.generation
        after = self._scanned[1] if self._scanned[0] == generation else 0
        for item in await self.state.scan("lane.>", after):
            _, lane_id, name = item.subject.split(".")
            after = item.seq
            if not (lane := self._by_id.get(lane_id)):
                if name == "tally":
                    await self._restore_lane(item)
                continue
            records = _records(lane)
            try:
                if name in records and records[name].observe(item) and name in ("orders", "letters"):
                    lane.tell(Signal(name))
            except UnknownFormat as error:
                lane.unreadable = str(error)
        self._scanned = (generation, after)

    async def _restore_lane(self, checkpoint: Message) -> None:
        """Takes up a lane that has no stream, although it had rows waiting once or was being retired."""
        with contextlib.suppress(UnknownFormat):
            if key := decode(checkpoint.data, BacklogCheckpoint).key:
                lane = self.lane(key)
                await self.remove_if_retired(lane)

    async def release_unused_grants(self, tenant: str, pool: Pool) -> None:
        """Reads a ledger, and takes back the grants of streams that were deleted or never created.

        Call it after `refresh_lanes`. A grant is recorded before its stream is created, so it is only taken
        back when two calls in a row find no stream.
        """
        budget = self.budget(tenant, pool)
        streams = [lane.stream(pool) for lane in self.existing(tenant)]
        used = {stream.id for stream in streams if stream.info or stream.unavailable}
        idle = (await budget.ledger.load()).grants.keys() - used
        before, self._unused_grants[tenant, pool] = self._unused_grants.get((tenant, pool), set()), idle
        if idle & before:
            await budget.forget(idle & before)

    async def reclaim(self, tenant: str, pool: Pool) -> None:
        """Takes back what lanes reserve far beyond what they hold."""
        budget = self.budget(tenant, pool)
        ledger = await budget.ledger.load()
        for lane in self.existing(tenant):
            if ledger.grants.get(lane.id, 0) > floor(ledger.budget) and not lane.stream(pool).unavailable:
                with contextlib.suppress(UnknownFormat, NoResponder, Refused):
                    await budget.trim(lane.stream(pool), delivering=lane.delivering, now=True)

    def signal(self, lane: Lane, signal: Signal) -> None:
        if lane.listeners:
            lane.tell(signal)
        else:
            self._unsent.add((lane.key, signal))
            self._has_signals.set()
            if lane.lease.value.holder not in self.members.alive:
                self.unworked.set()

    async def carry_signals(self) -> None:
        """Passes signals to the other sidecars, many in one message. Runs until cancelled."""
        while True:
            await self._has_signals.wait()
            self._has_signals.clear()
            signals, self._unsent = list(self._unsent), set()
            with contextlib.suppress(NatsAway):
                for at in range(0, len(signals), 50):
                    await self.connection.send(self._subject, msgspec.json.encode(signals[at : at + 50]))
            await asyncio.sleep(_SIGNAL_SECONDS)

    def _receive(self, data: bytes) -> None:
        for key, signal in msgspec.json.decode(data, type=list[tuple[LaneKey, str]]):
            lane = self.lane(key)
            lane.announced = True
            if lane.listeners and signal in tuple(Signal):
                lane.tell(Signal(signal))
            elif lane.lease.value.holder not in self.members.alive:
                self.unworked.set()


def _records(lane: Lane) -> dict[str, Record[Any]]:
    """By the last word of their keys."""
    return {
        "cursor": lane.cursor,
        "orders": lane.orders,
        "letters": lane.letters,
        "lease": lane.lease,
        "tally": lane.checkpoint,
    }
