"""Names the bad rows of a refused attempt by dry runs, which write nothing.

One query names the rows that do not parse or that violate a constraint. Whatever it cannot name, such as a
row that fails in an expression or in a view, is found by bisection. A row is blamed only on its own evidence.
"""

import contextlib
import json
import random
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from sidecar import causes, ranges
from sidecar.clickhouse import codes
from sidecar.clickhouse.classify import is_unexplained
from sidecar.clickhouse.ddl import Constraint, declared_constraints
from sidecar.clickhouse.numbered import read_rows
from sidecar.clickhouse.views import dry_run_views
from sidecar.delivery import bisection
from sidecar.delivery.batch import verdicts_of
from sidecar.delivery.decide import cause_of, may_be_a_row, mostly_bad, own_failure
from sidecar.delivery.errors import Stuck
from sidecar.delivery.rows import Rows, Target
from sidecar.lanes.chunk import Cause
from sidecar.lanes.records import Search, Verdict
from sidecar.model import ClickHouseError, Column, Failure, Kind, Reason
from sidecar.ranges import Ranges
from sidecar.tasks import offload

MAX_BAD_ROWS = 20_000
"""A search stops once it has named this many, which bounds its memory and the size of the cursor."""
MAX_DRY_RUNS = 20_000
SAMPLE = 16
"""This many rows are tried alone, for ClickHouse's own words and to see whether any row is good."""

_MAX_VIEW_BYTES = 16 << 20
"""A larger body that cannot be divided gets no dry run of the views, since it goes into a query's text."""
_COLUMNS_BLAMED = 4

DryRun = Callable[[Ranges], Awaitable[Failure | None]]


@dataclass
class Finding:
    bad: dict[int, Cause] = field(default_factory=dict)
    untried: Ranges = ()
    """Rows that were not looked at, because nearly all are bad or the search took too long."""
    some_pass: bool = False

    def verdicts(self, replayed: Ranges) -> tuple[Verdict, ...]:
        """A replayed row is never given up, and so is left for the next search."""
        verdicts = verdicts_of(self.bad)
        given_up = ranges.minus(self.untried, replayed)
        if verdicts and given_up:
            verdicts.append(mostly_bad(given_up, verdicts[0].cause.code))
        return tuple(verdicts)


async def check_views(rows: Rows, target: Target, which: Ranges) -> Failure | None:
    """The refusal that these rows would meet in a view or a shard, or already in the table's own parser."""
    for window in rows.windows(which):
        size = rows.pieces.size(window)
        if size > _MAX_VIEW_BYTES:
            continue
        subquery = await offload(size, rows.as_subquery, window, target)
        failure = await dry_run_views(
            target.inserter,
            target.definition.pipeline,
            rows.shape,
            subquery,
            lambda: rows.as_subquery((), target),
        )
        if failure:
            return await _check_table(rows, target, window) or failure
    return None


async def _check_table(rows: Rows, target: Target, which: Ranges) -> Failure | None:
    if rows.cast:
        return None  # they are read by a query of their own, which only a real insert runs
    body = await offload(rows.pieces.size(which), rows.body, which)
    return await target.inserter.dry_run(rows.shape, body)


