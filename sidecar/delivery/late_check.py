"""Checks rows of /v1/ingest at delivery: those that intake could not check, or did by old columns."""

import io

from sidecar.delivery.context import LaneContext
from sidecar.delivery.pending import Frame
from sidecar.formats.compression import compress
from sidecar.model import Column, Shape
from sidecar.schema.checker import Checker, Reject
from sidecar.schema.options import Options
from sidecar.schema.pieces import check_in_pieces
from sidecar.tasks import offload

ROWS_AT_ONCE = 20_000
"""How many rows are checked past the first invalid one, which bounds the memory and the cursor's size."""
_COST = 64
"""Checking a byte takes about this many times as long as compressing it."""


async def check(
    context: LaneContext, shape: Shape, data: bytes, columns: tuple[Column, ...] | None = None
) -> tuple[list[Frame], list[Reject]]:
    """The rows to send, which count only if there are no rejects.

    They are checked against `columns`, or else against the table as `describe` last found it.
    """
    options, zone = Options.from_pairs(shape.check or ()), context.described.timezone
    checker = Checker(columns, options, zone) if columns else context.known.checker(options)
    assert checker
    frames, rejects, truncated = await offload(_COST * len(data), _check, checker, data)
    if truncated and not rejects:  # the reply that would have said so has long gone
        context.log.warning("times lost the digits that their columns do not keep", columns=sorted(truncated))
    return frames, rejects


def _check(checker: Checker, data: bytes) -> tuple[list[Frame], list[Reject], frozenset[str]]:
    frames, rejects, rows, truncated = list[Frame](), list[Reject](), 0, frozenset[str]()
    for piece in check_in_pieces(checker, io.BytesIO(data)):
        rejects += piece.rejects
        rows, truncated = rows + piece.rows, truncated | piece.truncated
        if not rejects:
            frames.append(Frame(compress(piece.data), piece.rows))
        elif rows + len(rejects) - rejects[0].index >= ROWS_AT_ONCE:
            break
    return frames, rejects, truncated
