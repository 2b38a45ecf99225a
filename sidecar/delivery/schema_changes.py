"""Decides how rows are read that came before their table changed, or may have.

The catalog knows when each version of a table's columns was seen. A row that came while one was in force is
read by that version. A row from between two looks may be meant for either, so ClickHouse reads it both ways.
"""

import bisect
import dataclasses
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from sidecar import ranges
from sidecar.catalog import CURRENT_SECONDS, Version
from sidecar.clickhouse import codes
from sidecar.clickhouse.changes import Change, with_renamed
from sidecar.clickhouse.inserts import IN_ORDER, layout_for, listed_names
from sidecar.delivery.batch import verdicts_within
from sidecar.delivery.errors import Stuck
from sidecar.delivery.pieces import Pieces
from sidecar.delivery.rows import Rows, Target
from sidecar.formats.row_binary import is_walked, read_header
from sidecar.lanes.chunk import Cause
from sidecar.lanes.records import Verdict
from sidecar.model import ClickHouseError, Kind, Reason, Shape
from sidecar.ranges import Ranges
from sidecar.schema.checker import was_checked

MAX_QUERIES = 400
"""For one statement. The rows that are undecided after that become dead letters."""

_QUERIES_A_REPLAYED_ROW = 8
_CHECKED_LATE_SECONDS = 3 * CURRENT_SECONDS
"""For this long after a change, a sidecar may still have checked or walked rows by the old columns."""
_NEVER_TRIED = ("", Reason.PARKED, Reason.SKIPPED, Reason.IN_DOUBT)
"""Rows with another reason were refused, so their table may have been changed in order to take them."""
_LENIENT = IN_ORDER | {"input_format_skip_unknown_fields": 1, "input_format_defaults_for_omitted_fields": 1}
_AS_TEXT = {
    "input_format_with_types_use_header": 0,
    **{f"input_format_json_read_{kind}_as_strings": 1 for kind in ("bools", "numbers", "arrays", "objects")},
    "input_format_null_as_default": 0,
}

GONE = "Replay it with --rename OLD=NEW or --drop COLUMN"
_UNCLEAR = (
    "This row came about then, and means something else before and after. A replay reads it as before; "
    "to have it read as the table is now, export it and send it again"
)
_FORGOTTEN = "its table has changed too often since this row came. Export it, and send it again"


@dataclass
class Plan:
    """How a statement's rows are to be read. Those that it does not mention are sent as they are."""

    old: list[tuple[Ranges, Change]] = field(default_factory=list)
    letters: list[Verdict] = field(default_factory=list)
    whole_letters: list[Verdict] = field(default_factory=list)
    """Requests of RowBinary of which it is not known where the rows end. Each becomes one letter."""

    def first_run(self, rows: Ranges) -> tuple[Ranges, Change | None]:
        """The leading rows that are read alike, and the change that they came before."""
        first = rows[0][0]
        for group, change in self.old:
            if ranges.within(group, first, first + 1):
                return _before(rows, ranges.minus(rows, group)), change
        return _before(rows, ranges.common(rows, ranges.union(*(group for group, _ in self.old)))), None


def may_concern(shape: Shape, oldest: float, versions: Sequence[Version]) -> bool:
    """Whether a change can matter to rows of this shape that came from `oldest` on."""
    late = _CHECKED_LATE_SECONDS if is_walked(shape) else 0
    return oldest < versions[0].since or any(
        oldest < new.since + late and not Change(shape, old.columns, versions[-1].columns).is_harmless
        for old, new in itertools.pairwise(versions)
    )


def needs_new_check(shape: Shape, oldest: float, versions: Sequence[Version]) -> bool:
    return was_checked(shape) and may_concern(shape, oldest - _CHECKED_LATE_SECONDS, versions)


def dropped_column(message: str, versions: Sequence[Version]) -> str:
    """A column that the table is known to have lost, and that ClickHouse's message names."""
    now = {column.name for column in versions[-1].columns}
    lost = {column.name for version in versions for column in version.columns} - now
    return next((name for name in sorted(lost) if f" {name} " in message or f"'{name}'" in message), "")


def cause(change: object, detail: str, code: int = 0) -> Cause:
    return Cause(Reason.SCHEMA_CHANGED, code, f"its table has changed: {str(change)[:1000]}. {detail}")


class ReadingPlanner:
    """The stage of `prepare` for one statement. It asks ClickHouse once for each version of the table."""

    def __init__(self, checkpoint: Callable[[], None]) -> None:
        self._checkpoint = checkpoint
        self._plan = Plan()
        self._planned_for: float | None = None

    async def read_as_they_came(self, rows: Rows, target: Target) -> Rows:
        """Rejects the rows that would be misread, or shortens the attempt to rows that are read alike."""
        if self._planned_for != target.versions[-1].since:
            self._plan = await _Planning(rows.pieces, target, self._checkpoint).plan(rows.pieces.all)
            self._planned_for = target.versions[-1].since
        requests = verdicts_within(self._plan.whole_letters, rows.attempt)
        if requests:
            return dataclasses.replace(rows, rejected=requests[:1], is_rejected_whole=True)
        letters = verdicts_within(self._plan.letters, rows.attempt)
        if letters:
            return dataclasses.replace(rows, rejected=letters)
        attempt, change = self._plan.first_run(rows.attempt)
        return dataclasses.replace(rows, attempt=attempt, change=change)


