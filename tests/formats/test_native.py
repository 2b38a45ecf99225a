import pytest
from clickhouse_connect.datatypes.registry import get_from_name
from clickhouse_connect.driver.insert import InsertContext
from clickhouse_connect.driver.transform import NativeTransform

from sidecar.formats.base import Framed, FramingError
from sidecar.formats.registry import get_format
from sidecar.formats.request import frame_request
from tests.servers import needs_json

NATIVE = get_format("native")
NUMBERS = [f"{sign}Int{bits}" for sign in ["", "U"] for bits in [8, 16, 32, 64, 128, 256]]
TYPES = [
    *NUMBERS,
    *["Float32", "Float64", "BFloat16", "Bool", "String", "FixedString(3)"],
    *["UUID", "IPv4", "IPv6", "Date", "Date32", "DateTime"],
    *(f"Decimal({digits}, 2)" for digits in [9, 10, 18, 19, 38, 39]),
    "DateTime64(3, 'Europe/Paris')",
    "Enum8('a),\\'(' = 1)",
    "Enum16('a' = 1000)",
    "Nullable(String)",
    "Array(Array(Nullable(Int16)))",
    "Map(String, Array(String))",
    "Tuple(Int8, String)",
    "Tuple(`a, b` Enum8(',' = 1), String Tuple(c UUID))",
    "LowCardinality(String)",
    "LowCardinality(Nullable(String))",
    "Array(LowCardinality(String))",
    "Map(LowCardinality(String), Tuple(LowCardinality(FixedString(2)), Int8))",
]


def block(engine, select):
    return engine.post(f"SELECT {select} FORMAT Native")


def test_blocks_of_every_type_merge(engine):
    """The engine's own blocks are counted and cut exactly, and end to end they insert every row."""
    kinds = [kind for kind in TYPES if kind != "BFloat16" or engine.is_at_least("26.1")]
    columns = ", ".join(f"c{number} {kind}" for number, kind in enumerate(kinds))
    table = engine.table(columns)
    source = f"generateRandom($${columns}$$, 1, 200, 3)"
    blocks = [block(engine, f"* FROM {source} LIMIT {rows}") for rows in [1, 300, 2]]
    blocks.append(
        block(engine, ", ".join(f"defaultValueOfTypeName($${t}$$) c{n}" for n, t in enumerate(kinds)))
    )
    for body in blocks:
        engine.insert(table, "Native", body)
    direct = engine.drain(table)

    framed = NATIVE.frame(b"".join(blocks))
    assert framed == Framed(b"".join(blocks), 304)
    assert NATIVE.split(framed.data) == blocks
    assert [NATIVE.count(piece) for piece in blocks] == [1, 300, 2, 1]
    engine.insert(table, "Native", framed.data)
    assert engine.drain(table) == direct


@pytest.mark.parametrize(
    "value",
    [
        "(1, 2)::Point",
        "[[[(1, 2)]]]::MultiPolygon",
        "[(1, 2)]::LineString",
        "1::SimpleAggregateFunction(sum, UInt64)",
        "[(1, 'a')]::Nested(n Int8, s String)",
        "[NULL]",
    ],
)
def test_types_that_wrap_others(engine, value):
    """They are read as what they wrap."""
    body = block(engine, f"{value} AS c FROM numbers(3)")
    assert NATIVE.split(body * 2) == [body, body]


def test_blocks_with_different_columns_merge(engine):
    """A column that one block lacks takes its default there, whatever the other blocks hold."""
    table = engine.table("a Int8 DEFAULT 7, b String DEFAULT 'd'")
    bodies = [block(engine, select) for select in ["1::Int8 a", "'x' b", "'y' b, 2::Int64 a", "3::Int8 a"]]
    for body in bodies:
        engine.insert(table, "Native", body)
    direct = engine.drain(table)
    engine.insert(table, "Native", b"".join(NATIVE.frame(body).data for body in bodies))
    assert engine.drain(table) == direct


def test_blocks_of_a_real_client():
    """clickhouse-connect writes dictionaries in its own way, also for arrays that are all empty."""
    columns = {
        "LowCardinality(Nullable(String))": [None, "a"],
        "Array(LowCardinality(String))": [[], []],
        "Map(LowCardinality(String), Decimal(20, 2))": [{"k": 1}, {}],
        "Tuple(a String, b Nullable(UInt8))": [("x" * 200, None), ("", 1)],
    }
    types = [get_from_name(kind) for kind in columns]
    context = InsertContext("t", list("abcd"), types, list(columns.values()), column_oriented=True)
    statement_and_data = b"".join(NativeTransform().build_insert(context))
    body = statement_and_data.partition(b"\n")[2]
    assert NATIVE.frame(body * 2) == Framed(body * 2, 4)


def test_every_cut_is_refused(engine):
    """No part of a block can pass for a whole one and swallow the next body."""
    body = block(engine, "[toLowCardinality('a')] x, map(1, 'b') y, repeat('c', 200) z FROM numbers(2)")
    for cut in range(1, len(body)):
        with pytest.raises(FramingError, match="block at byte 0 is cut short"):
            frame_request("Native", {}, body[:cut])


def test_a_claim_of_many_rows_costs_nothing():
    """Work goes by the bytes that are there."""
    with pytest.raises(FramingError, match="cut short"):
        NATIVE.frame(b"\1" + b"\xff" * 8 + b"\x7f\1a\6String\0\0")


def test_empty_blocks_are_dropped():
    """A closing block without columns would end the whole batch."""
    full = b"\1\1\1a\4Int8\7"
    assert NATIVE.frame(b"\1\0\1a\4Int8" + full + b"\0\0") == Framed(full, 1)


@needs_json
def test_unverifiable_body_goes_alone(engine):
    """It is stored as it came, under settings that make it opaque and that the engine takes."""
    table, body = engine.table("c Dynamic"), block(engine, "'x'::Dynamic AS c")
    name, settings, framed = frame_request("Native", {}, body)
    assert (framed.data, get_format(name, settings).merges) == (body, False)
    engine.insert(table, name, framed.data, settings)
    assert engine.drain(table) == [["x"]]


@pytest.mark.parametrize(
    "kind", [b"Array(" * 40 + b"Int8" + b")" * 40, b"Tuple()", b"FixedString(0)", b"Array(,)"]
)
def test_odd_types_go_alone(kind):
    """A type that is too deep or makes no sense is for ClickHouse to judge."""
    size = bytes([len(kind) & 0x7F | 0x80, len(kind) >> 7])
    name, settings, _ = frame_request("Native", {}, b"\1\1\1a" + size + kind + b"\0" * 8)
    assert not get_format(name, settings).merges
