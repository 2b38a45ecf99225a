"""Checks JSON rows against a table's columns."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import cast

from msgspec import Struct
from msgspec.structs import replace

from sidecar.formats.base import Framed
from sidecar.formats.brackets import MAX_DEPTH, is_too_deep
from sidecar.formats.json_values import Object, Value, dump, load, quote
from sidecar.formats.registry import get_format
from sidecar.model import Column, Shape
from sidecar.schema.cells import Cells, are_all, parse_cell, quoted, records
from sidecar.schema.names import Names
from sidecar.schema.nested import NestedColumns, UnevenArrays, part_names
from sidecar.schema.options import Options
from sidecar.schema.rules import rule_for
from sidecar.schema.shortcut import Shortcut
from sidecar.schema.values import Mismatch, TooFine, shorten

_OPEN, _CLOSE = b"{}"
_STRAY_NEWLINE = re.compile(rb"\n(?!(?<=\}\n)\{|\Z)")
_GROUP = 32
"""Records that try the shortcut together, once the whole body has failed it."""

_UNWRITABLE = {
    "MATERIALIZED": "ClickHouse computes this MATERIALIZED column, so leave it out",
    "ALIAS": "ClickHouse computes this ALIAS column, so leave it out",
    "EPHEMERAL": "an EPHEMERAL column needs an INSERT that lists it, so send such a statement to /",
}

# Stored rows are known to be checked by these settings, so none of them may change.
_FIRST_SETTINGS = (
    ("date_time_input_format", "best_effort"),
    ("date_time_overflow_behavior", "throw"),
    ("input_format_defaults_for_omitted_fields", "1"),
    ("input_format_json_named_tuples_as_objects", "1"),
    ("input_format_null_as_default", "0"),
    ("input_format_skip_unknown_fields", "0"),
    ("precise_float_parsing", "1"),
)
_TURNED_OFF = (
    "input_format_json_ignore_unknown_keys_in_named_tuple",
    "input_format_json_ignore_unnecessary_fields",  # It has a repeated key reported as unknown.
    "input_format_json_read_bools_as_numbers",
    "input_format_json_read_bools_as_strings",
    "input_format_json_read_numbers_as_strings",
    "input_format_try_infer_dates",
    "input_format_try_infer_datetimes",
)
INSERT_SETTINGS = tuple(sorted([*_FIRST_SETTINGS, *((name, "0") for name in _TURNED_OFF)]))
"""The settings under which ClickHouse reads checked rows as the check did.

