"""Finds the rows that ClickHouse cannot parse, by inserts that write nothing."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field

from sidecar import ranges
from sidecar.clickhouse.classify import row_hint
from sidecar.delivery import search
from sidecar.model import Failure, Kind
from sidecar.ranges import Ranges

MAX_QUERIES = 20_000
_SMALLEST_WINDOW = 64

Parse = Callable[[Ranges], Awaitable[Failure | None]]


@dataclass
class Findings:
    bad: dict[int, Failure] = field(default_factory=dict)
    """Each was refused on its own."""
    hopeless: Ranges = ()
    """Rows that were not looked at, because nearly all are bad or the search took too long."""
    unavailable: Failure | None = None
    """Why the dry run itself failed, as for want of a grant."""


class _Unavailable(Exception):
    pass


async def find_unparsable(rows: Ranges, parse: Parse) -> Findings:
    findings, queries = Findings(), 0

    async def fails(some: Ranges) -> Failure | None:
        nonlocal queries
        queries += 1
        failure = await parse(some)
        if failure and failure.kind is not Kind.ROW:
            findings.unavailable = failure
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
                findings.bad[row] = failure
            window = max(_SMALLEST_WINDOW, 4 * ranges.count(ranges.within(rows, 0, row)))
            rows = ranges.minus(rows, ranges.span(0, row + 1))
            sampling = search.is_time_to_sample(len(findings.bad), ranges.count(rows))
            if queries >= MAX_QUERIES or (sampling and await _all_fail(search.sample(rows), fails)):
                findings.hopeless = rows
                break
    except _Unavailable:
        pass
    return findings


async def _first_bad(rows: Ranges, failure: Failure, fails: Parse) -> tuple[int, Failure | None]:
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


async def _all_fail(rows: tuple[int, ...], fails: Parse) -> bool:
    for row in rows:
        if not await fails(ranges.of([row])):
            return False
    return True
