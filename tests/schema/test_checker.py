import json
import random

import pytest

from sidecar.formats.base import FramingError
from sidecar.formats.registry import get_format
from sidecar.model import Column, Shape
from sidecar.schema.checker import INSERT_SETTINGS, Checker, was_checked
from sidecar.schema.options import Options
from sidecar.schema.pieces import joined


def frame(body):
    """As /v1/ingest does, which leaves the depth of a row to the check."""
    return joined(get_format("JSONEachRow").windows(body))


COLUMNS = [
    Column("user_id", "UInt64"),
    Column("level", "UInt8"),
    Column("at", "DateTime64(3)"),
    Column("tags", "Map(String, Array(UInt8))"),
    Column("total", "UInt8", "MATERIALIZED", "level + 1"),
]
GOOD = (
    b'{"user_id": 18446744073709551615, "level": 3, "at": "2028-02-29T01:02:03.456Z", "tags": {"a": [1]}}\n'
)


def check(body, columns=COLUMNS, timezone="UTC", **options):
    return Checker(columns, Options(**options), timezone).check(frame(body))


def check_value(type_name, value, **options):
    return check(f'{{"v":{value}}}'.encode(), [Column("v", type_name)], "Europe/Berlin", **options)


@pytest.mark.parametrize(
    ("type_name", "value", "options", "sent"),
    [
        ("UInt8", '" 7 "', {}, "7"),
        ("UInt8", "7.0", {}, "7"),
        ("UInt8", "true", {}, "1"),
        ("Bool", "1.0", {}, "true"),
        ("Int32", '"\u22121 200"', {}, "-1200"),
        ("Int32", '"1.200"', {"decimal": ","}, "1200"),
        ("Int32", '"1,200"', {"decimal": "."}, "1200"),
        ("Int256", f"{-(2**255)}", {}, f"{-(2**255)}"),
        ("Decimal(40, 30)", f'"0,{"123" * 10}"', {}, f"0.{'123' * 10}"),
        ("Decimal(9, 2)", '"1.234,50"', {}, "1234.5"),
        ("Decimal(9, 2)", '"1,234.50"', {}, "1234.5"),
        ("Decimal(9, 3)", '"1.234"', {"decimal": ","}, "1234"),
        ("Float64", '"1.234"', {}, "1.234"),
        ("Float64", '"0,125"', {}, "0.125"),
        ("Float64", '"-Infinity"', {}, '"-inf"'),
        ("Float64", "NaN", {}, '"nan"'),
        ("Float32", "1" + "0" * 20, {}, "1" + "0" * 20),
        ("Nullable(UInt8)", '"NULL"', {}, "null"),
        ("Nullable(String)", '"NULL"', {}, '"NULL"'),
        ("String", '{"a": [1.50]}', {}, r'"{\"a\":[1.50]}"'),
        ("Date", '"31.12.2026"', {}, '"2026-12-31"'),
        ("Date", '"03/04/2026"', {"date_order": "dmy"}, '"2026-04-03"'),
        ("Date", '"03/04/2026"', {"date_order": "mdy"}, '"2026-03-04"'),
        ("Date", '"Mar 4, 2026"', {}, '"2026-03-04"'),
        ("Date", "20260304", {}, '"2026-03-04"'),
        ("Date", '"2026-03-04 10:00"', {"truncate_times": True}, '"2026-03-04"'),
        ("DateTime", '"3/4/2026 12:05 AM"', {"date_order": "mdy"}, '"2026-03-04 00:05:00"'),
        ("DateTime", '"Wed, 04 Mar 2026 10:00:00 GMT"', {}, '"2026-03-04T10:00:00Z"'),
        ("DateTime", '"20260304T100000+0100"', {}, '"2026-03-04T09:00:00Z"'),
        ("DateTime", "1767225600000", {}, '"2026-01-01T00:00:00Z"'),
        ("DateTime", "1000000000", {"epoch": "ms"}, '"1970-01-12T13:46:40Z"'),
        ("DateTime64(3)", "1767225600123", {}, '"2026-01-01T00:00:00.123Z"'),
        ("DateTime64(6)", "1767225600000001", {}, '"2026-01-01T00:00:00.000001Z"'),
        ("DateTime64(3)", "-1000", {"epoch": "ms"}, '"1969-12-31T23:59:59Z"'),
        ("Tuple(\n    `a b` UInt8,\n    c String)", '[1,"x"]', {}, '{"a b":1,"c":"x"}'),
        ("Array(UInt8)", '"[1, 2]"', {"text": True}, "[1,2]"),
        ("JSON", r'"{\"a\": 1.50}"', {"text": True}, '{"a":1.50}'),
        (r"Enum8('\xFF' = 1)", "1", {}, "1"),
        ("Variant(String, UInt8)", "[300]", {}, '"[300]"'),
        ("Variant(String, UInt8)", '"007"', {}, r'"\u003007"'),
        ("Variant(String, UInt8)", '"7"', {"text": True}, "7"),
        ("Variant(String, UInt8)", '"007"', {"text": True}, r'"\u003007"'),
        ("Variant(DateTime, String)", '"May"', {}, r'"\u004day"'),
        ("Variant(Date, String)", '"2026-02-30"', {}, r'"\u0032026-02-30"'),
        ("Variant(Float64, UInt64)", f"{2**64 - 1}", {}, f"{2**64 - 1}"),
        ("Date", "20500", {"epoch": "days"}, '"2026-02-16"'),
        ("Date", "1767225600", {"epoch": "days"}, '"2026-01-01"'),
        ("Time", '"1:05 PM"', {}, '"13:05:00"'),
        ("Time64(3)", "1500", {"epoch": "ms"}, '"00:00:01.5"'),
        ("JSON(a Decimal(38, 20))", '{"a":0.12345678901234567891}', {}, '{"a":"0.12345678901234567891"}'),
        ("JSON", f'{{"ids":[{2**63}],"f":[0.5]}}', {}, f'{{"ids":[{2**63}],"f":[0.5]}}'),
        ("Point", '"(1.5, -2)"', {"text": True}, "[1.5,-2]"),
        (
            "Array(Nullable(String))",
            r'''"['it\\'s (\"a\")',NULL]"''',
            {"text": True},
            r"""["it's (\"a\")",null]""",
        ),
        ("Map(UInt8, Float64)", '"{1:-inf,2:1e3}"', {"text": True}, '{"1":"-inf","2":1e3}'),
    ],
)
def test_a_value_is_sent_as_clickhouse_reads_it(type_name, value, options, sent):
    """Each spelling gives the value that it means."""
    assert check_value(type_name, value, **options).data == f'{{"v":{sent}}}\n'.encode()


