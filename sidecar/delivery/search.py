"""Which rows to insert next, when a statement was refused whole. Pure.

Each insert that succeeds is a part in ClickHouse and each that fails is free, so the search prefers large
attempts that are likely to fail over small ones that are likely to succeed.
"""

import math
import random

from msgspec.structs import replace

from sidecar import ranges
from sidecar.queue.records import Search
from sidecar.ranges import Ranges

MAX_TRIES = 5000
SAMPLE = 24
FIRST_SAMPLE_AFTER = 32

_PARTS_BEFORE_A_BAD_ROW = 4
_SMALLEST_WINDOW = 1000


def attempt(search: Search) -> Ranges:
    if search.singles:
        return ranges.of(search.singles[:1])
    if search.suspects:
        return ranges.head(search.rows, max(1, search.suspects - search.stride))
    bound = min(filter(None, (search.window, search.ceiling)), default=0)
    return ranges.head(search.rows, bound) if bound else search.rows


def inserted(search: Search) -> Search:
    sent = attempt(search)
    # The ceiling rises again, or a short want of memory would have the rest written in crumbs.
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
    tried = attempt(search)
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
    return replace(
        search, ceiling=math.ceil(ranges.count(attempt(search)) / 2), suspects=0, singles=(), sampling=False
    )


def without(search: Search, rows: Ranges) -> Search:
    """After rows were dead-lettered by other means."""
    return replace(search, rows=ranges.minus(search.rows, rows), suspects=0, singles=(), sampling=False)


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
    """Steps back from the end by this much, as with eggs dropped from a tower: few may break, any may hold.

    Once the allowed parts are spent, or there is more than one bad row, it halves.
    """
    parts = _PARTS_BEFORE_A_BAD_ROW - search.inserts
    if search.bad or parts < 1:
        return math.ceil(suspects / 2)
    return min(math.ceil(suspects / 2), math.ceil(float(suspects ** ((parts - 1) / parts))))
