"""Finds the rows to blame for a refused insert: by dry runs where they can tell, else by real inserts."""

import math
import random
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from sidecar import ranges
from sidecar.clickhouse.classify import is_unexplained, row_hint
from sidecar.delivery.context import LaneContext, Stuck
from sidecar.lanes import transitions
from sidecar.lanes.batch import Pieces
from sidecar.lanes.chunk import Cause
from sidecar.lanes.records import Search, Verdict
from sidecar.model import Failure, Kind, Reason, Shape
from sidecar.ranges import Ranges
from sidecar.tasks import offload

MAX_TRIES = 5000
MAX_QUERIES = 20_000
SAMPLE = 24
FIRST_SAMPLE_AFTER = 32

_PARTS_BEFORE_A_BAD_ROW = 4
_ROWS_TRIED = 16
_SMALLEST_WINDOW = 1000
_SMALLEST_DRY_WINDOW = 64

DryRun = Callable[[Ranges], Awaitable[Failure | None]]
"""Has ClickHouse read these rows without writing them."""


class BadRowFinder:
    def __init__(self, context: LaneContext, shape: Shape) -> None:
        self._context = context
        self._shape = shape
        self._dry_run_helps = True
        self._untried: list[int] | None = None

    async def narrow_down(
        self, pieces: Pieces, search: Search, failure: Failure, cause: Cause, *, dry_run: bool
    ) -> None:
        """After an attempt met a bad row and wrote nothing: diverts rows, or narrows the next attempt."""
        tried = attempt(search)
        if ranges.count(tried) == 1:
            await self._context.writer.write(pieces, [Verdict(tried, cause)], lambda old, _: found_bad(old))
        elif not (dry_run and self._dry_run_helps and await self._divert_unparsable(pieces, search, failure)):
            self._dry_run_helps = False
            hint = row_hint(failure) if pieces.are_rows else None
            self._context.cursor.note(transitions.attempt_changed, refused(search, hint))

    def another_row(self, search: Search) -> tuple[int, ...]:
        """The next of a few rows from across the statement, to see whether the table takes any."""
        if self._untried is None:
            size = ranges.count(search.rows)
            places = {size * step // _ROWS_TRIED for step in range(_ROWS_TRIED)} if size > 1 else set()
            self._untried = [ranges.nth(search.rows, place) for place in sorted(places, reverse=True)]
        self._untried = [row for row in self._untried if ranges.within(search.rows, row, row + 1)]
        return (self._untried.pop(),) if self._untried else ()

    async def refused_by_views(
        self, rows: Ranges, body: Callable[[Ranges], Awaitable[bytes]], *, others_must_pass: bool
    ) -> list[tuple[int, Cause]]:
        """The rows on which a view's query fails. With `others_must_pass`, none if it fails on them all."""

        async def run(which: Ranges) -> Failure | None:
            self._context.checkpoint()
            failure = await self._context.inserter.run_views(self._shape, await body(which))
            return replace(failure, kind=Kind.ROW) if failure and is_unexplained(failure) else failure

        if await run(()):  # the dry run itself does not work, as for want of a grant
            return []
        found = await find_by_dry_run(rows, run)
        if others_must_pass and (found.hopeless or len(found.bad) == ranges.count(rows)):
            return []
        return [(row, cause_of(Reason.BAD_ROW, failure)) for row, failure in found.bad.items()]

    async def give_up(self, pieces: Pieces, rows: Ranges, bad: int, last: Failure) -> None:
        """The search goes on among replayed rows, each of which is owed its own try."""
        if new := ranges.minus(rows, pieces.replayed):
            error = (
                f"not tried alone, after {bad} bad rows in its batch: replay it once their cause is mended"
            )
            await self._context.writer.write(
                pieces, [Verdict(new, Cause(Reason.MOSTLY_BAD, last.code, error))]
            )
        if (search := self._context.cursor.intent.search) and is_hopeless(search):
            self._context.cursor.note(transitions.attempt_changed, replace(search, sampling=False, tries=0))

    async def is_unparsable(self, pieces: Pieces, search: Search, failure: Failure) -> bool:
        refusal = await self._parser(pieces, failure)(attempt(search))
        return refusal is not None and refusal.kind is Kind.ROW

    async def _divert_unparsable(self, pieces: Pieces, search: Search, failure: Failure) -> bool:
        """Says whether there were any."""
        found = await find_by_dry_run(search.rows, self._parser(pieces, failure))
        if found.unavailable and found.unavailable.kind is Kind.SERVER and not found.bad:
            raise Stuck(found.unavailable)
        causes = ((row, cause_of(Reason.BAD_ROW, refusal)) for row, refusal in found.bad.items())
        await self._context.writer.write_each(pieces, causes)
        if found.hopeless:
            await self.give_up(pieces, found.hopeless, len(found.bad), failure)
        return bool(found.bad)

    def _parser(self, pieces: Pieces, failure: Failure) -> DryRun:
        """A code that we do not know counts against a row if the real insert's `failure` has it too."""

        async def parse(which: Ranges) -> Failure | None:
            self._context.checkpoint()
            body = await offload(pieces.size(which), pieces.body, which)
            refusal = await self._context.inserter.dry_run(self._shape, body)
            is_same = refusal and refusal.code == failure.code and is_unexplained(refusal)
            return replace(refusal, kind=Kind.ROW) if refusal and is_same else refusal

        return parse


def cause_of(reason: Reason, failure: Failure) -> Cause:
    return Cause(reason, failure.code, failure.message)


# The search by real inserts, as pure functions. Each insert that succeeds is a part in ClickHouse and each
# that fails is free, so it prefers large attempts that are likely to fail over small ones that will succeed.


def attempt(search: Search) -> Ranges:
    if search.singles:
        return ranges.of(search.singles[:1])
    if search.suspects:
        return ranges.head(search.rows, max(1, search.suspects - search.stride))
    bound = min(filter(None, (search.window, search.ceiling)), default=0)
    return ranges.head(search.rows, bound) if bound else search.rows


def inserted(search: Search) -> Search:
    sent, search = attempt(search), _unlimited(search)
    # The ceiling rises again, or a short want of memory would have the rest written in tiny parts.
    rows = ranges.minus(search.rows, sent)
    ceiling = 2 * search.ceiling if 2 * search.ceiling < ranges.count(rows) else 0
    after = replace(search, rows=rows, ceiling=ceiling, inserts=search.inserts + 1)
    if search.singles:
        # Either the hint was false, or the sample has shown that there are good rows worth searching for.
        return replace(after, singles=(), sampling=False, misled=search.misled or not search.sampling)
    if search.suspects:
        suspects = search.suspects - ranges.count(sent)
        return replace(after, suspects=suspects, stride=_stride(after, suspects), run=0)
    return replace(after, window=min(search.window * (2 if search.run < 2 else 1), ranges.count(rows)), run=0)


def refused(search: Search, hint: int | None) -> Search:
    """After an attempt of several rows met a bad one. `hint` is its alleged place in the attempt."""
    sent = attempt(search)
    size = ranges.count(sent)
    search = replace(search, tries=search.tries + 1)
    if hint is not None and 0 <= hint < size and not search.misled:
        return replace(search, singles=(ranges.nth(sent, hint),))
    keep = search.suspects and search.stride <= size // 2 and not search.bad
    return replace(search, suspects=size, stride=search.stride if keep else _stride(search, size))


def found_bad(search: Search) -> Search:
    """After an attempt of one row was refused."""
    tried, search = attempt(search), _unlimited(search)
    rows = ranges.minus(search.rows, tried)
    left, bad, run = ranges.count(rows), search.bad + 1, search.run + 1
    after = replace(
        search, rows=rows, suspects=0, singles=search.singles[1:], bad=bad, run=run, tries=search.tries + 1
    )
    if search.sampling:
        return after
    if run % 4 == 0:
        # Bad rows are dense here: sending all the rest again for each of them would take too long.
        after = replace(after, window=max(_SMALLEST_WINDOW, min(search.window or left, left) // 4))
    if is_time_to_sample(bad, left):
        return replace(after, sampling=True, singles=sample(rows))
    if is_time_to_sample(bad + 1, left):
        # The rows that hints have passed over are likely good, and go in before a sample can condemn them.
        return replace(after, suspects=ranges.count(ranges.within(rows, 0, tried[0][0])), stride=0)
    return after


def too_big(search: Search) -> Search:
    half = math.ceil(ranges.count(attempt(search)) / 2)
    return replace(search, ceiling=half, briefly=False, suspects=0, singles=(), sampling=False)


def limited(search: Search, most: int) -> Search:
    """So that the next attempt has no more rows than this."""
    return replace(search, ceiling=min(most, search.ceiling or most), briefly=True, suspects=0)


def shortened(search: Search, rows: Ranges) -> Search:
    """These rows leave an attempt that keeps its token. Any that took their places would be dropped by it."""
    return replace(transitions.without(search, rows), ceiling=search.ceiling - ranges.count(rows))


def _unlimited(search: Search) -> Search:
    return replace(search, ceiling=0, briefly=False) if search.briefly else search


def is_hopeless(search: Search) -> bool:
    """Every row of a sample was bad, or the search has used up its tries."""
    return (search.sampling and not search.singles) or search.tries >= MAX_TRIES


def is_time_to_sample(bad: int, left: int) -> bool:
    """Each time the bad rows have doubled, while many rows are left."""
    return bad >= FIRST_SAMPLE_AFTER and bad.bit_count() == 1 and left > 4 * SAMPLE


def sample(rows: Ranges) -> tuple[int, ...]:
    """A row from each stretch, the last stretch first: it is the least like the rows already seen.

    Even steps would meet only bad rows where, say, every other row is bad.
    """
    size = ranges.count(rows)
    pick = random.Random(size).randrange
    places = (pick(size * step // SAMPLE, size * (step + 1) // SAMPLE) for step in reversed(range(SAMPLE)))
    return tuple(ranges.nth(rows, place) for place in places)


def _stride(search: Search, suspects: int) -> int:
    """How many rows to leave off the end of each next attempt, so that few attempts succeed.

    With 10,000 suspects and 4 parts allowed, it leaves off 1,000 at a time until an attempt lands, then 100,
    10 and 1. Once the allowed parts are spent, or there is more than one bad row, it halves.
    """
    parts = _PARTS_BEFORE_A_BAD_ROW - search.inserts
    if search.bad or parts < 1:
        return math.ceil(suspects / 2)
    return min(math.ceil(suspects / 2), math.ceil(float(suspects ** ((parts - 1) / parts))))


# The search by dry runs.


@dataclass
class DryRunResult:
    bad: dict[int, Failure] = field(default_factory=dict)
    """Each was refused on its own."""
    hopeless: Ranges = ()
    """Rows that were not looked at, because nearly all are bad or the search took too long."""
    unavailable: Failure | None = None
    """Why the dry run itself failed, as for want of a grant."""


class _Unavailable(Exception):
    pass


async def find_by_dry_run(rows: Ranges, dry_run: DryRun) -> DryRunResult:
    result, queries = DryRunResult(), 0

    async def fails(some: Ranges) -> Failure | None:
        nonlocal queries
        queries += 1
        failure = await dry_run(some)
        if failure and failure.kind is not Kind.ROW:
            result.unavailable = failure
            raise _Unavailable
        return failure

    window = ranges.count(rows)
    try:
        while rows:
            tried = ranges.head(rows, window)
            if not (failure := await fails(tried)):
                rows, window = ranges.minus(rows, tried), window * 2
                continue
            row, failure = await _first_bad(tried, failure, fails)
            if failure:
                result.bad[row] = failure
            window = max(_SMALLEST_DRY_WINDOW, 4 * ranges.count(ranges.within(rows, 0, row)))
            rows = ranges.minus(rows, ranges.span(0, row + 1))
            sampling = is_time_to_sample(len(result.bad), ranges.count(rows))
            if queries >= MAX_QUERIES or (sampling and await _all_fail(sample(rows), fails)):
                result.hopeless = rows
                break
    except _Unavailable:
        pass
    return result


async def _first_bad(rows: Ranges, failure: Failure, fails: DryRun) -> tuple[int, Failure | None]:
    """The row to blame in `rows`, which failed, and what it gives alone."""
    size, hint = ranges.count(rows), row_hint(failure)
    if size == 1:
        return rows[0][0], failure
    if hint is not None and 0 <= hint < size:
        row = ranges.nth(rows, hint)
        if alone := await fails(ranges.of([row])):
            return row, alone
    while size > 1:
        half = ranges.head(rows, size // 2)
        rows = half if await fails(half) else ranges.minus(rows, half)
        size = ranges.count(rows)
    return rows[0][0], await fails(rows)


async def _all_fail(rows: tuple[int, ...], fails: DryRun) -> bool:
    for row in rows:
        if not await fails(ranges.of([row])):
            return False
    return True
