"""Finds the rows to blame for a refused insert: by dry run where that can tell, else by real inserts."""

from sidecar import ranges
from sidecar.clickhouse.classify import row_hint
from sidecar.delivery import definitions, search
from sidecar.delivery.context import LaneContext, Stuck
from sidecar.delivery.dry_run import Parse, find_unparsable
from sidecar.delivery.remainder import Remainder, cause_of
from sidecar.model import Failure, Kind, Reason
from sidecar.queue.chunk import Cause
from sidecar.queue.records import Verdict
from sidecar.ranges import Ranges


class Sifter:
    def __init__(self, context: LaneContext, remainder: Remainder) -> None:
        self._context = context
        self._remainder = remainder
        # Rows under a check are not sent as they are stored, and the check has parsed them already.
        self._dry_run_helps = remainder.statement.shape.check is None

    async def sift(self, failure: Failure) -> None:
        """After an attempt met a bad row and wrote nothing: diverts rows, or narrows the next attempt."""
        remainder, state = self._remainder, await self._remainder.state()
        tried = search.attempt(state)
        if ranges.count(tried) == 1:
            verdict = Verdict(tried, cause_of(Reason.BAD_ROW, failure))
            await remainder.divert([verdict], lambda state, _: search.found_bad(state))
        elif not (self._dry_run_helps and await self._divert_unparsable(state.rows, failure)):
            self._dry_run_helps = False
            hint = row_hint(failure) if (await remainder.pieces()).format.has_records else None
            self._context.progress.note_intent(search=search.refused(state, hint))

    async def give_up(self, rows: Ranges, bad: int, last: Failure) -> None:
        error = (
            f"not tried alone, after {bad} bad rows in its batch: replay it once the cause is mended. "
            f"{last.message}"
        )
        await self._remainder.divert([Verdict(rows, Cause(Reason.MOSTLY_BAD, last.code, error))])

    async def is_unparsable(self) -> bool:
        """If the current attempt is, it cannot have reached the table."""
        if self._remainder.statement.shape.check is not None:
            return False
        parse = await self._parser()
        failure = await parse(search.attempt(await self._remainder.state()))
        return failure is not None and failure.kind is Kind.ROW

    async def _divert_unparsable(self, rows: Ranges, failure: Failure) -> bool:
        """Says whether there were any."""
        found = await find_unparsable(rows, await self._parser())
        if found.unavailable and found.unavailable.kind is Kind.SERVER and not found.bad:
            raise Stuck(found.unavailable)
        await self._remainder.divert_each(
            (row, cause_of(Reason.BAD_ROW, refusal)) for row, refusal in found.bad.items()
        )
        if found.hopeless:
            await self.give_up(found.hopeless, len(found.bad), failure)
        return bool(found.bad)

    async def _parser(self) -> Parse:
        context, shape = self._context, self._remainder.statement.shape
        pieces, columns = await self._remainder.pieces(), (await definitions.fresh(context)).columns

        async def parse(which: Ranges) -> Failure | None:
            context.checkpoint()
            return await context.inserter.dry_run(shape, pieces.body(which), columns)

        return parse
