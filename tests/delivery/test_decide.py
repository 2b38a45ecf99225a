"""What follows an insert, for each thing that can be known of it."""

import pytest

from sidecar.delivery.decide import Commit, Evidence, Reject, Retry, Split, decide
from sidecar.lanes.chunk import Cause
from sidecar.lanes.records import Search, Verdict
from sidecar.model import Failure, Kind

OUTAGE = Failure(Kind.SERVER, 0, "no reply", refused=False)
READ_ONLY = Failure(Kind.TABLE, 242, "read-only")
NO_MEMORY = Failure(Kind.TOO_BIG, 241, "no memory")
PARTITIONS = Failure(Kind.TOO_BIG, 252, "too many partitions")
NO_COLUMN = Failure(Kind.STATEMENT, 16, "no such column")
UNPARSABLE = Failure(Kind.ROW, 27, "cannot parse")
CUT_SHORT = Failure(Kind.ROW, 27, "cannot pa", refused=False)
UNKNOWN_CODE = Failure(Kind.TABLE, 395, "thrown")
VIEW_AFTER_WRITE = Failure(Kind.VIEW, 469, "violated", refused=False)
VIEW_IN_DRY_RUN = Failure(Kind.VIEW, 469, "violated")

EIGHT, ONE = Search(((0, 8),)), Search(((0, 1),))
NAMED = {"bad_rows": (Verdict(((3, 4),), Cause("bad_row", 27, "cannot parse")),)}
DOUBT = {"in_doubt": True}
CHANGED = {"in_doubt": True, "changed_since_doubt": True}
LATE = {"grace_is_over": True}

CASES = {
    "an outage": (OUTAGE, EIGHT, {}, "back off"),
    "a table that takes nothing": (READ_ONLY, EIGHT, {}, "back off"),
    "a table that has just changed": (NO_COLUMN, EIGHT, {"table_changed": True}, "retry at once"),
    "a mistake that no rows meet too": (NO_COLUMN, EIGHT, {"probe_failure": NO_COLUMN} | LATE, "back off"),
    "a mistake within its grace": (NO_COLUMN, EIGHT, {}, "back off"),
    "a mistake after its grace": (NO_COLUMN, EIGHT, LATE, "reject 0-8 as bad_statement"),
    "a mistake in doubt": (NO_COLUMN, EIGHT, LATE | DOUBT, "reject 0-8 as bad_statement, whole"),
    "a dropped column": (NO_COLUMN, EIGHT, {"dropped_column": "c"}, "reject 0-8 as schema_changed"),
    "too big": (NO_MEMORY, EIGHT, {}, "try 0-4"),
    "one row that is too big": (NO_MEMORY, ONE, {}, "back off, and start again"),
    "no memory in doubt": (NO_MEMORY, EIGHT, DOUBT, "back off"),
    "too many partitions in doubt": (PARTITIONS, EIGHT, DOUBT, "try 0-4"),
    "too many partitions after a change": (PARTITIONS, EIGHT, CHANGED, "back off"),
    "a named row": (UNPARSABLE, EIGHT, NAMED, "reject 3-4 as bad_row"),
    "a named row in doubt": (UNPARSABLE, EIGHT, NAMED | DOUBT, "reject 3-4 as bad_row"),
    "a named row after a change": (UNPARSABLE, EIGHT, NAMED | CHANGED, "back off"),
    "the same after the grace": (UNPARSABLE, EIGHT, NAMED | CHANGED | LATE, "reject 0-8 as in_doubt, whole"),
    "a row that nothing names": (UNPARSABLE, EIGHT, {}, "try 0-4"),
    "a row alone": (UNPARSABLE, ONE, {}, "reject 0-1 as bad_row"),
    "a row that was cast": (UNPARSABLE, ONE, {"cast": "n is UInt8"}, "reject 0-1 as schema_changed"),
    "one of several bodies": (UNPARSABLE, EIGHT, NAMED | {"are_rows": False}, "try 0-4"),
    "no dead letters": (UNPARSABLE, EIGHT, NAMED | {"keeps_dead_letters": False}, "back off"),
    "an error that was cut short": (CUT_SHORT, EIGHT, {}, "back off"),
    "an unknown code": (UNKNOWN_CODE, EIGHT, {}, "try 0-4"),
    "an unknown code in doubt": (UNKNOWN_CODE, EIGHT, DOUBT, "back off"),
    "an unknown code for the only row": (UNKNOWN_CODE, ONE, {}, "back off, and start again"),
    "an unknown code for the first row": (UNKNOWN_CODE, Search(((0, 8),), (1, 2)), {}, "try 1-2"),
    "an unknown code after a good row": (
        UNKNOWN_CODE,
        ONE,
        {"takes_other_rows": True},
        "reject 0-1 as bad_row",
    ),
    "too many refusals": (UNPARSABLE, Search(((0, 8),), refusals=2000), {}, "reject 0-8 as mostly_bad"),
    "the same in a replay": (
        UNPARSABLE,
        Search(((0, 8),), refusals=2000),
        {"replayed": ((0, 8),)},
        "try 0-4",
    ),
    "a view that refuses a row": (VIEW_IN_DRY_RUN, EIGHT, NAMED, "reject 3-4 as bad_row"),
    "a view that refuses all": (
        VIEW_IN_DRY_RUN,
        EIGHT,
        {"refuses_every_row": True},
        "back off, and start again",
    ),
    "the same in doubt": (VIEW_IN_DRY_RUN, EIGHT, {"refuses_every_row": True} | DOUBT, "back off"),
    "a view that failed after a write": (VIEW_AFTER_WRITE, EIGHT, DOUBT, "back off"),
}


def in_words(decision):
    match decision:
        case Retry(None):
            return "retry at once"
        case Retry(from_start=from_start):
            return "back off" + ", and start again" * from_start
        case Split(search):
            ((start, stop),) = search.attempt
            return f"try {start}-{stop}"
        case Reject([Verdict([(start, stop)], cause)], whole):
            return f"reject {start}-{stop} as {cause.reason}" + ", whole" * whole


@pytest.mark.parametrize(("failure", "search", "facts", "expected"), CASES.values(), ids=CASES)
def test_a_failed_insert(failure, search, facts, expected):
    assert in_words(decide(Evidence(failure, search, **facts))) == expected


def test_an_insert_that_succeeded():
    assert decide(None) == Commit()
