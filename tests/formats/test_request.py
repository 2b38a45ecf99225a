"""Bodies that are framed, stored and merged fill a table as they would have alone."""

import random

import pytest

from sidecar.formats.base import BOM, Framed, FramingError, NotBufferable
from sidecar.formats.registry import get_format
from sidecar.formats.request import _TYPE_NAME, frame_request
from tests.formats.engine import EngineRefused
from tests.fuzz import framing
from tests.fuzz.harness import samples

COLUMNS = ["a", "b"]


@pytest.fixture
def table(engine):
    return engine.table("a String, b String")


def insert_directly(engine, table, name, body, settings=()):
    """Older servers take a byte order mark for part of a first String. The sidecar never does."""
    if not engine.is_at_least("26.1"):
        body = body.removeprefix(BOM)
    engine.insert(table, name, body, settings)


def deliver(engine, table, requests, *, one_by_one=False):
    """Inserts as delivery does, knowing only what is stored. Returns the number of inserts."""
    shapes, inserts = {}, 0
    for name, settings, framed in requests:
        shapes.setdefault((name, tuple(settings.items()), framed.header), []).append(framed.data)
    for (name, settings, header), bodies in shapes.items():
        form = get_format(name, dict(settings))
        if form.merges:
            bodies = form.split(b"".join(bodies)) if one_by_one else [b"".join(bodies)]
        for body in bodies:
            engine.insert(table, name, header + body, settings)
            inserts += 1
    return inserts


@pytest.mark.parametrize(
    ("name", "settings", "inserts", "bodies"),
    [
        (
            "ndjson",
            {},
            1,
            [b'[{"a":"1"},{"b":"2"}]', BOM + b'{"a":"\xff"};', b'{"a":{\n"k": 1},\n"b":"x\ny"},{}'],
        ),
        ("JSONCompactEachRow", {}, 1, [b'["a","b"],["1",\n"]"],', b'["3","4"];', b'["5",[\n6]]']),
        (
            "JSONCompactEachRowWithNames",
            {},
            2,
            [b'["b","a"]["1","2"]', b'["b","a"]\n["3","4"]', b'["a"],["5"]'],
        ),
        (
            "CSV",
            {},
            2,
            [b"1,2", BOM + b'"x\n""",y"z\r\n', b"1,2\na,b\n", b' "p,\n" ,\t"q"\n', b"'x,y'", b"1,"],
        ),
        ("CSV", {}, 3, [b"b,a\n1,2\n", b"b,a\n3,4", BOM + b'"a"\n5\n', b"a,c,b\r\n6,7,8\r\n"]),
        ("CSV", {}, 2, [b"b,a\nString,String\n1,2\n", b"a,b\ntexture,interest\n"]),
        ("CSV", {"input_format_csv_detect_header": "false"}, 1, [b"a,b\n", b"a,b\n"]),
        ("CSV", {"format_csv_delimiter": ";"}, 3, [b'1;"x\n"', b'2,"y;3\n', b"b;a\n4;5"]),
        ("CSV", {"format_csv_allow_single_quotes": "1"}, 2, [b"'x\n',1", b"'\"',2"]),
        ("CSV", {"input_format_csv_skip_first_lines": "1"}, 2, [b"title\n1,2\n", b"title\n3,4\n"]),
        ("CSVWithNames", {}, 1, [BOM + b"b,a\n1,2", b"b,a\nb,a\n", b"b,a\n" + BOM + b"3,4"]),
        ("CSVWithNamesAndTypes", {}, 1, [b"a,b\nString,String\n1,2", b"a,b\nString,String\n3,4\n"]),
        ("TabSeparated", {}, 1, [b"1\t2", b"x\\\n\t\\\\\n", BOM + b'"\t\\x41\na\tb\n', b"\t\n"]),
        ("TSV", {}, 2, [b"b\ta\n1\t2", b"\\x62\ta\n3\t4"]),
        ("TSV", {"input_format_tsv_crlf_end_of_line": "1"}, 2, [b"1\t2\r\n", b"3\t4", b"b\ta\r\n5\t6\r\n"]),
        ("TSVWithNames", {}, 1, [b"b\ta\n1\t2", b"b\ta\n3\t4\n"]),
        ("Values", {}, 1, [b"('a','b');", b"('(',''')'),\n(1, -2.5e3),", b"(NULL,true)('\\'','\\x41') ; "]),
        ("JSON", {}, 2, [b'{"data":[{"a":"1"}]}', b'{"data":[{"a":"2"}]}']),
    ],
)
def test_merged_as_if_direct(engine, table, name, settings, inserts, bodies):
    """Merged, and split again into single rows, the bodies give the table that they give one at a time."""
    for body in bodies:
        insert_directly(engine, table, name, body, settings)
    direct = engine.drain(table)
    requests = [frame_request(name, settings, body, COLUMNS) for body in bodies]
    assert deliver(engine, table, requests) == inserts
    assert engine.drain(table) == direct
    deliver(engine, table, requests, one_by_one=True)
    assert engine.drain(table) == direct
    if get_format(requests[0].format, requests[0].settings).has_records:
        assert sum(request.framed.rows for request in requests) == len(direct)


