"""Leaves out the rows whose event id has landed within the table's window.

The choice depends only on the rows and on the ids that have landed, so a retry makes the same one.
"""

import asyncio
import dataclasses
import itertools
from collections.abc import AsyncIterator, Iterable, Iterator

from msgspec.structs import replace

from sidecar import ranges
from sidecar.clickhouse import codes
from sidecar.clickhouse.functions import default_of
from sidecar.clickhouse.inserts import IN_ORDER, Inserter, filled_columns, rows_of
from sidecar.delivery.errors import Stuck
from sidecar.delivery.repeats import dedupe_limits, store_ids
from sidecar.delivery.rows import Rows, Target
from sidecar.lanes.ids import IdKind, IdLog, IdLogs, id_of
from sidecar.model import ClickHouseError, Column, Kind, Shape
from sidecar.ranges import Ranges
from sidecar.sql.quoting import quote_name, quote_string
from sidecar.tasks import offload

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

    def repeats(self, row_id: bytes, at: float) -> bool:
        """Records a new id. Returns True for a duplicate."""
        seen = self.chosen.get(row_id) or (None if row_id in self._own else self._log.last_seen(row_id))
        if seen is not None and abs(at - seen) < self._window:
            return True
        self.chosen[row_id] = at
        return False


async def drop_repeats(rows: Rows, target: Target, logs: IdLogs) -> Rows:
    """The stage of `prepare`. Rows whose ids cannot be had are all sent, with a warning."""
    settings, pieces, attempt = target.settings.dedupe, rows.pieces, rows.attempt
    assert settings
    log = await logs.get(IdKind.DEDUPE, settings.max_ids)
    await log.catch_up()
    seen = _Seen(log, settings.window, pieces.token(attempt))
    times = (at for count, at in pieces.accepted(attempt) for _ in range(count))
    is_repeat = bytearray()
    try:
        async for keys in _keys(rows, target, settings.key):
            found = _by_key(seen, settings.key, keys, times)
            await offload(_ROW_COST * len(keys), is_repeat.extend, found)
    except _NoIds as why:
        return dataclasses.replace(rows, dedupe_warning=f"rows land without being deduplicated: {why}")
    repeats = ranges.of(itertools.compress(ranges.each(attempt), is_repeat))
    return dataclasses.replace(rows, repeats=repeats, ids=seen.chosen)


async def remember(rows: Rows, target: Target, logs: IdLogs) -> str:
    """Stores the ids of rows that have landed. Returns why repeats may land all the same, if they may."""
    settings = target.settings.dedupe
    if not (settings and rows.ids):
        return rows.dedupe_warning
    log, token = await logs.get(IdKind.DEDUPE, settings.max_ids), rows.pieces.token(rows.attempt)
    return await store_ids(log, rows.ids, dedupe_limits(settings), target.state, token)


def _by_key(seen: _Seen, name: str, keys: Iterable[str], times: Iterator[float]) -> Iterator[bool]:
    """Whether each row is a repeat. `name` is part of its id, since a reload can change the key."""
    for key, at in zip(keys, times, strict=False):
        yield bool(key) and seen.repeats(id_of(f"{name} {key}".encode()), at)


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
