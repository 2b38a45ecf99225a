"""The third step of delivery: what to do after an insert. Pure."""

from dataclasses import dataclass

from msgspec.structs import replace

from sidecar import ranges
from sidecar.clickhouse import codes
from sidecar.clickhouse.classify import as_own, is_unexplained
from sidecar.delivery import bisection, schema_changes
from sidecar.delivery.binary import RowStatement
from sidecar.lanes.chunk import Cause
from sidecar.lanes.records import NOTHING_LEFT, Search, Verdict
from sidecar.model import Failure, Kind, Reason
from sidecar.ranges import Ranges
from sidecar.sql.quoting import quote_name

MAX_REFUSALS = 2000
"""After this many inserts of one statement were refused for unnamed rows, the rest become `mostly_bad`."""
MAX_PASSED_OVER = 16
"""A table that refuses this many rows with an unknown code, and takes none, is failing as a whole."""


@dataclass(frozen=True)
class Evidence:
    """What is known once an insert has failed."""

    failure: Failure
    search: Search = NOTHING_LEFT
    in_doubt: bool = False
    """This try or an earlier one of the same attempt may have been written."""
    changed_since_doubt: bool = False
    """The table's definition is not the one that the first such try met."""
    table_changed: bool = False
    """The table's columns or views have changed since the insert was prepared."""
    dropped_column: str = ""
    """A column that the failure names, and that the table is known to have lost."""
    probe_failure: Failure | None = None
    """What an insert of no rows met."""
    bad_rows: tuple[Verdict, ...] = ()
    """The rows that dry runs have named."""
    takes_other_rows: bool = False
    """The table has accepted other rows of this batch, in an insert or in a dry run."""
    refuses_every_row: bool = False
    """A view has failed on each row that was tried alone in a dry run."""
    are_rows: bool = True
    """False if the attempt consists of binary bodies or blocks."""
    converted: RowStatement | None = None
    """The rows of those bodies, if ClickHouse could take them apart."""
    cast: str = ""
    """The change of the table, in words, for which the rows were cast."""
    replayed: Ranges = ()
    """These rows come from the dead letters, and each is owed a try of its own."""
    grace_is_over: bool = False
    """The lane has waited `statement_grace` for this mistake, now or earlier."""
    keeps_dead_letters: bool = True


@dataclass(frozen=True)
class Commit:
    pass


@dataclass(frozen=True)
class Retry:
    failure: Failure | None = None
    """The lane backs off for this failure. Without one, the attempt is prepared and sent again at once."""
    from_start: bool = False
    """The retry takes all rows that are left, and those that have come since if the batch is untouched."""


@dataclass(frozen=True)
class Split:
    """Fewer rows are tried next: those of the search's attempt, or the rows that bodies have become."""

    search: Search
    converted: RowStatement | None = None


@dataclass(frozen=True)
class Reject:
    verdicts: tuple[Verdict, ...]
    may_be_written: bool = False
    """The attempt stays in doubt, so it becomes one letter that keeps its token."""
    is_whole: bool = False
    """The rows of the only verdict become one letter."""


Decision = Commit | Retry | Split | Reject


def decide(evidence: Evidence | None) -> Decision:
    """`evidence` is None after an insert that succeeded."""
    if evidence is None:
        return Commit()
    failure, kind = evidence.failure, own_failure(evidence.failure).kind
    if evidence.table_changed:
        return Retry()
    if evidence.probe_failure or not needs_evidence(failure):
        return Retry(evidence.probe_failure or failure)
    if kind is Kind.TOO_BIG:
        return _too_big(evidence)
    if not evidence.keeps_dead_letters:
        return Retry(without_dead_letters(failure))
    if kind is Kind.STATEMENT:
        return _bad_statement(evidence)
    return _bad_row(evidence)


def needs_evidence(failure: Failure) -> bool:
    """False for a fault of the server or of the whole table, after which the lane can only back off."""
    own = own_failure(failure)
    return own.kind in (Kind.STATEMENT, Kind.TOO_BIG) or may_be_a_row(own)


def own_failure(failure: Failure) -> Failure:
    """A view's failure that wrote nothing is judged as if the table itself had raised it."""
    if failure.kind is Kind.VIEW and failure.refused:
        return as_own(failure)
    return failure


def may_be_a_row(failure: Failure) -> bool:
    return failure.kind is Kind.ROW or is_unexplained(failure)


def explained(failure: Failure, why: str) -> Failure:
    return replace(failure, message=f"{why}. ClickHouse said: {failure.message}")


