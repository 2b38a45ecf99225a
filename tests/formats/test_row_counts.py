"""Rows of binary bodies are counted without ClickHouse."""

import io
import random

import aiohttp
import pyarrow
import pyarrow.orc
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
SELECT = ", ".join(f"CAST({value} AS {kind}) AS {name}" for name, kind, value in COLUMNS)
FORMATS = ["Arrow", "ArrowStream", "Parquet", "Avro", "ORC"]


@pytest.mark.parametrize("format", FORMATS)
async def test_bodies_of_clickhouse(database, format):
    """A whole body counts as its rows. A damaged one counts as some rows, and raises nothing."""
    async with aiohttp.request(
        "POST",
        database.url,
        data=f"SELECT {SELECT} FROM numbers(40) SETTINGS max_block_size = 16 FORMAT {format}",
    ) as reply:
        body = await reply.read()
    frame, rng = get_format(format).frame, random.Random(format)
    assert frame(body).rows == 40
    for _ in range(200):
        damaged = bytearray(body)
        for _ in range(8):
            damaged[rng.choice([1, -1]) * rng.randrange(600)] = rng.randrange(256)
        assert frame(bytes(damaged[: rng.choice([None, rng.randrange(1, len(body))])])).rows >= 1


def test_bodies_of_pyarrow():
    """Batches and row groups are added up, and dictionaries are no rows."""
    table = pyarrow.table({"d": pyarrow.array(["a", "b", "a"] * 100).dictionary_encode()})
    table = pyarrow.table({f"c{i}": table["d"] for i in range(20)})
    for format, writer in [("Arrow", pyarrow.ipc.new_file), ("ArrowStream", pyarrow.ipc.new_stream)]:
        with writer(file := io.BytesIO(), table.schema) as batches:
            batches.write_table(table, 128)
        assert get_format(format).frame(file.getvalue()).rows == 300
    pyarrow.parquet.write_table(table, file := io.BytesIO(), row_group_size=128)
    assert get_format("Parquet").frame(file.getvalue()).rows == 300


@pytest.mark.parametrize("compression", ["uncompressed", "zlib", "zstd"])
def test_orc_of_pyarrow(compression):
    table = pyarrow.table({f"column_{i}": range(300) for i in range(20)})
    pyarrow.orc.write_table(table, file := io.BytesIO(), compression=compression)
    assert get_format("ORC").frame(file.getvalue()).rows == 300