@pytest.mark.parametrize(
    ("name", "row", "words"),
    [
        ("CSV", b"%s,%s", [b"a", b"b", b'"', b'"a"', b'"\n,"', b'""', b" ", b"\t", b"'", b"\\", b"\r", BOM]),
        (
            "TSV",
            b"%s\t%s",
            [b"a", b"b", b"\\", b"\\\\", b"\\\n", b"\\x", b"\\x61", b"\\N", b'"', b" ", b"\r", BOM],
        ),
        (
            "Values",
            b"('%s',%s)",
            [*[b"1"] * 9, b"''", b"\\'", b"\\", b")", b"(", b"NULL", b" ", b"-", b".", b";"],
        ),
        (
            "JSONEachRow",
            b'{"a":"%s","b":[%s]}',
            [b"1", b'\\"', b"\\", b"\\u", b"{}", b"}", b'""', b"\n", b",", b"\xff"],
        ),
    ],
)
def test_random_bodies(engine, table, name, row, words):
    """Any mix of bodies that the engine takes gives the same table, and the same count, when merged."""
    rng, requests = random.Random(name), []
    for _ in range(120):
        lines = [row % tuple(b"".join(rng.choices(words, k=rng.randrange(3))) for _ in "ab") for _ in "12"]
        body = rng.choice([b"\n", b"\r\n"]).join(lines[: rng.randint(1, 2)]) + rng.choice([b"", b"\n"])
        try:
            request = frame_request(name, {}, body, COLUMNS)
            insert_directly(engine, table, name, body)
        except (FramingError, EngineRefused):
            continue
        requests.append(request)
    direct = engine.drain(table)
    deliver(engine, table, requests)
    assert engine.drain(table) == direct
    assert sum(request.framed.rows for request in requests) == len(direct) > 10


def test_a_stray_quote_does_not_break_a_long_batch(engine, table):
    """Valid alone, it would make the engine cut a neighbour's row in two when it parses in parallel."""
    settings = {"min_chunk_bytes_for_parallel_parsing": "1000", "max_threads": "2"}
    bodies = [b'5" disk,1\n', b'a,"x\ny"\n' * 2000]
    with pytest.raises(EngineRefused, match="Cannot parse"):
        engine.insert(table, "CSV", b"".join(bodies), settings)
    engine.drain(table)
    deliver(engine, table, [frame_request("CSV", settings, body, COLUMNS) for body in bodies])
    assert len(engine.drain(table)) == 2001


def test_values_of_every_kind(engine):
    """Nested literals are buffered, and rows need no comma even where the engine uses its SQL parser."""
    table = engine.table("a Array(Tuple(Float64, Bool)), m Map(String, Nullable(Int8)), s String")
    bodies = [
        b"([(-inf, TRUE), (.5, false)], {'k': null}, 1)",
        b"([], {}, 2.5)",
    ]
    if engine.is_at_least("26.1"):
        bodies.append(b"( [(nan,true)] , {'a':+1} , 'x', )")
    for body in bodies:
        engine.insert(table, "Values", body)
    direct = engine.drain(table)
    assert deliver(engine, table, [frame_request("values", {}, body) for body in bodies]) == 1
    assert engine.drain(table) == direct


