"""Checks the bodies of /v1/ingest against their tables, a piece at a time."""

import asyncio
import functools
import time
from collections.abc import Iterator
from weakref import WeakValueDictionary

from sidecar.catalog import Known
from sidecar.intake.rows import Document, RejectSpool, Reservation, Rows, Spool
from sidecar.intake.tables import TableLookup
from sidecar.model import LaneKey, Shape, UserError
from sidecar.schema import Checked, Options, Reject, insert_settings
from sidecar.schema.bodies import may_be_clean
from sidecar.schema.pieces import check_pieces, read_in_pieces
from sidecar.tasks import THREAD_BYTES
from sidecar.tenants import Tenants

MAX_REJECTS = 200_000
"""Of one request. Each takes a few hundred bytes of memory, however short its row."""

_INLINE_BYTES = 2 << 10
"""A body below this is checked on the event loop, in a few milliseconds at most."""
_TURN_SECONDS = 0.01


class InvalidRows(UserError):
    """Nothing was stored, because of these rows."""

    def __init__(self, problem: str, rejects: list[Reject]) -> None:
        super().__init__(f"{problem}, so nothing was stored. {_first(rejects)}")
        self.rejects = rejects


class Validator:
    """Bodies take turns in one thread. More threads would check no faster, and starve the loop of the GIL."""

    def __init__(self, tables: TableLookup, tenants: Tenants) -> None:
        self._tables = tables
        self._tenants = tenants
        self._thread = asyncio.Lock()
        self._queues: WeakValueDictionary[tuple[LaneKey, bool], asyncio.Lock] = WeakValueDictionary()

    async def check(self, key: LaneKey, document: Document, memory: Reservation) -> Rows:
        """If the table has never been seen, all rows pass, marked to be checked before delivery."""
        known, options = self._tables.peek(key), document.options
        if known.failure or not known.definition:
            await self._tables.require(key, known)
        if (
            may_be_clean(document.content_type, options)
            and len(document.data) < THREAD_BYTES
            and (checker := known.checker(options))
            and (clean := checker.clean(document.data))
        ):
            return Rows(_shape(options, checked=True), clean.data, clean.rows, len(clean.data))
        rows = await self._check_against_latest(key, known, document, memory)
        if rows.invalid:
            letters = self._tenants.table(key).dead_letters
            if not (rows.count or (letters.enabled and letters.keep_refused)):
                raise InvalidRows("no row is valid", rows.invalid.first)
            if not letters.enabled:
                problem = "some rows are invalid, and dead letters are off for this table"
                raise InvalidRows(problem, rows.invalid.first)
        elif not rows.count:
            raise UserError(
                "the body holds no rows: send a JSON object, an array, NDJSON, or CSV with a header "
                "(curl needs --data-binary, since -d drops a file's line breaks)"
            )
        return rows

    async def _check_against_latest(
        self, key: LaneKey, known: Known, document: Document, memory: Reservation
    ) -> Rows:
        """Asks ClickHouse again before anything is rejected, so that an ALTER works at once."""
        definition = known.definition
        try:
            rows = await self._check_in_turns(key, known, document, memory)
        except UserError:
            if not await self._tables.has_changed(key, known, definition):
                raise
        else:
            if not (rows.invalid and await self._tables.has_changed(key, known, definition)):
                return rows
            del rows
        return await self._check_in_turns(key, known, document, memory)

    async def _check_in_turns(
        self, key: LaneKey, known: Known, document: Document, memory: Reservation
    ) -> Rows:
        size = len(document.data)
        steps = _steps(known, document, max_json_bytes(size, self._tenants.settings.server.max_body))
        if size < _INLINE_BYTES:
            return next(step for step in steps if isinstance(step, Rows))
        # One large and one small body of a table compete for the thread, however many are waiting.
        async with self._queues.setdefault((key, size >= THREAD_BYTES), asyncio.Lock()):
            while True:
                async with self._thread:
                    step = await asyncio.to_thread(_take_turn, steps)
                if isinstance(step, Rows):
                    memory.reserve(size + len(step.data))
                    return step
                memory.reserve(size + step)


def max_json_bytes(size: int, max_body: int) -> int:
    """How large CSV or TSV of this size may grow as JSON."""
    return min(64 * size + (8 << 20), 4 * max_body)


def _take_turn(steps: Iterator[int | Rows]) -> int | Rows:
    deadline = time.monotonic() + _TURN_SECONDS
    return next(step for step in steps if isinstance(step, Rows) or time.monotonic() > deadline)


def _steps(known: Known, document: Document, max_bytes: int) -> Iterator[int | Rows]:
    """Yields the bytes that it holds after each piece, and at last the result."""
    columns = known.definition.columns if known.definition else None
    pieces, options = read_in_pieces(
        document.data, document.content_type, document.options, columns, max_bytes
    )
    checker = known.checker(options)
    good, count, bad, truncated = Spool(), 0, RejectSpool(), frozenset[str]()
    for checked in (
        check_pieces(checker, pieces) if checker else (Checked(p.data, p.rows, []) for p in pieces)
    ):
        good.write(checked.data)
        count += checked.rows
        truncated |= checked.truncated
        bad.add(checked.rejects)
        if len(bad.entries) > MAX_REJECTS:
            raise UserError(
                f"over {MAX_REJECTS:,} rows are invalid, so nothing was stored: mend them, or send fewer "
                f"at once. {_first(bad.first)}"
            )
        yield good.held + bad.records.held + bad.overhead
    rows = good.rows(_shape(options, checked=bool(checker)), count)
    rows.truncated = truncated
    rows.invalid = bad.finish(_shape(options, checked=False)) if bad.entries else None
    yield rows


def _first(rejects: list[Reject]) -> str:
    return f"Row {rejects[0].index + 1}: {rejects[0].error}"


@functools.lru_cache(256)
def _shape(options: Options, *, checked: bool) -> Shape:
    return Shape(settings=insert_settings(options), check=None if checked else options.pairs())
