"""Asks ClickHouse what `decide` must know about a failed insert. Nothing here writes a row."""

import dataclasses
import hashlib
import itertools
import time
from collections.abc import Callable, Iterable

import msgspec
from msgspec.structs import replace

from sidecar import ranges
from sidecar.clickhouse import codes
from sidecar.clickhouse.describe import Definition
from sidecar.clickhouse.inserts import listed_names
from sidecar.clickhouse.pipeline import NULL
from sidecar.clickhouse.views import views_take_a_usual_row
from sidecar.delivery import schema_changes
from sidecar.delivery.batch import Statement
from sidecar.delivery.decide import Evidence, explained, may_be_a_row, own_failure
from sidecar.delivery.pieces import Pieces
from sidecar.delivery.rows import WINDOW_BYTES, Rows, Target
from sidecar.delivery.search import SAMPLE, BadRowSearch, check_views
from sidecar.lanes.records import Cursor, Search
from sidecar.model import Failure, Kind, Reason, Shape

_BAD_SHAPES_REMEMBERED = 32


async def gather_evidence(
    failure: Failure,
    rows: Rows,
    target: Target,
    cursor: Cursor,
    later: Iterable[Statement],
    checkpoint: Callable[[], None],
    *,
    same_views: bool,
) -> Evidence:
    """`target` is the table as described after the failure, and `later` are the batch's next statements."""
    assert cursor.intent
    intent, pieces, own = cursor.intent, rows.pieces, own_failure(failure)
    has_landed = intent.landed and same_views
    evidence = Evidence(
        failure,
        intent.search or Search(pieces.all),
        in_doubt=intent.doubt is not None,
        changed_since_doubt=intent.doubt != target.fingerprint,
        dropped_column=schema_changes.dropped_column(failure.message, target.versions),
        takes_other_rows=has_landed,
        are_rows=pieces.are_rows,
        cast=str(rows.cast or ""),
        replayed=pieces.replayed,
        grace_is_over=_grace_is_over(failure, pieces.statement.shape, cursor, target.statement_grace),
        keeps_dead_letters=target.settings.dead_letters.enabled,
    )
    if _met_a_lagging_replica(failure, pieces.statement.shape, target.definition):
        lag = explained(replace(failure, kind=Kind.SERVER), "a replica has not applied the last ALTER yet")
        return dataclasses.replace(evidence, probe_failure=lag)
    if own.kind not in (Kind.ROW, Kind.TOO_BIG) and (probe_failure := await target.inserter.probe()):
        return dataclasses.replace(evidence, probe_failure=probe_failure)
    if not (may_be_a_row(own) and evidence.keeps_dead_letters):
        return evidence
    search = BadRowSearch(rows, target, failure, checkpoint)
    if failure.kind is Kind.VIEW and pieces.are_rows:
        finding = await search.in_views()
        # A view that fails on every row is broken, and makes no row bad.
        if not (finding.some_pass or has_landed or await _views_work(own, rows, target, later)):
            return dataclasses.replace(evidence, refuses_every_row=bool(finding.bad))
    elif own.kind is Kind.ROW and own.refused and ranges.count(rows.attempt) == 1:
        return evidence
    else:
        finding = await search.in_table()
    return dataclasses.replace(evidence, bad_rows=finding.verdicts(pieces.replayed))


def with_bad_shape(bad_shapes: tuple[str, ...], shape: Shape, message: str) -> tuple[str, ...]:
    """Remembers a mistake that has had its grace, so that it holds the lane only once."""
    entry = ":".join(_marks(shape, message))
    return (*without_bad_shape(bad_shapes, shape), entry)[-_BAD_SHAPES_REMEMBERED:]


def without_bad_shape(bad_shapes: tuple[str, ...], shape: Shape) -> tuple[str, ...]:
    return tuple(entry for entry in bad_shapes if not entry.startswith(_marks(shape, "")[0]))


def digest(value: object) -> str:
    return hashlib.sha256(msgspec.json.encode(value)).hexdigest()[:12]


def _met_a_lagging_replica(failure: Failure, shape: Shape, definition: Definition) -> bool:
    """Whether the insert was refused for want of a column that another replica has just shown."""
    writable = {c.name for c in definition.columns if c.default_kind in ("", "DEFAULT", "EPHEMERAL")}
    lacks_column = failure.kind is Kind.STATEMENT and failure.code == codes.NO_SUCH_COLUMN_IN_TABLE
    return lacks_column and definition.can_lag and writable.issuperset(listed_names(shape))


def _marks(shape: Shape, message: str) -> tuple[str, str]:
    """Either is enough to know a mistake again: a client that varies a setting sends many shapes."""
    return digest(replace(shape, token="")), digest(message)


def _grace_is_over(failure: Failure, shape: Shape, cursor: Cursor, grace: float) -> bool:
    remembered = {mark for entry in cursor.bad_shapes for mark in entry.split(":")}
    if failure.kind is Kind.STATEMENT and remembered.intersection(_marks(shape, failure.message)):
        return True
    trouble = cursor.trouble
    return trouble is not None and trouble.kind is Kind.STATEMENT and time.time() - trouble.since >= grace


async def _views_work(failure: Failure, rows: Rows, target: Target, later: Iterable[Statement]) -> bool:
    """Whether the views are known to take some row, although they refuse each of these."""
    if any(reason == Reason.BAD_ROW for _, _, reason in rows.pieces.origins()):
        return True  # these rows are replayed, and were found bad before
    small = (each for each in later if each.size <= WINDOW_BYTES and not each.rejected)
    for statement in itertools.islice(small, SAMPLE):
        pieces = Pieces(statement)
        if not await check_views(Rows(pieces, pieces.all), target, ranges.head(pieces.all, 1)):
            return True
    if ranges.count(rows.sent) >= SAMPLE:
        return False
    definition = target.definition
    if definition.engine == NULL and failure.kind is Kind.ROW:
        return True  # the table keeps no row to compare with, and the code blames a value
    return await views_take_a_usual_row(target.inserter, definition.pipeline, definition.columns)
