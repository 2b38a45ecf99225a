"""Keeps the chunks of a batch in order, for a table where that matters.

A batch puts all chunks of one shape into one insert, so a chunk can overtake earlier ones of other shapes.
Keeping them all in order takes an insert for each change of shape. To spare most of those, ClickHouse is
asked for the rows' sorting keys, and a chunk may still overtake those with which it shares no key.
"""

import itertools
from collections.abc import Sequence

from sidecar import ranges
from sidecar.batching import in_groups
from sidecar.catalog import CachedSchema
from sidecar.clickhouse.inserts import IN_ORDER, Inserter, rows_of
from sidecar.clickhouse.order import conflict_key
from sidecar.delivery import schema_changes
from sidecar.delivery.batch import Batch, Statement, group_of
from sidecar.delivery.context import LaneContext
from sidecar.lanes.chunk import Stored
from sidecar.model import ClickHouseError, Kind
from sidecar.ranges import Ranges
from sidecar.tasks import offload

MAX_RANGES = 200
"""The intent lists the chunks that keep their place. Once it has this many ranges, all later chunks do."""

_FEW_INSERTS = 4
"""So many more inserts cost no more than the queries that could spare them."""
_QUERY_BYTES = 1 << 20
_LOOK_SECONDS = 5

Keys = Sequence[int] | None
"""The hashes of a chunk's sorting keys. None if they are not known, so that it may hold any."""


async def choose_order(context: LaneContext, batch: Batch, *, asks: bool) -> Ranges:
    """For a new intent: the chunks that must overtake no other. Without `asks`, ClickHouse is left alone."""
    inserted = [group_of(part) for part in batch.parts if not part.chunk.header.rejected]
    further_inserts = sum(1 for _ in itertools.groupby(inserted)) - len(set(inserted))
    if not further_inserts:
        return ()

    catalog, key = context.shared.catalog, context.lane.key
    if asks:
        await catalog.refresh(key, patience=_LOOK_SECONDS, at_once=True)
    schema = catalog.get_and_schedule_refresh(key)
    if not context.table.keeps_order(not schema.definition or schema.definition.is_order_sensitive):
        return ()
    every_chunk = ranges.span(0, len(batch.parts))
    if not (asks and schema.is_current) or context.table.keep_order or further_inserts <= _FEW_INSERTS:
        return every_chunk
    if not schema.definition or schema.definition.has_unseen_tables:
        return every_chunk
    try:
        keys = await _read_keys(context, batch, schema)
    except ClickHouseError:
        return every_chunk
    return await offload(batch.size, keep_in_place, batch.parts, keys)


async def keeps_order_while_failing(context: LaneContext) -> bool:
    """Goes by the table as it was last seen, which after a restart must first be read from NATS."""
    definition = context.definition
    if not definition:
        definition = (
            await context.shared.catalog.refresh_if_stale(context.lane.key, _LOOK_SECONDS)
        ).definition
    return context.table.keeps_order(bool(definition and definition.is_order_sensitive))


def keep_in_place(parts: Sequence[Stored], keys: Sequence[Keys]) -> Ranges:
    """The chunks that would overtake a row with one of their keys, if they joined their shape's statement."""
    kept: list[int] = []
    statement_of_group: dict[object, int] = {}
    statement_of_key: dict[int, int] = {}
    last = last_with_unknown_keys = -1
    for number, (part, own_keys) in enumerate(zip(parts, keys, strict=True)):
        if part.chunk.header.rejected:
            continue
        earliest = last
        if own_keys is not None:
            holders = map(statement_of_key.get, own_keys, itertools.repeat(-1))
            earliest = max(last_with_unknown_keys, max(holders, default=-1))

        statement = statement_of_group.get(group_of(part))
        if statement is None or statement < earliest:
            kept.append(number)
            last += 1
            statement = statement_of_group[group_of(part)] = last
        if own_keys is None:
            last_with_unknown_keys = statement
        else:
            statement_of_key.update(dict.fromkeys(own_keys, statement))

    found = ranges.of(kept)
    if len(found) > MAX_RANGES:
        return ranges.union(found, ranges.span(found[MAX_RANGES - 1][0], len(parts)))
    return found


async def _read_keys(context: LaneContext, batch: Batch, schema: CachedSchema) -> list[Keys]:
    """For each of the batch's chunks. Raises `ClickHouseError` if the server fails."""
    assert schema.definition
    definition, key = schema.definition, conflict_key(schema.definition.pipeline)
    inserter = Inserter(context.tenant.client, context.lane.key.table, context.table.settings, definition)
    digest = f"toUInt32(cityHash64(formatRow('RowBinary', tuple({key}))))"
    found: dict[tuple[int, int], Keys] = {}
    for statement in batch.statements:
        if not (key and _is_read_as_stored(statement, schema)):
            continue
        shape = statement.shape
        # A chunk that is larger than a query is worth an insert of its own.
        small = (part for part in statement.parts if part.chunk.header.size <= _QUERY_BYTES)
        for parts in in_groups(small, lambda part: part.chunk.header.size, _QUERY_BYTES):
            context.checkpoint()
            body = shape.header + b"".join(part.chunk.data() for part in parts)
            query = f"SELECT groupArray({digest}) AS keys FROM {rows_of(shape, definition.columns, body)}"
            try:
                (answer,) = await inserter.query(query, shape, more=IN_ORDER)
            except ClickHouseError as error:
                if error.failure.kind is Kind.SERVER:
                    raise
                continue  # a row is bad, or the login lacks the grant
            ends = list(itertools.accumulate((part.chunk.header.rows for part in parts), initial=0))
            if ends[-1] == len(answer["keys"]):
                for part, (start, stop) in zip(parts, itertools.pairwise(ends), strict=True):
                    found[part.first, part.number] = answer["keys"][start:stop]
    return [found.get((part.first, part.number)) for part in batch.parts]


def _is_read_as_stored(statement: Statement, schema: CachedSchema) -> bool:
    if statement.alone or statement.rejected or statement.renames or statement.shape.check is not None:
        return False
    return not schema_changes.may_concern(statement.shape, statement.oldest, schema.versions)
