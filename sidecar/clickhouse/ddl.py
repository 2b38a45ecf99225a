"""The columns and constraints in a CREATE statement, as ClickHouse prints it. Pure."""

import functools
import re
from collections.abc import Sequence
from typing import NamedTuple

from sidecar.model import Column, Table
from sidecar.sql.calls import split_call, split_label
from sidecar.sql.lexer import tokenize
from sidecar.sql.quoting import quote_name

_AFTER_DEFAULT = re.compile(r" (?:COMMENT '|CODEC\(|STATISTICS\(|TTL |SETTINGS \()")
_DEFAULT = re.compile(r"(.*?) (DEFAULT|MATERIALIZED|EPHEMERAL|ALIAS)\b ?(.*)", re.DOTALL)
_QUOTED = re.compile(r"'(?:[^'\\]|\\.)*'|`(?:[^`\\]|\\.)*`", re.DOTALL)


class Constraint(NamedTuple):
    table: Table
    name: str
    expression: str

    @property
    def error(self) -> str:
        return f"Constraint {quote_name(self.name)} for table {self.table} is violated: {self.expression}"


@functools.lru_cache(1024)
def declared_columns(ddl: str) -> tuple[Column, ...]:
    columns = []
    for declaration in _declarations(ddl):
        if declaration.startswith("`"):
            name, rest = split_label(declaration)
            columns.append(Column(name or "", *_type_and_default(rest)))
    return tuple(columns)


def stored_columns(ddl: str) -> list[Column]:
    return [column for column in declared_columns(ddl) if column.default_kind not in ("ALIAS", "EPHEMERAL")]


@functools.lru_cache(1024)
def declared_constraints(table: Table, ddl: str) -> tuple[Constraint, ...]:
    constraints = []
    for declaration in _declarations(ddl):
        if declaration.startswith("CONSTRAINT "):
            name, rest = split_label(declaration.removeprefix("CONSTRAINT "))
            if name and rest.startswith("CHECK "):
                constraints.append(Constraint(table, name, rest.removeprefix("CHECK ")))
    return tuple(constraints)


def violated_constraint(constraints: Sequence[Constraint]) -> str:
    """SQL for the number, from 1, of the first constraint that a row violates; 0 for none."""
    if not constraints:
        return "0"
    cases = (f"ifNull({each.expression}, 0) = 0, {number}" for number, each in enumerate(constraints, 1))
    return f"multiIf({', '.join(cases)}, 0)"


def _type_and_default(declaration: str) -> list[str]:
    """The type, and then any default's kind and expression. A keyword between quotes is only text."""
    masked = _QUOTED.sub(lambda quoted: "'" * len(quoted[0]), declaration)
    masked = _AFTER_DEFAULT.split(masked)[0]
    default = _DEFAULT.fullmatch(masked)
    if not default:
        return [declaration[: len(masked)]]
    return [declaration[default.start(part) : default.end(part)] for part in (1, 2, 3)]


def _declarations(ddl: str) -> list[str]:
    text = ddl.encode()
    start = next((token.start for token in tokenize(text) if token.text == b"("), len(text))
    return split_call(text[start:].decode())[1]
