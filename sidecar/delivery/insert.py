"""The second step of delivery: sends one insert, and returns its failure or nothing."""

import secrets
from dataclasses import dataclass

from msgspec.structs import replace

from sidecar.clickhouse.changes import Change
from sidecar.clickhouse.classify import is_unexplained
from sidecar.clickhouse.expected import with_expectations
from sidecar.clickhouse.pipeline import NULL
from sidecar.clickhouse.read_back import Gap, select_missing
from sidecar.delivery.rows import Rows, Target
from sidecar.formats.compression import decompress
from sidecar.lanes.records import Sent
from sidecar.model import Failure, Kind, Shape
from sidecar.tasks import offload


@dataclass(frozen=True)
class Insert:
    shape: Shape
    frames: bytes
    """The body, as zstd frames."""
    token: str
    rows: int
    cast: Change | None = None
    """Set if the rows are read by the old columns of this change, and cast to the new."""
    rows_apart: bool = False
    """Each row is parsed in a block of its own."""


async def send(insert: Insert, target: Target, query_id: str) -> Failure | None:
    """The failure is `refused` only if this insert is known to have written nothing."""
    if not insert.rows:
        return None
    inserter, shape, cast = target.inserter.under({"query_id": query_id}), insert.shape, insert.cast
    if cast:
        body = await offload(8 * len(insert.frames), decompress, insert.frames)
        values, source = await offload(len(body), cast.old_values, body)
        failure = await inserter.insert_select(
            shape, values, source, insert.token, rows_apart=insert.rows_apart
        )
    else:
        shape, frames = with_expectations(shape, insert.frames, target.definition.columns)
        failure = await inserter.insert(shape, frames, insert.token, rows_apart=insert.rows_apart)
    if not failure:
        return None
    pipeline = target.definition.pipeline
    if failure.kind is Kind.VIEW and pipeline.engine == NULL and pipeline.is_all_or_nothing:
        return replace(failure, refused=True)
    if cast and (failure.kind is Kind.STATEMENT or is_unexplained(failure) or "TEMPORARY" in failure.message):
        return replace(failure, kind=Kind.ROW, refused=True)  # these rows cannot be read the old way
    return failure


async def fill_gap(gap: Gap, rows: Rows, target: Target, sent: Sent) -> Failure | None:
    """Inserts into one table the rows that an attempt has left missing there.

    It runs under the attempt's id, so that it is waited for. Its entry in the log would pass for the
    attempt's, so it leaves none.
    """
    subquery = await offload(rows.pieces.size(rows.sent), rows.as_subquery, rows.sent, target)
    values, source = select_missing(target.definition.pipeline, gap, subquery)
    inserter = target.inserter.on(target.client.replica(sent.before.url))
    inserter = inserter.under({"query_id": sent.query_id, "log_queries": 0}, gap.node.table)
    return await inserter.insert_select(rows.shape, values, source, secrets.token_hex(16), rows_apart=False)
