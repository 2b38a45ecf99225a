"""Dry runs of the views and shards behind a table, which write nothing.

When a view fails, ClickHouse has written the rows to its source already, and perhaps to other views. Nothing
can take that back, so delivery runs the views on the rows before it inserts them.
"""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from sidecar.clickhouse import codes
from sidecar.clickhouse.ddl import declared_columns, declared_constraints, stored_columns, violated_constraint
from sidecar.clickhouse.inserts import Inserter, with_defaults
from sidecar.clickhouse.pipeline import DISTRIBUTED, NULL, VIEW, Node
from sidecar.model import ClickHouseError, Column, Failure, Kind, Shape, Table
from sidecar.sql.lexer import TokenKind, tokenize
from sidecar.sql.quoting import quote_name, quote_string, quote_table

_NEVER_FAILS = re.compile(
    r"(count|sum|min|max|avg|any|anyLast|argMin|argMax|uniq\w*|quantile\w*|group(Uniq)?Array|topK)"
    r"(If)?(Simple)?(State)?(If)?"
    r"|toStartOf\w+|toYYYYMM\w*|toMonday|toYear|toMonth|toHour|toString|to\w+Or(Null|Zero|Default)"
    r"|if|multiIf|ifNull|coalesce|isNull|isNotNull|empty|notEmpty|length|lower|upper|concat|tuple"
    r"|now|now64|today|cityHash64|sipHash64|JSONHas|JSONExtract(String|Raw|Int|UInt|Float|Bool)"
    r"|SELECT|FROM|WHERE|HAVING|BY|AND|OR|NOT|IN|AS"
)
"""The functions that take any value, and the keywords that a parenthesis can follow."""
_FAILS_ONLY_ON_TEXT = re.compile(r"toDate|toDateTime|toU?Int\d+|toFloat\d+")
_CAST_MAY_FAIL = re.compile("String|Nullable|Float|Decimal|Enum|Variant|Dynamic|JSON")
_EVERY_ROW = f"LIMIT {1 << 62}"
"""ClickHouse moves no filter past a LIMIT, so a view never meets the rows that an earlier one leaves out."""


class Step(NamedTuple):
    """How rows get from one table to the next: through a view or, without one, to a shard."""

    source: Node
    view: Node | None
    target: Node


Path = tuple[Step, ...]


def needs_dry_run(pipeline: Node) -> bool:
    """Whether a later table could refuse a row after an earlier one has stored it."""
    stores_nothing_first = pipeline.engine == NULL and pipeline.is_all_or_nothing
    return bool(_paths_that_may_refuse(pipeline)) and not stores_nothing_first


async def dry_run_views(
    inserter: Inserter, pipeline: Node, shape: Shape, rows: str, no_rows: Callable[[], str]
) -> Failure | None:
    """The first refusal of the subquery `rows`, which stands for what the first table would store.

    A view is passed over if its dry run does not work: it lacks a grant, or also fails on `no_rows`.
    The real insert then has the last word.
    """
    for path in _paths_that_may_refuse(pipeline):
        failure = await _dry_run(inserter, path, shape, rows)
        if not failure or failure.code in codes.GRANT:
            continue
        if failure.kind is Kind.SERVER:
            return failure
        if not await _dry_run(inserter, path, shape, no_rows()):
            step = path[-1]
            name = f"the view {step.view.table}" if step.view else f"the shards' table {step.target.table}"
            return Failure(Kind.VIEW, failure.code, f"{failure.message} (refused by {name})")
    return None


async def views_take_a_usual_row(inserter: Inserter, pipeline: Node, columns: Sequence[Column]) -> bool:
    """Whether all views take a row of the table's defaults, or else a row that the table holds."""
    names = [quote_name(column.name) for column in columns if column.default_kind != "EPHEMERAL"]
    first = f"(SELECT {', '.join(names)} FROM {quote_table(pipeline.table)} LIMIT 1)"
    held = f"(SELECT {', '.join(f'any({name}) AS {name}' for name in names)} FROM {first})"
    defaults = with_defaults({" one": "1"}, "system.one", columns)
    for row in (defaults, held):
        failures = [await _dry_run(inserter, path, Shape(), row) for path in _paths_that_may_refuse(pipeline)]
        if not any(failures):
            return True
    return False


def rows_reaching(pipeline: Node, node: Node, rows: str) -> str:
    """A subquery for what `node` stores, by all views that lead to it, when the first table stores `rows`."""
    if node.table == pipeline.table:
        return rows
    paths = [path for path in _paths(pipeline, ()) if path[-1].target.table == node.table]
    names = ", ".join(quote_name(column.name) for column in declared_columns(node.ddl))
    selects = (f"SELECT {names} FROM {_along(path, rows)}" for path in paths)
    return f"({' UNION ALL '.join(selects)})"


