"""Turns bodies in binary formats into a statement of single rows, to merge them or to find a bad row.

ClickHouse reads each body in a query of its own, so a broken one cannot change how another is read. The rows
are not stored. The intent records which bodies they came from, and after a crash those are read again.
"""

import asyncio
import hashlib
import itertools
import time
from typing import NamedTuple

from msgspec.structs import replace

from sidecar import ranges
from sidecar.clickhouse import codes
from sidecar.clickhouse.changes import Change
from sidecar.clickhouse.conversion import Converted, Converter
from sidecar.clickhouse.describe import Caveat, Isolation
from sidecar.delivery import bad_rows, schema_changes
from sidecar.delivery.context import LaneContext, Stuck
from sidecar.formats.compression import compress
from sidecar.lanes import transitions
from sidecar.lanes.batch import Batch, Pieces, Statement
from sidecar.lanes.chunk import Cause, Chunk, Header, Stored
from sidecar.lanes.records import Conversion, Search
from sidecar.model import ClickHouseError, Column, Failure, Kind
from sidecar.ranges import Ranges
from sidecar.tasks import offload

MAX_BYTES = 32 << 20
"""The most that the rows of one conversion may take, as RowBinary."""
MAX_BODY = 16 << 20
"""Reading a body takes several times its size in memory, since it goes into the text of a query."""
MAX_MERGED_BODY = 1 << 20
"""A larger body is worth an insert of its own."""
MAX_MERGED_BYTES = 8 << 20
MAX_BODIES = 1000

_QUERIES_AT_ONCE = 4
_STATEMENTS_SEEN = 8 * MAX_BODIES
_NO_GRANT_SECONDS = 60


class RowStatement(Statement):
    """The rows of converted bodies. Its dead letters are JSON wherever that holds their values exactly."""

    def __init__(self, epoch: str, converter: Converter, *, alone: bool) -> None:
        super().__init__(epoch, Header(shape=converter.binary, rows=0, size=0, at=0, alone=alone))
        self.source_token = ""
        """Made of the bodies' own tokens, since a default such as now() gives other rows at each reading."""
        self.unparsed: Ranges = ()
        """Rows that ClickHouse could not read as the table's types. They are JSON already."""
        self.sources: dict[tuple[int, int, int], tuple[Chunk, int]] = {}
        self._converter = converter

    def source(self, part: Stored) -> tuple[Chunk, int]:
        """The stored chunk that the rows of this part came from, and which of its blocks held them."""
        return self.sources[part.first, part.number, part.chunk.header.ordinal]

    def _whole_token(self) -> str:
        return self.source_token

    async def as_letters(self, chunk: Chunk, rows: Ranges) -> Chunk:
        header, shape = chunk.header, self._converter.text
        if ranges.common(rows, self.unparsed):
            return Chunk(replace(header, shape=shape), chunk.frame)
        if header.doubt or header.shape.token or len(header.entries) != header.rows:
            return chunk  # it must be sent again just as it is
        try:
            text = await self._converter.to_text(chunk.data(), MAX_BYTES)
        except ClickHouseError as error:
            if error.failure.kind is Kind.SERVER:
                raise Stuck(error.failure) from None
            return chunk
        if not text:
            return chunk
        entries = [replace(entry, size=size) for entry, size in zip(header.entries, text.sizes, strict=True)]
        header = replace(header, shape=shape, size=len(text.data), entries=entries)
        return Chunk(header, compress(bytes(text.data)))


class _Body(NamedTuple):
    pieces: Pieces
    number: int

    @property
    def which(self) -> Ranges:
        return ranges.of([self.number])