@pytest.mark.parametrize(
    ("type_name", "value", "said"),
    [
        ("UInt8", "300", "from 0 to 255"),
        ("UInt64", f"{2**64}", "to 18446744073709551615"),
        ("UInt8", "1e999999", "from 0 to 255"),
        ("UInt8", "9" * 5000, "from 0 to 255"),
        ("UInt8", '""', "a whole number"),
        ("UInt8", "null", "not Nullable"),
        ("Date", "null", "not Nullable"),
        ("Int32", '"1.000"', "decimal=point or decimal=comma"),
        ("Float64", '"1,234"', "decimal=point or decimal=comma"),
        ("Float64", '"1,2,3"', "a number"),
        ("Float32", "16777217", "stored as 16777216"),
        ("Float32", '"16,777,217"', "stored as 16777216"),
        ("Float32", "1e39", "fits Float32"),
        ("Decimal(6, 2)", "1.239", "2 after it"),
        ("Enum8('a' = 1, 'b' = -2)", '"c"', 'one of "a", "b"'),
        ("FixedString(3)", '"éé"', "at most 3 bytes"),
        ("UUID", '"61f0c404"', "a UUID"),
        ("IPv4", '"010.0.0.1"', "an IPv4 address"),
        ("IPv6", '"fe80::1%eth0"', "an IP address"),
        ("Date", '"2026-02-30"', "no such day"),
        ("Date", '"03/04/2026"', "date_order=dmy"),
        ("Date", '"31/12/2026"', "date_order=dmy"),
        ("Date", "46085", "a spreadsheet counts from 1900"),
        ("DateTime", "0.5", "a spreadsheet counts from 1900"),
        ("IPv6", '"12"', "an IP address"),
        ("Time", '"10:30"', "hours, minutes and seconds"),
        ("Time64(3)", "3600", "epoch=s"),
        ("BFloat16", "257", "stored as 256"),
        ("QBit(Float32, 2)", "[1]", "an array of 2 finite numbers"),
        ("AggregateFunction(count)", '"1"', "materialized view"),
        ("Variant(Decimal(9, 2), Float64)", "1.239", "would read it as Decimal(9, 2)"),
        ("Variant(Decimal(6, 2), Enum8('y' = 0))", "-0", "would read it as Enum8"),
        ("Variant(String, UInt8)", '""', "would read it as UInt8"),
        ("Dynamic", '[{"a":1},{"b":2}]', "the same keys"),
        ("Dynamic", '{"a":{"b":1,"b":2}}', '"v"["a"]["b"] got 2, expected one value; this key is repeated'),
        ("JSON", f'{{"a":[{{"b":[1.5]}},{{"b":[{2**53 + 1}]}}]}}', "put it in quotes"),
        ("JSON(`a.b` Date)", '{"a":{"b":"2026-02-30"}}', "no such day"),
        ("JSON(`a.b` Date)", '{"a.b":"2026-02-30"}', "no such day"),
        ("Tuple(a UInt8)", '{"a":1,"a":2}', 'the key "a" is repeated'),
        ("Tuple(a UInt8, b Enum8('x' = 1))", '{"a":1}', 'give "b"'),
        ("Date", '"2026-03-04 10:00"', "truncate_times=true"),
        ("DateTime", '"2126-03-04T10:00:00.5Z"', "to 2106-02-07"),
        ("DateTime", '"2026-03-29 02:30:00"', "Europe/Berlin skip"),
        ("DateTime", '"2026-03-04 10:00:00 EST"', "ISO 8601"),
        ("DateTime", "202612312359", "epoch=s"),
        ("DateTime", '"0001-01-01T00:00:00+01:00"', "from 1970-01-01"),
        ("DateTime64(3)", '"1969-12-31T23:59:59.5Z"', "before 1970"),
        ("Array(UInt8)", "null", "an array"),
        ("Tuple(a UInt8)", '{"a":1,"b":2}', 'the key "b" is unknown'),
        ("Tuple(UInt8, UInt8)", "[1]", "an array of 2 values"),
        ("Map(Bool, UInt8)", '{"true":1}', "Bool keys"),
    ],
    ids=lambda text: text[:24],
)
def test_a_value_that_would_change_is_refused(type_name, value, said):
    """The error names the column, the value, and what was expected or what to do."""
    checked = check_value(type_name, value)
    [reject] = checked.rejects
    assert (checked.data, checked.rows, reject.column) == (b"", 0, "v")
    assert said in reject.error
    assert reject.value in reject.error
    assert reject.expected in reject.error
    assert len(reject.error) < 300


