"""The rows of RowBinary are found where ClickHouse finds them."""

import os
import random

import pytest

from sidecar.formats.base import FramingError
from sidecar.formats.registry import get_format
from sidecar.formats.row_binary import LAYOUT, layout_setting, typed_header
from sidecar.model import Column
from tests.formats.engine import EngineRefused
from tests.fuzz import row_binary
from tests.fuzz.harness import samples

SEEDS = int(os.environ.get("SIDECAR_TEST_SEEDS", "12"))
"""Set it to a few hundred after a change of the walker."""
KEYS = ["String", "UInt16", "Int64", "UUID", "FixedString(5)", "Date", "DateTime('Asia/Tokyo')"]
SCALARS = [
    *KEYS,
    *(f"{sign}Int{bits}" for sign in ["", "U"] for bits in [8, 32, 128, 256]),
    *(f"Decimal({digits}, 2)" for digits in [9, 10, 18, 19, 38, 39]),
    *["String", "String", "Float32", "Float64", "Bool", "IPv4", "IPv6", "Date32", "DateTime64(3)"],
    *["Enum8('a),(' = 1)", "Enum16('a' = 1000)"],
]
SETTINGS = {"allow_suspicious_low_cardinality_types": 1, "allow_experimental_variant_type": 1}


def random_type(dice, depth=3):
    def inner():
        return random_type(dice, depth - 1)

    match dice.randrange(8 if depth else 4):
        case 0 | 1:
            return dice.choice(SCALARS)
        case 2:
            return f"Nullable({dice.choice(SCALARS)})"
        case 3:
            return dice.choice(["LowCardinality({})", "LowCardinality(Nullable({}))"]).format(
                dice.choice(KEYS)
            )
        case 4 | 5:
            return f"Array({inner()})"
        case 6:
            return f"Map({dice.choice(KEYS)}, {inner()})"
    return dice.choice([f"Tuple({inner()}, {inner()})", f"Tuple(`a b` {inner()}, String {inner()})"])


def walker(name, body, columns):
    return get_format(name, layout_setting(name, body, columns))


def described(engine, table):
    return [Column(name, kind) for name, kind, *_ in engine.rows(f"DESCRIBE {table}")]


def rows_of(engine, table):
    """Each row as ClickHouse writes it."""
    return [
        bytes.fromhex(row) for (row,) in engine.rows(f"SELECT hex(formatRow('RowBinary', *)) FROM {table}")
    ]


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_types(engine, seed):
    """Rows end where ClickHouse ended them, in each form, and a body is whole just if ClickHouse says so."""
    dice = random.Random(seed)
    structure = ", ".join(f"c{n} {random_type(dice)}" for n in range(dice.randint(1, 6)))
    table = engine.table(structure)
    source = f"generateRandom($${structure}$$, {seed}, {dice.choice([3, 300])}, 3)"
    engine.post(f"INSERT INTO {table} SELECT * FROM {source} LIMIT 20", max_block_size=20, **SETTINGS)
    columns, rows = described(engine, table), rows_of(engine, table)
    for name in ("RowBinary", "RowBinaryWithNames", "RowBinaryWithNamesAndTypes"):
        body = engine.post(f"SELECT * FROM {table} FORMAT {name}")
        form = walker(name, body, [] if "Types" in name else columns)
        framed = form.frame(body)
        assert (framed.rows, form.split(framed.data), framed.header + framed.data) == (20, rows, body)
    engine.insert(table, name, typed_header(columns) + framed.data)

    cells = ", ".join(f"hex(formatRow('RowBinary', {column.name}))" for column in columns)
    flagged = [
        b"".join(dice.choice([b"\0" + bytes.fromhex(cell), b"\1"]) for cell in row)
        for row in engine.rows(f"SELECT {cells} FROM {table}")
    ]
    engine.drain(table)
    engine.insert(table, "RowBinaryWithDefaults", b"".join(flagged))
    assert int(engine.post(f"SELECT count() FROM {table}")) == 40
    engine.post(f"TRUNCATE TABLE {table}")
    assert walker("RowBinaryWithDefaults", b"", columns).split(b"".join(flagged)) == flagged

    cut = b"".join(rows)[: -dice.randint(1, len(rows[-1]))]
    form = walker("RowBinary", cut, columns)
    try:
        engine.insert(table, "RowBinary", cut)
    except EngineRefused:
        with pytest.raises(FramingError, match="row 20 is cut short"):
            form.frame(cut)
    else:
        assert form.frame(cut).rows == len(engine.drain(table))


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        ("Variant(UInt8, String, Array(String))", ["1::UInt8", "'a'", "['b', '']", "NULL"]),
        ("MultiPolygon", ["[[[(1., 2.)]], []]", "[]"]),
        ("Point", ["(1., 2.)"]),
        ("SimpleAggregateFunction(any, Nullable(String))", ["repeat('x', 20000)", "NULL"]),
    ],
)
def test_types_that_are_not_drawn(engine, kind, values):
    engine.post(f"CREATE OR REPLACE TABLE undrawn (c {kind}, n UInt8) ENGINE = Memory", **SETTINGS)
    for value in values:
        engine.post(f"INSERT INTO undrawn SELECT {value}, 7", **SETTINGS)
    rows = rows_of(engine, "undrawn")
    assert walker("RowBinary", b"", described(engine, "undrawn")).split(b"".join(rows)) == rows


@pytest.mark.parametrize(
    "kind",
    ["JSON", "Array(Dynamic)", "AggregateFunction(sum, UInt8)", "Variant(UInt8, String)", "Tuple()", ""],
)
def test_types_that_are_left_to_clickhouse(kind):
    assert not walker("RowBinary", b"", [Column("n", "UInt8"), Column("c", kind)]).merges


def test_the_stored_steps():
    """They are a stored format."""
    kinds = ["DateTime", "UUID", "String", "Nullable(Float64)", "Map(Int8, String)", "Variant(Int8, String)"]
    steps = '[20,"String",{"Nullable":[8]},{"Array":[1,"String"]},{"Variant":[[1],["String"]]}]'
    assert layout_setting("RowBinary", b"", [Column("c", kind) for kind in kinds]) == {LAYOUT: steps}


def test_a_header_that_is_cut():
    with pytest.raises(FramingError, match="header is cut short"):
        layout_setting("RowBinaryWithNamesAndTypes", b"\1\1n\5UIn", [])


def test_invariants():
    """The walker agrees with a slow reader, on bodies that are whole and on those that are not."""
    whole = [row_binary.check(data) for data in samples(5, 10_000)]
    assert 500 < sum(whole) < 9000
