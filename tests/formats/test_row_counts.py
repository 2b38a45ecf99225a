"""Rows of binary bodies are counted without ClickHouse."""

import io
import random

import aiohttp
import pyarrow
import pyarrow.parquet
import pytest

from sidecar.formats.registry import get_format

COLUMNS = [
    ("n", "UInt64", "number"),
    ("s", "String", "repeat('x', number * 7)"),
    ("l", "LowCardinality(Nullable(String))", "if(number % 2, NULL, 'a')"),
    (
        "m",
        "Map(String, Array(Nullable(Decimal(20, 2))))",
        "map('k', arrayMap(x -> nullIf(x, 3), range(number * 4)))",
    ),
    ("t", "Tuple(a DateTime64(3), b LowCardinality(String))", "(number, 'b')"),
]
TYPES = [(name, kind) for name, kind, _ in COLUMNS]
SELECT = ", ".join(f"CAST({value} AS {kind}) AS {name}" for name, kind, value in COLUMNS)
FORMATS = ["RowBinary", "RowBinaryWithNames", "RowBinaryWithNamesAndTypes", "Arrow", "ArrowStream", "Parquet"]


@pytest.mark.parametrize("format", FORMATS)
async def test_bodies_of_clickhouse(database, format):
    """A whole body counts as its rows. A damaged one counts as some rows, and raises nothing."""
    async with aiohttp.request(
        "POST",
        database.url,
        data=f"SELECT {SELECT} FROM numbers(40) SETTINGS max_block_size = 16 FORMAT {format}",
    ) as reply:
        body = await reply.read()
    count, rng = get_format(format).count_rows, random.Random(format)
    assert count(body, TYPES) == 40
    for _ in range(200):
        damaged = bytearray(body)
        for _ in range(8):
            damaged[rng.choice([1, -1]) * rng.randrange(600)] = rng.randrange(256)
        assert count(bytes(damaged[: rng.choice([None, rng.randrange(1, len(body))])]), TYPES) >= 1


def test_bodies_of_pyarrow():
    """Batches and row groups are added up, and dictionaries are no rows."""
    table = pyarrow.table({"d": pyarrow.array(["a", "b", "a"] * 100).dictionary_encode()})
    table = pyarrow.table({f"c{i}": table["d"] for i in range(20)})
    for format, writer in [("Arrow", pyarrow.ipc.new_file), ("ArrowStream", pyarrow.ipc.new_stream)]:
        with writer(file := io.BytesIO(), table.schema) as batches:
            batches.write_table(table, 128)
        assert get_format(format).count_rows(file.getvalue(), ()) == 300
    pyarrow.parquet.write_table(table, file := io.BytesIO(), row_group_size=128)
    assert get_format("Parquet").count_rows(file.getvalue(), ()) == 300


def test_unknown_columns():
    """RowBinary counts as one row if its types are not known, cannot be walked, or do not fit it."""
    count = get_format("RowBinary").count_rows
    kinds = [[], [("j", "JSON")], [("n", "UInt64")], [("n", "UInt32")]]
    assert [count(bytes(12), columns) for columns in kinds] == [1, 1, 1, 3]
