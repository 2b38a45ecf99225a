"""Turns bodies in binary formats into a statement of single rows, to merge them or to find a bad row.

ClickHouse parses each body apart from the others, so a broken one cannot change how another is read. The rows
are not stored. The intent records which bodies they came from, and after a crash those are read again.
"""

import functools
import hashlib
import itertools
import time
from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from sidecar import ranges
from sidecar.batching import in_groups
from sidecar.clickhouse import codes
from sidecar.clickhouse.changes import Change
from sidecar.clickhouse.clock import runs_of
from sidecar.clickhouse.conversion import MAX_BYTES, Converted, Converter
from sidecar.clickhouse.describe import Caveat, Isolation
from sidecar.clickhouse.inserts import Inserter
from sidecar.delivery import bisection, schema_changes
from sidecar.delivery.batch import Batch, Statement
from sidecar.delivery.errors import Stuck
from sidecar.delivery.pieces import Pieces
from sidecar.delivery.repeats import as_request
from sidecar.delivery.rows import Target
from sidecar.formats.binary import Binary
from sidecar.formats.compression import compress
from sidecar.formats.row_binary import is_walked
from sidecar.lanes.chunk import Cause, Chunk, Header
from sidecar.lanes.records import Conversion, Intent, Search, Verdict
from sidecar.limiter import Limiter
from sidecar.model import ClickHouseError, Column, Failure, Kind, LaneKey
from sidecar.ranges import Ranges
from sidecar.settings.types import TableSettings
from sidecar.tasks import offload

MAX_BODY = 16 << 20
"""Reading a body takes several times its size in memory, since it goes into the text of a query."""
MAX_MERGED_BODY = 1 << 20
MAX_MERGED_BODY_ROWS = 10_000
"""A body with more bytes or rows is a good batch already, and goes as it is."""
MAX_MERGED_BYTES = 8 << 20
MAX_BODIES = 1000

_BODIES_A_QUERY = 50
"""Beyond this, ClickHouse takes longer for each body than it saves on queries."""
_STATEMENTS_SEEN = 8 * MAX_BODIES
_USUAL_GROWTH = 4
"""Rows take about so many times the size of the body that they are read from. The truth is counted later."""
_NO_GRANT_SECONDS = 60
_NO_GRANT = Caveat(
    "bodies in binary formats are not merged, and one bad row costs its whole body",
    "GRANT CREATE TEMPORARY TABLE ON *.* to the login that delivers",
)


class RowStatement(Statement):
    """The rows of converted bodies. Its dead letters are JSON wherever that holds their values exactly."""

    def __init__(self, epoch: str, converter: Converter, conversion: Conversion, *, alone: bool) -> None:
        super().__init__(epoch, Header(shape=converter.binary, rows=0, size=0, at=0, alone=alone))
        self.conversion = conversion
        """What the intent must record, so that the same rows can be read again."""
        self.unparsed: Ranges = ()
        """Rows that ClickHouse could not read as the table's types. They are JSON already."""
        self.to_json = functools.partial(_as_json, converter)
        self._converter = converter

    @property
    def uncounted(self) -> int:
        """How many more rows the bodies held than intake had counted."""
        return sum(max(0, real - counted) for counted, real in self.recounted.values())

    def invalid_rows(self) -> list[Verdict]:
        return [Verdict(self.unparsed, self.conversion.cause)] if self.unparsed else []

    async def as_letters(self, chunk: Chunk, rows: Ranges) -> Chunk:
        if ranges.common(rows, self.unparsed):
            return Chunk(replace(chunk.header, shape=self._converter.text), chunk.frame)
        return await super().as_letters(chunk, rows)


class _Body(NamedTuple):
    pieces: Pieces
    number: int

    @property
    def which(self) -> Ranges:
        return ranges.of([self.number])


