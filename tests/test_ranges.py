"""Ranges behave as the sets that they stand for."""

import itertools

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar import ranges

sets = st.sets(st.integers(0, 40))
bounds = st.integers(0, 45)
seeded = settings(derandomize=True, deadline=None)


def members(result):
    """Also checks the one form that a set has, since tokens are made of it."""
    edges = [edge for pair in result for edge in pair]
    assert all(a < b for a, b in itertools.pairwise(edges))
    return list(ranges.each(result))


@seeded
@given(sets, sets)
def test_union_and_minus(a, b):
    """They agree with Python's sets."""
    assert members(ranges.union(ranges.of(a), ranges.of(b))) == sorted(a | b)
    assert members(ranges.minus(ranges.of(a), ranges.of(b))) == sorted(a - b)


@seeded
@given(sets, bounds, bounds)
def test_cuts(a, start, stop):
    """They agree with slices, empty and reversed ones too."""
    assert members(ranges.span(start, stop)) == list(range(start, stop))
    assert members(ranges.within(ranges.of(a), start, stop)) == [n for n in sorted(a) if start <= n < stop]
    assert members(ranges.head(ranges.of(a), stop)) == sorted(a)[:stop]


@seeded
@given(sets)
def test_counting(a):
    """Each member has its place, and there is none beyond."""
    some = ranges.of(a)
    assert [ranges.nth(some, index) for index in range(ranges.count(some))] == sorted(a)
    with pytest.raises(IndexError):
        ranges.nth(some, len(a))