def without_dead_letters(failure: Failure) -> Failure:
    return explained(failure, "rows were refused, and dead letters are off for this table")


def cause_of(reason: Reason, failure: Failure) -> Cause:
    return Cause(reason, failure.code, failure.message)


def mostly_bad(rows: Ranges, code: int) -> Verdict:
    error = "not tried alone, after many bad rows in its batch: replay it once their cause is mended"
    return Verdict(rows, Cause(Reason.MOSTLY_BAD, code, error))


def overtaken_rows(rows: Ranges, last_failure: Failure | None) -> Verdict:
    """For a table that keeps order, where rows that were passed over get no further try."""
    why = "the table refused this row and took a later one, which another try could have overwritten"
    if not last_failure:
        return Verdict(rows, Cause(Reason.BAD_ROW, 0, why))
    return Verdict(rows, cause_of(Reason.BAD_ROW, explained(last_failure, why)))


def _too_big(evidence: Evidence) -> Decision:
    failure, search = evidence.failure, evidence.search
    # Too many partitions are too many at each try, but memory comes and goes.
    if evidence.in_doubt and (failure.code != codes.TOO_MANY_PARTS or evidence.changed_since_doubt):
        return Retry(
            explained(failure, "the batch cannot be split, since an earlier try may have been written")
        )
    if evidence.converted:
        return Split(search, evidence.converted)
    if ranges.count(search.attempt) == 1:
        return Retry(failure, from_start=True)  # size is not the cause, so the rows must not go one by one
    return Split(bisection.halved(search))


def _bad_statement(evidence: Evidence) -> Decision:
    failure = evidence.failure
    if evidence.dropped_column:
        change = f"column {quote_name(evidence.dropped_column)} is gone"
        cause = schema_changes.cause(change, schema_changes.GONE, failure.code)
    elif evidence.grace_is_over:
        cause = cause_of(Reason.BAD_STATEMENT, failure)
    else:
        return Retry(failure)  # a replica may only be lagging an ALTER
    return Reject((Verdict(evidence.search.rows, cause),), may_be_written=evidence.in_doubt)


def _bad_row(evidence: Evidence) -> Decision:
    failure, search = evidence.failure, evidence.search
    is_certain = own_failure(failure).kind is Kind.ROW
    if not evidence.bad_rows:
        if is_certain and not failure.refused:
            return Retry(
                explained(replace(failure, kind=Kind.VIEW), "the error was cut short, and may be a view's")
            )
        if evidence.in_doubt and not is_certain and failure.kind is not Kind.VIEW:
            return Retry(failure)
    # In an unchanged table, the try in doubt met the same bad row and wrote nothing.
    if evidence.in_doubt and evidence.changed_since_doubt:
        if evidence.grace_is_over:
            return Reject((Verdict(search.attempt, cause_of(Reason.IN_DOUBT, failure)),), may_be_written=True)
        why = "the batch may be in the table already, and the table has changed since"
        return Retry(explained(replace(failure, kind=Kind.STATEMENT), why))
    if evidence.converted:
        return Split(search, evidence.converted)
    if evidence.bad_rows and (evidence.are_rows or ranges.count(search.attempt) == 1):
        return Reject(evidence.bad_rows)
    if evidence.refuses_every_row and evidence.in_doubt:
        return Retry(failure)  # the view may have broken only after it took the first try
    if evidence.refuses_every_row:
        return _try_other_rows(failure, search)
    return _bisect(evidence, is_certain or evidence.takes_other_rows)


def _bisect(evidence: Evidence, rows_are_to_blame: bool) -> Decision:
    """No dry run could name the bad row, so smaller inserts must find it."""
    failure = evidence.failure
    search = replace(evidence.search, refusals=evidence.search.refusals + 1)
    untried = ranges.minus(search.rows, evidence.replayed)
    if search.refusals > MAX_REFUSALS and untried:
        return Reject((mostly_bad(untried, failure.code),))
    if ranges.count(search.attempt) > 1:
        return Split(bisection.halved(search))
    if rows_are_to_blame:
        cause = cause_of(Reason.BAD_ROW, failure)
        if evidence.cast:
            cause = schema_changes.cause(evidence.cast, failure.message, failure.code)
        return Reject((Verdict(search.attempt, cause),))
    return _try_other_rows(failure, search)


def _try_other_rows(failure: Failure, search: Search) -> Decision:
    """A row that meets an unknown code is bad only if the table takes another."""
    search = bisection.passed_over(search)
    if search.attempt and ranges.count(search.passed_over) < MAX_PASSED_OVER:
        return Split(search)
    return Retry(failure, from_start=True)