@pytest.mark.parametrize(
    ("type_name", "value"),
    [
        ("DateTime", '"2026-12-31T23:59:59.999Z"'),
        ("Nullable(DateTime64(3))", '"2026-12-31T23:59:59.123999+00:00"'),
        ("Array(DateTime)", "[1767225600.5]"),
    ],
)
def test_a_clock_finer_than_its_column_is_cut_but_not_without_a_word(type_name, value):
    """Unless the request chose: then it is cut in silence, or refused."""
    unasked, asked = check_value(type_name, value), check_value(type_name, value, truncate_times=True)
    assert (unasked.rows, unasked.data, unasked.truncated) == (1, asked.data, {"v"})
    assert not asked.truncated
    assert "truncate_times=true" in check_value(type_name, value, truncate_times=False).rejects[0].error


def test_a_clean_body_is_not_copied():
    """The very same bytes go on."""
    framed = frame(GOOD * 100)
    checker = Checker(COLUMNS, Options())
    assert checker.check(framed).data is framed.data
    assert checker.clean(framed.data).data is framed.data
    assert checker.clean(GOOD.strip()) == (GOOD, 1, b"")


def test_a_row_does_not_affect_its_neighbours():
    """One row is refused and one rewritten with its digits; the others keep their bytes and order."""
    bad = b'{"tags": {"a": [1, 256]}}\n'
    checked = check(GOOD * 40 + bad + b'{"User ID": 18446744073709551615}\n' + GOOD * 40)
    assert checked.data == GOOD * 40 + b'{"user_id":18446744073709551615}\n' + GOOD * 40
    assert checked.rows == 81
    [reject] = checked.rejects
    assert (reject.index, reject.record) == (40, bad)
    assert reject.error == 'column "tags"["a"][2] got 256, expected a whole number from 0 to 255 (UInt8)'


