"""Applies one table's rules to its rows. Pure."""

import copy
import functools
import hmac
import re
from collections.abc import Callable
from datetime import UTC, datetime
from typing import Any

from sidecar.plugin import BeforeStore, RowsRefused, Secret, fold_name

from .fields import FieldFinder
from .settings import Pattern, Rules, Scalar

Row = dict[str, Any]

_STARS = "***"


class Transformer:
    def __init__(self, rules: Rules, hash_key: Secret) -> None:
        self._rules = rules
        self._renames = {fold_name(old): new for old, new in rules.rename.items()}
        self._conditions = [
            [(fold_name(name), _test(wanted)) for name, wanted in condition.items()]
            for condition in rules.drop_rows
        ]
        self._drops = [fold_name(name) for name in rules.drop]
        masks = rules.mask if isinstance(rules.mask, dict) else dict.fromkeys(rules.mask, 0)
        digest = functools.partial(_hash, hash_key.value.encode())
        self._changes = [(fold_name(name), functools.partial(_mask, keep)) for name, keep in masks.items()]
        self._changes += [(fold_name(name), digest) for name in rules.hash]

    def apply(self, event: BeforeStore) -> list[Row]:
        constants = dict(self._rules.set)
        if name := self._rules.stamp:
            kind = next((column.type for column in event.columns if column.name == name), "")
            constants[name] = _stamp(event.received_at, kind, event.checked)
        replaced = {fold_name(name) for name in constants}
        kept, finder, fold = [], FieldFinder(), functools.cache(fold_name)
        for row in event.rows:
            if self._renames:
                row = self._rename(row, fold)
            if any(_meets(finder, row, condition) for condition in self._conditions):
                continue
            for path in self._drops:
                for holder, key in finder.find(row, path):
                    del holder[key]
            for path, change in self._changes:
                for holder, key in finder.find(row, path):
                    holder[key] = _each_text(holder[key], change)
            if constants:
                row = {key: value for key, value in row.items() if fold(key) not in replaced}
                # A copy for each row, since a later plugin may change a list in place.
                row |= {
                    k: copy.deepcopy(v) if isinstance(v, list | dict) else v for k, v in constants.items()
                }
            kept.append(row)
        return kept

    def _rename(self, row: Row, fold: Callable[[str], str]) -> Row:
        names = [self._renames.get(fold(key), key) for key in row]
        if len(renamed := dict(zip(names, row.values(), strict=True))) < len(row):
            twice = next(name for name in self._renames.values() if names.count(name) > 1)
            raise RowsRefused(f"transform's rename would give a row two values for {twice}: send only one")
        return renamed


def _text(value: Any) -> str:
    """The same for 42 and "42", so that JSON and CSV give one result."""
    return str(value).lower() if isinstance(value, bool) else str(value)


def _test(wanted: Scalar | list[Scalar] | Pattern) -> Callable[[str], object]:
    if isinstance(wanted, Pattern):
        return re.compile(wanted.matches).search
    return set(map(_text, wanted if isinstance(wanted, list) else [wanted])).__contains__


def _meets(finder: FieldFinder, row: Row, condition: list[tuple[str, Callable[[str], object]]]) -> bool:
    for path, test in condition:
        for holder, key in finder.find(row, path):
            value = holder[key]
            if not (value is None or isinstance(value, list | dict)) and test(_text(value)):
                break
        else:
            return False
    return True


def _each_text(value: Any, change: Callable[[str], str]) -> Any:
    """Lists and objects keep their form, so that they still fit their column. What is empty stays so."""
    if isinstance(value, list):
        return [_each_text(item, change) for item in value]
    if isinstance(value, dict):
        return {key: _each_text(item, change) for key, item in value.items()}
    return value if value is None or value == "" else change(_text(value))


def _mask(keep: int, text: str) -> str:
    return _STARS + text[-keep:] if 0 < 2 * keep <= len(text) else _STARS


def _hash(key: bytes, text: str) -> str:
    return hmac.digest(key, text.encode(errors="surrogatepass"), "sha256").hex()


def _stamp(seconds: float, kind: str, checked: bool) -> str:
    """Text that a column of this type reads exactly, under any setting and in any time zone."""
    moment = datetime.fromtimestamp(seconds, UTC)
    if "String" in kind:
        return moment.isoformat(timespec="microseconds")
    if re.search(r"\bDate(32)?\b", kind):
        return moment.date().isoformat()
    digits = re.search(r"DateTime64\((\d)", kind)
    fraction = f".{moment.microsecond:06}"[: int(digits[1]) + 1].rstrip(".") if digits else ""
    if checked and "DateTime" in kind:  # the check is far quicker with this, but ClickHouse may not read it
        return f"{moment:%Y-%m-%dT%H:%M:%S}{fraction}Z"
    return f"{int(moment.replace(microsecond=0).timestamp())}{fraction}"