@pytest.mark.parametrize(
    ("name", "body", "reason"),
    [
        *(
            ("Values", body, "expression")
            for body in [
                *[
                    b"(now())",
                    b"(1+1)",
                    b"(1);(2)",
                    b"(1)/*",
                    b"('a",
                    b"(x)",
                    b"({a:UInt8})",
                    b"(1::UInt8 + 1)",
                ],
                *[b"(toDate(now()))", b"(toString((SELECT 1)))", b"(CAST(rand() AS UInt8))"],
                b"(parseDateTimeBestEffort('May 5'))",
            ]
        ),
        ("Values", b"(" * 17 + b")" * 17, "expression"),
        ("Values", b"(DEFAULT)", "expression"),
        ("CSV", b"1,a\t", "line_ends"),
        ("CSV", b"1,2\n\r3,4", "line_ends"),
        ("TSV", b"1\t2\r\n", "line_ends"),
        ("TSV", b"\\xZZ\t1\n", "escape"),
        pytest.param("CSVWithNames", b"a" * 70_000, "header", id="long header"),
    ],
)
def test_not_bufferable(name, body, reason):
    """What would mean something else later, or beside other rows, is left to ClickHouse."""
    with pytest.raises(NotBufferable) as caught:
        frame_request(name, {}, body, COLUMNS)
    assert caught.value.reason == reason


@pytest.mark.parametrize(
    ("name", "body"), [("CSV", b'1\n2,"a\n'), ("CSV", b'1\n "a""'), ("TSV", b"1\na\\"), ("TSV", b"1\n\\x4\n")]
)
def test_open_ends(name, body):
    """A row that would swallow the next body is refused by number."""
    with pytest.raises(FramingError, match="row 2 "):
        get_format(name).frame(body)


def test_blank_lines_are_rows(engine):
    """They are rows to ClickHouse, which a table of one column takes."""
    table, body = engine.table("a String"), b"1\n\n2\r\n\r\n"
    engine.insert(table, "CSV", body)
    assert get_format("CSV").frame(body).rows == len(engine.drain(table)) == 4


def test_unknown_columns_leave_the_header_to_clickhouse():
    """Without the columns' names a plain CSV body goes alone and unchanged."""
    name, settings, framed = frame_request("csv", {}, BOM + b"a,b\n1,2")
    assert not get_format(name, settings).merges
    assert framed == Framed(BOM + b"a,b\n1,2", 1)


def test_every_type_name_is_suspected(engine):
    """No row of types that the engine would skip is taken for data."""
    names = [name for [name] in engine.rows("SELECT name FROM system.data_type_families")]
    assert len(names) > 100
    assert [name for name in names if not _TYPE_NAME.match(name)] == []


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("Parquet", {}),
        ("Typo", {}),
        ("RowBinaryWithNames", {}),
        ("CSVWithTypos", {}),
        ("CSVWith", {}),
        ("CSV", {"format_csv_delimiter": '"'}),
        ("JSONEachRow", {"input_format_allow_errors_num": "5"}),
    ],
)
def test_opaque(name, settings):
    """What is not understood is one piece that goes alone."""
    form = get_format(name, settings)
    assert (form.name, form.merges, form.has_records, form.frame(b'"{')) == (
        name,
        False,
        False,
        Framed(b'"{', 1),
    )


def test_invariants():
    """Framing agrees with slow readers, splits back into its rows and never spills into a neighbour."""
    for data in samples(3, 15_000):
        framing.check(data)


@pytest.mark.parametrize(("name", "header"), [("TSV", b""), ("TSVWithNames", b"a\tb\n")])
def test_an_open_array_in_tsv_swallows_no_neighbour(engine, name, header):
    """Two bad bodies cannot make the good row between them part of a string. A raw newline still works."""
    table = engine.table("a Array(String), b String")
    bodies = [b"['a\n", b"[]\tgood\n", b"[]\t']\ty\n", b"['x\ny']\tspans\n"]
    opened, good, closing, spanning = (frame_request(name, {}, header + body, COLUMNS) for body in bodies)
    for requests in ([opened], [good, closing]):
        with pytest.raises(EngineRefused):
            deliver(engine, table, requests, one_by_one=True)
    deliver(engine, table, [spanning], one_by_one=True)
    assert not get_format(opened.format, opened.settings).merges
    assert engine.drain(table) == [[["x\ny"], "spans"], [[], "good"]]


@pytest.mark.parametrize(
    ("field", "merges"),
    [
        *(
            (field, False)
            for field in (b"['a", b"[1,", b"[", b"[[]", b"(1", b"{'k':", b"['a\\']", b"['x\t['a")
        ),
        *(
            (field, True)
            for field in (b"['a]','\\'']", b"[INFO] it's", b"(it's", b'{"a":"it\'s"', b"a ['b", b"[[()]]")
        ),
    ],
)
def test_only_tsv_that_could_span_rows_goes_alone(field, merges):
    """Whole arrays, and text that merely holds brackets, still merge."""
    request = frame_request("TSV", {}, b"1\t2\n3\t%s\n" % field, COLUMNS)
    assert get_format(request.format, request.settings).merges is merges
