"""A statement taken apart into its rows, with where each came from. Pure."""

import bisect
import functools
import itertools
from array import array
from collections import Counter
from collections.abc import Iterator

from sidecar import ranges
from sidecar.clickhouse.clock import Times, runs_of
from sidecar.delivery.batch import Statement
from sidecar.lanes.chunk import Entry, Stored
from sidecar.lanes.records import Repeats
from sidecar.model import Reason, RowSender
from sidecar.ranges import Ranges

_CHUNKS_HELD = 2
"""How many chunks stay decompressed. Pieces are mostly read in order, so more would save little."""


class Pieces:
    """A statement taken apart. A piece is the least that can be inserted alone: mostly a row."""

    def __init__(self, statement: Statement) -> None:
        self.statement = statement
        self.format = statement.format
        self.are_rows = self.format.has_records or bool(statement.row_sizes)
        self._data = functools.lru_cache(_CHUNKS_HELD)(lambda number: statement.parts[number].chunk.data())
        self._offsets: list[array[int]] = []
        self._starts = [0]
        """The number of each part's first piece."""
        self._counts: list[int] = []
        for number, part in enumerate(statement.parts):
            header, data = part.chunk.header, self._data(number)
            if header.rejected:
                sizes: Iterator[int] = (entry.size for entry in header.entries)
            elif statement.row_sizes:
                sizes = iter(statement.row_sizes[number])
            else:
                sizes = self.format.sizes(data)
                if not self.format.has_records:
                    pieces = self.format.split(data)
                    self._counts += [header.rows] if len(pieces) == 1 else map(self.format.count, pieces)
            self._offsets.append(array("I", itertools.accumulate(sizes, initial=0)))
            self._starts.append(self._starts[-1] + len(self._offsets[-1]) - 1)
        self.all = ranges.span(0, self._starts[-1])

    def data(self, which: Ranges) -> bytes:
        cuts = (self._data(p)[self._offsets[p][a] : self._offsets[p][b]] for p, a, b in self._by_part(which))
        return b"".join(cuts)

    def records(self, which: Ranges) -> Iterator[bytes]:
        """The bytes of each of these pieces."""
        for part, start, stop in self._by_part(which):
            data = self._data(part)
            yield from (data[a:b] for a, b in itertools.pairwise(self._offsets[part][start : stop + 1]))

    def body(self, which: Ranges) -> bytes:
        return self.statement.shape.header + self.data(which)

    def rows(self, which: Ranges) -> int:
        return sum(sum(self._counts[a:b]) for a, b in which) if self._counts else ranges.count(which)

    def size(self, which: Ranges) -> int:
        return sum(self._offsets[p][b] - self._offsets[p][a] for p, a, b in self._by_part(which))

    def token(self, which: Ranges) -> str:
        return self.statement.token(None if which == self.all else which)

    def entries(self, which: Ranges, cause: int) -> Iterator[Entry]:
        """These pieces as dead letters. A piece that has been one before keeps its id."""
        for number, start, stop in self._by_part(which):
            part, offsets = self.statement.parts[number], self._offsets[number]
            header, base = part.chunk.header, self._starts[number]
            ends = list(itertools.accumulate(size for size, _ in header.senders))
            one_each = len(header.entries) == len(offsets) - 1
            for index in range(start, stop):
                size, rows = (
                    offsets[index + 1] - offsets[index],
                    self._counts[base + index] if self._counts else 1,
                )
                if header.replay or self.statement.row_sizes:
                    old = header.entries[index if one_each else 0]
                    name = old.id if one_each else f"{old.id}.{index}"
                    yield Entry(name, size, rows, old.received_at, old.origin, cause, old.sender)
                else:
                    name = f"{self.statement.epoch}-{part.first}-{part.number}-{index}"
                    sender = header.senders[bisect.bisect(ends, offsets[index])][1] if ends else RowSender()
                    yield Entry(name, size, rows, header.at, header.origin, cause, sender)

    def origins(self) -> Iterator[tuple[tuple[int, int], float, str]]:
        """Runs of pieces, each with when it came in and, if it is replayed, why it was a dead letter."""
        for number, part in enumerate(self.statement.parts):
            header, (start, stop) = part.chunk.header, self._starts[number : number + 2]
            if not (header.replay or self.statement.row_sizes):
                yield (start, stop), header.at, ""
                continue
            # A letter can hold several pieces, so they are matched by their bytes.
            offsets, end = self._offsets[number], 0
            for entry in header.entries:
                first, end = bisect.bisect_left(offsets, end), end + entry.size
                reason = header.causes[entry.cause].reason if header.causes else Reason.BAD_ROW
                yield (start + first, start + bisect.bisect_left(offsets, end)), entry.received_at, reason

    def times(self, which: Ranges) -> Times:
        """When the rows of these pieces were accepted, numbered as in a body of only those."""
        return runs_of(self.accepted(which))

    def accepted(self, which: Ranges) -> Iterator[tuple[int, float]]:
        """Runs of the rows of these pieces: how many each has, and when they came in."""
        stops, times = self._origin_stops
        for start, stop in which:
            while start < stop:
                place = bisect.bisect_right(stops, start)
                end = min(stop, stops[place])
                yield self.rows(ranges.span(start, end)), times[place]
                start = end

    @functools.cached_property
    def _origin_stops(self) -> tuple[list[int], list[float]]:
        origins = list(self.origins())
        return [stop for (_, stop), _, _ in origins], [at for _, at, _ in origins]

    @functools.cached_property
    def requests(self) -> list[tuple[int, int]]:
        """The pieces of each of `statement.requests`, as a start and a stop."""
        spans: list[tuple[int, int]] = []
        for number, part in enumerate(self.statement.parts):
            offsets, base = self._offsets[number], self._starts[number]
            ends = itertools.accumulate((each.size for each in part.chunk.header.all_requests), initial=0)
            spans += itertools.pairwise(base + bisect.bisect_left(offsets, end) for end in ends)
        return spans

    @property
    def replayed(self) -> Ranges:
        parts = zip(self.statement.parts, itertools.pairwise(self._starts), strict=True)
        return ranges.union(span for part, span in parts if part.chunk.header.replay)

    def rows_by_job(self, which: Ranges) -> Counter[str]:
        """How many rows of these pieces each replay brought."""
        found: Counter[str] = Counter()
        for number, start, stop in self._by_part(which):
            if job := self.statement.parts[number].chunk.header.job:
                found[job] += self.rows(
                    ranges.span(self._starts[number] + start, self._starts[number] + stop)
                )
        return found

    def awaited(self, which: Ranges) -> dict[int, Ranges]:
        """By the first sequence of each awaited chunk: which of its rows these pieces are."""
        found: dict[int, Ranges] = {}
        for number, start, stop in self._by_part(which):
            part, base = self.statement.parts[number], self._starts[number]
            if part.chunk.header.awaited:
                a, b = (
                    self.rows(ranges.span(base, base + n)) + part.chunk.header.ordinal for n in (start, stop)
                )
                found[part.first] = (*found.get(part.first, ()), (a, b))
        return found

    def repeats(self, which: Ranges, now: float) -> list[Repeats]:
        """These dropped pieces by awaited request. A retry under a key is left out: its first try counts."""
        if not any(part.chunk.header.awaited for part in self.statement.parts):
            return []
        dropped, found = set(ranges.each(which)), []
        for place, (start, stop) in enumerate(self.requests):
            own = ranges.of(dropped.intersection(range(start, stop)))
            if own and place not in self.statement.retries:
                for seq, [(row, _)] in self.awaited(ranges.span(start, start + 1)).items():
                    found.append(Repeats(seq, row, self.rows(own), now))
        return found

    def place(self, piece: int) -> tuple[Stored, int]:
        """Its chunk, and how many rows of that come before it."""
        number = bisect.bisect_right(self._starts, piece) - 1
        return self.statement.parts[number], self.rows(ranges.span(self._starts[number], piece))

    def _by_part(self, which: Ranges) -> Iterator[tuple[int, int, int]]:
        for start, stop in which:
            part = bisect.bisect_right(self._starts, start) - 1
            while start < stop:
                end = min(stop, self._starts[part + 1])
                yield part, start - self._starts[part], end - self._starts[part]
                start, part = end, part + 1
