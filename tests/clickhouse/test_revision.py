"""Whether a description comes from a replica that lags."""

import pytest

from sidecar.clickhouse.revision import Revision

REPLICATED = Revision("a", ("on a",), "/t", version=2, modified_at=100)
ON_CLUSTER = Revision("a", ("everywhere",), modified_at=100)
"""A Distributed or Null table, whose ALTERs are not counted."""


@pytest.mark.parametrize(
    ("known", "seen", "lags"),
    [
        pytest.param(REPLICATED, Revision("b", ("on b",), "/t", 1, 90), True, id="behind"),
        pytest.param(REPLICATED, Revision("b", ("on a",), "/t", 1, 110), True, id="catching up"),
        pytest.param(REPLICATED, Revision("b", ("on b",), "/t", 3, 90), False, id="ahead, with a slow clock"),
        pytest.param(REPLICATED, Revision("b", ("on b",), "/t", 0, 110), False, id="created again"),
        pytest.param(REPLICATED, Revision("b", ("on b",), "/other", 1, 90), False, id="exchanged"),
        pytest.param(REPLICATED, Revision("a", ("on a",), "/t", 1, 90), False, id="restored from a backup"),
        pytest.param(ON_CLUSTER, Revision("b", ("everywhere",), modified_at=90), True, id="uncounted"),
        pytest.param(ON_CLUSTER, Revision("b", ("own",), modified_at=90), False, id="unrelated"),
        pytest.param(Revision(), REPLICATED, False, id="stored by an earlier release"),
    ],
)
def test_which_revisions_lag(known, seen, lags):
    assert seen.lags(known) is lags


def test_a_replica_that_was_seen_before_is_not_taken_for_a_new_table():
    """It applies an old ALTER after the other has applied a newer one."""
    known = REPLICATED.with_uuids_of(Revision("b", ("on b",), "/t", 0, 50))
    assert Revision("b", ("on b",), "/t", 1, 110).lags(known)
