"""The rows of a statement that are neither in the table nor among the dead letters yet."""

import contextlib
from collections.abc import Iterable, Sequence

from sidecar import ranges
from sidecar.delivery import search
from sidecar.delivery.batch import Doubt, Pieces, Statement
from sidecar.delivery.context import LaneContext
from sidecar.delivery.diverter import Advance, Diverter
from sidecar.model import Failure, Reason
from sidecar.queue.chunk import Cause
from sidecar.queue.records import Search, Verdict
from sidecar.tasks import offload


class Remainder:
    """Each `divert` method may raise `Full` or `TooLarge`. What it had stored by then stays stored."""

    def __init__(
        self,
        context: LaneContext,
        diverter: Diverter,
        statement: Statement,
        memory: contextlib.AsyncExitStack,
    ) -> None:
        self.statement = statement
        self._context = context
        self._progress = context.progress
        self._diverter = diverter
        self._memory = memory
        self._pieces: Pieces | None = None

    @property
    def is_empty(self) -> bool:
        state = self._progress.intent.search
        return state is not None and not state.rows

    async def pieces(self) -> Pieces:
        """Decompresses the statement at the first call, which the healthy path never makes."""
        if self._pieces is None:
            size, unpacked = self.statement.size, self._context.shared.unpacked
            await self._memory.enter_async_context(unpacked.hold(self._context.lane.id, size, least=size))
            self._pieces = await offload(size, Pieces, self.statement)
        return self._pieces

    async def state(self) -> Search:
        return self._progress.intent.search or Search((await self.pieces()).all)

    async def finish_diversion(self) -> None:
        """Completes one that a crash cut short."""
        if self._progress.intent.diversion:
            await self._diverter.finish(await self.pieces())

    async def divert(self, verdicts: Sequence[Verdict], advance: Advance = search.without) -> None:
        await self._diverter.divert(await self.pieces(), verdicts, advance)

    async def divert_each(self, rows: Iterable[tuple[int, Cause]]) -> None:
        by_cause: dict[Cause, list[int]] = {}
        for row, cause in rows:
            by_cause.setdefault(cause, []).append(row)
        await self.divert([Verdict(ranges.of(some), cause) for cause, some in by_cause.items()])

    async def divert_rejected(self) -> None:
        """For a statement of rows that intake found invalid."""
        header, rows = self.statement.parts[0].chunk.header, ranges.each((await self.state()).rows)
        await self.divert_each((row, header.causes[header.entries[row].cause]) for row in rows)

    async def divert_doubt(self, cause: Cause) -> None:
        """The attempt in doubt, if there is one, as one letter that keeps its token."""
        if (fingerprint := self._progress.intent.doubt) is not None:
            pieces, which = await self.pieces(), search.attempt(await self.state())
            await self._diverter.divert_whole(
                pieces, Verdict(which, cause), Doubt(pieces.token(which), fingerprint)
            )

    async def divert_all(self, cause: Cause) -> None:
        await self.divert_doubt(cause)
        pieces, rows = await self.pieces(), (await self.state()).rows
        if self.statement.shape.token and rows == pieces.all:
            await self._diverter.divert_whole(pieces, Verdict(rows, cause), None)
        elif rows:
            await self.divert([Verdict(rows, cause)])
        self._progress.note_intent(search=Search(()))


def cause_of(reason: Reason, failure: Failure) -> Cause:
    return Cause(reason, failure.code, failure.message)
