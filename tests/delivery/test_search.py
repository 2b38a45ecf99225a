"""The search and the dry run, against a table that is only a set of bad rows."""

import asyncio
import random
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar import ranges
from sidecar.delivery import bad_rows
from sidecar.lanes.records import Search
from sidecar.model import Failure, Kind

seeded = settings(derandomize=True, deadline=None, max_examples=60)
HINTS = ["true", "none", "forged"]


@st.composite
def batches(draw):
    size, rng = draw(st.integers(1, 400)), random.Random(draw(st.integers(0, 1000)))
    share = draw(st.sampled_from([0.005, 0.05, 0.5, 0.95, 1]))
    return size, ranges.of(row for row in range(size) if rng.random() < share)


def hint_for(sent, bad, hints):
    """None if `sent` has no bad row; else a list of the place that the error names, if any."""
    if not (met := ranges.minus(sent, ranges.minus(sent, bad))):
        return None
    size, first = ranges.count(sent), ranges.count(ranges.within(sent, 0, met[0][0]))
    return {"true": [first], "none": [], "forged": [size * 7919 % (size + 3) - 1]}[hints]


@dataclass
class SearchResult:
    parts: list = field(default_factory=list)
    letters: list = field(default_factory=list)
    given_up: tuple = ()
    attempts: int = 0


def run(size, bad, hints="true", is_too_big=lambda rows, attempt: False):
    state, outcome = Search(ranges.span(0, size)), SearchResult()
    while state.rows and not bad_rows.is_hopeless(state):
        sent = bad_rows.attempt(state)
        assert sent and not ranges.minus(sent, state.rows)
        outcome.attempts += 1
        assert outcome.attempts < 4 * bad_rows.MAX_TRIES
        if is_too_big(ranges.count(sent), outcome.attempts):
            state = bad_rows.too_big(state)
        elif (hint := hint_for(sent, bad, hints)) is None:
            outcome.parts.append(sent)
            state = bad_rows.inserted(state)
        elif ranges.count(sent) == 1:
            outcome.letters.append(sent)
            state = bad_rows.found_bad(state)
        else:
            state = bad_rows.refused(state, hint[0] if hint else None)
    outcome.given_up = state.rows
    return outcome


@seeded
@given(batches(), st.sampled_from(HINTS), st.sampled_from([1, 7, 50, 1000]))
def test_every_row_ends_in_one_place(batch, hints, most):
    """Whatever the hints say and however little fits, and good rows are given up only among many bad."""
    size, bad = batch
    outcome = run(size, bad, hints, lambda rows, _: rows > most)
    places = [*outcome.parts, *outcome.letters, outcome.given_up]
    assert sorted(row for place in places for row in ranges.each(place)) == list(range(size))
    assert not outcome.given_up or ranges.count(bad) > 0.75 * size


@seeded
@given(st.integers(0, 99_999), st.sampled_from(HINTS[:2]))
def test_one_bad_row_in_100_000(row, hints):
    """Wherever it is, it leaves at most 5 parts, after fewer than 100 tries."""
    outcome = run(100_000, ranges.of([row]), hints)
    assert outcome.letters == [ranges.of([row])]
    assert len(outcome.parts) <= 5 and outcome.attempts < 100


@pytest.mark.parametrize("hints", HINTS[:2])
@pytest.mark.parametrize("good", [0, 100, 50_000])
def test_a_batch_that_turns_bad_is_given_up_early(hints, good):
    """And the good rows before that are inserted."""
    outcome = run(100_000, ranges.span(good, 100_000), hints)
    assert outcome.attempts < 1000
    assert ranges.union(*outcome.parts) == ranges.span(0, good)


def test_tries_are_bounded(monkeypatch):
    """A batch with too many bad rows to find, and too many good ones to condemn, still ends."""
    monkeypatch.setattr(bad_rows, "MAX_TRIES", 300)
    outcome = run(1000, ranges.of(range(0, 1000, 2)))
    assert outcome.given_up and len(outcome.letters) >= bad_rows.MAX_TRIES // 3


@pytest.mark.parametrize("period", [2, 3, 10])
def test_a_sample_is_not_fooled_by_a_pattern(period):
    """Where every second, third or tenth row is bad, it holds a good one."""
    for size in range(bad_rows.SAMPLE * period * 5, bad_rows.SAMPLE * period * 50, bad_rows.SAMPLE * period):
        assert len({row % period for row in bad_rows.sample(ranges.span(0, size))}) > 1


def test_a_split_grows_back():
    """A want of memory that passes after 15 tries does not leave the batch in thousands of parts."""
    assert len(run(100_000, (), is_too_big=lambda _, attempt: attempt <= 15).parts) <= 16


def look(size, bad, hints="true", fails_at=None):
    queries = []

    async def parse(sent):
        queries.append(sent)
        if len(queries) == fails_at:
            return Failure(Kind.SERVER, 0, "gone")
        if (hint := hint_for(sent, bad, hints)) is None:
            return None
        return Failure(Kind.ROW, 27, f"(at row {hint[0] + 1})" if hint else "somewhere")

    return asyncio.run(bad_rows.find_by_dry_run(ranges.span(0, size), parse)), len(queries)


@seeded
@given(batches(), st.sampled_from(HINTS))
def test_the_dry_run_blames_only_bad_rows(batch, hints):
    """With true hints or none, it also finds all that it does not give up."""
    size, bad = batch
    found, _ = look(size, bad, hints)
    blamed = ranges.of(found.bad)
    assert not ranges.minus(blamed, bad)
    assert ranges.minus(blamed, found.hopeless) == blamed
    assert bool(blamed) == bool(bad)
    assert hints == "forged" or not ranges.minus(bad, ranges.union(blamed, found.hopeless))


def test_the_dry_run_takes_few_queries():
    """Under three for each bad row that ClickHouse names."""
    found, queries = look(100_000, ranges.of(random.Random(1).sample(range(100_000), 1000)))
    assert (len(found.bad), found.hopeless) == (1000, ())
    assert queries < 3000


def test_the_dry_run_is_bounded(monkeypatch):
    """At its limit it gives up the rows that it has not reached."""
    monkeypatch.setattr(bad_rows, "MAX_QUERIES", 20)
    found, queries = look(1000, ranges.of(range(0, 1000, 2)))
    assert (queries, list(found.bad), found.hopeless) == (20, list(range(0, 20, 2)), ((19, 1000),))


def test_a_dry_run_that_fails_blames_no_row():
    """It keeps what it had found, and says why it stopped."""
    found, _ = look(100, ranges.of([5, 50]), fails_at=3)
    assert (list(found.bad), found.hopeless, found.unavailable.kind) == ([5], (), Kind.SERVER)