class _Planning:
    def __init__(self, pieces: Pieces, target: Target, checkpoint: Callable[[], None]) -> None:
        self._target = target
        self._checkpoint = checkpoint
        self._pieces = pieces
        self._shape, self._renames = pieces.statement.shape, pieces.statement.renames
        # A replay's page is bounded, and each of its rows is owed a verdict of its own.
        self._queries = -_QUERIES_A_REPLAYED_ROW * ranges.count(pieces.replayed)
        self._starts = _starts_of_units(pieces)

    async def plan(self, rows: Ranges) -> Plan:
        plan, versions = Plan(), self._target.versions
        # A replay of an invalid row asks for it to be checked against the table as it is now.
        later = self._where(rows, lambda at, reason: reason == Reason.INVALID)
        if lost := self._where(ranges.minus(rows, later), lambda at, reason: at < versions[0].since):
            plan.letters.append(Verdict(lost, Cause(Reason.SCHEMA_CHANGED, 0, _FORGOTTEN)))
        rows = ranges.minus(rows, ranges.union(lost, later))
        for old, new in itertools.pairwise(versions):
            step = Change(self._shape, old.columns, new.columns)
            if not step.fits_old and not self._renames:
                continue
            theirs, unclear = await self._sent_for(rows, old, new, step)
            if is_walked(self._shape):
                plan.whole_letters += (Verdict(unit, cause(step, _UNCLEAR)) for unit in self._units(unclear))
            elif unclear:
                plan.letters.append(Verdict(unclear, cause(step, _UNCLEAR)))
            await self._read_as(old, theirs, plan)
            rows = ranges.minus(rows, ranges.union(theirs, unclear))
        await self._read_as(versions[-1], ranges.union(rows, later), plan)
        return plan

    async def _sent_for(
        self, rows: Ranges, old: Version, new: Version, step: Change
    ) -> tuple[Ranges, Ranges]:
        """Which of the rows were meant for `old` and not for `new`, and of which that cannot be told."""

        def is_certain(at: float, reason: str) -> bool:
            ordered = reason == Reason.SCHEMA_CHANGED or bool(self._renames)
            return at < new.since if ordered else at <= old.until and reason in _NEVER_TRIED

        theirs = self._where(rows, is_certain)
        late = _CHECKED_LATE_SECONDS if _is_walked_only_by(old, new, self._shape) else 0
        unsure = self._where(ranges.minus(rows, theirs), lambda at, reason: at < new.since + late)
        if step.gone and (step.by_name or listed_names(self._shape)):  # only an old row names such a column
            naming = await self._naming_gone(unsure, step)
            theirs, unsure = ranges.union(theirs, naming), ranges.minus(unsure, naming)
        if step.by_name and step.misses_defaults:
            return theirs, unsure
        if not (step.altered or step.is_moved) or self._shape.check is not None:
            return theirs, ()
        only_old, unclear = await self._compare(unsure, step)
        return ranges.union(theirs, only_old), unclear

    async def _read_as(self, version: Version, rows: Ranges, plan: Plan) -> None:
        versions = self._target.versions
        others = [column for each in reversed(versions) for column in each.columns]
        change = Change(self._shape, version.columns, versions[-1].columns, self._renames)
        if change.by_name or listed_names(self._shape):
            columns = with_renamed(version.columns, self._renames, others)
            change = Change(self._shape, columns, change.new, self._renames)
        if not rows or change.is_harmless:
            return
        if change.gone and (naming := await self._naming_gone(rows, change)):
            plan.letters.append(Verdict(naming, cause(change, GONE)))
            rows = ranges.minus(rows, naming)
        if rows and (change.altered or change.renames or change.misses_defaults or not change.by_name):
            plan.old.append((rows, change))

    async def _naming_gone(self, rows: Ranges, change: Change) -> Ranges:
        """The rows that have a value for a column that is gone, or of which that cannot be ruled out."""
        if not rows or not change.by_name or listed_names(self._shape):
            return rows
        if is_walked(self._shape):
            _, names, _ = read_header(self._shape.format, self._shape.header)
            return rows if set(names) & set(change.gone) else ()
        answers = await self._ask(change.presence(self._pieces.body(rows)), _AS_TEXT)
        if answers is not None and (marked := self._marked(rows, answers)) is not None:
            return marked
        if ranges.count(rows) == 1 or self._queries >= MAX_QUERIES:
            return rows
        return ranges.union(*[await self._naming_gone(half, change) for half in self._halves(rows)])

    async def _compare(self, rows: Ranges, step: Change) -> tuple[Ranges, Ranges]:
        """The rows that only the old table reads, and those that both read, but differently."""
        if not rows:
            return (), ()

        async def read(some: Ranges, *, as_new: bool, cast: bool = False) -> list[Any] | None:
            return await self._ask(step.digests(self._pieces.body(some), as_new=as_new, cast=cast))

        first, last = self._unit(rows, rows[0][0]), self._unit(rows, rows[-1][1] - 1)
        is_one = first == last
        old, new = await read(rows, as_new=False), await read(rows, as_new=True, cast=True)
        if old is not None and new is not None and (len(old) == len(new) or is_one):
            differs = [a != b for a, b in itertools.zip_longest(old, new)]
            if (marked := self._marked(rows, differs)) is not None:
                return (), ranges.common(rows, ranges.union(map(self._span_of, ranges.each(marked))))
        # Rows are in the order in which they came, so all before an old one are old, and likewise after.
        all_old = old is not None and new is None and await read(last, as_new=True) is None
        all_new = old is None and (is_one or (new is not None and await read(first, as_new=False) is None))
        if self._queries >= MAX_QUERIES:
            return (), rows
        if all_old or all_new or is_one:
            return (rows, ()) if all_old else ((), () if all_new else rows)
        results = [await self._compare(half, step) for half in self._halves(rows)]
        return ranges.union(*(each[0] for each in results)), ranges.union(*(each[1] for each in results))

    async def _ask(self, query: str, settings: Mapping[str, int] = {}) -> list[Any] | None:
        """An answer for each row, or None if ClickHouse cannot read them all."""
        self._checkpoint()
        self._queries += 1
        try:
            (found,) = await self._target.inserter.query(query, self._shape, more={**_LENIENT, **settings})
        except ClickHouseError as error:
            if error.failure.kind in (Kind.SERVER, Kind.TOO_BIG):
                raise Stuck(error.failure) from None
            if error.failure.code in codes.GRANT:
                self._queries = MAX_QUERIES
            return None
        return list(found["answers"])

    def _marked(self, rows: Ranges, marks: Sequence[object]) -> Ranges | None:
        """The pieces that have a marked row, or None if it is not known which rows are in which."""
        if not any(marks):
            return ()
        if ranges.count(rows) == 1:
            return rows
        if self._pieces.are_rows and len(marks) == ranges.count(rows):
            return ranges.of(itertools.compress(ranges.each(rows), marks))
        return None

    def _where(self, rows: Ranges, test: Callable[[float, str], bool]) -> Ranges:
        """Those that pass a test of when they came, and of why they were dead letters if they were."""
        return ranges.common(
            rows, ranges.union(span for span, at, reason in self._pieces.origins() if test(at, reason))
        )

    def _span_of(self, row: int) -> tuple[int, int]:
        """The start and the stop of the unit that holds this row."""
        after = bisect.bisect_right(self._starts, row)
        return self._starts[after - 1], self._starts[after]

    def _unit(self, rows: Ranges, row: int) -> Ranges:
        return ranges.within(rows, *self._span_of(row))

    def _units(self, rows: Ranges) -> Iterator[Ranges]:
        while rows:
            unit = self._unit(rows, rows[0][0])
            yield unit
            rows = ranges.minus(rows, unit)

    def _halves(self, rows: Ranges) -> tuple[Ranges, Ranges]:
        start, stop = self._span_of(ranges.nth(rows, (ranges.count(rows) - 1) // 2))
        half = ranges.within(rows, 0, stop if stop < rows[-1][1] else start)
        return half, ranges.minus(rows, half)


def _starts_of_units(pieces: Pieces) -> Sequence[int]:
    """Where each run of pieces begins that is judged as one, and where the last ends.

    A piece is judged by itself, unless it is RowBinary: other columns would cut its request into other rows.
    """
    total = ranges.count(pieces.all)
    if not is_walked(pieces.statement.shape):
        return range(total + 1)
    moments = itertools.groupby(pieces.origins(), lambda origin: origin[1])  # replayed rows have no request
    starts = {next(origins)[0][0] for _, origins in moments}
    return sorted({*starts, *(start for start, _ in pieces.requests), total})


def _is_walked_only_by(old: Version, new: Version, shape: Shape) -> bool:
    """Whether the process that took these rows as RowBinary had seen `old`, and not yet `new`."""
    if not is_walked(shape):
        return False
    by_old, by_new = layout_for(shape, old.columns), layout_for(shape, new.columns)
    return bool(by_old) and by_old != by_new and by_old.items() <= dict(shape.settings).items()


def _before(rows: Ranges, others: Ranges) -> Ranges:
    return ranges.within(rows, 0, others[0][0]) if others else rows