The check applies every option to the rows themselves, so all checked rows can share a batch.
"""


class Reject(Struct, frozen=True):
    index: int
    """From 0, among the records."""
    record: bytes
    """The record as it came, framed."""
    column: str
    """The column, or the key that names none; empty if the whole record is at fault."""
    value: str
    expected: str
    error: str
    """One sentence with the column, the value, what was expected and any remedy."""


class Checked(Struct, frozen=True):
    data: bytes
    """The good records, framed and in order."""
    rows: int
    rejects: list[Reject]
    truncated: frozenset[str] = frozenset()
    """The columns in which a time lost digits of its second without `truncate_times`."""


def was_checked(shape: Shape) -> bool:
    """Whether rows of this shape have passed the check, in this release or an earlier one."""
    is_ours = shape.format == "JSONEachRow" and set(shape.settings).issuperset(_FIRST_SETTINGS)
    return is_ours and shape.check is None


class Checker:
    """The check of one table under one set of options. Slow to make, quick to use, and safe in any thread."""

    def __init__(self, columns: Sequence[Column], options: Options, timezone: str = "UTC") -> None:
        self._ignore_unknown = options.ignore_unknown
        self._text = options.text
        self._delimiter = options.delimiter
        self._names = Names(column.name for column in columns)
        self._unwritable = {
            c.name: _UNWRITABLE[c.default_kind] for c in columns if c.default_kind in _UNWRITABLE
        }
        self._rules = rules = {
            c.name: rule_for(c.type, options, timezone) for c in columns if c.name not in self._unwritable
        }
        self._truncating = {
            c.name: rule_for(c.type, replace(options, truncate_times=True), timezone).convert
            for c in columns
            if options.truncate_times is None and "Time" in c.type
        }
        writable = [column for column in columns if column.name in rules]
        self._nested = NestedColumns(writable)
        self._count_good = Shortcut(rules, self._nested.groups).count
        # ClickHouse fails on a null for Dynamic, but stores one for a key that is left out.
        self._null_if_absent = {
            c.name for c in writable if c.type.startswith("Dynamic") and not c.default_kind
        }
        self._wholes = {part: c.name for c in writable for part in part_names(c)}
        self._format = get_format("JSONEachRow")

    def clean(self, body: bytes) -> Framed | None:
        """The body framed, if it is UTF-8 with one object a line and every row is good as it stands."""
        rows = self._count_good(body)
        if not rows or body[0] != _OPEN:
            return None
        if body[-1] == _CLOSE:
            body += b"\n"
        if rows == 1:
            one_a_line = body.find(b"\n") == len(body) - 1 and body[-2] == _CLOSE
        else:
            # Inside a JSON value, { never follows }. So if no newline is out of place, each line is a row.
            lines = len(body) - len(body.replace(b"\n", b""))  # three times as quick as `count`
            one_a_line = body.endswith(b"}\n") and lines == rows and not _STRAY_NEWLINE.search(body)
        return Framed(body, rows) if one_a_line else None

    def check(self, framed: Framed) -> Checked:
        """Sorts records into good and bad. A good one is rewritten only if ClickHouse might misread it."""
        if self._count_good(framed.data) == framed.rows:
            return Checked(framed.data, framed.rows, [])
        records = self._format.split(framed.data)
        good: list[bytes] = []
        rejects: list[Reject] = []
        truncated: set[str] = set()
        for start in range(0, len(records), _GROUP):
            group = records[start : start + _GROUP]
            if self._count_good(b"".join(group)) == len(group):
                good += group
                continue
            for index, record in enumerate(group, start):
                outcome = record if self._count_good(record) == 1 else self._rewrite(index, record, truncated)
                if isinstance(outcome, Reject):
                    rejects.append(outcome)
                else:
                    good.append(outcome)
        data = framed.data if good == records else b"".join(good)
        return Checked(data, len(good), rejects, frozenset(truncated))

    def check_cells(self, cells: Cells) -> Checked:
        """As `check`. If every cell is good, that is found a column at a time, which is much quicker."""
        names = [found[0] for key in cells.columns if len(found := self._names.matches(key)) == 1]
        if len(set(names) & self._rules.keys()) == len(cells.columns) and not self._nested.groups:
            truncated: set[str] = set()
            with suppress(Mismatch, ValueError, RecursionError):
                pairs = zip(names, cells.columns.values(), strict=True)
                data = records({name: self._convert_all(name, column, truncated) for name, column in pairs})
                return Checked(data, cells.rows, [], frozenset(truncated))
        return self.check(Framed(cells.data, cells.rows))

    def _convert_all(self, name: str, column: Sequence[str | None], truncated: set[str]) -> Sequence[str]:
        """The JSON of each cell. Raises if one is invalid, or needs the care that `_rewrite` takes."""
        rule = self._rules[name]
        if None not in column:
            cells = cast(Sequence[str], column)
            if rule.annotation is str:
                return quoted(cells)
            if rule.plain and are_all(rule.plain, cells):
                return cells
        if rule.proof and rule.proof("\0".join(["", *(values := quoted(column))]).encode(), len(column)):
            return values
        converted = {cell: self._convert(name, cell, truncated) for cell in set(column) - {""}}
        return [converted.get(cell, "") for cell in column]

    def _convert(self, name: str, value: Value, truncated: set[str]) -> str:
        try:
            return self._rules[name].convert(value)
        except TooFine:
            if name not in self._truncating:
                raise
            text = self._truncating[name](value)
            truncated.add(name)
            return text

    def _rewrite(self, index: int, record: bytes, truncated: set[str]) -> bytes | Reject:
        if is_too_deep(record):
            return _unreadable(index, record, f"at most {MAX_DEPTH} levels", "send the deep part as a string")
        key = ""
        try:
            row = load(record.decode())
            if not isinstance(row, Object):
                raise Mismatch(row, "a JSON object")
            done: dict[str, str] = {}
            cut: set[str] = set()
            pending = list(reversed(row))
            while pending:
                key, value = pending.pop()
                if key not in self._rules:
                    if parent := not self._names.matches(key) and self._nested.parent(key, value):
                        pending += reversed(self._spread(parent, value))
                        continue
                    if (name := self._column(key, value)) is None:
                        continue
                    key = name
                if key in done:
                    raise Mismatch(value, "one value", "the key is repeated: the row names this column twice")
                try:
                    done[key] = f"{quote(key)}:{self._convert(key, value, cut)}"
                except Mismatch:
                    if value is None and key in self._null_if_absent:
                        done[key] = ""
                    # A cell of spaces is text to a String, and empty to any other type.
                    elif not (self._text and isinstance(value, str) and value.isspace()):
                        raise
            if row and not done:
                raise Mismatch(row[-1][1], "a column of the table", "no value of this row belongs to one")
            text = f"{{{','.join(filter(None, done.values()))}}}\n"
            self._nested.check_lengths(text)
            truncated.update(cut)
            return text.encode()
        except UnevenArrays as uneven:
            return _reject(index, record, uneven.column, uneven)
        except Mismatch as mismatch:
            return _reject(index, record, key, mismatch)
        except UnicodeEncodeError as error:
            half = f"\\u{ord(error.object[error.start]):04x}"
            remedy = f"{half} is a lone surrogate, half of a surrogate pair: cut text between characters"
            return _unreadable(index, record, "Unicode text", remedy)
        except UnicodeDecodeError as error:
            remedy = "cut text between characters, or name the encoding, as in charset=windows-1252"
            return _unreadable(index, record, "UTF-8", f"its byte {error.start} is not, so {remedy}")
        except ValueError as error:
            return _unreadable(index, record, "valid JSON", str(error))
        except RecursionError:
            return _unreadable(index, record, "less nesting", "send the deep part as a string")

    def _spread(self, parent: str, value: Value) -> list[tuple[str, Value]]:
        if self._text and isinstance(value, str):
            value = parse_cell(value, self._delimiter)
        return list(self._nested.spread(parent, value))

    def _column(self, key: str, value: Value) -> str | None:
        """The writable column that a key means, or None if the key is to be left out."""
        match self._names.matches(key):
            case [name] if name in self._unwritable:
                raise Mismatch(value, "no value", self._unwritable[name])
            case [name]:
                return name
            case [] if whole := self._wholes.get(key):
                raise Mismatch(
                    value, "a whole column", f"this is a part of {quote(whole)}, so send it in there"
                )
            case [] if self._ignore_unknown:
                return None
            case []:
                nearest = self._names.nearest(key)
                remedy = f"write {quote(nearest)} if you meant that, or " if nearest else ""
                remedy += "add the column, or leave such keys out with ignore_unknown=true"
                raise Mismatch(value, "a column of the table", f"this name is unknown, so {remedy}")
            case several:
                raise Mismatch(value, "one column", f"write {' or '.join(map(quote, several))} exactly")


def _reject(index: int, record: bytes, key: str, mismatch: Mismatch) -> Reject:
    try:
        value = shorten(dump(mismatch.value))
    except RecursionError:
        value = "…"
    remedy = mismatch.remedy
    if key and mismatch.value is None and not remedy:
        remedy = "the type is not Nullable, so give a value or leave it out"
    place = f"column {shorten(quote(key))}{mismatch.path}" if key else "the row"
    error = f"{place} got {value}, expected {mismatch.expected}" + (f"; {remedy}" if remedy else "")
    return Reject(index, record, shorten(key, 256), value, mismatch.expected, error)


def _unreadable(index: int, record: bytes, expected: str, remedy: str) -> Reject:
    value = shorten(record[:400].decode(errors="backslashreplace").strip())
    return Reject(index, record, "", value, expected, f"the row is {value}, expected {expected}; {remedy}")
