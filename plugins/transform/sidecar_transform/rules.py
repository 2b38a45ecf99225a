"""Applies one table's rules to its rows. Pure."""

import copy
import functools
import hmac
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any, NamedTuple

from sidecar.plugin import BeforeStore, RowsRefused, Secret, fold_name

from .fields import FieldFinder, Match, match
from .settings import Pattern, Rules, Scalar

Row = dict[str, Any]

Test = Callable[[str], object]
Change = Callable[[str], str]

_STARS = "***"
_DATE, _PRECISION = re.compile(r"\bDate(32)?\b"), re.compile(r"DateTime64\((\d)")
_LONGEST_CACHED = 4096
"""The characters in a row's keys, up to which its plan is kept for later requests."""


class _Plan(NamedTuple):
    """What the rules mean for the rows that have one list of keys."""

    renamed: list[str] | None
    conditions: list[list[tuple[list[Match], Test]]]
    edits: list[tuple[str, str, Change | None]]
    """Each match with its change, or with None to drop it."""


class Transformer:
    def __init__(self, rules: Rules, hash_key: Secret) -> None:
        self._rules = rules
        self._renames = {fold_name(old): new for old, new in rules.rename.items()}
        self._conditions = [
            [(fold_name(name), _test(wanted)) for name, wanted in condition.items()]
            for condition in rules.drop_rows
        ]
        masks = rules.mask if isinstance(rules.mask, dict) else dict.fromkeys(rules.mask, 0)
        digest = functools.partial(_hash, hmac.new(hash_key.value.encode(), digestmod="sha256"))
        self._edits: list[tuple[str, Change | None]] = [(fold_name(name), None) for name in rules.drop]
        self._edits += [(fold_name(name), functools.partial(_mask, keep)) for name, keep in masks.items()]
        self._edits += [(fold_name(name), digest) for name in rules.hash]
        self._replaced = {fold_name(name) for name in (*rules.set, rules.stamp) if name}
        self._containers = [name for name, value in rules.set.items() if isinstance(value, list | dict)]
        self._cached_plan = functools.lru_cache(256)(self._plan)

    def apply(self, event: BeforeStore) -> list[Row]:
        constants = dict(self._rules.set)
        if name := self._rules.stamp:
            kind = next((column.type for column in event.columns if column.name == name), "")
            constants[name] = _stamp(event.received_at, kind, event.checked)
        kept, finder, plans = [], FieldFinder(), dict[tuple[str, ...], _Plan]()
        for row in event.rows:
            if (plan := plans.get(keys := tuple(row))) is None:
                is_short = sum(map(len, keys)) <= _LONGEST_CACHED
                plan = plans[keys] = self._cached_plan(keys) if is_short else self._plan(keys)
            if plan.renamed:
                row = dict(zip(plan.renamed, row.values(), strict=True))
            if _meets_any(finder, row, plan.conditions):
                continue
            for key, rest, change in plan.edits:
                for holder, name in finder.inside(row, key, rest) if rest else [(row, key)]:
                    if change:
                        holder[name] = _each_text(holder[name], change)
                    else:
                        del holder[name]
            row.update(constants)
            for name in self._containers:  # a copy for each row, since a later plugin may change it in place
                row[name] = copy.deepcopy(row[name])
            kept.append(row)
        return kept

    def _plan(self, keys: tuple[str, ...]) -> _Plan:
        names = [self._renames.get(fold_name(key), key) for key in keys]
        if len(left := dict.fromkeys(names)) < len(names):
            twice = next(name for name in self._renames.values() if names.count(name) > 1)
            raise RowsRefused(f"transform's rename would give a row two values for {twice}: send only one")
        conditions = [[(list(match(names, path)), test) for path, test in each] for each in self._conditions]
        edits = []
        for path, change in self._edits:
            for key, rest in list(match(left, path)):
                edits.append((key, rest, change))
                if not (rest or change):
                    del left[key]
        edits += [(key, "", None) for key in left if fold_name(key) in self._replaced]
        return _Plan(names if tuple(names) != keys else None, conditions, edits)


def _text(value: Any) -> str:
    """The same for 42 and "42", so that JSON and CSV give one result."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _test(wanted: Scalar | list[Scalar] | Pattern) -> Test:
    if isinstance(wanted, Pattern):
        return re.compile(wanted.matches).search
    return set(map(_text, wanted if isinstance(wanted, list) else [wanted])).__contains__


def _meets_any(finder: FieldFinder, row: Row, conditions: list[list[tuple[list[Match], Test]]]) -> bool:
    for condition in conditions:
        for matches, test in condition:
            if not _passes(finder, row, matches, test):
                break
        else:
            return True
    return False


def _passes(finder: FieldFinder, row: Row, matches: list[Match], test: Test) -> bool:
    for key, rest in matches:
        for holder, name in finder.inside(row, key, rest) if rest else [(row, key)]:
            value = holder[name]
            if not (value is None or isinstance(value, (list, dict))) and test(_text(value)):
                return True
    return False


def _each_text(value: Any, change: Change) -> Any:
    """Lists and objects keep their form, so that they still fit their column. What is empty stays so."""
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    if isinstance(value, dict):
        return {key: _each_text(item, change) for key, item in value.items()}
    return value if value is None or value == "" else change(_text(value))


def _mask(keep: int, text: str) -> str:
    return _STARS + text[-keep:] if 0 < 2 * keep <= len(text) else _STARS


def _hash(keyed: hmac.HMAC, text: str) -> str:
    digest = keyed.copy()
    digest.update(text.encode(errors="surrogatepass"))
    return digest.hexdigest()


def _stamp(seconds: float, kind: str, checked: bool) -> str:
    """Text that a column of this type reads exactly, under any setting and in any time zone."""
    moment = datetime.fromtimestamp(seconds, UTC)
    text = moment.isoformat(timespec="microseconds")
    if "String" in kind:
        return text
    if _DATE.search(kind):
        return text[:10]
    digits = _PRECISION.search(kind)
    fraction = text[19:26][: int(digits[1]) + 1].rstrip(".") if digits else ""
    if checked and "DateTime" in kind:  # the check is far quicker with this, but ClickHouse may not read it
        return f"{text[:19]}{fraction}Z"
    return f"{int(moment.replace(microsecond=0).timestamp())}{fraction}"
