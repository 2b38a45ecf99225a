"""Notices rows that NATS has lost, looks for them on every replica, and counts those that are gone.

A lane's sequences have no holes, so a missing one is a loss. A message that is gone no longer says how many
rows it had, and a stream that has lost its end looks whole. So waiting rows are counted beforehand, in a
checkpoint.
"""

import contextlib
import time
from typing import NamedTuple

from sidecar import ranges
from sidecar.lanes.lane import Lane
from sidecar.lanes.records import BacklogCheckpoint, Cursor
from sidecar.ranges import Ranges

DELETED = "its stream in NATS was deleted"
CUT = "its stream in NATS was cut short, as by a power loss"
HOLES = "NATS's disk was damaged, or messages were deleted by hand"
_CHECKPOINT_SECONDS = 2
"""Rows that are delivered sooner than this are not worth a checkpoint."""


class Damage(NamedTuple):
    """What an audit has found, and where delivery goes on."""

    cause: str
    epoch: str
    seq: int
    rows: int = 0
    """Known to be gone."""
    uncounted: int | None = None
    """Messages that are gone and whose rows are not among `rows`; None if not even that is known."""
    gaps: Ranges = ()
    keeps_intent: bool = False

    def __str__(self) -> str:
        if self.uncounted == 0:
            return f"rows were lost, {self.rows:,} in all: {self.cause}"
        if self.uncounted:
            counted = f"{self.rows:,} counted, and " if self.rows else ""
            return f"rows were lost, {counted}those of up to {self.uncounted:,} writes: {self.cause}"
        if self.rows:
            return f"rows were lost, at least {self.rows:,}: {self.cause}"
        return f"rows may have been lost, and how many is not known: {self.cause}"


def needs_checkpoint(lane: Lane) -> bool:
    """Whether rows have waited for a while that the last checkpoint does not count, by what was last seen."""
    info, checkpoint = lane.rows.info, lane.checkpoint.value
    counted = checkpoint.through if checkpoint.covers(lane.cursor.value) else 0
    return info is not None and info.oldest_seconds > _CHECKPOINT_SECONDS and info.state.last_seq != counted


async def write_checkpoint(lane: Lane) -> None:
    """Records how many rows wait and where they end, unless the stream may be damaged already."""
    stream, cursor, (old, revision) = lane.rows, lane.cursor.value, await lane.checkpoint.read()
    if not (info := await stream.info_with_counts()) or info.config["metadata"]["epoch"] != cursor.epoch:
        return
    state = info.state
    if not (
        state.first_seq == cursor.seq + 1  # or the last batch is not purged yet
        and 0 < state.messages == state.last_seq - cursor.seq == sum(state.subjects.values())
        and not cursor.gaps
        and (mark := await stream.mark(state.last_seq)) is not None
    ):
        return
    if not old.covers(cursor) or await stream.mark(old.through) == old.mark:
        total = cursor.passed + state.rows
        checkpoint = BacklogCheckpoint(
            lane.key, cursor.epoch, cursor.lost.events, state.last_seq, mark, total, time.time()
        )
        await lane.checkpoint.write(checkpoint, revision)


async def is_overwritten(lane: Lane, cursor: Cursor) -> bool:
    """Whether the stream has given a sequence that we know to another message."""
    checkpoint = lane.checkpoint.value
    return await _is_overwritten_behind(lane, cursor) or (
        checkpoint.covers(cursor) and await lane.rows.mark(checkpoint.through) not in (None, checkpoint.mark)
    )


async def _is_overwritten_behind(lane: Lane, cursor: Cursor) -> bool:
    info = lane.rows.info
    unpurged = info and info.state.messages and info.state.first_seq <= cursor.seq
    return bool(unpurged) and await lane.rows.mark(cursor.seq) not in (None, cursor.mark)


async def audit(lane: Lane, cursor: Cursor) -> Damage | None:
    """Reads the whole backlog. The caller must know that `cursor` is current.

    Raises `NatsAway` while a replica that may have what is missing cannot be asked.
    """
    stream, checkpoint = lane.rows, await lane.checkpoint.load()
    expected = max(0, checkpoint.total - cursor.passed) if checkpoint.covers(cursor) else 0
    await stream.refresh()
    await stream.check_leader()
    if not stream.info or stream.epoch != cursor.epoch:
        return Damage(DELETED, stream.epoch, stream.origin, expected)
    known = lane.known_end(cursor)
    while stream.info.state.last_seq < known and await stream.find_replica(
        stream.info.state.last_seq + 1, known + 1
    ):
        await stream.refresh()
    state = stream.info.state
    if state.last_seq < cursor.seq or await _is_overwritten_behind(lane, cursor):
        return Damage(CUT, cursor.epoch, max(0, state.first_seq - 1), expected)
    is_cut = state.last_seq < known or await is_overwritten(lane, cursor)

    gaps: Ranges = ()

    async def on_gap(start: int, stop: int) -> bool:
        nonlocal gaps
        if new := ranges.minus(ranges.span(start, stop), cursor.gaps):
            if await stream.find_replica(new[0][0], new[-1][1]):
                return True
            gaps = ranges.union(gaps, new)
        return False

    found = 0
    async with contextlib.aclosing(stream.read(cursor.seq, state.last_seq, on_gap=on_gap)) as chunks:
        async for stored in chunks:
            # After a cut, newer rows may have taken the sequences of those in the checkpoint.
            if stored.last <= checkpoint.through and not (is_cut and stored.chunk.header.at > checkpoint.at):
                found += stored.chunk.header.rows
    if not (gaps or is_cut):
        return None
    checkpointed = ranges.span(0, checkpoint.through + 1 if expected else 0)
    intent_end = cursor.intent.last if cursor.intent else 0
    return Damage(
        CUT if is_cut else HOLES,
        cursor.epoch,
        cursor.seq,
        rows=max(0, expected - found),
        uncounted=None if is_cut else ranges.count(ranges.minus(gaps, checkpointed)),
        gaps=gaps,
        keeps_intent=state.last_seq >= intent_end and not ranges.within(gaps, 0, intent_end + 1),
    )
