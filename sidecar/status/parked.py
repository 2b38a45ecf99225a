"""Which of the dead letters in NATS are parked rows. Each chunk is read once."""

import asyncio
import contextlib
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import WeakKeyDictionary

from sidecar import ranges
from sidecar.deadletters.positions import rows_of
from sidecar.deadletters.stream import DeadLetterStream
from sidecar.jetstream.errors import NatsAway, UnknownFormat
from sidecar.lanes.lane import Lane
from sidecar.model import Reason
from sidecar.ranges import Ranges
from sidecar.status.store_counts import Parked

_PATIENCE_SECONDS = 1


@dataclass
class _Scan:
    epoch: str
    seq: int = 0
    parked: Ranges = ()
    since: float = 0


class ParkedInNats:
    def __init__(self) -> None:
        self._scans: WeakKeyDictionary[Lane, _Scan] = WeakKeyDictionary()

    def count(self, lane: Lane) -> Parked:
        if not (scan := self._scans.get(lane)) or scan.epoch != lane.dead.epoch:
            return Parked()
        return Parked(DeadLetterStream(lane).count_among(scan.parked), scan.since)

    async def refresh(self, lanes: Iterable[Lane]) -> None:
        """Reads for a second at most. The next call goes on from there."""
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(_PATIENCE_SECONDS):
                for lane in lanes:
                    if lane.dead.held and lane.has_parked:
                        with contextlib.suppress(NatsAway, UnknownFormat):
                            await self._scan(lane)

    async def _scan(self, lane: Lane) -> None:
        if not (scan := self._scans.get(lane)) or scan.epoch != lane.dead.epoch:
            scan = self._scans[lane] = _Scan(lane.dead.epoch)
        last = lane.dead.info.state.last_seq if lane.dead.info else 0
        if scan.seq >= last:
            return
        if not self.count(lane).rows:
            scan.parked = ()
        async with contextlib.aclosing(lane.dead.read(scan.seq, last)) as chunks:
            async for stored in chunks:
                if stored.chunk.header.causes[0].reason == Reason.PARKED:
                    scan.since = scan.since if scan.parked else stored.chunk.header.at
                    scan.parked = ranges.union(scan.parked, rows_of(stored))
                scan.seq = max(scan.seq, stored.last)
