"""Leaves out the rows whose event id, or whose whole request, has landed within the table's window.

The choice depends only on the rows and on the ids that have landed, so a retry makes the same one.
"""

import hashlib
import time
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from sidecar import ranges
from sidecar.clickhouse.describe import Caveat
from sidecar.clickhouse.inserts import default_of, filled_columns, rows_of
from sidecar.delivery.context import LaneContext, Stuck
from sidecar.formats.compression import decompress
from sidecar.model import ClickHouseError, Column, Kind, Shape
from sidecar.queue import transitions
from sidecar.queue.batch import Pieces
from sidecar.queue.errors import Refused
from sidecar.queue.ids import ID_BYTES, IdLog
from sidecar.ranges import Ranges
from sidecar.settings.types import DedupeSettings
from sidecar.sql import quote_name, quote_string
from sidecar.tasks import offload
from sidecar.units import Duration

MAX_ROWS = 100_000
"""Of one insert, since each row's id is held while it is sent."""

_ROW_COST = 64
"""For `offload`: the work on an id is about that of compressing this many bytes."""
_IN_ORDER = {"max_threads": 1, "input_format_parallel_parsing": 0}
_NUMBERS_AS_TEXT = {"input_format_json_read_numbers_as_strings": 1}
_NEVER_NULLABLE = ("Nullable", "Array", "Map", "Tuple", "Variant", "Dynamic", "JSON")


class Choice(NamedTuple):
    """Which rows of an attempt are sent."""

    token: str
    rows: Ranges
    dropped: int = 0
    ids: Sequence[tuple[bytes, float]] = ()
    """Of the rows that are sent and have one, each with when it came in."""
    warning: str = ""
    """Why repeats may be among them."""


class _NoIds(Exception):
    pass


async def choose(
    context: LaneContext,
    settings: DedupeSettings,
    pieces: Pieces,
    which: Ranges,
    token: str,
    frames: bytes,
    columns: tuple[Column, ...],
) -> Choice:
    """`frames` holds these rows, for a table of `columns`. Rows whose ids cannot be had are all sent."""
    cost = _ROW_COST * ranges.count(which)
    try:
        log = await _load(context, settings)
        if settings.body:
            ids = await offload(cost, list, _places_in_requests(pieces, which))
        else:
            keys = await _keys(context, settings.key, pieces, which, frames, columns)
            name = settings.key  # part of each id, since a reload can make another column the key
            ids = await offload(cost, lambda: [_id(f"{name} {k}".encode()) if k else None for k in keys])
    except (_NoIds, Refused) as why:
        return Choice(token, which, warning=f"rows land without being deduplicated: {why}")
    return await offload(cost, _first_of_each, log, settings.window, pieces, which, ids, token)


async def record(context: LaneContext, choice: Choice) -> None:
    """Once the chosen rows have landed, and before the cursor says so."""
    settings, log, warning = context.table.dedupe, context.ids, choice.warning
    if warning:
        context.warn_once(Caveat(warning, "see `dedupe` in the manual"))
    if settings and log and choice.ids:
        newest = max(at for _, at in choice.ids)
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


def _first_of_each(
    log: IdLog, window: float, pieces: Pieces, which: Ranges, ids: list[bytes | None], token: str
) -> Choice:
    own, kept, repeats = log.added_by(token), dict[bytes, float](), list[int]()
    for row, row_id, at in zip(ranges.each(which), ids, _times(pieces, which), strict=True):
        if row_id is not None:
            seen = kept.get(row_id) or (None if row_id in own else log.last_seen(row_id))
            if seen is not None and abs(at - seen) < window:
                repeats.append(row)
            else:
                kept[row_id] = at
    dropped = ranges.of(repeats)
    return Choice(token, ranges.minus(which, dropped), pieces.rows(dropped), list(kept.items()))


async def _keys(
    context: LaneContext, name: str, pieces: Pieces, which: Ranges, frames: bytes, columns: tuple[Column, ...]
) -> list[str]:
    """Each row's key as ClickHouse reads it, so that all spellings of a value are one. Empty for none."""
    shape, count = pieces.statement.shape, ranges.count(which)
    if not (column := next((c for c in columns if c.name == name), None)):
        raise _NoIds(f"dedupe.key, {name!r}, is no column of the table")
    if column not in filled_columns(shape, columns):
        if column.default_kind in ("MATERIALIZED", "ALIAS"):
            raise _NoIds(f"dedupe.key, {name!r}, is {column.default_kind}: name a column that rows carry")
        return [""] * count
    if not pieces.are_rows:
        raise _NoIds(f"their {shape.format} cannot be taken apart")
    key, kind = quote_name(name), column.type

    async def read(as_type: str, blank: str = "0") -> list[str]:
        typed = [Column(c.name, as_type if c is column else c.type, c.default_kind) for c in columns]
        value = f"if({blank} OR toString({key}) = toString(toUUID('{'0' * 32}')), '', hex(toString({key})))"
        source = await offload(8 * len(frames), lambda: rows_of(shape, typed, decompress(frames)))
        keys = await _ask(context, shape, f"SELECT groupArray(ifNull({value}, '')) AS keys FROM {source}")
        if len(keys) != count:
            raise _NoIds(f"ClickHouse counts the rows of their {shape.format} differently")
        return keys

    if pieces.format.is_binary or "AndTypes" in shape.format or kind.startswith(_NEVER_NULLABLE):
        # Here a key that was left out cannot be told from its column's default.
        return await read(
            kind, f"{key} = {default_of(column)} OR {key} = defaultValueOfTypeName({quote_string(kind)})"
        )
    kind = kind.removeprefix("LowCardinality(").removesuffix(")") if kind.startswith("LowCard") else kind
    keys = await read(kind if kind.startswith("Nullable") else f"Nullable({kind})")
    if b"0".hex() in keys:  # ClickHouse also reads empty text as the number 0
        return [text and found for text, found in zip(await read("Nullable(String)"), keys, strict=True)]
    return keys


async def _ask(context: LaneContext, shape: Shape, query: str) -> list[str]:
    try:
        (found,) = await context.inserter.query(
            query, replace(shape, token=""), more=_IN_ORDER | _NUMBERS_AS_TEXT
        )
    except ClickHouseError as error:
        if error.failure.kind is Kind.SERVER:
            raise Stuck(error.failure) from None
        # If a row is the cause, the insert fails too, and the search for that row comes here again.
        advice = "the login needs GRANT CREATE TEMPORARY TABLE ON *.*"
        raise _NoIds(f"reading their keys failed with code {error.failure.code}; {advice}") from None
    return list(found["keys"])


def _places_in_requests(pieces: Pieces, which: Ranges) -> Iterator[bytes | None]:
    """A row is named by its request's content and its place there. A replayed row has no request any more."""
    for part, places in pieces.places(which):
        header, sent = part.chunk.header, pieces.statement.as_sent(part)
        request = _id(repr(sent.header.shape).encode() + sent.frame)
        if sent is not part.chunk:  # its places count from the start of one block of the request
            request += b"block at %d:" % header.ordinal
        yield from (None if header.replay else _id(b"%s%d" % (request, place)) for place in places)


def _times(pieces: Pieces, which: Ranges) -> Iterator[float]:
    rows = ranges.each(which)
    row = next(rows, None)
    for (_, stop), at, _ in pieces.origins():
        while row is not None and row < stop:
            yield at
            row = next(rows, None)


def _id(key: bytes) -> bytes:
    return hashlib.blake2b(key, digest_size=ID_BYTES).digest()
