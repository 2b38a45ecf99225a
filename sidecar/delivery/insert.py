"""The second step of delivery: sends one insert, and returns its failure or nothing."""

import dataclasses
import secrets
from collections.abc import Mapping
from dataclasses import dataclass

from msgspec.structs import replace

from sidecar.clickhouse import codes
from sidecar.clickhouse.classify import is_unexplained
from sidecar.clickhouse.describe import Caveat
from sidecar.clickhouse.expected import with_expectations
from sidecar.clickhouse.inserts import Inserter
from sidecar.clickhouse.pipeline import NULL
from sidecar.clickhouse.read_back import Gap, select_missing
from sidecar.delivery.rows import Rows, Target
from sidecar.formats.compression import compress
from sidecar.lanes.records import Sent
from sidecar.model import Failure, Kind, Shape
from sidecar.tasks import offload


@dataclass(frozen=True)
class Select:
    values: Mapping[str, str]
    """An expression over `source` for each column."""
    source: str
    streams: bool = False
    """`source` reads the insert's body. Otherwise the rows are in its text."""
    without_rows: str = ""
    """In that case, the same source for no rows."""


@dataclass(frozen=True)
class Insert:
    shape: Shape
    frames: list[bytes]
    """The body, as zstd frames."""
    token: str
    rows: int
    select: Select | None = None
    """Set if the rows are inserted by a query."""
    is_cast: bool = False
    """That query reads them by columns that the table had earlier."""
    rows_apart: bool = False
    """Each row is parsed in a block of its own."""

    @property
    def is_joined(self) -> bool:
        """Whether ClickHouse joins the blocks that it parses, which changes what it makes of the token."""
        return bool(self.select and not self.select.streams)


async def send(insert: Insert, target: Target, query_id: str) -> Failure | None:
    """The failure is `refused` only if this insert is known to have written nothing."""
    if not insert.rows:
        return None
    inserter = target.inserter.under({"query_id": query_id})
    failure = await _send(insert, inserter, target)
    if failure and await _is_fault_of_select(failure, insert, target):
        message = (
            f"defaults get the time of delivery, since INSERT … SELECT is refused with code {failure.code}"
        )
        target.warn(Caveat(message, 'see `sidecar check`, or set default_time = "delivered" for the table'))
        failure = await _send(dataclasses.replace(insert, select=None), inserter, target)
    if not failure:
        return None
    pipeline = target.definition.pipeline
    if failure.kind is Kind.VIEW and pipeline.engine == NULL and pipeline.is_all_or_nothing:
        return replace(failure, refused=True)
    is_unreadable = (
        failure.kind is Kind.STATEMENT or is_unexplained(failure) or "TEMPORARY" in failure.message
    )
    if insert.is_cast and is_unreadable:
        return replace(failure, kind=Kind.ROW, refused=True)  # these rows cannot be read the old way
    return failure


async def _send(insert: Insert, inserter: Inserter, target: Target) -> Failure | None:
    shape, token, select, apart = insert.shape, insert.token, insert.select, insert.rows_apart
    if not select:
        shape, frames = with_expectations(shape, insert.frames, target.definition.columns)
        return await inserter.insert(shape, frames, token, rows_apart=apart)
    if select.streams:
        return await inserter.insert_streamed(
            shape, select.values, select.source, insert.frames, token, rows_apart=apart
        )
    return await inserter.insert_select(shape, select.values, select.source, token, rows_apart=apart)


async def _is_fault_of_select(failure: Failure, insert: Insert, target: Target) -> bool:
    """Whether the query that gives rows their times fails by itself, as for want of a grant."""
    select = insert.select
    if not select or insert.is_cast or failure.kind in (Kind.SERVER, Kind.TOO_BIG, Kind.VIEW):
        return False
    if failure.code in codes.GRANT:
        return failure.refused and "TEMPORARY" in failure.message
    empty = dataclasses.replace(select, source=select.without_rows or select.source)
    probe = await _send(
        dataclasses.replace(insert, frames=[compress(b"")], token="", select=empty), target.inserter, target
    )
    if not probe or probe.code != failure.code:
        return False
    # A plain insert of the same shape must pass. Some formats have no empty body, which only `input` reads.
    shape = insert.shape if select.streams else replace(insert.shape, format=Shape().format)
    return not await target.inserter.probe(shape)


async def fill_gap(gap: Gap, rows: Rows, target: Target, sent: Sent) -> Failure | None:
    """Inserts into one table the rows that an attempt has left missing there.

    It runs under the attempt's id, so that it is waited for. Its entry in the log would pass for the
    attempt's, so it leaves none.
    """
    subquery = await offload(rows.pieces.size(rows.sent), rows.as_subquery, rows.sent, target)
    values, source = select_missing(target.definition.pipeline, gap, subquery)
    inserter = target.inserter.on(target.replica_that_got(sent))
    inserter = inserter.under({"query_id": sent.query_id, "log_queries": 0}, gap.node.table)
    return await inserter.insert_select(rows.shape, values, source, secrets.token_hex(16), rows_apart=False)
