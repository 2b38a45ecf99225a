"""`drop_oldest`: the only code that deletes dead letters with no order. It never takes parked rows."""

import bisect
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import structlog

from sidecar import ranges
from sidecar.deadletters.positions import letters_in, rows_of
from sidecar.deadletters.stream import DeadLetterStream
from sidecar.limiter import share
from sidecar.metrics import Metrics
from sidecar.model import Reason
from sidecar.ranges import Ranges

log = structlog.get_logger()

_IDS_A_LINE = 100


@dataclass
class Drop:
    """The oldest chunks of one lane, chosen but not yet dropped."""

    stream: DeadLetterStream
    epoch: str
    chunks: dict[int, Ranges] = field(default_factory=dict)
    """By first sequence: the rows that would go."""
    freed: int = 0

    @property
    def rows(self) -> int:
        return sum(map(ranges.count, self.chunks.values()))


def level(sizes: Mapping[str, int], droppable: Collection[str], budget: int) -> int:
    """The most that each droppable lane may keep, if all are to be within their share of `budget`."""

    def is_too_high(cap: int) -> bool:
        after = [min(size, cap) if lane in droppable else size for lane, size in sizes.items()]
        largest = max((min(sizes[lane], cap) for lane in droppable), default=0)
        return largest > share(budget * 9 // 10, sum(after) - largest)

    return bisect.bisect_left(range(1, max(sizes.values(), default=0) + 1), True, key=is_too_high)


async def choose(stream: DeadLetterStream, size: int) -> Drop:
    """Enough of the oldest to free `size` bytes, or all that may be dropped."""
    state = await stream.state()
    drop = Drop(stream, state.epoch)
    async with stream.chunks(0) as chunks:
        async for stored in chunks:
            if drop.freed >= size:
                break
            # Letters that are already resolved or in the store free their room, and nothing is lost.
            rows = ranges.minus(rows_of(stored), state.gone) if stored.first > state.store.seq else ()
            if not rows or stored.chunk.header.causes[0].reason != Reason.PARKED:
                drop.freed += stored.stored_bytes
                if rows:
                    drop.chunks[stored.first] = rows
    return drop


async def carry_out(drop: Drop, metrics: Metrics, observers: Collection[str]) -> int:
    """Returns the rows that went: fewer than were chosen if some have left by another way since."""
    stream, lane, dropped = drop.stream, drop.stream.lane, 0
    if not drop.chunks or (await stream.state()).epoch != drop.epoch:
        return 0
    last = max(drop.chunks)
    async with stream.chunks(min(drop.chunks) - 1) as chunks:
        async for stored in chunks:
            if stored.first > last:
                break
            chosen = ranges.minus(drop.chunks.get(stored.first, ()), lane.letters.value.gone)
            letters = list(letters_in(lane.key, drop.epoch, stored, ranges.minus(rows_of(stored), chosen)))
            if not letters or await stream.mark_gone(letters, for_room=True):  # the store has them by now
                continue
            dropped += ranges.count(chosen)
            metrics.rows_dropped.labels(*lane.labels).inc(ranges.count(chosen))
            for start in range(0, len(letters), _IDS_A_LINE):
                ids = [letter.id for letter in letters[start : start + _IDS_A_LINE]]
                where = {"tenant": lane.key.tenant, "table": str(lane.key.table)}
                log.warning("drop_oldest deleted dead letters", **where, letters=len(ids), ids=ids)
    await stream.tidy(observers)
    return dropped
