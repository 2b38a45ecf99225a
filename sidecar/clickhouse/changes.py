"""What a change of a table's columns means for rows of one shape, and the SQL to read them either way."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

from sidecar.clickhouse.functions import is_steady
from sidecar.clickhouse.inserts import column_list, filled_columns, ignores_defaults, listed_names, rows_of
from sidecar.formats.binary import BINARY
from sidecar.formats.registry import setting
from sidecar.model import Column, Pairs, Shape
from sidecar.sql.quoting import quote_name, quote_string

_BINARY_BY_NAME = frozenset(name for name in BINARY if not name.startswith("RowBinary"))
_BY_NAME = _BINARY_BY_NAME.union(
    {"BSONEachRow", "JSON", "JSONColumns", "JSONEachRow", "JSONObjectEachRow", "JSONStringsEachRow", "TSKV"}
)
_ABSENT = quote_string("\0absent")


@dataclass(frozen=True)
class Change:
    """From the columns that rows were sent for to those that the table has later. Pure."""

    shape: Shape
    old: tuple[Column, ...]
    new: tuple[Column, ...]
    renames: Pairs = ()
    """The operator's word on where columns went. An empty new name drops the column."""

    @cached_property
    def by_name(self) -> bool:
        """Whether the body names its columns, so that neither their number nor their order matters."""
        settings, format = dict(self.shape.settings), self.shape.format
        has_names = (
            "WithNames" in format and setting(settings, "input_format_with_names_use_header", "1") == "1"
        )
        return has_names or format in _BY_NAME

    @cached_property
    def fits_old(self) -> bool:
        """False if the statement lists a column that only the new table has."""
        return set(listed_names(self.shape)) <= {column.name for column in self.old}

    @cached_property
    def gone(self) -> list[str]:
        """The columns that the rows may fill and that have nowhere to go. A rename looks like this too."""
        kinds = ("", "DEFAULT", "EPHEMERAL") if listed_names(self.shape) else ("", "DEFAULT")
        kept = {"", *(column.name for column in self.new if column.default_kind in kinds)}
        return [column.name for column in self._given if self._target(column) not in kept]

    @cached_property
    def altered(self) -> list[tuple[Column, Column]]:
        """The columns that are still there, but would get another value: by their type or their default."""
        return [
            (old, new)
            for old, new in self._pairs
            if old.name != new.name
            or (old.type != new.type and old in self._given)
            or (
                old.default_expression != new.default_expression
                and "ALIAS" not in (old.default_kind, new.default_kind)
            )
        ]

    @cached_property
    def is_moved(self) -> bool:
        """Whether rows that are read by position would meet other columns."""
        return not self.by_name and _names(self._given) != _names(filled_columns(self.shape, self.new))

    @property
    def misses_defaults(self) -> bool:
        """Whether a new column would get 0 for its default, unless the statement lists the old columns."""
        old_names = _names(self.old)
        added = [column for column in filled_columns(self.shape, self.new) if column.name not in old_names]
        if ignores_defaults(self.shape) and any(column.default_expression for column in added):
            return True
        # An Enum's default is its first member, but a binary body that lacks the column gives it 0.
        return self.shape.format in _BINARY_BY_NAME and any("Enum" in column.type for column in added)

    @property
    def is_harmless(self) -> bool:
        return not self.fits_old or (self.needs_only_a_list and not (self.is_moved or self.misses_defaults))

    @property
    def needs_only_a_list(self) -> bool:
        """Whether naming the old columns in the statement is enough to have the rows read as they were."""
        return not (self.gone or self.altered or self.renames)

    def __str__(self) -> str:
        return "; ".join(self._phrases()) or "its columns are in another order"

    def column_list(self) -> str:
        return column_list(self._given)

    def old_values(self, body: bytes) -> tuple[dict[str, str], str]:
        """SQL for each column as if the rows had come before the change, and the subquery that it reads."""
        values: dict[str, str] = {}
        for old, new in sorted(self._pairs, key=lambda pair: pair[0].name != pair[1].name):
            if (old in self._given and old.name not in self.gone) or (old, new) in self.altered:
                value = quote_name(old.name)
                value = value if old.type == new.type else f"accurateCast({value}, {quote_string(new.type)})"
                if new.name in values:  # renamed to a column that the old table had too
                    blank = f"defaultValueOfTypeName({quote_string(old.type)})"
                    unset = f"ifNull({quote_name(old.name)} = {blank}, 1)"
                    value = f"if({unset}, {values[new.name]}, {value})"
                values[new.name] = value
        return values, rows_of(self.shape, self.old, body)

    def digests(self, body: bytes, *, as_new: bool, cast: bool = True) -> str:
        """A query for a digest of each row, equal in both readings where the new one holds the old values."""
        pairs = self._pairs if self.is_moved else self.altered
        compared = {old.name for old, new in self.altered if self._default_may_differ(old, new)}
        # By position, the value of a column that is gone would land in another: the readings then differ.
        values = [str(int(as_new and self.is_moved and bool(self.gone)))]
        for old, new in pairs:
            value = quote_name(old.name)
            if as_new and cast and old.type != new.type:
                value = value if "Nullable(" in old.type[:24] else f"assumeNotNull({value})"
                value = f"CAST({value}, {quote_string(old.type)})"
            values.append(value if old in self._given or old.name in compared else "0")
        # Any other default is left out, since now() would differ from one query to the next.
        columns = [
            column if column.name in compared else Column(column.name, column.type, column.default_kind)
            for column in (self.new if as_new else self.old)
        ]
        # Not as text, in which two instants look alike in different time zones and an Enum's 0 is an error.
        digest = f"toString(cityHash64(formatRow('RowBinary', tuple({', '.join(values)}))))"
        return f"SELECT groupArray({digest}) AS answers FROM {rows_of(self.shape, columns, body)}"

    def presence(self, body: bytes) -> str:
        """For rows that name their columns: a query for whether each has a value for one that is gone."""
        shape = Shape(self.shape.format)
        columns = [Column(name, "Nullable(String)", "DEFAULT", _ABSENT) for name in self.gone]
        tests = " OR ".join(f"ifNull({quote_name(name)}, '') != {_ABSENT}" for name in self.gone)
        return f"SELECT groupArray(toUInt8({tests})) AS answers FROM {rows_of(shape, columns, body)}"

    @cached_property
    def _given(self) -> list[Column]:
        return filled_columns(self.shape, self.old)

    @cached_property
    def _pairs(self) -> list[tuple[Column, Column]]:
        new = {column.name: column for column in self.new}
        return [(old, new[self._target(old)]) for old in self.old if self._target(old) in new]

    def _default_may_differ(self, old: Column, new: Column) -> bool:
        """Under another type, one expression can give another value, as a date does in another time zone."""
        if old.default_expression != new.default_expression:
            return True
        return bool(old.default_expression) and is_steady(old.default_expression, self.old)

    def _target(self, column: Column) -> str:
        return dict(self.renames).get(column.name, column.name)

    def _phrases(self) -> Iterator[str]:
        yield from (f"column {quote_name(name)} is gone" for name in self.gone)
        for old, new in self.altered:
            if old.type != new.type:
                yield f"column {quote_name(new.name)} was {old.type} and is {new.type}"
            elif old.name == new.name:
                yield f"column {quote_name(new.name)} has another default"
        yield from (
            f"column {quote_name(name)} is new" for name in _names(self.new) if name not in _names(self.old)
        )


def with_renamed(columns: tuple[Column, ...], renames: Pairs, others: Sequence[Column]) -> tuple[Column, ...]:
    """Adds the columns that `renames` speaks of, each typed like its first namesake in `others`."""
    types = {column.name: column.type for column in reversed(others)}
    missing = [(old, new) for old, new in renames if old not in _names(columns)]
    return (*columns, *(Column(old, types.get(old) or types.get(new, "String")) for old, new in missing))


def _names(columns: Sequence[Column]) -> list[str]:
    return [column.name for column in columns]