class BodyReader:
    """Reads the bodies of one lane. `warn` is told when the login lacks the grant for that."""

    def __init__(
        self,
        memory: Limiter,
        table: LaneKey,
        warn: Callable[[Caveat], None],
        settings: Callable[[], TableSettings],
    ) -> None:
        self._memory = memory
        self._table = table
        self._warn = warn
        self._settings = settings
        self._denied_until = 0.0

    @property
    def _is_timed(self) -> bool:
        """Whether the defaults that a reading computes get the time at which their body was accepted."""
        return self._settings().default_time == "accepted"

    def make_readable(self, statement: Statement, target: Target) -> None:
        """Has the dead letters of RowBinary that intake has walked written as JSON, like those of bodies."""
        if not (statement.format.is_binary and statement.format.has_records):
            return
        shape, columns = statement.shape, target.definition.columns
        statement.to_json = None
        if not (statement.renames or schema_changes.may_concern(shape, statement.oldest, target.versions)):
            statement.to_json = lambda chunk: _as_json(
                Converter(target.inserter, shape, columns), chunk, is_timed=self._is_timed
            )

    async def merge(self, batch: Batch, intent: Intent, target: Target) -> RowStatement | None:
        """For an open statement that is not begun: its rows, and those of the later ones of its shape."""
        statement = batch.next_statement(intent)
        assert statement
        if intent.conversion or not _can_merge(statement) or target.definition.isolation is Isolation.INSERTS:
            return None
        columns = self._columns_for(statement, target)
        if not columns:
            return None
        others: dict[int, Statement] = {}
        size = statement.size
        for place, other in itertools.islice(batch.after(intent), _STATEMENTS_SEEN):
            if other.shape != statement.shape or other.retries:
                if target.keeps_order and not other.rejected:
                    break
                continue
            size += other.size
            is_full = size > MAX_MERGED_BYTES or len(others) + 1 == MAX_BODIES
            if is_full or not _can_merge(other) or self._columns_for(other, target) != columns:
                break  # and not `continue`, which would let the later ones overtake it
            others[place] = other
        if not others:
            return None
        plan = Conversion(columns, ranges.span(0, 1), ranges.of(others), Search(()))
        rows, _ = await self._read(plan, Pieces(statement), others, target.inserter)
        return rows if len(rows.parts) > 1 else None

    async def take_apart(
        self, pieces: Pieces, search: Search, target: Target, cause: Cause
    ) -> RowStatement | None:
        """The rows of as many of the attempt's first bodies as can be read. None if the first cannot."""
        columns = self._columns_for(pieces.statement, target)
        which = ranges.head(search.attempt, MAX_BODIES)
        while ranges.count(which) > 1 and pieces.size(which) > MAX_MERGED_BYTES:
            which = ranges.head(which, ranges.count(which) // 2)
        if not columns or pieces.size(which) > MAX_BODY:
            return None
        rows, failure = await self._read(
            Conversion(columns, which, (), search, cause), pieces, {}, target.inserter
        )
        if failure and failure.kind is Kind.SERVER:
            raise Stuck(failure)
        read = rows.conversion.pieces
        rows.conversion = replace(
            rows.conversion, rest=bisection.without(search, read), is_part=read != pieces.all
        )
        return rows if rows.rows else None

    async def resume(self, batch: Batch, intent: Intent, inserter: Inserter) -> RowStatement:
        """Reads the rows of the intent's conversion again."""
        plan, statement = intent.conversion, batch.next_statement(intent)
        assert plan and statement
        pieces = await offload(statement.size, Pieces, statement)
        others = dict(batch.after(intent))
        rows, failure = await self._read(plan, pieces, others, inserter, is_recorded=True)
        if failure or rows.rows != plan.rows:
            failure = failure or Failure(Kind.TABLE, 0, f"{rows.rows} rows, where it said {plan.rows} before")
            message = f"bodies that are partly delivered cannot be read again: {failure.message}"
            raise Stuck(replace(failure, message=message))
        return rows

    def _columns_for(self, statement: Statement, target: Target) -> tuple[Column, ...]:
        """The columns that its rows were sent for. Empty where `schema_changes` must judge bodies whole."""
        shape, versions = statement.shape, target.versions
        if statement.renames or time.monotonic() < self._denied_until:
            return ()
        if not schema_changes.may_concern(shape, statement.oldest, versions):
            return versions[-1].columns
        headers = [part.chunk.header for part in statement.parts]
        for version in versions[:-1]:
            if all(version.since <= h.at <= version.until and not h.replay for h in headers):
                change = Change(shape, version.columns, versions[-1].columns)
                return version.columns if change.fits_old and not change.gone else ()
        return ()

    async def _read(
        self,
        plan: Conversion,
        own: Pieces,
        others: Mapping[int, Statement],
        inserter: Inserter,
        *,
        is_recorded: bool = False,
    ) -> tuple[RowStatement, Failure | None]:
        """Stops at a body that cannot be read and, unless the plan is recorded already, at `MAX_BYTES`.

        The conversion of the result names the bodies that were read.
        """
        statement = own.statement
        converter = Converter(inserter, statement.shape, plan.columns)
        rows = RowStatement(statement.epoch, converter, plan, alone=statement.alone and not plan.merged)
        bodies = itertools.chain(
            (_Body(own, number) for number in ranges.each(plan.pieces)),
            (_Body(Pieces(others[place]), 0) for place in ranges.each(plan.merged)),
        )
        groups = in_groups(
            bodies, lambda body: body.pieces.size(body.which), MAX_MERGED_BODY, _BODIES_A_QUERY
        )
        failure = None
        tokens = hashlib.sha256()
        size = own.size(plan.pieces) + sum(others[place].size for place in ranges.each(plan.merged))
        async with self._memory.hold(self._table, min(MAX_BYTES, _USUAL_GROWTH * size)) as memory:
            try:
                for group in groups:
                    async for body, result in _convert(
                        converter, group, lenient=not plan.merged, is_timed=self._is_timed
                    ):
                        if is_recorded or rows.size < MAX_BYTES:
                            await offload(len(result.data), _add, rows, body, result)
                            memory.resize(max(memory.size, rows.size))
                            tokens.update(body.pieces.statement.token().encode())
                    if not is_recorded and rows.size >= MAX_BYTES:
                        break
            except ClickHouseError as error:
                failure = error.failure
        if failure and failure.code in codes.GRANT:
            self._denied_until = time.monotonic() + _NO_GRANT_SECONDS
            self._warn(_NO_GRANT)
        pieces = ranges.head(plan.pieces, len(rows.parts))
        merged = ranges.head(plan.merged, len(rows.parts) - ranges.count(pieces))
        rows.conversion = replace(plan, pieces=pieces, merged=merged, rows=rows.rows)
        # Made of the bodies' own tokens, since a default such as now() gives other rows at each reading.
        rows.given_token = own.token(pieces) + (f"-{tokens.hexdigest()[:16]}" if merged else "")
        return rows, failure


def _can_merge(statement: Statement) -> bool:
    is_small = statement.alone and statement.size <= MAX_MERGED_BODY
    if statement.given_token or not (is_small and isinstance(statement.format, Binary)):
        return False
    rows = statement.rows
    if rows == 1:  # intake does not believe a count that is far above the body's length
        rows = statement.format.stated_rows(statement.parts[0].chunk.data())
    return rows <= MAX_MERGED_BODY_ROWS


async def _convert(
    converter: Converter, group: Sequence[_Body], *, lenient: bool, is_timed: bool
) -> AsyncIterator[tuple[_Body, Converted]]:
    """Raises `ClickHouseError` at the first body that cannot be read."""
    data = [body.pieces.body(body.which) for body in group]
    times = [body.pieces.times(body.which) for body in group if is_timed]
    try:
        results = await converter.to_binary(data, times, lenient=lenient and len(group) == 1)
    except ClickHouseError as error:
        if len(group) == 1 or error.failure.kind is Kind.SERVER or error.failure.code in codes.GRANT:
            raise
        for half in (group[: len(group) // 2], group[len(group) // 2 :]):
            async for pair in _convert(converter, half, lenient=lenient, is_timed=is_timed):
                yield pair
        return
    for pair in zip(group, results, strict=True):
        yield pair


async def _as_json(converter: Converter, chunk: Chunk, *, is_timed: bool = False) -> Chunk:
    """Dead letters of binary rows as JSON, if that holds their values exactly. Else they stay as they are."""
    header, rows = chunk.header, chunk.data()
    if header.doubt or header.shape.token or len(header.entries) != header.rows:
        return chunk  # it must be sent again just as it is
    try:
        if is_walked(header.shape):
            times = [runs_of((1, entry.received_at) for entry in header.entries)] if is_timed else []
            (converted,) = await converter.to_binary([header.shape.header + rows], times)
            rows = bytes(converted.data)
        text = await converter.to_text(rows)
    except ClickHouseError as error:
        if error.failure.kind is Kind.SERVER:
            raise Stuck(error.failure) from None
        return chunk
    if not text or len(text.sizes) != header.rows:
        return chunk
    entries = [replace(entry, size=size) for entry, size in zip(header.entries, text.sizes, strict=True)]
    header = replace(header, shape=converter.text, size=len(text.data), entries=entries)
    return Chunk(header, compress(bytes(text.data)))


def _add(rows: RowStatement, body: _Body, converted: Converted) -> None:
    """The entry gives the rows the body's id, time and sender. `ordinal` is their place in its chunk."""
    part, offset = body.pieces.place(body.number)
    (entry,), old, count = body.pieces.entries(body.which, 0), part.chunk.header, len(converted.sizes)
    reason = next(why for (_, stop), _, why in body.pieces.origins() if body.number < stop)
    header = replace(
        old,
        rows=count,
        size=len(converted.data),
        ordinal=offset,
        key="",
        requests=[as_request(body.pieces, body.number, len(converted.data))],
        entries=[replace(entry, size=len(converted.data))],
        causes=[Cause(reason, 0, "")],
    )
    if count != entry.rows and not old.replay:
        rows.recounted[part.first] = entry.rows, count
    rows.unparsed = ranges.union(rows.unparsed, ranges.of(rows.rows + row for row in converted.unparsed))
    rows.row_sizes.append(converted.sizes)
    rows.add(part._replace(chunk=Chunk(header, compress(bytes(converted.data)))))
