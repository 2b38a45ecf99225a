"""Checks the bodies of /v1/ingest against their tables, a piece at a time."""

import asyncio
import contextlib
import copy
import functools
import time
from collections.abc import Iterator
from weakref import WeakValueDictionary

from sidecar.catalog import CachedSchema
from sidecar.formats.base import Framed, FramingError
from sidecar.intake.rows import Document, RejectSpool, Rows, Spool, Upload
from sidecar.intake.tables import TableLookup
from sidecar.model import LaneKey, Shape, UserError
from sidecar.schema.bodies import may_be_clean
from sidecar.schema.cells import Cells
from sidecar.schema.checker import INSERT_SETTINGS, Checked, Reject
from sidecar.schema.options import Options
from sidecar.schema.pieces import check_pieces, read_in_pieces
from sidecar.tasks import THREAD_BYTES, in_thread
from sidecar.tenants import Tenants

MAX_REJECTS = 200_000
"""Of one request. Each takes a few hundred bytes of memory, however short its row."""

_INLINE_BYTES = 2 << 10
"""A body below this is checked on the event loop, in a few milliseconds at most."""
_TURN_SECONDS = 0.01
_MAX_CHECKS = 2
"""A body whose table changes during each of these checks is left for delivery to check."""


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

    async def check(self, key: LaneKey, document: Document, memory: Upload) -> Rows:
        """Only a current definition refuses or rewrites a row. Without one, all pass, to be checked later."""
        known, options = self._tables.get_and_schedule_refresh(key), document.options
        is_current = known.is_current or (await self._tables.require(key)).is_current
        if (
            may_be_clean(document.content_type, options)
            and is_current
            and len(document.data) < THREAD_BYTES
            and (clean := _as_it_stands(document, known))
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
        self, key: LaneKey, known: CachedSchema, document: Document, memory: Upload
    ) -> Rows:
        """The table can change before or during a check, so the result counts only once that is ruled out."""
        for _ in range(_MAX_CHECKS):
            if not known.is_current:
                break
            table = copy.copy(known)
            result: Rows | UserError
            try:
                result = await self._in_turns(key, table, document, memory, checking=True)
            except UserError as error:
                result = error
            if not await self._tables.confirm(
                key, anew=isinstance(result, UserError) or bool(result.invalid)
            ):
                await self._tables.require(key)  # it may have been dropped
                break
            if known.checker is table.checker:
                if isinstance(result, UserError):
                    raise result
                return result
        return await self._in_turns(key, known, document, memory, checking=False)

    async def _in_turns(
        self, key: LaneKey, table: CachedSchema, document: Document, memory: Upload, *, checking: bool
    ) -> Rows:
        size = len(document.data)
        steps = _steps(table, document, self._tenants.settings.server.max_body, checking)
        if size < _INLINE_BYTES:
            return next(step for step in steps if isinstance(step, Rows))
        # One large and one small body of a table compete for the thread, however many are waiting.
        async with self._queues.setdefault((key, size >= THREAD_BYTES), asyncio.Lock()):
            while True:
                async with self._thread:
                    step = await in_thread(_take_turn, steps)
                if isinstance(step, Rows):
                    memory.reserve(size + len(step.data))
                    return step
                memory.reserve(size + step)


def _as_it_stands(document: Document, table: CachedSchema) -> Framed | None:
    """The rows with any claims set, if the body is JSON lines in which nothing else has to be rewritten."""
    checker, claims = table.checker(document.options), document.claims
    if not (checker and table.definition):
        return None
    clean = checker.clean(document.data)
    if not (clean and claims):
        return clean
    if claims.growth(clean.rows) > THREAD_BYTES or not checker.clean(claims.record):
        return None
    return claims.set_in(clean, table.definition.columns)


def read_document(
    document: Document, table: CachedSchema, max_body: int, *, is_current: bool
) -> tuple[Iterator[Framed | Cells], Options]:
    """The rows, with any claims set, and the options to check them under."""
    max_bytes = min(64 * len(document.data) + (8 << 20), 4 * max_body)
    pieces, options = _read_body(document, table, max_bytes, is_current=is_current)
    if not document.claims:
        return pieces, options
    columns = table.definition.columns if table.definition else ()
    if columns:
        document.claims.require_columns(columns)
    return document.claims.set_in_pieces(pieces, columns, max_bytes), options


def _read_body(
    document: Document, table: CachedSchema, max_bytes: int, *, is_current: bool
) -> tuple[Iterator[Framed | Cells], Options]:
    """Columns that are not current can help to find the header of CSV, but cannot refuse it."""
    read = functools.partial(
        read_in_pieces, document.data, document.content_type, document.options, max_bytes=max_bytes
    )
    if table.definition:
        with contextlib.nullcontext() if is_current else contextlib.suppress(FramingError):
            return read(table.definition.columns)
    return read(None)


def _take_turn(steps: Iterator[int | Rows]) -> int | Rows:
    deadline = time.monotonic() + _TURN_SECONDS
    return next(step for step in steps if isinstance(step, Rows) or time.monotonic() > deadline)


def _steps(table: CachedSchema, document: Document, max_body: int, checking: bool) -> Iterator[int | Rows]:
    """Yields the bytes that it holds after each piece, and at last the result."""
    pieces, options = read_document(document, table, max_body, is_current=checking)
    checker = table.checker(options) if checking else None
    # A key that is unknown now may name a column that was added a moment ago, so delivery leaves keys out.
    as_sent = options.ignore_unknown
    results = (
        check_pieces(checker, pieces, as_sent=as_sent)
        if checker
        else (Checked(p.data, p.rows, []) for p in pieces)
    )
    good, count, bad, truncated = Spool(), 0, RejectSpool(), frozenset[str]()
    for checked in results:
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
    rows = good.rows(_shape(options, checked=checking and not as_sent), count)
    rows.truncated = truncated
    rows.invalid = bad.finish(_shape(options, checked=False)) if bad.entries else None
    yield rows


def _first(rejects: list[Reject]) -> str:
    return f"Row {rejects[0].index + 1}: {rejects[0].error}"


@functools.lru_cache(256)
def _shape(options: Options, *, checked: bool) -> Shape:
    return Shape(settings=INSERT_SETTINGS, check=None if checked else options.pairs())