@pytest.mark.parametrize(
    ("row", "options", "said"),
    [
        (b'{"usr_id":1}', {}, 'write "user_id" if you meant that'),
        (b'{"level":1,"LEVEL":2}', {}, "names this column twice"),
        (b'{"level":"1","level":2}', {}, "names this column twice"),
        (b'{"level":1,"Total":2}', {"ignore_unknown": True}, "MATERIALIZED"),
        (b'{"other":1}', {"ignore_unknown": True}, "no value of this row"),
    ],
)
def test_keys_must_name_one_writable_column(row, options, said):
    """No value is dropped because of its key."""
    [reject] = check(row, **options).rejects
    assert said in reject.error


def test_ignoring_unknown_keys_keeps_those_in_another_case():
    """Only what names no column is left out."""
    assert check(b'{"Level":1,"other":2}', ignore_unknown=True).data == b'{"level":1}\n'


def test_columns_may_have_any_name():
    """Quotes in a name work, and names that differ only in case must be written exactly."""
    columns = [Column('a"\\', "UInt8"), Column("id", "UInt8"), Column("ID", "UInt8")]
    checked = check(rb'{"a\"\\":1,"ID":2} {"a\"\\":256} {"Id":1}', columns)
    assert checked.data == b'{"a\\"\\\\":1,"ID":2}\n'
    assert [reject.column for reject in checked.rejects] == ['a"\\', "Id"]


@pytest.mark.parametrize("extra", [[], [Column("any", "JSON")]])
def test_clean_is_as_safe_as_frame_and_check(extra):
    """Whatever `clean` passes, framing and checking would have passed with the same bytes."""
    rng = random.Random(6)
    checker = Checker(COLUMNS + extra, Options())
    deep = b'{"any":{"a":' + b"[" * 300 + b"]" * 300 + b"}}\n"
    rows = [GOOD, GOOD, b"{}\n", b"{}", b'{"tags":\n{}}', b'{"any":{"a":1}}\n', b'{"any":{"\xff":1}}\n', deep]
    passed = 0
    for _ in range(5000):
        body = bytearray(b"".join(rng.choices(rows, k=rng.randint(0, 3))))
        if rng.random() < 0.6:
            at = rng.randint(0, len(body))
            body[at : at + rng.randint(0, 1)] = rng.choices(b'\n\r {}",9\xff\0', k=rng.randint(0, 1))
        if (clean := checker.clean(bytes(body))) is not None:
            passed += 1
            try:
                framed = frame(bytes(body))
            except FramingError as error:
                pytest.fail(f"{body}: {error}")
            assert clean == framed
            assert checker.check(framed).data is framed.data
            assert b"\xff" not in body and deep not in body
    assert passed > 300


@pytest.mark.parametrize(
    ("row", "said"),
    [
        (rb'{"s":"cut \ud83d"}', r"\ud83d is a lone surrogate"),
        (rb'{"s":"\ude00 cut"}', r"\ude00 is a lone surrogate"),
        (b'{"s":"cut \xc3"}', "expected UTF-8; its byte 10 is not"),
        (b'{"s":"two\nlines"}', "Invalid control character"),
        (rb'{"s":"C:\dir"}', "Invalid \\escape"),
        (b'{"n":1,}', "valid JSON"),
        (b"{'n':1}", "double quotes"),
        (b'{"n":NaN}', 'column "n" got NaN'),
        (b'{"s":' + b"[" * 2000 + b"]" * 2000 + b"}", "at most 256 levels"),
    ],
    ids=range(9),
)
def test_a_fault_in_one_row_costs_only_that_row(row, said):
    """It is rejected with its own bytes and the cause, and its neighbours pass."""
    good = b'{"n":1,"s":"ok"}\n'
    checked = check(good + row + b"\n" + good, [Column("n", "UInt8"), Column("s", "String")])
    [reject] = checked.rejects
    assert (checked.data, reject.index, reject.record) == (good * 2, 1, row + b"\n")
    assert said in reject.error


