"""Leaves out the rows whose event id, or whose whole request, has landed within the table's window.

The choice depends only on the rows and on the ids that have landed, so a retry makes the same one.
"""

import asyncio
import hashlib
import itertools
import time
from collections.abc import AsyncIterator, Iterable, Iterator, Mapping
from typing import NamedTuple

from msgspec.structs import replace

from sidecar import ranges
from sidecar.clickhouse.describe import Caveat
from sidecar.clickhouse.inserts import IN_ORDER, default_of, filled_columns, rows_of
from sidecar.delivery.binary import RowStatement
from sidecar.delivery.context import LaneContext, Stuck
from sidecar.delivery.pending import Frame
from sidecar.formats.compression import decompress
from sidecar.jetstream.errors import Refused
from sidecar.lanes import transitions
from sidecar.lanes.batch import Pieces
from sidecar.lanes.chunk import Chunk
from sidecar.lanes.ids import ID_BYTES, IdLog
from sidecar.model import ClickHouseError, Column, Kind, Shape
from sidecar.ranges import Ranges
from sidecar.settings.types import DedupeSettings
from sidecar.sql import quote_name, quote_string
from sidecar.tasks import offload
from sidecar.units import Duration

MAX_ROWS = 40_000
"""Of one insert, since each row's id is held while it is sent."""

_ROW_COST = 64
"""For `offload`: the work on an id is about that of compressing this many bytes."""
_QUERIES_AT_ONCE = 3
_SETTINGS = IN_ORDER | {"input_format_json_read_numbers_as_strings": 1}
_NEVER_NULLABLE = ("Nullable", "Array", "Map", "Tuple", "Variant", "Dynamic", "JSON")


class Choice(NamedTuple):
    """Which rows of an attempt are sent."""

    token: str
    rows: Ranges
    dropped: int = 0
    ids: Mapping[bytes, float] = {}
    """Of the rows that are sent and have one, each with when it came in."""
    warning: str = ""
    """Why repeats may be among them."""


class _NoIds(Exception):
    pass


class _Seen:
    """The ids that have landed within the window, and those of the rows that are chosen so far."""

    def __init__(self, log: IdLog, window: float, token: str) -> None:
        self.chosen: dict[bytes, float] = {}
        self._log, self._window, self._own = log, window, log.added_by(token)

    def has(self, row_id: bytes, at: float) -> bool:
        seen = self.chosen.get(row_id) or (None if row_id in self._own else self._log.last_seen(row_id))
        return seen is not None and abs(at - seen) < self._window

    def repeats(self, row_id: bytes, at: float) -> bool:
        """A row that does not is chosen."""
        if not (found := self.has(row_id, at)):
            self.chosen[row_id] = at
        return found


async def choose(
    context: LaneContext,
    settings: DedupeSettings,
    pieces: Pieces,
    which: Ranges,
    token: str,
    frames: list[Frame],
    columns: tuple[Column, ...],
) -> Choice:
    """`frames` hold these rows, for a table of `columns`. Rows whose ids cannot be had are all sent."""
    repeats = bytearray()
    try:
        seen = _Seen(await _load(context, settings), settings.window, token)
        if settings.body:
            await offload(_ROW_COST * ranges.count(which), repeats.extend, _by_request(seen, pieces, which))
        else:
            times = _times(pieces, which)
            async for keys in _keys(context, settings.key, pieces, frames, columns):
                await offload(_ROW_COST * len(keys), repeats.extend, _by_key(seen, settings.key, keys, times))
    except (_NoIds, Refused) as why:
        return Choice(token, which, warning=f"rows land without being deduplicated: {why}")
    dropped = ranges.of(itertools.compress(ranges.each(which), repeats))
    return Choice(token, ranges.minus(which, dropped), pieces.rows(dropped), seen.chosen)


async def record(context: LaneContext, choice: Choice) -> None:
    """Once the chosen rows have landed, and before the cursor says so."""
    settings, log, warning = context.table.dedupe, context.ids, choice.warning
    if warning:
        context.warn_once(Caveat(warning, "see `dedupe` in the manual"))
    if settings and log and choice.ids:
        newest = max(choice.ids.values())
        try:
            await log.add(choice.token, choice.ids)
            if (cut := await log.forget(newest - settings.window, settings.max_ids)) is not None:
                warning = (
                    f"the window has shortened to {Duration(max(0, newest - cut))}: raise dedupe.max_ids"
                )
                context.warn_once(
                    Caveat("dedupe holds fewer ids than its window needs", "raise dedupe.max_ids")
                )
        except Refused as error:
            warning = f"ids cannot be stored, so later rows may repeat them: {error}"
    until = time.time() + (settings.window if settings else 0)
    context.cursor.note(transitions.rows_deduplicated, choice.dropped, warning, until)
    context.shared.metrics.rows_deduplicated.labels(*context.lane.labels).inc(choice.dropped)


async def _load(context: LaneContext, settings: DedupeSettings) -> IdLog:
    if not (log := context.ids) or log.capacity < settings.max_ids:
        namespace = context.shared.namespace
        log = IdLog(namespace.jetstream, namespace.name, context.lane.id, settings.max_ids)
        await log.load(context.lane.rows.info.config["num_replicas"] if context.lane.rows.info else 1)
        context.ids = log
    return log