class BodyReader:
    """For the open statement of a batch. A method that returns rows has noted them in the intent."""

    def __init__(self, context: LaneContext, batch: Batch, statement: Statement) -> None:
        self._context, self._cursor = context, context.cursor
        self._batch, self._statement = batch, statement

    async def merge(self) -> RowStatement | None:
        """For a statement that is not begun: its rows, and those of the later ones of its shape."""
        statement = self._statement
        if not self._can_merge(statement) or self._context.described.isolation is Isolation.INSERTS:
            return None
        if not (columns := self._columns_for(statement)):
            return None
        places, size = list[int](), statement.size
        for place, other in itertools.islice(self._batch.after(self._cursor.intent), _STATEMENTS_SEEN):
            if other.shape == statement.shape:
                size += other.size
                is_full = size > MAX_MERGED_BYTES or len(places) + 1 == MAX_BODIES
                if is_full or not self._can_merge(other) or self._columns_for(other) != columns:
                    break  # and not `continue`, which would let the later ones overtake it
                places.append(place)
        if not places:
            return None
        plan = Conversion(columns, ranges.span(0, 1), ranges.of(places), Search(()))
        rows, _ = await self._read(plan, MAX_BYTES // _QUERIES_AT_ONCE)
        if len(rows.parts) < 2:
            return None
        return self._record(replace(plan, merged=ranges.head(plan.merged, len(rows.parts) - 1)), rows)

    def can_split(self, pieces: Pieces, which: Ranges) -> bool:
        """False too for several Native blocks that are too large together."""
        count, size = ranges.count(which), pieces.size(which)
        fits = size <= MAX_BODY if count == 1 else count <= MAX_BODIES and size <= MAX_MERGED_BYTES
        return fits and self.is_readable

    @property
    def is_readable(self) -> bool:
        """Whether the statement holds bodies or blocks that ClickHouse can be asked to take apart."""
        return _has_bodies(self._statement) and bool(self._columns_for(self._statement))

    async def split(self, pieces: Pieces, search: Search, cause: Cause) -> RowStatement | None:
        """For an attempt that was refused for this cause, and is not in doubt. None if it cannot be read."""
        which = bad_rows.attempt(search)
        rest = replace(transitions.without(search, which), ceiling=0, briefly=False)
        plan = Conversion(self._columns_for(self._statement), which, (), rest, cause, which != pieces.all)
        rows, failure = await self._read(plan, MAX_BYTES)
        if failure and failure.kind is Kind.SERVER:
            raise Stuck(failure)
        return self._record(plan, rows) if len(rows.parts) == ranges.count(which) and rows.rows else None

    async def resume(self, plan: Conversion) -> RowStatement:
        rows, failure = await self._read(plan, MAX_BYTES, whole=True)
        if failure or rows.rows != plan.rows:
            failure = failure or Failure(Kind.TABLE, 0, f"{rows.rows} rows, where it said {plan.rows} before")
            raise Stuck(failure, "bodies that are partly delivered cannot be read again")
        return rows

    def finish(self, rows: RowStatement) -> None:
        self._cursor.note(transitions.conversion_finished)
        uncounted = sum(max(0, real - counted) for counted, real in rows.recounted.values())
        self._context.shared.metrics.rows_accepted.labels(*self._context.lane.labels).inc(uncounted)

    def _can_merge(self, statement: Statement) -> bool:
        has_own_token = statement.shape.token or statement.doubt
        is_small = statement.alone and statement.size <= MAX_MERGED_BODY
        return _has_bodies(statement) and is_small and not (has_own_token or statement.format.merges)

    def _columns_for(self, statement: Statement) -> tuple[Column, ...]:
        """Those that its rows were sent for. Empty where `schema_changes` must judge the bodies whole."""
        shape, versions = statement.shape, self._context.known.versions
        if statement.renames or time.monotonic() < self._context.no_conversions_until:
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
        self, plan: Conversion, most: int, *, whole: bool = False
    ) -> tuple[RowStatement, Failure | None]:
        """Stops at a body that cannot be read and, unless the plan must be read `whole`, at `MAX_BYTES`."""
        context, statement = self._context, self._statement
        converter = Converter(context.inserter, statement.shape, plan.columns)
        rows = RowStatement(statement.epoch, converter, alone=statement.alone and not plan.merged)
        others = dict(self._batch.after(self._cursor.intent)) if plan.merged else {}

        async def convert(body: _Body) -> Converted | Failure:
            try:
                return await converter.to_binary(body.pieces.body(body.which), most, lenient=not plan.merged)
            except ClickHouseError as error:
                return error.failure

        async with context.shared.unpacked.hold(context.tenant.server, MAX_BYTES, least=MAX_BYTES):
            own = await offload(statement.size, Pieces, statement)
            bodies = itertools.chain(
                (_Body(own, number) for number in ranges.each(plan.pieces)),
                (_Body(Pieces(others[place]), 0) for place in ranges.each(plan.merged)),
            )
            token = hashlib.sha256()
            rows.source_token = own.token(plan.pieces)
            while (whole or rows.size < MAX_BYTES) and (
                some := [*itertools.islice(bodies, _QUERIES_AT_ONCE)]
            ):
                for body, result in zip(some, await asyncio.gather(*map(convert, some)), strict=True):
                    if isinstance(result, Failure):
                        self._note_failure(result)
                        return rows, result
                    await offload(len(result.data), _add, rows, body, result)
                    if plan.merged:
                        token.update(body.pieces.statement.token().encode())
                        rows.source_token = f"{own.token(plan.pieces)}-{token.hexdigest()[:16]}"
        return rows, None

    def _note_failure(self, failure: Failure) -> None:
        if failure.code in codes.GRANT:
            self._context.no_conversions_until = time.monotonic() + _NO_GRANT_SECONDS
            self._context.warn_once(
                Caveat(
                    "bodies in binary formats are not merged, and one bad row costs its whole body",
                    "GRANT CREATE TEMPORARY TABLE ON *.* to the login that delivers",
                )
            )

    def _record(self, plan: Conversion, rows: RowStatement) -> RowStatement:
        self._cursor.note(transitions.conversion_opened, replace(plan, rows=rows.rows))
        return rows


def _has_bodies(statement: Statement) -> bool:
    return statement.format.is_binary and not statement.row_sizes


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
        entries=[replace(entry, size=len(converted.data))],
        causes=[Cause(reason, 0, "")],
    )
    if count != entry.rows and not old.replay:
        rows.recounted[part.first] = entry.rows, count
    rows.unparsed = ranges.union(rows.unparsed, ranges.of(rows.rows + row for row in converted.unparsed))
    ((_, places),) = body.pieces.places(body.which)
    rows.sources[part.first, part.number, offset] = part.chunk, places.start
    rows.row_sizes.append(converted.sizes)
    rows.add(part._replace(chunk=Chunk(header, compress(bytes(converted.data)))))