def _along(path: Path, rows: str) -> str:
    for step in path:
        rows = _passed_on(step, rows)
    return rows


async def _dry_run(inserter: Inserter, path: Path, shape: Shape, rows: str) -> Failure | None:
    rows = _along(path, rows)
    target = path[-1].target
    constraints = declared_constraints(target.table, target.ddl)
    stored = ", ".join(quote_name(column.name) for column in stored_columns(target.ddl)) or "*"
    sql = (
        f"SELECT sum(ignore({stored})) AS ` all`, max({violated_constraint(constraints)}) AS ` violated` "
        f"FROM {rows}"
    )
    try:
        (result,) = await inserter.query(sql, shape)
    except ClickHouseError as error:
        return error.failure
    if number := result[" violated"]:
        return Failure(Kind.ROW, codes.VIOLATED_CONSTRAINT, constraints[number - 1].error)
    return None


def _passed_on(step: Step, rows: str) -> str:
    """A subquery for what the step's target stores when its source stores `rows`."""
    if step.view:
        select = _unqualified(step.view.select, step.source.table)
        rows = f"(WITH {quote_name(step.source.table.name)} AS {rows} SELECT * FROM ({select}) {_EVERY_ROW})"
    arriving = {column.name for column in declared_columns((step.view or step.source).ddl)}
    columns = declared_columns(step.target.ddl)
    values = {
        column.name: f"CAST({quote_name(column.name)}, {quote_string(column.type)})"
        for column in columns
        if column.name in arriving
    }
    return with_defaults(values, rows, columns) if values else rows


@functools.lru_cache(1024)
def _paths_that_may_refuse(pipeline: Node) -> list[Path]:
    return [path for path in _paths(pipeline, ()) if _may_refuse(path[-1])]


def _paths(source: Node, before: Path) -> Iterator[Path]:
    for child in source.children:
        if child.engine == VIEW:
            step = Step(source, child, child.children[0])
        elif source.engine == DISTRIBUTED:
            step = Step(source, None, child)
        else:
            continue
        yield (*before, step)
        yield from _paths(step.target, (*before, step))


def _may_refuse(step: Step) -> bool:
    """False for what plainly takes any row, such as a usual rollup, which so costs no query."""
    if declared_constraints(step.target.table, step.target.ddl):
        return True
    if step.view and _may_fail(step.view.select, declared_columns(step.source.ddl)):
        return True
    arriving = {column.name: column.type for column in declared_columns((step.view or step.source).ddl)}
    columns = declared_columns(step.target.ddl)
    for column in stored_columns(step.target.ddl):
        sent_type = arriving.get(column.name)
        if sent_type is None and _may_fail(column.default_expression, columns):
            return True
        if sent_type not in (None, column.type) and _CAST_MAY_FAIL.search(f"{sent_type} {column.type}"):
            return True
    return False


def _may_fail(sql: str, columns: tuple[Column, ...]) -> bool:
    """`sql` is as ClickHouse prints it, and reads these columns."""
    words = [token.text.decode().strip("`") for token in tokenize(sql.encode())]
    not_text = {column.name for column in columns if not _CAST_MAY_FAIL.search(column.type)}
    has_decimals = any("Decimal" in column.type for column in columns)
    for place, word in enumerate(words):
        if word in ("%", "DIV", "MOD", "JOIN") or (has_decimals and word in ("/", "*", "+", "-")):
            return True
        is_call = word.isidentifier() and words[place + 1 : place + 2] == ["("]
        if not is_call or _NEVER_FAILS.fullmatch(word):
            continue
        argument, after = words[place + 2], words[place + 3 : place + 4]
        if not (_FAILS_ONLY_ON_TEXT.fullmatch(word) and argument in not_text and after == [")"]):
            return True
    return False


def _unqualified(query: str, table: Table) -> str:
    """The query with `db.table` as `table`, so that a WITH clause can stand in for that table."""
    text, tokens = query.encode(), list(tokenize(query.encode()))
    for database, dot, name in reversed(list(zip(tokens, tokens[1:], tokens[2:], strict=False))):
        named = dot.text == b"." and {database.kind, name.kind} <= {TokenKind.WORD, TokenKind.NAME}
        if named and Table(database.value(), name.value()) == table:
            text = text[: database.start] + text[name.start :]
    return text.decode()
