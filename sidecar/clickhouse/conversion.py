"""Has ClickHouse take bodies apart into rows, each written in another format. Nothing is inserted."""

import re
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field

from msgspec.structs import replace

from sidecar.clickhouse.classify import means_no_rows
from sidecar.clickhouse.clock import Times, at_moment, moment_of_row
from sidecar.clickhouse.describe import JSON_AS_STRING
from sidecar.clickhouse.functions import default_of
from sidecar.clickhouse.inserts import IN_ORDER, Inserter, column_list, filled_columns, source_of
from sidecar.clickhouse.type_names import uses_type
from sidecar.formats.registry import setting
from sidecar.formats.row_binary import LAYOUT, typed_header
from sidecar.model import ClickHouseError, Column, Failure, Shape
from sidecar.sql.calls import split_call
from sidecar.sql.quoting import quote_name, quote_string

MAX_BYTES = 32 << 20
"""The most that the rows of one conversion may take, as RowBinary."""
_SETTINGS = {
    # The same body must give the same rows in the same order, since an intent refers to them by number.
    **IN_ORDER,
    "input_format_parquet_preserve_order": 1,
    "max_memory_usage": 1 << 30,
    "result_overflow_mode": "throw",
    # In UTC, since a local time stands for two moments in the hour when clocks go back.
    "date_time_output_format": "iso",
    "output_format_json_quote_denormals": 1,
    "output_format_json_quote_64bit_integers": 0,
    "output_format_json_escape_forward_slashes": 0,
}
_NOT_PARSED = frozenset({6, 27, 38, 41, 72, 376, 467, 675, 676, 691})
"""The codes for text that is no value of its column's type."""
_WRAPPED = re.compile(r"(?s)(?:LowCardinality|Nullable)\((.*)\)")


@dataclass
class Converted:
    data: bytearray = field(default_factory=bytearray)
    sizes: "array[int]" = field(default_factory=lambda: array("I"))
    """The length of each row."""
    unparsed: list[int] = field(default_factory=list)
    """The rows that hold text which is no value of its column's type. They are written as JSON."""


