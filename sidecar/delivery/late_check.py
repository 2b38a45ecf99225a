"""Checks rows of /v1/ingest at delivery: those that intake could not check, or did by old columns."""

import io
from typing import NamedTuple

from sidecar.delivery.context import LaneContext
from sidecar.delivery.pending import Frame
from sidecar.formats.compression import compress
from sidecar.model import Column, Shape
from sidecar.schema import Checker, Options, Reject
from sidecar.schema.pieces import check_in_pieces
from sidecar.tasks import offload

ROWS_AT_ONCE = 20_000
"""How many rows are checked past the first invalid one, which bounds the memory and the cursor's size."""
_COST = 64
"""Checking a byte takes about this many times as long as compressing it."""


class Result(NamedTuple):
    frames: list[Frame]
    """The rows as they are to be sent. They count only if there are no rejects."""
    rejects: list[Reject]
    truncated: set[str]


async def check(
    context: LaneContext, shape: Shape, data: bytes, columns: tuple[Column, ...] | None = None
) -> Result:
    """Against `columns`, or else against the table as `describe` last found it."""
    options = Options.from_pairs(shape.check or ())
    checker = (
        Checker(columns, options, context.described.timezone) if columns else context.known.checker(options)
    )
    assert checker
    checked = await offload(_COST * len(data), _check, checker, data)
    if checked.truncated and not checked.rejects:  # the reply that would have said so has long gone
        context.log.warning(
            "times lost the digits that their columns do not keep", columns=sorted(checked.truncated)
        )
    return checked


def _check(checker: Checker, data: bytes) -> Result:
    result, rows = Result([], [], set()), 0
    for piece in check_in_pieces(checker, io.BytesIO(data)):
        result.rejects.extend(piece.rejects)
        result.truncated.update(piece.truncated)
        rows += piece.rows
        if not result.rejects:
            result.frames.append(Frame(compress(piece.data), piece.rows))
        elif rows + len(result.rejects) - result.rejects[0].index >= ROWS_AT_ONCE:
            break
    return result
