"""Which columns some dead letters call for, and which letters can then be replayed. Pure."""

import json
import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from sidecar.plugin import DeadLetter, Reason, Table, fold_name, quote_name, quote_string, quote_table

from .settings import Settings

COMMENT = "added by ingest-sidecar"
"""Marks the columns that count towards `max_columns`, so that the limit outlasts restarts."""

_UNKNOWN_KEY = re.compile(r"this name is unknown|Unknown field found while parsing")


@dataclass
class Additions:
    columns: dict[str, str] = field(default_factory=dict)
    """Their types, by name."""
    letters: list[DeadLetter] = field(default_factory=list)
    """Those that have no unknown key once the columns are there."""
    problems: dict[str, None] = field(default_factory=dict)
    """Why other letters stay."""


def may_lack_a_column(letter: DeadLetter) -> bool:
    """With a column list in its statement, a row would be refused again after any ALTER."""
    if letter.shape.format != "JSONEachRow" or letter.shape.columns or letter.doubt:
        return False
    blames_a_key = letter.reason in (Reason.INVALID, Reason.BAD_ROW) and _UNKNOWN_KEY.search(letter.error)
    return bool(blames_a_key) or letter.reason == Reason.MOSTLY_BAD


def plan(
    letters: Iterable[DeadLetter], existing: Collection[str], added: Collection[str], settings: Settings
) -> Additions:
    """A row gets all its columns or none, since with only some it would be refused again."""
    additions, known = Additions(), set(map(fold_name, existing))
    nested = {name.partition(".")[0] for name in known}
    room, ours = settings.max_columns - len(added), set(map(fold_name, added))
    names: dict[str, str] = {}
    values: defaultdict[str, list[Any]] = defaultdict(list)
    for letter in letters:
        try:
            row = json.loads(letter.payload, parse_float=Decimal)
        except (ValueError, ArithmeticError, RecursionError):
            continue
        if letter.reason == Reason.MOSTLY_BAD:
            # It was never tried alone, so no column is added for it. It is replayed if it uses an added one.
            if any(name in ours or name in names for name in map(fold_name, row)):
                additions.letters.append(letter)
            continue
        unknown = {name: key for key in row if (name := fold_name(key)) not in known}
        unfit = [
            key for name, key in unknown.items() if name in nested or not re.fullmatch(settings.pattern, key)
        ]
        if unfit:
            additions.problems[
                f"the key {unfit[0][:80]!r} does not match pattern, or names a Nested column"
            ] = None
        elif unknown and len(names.keys() | unknown.keys()) > room:
            additions.problems[f"it would take more than max_columns ({settings.max_columns})"] = None
        else:
            additions.letters.append(letter)
            for name, key in unknown.items():
                values[names.setdefault(name, key)].append(row[key])
    additions.columns = {
        name: f"Nullable({type_for(seen) if settings.infer_types else 'String'})"
        for name, seen in values.items()
    }
    return additions


def type_for(values: Sequence[Any]) -> str:
    """A type that holds each of these exactly. String holds anything, as its JSON."""
    given = [value for value in values if value is not None]
    kinds = set(map(type, given))
    if kinds == {bool}:
        return "Bool"
    if kinds == {int} and all(-(2**63) <= value < 2**63 for value in given):
        return "Int64"
    if Decimal in kinds and kinds <= {int, Decimal} and all(map(_survives_as_float, given)):
        return "Float64"
    return "String"


def _survives_as_float(number: int | Decimal) -> bool:
    return abs(number) <= 2**53 if isinstance(number, int) else Decimal(repr(float(number))) == number


def statement(table: Table, columns: dict[str, str], cluster: str) -> str:
    where = f" ON CLUSTER {quote_name(cluster)}" if cluster else ""
    added = (
        f"ADD COLUMN IF NOT EXISTS {quote_name(name)} {kind} COMMENT {quote_string(COMMENT)}"
        for name, kind in columns.items()
    )
    return f"ALTER TABLE {quote_table(table)}{where} {', '.join(added)}"


def obstacle(engine: str, replicas: int, cluster: str) -> str:
    """Why a new column would not keep the values on every server that takes rows; empty if it would."""
    if engine == "Distributed":
        return "it is Distributed: add the column to its shards' tables and then to it, and replay"
    if not engine.endswith("MergeTree"):
        return f"a {engine} table would pass the column's values on to nothing: add it where they are kept"
    if replicas > 1 and not (cluster or engine.startswith(("Replicated", "Shared"))):
        return (
            "clickhouse.url names several servers, and it is not replicated: set plugins.add-columns.cluster"
        )
    return ""
