"""Checks rows of /v1/ingest at delivery: those that intake could not check, or did by old columns."""

import io

from sidecar.delivery.context import LaneContext
from sidecar.formats.compression import compress
from sidecar.model import Column, Shape
from sidecar.schema import Checked, Checker, Options, Reject
from sidecar.schema.pieces import check_in_pieces
from sidecar.tasks import offload

ROWS_AT_ONCE = 20_000
"""How many rows are checked past the first invalid one, which bounds the memory and the cursor's size."""
_COST = 64
"""Checking a byte takes about this many times as long as compressing it."""


async def check(
    context: LaneContext, shape: Shape, data: bytes, columns: tuple[Column, ...] | None = None
) -> Checked:
    """The result's data is zstd frames, and counts only if there are no rejects.

    The rows are checked against `columns`, or else against the table as `describe` last found it.
    """
    assert context.definition
    options = Options.from_pairs(shape.check or ())
    checker = (
        Checker(columns, options, context.definition.timezone) if columns else context.known.checker(options)
    )
    assert checker
    checked = await offload(_COST * len(data), _check, checker, data)
    if checked.truncated and not checked.rejects:  # the reply that would have said so has long gone
        context.log.warning(
            "times lost the digits that their columns do not keep", columns=sorted(checked.truncated)
        )
    return checked


def _check(checker: Checker, data: bytes) -> Checked:
    frames, rejects, rows, truncated = io.BytesIO(), list[Reject](), 0, frozenset[str]()
    for piece in check_in_pieces(checker, io.BytesIO(data)):
        rejects += piece.rejects
        rows, truncated = rows + piece.rows, truncated | piece.truncated
        if not rejects:
            frames.write(compress(piece.data))
        elif rows + len(rejects) - rejects[0].index >= ROWS_AT_ONCE:
            break
    return Checked(frames.getvalue(), rows, rejects, truncated)
