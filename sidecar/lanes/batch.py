"""A range of chunks as statements, and a statement as pieces. Pure.

The same chunks must always give the same statements and tokens, in every release: intents rely on it.
"""

import bisect
import functools
import hashlib
import itertools
import math
from array import array
from collections import Counter
from collections.abc import Iterator
from typing import NamedTuple

import msgspec

from sidecar import ranges
from sidecar.formats.compression import compress
from sidecar.formats.registry import get_format
from sidecar.lanes.chunk import Chunk, Entry, Header, Stored
from sidecar.lanes.records import Intent
from sidecar.model import Reason, RowSender
from sidecar.ranges import Ranges


class Doubt(NamedTuple):
    """What a dead letter must remember of an insert that may have been written."""

    token: str
    fingerprint: str

    def encode(self) -> str:
        return msgspec.json.encode(self).decode()

    @classmethod
    def decode(cls, text: str) -> "Doubt | None":
        return msgspec.json.decode(text, type=cls) if text else None


class Statement:
    """The chunks of a batch that share one insert."""

    def __init__(self, epoch: str, header: Header) -> None:
        self.epoch = epoch
        self.shape = header.shape
        self.format = get_format(header.shape.format, dict(header.shape.settings))
        self.rejected = header.rejected
        self.alone = header.alone
        self.renames = header.renames
        self.doubt = Doubt.decode(header.doubt)
        """Set if these rows were in doubt when they became a dead letter."""
        self.parts: list[Stored] = []
        self.rows = self.size = 0
        self.oldest = math.inf
        """When the first of its rows came in, which for a replayed one is long before its chunk."""
        self.row_sizes: list[array[int]] = []
        """Only for rows that were read out of binary bodies: for each part, the lengths of its rows."""
        self.recounted: dict[int, tuple[int, int]] = {}
        """For such a body that intake miscounted, by its first sequence: that count, and the true one."""
        self._digest = hashlib.sha256()

    def add(self, part: Stored) -> None:
        header = part.chunk.header
        self.parts.append(part)
        self.rows += header.rows
        self.size += header.size
        self.oldest = min(self.oldest, header.at, *(e.received_at for e in header.entries if header.replay))
        self._digest.update(b"%d " % part.number)
        self._digest.update(part.chunk.frame)

    def token(self, subset: Ranges | None = None) -> str:
        """The same for the same rows, and for no others."""
        whole = self._whole_token()
        return (
            whole
            if subset is None
            else f"{whole}-{hashlib.sha256(msgspec.json.encode(subset)).hexdigest()[:16]}"
        )

    def _whole_token(self) -> str:
        ours = f"{self.epoch}-{self.parts[0].first}-{self.parts[-1].last}-{self._digest.hexdigest()[:16]}"
        return self.doubt.token if self.doubt else self.shape.token or ours

    async def as_letters(self, chunk: Chunk, rows: Ranges) -> Chunk:
        """`chunk` holds these rows as dead letters. Returns it in the form in which they are to be kept."""
        return chunk

    def frames(self) -> bytes:
        """The whole body, without a row being decompressed."""
        header = [compress(self.shape.header)] if self.shape.header else []
        return b"".join(itertools.chain(header, (part.chunk.frame for part in self.parts)))


class Batch:
    def __init__(self, epoch: str, replayed: tuple[int, int]) -> None:
        self.statements: list[Statement] = []
        self.replayed = replayed
        self.keys: dict[str, float] = {}
        """Idempotency keys, with the times at which they came."""
        self.chunks = self.rows = self.size = self.stored_bytes = self.last = self.mark = 0
        self.oldest = float("inf")
        self.is_cut = False
        """It ends at a limit, and more is waiting."""
        self._epoch = epoch
        self._open: dict[object, Statement] = {}
        self._digest = hashlib.sha256(epoch.encode())

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()[:16]

    def next_statement(self, intent: Intent) -> Statement | None:
        count = len(self.statements)
        return self.statements[(intent.first + intent.done) % count] if intent.done < count else None

    def after(self, intent: Intent) -> Iterator[tuple[int, Statement]]:
        """The unfinished statements after the next, each with the `done` at which it has its turn."""
        count = len(self.statements)
        for turn in ranges.each(ranges.minus(ranges.span(intent.done + 1, count), intent.merged)):
            yield turn, self.statements[(intent.first + turn) % count]

    def add(self, part: Stored) -> None:
        header = part.chunk.header
        self.chunks += 1
        self.stored_bytes += part.stored_bytes
        self.last, self.mark = part.last, part.mark
        self._digest.update(b"%d %d " % (part.last, part.mark))
        if not (header.rows or header.size):
            return  # it only closes off a torn write
        if header.replay:
            if header.replay <= self.replayed:
                return  # staged twice, across a crash
            self.replayed = header.replay
        self.rows += header.rows
        self.size += header.size
        self.oldest = min(self.oldest, header.at)
        if header.key:
            self.keys[header.key] = header.at
        group = (
            (part.first, part.number) if header.alone or header.rejected else (header.shape, header.renames)
        )
        if group not in self._open:
            self._open[group] = Statement(self._epoch, header)
            self.statements.append(self._open[group])
        self._open[group].add(part)


class Pieces:
    """A statement taken apart. A piece is the least that can be inserted alone: mostly a row."""

    def __init__(self, statement: Statement, parts_held: int | None = None) -> None:
        """`parts_held` bounds how many parts stay decompressed, which suits reading the pieces in order."""
        self.statement = statement
        self.format = statement.format
        self.are_rows = self.format.has_records or bool(statement.row_sizes)
        self._data = functools.lru_cache(parts_held)(lambda number: statement.parts[number].chunk.data())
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

    def body(self, which: Ranges) -> bytes:
        return self.format.join(self.statement.shape.header, [self.data(which)])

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

    def place(self, piece: int) -> tuple[Stored, int]:
        """Its chunk, and how many rows of that come before it."""
        number = bisect.bisect_right(self._starts, piece) - 1
        return self.statement.parts[number], self.rows(ranges.span(self._starts[number], piece))

    def places(self, which: Ranges) -> Iterator[tuple[Stored, range]]:
        """The chunks of these pieces, each with their places in it."""
        return ((self.statement.parts[number], range(a, b)) for number, a, b in self._by_part(which))

    def _by_part(self, which: Ranges) -> Iterator[tuple[int, int, int]]:
        for start, stop in which:
            part = bisect.bisect_right(self._starts, start) - 1
            while start < stop:
                end = min(stop, self._starts[part + 1])
                yield part, start - self._starts[part], end - self._starts[part]
                start, part = end, part + 1