@pytest.mark.parametrize("epoch", ["", "s", "ms", "us", "ns"])
def test_a_day_number_never_becomes_the_first_day(epoch):
    """No unit of seconds, with or without truncation, makes 20500 the date 1970-01-01."""
    [reject] = check_value("Date", "20500", epoch=epoch, truncate_times=True).rejects
    assert "epoch=days" in reject.error


@pytest.mark.parametrize(
    ("cell", "delimiter"), [(r"['\x80']", ","), (r"['\u200b']", ","), ("['a", ","), (r"['a\n']", "\t")]
)
def test_a_cell_whose_escapes_have_two_readings_is_refused(cell, delimiter):
    """Python and ClickHouse read some escapes differently, and in TSV they may be the file's own."""
    [reject] = check_value("Array(String)", json.dumps(cell), text=True, delimiter=delimiter).rejects
    assert "JSON in the cell" in reject.error


NESTED = [
    Column("it.sku", "Array(String)"),
    Column("it.day", "Array(Nullable(Date))"),
    Column("user.home.city", "String"),
    Column("whole", "Nested(a UInt8)"),
]


@pytest.mark.parametrize("ignore_unknown", [False, True])
@pytest.mark.parametrize(
    ("row", "outcome"),
    [
        (
            '{"it":[{"SKU":"a","day":"1.2.2026"},{"sku":"b"}]}',
            '{"it.sku":["a","b"],"it.day":["2026-02-01",null]}',
        ),
        ('{"it":{"sku":["a"],"day":[null]}}', '{"it.sku":["a"],"it.day":[null]}'),
        ('{"it":[]}', '{"it.sku":[],"it.day":[]}'),
        ('{"user":{"home":{"city":"Oslo"}}}', '{"user.home.city":"Oslo"}'),
        ('{"it":[{"day":null}]}', 'column "it"[1] got {"day":null}, expected an object with the key "sku"'),
        ('{"it":[{"sku":"a","sku":"b"}]}', 'the key "sku" is repeated'),
        ('{"it":[],"it.sku":[]}', "is repeated"),
        ('{"it":7}', 'or send its arrays "it.sku", "it.day"'),
        ('{"it.sku":["a"]}', 'column "it.day" got [], expected an array as long as "it.sku"'),
        ('{"it.sku":["a"],"it.day":[null,null]}', "must have the same length"),
        ('{"whole.a":[1]}', 'a part of "whole"'),
    ],
)
def test_a_nested_column_is_known_by_its_own_name_too(row, outcome, ignore_unknown):
    """Its values are stored or refused with the cause, and never left out as unknown."""
    checked = check(row.encode(), NESTED, ignore_unknown=ignore_unknown)
    [said] = [reject.error for reject in checked.rejects] or checked.data.decode().split()
    assert outcome in said and "unknown" not in said


@pytest.mark.parametrize(
    ("type_name", "value"),
    [
        ("JSON", f'{{"é":[1.5,"a"],"ns":{2**63},"at":"2026-02-30"}}'),
        ("JSON(`a.b` UInt8, c String)", '{"a":{"b":1,"z":2},"c":"x"}'),
        ("Dynamic", '"x"'),
        ("Polygon", "[[[1.5, 2]]]"),
        ("QBit(Float32, 2)", "[1, 0.5]"),
        ("Time64(3)", '"10:00:00.5"'),
    ],
)
def test_usual_values_of_these_types_need_no_rewriting(type_name, value):
    """They pass the one-step check of a whole body."""
    body = f'{{"v": {value}}}\n{{}}\n'.encode()
    assert Checker([Column("v", type_name)], Options()).clean(body) == (body, 2, b"")


def test_checked_rows_are_known_by_their_shape():
    """Not those that still await their check, nor those of a plain insert."""
    assert list(INSERT_SETTINGS) == sorted(INSERT_SETTINGS)  # as a shape's settings must be
    shapes = [
        Shape(settings=INSERT_SETTINGS),
        Shape(settings=INSERT_SETTINGS, check=()),
        Shape(),
        Shape("CSV", settings=INSERT_SETTINGS),
    ]
    assert list(map(was_checked, shapes)) == [True, False, False, False]
