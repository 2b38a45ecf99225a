"""A dead letter's position, and the letters in a stored chunk. Pure."""

from collections.abc import Iterator
from typing import NamedTuple, Self

from sidecar import ranges
from sidecar.lanes.chunk import Stored
from sidecar.model import DeadLetter, LaneKey, Selection
from sidecar.ranges import Ranges

_END = 16**12 - 1


class Position(NamedTuple):
    """As text it has a fixed width, so that a store can order by it."""

    epoch: str
    seq: int = 0
    ordinal: int = 0

    @classmethod
    def parse(cls, text: str) -> Self:
        epoch, seq, ordinal = text.split("-")
        return cls(epoch, int(seq, 16), int(ordinal, 16))

    def __str__(self) -> str:
        return f"{self.epoch}-{self.seq:012x}-{self.ordinal:012x}"


def start_of(epoch: str) -> str:
    """Sorts before the position of every letter of this epoch."""
    return str(Position(epoch))


def end_of(epoch: str, seq: int = _END) -> str:
    """Sorts after the position of every letter of this epoch, or of those up to `seq`."""
    return str(Position(epoch, seq, _END))


def rows_of(stored: Stored) -> Ranges:
    header = stored.chunk.header
    return ranges.span(header.ordinal, header.ordinal + header.rows)


def letters_in(key: LaneKey, epoch: str, stored: Stored, skip: Ranges) -> Iterator[DeadLetter]:
    header = stored.chunk.header
    left = ranges.minus(rows_of(stored), skip)
    if not left:
        return
    data, table, prefix = stored.chunk.data(), str(key.table), str(Position(epoch, stored.first))[:-12]
    wanted = None if left == rows_of(stored) else set(ranges.each(left))
    offset, ordinal = 0, header.ordinal
    for entry in header.entries:
        if wanted is None or ordinal in wanted:
            cause = header.causes[entry.cause]
            yield DeadLetter(
                id=entry.id,
                position=f"{prefix}{ordinal:012x}",
                tenant=key.tenant,
                table=table,
                reason=cause.reason,
                code=cause.code,
                error=cause.error,
                received_at=entry.received_at,
                failed_at=header.at,
                sidecar=entry.origin,
                shape=header.shape,
                payload=data[offset : offset + entry.size],
                rows=entry.rows,
                doubt=header.doubt,
                sender=entry.sender,
            )
        offset += entry.size
        ordinal += entry.rows


def may_match(stored: Stored, selection: Selection) -> bool:
    """False if the chunk's header already rules out all its letters."""
    header = stored.chunk.header
    return (
        any(selection.reason in (None, c.reason) and selection.code in (None, c.code) for c in header.causes)
        and (selection.since is None or header.at >= selection.since)
        and (selection.until is None or header.at < selection.until)
        and (selection.ids is None or any(entry.id in selection.ids for entry in header.entries))
    )
