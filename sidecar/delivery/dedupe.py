"""Leaves out the rows whose event id, or whose whole request, has landed within the table's window.

The choice depends only on the rows and on the ids that have landed, so a retry makes the same one.
"""

import asyncio
import dataclasses
import hashlib
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator

from msgspec.structs import replace

from sidecar import ranges
from sidecar.clickhouse import codes
from sidecar.clickhouse.inserts import IN_ORDER, Inserter, default_of, filled_columns, rows_of
from sidecar.delivery.binary import RowStatement
from sidecar.delivery.errors import Stuck
from sidecar.delivery.pieces import Pieces
from sidecar.delivery.rows import Rows, Target
from sidecar.jetstream.errors import Refused
from sidecar.lanes.chunk import Chunk
from sidecar.lanes.ids import ID_BYTES, IdLog
from sidecar.lanes.lane import Lane
from sidecar.lanes.namespace import Namespace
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
        """Records a new id. Returns True for a duplicate."""
        if not (found := self.has(row_id, at)):
            self.chosen[row_id] = at
        return found


class Deduplicator:
    """The stage of `prepare` for one lane, which holds the ids of the rows that have landed."""

    def __init__(self, namespace: Namespace, lane: Lane) -> None:
        self._namespace = namespace
        self._lane = lane
        self._log: IdLog | None = None

    def unload(self) -> None:
        """The ids are read again when they are next needed, since another sidecar may have added some."""
        self._log = None

    async def drop_repeats(self, rows: Rows, target: Target) -> Rows:
        """Rows whose ids cannot be had are all sent, with a warning."""
        settings, pieces, attempt = target.settings.dedupe, rows.pieces, rows.attempt
        assert settings
        is_repeat = bytearray()
        try:
            seen = _Seen(await self._load(settings), settings.window, pieces.token(attempt))
            if settings.body:
                found = _by_request(seen, pieces, attempt)
                await offload(_ROW_COST * ranges.count(attempt), is_repeat.extend, found)
            else:
                times = _times(pieces, attempt)
                async for keys in _keys(rows, target, settings.key):
                    found = _by_key(seen, settings.key, keys, times)
                    await offload(_ROW_COST * len(keys), is_repeat.extend, found)
        except (_NoIds, Refused) as why:
            return dataclasses.replace(rows, dedupe_warning=f"rows land without being deduplicated: {why}")
        repeats = ranges.of(itertools.compress(ranges.each(attempt), is_repeat))
        return dataclasses.replace(rows, repeats=repeats, ids=seen.chosen)

    async def remember(self, rows: Rows, settings: DedupeSettings) -> str:
        """Stores the ids of rows that have landed. Returns why repeats may land all the same, if they may."""
        if not (self._log and rows.ids):
            return rows.dedupe_warning
        newest = max(rows.ids.values())
        try:
            await self._log.add(rows.pieces.token(rows.attempt), rows.ids)
            oldest_kept = await self._log.forget(newest - settings.window, settings.max_ids)
        except Refused as error:
            return f"ids cannot be stored, so later rows may repeat them: {error}"
        if oldest_kept is None:
            return ""
        return f"the window has shortened to {Duration(max(0, newest - oldest_kept))}: raise dedupe.max_ids"

    async def _load(self, settings: DedupeSettings) -> IdLog:
        if not self._log or self._log.capacity < settings.max_ids:
            namespace, info = self._namespace, self._lane.rows.info
            log = IdLog(namespace.jetstream, namespace.name, self._lane.id, settings.max_ids)
            await log.load(info.config["num_replicas"] if info else 1)
            self._log = log
        return self._log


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


async def _keys(rows: Rows, target: Target, name: str) -> AsyncIterator[list[str]]:
    """Each row's key as ClickHouse reads it, so that all spellings of a value are one. Empty for none."""
    pieces, shape = rows.pieces, rows.pieces.statement.shape
    columns = rows.change.old if rows.change else target.definition.columns
    if not (column := next((c for c in columns if c.name == name), None)):
        raise _NoIds(f"dedupe.key, {name!r}, is no column of the table")
    if column not in filled_columns(shape, columns):
        if column.default_kind in ("MATERIALIZED", "ALIAS"):
            raise _NoIds(f"dedupe.key, {name!r}, is {column.default_kind}: name a column that rows carry")
        return
    if not pieces.are_rows:
        raise _NoIds(f"their {shape.format} cannot be taken apart")
    key, kind = quote_name(name), column.type

    async def read(window: Ranges, as_type: str, blank: str = "0") -> list[str]:
        typed = [Column(c.name, as_type if c is column else c.type, c.default_kind) for c in columns]
        value = f"if({blank} OR toString({key}) = toString(toUUID('{'0' * 32}')), '', hex(toString({key})))"
        source = rows_of(shape, typed, rows.body(window))
        keys = await _ask(
            target.inserter, shape, f"SELECT groupArray(ifNull({value}, '')) AS keys FROM {source}"
        )
        if len(keys) != ranges.count(window):
            raise _NoIds(f"ClickHouse counts the rows of their {shape.format} differently")
        return keys

    async def keys_in(window: Ranges) -> list[str]:
        if pieces.format.is_binary or "AndTypes" in shape.format or kind.startswith(_NEVER_NULLABLE):
            # Here a key that was left out cannot be told from its column's default.
            blank = f"{key} = {default_of(column)} OR {key} = defaultValueOfTypeName({quote_string(kind)})"
            return await read(window, kind, blank)
        bare = kind.removeprefix("LowCardinality(").removesuffix(")") if kind.startswith("LowCard") else kind
        keys = await read(window, bare if bare.startswith("Nullable") else f"Nullable({bare})")
        if b"0".hex() not in keys:  # ClickHouse also reads empty text as the number 0
            return keys
        return [
            text and found for text, found in zip(await read(window, "Nullable(String)"), keys, strict=True)
        ]

    windows = list(rows.windows(rows.attempt))
    for start in range(0, len(windows), _QUERIES_AT_ONCE):
        for keys in await asyncio.gather(*map(keys_in, windows[start : start + _QUERIES_AT_ONCE])):
            yield keys


async def _ask(inserter: Inserter, shape: Shape, query: str) -> list[str]:
    try:
        (found,) = await inserter.query(query, replace(shape, token=""), more=_SETTINGS)
    except ClickHouseError as error:
        if error.failure.kind in (Kind.SERVER, Kind.TOO_BIG) or error.failure.code in codes.UNWRITABLE:
            raise Stuck(error.failure) from None  # it may pass, and sending the rows now would repeat some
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
