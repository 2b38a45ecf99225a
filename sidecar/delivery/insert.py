"""The second step of delivery: sends one insert, and returns its failure or nothing."""

from dataclasses import dataclass

from msgspec.structs import replace

from sidecar.clickhouse.changes import Change
from sidecar.clickhouse.classify import is_unexplained
from sidecar.clickhouse.pipeline import NULL
from sidecar.delivery.rows import Target
from sidecar.formats.compression import decompress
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


async def send(insert: Insert, target: Target) -> Failure | None:
    """The failure is `refused` only if this insert is known to have written nothing."""
    if not insert.rows:
        return None
    failure = await _send_once(insert, target)
    if failure and is_unexplained(failure):
        # A code that we do not know could have come after the commit. Had it, the same insert would now be
        # dropped with an OK, or would meet another fault.
        code = failure.code
        failure = await _send_once(insert, target)
        if failure:
            return replace(failure, refused=failure.code == code)
    return failure


async def _send_once(insert: Insert, target: Target) -> Failure | None:
    inserter, shape, cast = target.inserter, insert.shape, insert.cast
    if cast:
        body = await offload(8 * len(insert.frames), decompress, insert.frames)
        values, source = await offload(len(body), cast.old_values, body)
        failure = await inserter.insert_select(
            shape, values, source, insert.token, rows_apart=insert.rows_apart
        )
    else:
        failure = await inserter.insert(shape, insert.frames, insert.token, rows_apart=insert.rows_apart)
    if not failure:
        return None
    pipeline = target.definition.pipeline
    if failure.kind is Kind.VIEW and pipeline.engine == NULL and pipeline.is_all_or_nothing:
        return replace(failure, refused=True)
    if cast and (failure.kind is Kind.STATEMENT or is_unexplained(failure) or "TEMPORARY" in failure.message):
        return replace(failure, kind=Kind.ROW, refused=True)  # these rows cannot be read the old way
    return failure
