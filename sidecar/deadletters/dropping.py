"""`drop_oldest`: the only code that deletes dead letters with no order. It never takes parked rows."""

import bisect
import itertools
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field

import structlog
from msgspec.structs import replace

from sidecar import ranges
from sidecar.deadletters.positions import letters_in, rows_of
from sidecar.deadletters.stream import DeadLetterStream, with_gone
from sidecar.lanes.records import HandoverCursor, Letters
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
    stream, key = drop.stream, drop.stream.lane.key
    going: dict[int, Ranges] = {}

    def mark(state: Letters) -> Letters:
        going.clear()
        if state.epoch == drop.epoch:
            here = {
                seq: ranges.minus(rows, state.gone)
                for seq, rows in drop.chunks.items()
                if seq > state.store.seq
            }
            going.update({seq: rows for seq, rows in here.items() if rows})
        state = with_gone(state, itertools.chain(*going.values()), going)

        # A failing plugin would keep these letters in NATS, so its hand-over starts again without them.
        def reopened(cursor: HandoverCursor) -> HandoverCursor:
            touched = any(cursor.seq < seq <= cursor.through for seq in going)
            return HandoverCursor(cursor.seq, cursor.ordinal) if touched else cursor

        return replace(
            state, store=reopened(state.store), observers={n: reopened(c) for n, c in state.observers.items()}
        )

    if not drop.chunks:
        return 0
    # The ids for the log are read first, since any sidecar may delete a letter once it is marked.
    ids: dict[int, list[str]] = {}
    async with stream.chunks(min(drop.chunks) - 1) as chunks:
        async for stored in chunks:
            if stored.first in drop.chunks:
                skip = ranges.minus(rows_of(stored), drop.chunks[stored.first])
                ids[stored.first] = [letter.id for letter in letters_in(key, drop.epoch, stored, skip)]
            if stored.first >= max(drop.chunks):
                break
    await stream.change(mark)
    rows = sum(map(ranges.count, going.values()))
    metrics.rows_dropped.labels(*stream.lane.labels).inc(rows)
    names = [name for seq in going for name in ids.get(seq, ())]
    for start in range(0, len(names), _IDS_A_LINE):
        some = names[start : start + _IDS_A_LINE]
        log.warning(
            "drop_oldest deleted dead letters",
            tenant=key.tenant,
            table=str(key.table),
            letters=len(some),
            ids=some,
        )
    await stream.tidy(observers)
    return rows