class BadRowSearch:
    """For one refusal. `checkpoint` is called before each query, and raises to end the search."""

    def __init__(self, rows: Rows, target: Target, failure: Failure, checkpoint: Callable[[], None]) -> None:
        self._rows = rows
        self._target = target
        self._failure = failure
        self._checkpoint = checkpoint

    async def in_table(self) -> Finding:
        """The rows that the table itself refuses. For bodies and blocks, only whether it refuses any."""
        rows = self._rows
        if not rows.pieces.are_rows:
            failure = await self._table_refuses(rows.sent)
            cause = failure and cause_of(Reason.BAD_ROW, failure)
            return Finding(dict.fromkeys(ranges.each(rows.sent), cause)) if cause else Finding()
        with contextlib.suppress(_CannotAsk):
            finding = await self._name_rows()
            if finding.bad:
                return finding
        return await bisect(list(rows.windows(rows.sent)), self._table_refuses)

    async def in_views(self) -> Finding:
        return await bisect(list(self._rows.windows(self._rows.sent)), self._views_refuse)

    async def _table_refuses(self, which: Ranges) -> Failure | None:
        self._checkpoint()
        failure = _unless_outage(await _check_table(self._rows, self._target, which))
        if failure and is_unexplained(failure):
            # A code that we do not know counts against a row only if the real insert has met it too.
            return failure if failure.code == self._failure.code else None
        return failure if failure and failure.kind is Kind.ROW else None

    async def _views_refuse(self, which: Ranges) -> Failure | None:
        self._checkpoint()
        failure = _unless_outage(await check_views(self._rows, self._target, which))
        return failure if failure and may_be_a_row(own_failure(failure)) else None

    async def _name_rows(self) -> Finding:
        """Raises `_CannotAsk` where the rows cannot be read in a query, or a bad one cannot be skipped."""
        if self._rows.cast:
            raise _CannotAsk
        pipeline, columns = self._target.definition.pipeline, self._target.definition.columns
        constraints = declared_constraints(pipeline.table, pipeline.ddl)
        finding = Finding()
        missing: list[int] = []
        readable = b""
        for window in self._rows.windows(self._rows.sent):
            records = self._rows.records(window)
            read = await self._read(records, columns, constraints=constraints)
            for place, row in enumerate(ranges.each(window)):
                if place not in read:
                    missing.append(row)
                elif constraint := read[place]:
                    finding.bad[row] = Cause(Reason.BAD_ROW, codes.VIOLATED_CONSTRAINT, constraint.error)
            readable = readable or min((records[place] for place in read), key=len, default=b"")
            if len(missing) + len(finding.bad) >= MAX_BAD_ROWS:
                break
        examples: dict[int, Cause] = {}
        for row in _sample(ranges.of(missing)):
            missing.remove(row)
            if failure := await self._table_refuses(ranges.of([row])):
                examples[row] = cause_of(Reason.BAD_ROW, failure)
            else:
                readable = readable or self._rows.data(ranges.of([row]))
        finding.bad |= examples
        if not readable:
            finding.untried = ranges.of(missing)
        elif missing and examples:
            finding.bad |= await self._explain(missing, readable, list(examples.values()))
        return finding

    async def _explain(self, missing: list[int], readable: bytes, examples: list[Cause]) -> dict[int, Cause]:
        """Confirms the missing rows that are bad. Each blames an example's column if it parses without it."""
        columns = self._target.definition.columns
        left = await self._unparsable(missing, readable, columns)
        explained: dict[int, Cause] = {}
        blamed = {causes.blame(example.error): example.code for example in examples}
        for blame, code in [item for item in blamed.items() if item[0].column][:_COLUMNS_BLAMED]:
            as_text = [Column(c.name, "Nullable(String)") if c.name == blame.column else c for c in columns]
            if blame.problem == causes.UNKNOWN_FIELD:
                as_text.append(Column(blame.column, "Nullable(String)"))
            with contextlib.suppress(_CannotAsk):
                still_bad = await self._unparsable(left, readable, as_text)
                cause = Cause(Reason.BAD_ROW, code, _error_for(blame, columns))
                explained |= dict.fromkeys(set(left) - set(still_bad), cause)
                left = still_bad
        error = "the row cannot be parsed. Replay it by its id to have ClickHouse say why"
        return explained | dict.fromkeys(left, Cause(Reason.BAD_ROW, examples[0].code, error))

    async def _unparsable(self, suspects: list[int], readable: bytes, columns: Sequence[Column]) -> list[int]:
        """Those that are missing although the row just before them was read, so that none is run over.

        Each gets two copies of a readable row before it, since a bad row can take the next line with it.
        """
        types = [replace(column, default_expression="") for column in columns]
        found: list[int] = []
        for window in self._rows.windows(ranges.of(suspects), extra_bytes=2 * len(readable)):
            records = [each for record in self._rows.records(window) for each in (readable, readable, record)]
            read = await self._read(records, types)
            rows = enumerate(ranges.each(window))
            found += (row for n, row in rows if 3 * n + 1 in read and 3 * n + 2 not in read)
        return found

    async def _read(
        self, records: list[bytes], columns: Sequence[Column], constraints: Sequence[Constraint] = ()
    ) -> dict[int, Constraint | None]:
        self._checkpoint()
        rows, inserter = self._rows, self._target.inserter
        try:
            return await read_rows(inserter, rows.shape, rows.pieces.format, records, columns, constraints)
        except ClickHouseError as error:
            _unless_outage(error.failure)
            raise _CannotAsk from None


class _CannotAsk(Exception):
    pass


async def bisect(windows: Sequence[Ranges], dry_run: DryRun) -> Finding:
    """Finds the rows that fail alone. At the first failure, a sample shows whether any row is worth it."""
    finding = Finding()
    search = Search(ranges.union(*windows), cuts=tuple(window[-1][1] for window in windows))
    for _ in range(MAX_DRY_RUNS):
        if not search.rows:
            break
        failure = await dry_run(search.attempt)
        if failure and not finding.some_pass and not await _any_passes(search.rows, dry_run, finding):
            break
        finding.some_pass = True
        if failure and ranges.count(search.attempt) > 1:
            search = bisection.halved(search)
            continue
        if failure:
            finding.bad[search.attempt[0][0]] = cause_of(Reason.BAD_ROW, failure)
        search = bisection.without(search, search.attempt)
    finding.untried = ranges.minus(search.rows, ranges.of(finding.bad))
    return finding


async def _any_passes(rows: Ranges, dry_run: DryRun, finding: Finding) -> bool:
    for row in _sample(rows):
        failure = await dry_run(ranges.of([row]))
        if not failure:
            return True
        finding.bad[row] = cause_of(Reason.BAD_ROW, failure)
    return False


def _sample(rows: Ranges) -> list[int]:
    """The same rows always give the same sample, so that a client's retry is searched in the same way."""
    count = ranges.count(rows)
    places = random.Random(count).sample(range(count), min(count, SAMPLE))
    return [ranges.nth(rows, place) for place in places]


def _unless_outage(failure: Failure | None) -> Failure | None:
    if failure and failure.kind is Kind.SERVER:
        raise Stuck(failure)
    return failure


def _error_for(blame: causes.Blame, columns: Sequence[Column]) -> str:
    name = json.dumps(blame.column, ensure_ascii=False)
    for column in columns:
        if column.name == blame.column:
            return f"column {name}: ClickHouse cannot read the value as {column.type}"
    return f"column {name}{causes.UNKNOWN_TO_US}"
