"""How a `Search` moves through a statement's rows. Pure.

An attempt that fails is halved, and its halves are tried in order. The same steps serve real inserts, whose
search is stored in the cursor, and dry runs.
"""

from msgspec.structs import replace

from sidecar import ranges
from sidecar.lanes.records import Search
from sidecar.ranges import Ranges


def limited(search: Search, attempt: Ranges) -> Search:
    """Ends the next attempt after these rows, which are its first."""
    if attempt == search.attempt:
        return search
    return replace(search, cuts=(attempt[-1][1], *search.cuts))


def halved(search: Search) -> Search:
    attempt = search.attempt
    return limited(search, ranges.head(attempt, ranges.count(attempt) // 2))


def without(search: Search, rows: Ranges) -> Search:
    """The search after these rows have been inserted or have become dead letters."""
    return _starting_at(replace(search, rows=ranges.minus(search.rows, rows)), 0)


def passed_over(search: Search) -> Search:
    """Leaves the attempt's rows for later. They are tried again as soon as any other row has left."""
    return _starting_at(search, search.attempt[-1][1])


def _starting_at(search: Search, start: int) -> Search:
    """Drops the cuts that no longer have a row before them."""
    ahead = ranges.minus(search.rows, ranges.span(0, start))
    cuts = tuple(cut for cut in search.cuts if ahead and cut > ahead[0][0])
    return replace(search, start=start, cuts=cuts)
