"""A range of chunks as statements. Pure.

The same chunks must always give the same statements and tokens, in every release: intents rely on it.
"""

import hashlib
import math
from array import array
from collections.abc import Awaitable, Callable, Iterable, Iterator, Mapping
from typing import Self

import msgspec

from sidecar import ranges
from sidecar.deadletters.replay import replay_chunks
from sidecar.formats.compression import compress
from sidecar.formats.registry import get_format
from sidecar.lanes.chunk import Cause, Chunk, Header, Request, Stored
from sidecar.lanes.records import Doubt, Intent, Replay, Verdict
from sidecar.lanes.transitions import BatchEnd
from sidecar.model import DeadLetter, Selection
from sidecar.ranges import Ranges


def verdicts_of(causes: Mapping[int, Cause]) -> list[Verdict]:
    """Gathers the rows that share a cause."""
    rows_by_cause: dict[Cause, list[int]] = {}
    for row, cause in sorted(causes.items(), key=lambda item: item[0]):
        rows_by_cause.setdefault(cause, []).append(row)
    return [Verdict(ranges.of(rows), cause) for cause, rows in rows_by_cause.items()]


def verdicts_within(verdicts: Iterable[Verdict], rows: Ranges) -> tuple[Verdict, ...]:
    narrowed = (Verdict(ranges.common(verdict.rows, rows), verdict.cause) for verdict in verdicts)
    return tuple(verdict for verdict in narrowed if verdict.rows)


def group_of(part: Stored) -> object:
    """Equal for the chunks that can share a statement."""
    header = part.chunk.header
    if header.alone or header.rejected:
        return part.first, part.number
    return header.shape, header.renames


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
        self.given_token = self.doubt.token if self.doubt else self.shape.token
        """If set, it stands for the whole statement in place of a token that is made of the content."""
        self.parts: list[Stored] = []
        self.requests: list[tuple[float, Request]] = []
        """Those of all its parts, each with the time at which it came."""
        self.retries: set[int] = set()
        """The places in `requests` of those whose idempotency key has been used before."""
        self.rows = self.size = 0
        self.oldest = math.inf
        """When the first of its rows came in, which for a replayed one is long before its chunk."""
        self.row_sizes: list[array[int]] = []
        """Only for rows that were read out of binary bodies: for each part, the lengths of its rows."""
        self.recounted: dict[int, tuple[int, int]] = {}
        """For such a body that intake miscounted, by its first sequence: that count, and the true one."""
        self.to_json: Callable[[Chunk], Awaitable[Chunk]] | None = None
        """For binary rows whose columns are certain: makes their dead letters readable."""
        self._digest = hashlib.sha256()

    @classmethod
    def of_letter(cls, letter: DeadLetter) -> Self:
        """The statement that a replay of this letter alone would make."""
        (chunk,) = replay_chunks([letter], 0, Replay(Selection(tenant=letter.tenant), letter.rows))
        statement = cls("", chunk.header)
        statement.add(Stored(0, 0, 0, chunk, 0, 0))
        return statement

    def add(self, part: Stored) -> None:
        header = part.chunk.header
        self.parts.append(part)
        self.requests += ((header.at, request) for request in header.all_requests)
        self.rows += header.rows
        self.size += header.size
        self.oldest = min(self.oldest, header.at, *(e.received_at for e in header.entries if header.replay))
        self._digest.update(b"%d " % part.number)
        self._digest.update(part.chunk.frame)

    def token(self, subset: Ranges | None = None) -> str:
        """The same for the same rows, and for no others."""
        ours = f"{self.epoch}-{self.parts[0].first}-{self.parts[-1].last}-{self._digest.hexdigest()[:16]}"
        whole = self.given_token or ours
        if subset is None:
            return whole
        return f"{whole}-{hashlib.sha256(msgspec.json.encode(subset)).hexdigest()[:16]}"

    @property
    def has_bodies(self) -> bool:
        """Whether it holds binary bodies or blocks, which only ClickHouse can take apart."""
        return self.format.is_binary and not (self.format.has_records or self.row_sizes)

    def invalid_rows(self) -> list[Verdict]:
        """The rows that were found invalid before delivery, and so are never sent."""
        if not self.rejected:
            return []
        header = self.parts[0].chunk.header
        return verdicts_of({row: header.causes[entry.cause] for row, entry in enumerate(header.entries)})

    async def as_letters(self, chunk: Chunk, rows: Ranges) -> Chunk:
        """`chunk` holds these rows as dead letters. Returns it in the form in which they are to be kept."""
        return await self.to_json(chunk) if self.to_json else chunk

    def frames(self) -> list[bytes]:
        """The whole body, without a row being decompressed."""
        header = [compress(self.shape.header)] if self.shape.header else []
        return header + [part.chunk.frame for part in self.parts]


class Batch:
    def __init__(self, epoch: str, replayed: tuple[int, int]) -> None:
        self.parts: list[Stored] = []
        """The chunks that have rows, in the order in which they were stored."""
        self.statements: list[Statement] = []
        self.replayed = replayed
        self.keyed: list[tuple[Statement, int]] = []
        """In the order in which they came, the requests with an idempotency key: where each one is."""
        self.keys: dict[bytes, float] = {}
        """The keys of those that are no retry, with the times at which they came."""
        self.chunks = self.requests = self.rows = self.size = self.stored_bytes = self.last = self.mark = 0
        self.oldest = float("inf")
        self.is_cut = False
        """It ends at a limit, and more is waiting."""
        self._epoch = epoch
        self._open: dict[object, Statement] = {}
        self._last_inserted: Statement | None = None
        self._digest = hashlib.sha256(epoch.encode())

    @property
    def digest(self) -> str:
        return self._digest.hexdigest()[:16]

    @property
    def end(self) -> BatchEnd:
        return BatchEnd(self.last, self.mark, self.rows, self.replayed)

    def new_intent(self, in_order: Ranges = ()) -> Intent:
        return Intent(self.last, self.digest, self.stored_bytes, in_order=in_order)

    def regroup(self, in_order: Ranges) -> None:
        """Forms the statements anew, so that the chunks with these places in `parts` overtake no other."""
        self.statements, self.keyed, self._open = [], [], {}
        numbers = set(ranges.each(in_order))
        for number, part in enumerate(self.parts):
            self._place(part, may_overtake=number not in numbers)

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
        self.requests += len(header.requests)
        self.parts.append(part)
        self._place(part, may_overtake=True)

    def _place(self, part: Stored, *, may_overtake: bool) -> None:
        header, group = part.chunk.header, group_of(part)
        statement = self._open.get(group)
        if not statement or not (may_overtake or statement is self._last_inserted):
            statement = self._open[group] = Statement(self._epoch, header)
            self.statements.append(statement)
            if not header.rejected:
                self._last_inserted = statement
        places = enumerate(header.all_requests, len(statement.requests))
        self.keyed += ((statement, place) for place, request in places if request.key)
        statement.add(part)
