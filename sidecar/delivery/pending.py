"""The rows of a statement that are neither in the table nor dead letters yet."""

import contextlib
import hashlib
import time
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from sidecar import ranges
from sidecar.delivery import bad_rows, schema_changes
from sidecar.delivery.context import LaneContext, Stuck
from sidecar.lanes import transitions
from sidecar.lanes.batch import Doubt, Pieces, Statement
from sidecar.lanes.chunk import Cause
from sidecar.lanes.records import Search, Verdict
from sidecar.model import Failure, Kind, Reason
from sidecar.ranges import Ranges
from sidecar.sql import quote_name
from sidecar.tasks import offload

_BAD_SHAPES_REMEMBERED = 32


class Frame(NamedTuple):
    """Whole rows as one zstd frame, without their format's header."""

    data: bytes
    rows: int


class PendingRows:
    """Each `divert` method makes dead letters, and raises `Full` or `TooLarge` if they have no room."""

    def __init__(self, context: LaneContext, statement: Statement) -> None:
        self.statement = statement
        self.last_failure = Failure(Kind.ROW, 0, "a row is not valid")
        self._context, self._cursor, self._writer = context, context.cursor, context.writer
        self._shape = statement.shape
        self._memory = contextlib.AsyncExitStack()
        self._unpacked: Pieces | None = None

    @property
    def in_doubt(self) -> bool:
        return self._cursor.intent.doubt is not None

    async def pieces(self) -> Pieces:
        """Decompresses the statement at the first call, which the healthy path never makes."""
        if self._unpacked is None:
            size, limiter = self.statement.size, self._context.shared.unpacked
            await self._memory.enter_async_context(limiter.hold(self._context.lane.id, size, least=size))
            # With `dedupe` every batch comes here, and not only one with a bad row.
            parts_held = 1 if self._context.table.dedupe else None
            self._unpacked = await offload(size, Pieces, self.statement, parts_held)
        return self._unpacked

    async def release(self) -> None:
        """Gives back the memory of `pieces`."""
        self._unpacked = None
        await self._memory.aclose()

    async def search(self) -> Search:
        return self._cursor.intent.search or Search((await self.pieces()).all)

    def token(self, pieces: Pieces, which: Ranges) -> str:
        return self._cursor.intent.token or pieces.token(which)

    def fingerprint(self) -> str:
        """All that decides whether a row is refused."""
        return (
            self._context.described.fingerprint
            + _digest(dict(sorted(self._context.table.settings.items())))[:8]
        )

    async def clear_doubt(self) -> bool:
        """If the table is as it was, the attempt in doubt met the same refusal and wrote nothing."""
        if self.in_doubt:
            await self._context.describe()
            if self._cursor.intent.doubt != self.fingerprint():
                return False
            self._cursor.note(transitions.doubt_cleared)
            self._cursor.note(transitions.attempt_changed, await self.search())
        return True

    def delivered(self, rows: int) -> None:
        search = self._cursor.intent.search
        self._cursor.note(
            transitions.attempt_delivered, rows, bad_rows.inserted(search) if search else Search(())
        )
        self._cursor.note(transitions.bad_shapes_changed, self._other_bad_shapes())
        self._context.count_delivery(rows)

    async def divert_rejected(self) -> None:
        """For a statement of rows that intake found invalid."""
        header, rows = self.statement.parts[0].chunk.header, ranges.each((await self.search()).rows)
        causes = ((row, header.causes[header.entries[row].cause]) for row in rows)
        await self._writer.write_each(await self.pieces(), causes)

    async def divert_unparsed(self, rows: Ranges) -> None:
        """For rows of a binary body that hold text which their column's type cannot parse."""
        conversion = self._cursor.intent.conversion
        assert conversion
        if left := ranges.common((await self.search()).rows, rows):
            self.last_failure = Failure(Kind.ROW, conversion.cause.code, conversion.cause.error)
            self.require_dead_letters(self.last_failure)
            await self._writer.write(await self.pieces(), [Verdict(left, conversion.cause)])

    async def divert_statement(self, failure: Failure) -> None:
        """A mistake holds the lane once. Its shape or its error is enough to know it again, since a client
        that varies a setting sends many shapes that all miss the same column.
        """
        self.require_dead_letters(failure)
        await self._context.describe()
        if name := schema_changes.dropped_column(failure.message, self._context.known.versions):
            change = f"column {quote_name(name)} is gone"
            await self.divert_all(schema_changes.cause(change, schema_changes.GONE, failure.code))
            return
        marks = self._shape_digest(), _digest(failure.message)
        if not any(mark in entry.split(":") for entry in self._cursor.value.bad_shapes for mark in marks):
            self._wait_out_grace(failure)
        if refusal := await self._context.inserter.probe():
            raise Stuck(refusal)  # not this shape's fault: a setting of ours is wrong
        remembered = (*self._other_bad_shapes(), ":".join(marks))[-_BAD_SHAPES_REMEMBERED:]
        self._cursor.note(transitions.bad_shapes_changed, remembered)
        await self.divert_all(bad_rows.cause_of(Reason.BAD_STATEMENT, failure))
        self._context.end_trouble()

    async def divert_changed(self, failure: Failure) -> None:
        """For an attempt in doubt that the table refuses now that it has changed."""
        self.require_dead_letters(failure)
        self.last_failure = held = replace(failure, kind=Kind.STATEMENT)
        self._wait_out_grace(held, "the batch may be in the table already, and the table has changed since")
        await self.divert_doubt(bad_rows.cause_of(Reason.IN_DOUBT, failure))
        self._context.end_trouble()

    async def divert_all(self, cause: Cause) -> None:
        await self.divert_doubt(cause)
        pieces, rows = await self.pieces(), (await self.search()).rows
        if self._shape.token and rows == pieces.all:
            await self._writer.write_whole(pieces, Verdict(rows, cause), None)
        elif rows:
            await self._writer.write(pieces, [Verdict(rows, cause)])
        self._cursor.note(transitions.attempt_changed, Search(()))

    async def divert_doubt(self, cause: Cause) -> None:
        """The attempt in doubt, if there is one, as one letter that keeps its token."""
        if (fingerprint := self._cursor.intent.doubt) is not None:
            pieces, which = await self.pieces(), bad_rows.attempt(await self.search())
            await self._writer.write_whole(
                pieces, Verdict(which, cause), Doubt(self.token(pieces, which), fingerprint)
            )

    def require_dead_letters(self, failure: Failure) -> None:
        if not self._context.table.dead_letters.enabled:
            raise Stuck(failure, "rows were refused, and dead letters are off for this table")

    def _wait_out_grace(self, failure: Failure, why: str = "") -> None:
        """Raises `Stuck` until `statement_grace` is over: a replica may only be lagging an ALTER."""
        trouble = self._cursor.value.trouble
        seconds = self._context.tenant.settings.dead_letters.statement_grace
        if not trouble or trouble.kind is not Kind.STATEMENT or time.time() - trouble.since < seconds:
            raise Stuck(failure, why)

    def _shape_digest(self) -> str:
        return _digest(replace(self._shape, token=""))

    def _other_bad_shapes(self) -> tuple[str, ...]:
        return tuple(e for e in self._cursor.value.bad_shapes if not e.startswith(self._shape_digest()))


def _digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:12]
