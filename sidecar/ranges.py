"""Sets of row numbers as sorted, disjoint, half-open ranges: small enough to store in a cursor."""

from collections.abc import Iterable, Iterator

Ranges = tuple[tuple[int, int], ...]


def span(start: int, stop: int) -> Ranges:
    return ((start, stop),) if start < stop else ()


def of(numbers: Iterable[int]) -> Ranges:
    return union((number, number + 1) for number in numbers)


def each(ranges: Ranges) -> Iterator[int]:
    for start, stop in ranges:
        yield from range(start, stop)


def count(ranges: Ranges) -> int:
    return sum(stop - start for start, stop in ranges)


def union(*sets: Iterable[tuple[int, int]]) -> Ranges:
    merged: list[tuple[int, int]] = []
    for start, stop in sorted(pair for ranges in sets for pair in ranges):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(stop, merged[-1][1]))
        elif start < stop:
            merged.append((start, stop))
    return tuple(merged)


def minus(ranges: Ranges, removed: Ranges) -> Ranges:
    left = []
    index = 0
    for start, stop in ranges:
        while index < len(removed) and removed[index][0] < stop:
            cut_start, cut_stop = removed[index]
            if cut_start > start:
                left.append((start, cut_start))
            start = max(start, cut_stop)
            if cut_stop > stop:
                break
            index += 1
        if start < stop:
            left.append((start, stop))
    return tuple(left)


def common(ranges: Ranges, others: Ranges) -> Ranges:
    return minus(ranges, minus(ranges, others))


def within(ranges: Ranges, start: int, stop: int) -> Ranges:
    return tuple((max(a, start), min(b, stop)) for a, b in ranges if max(a, start) < min(b, stop))


def nth(ranges: Ranges, index: int) -> int:
    """The member at `index`, counted from 0."""
    for start, stop in ranges:
        if index < stop - start:
            return start + index
        index -= stop - start
    raise IndexError(index)


def head(ranges: Ranges, size: int) -> Ranges:
    """The `size` smallest members."""
    return ranges if size >= count(ranges) else within(ranges, 0, nth(ranges, size))
