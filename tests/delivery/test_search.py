"""The bisection, by real inserts and by dry runs, against a table that is only a set of bad rows."""

import asyncio
import random
from dataclasses import dataclass, field

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar import ranges
from sidecar.delivery import bisection, decide, search
from sidecar.delivery.decide import Evidence, Reject, Retry, Split
from sidecar.lanes.records import Search
from sidecar.model import Failure, Kind, Reason

seeded = settings(derandomize=True, deadline=None, max_examples=60)
BAD_ROW = Failure(Kind.ROW, 27, "cannot parse")
UNKNOWN_CODE = Failure(Kind.TABLE, 395, "thrown")
NO_MEMORY = Failure(Kind.TOO_BIG, 241, "no memory")


@st.composite
def batches(draw):
    size, rng = draw(st.integers(1, 400)), random.Random(draw(st.integers(0, 1000)))
    share = draw(st.sampled_from([0.005, 0.05, 0.5, 0.95, 1]))
    return size, ranges.of(row for row in range(size) if rng.random() < share)


@dataclass
class Outcome:
    parts: list = field(default_factory=list)
    letters: list = field(default_factory=list)
    given_up: tuple = ()
    held: tuple = ()
    inserts: int = 0


def deliver(size, bad, refusal=BAD_ROW, is_too_big=lambda rows, insert: False):
    """Follows `decide` where no dry run can name a row."""
    state, outcome = Search(ranges.span(0, size)), Outcome()
    while state.rows:
        sent = state.attempt
        assert sent and not ranges.minus(sent, state.rows)
        outcome.inserts += 1
        failure = refusal if ranges.common(sent, bad) else None
        if is_too_big(ranges.count(sent), outcome.inserts):
            failure = NO_MEMORY
        match decide.decide(failure and Evidence(failure, state, takes_other_rows=bool(outcome.parts))):
            case Split(smaller):
                state = smaller
            case Retry():
                outcome.held = state.rows
                break
            case Reject([verdict]) if verdict.cause.reason == Reason.MOSTLY_BAD:
                outcome.given_up = verdict.rows
                state = bisection.without(state, verdict.rows)
            case Reject([verdict]):
                outcome.letters.append(verdict.rows)
                state = bisection.without(state, verdict.rows)
            case _:
                outcome.parts.append(sent)
                state = bisection.without(state, sent)
    return outcome


@seeded
@given(batches(), st.sampled_from([1, 7, 50, 1000]))
def test_every_row_ends_in_one_place(batch, most):
    """However little fits, the good rows are inserted in their order, and each bad one is a letter."""
    size, bad = batch
    outcome = deliver(size, bad, is_too_big=lambda rows, _: rows > most)
    inserted = [row for part in outcome.parts for row in ranges.each(part)]
    assert inserted == list(ranges.each(ranges.minus(ranges.span(0, size), bad)))
    assert outcome.letters == [ranges.of([row]) for row in ranges.each(bad)]


@seeded
@given(batches())
def test_an_unknown_code_blames_a_row_only_once_another_has_landed(batch):
    size, bad = batch
    outcome = deliver(size, bad, UNKNOWN_CODE)
    if outcome.parts:
        assert (ranges.union(*outcome.letters), outcome.held) == (bad, ())
    else:
        assert (outcome.letters, outcome.held) == ([], ranges.span(0, size))
        assert not ranges.minus(ranges.span(0, min(size, decide.MAX_PASSED_OVER)), bad)


@seeded
@given(st.integers(0, 99_999))
def test_one_bad_row_in_100_000(row):
    """Each halving costs at most two inserts and one part."""
    outcome = deliver(100_000, ranges.of([row]))
    assert outcome.letters == [ranges.of([row])]
    assert len(outcome.parts) <= 17 and outcome.inserts <= 35


def test_refused_inserts_are_bounded(monkeypatch):
    """A batch with too many bad rows to find still ends, and the good rows before them are inserted."""
    monkeypatch.setattr(decide, "MAX_REFUSALS", 300)
    outcome = deliver(100_000, ranges.span(50_000, 100_000))
    assert outcome.parts == [ranges.span(0, 50_000)]
    assert ranges.union(*outcome.letters, outcome.given_up) == ranges.span(50_000, 100_000)
    assert outcome.inserts <= 2 * decide.MAX_REFUSALS


def test_a_split_grows_back():
    """A want of memory that passes after 15 tries does not leave the batch in thousands of parts."""
    assert len(deliver(100_000, (), is_too_big=lambda _, insert: insert <= 15).parts) <= 16


def dry_runs(size, bad):
    queries = []

    async def dry_run(sent):
        queries.append(sent)
        return BAD_ROW if ranges.common(sent, bad) else None

    return asyncio.run(search.bisect([ranges.span(0, size)], dry_run)), len(queries)


@seeded
@given(batches())
def test_dry_runs_blame_only_bad_rows(batch):
    """They find all of them, unless nearly every row is bad."""
    size, bad = batch
    finding, _ = dry_runs(size, bad)
    blamed = ranges.of(finding.bad)
    assert not ranges.minus(blamed, bad) and not ranges.common(blamed, finding.untried)
    assert not ranges.minus(bad, ranges.union(blamed, finding.untried))
    assert not finding.untried or ranges.count(bad) > 0.75 * size


def test_dry_runs_stop_early_if_every_row_is_bad():
    finding, queries = dry_runs(100_000, ranges.span(0, 100_000))
    assert (len(finding.bad), finding.some_pass, queries) == (search.SAMPLE, False, search.SAMPLE + 1)


@pytest.mark.parametrize("period", [2, 3, 10])
def test_the_sample_is_not_fooled_by_a_pattern(period):
    """Where every second, third or tenth row is bad, it holds a good one."""
    for size in range(search.SAMPLE * period, search.SAMPLE * period * 10, search.SAMPLE * period):
        assert dry_runs(size, ranges.of(range(0, size, period)))[0].untried == ()


def test_dry_runs_are_bounded(monkeypatch):
    """At the limit, the rows that were not reached are given up."""
    monkeypatch.setattr(search, "MAX_DRY_RUNS", 50)
    finding, queries = dry_runs(1000, ranges.of(range(0, 1000, 2)))
    assert finding.untried[-1][1] == 1000 and queries <= 50 + search.SAMPLE