class Converter:
    """For bodies of one shape that were sent for a table of these columns. Raises `ClickHouseError`."""

    def __init__(self, inserter: Inserter, shape: Shape, columns: Sequence[Column]) -> None:
        self._inserter, self._shape = inserter, shape
        given = filled_columns(shape, columns)
        self._columns = [_self_contained(c, [x for x in columns if x not in given]) for c in given]
        settings, types = dict(shape.settings), " ".join(column.type for column in given)
        settings.pop(LAYOUT, None)
        binary = {key: "0" for key in settings if key == "input_format_binary_decode_types_in_binary_format"}
        if any(uses_type(column.type, "JSON") for column in given):
            binary |= dict.fromkeys(JSON_AS_STRING, "0")
        self._output = {key: value for key, value in binary.items() if key.startswith("output")}
        self.binary = Shape(
            "RowBinaryWithNamesAndTypes",
            shape.columns or column_list(given),
            typed_header(given),
            tuple(sorted((settings | binary).items())),
            shape.token,
        )
        """How the rows of `to_binary` are inserted. They carry their types, so no ALTER has them misread."""
        text = {"date_time_input_format": "best_effort"} if "DateTime" in types else {}
        self.text = Shape("JSONEachRow", shape.columns, b"", tuple(sorted((settings | text).items())))
        """How the rows of `to_text` are inserted."""

    async def to_binary(
        self, bodies: Sequence[bytes], times: Sequence[Times] = (), *, lenient: bool = False
    ) -> list[Converted]:
        """The values that an insert of each body would store, defaults included.

        They share a query, but each is parsed apart from the others. With `times` for each body, defaults
        read those instead of the clock. With `lenient`, which is for a single body, text that its column
        cannot parse, such as "x" for a number, fails only its row.
        """
        as_text: list[Column] = []
        while True:
            try:
                return await self._convert(self._shape, bodies, "RowBinary", as_text, times)
            except ClickHouseError as error:
                column = self._unparsed_column(error.failure, as_text)
                if not (lenient and column):
                    raise
                as_text.append(column)

    async def to_text(self, rows: bytes) -> Converted | None:
        """Rows of `to_binary` as JSON. None unless ClickHouse reads that back as the very same values."""
        body = [self.binary.header + rows]
        (text,) = await self._convert(self.binary, body, "JSONEachRow")
        (again,) = await self._convert(self.text, [bytes(text.data)], "RowBinary")
        # A JSON column can write the same value in several ways, so both must have passed through a reading.
        exact = again.data == rows or [again] == await self._convert(self.binary, body, "RowBinary")
        return text if exact else None

    async def _convert(
        self,
        shape: Shape,
        bodies: Sequence[bytes],
        format: str,
        as_text: Sequence[Column] = (),
        times: Sequence[Times] = (),
    ) -> list[Converted]:
        read = [Column(c.name, "Nullable(String)") if c in as_text else c for c in self._columns]
        values = ", ".join(_parsed(c) if c in as_text else quote_name(c.name) for c in self._columns)
        row, is_unparsed = f"formatRow('{format}', {values})", "0"
        if as_text:
            tests = (f"(isNotNull({quote_name(c.name)}) AND isNull({_or_null(c)}))" for c in as_text)
            is_unparsed = " OR ".join(tests)
            names = ", ".join(quote_name(c.name) for c in read)
            row = f"if({is_unparsed}, formatRow('JSONEachRow', {names}), {row})"
        structures = [at_moment(read, moment_of_row(each)) for each in times] or [tuple(read)] * len(bodies)
        sources = " UNION ALL ".join(
            f"SELECT *, toUInt32({number}) AS ` body` FROM {source_of(shape, structures[number], body)}"
            for number, body in enumerate(bodies)
        )
        # The reply has a line for each thousand rows: a line for each row, or one for all, is slow to read.
        query = (
            "SELECT ` body`, groupArray(toUInt32(length(` row`))) AS sizes, "
            "groupArrayIf(toUInt32(` number`), ` unparsed`) AS unparsed, "
            "hex(arrayStringConcat(groupArray(` row`))) AS data "
            f"FROM (SELECT {row} AS ` row`, {is_unparsed} AS ` unparsed`, ` body`, "
            f"rowNumberInAllBlocks() AS ` number` FROM ({sources})) "
            "GROUP BY ` body`, intDiv(` number`, 1000) AS part ORDER BY part"
        )
        settings = {**_SETTINGS, **self._output, "max_result_bytes": MAX_BYTES * 2}
        try:
            lines = await self._inserter.query(query, replace(shape, token=""), more=settings)
        except ClickHouseError as error:
            if len(bodies) > 1 or not means_no_rows(error.failure):
                raise
            lines = []
        results = [Converted() for _ in bodies]
        lines.reverse()
        while lines:
            line = lines.pop()
            converted = results[line[" body"]]
            converted.data += bytes.fromhex(line["data"])
            converted.sizes.extend(line["sizes"])
            converted.unparsed += line["unparsed"]
        return results

    def _unparsed_column(self, failure: Failure, known: Sequence[Column]) -> Column | None:
        """The column that the failure blames, if reading it as text leaves the other values as they are."""
        nulls_are_defaults = setting(dict(self._shape.settings), "input_format_null_as_default", "1") == "1"
        if failure.code not in _NOT_PARSED or not nulls_are_defaults:
            return None
        for column in self._columns:
            name = re.escape(column.name)
            blamed = re.search(rf'column [`"]{name}[`"] from type|column: {name}: While', failure.message)
            if blamed and column not in known:
                return None if any(_uses(other, column) for other in self._columns) else column
        return None


def _uses(column: Column, other: Column) -> bool:
    """True also if its default only seems to."""
    return bool(re.search(rf"(?<!\w){re.escape(other.name)}(?!\w)", column.default_expression))


def _self_contained(column: Column, unsent: Sequence[Column]) -> Column:
    """A default that uses a column which is not sent cannot be computed, so a body that needs it fails."""
    return with_failing_default(column) if any(_uses(column, other) for other in unsent) else column


def with_failing_default(column: Column) -> Column:
    failing = f"CAST(toString(throwIf(materialize(1))), {quote_string(column.type)})"
    return replace(column, default_expression=failing)


def _or_null(column: Column) -> str:
    kind = column.type
    while wrapped := _WRAPPED.fullmatch(kind):
        kind = wrapped[1]
    value = quote_name(column.name)
    if kind.startswith("Enum"):  # even this cast raises for an unknown name
        names = ", ".join(member.rpartition("=")[0] for member in split_call(kind)[1])
        return f"CAST(if({value} IN ({names}), {value}, NULL), {quote_string(f'Nullable({kind})')})"
    return f"accurateCastOrNull({value}, {quote_string(kind)})"


def _parsed(column: Column) -> str:
    is_nullable = column.type.startswith(("Nullable(", "LowCardinality(Nullable("))
    return _or_null(column) if is_nullable else f"ifNull({_or_null(column)}, {default_of(column)})"
