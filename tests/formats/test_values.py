"""Values with conversions and parameters is stored, when merged, as each request would be alone."""

import random

import pytest

from sidecar.formats.base import NotBufferable
from sidecar.formats.request import frame_request
from tests.formats.engine import EngineRefused
from tests.formats.test_request import deliver

# The first two lines are what clickhouse-go and the JDBC driver write.
VALUES = """
    toDateTime('1767225600')|toDateTime64('2026-01-01 10:00:00.123456', 6, 'Asia/Tokyo')
    map('a', 1)|cast('nan', 'Float64')|fromUnixTimestamp64Nano(1767225600123456789)|unhex('ff')|{'a': 1}
    NULL|1|300|1.5|'7'|'2026-01-01 10:00:00'|toDate(70000)|toInt64(9007199254740993)|toString(1.5)|[1]
    CAST('1.239' AS Decimal(9, 3))|-1.50::String|0.12345678901234567891::Decimal(38,20)|[1, 2]::Array(UInt8)
    'a'::Enum8('a' = -1)|cast(1e+30, 'Float32')|[toUInt8(1)]
    parseDateTimeBestEffort('2026-01-01T10:00:00+02:00')
"""
COLUMNS = [
    "Nullable(Int64)",
    "Decimal(38, 20)",
    "Nullable(String)",
    "DateTime DEFAULT 5",
    "Map(String, Int8)",
]
PARAMETERS = {
    "UInt8": ["7", "300", "-1", "", " 7", "007", "1.5"],
    "Int64": ["-9223372036854775808", "9223372036854775808"],
    "UInt256": [str(2**255 + 1)],
    "Float32": ["0.1", "1e39", "nan", "-inf", "16777217"],
    "Float64": ["0.1", "2.2250738585072011e-308", "-0", "9007199254740993"],
    "Decimal(9, 2)": ["1.5", "1.239", "-0.01", "12345678"],
    "Bool": ["true", "0", "yes"],
    "Date": ["2026-01-01", "2026-02-30", "20500"],
    "DateTime": ["2026-01-01 10:00:00", "1767225600", "2026-01-01T10:00:00Z", "2026-02-30 10:00:00"],
    "DateTime64(3, 'Asia/Tokyo')": [
        "2026-01-01 10:00:00.1239",
        "1767225600.5",
        "1767225600",
        "1767225600123",
    ],
    "UUID": ["61f0c404-5cb3-11e7-907b-a6006ad3dba0", "61f0"],
    "IPv6": ["::1", "1.2.3.4"],
    "String": ["", "it's", r"a\tb\\\'", "a\tb", r"\N", r"\xff", "é'), (now()", "{v:String}", r"\q", "a\\"],
    "FixedString(2)": ["a", "abc"],
    "Enum8('a' = 1)": ["a", "1"],
    "LowCardinality(Nullable(String))": [r"\N", "NULL", "x"],
    "Nullable(UInt8)": [r"\N", "1", "NULL"],
    "Array(Nullable(String))": [r"['a\'\\b\n',NULL]", "[]", "[1]", "[ 'a' ]"],
    "Array(String)": ["['a\tb\r\n']", "['a',\t'b']", "['a']\n", "['a\t", "['a\\\n']"],
    "Map(String, String)": ["{'\t':'\n'}"],
    "Tuple(String, UInt8)": ["('a\t\n',1)"],
    "Array(DateTime)": [
        "['2026-01-01 10:00:00']",
        "[1767225600]",
        "['2026-01-01T10:00:00+02:00']",
        "['May']",
    ],
    "Map(String, Float64)": ["{'a':0.1}", "{}", "{'a':1"],
    "Tuple(a UInt8, b String)": ["(1,'x')"],
}


def outcome(engine, table, insert):
    try:
        insert()
    except EngineRefused:
        return None
    return engine.drain(table)


@pytest.mark.parametrize("column", COLUMNS)
def test_a_merged_row_is_stored_as_it_is_alone(engine, column):
    """In any order, although ClickHouse parses a value with a template that it made from earlier rows."""
    table, rng, alone = engine.table(f"v {column}"), random.Random(column), {}
    for value in VALUES.replace("\n    ", "|").strip("|\n").split("|"):
        body = f"({value})".encode()
        if rows := outcome(engine, table, lambda body=body: engine.insert(table, "Values", body)):
            alone[body] = rows[0]
    bodies = rng.choices(list(alone), k=200)
    inserts = deliver(engine, table, [frame_request("Values", {}, body) for body in bodies])
    assert engine.drain(table) == sorted((alone[body] for body in bodies), key=repr)
    assert inserts <= 2 + sum(b"]::" in body for body in bodies)


def test_many_casts_of_numbers_keep_their_meaning(engine):
    """As they came, they would use up ClickHouse's templates, and the later ones be stored as numbers."""
    table = engine.table("v String")
    bodies = [b"(%d::DateTime('UTC'))" % (1767225600 + n) for n in range(200)]
    assert deliver(engine, table, [frame_request("Values", {}, body) for body in bodies]) == 1
    assert {text[:15] for (text,) in engine.drain(table)} == {"2026-01-01 00:0"}


@pytest.mark.parametrize("type_name", PARAMETERS)
def test_a_parameter_is_written_into_its_row_or_left_to_clickhouse(engine, type_name):
    """Written in, it is stored or refused as it is directly. The first form of each type is written in."""
    table, body = engine.table(f"v {type_name}, s String"), f"({{v:{type_name}}}, '{{v:UInt8}}')".encode()
    for number, text in enumerate(PARAMETERS[type_name]):
        try:
            request = frame_request("Values", {}, body, arguments={"v": text})
        except NotBufferable:
            assert number, text
            continue
        direct = outcome(
            engine, table, lambda text=text: engine.insert(table, "Values", body, {"param_v": text})
        )
        assert outcome(engine, table, lambda request=request: deliver(engine, table, [request])) == direct, (
            text
        )
        assert direct or number


def test_rows_that_differ_in_their_parameters_merge_and_can_be_read():
    """The values stand in the row, and not in the settings, where they would divide batches."""
    body = b"({n:UInt64}, { s : String })"
    one, other = (frame_request("Values", {}, body, arguments={"n": n, "s": "it's"}) for n in "12")
    assert one.settings == other.settings
    assert one.framed.data == b"(CAST('1', 'UInt64'), CAST('it\\'s', 'String'))\n"


def test_a_parameter_cannot_swell_a_body():
    """A long value that many rows use is left to ClickHouse, which holds it once."""
    with pytest.raises(NotBufferable):
        frame_request("Values", {}, b"({s:String})" * 1000, arguments={"s": "x" * 100_000})
