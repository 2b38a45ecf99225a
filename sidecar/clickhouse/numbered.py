"""Has ClickHouse say in one query which of many rows it can read, and which constraint each violates."""

import secrets
from collections.abc import Sequence

from sidecar.clickhouse.classify import means_no_rows
from sidecar.clickhouse.ddl import Constraint, violated_constraint
from sidecar.clickhouse.inserts import IN_ORDER, Inserter, filled_columns, source_of, with_defaults
from sidecar.formats.base import Format
from sidecar.model import ClickHouseError, Column, Shape
from sidecar.sql.quoting import quote_name

_SKIP_BAD_ROWS = {
    "input_format_allow_errors_num": 1 << 62,
    "input_format_allow_errors_ratio": 1,
    "input_format_csv_detect_header": 0,
    "input_format_tsv_detect_header": 0,
}
_NUMBERED_FORMATS = ("JSONEachRow", "JSONCompactEachRow", "CSV", "TSV")


async def read_rows(
    inserter: Inserter,
    shape: Shape,
    format: Format,
    records: Sequence[bytes],
    columns: Sequence[Column],
    constraints: Sequence[Constraint] = (),
) -> dict[int, Constraint | None]:
    """By its place in `records`, each row that ClickHouse has read, with a constraint that it violates.

    A row is missing if it cannot be parsed, or if the parser ran over it while recovering from the row
    before. Raises `ClickHouseError`, also for any unparsable row of a format that cannot skip rows.
    """
    given = filled_columns(shape, columns)
    values = {column.name: quote_name(column.name) for column in given}
    # The name and the first number are random, so that no value can pose as a row.
    name, first = f"row_{secrets.token_hex(8)}", secrets.randbits(60)
    if format.name.partition("With")[0] in _NUMBERED_FORMATS:
        delimiter = dict(shape.settings).get("format_csv_delimiter", ",")
        header = zip(format.split(shape.header), (name, "UInt64"), strict=False)
        lines = [_prefixed(format, delimiter, line, name, text) for line, text in header]
        lines += (_prefixed(format, delimiter, row, name, first + n) for n, row in enumerate(records))
        source = source_of(shape, [Column(name, "UInt64"), *given], b"".join(lines))
        values[name] = f"{name} - {first}"
        settings = IN_ORDER | _SKIP_BAD_ROWS
    else:
        source = source_of(shape, given, shape.header + b"".join(records))
        values[name] = "rowNumberInAllBlocks()"
        settings = IN_ORDER
    sql = (
        f"SELECT groupArray(toUInt32({name})) AS places, "
        f"groupArray({violated_constraint(constraints)}) AS violated "
        f"FROM {with_defaults(values, source, columns)} WHERE NOT ignore(*)"
    )
    try:
        (result,) = await inserter.query(sql, shape, more=settings)
    except ClickHouseError as error:
        if means_no_rows(error.failure):
            return {}
        raise
    by_number = [None, *constraints]
    return {
        place: by_number[number] for place, number in zip(result["places"], result["violated"], strict=True)
    }


def _prefixed(format: Format, csv_delimiter: str, record: bytes, name: str, value: int | str) -> bytes:
    """The record with one more field at its start."""
    if format.name.startswith("CSV"):
        return f"{value}{csv_delimiter}".encode() + record
    if format.name.startswith("TSV"):
        return f"{value}\t".encode() + record
    field = f'"{value}"'
    if format.name == "JSONEachRow":
        field = f'"{name}":{field}'
    opener, rest = record[:1], record[1:]
    if not rest.lstrip().startswith((b"}", b"]")):
        field += ","
    return opener + field.encode() + rest