def _by_key(seen: _Seen, name: str, keys: Iterable[str], times: Iterator[float]) -> Iterator[bool]:
    """Whether each row is a repeat. `name` is part of its id, since a reload can change the key."""
    for key, at in zip(keys, times, strict=False):
        yield bool(key) and seen.repeats(_id(f"{name} {key}".encode()), at)


def _by_request(seen: _Seen, pieces: Pieces, which: Ranges) -> Iterator[bool]:
    """Whether each piece is a repeat. It is named by its request's content and its place there."""
    for part, places in pieces.places(which):
        header, statement = part.chunk.header, pieces.statement
        if header.replay:  # it has no request any more
            yield from [False] * len(places)
        elif isinstance(statement, RowStatement):
            # A block can come whole at one time and be taken apart at another, so it and its rows have ids.
            sent, number = statement.source(part)
            request = _request_id(sent)
            block, row = _id(b"%s%d" % (request, number)), request + b"block at %d:" % header.ordinal
            has_landed = seen.has(block, header.at)
            yield from (has_landed or seen.repeats(_id(b"%s%d" % (row, n)), header.at) for n in places)
            if all(seen.has(_id(b"%s%d" % (row, n)), header.at) for n in reversed(range(header.rows))):
                seen.repeats(block, header.at)
        else:
            request = _request_id(part.chunk)
            yield from (seen.repeats(_id(b"%s%d" % (request, n)), header.at) for n in places)


async def _keys(
    context: LaneContext, name: str, pieces: Pieces, frames: list[Frame], columns: tuple[Column, ...]
) -> AsyncIterator[list[str]]:
    """Each row's key as ClickHouse reads it, so that all spellings of a value are one. Empty for none."""
    shape = pieces.statement.shape
    if not (column := next((c for c in columns if c.name == name), None)):
        raise _NoIds(f"dedupe.key, {name!r}, is no column of the table")
    if column not in filled_columns(shape, columns):
        if column.default_kind in ("MATERIALIZED", "ALIAS"):
            raise _NoIds(f"dedupe.key, {name!r}, is {column.default_kind}: name a column that rows carry")
        return
    if not pieces.are_rows:
        raise _NoIds(f"their {shape.format} cannot be taken apart")
    key, kind = quote_name(name), column.type

    async def read(frame: Frame, as_type: str, blank: str = "0") -> list[str]:
        typed = [Column(c.name, as_type if c is column else c.type, c.default_kind) for c in columns]
        value = f"if({blank} OR toString({key}) = toString(toUUID('{'0' * 32}')), '', hex(toString({key})))"
        source = rows_of(shape, typed, shape.header + decompress(frame.data))
        keys = await _ask(context, shape, f"SELECT groupArray(ifNull({value}, '')) AS keys FROM {source}")
        if len(keys) != frame.rows:
            raise _NoIds(f"ClickHouse counts the rows of their {shape.format} differently")
        return keys

    async def keys_in(frame: Frame) -> list[str]:
        if pieces.format.is_binary or "AndTypes" in shape.format or kind.startswith(_NEVER_NULLABLE):
            # Here a key that was left out cannot be told from its column's default.
            blank = f"{key} = {default_of(column)} OR {key} = defaultValueOfTypeName({quote_string(kind)})"
            return await read(frame, kind, blank)
        bare = kind.removeprefix("LowCardinality(").removesuffix(")") if kind.startswith("LowCard") else kind
        keys = await read(frame, bare if bare.startswith("Nullable") else f"Nullable({bare})")
        if b"0".hex() not in keys:  # ClickHouse also reads empty text as the number 0
            return keys
        return [
            text and found for text, found in zip(await read(frame, "Nullable(String)"), keys, strict=True)
        ]

    for start in range(0, len(frames), _QUERIES_AT_ONCE):
        for keys in await asyncio.gather(*map(keys_in, frames[start : start + _QUERIES_AT_ONCE])):
            yield keys


async def _ask(context: LaneContext, shape: Shape, query: str) -> list[str]:
    try:
        (found,) = await context.inserter.query(query, replace(shape, token=""), more=_SETTINGS)
    except ClickHouseError as error:
        if error.failure.kind is Kind.SERVER:
            raise Stuck(error.failure) from None
        # If a row is the cause, the insert fails too, and the search for that row comes here again.
        advice = "the login needs GRANT CREATE TEMPORARY TABLE ON *.*"
        raise _NoIds(f"reading their keys failed with code {error.failure.code}; {advice}") from None
    return list(found["keys"])


def _times(pieces: Pieces, which: Ranges) -> Iterator[float]:
    rows = ranges.each(which)
    row = next(rows, None)
    for (_, stop), at, _ in pieces.origins():
        while row is not None and row < stop:
            yield at
            row = next(rows, None)


def _request_id(chunk: Chunk) -> bytes:
    return _id(repr(chunk.header.shape).encode() + chunk.frame)


def _id(key: bytes) -> bytes:
    return hashlib.blake2b(key, digest_size=ID_BYTES).digest()
