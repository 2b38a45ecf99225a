"""Whatever the check accepts, ClickHouse stores with the same value."""

import contextlib
import csv
import functools
import io
import json
import os
import random
import re
import urllib.error
import urllib.parse
import urllib.request
import uuid
from unittest import mock

import pytest

from sidecar.clickhouse.describe import JSON_SUBCOLUMNS
from sidecar.clickhouse.version import parse_version
from sidecar.formats.base import Framed
from sidecar.formats.json_values import dump
from sidecar.model import Column
from sidecar.schema import pieces
from sidecar.schema.checker import INSERT_SETTINGS, Checked, Checker
from sidecar.schema.options import Options
from sidecar.schema.rules import rule_for
from tests.schema import generators
from tests.schema.generators import ENUM, TYPES, equivalent, holds, or_null, parse, some_type
from tests.schema.support import read_rows

SEEDS = range(int(os.environ.get("TYPE_SEEDS", "80")))


@pytest.fixture(scope="module")
def ask(clickhouse_url):
    database = f"schema_{uuid.uuid4().hex}"

    def ask(sql, body=b"", **settings):
        query = urllib.parse.urlencode({"query": sql.replace("$db", database), **settings})
        try:
            with urllib.request.urlopen(f"{clickhouse_url.rstrip('/')}/?{query}", body) as reply:
                return reply.read()
        except urllib.error.HTTPError as error:
            pytest.fail(error.read().decode(errors="replace"))

    ask("CREATE DATABASE $db")
    yield ask
    ask("DROP DATABASE $db")


@pytest.fixture(autouse=True)
def _older_float_parsers(ask, monkeypatch):
    if not is_newest(ask):
        monkeypatch.setattr(generators, "FLOAT_STEPS", 3)


class NoSuchType(pytest.skip.Exception):
    """This server lacks a type, or calls it experimental."""


def create(ask, columns, **settings):
    """Makes the table t, and gives its columns as ClickHouse describes them."""
    lax = {f"allow_suspicious_{kind}_types": 1 for kind in ("variant", "low_cardinality")}
    try:
        ask(f"CREATE OR REPLACE TABLE $db.t ({columns}) ENGINE = Memory", **lax, **settings)
    except pytest.fail.Exception as refusal:
        if is_newest(ask) or not re.search("UNKNOWN_TYPE|type is not allowed|types are not", str(refusal)):
            raise
        raise NoSuchType(str(refusal)[:120]) from None
    described = map(json.loads, ask("DESCRIBE TABLE $db.t FORMAT JSONEachRow").splitlines())
    return [Column(line["name"], line["type"], line["default_type"]) for line in described]


@functools.cache
def is_newest(ask):
    return parse_version(ask("SELECT version()").decode()) >= parse_version("26.11")


@functools.cache
def delivery_settings(ask):
    settings = dict(INSERT_SETTINGS)
    if ask(f"SELECT 1 FROM system.settings WHERE name = '{JSON_SUBCOLUMNS}'"):
        settings[JSON_SUBCOLUMNS] = 0
    return settings


def store(ask, columns, body, content_type="", **options):
    """Checks the body and inserts its good rows. Gives what the table then held, and the check's result."""
    framed, read_as = read_rows(body, content_type, Options(**options), columns)
    checker = Checker(columns, read_as)
    checked = checker.check(framed)
    if read_as.text:
        by_column = _checked_by_column(checker, body, content_type, Options(**options), columns)
        assert (by_column.rejects, by_column.truncated) == (checked.rejects, checked.truncated)
        assert _stored(ask, by_column.data) == _stored(ask, checked.data)
    return _stored(ask, checked.data), checked


def _checked_by_column(checker, *request):
    """In blocks so small that many hold no invalid cell, which would have them checked row by row."""
    with mock.patch.object(pieces, "_ROWS_AT_ONCE", 2):
        steps = list(pieces.check_pieces(checker, pieces.read_in_pieces(*request)[0]))
    return Checked(
        b"".join(step.data for step in steps),
        sum(step.rows for step in steps),
        [reject for step in steps for reject in step.rejects],
        frozenset().union(*(step.truncated for step in steps)),
    )


def _stored(ask, data):
    ask("INSERT INTO $db.t FORMAT JSONEachRow", data, **delivery_settings(ask))
    lines = ask(
        "SELECT * FROM $db.t FORMAT JSONCompactEachRow",
        date_time_output_format="iso",
        output_format_json_quote_denormals=1,
        output_format_json_quote_64bit_integers=0,
    ).splitlines()
    ask("TRUNCATE TABLE $db.t")
    return [parse(line) for line in lines]


def as_cells(texts, delimiter):
    sheet = io.StringIO(newline="")
    cells = [json.loads(text) if text[0] == '"' else r"\N" if text == "null" else text for text in texts]
    csv.writer(sheet, delimiter=delimiter).writerows([("n", "v"), *enumerate(cells)])
    return sheet.getvalue().encode()


def round_trip(ask, type_name, make, rng, rows):
    """Asserts that no accepted value changed, as JSON or as a cell. Gives how many were accepted as JSON."""
    if not is_newest(ask) and re.search(r"\b(Time|Time64|JSON|Geometry)\b", type_name):
        raise NoSuchType("the rules for this type follow 26.11: see the limits in docs/checking.md")
    columns = create(ask, f"n UInt32, v {type_name}", flatten_nested=0)
    cases = [or_null(make, share=0.02)(rng) for _ in range(rows)]
    body = "".join(f'{{"n":{n},"v":{text}}}\n' for n, (text, _) in enumerate(cases)).encode()
    # A cell cannot say whether it is text, and a blank one asks for the default.
    is_open = type_name.startswith(("Variant", "Geometry"))
    fit = [
        (text, judge)
        for text, judge in cases
        if text[0] != '"' or (json.loads(text).strip() not in ("", r"\N") and not is_open)
        if text[0] == '"' or not (type_name == "Dynamic" or (ENUM in type_name and text == "2"))
    ]
    if type_name == "Dynamic":  # a cell that is spelt as a number, a Bool or an array is taken for one
        fit = [(text, judge) for text, judge in fit if not re.match(r'"(-?\d|true"|false"|\[)', text)]
    accepted = []
    for sent, data, options in [
        (cases, body, {}),
        (fit, as_cells([t for t, _ in fit], ","), {"delimiter": ","}),
    ]:
        stored, checked = store(ask, columns, data, truncate_times=False, **options)
        assert sorted([*(int(n) for n, _ in stored), *(r.index for r in checked.rejects)]) == list(
            range(len(sent))
        )
        if "Variant" in type_name or "Geometry" in type_name:
            rows = {row["n"]: row.get("v") for row in map(parse, checked.data.splitlines())}
            changed = [
                (rows[n], value)
                for n, value in stored
                if not holds(functools.partial(equivalent, rows[n]), value)
            ]
        else:
            changed = [(sent[int(n)][0], value) for n, value in stored if not holds(sent[int(n)][1], value)]
        assert not changed, f"{min(changed, key=lambda pair: len(str(pair)))} in {type_name}"
        again = Checker(columns, Options()).check(Framed(checked.data, checked.rows))
        assert (again.rejects, again.data) == ([], checked.data), f"a second check differs in {type_name}"
        accepted.append(len(stored))
    return accepted[0]


@pytest.mark.parametrize("type_name", TYPES)
def test_accepted_values_read_back_the_same(ask, type_name):
    """Every accepted row is inserted without an error, and holds the value that was meant."""
    assert round_trip(ask, type_name, TYPES[type_name], random.Random(type_name), 500) > 25


def test_so_do_values_of_generated_types(ask):
    """The same holds for types that are nested at random. TYPE_SEEDS sets how many are tried."""
    accepted = []
    for rng in map(random.Random, SEEDS):
        with contextlib.suppress(NoSuchType):
            accepted.append(round_trip(ask, *some_type(rng, 3), rng, 200))
    assert sum(count >= 10 for count in accepted) > len(accepted) * 0.7


def test_every_family_of_types_has_a_rule(ask):
    """A type that ClickHouse adds must get one. Those named here are never described, or cannot be stored."""
    families = ask("SELECT name FROM system.data_type_families WHERE alias_to = ''").decode().split()
    examples = {name.partition("(")[0]: name for name in TYPES} | {
        "AggregateFunction": "AggregateFunction(count)",
        "Enum16": "Enum16('a' = 1)",
        "Nested": "Nested(a UInt8)",
        "Variant": "Variant(UInt8)",
    }
    spellings = {"Nothing", "Enum", "DateTime32", "Decimal32", "Decimal64", "Decimal128", "Decimal256"}
    rules = {name: rule_for(examples.get(name, name), Options(), "UTC") for name in {*families} - spellings}
    assert len(rules) > 50
    assert [name for name, rule in rules.items() if rule.convert is dump] == []


@pytest.mark.parametrize("flatten", [0, 1])
def test_nested_columns_take_the_same_rows_flattened_or_not(ask, flatten):
    """An array of objects is stored whole, from JSON and from a cell."""
    columns = create(ask, "n UInt8, it Nested(sku String, qty UInt8)", flatten_nested=flatten)
    expected = [
        ["1", ["a", "b"], ["1", "2"]]
        if flatten
        else ["1", [{"sku": "a", "qty": "1"}, {"sku": "b", "qty": "2"}]]
    ]
    for body in (
        b'{"n":1,"it":[{"sku":"a","qty":1},{"qty":2,"sku":"b"}]} {"n":2,"it":[{"sku":"a","qty":300}]}',
        b"n;it\n1;[('a',1),('b',2)]\n2;[('a',300)]\n",
    ):
        stored, checked = store(ask, columns, body, ignore_unknown=True)
        assert (stored, [reject.value for reject in checked.rejects]) == (expected, ["300"])


def test_text_in_json_and_dynamic_stays_text(ask):
    """A timestamp in one row does not make a date of the next row's text, and a null is stored as one."""
    columns = create(ask, "j JSON, d Dynamic")
    rows = [[{"a": text}, text] for text in ("2026-03-04T10:00:00+02:00", "12", "2026-02-30")] + [[{}, None]]
    assert store(ask, columns, json.dumps([{"j": j, "d": d} for j, d in rows]).encode())[0] == rows


@pytest.mark.parametrize(
    ("type_name", "value"),
    [
        ("UInt8", '1,"v":2'),
        ("Date", '"2026-02-30","v":"2026-02-03"'),
        ("Tuple(a UInt8)", '{"a":1,"a":2}'),
        ("Dynamic", '[{"a":1,"a":2}]'),
        ("JSON", '{"a":[{"b":1,"b":2}]}'),
        ("JSON(a UInt8)", '{"a":1,"a":2}'),
    ],
)
def test_a_repeated_key_is_refused_as_such(ask, type_name, value):
    """The shortcut sees only the last of two equal keys, which is safe because ClickHouse refuses the row."""
    columns = create(ask, f"v {type_name}")
    try:
        error = store(ask, columns, f'{{"v":{value}}}'.encode(), ignore_unknown=True)[1].rejects[0].error
    except pytest.fail.Exception as refusal:
        error = str(refusal)
    assert re.search("repeated|Duplicate", error) and "unknown" not in error.lower()


def test_options_need_no_help_from_clickhouse(ask):
    """Empty cells get defaults, unknown ones are left out, and times are cut, never rounded."""
    ask(
        "CREATE OR REPLACE TABLE $db.t (a UInt8 DEFAULT 7, s DateTime('UTC'), ms DateTime64(3, 'UTC')) "
        "ENGINE = Memory"
    )
    columns = [Column("a", "UInt8", "DEFAULT", "7"), Column("s", "DateTime"), Column("ms", "DateTime64(3)")]
    times = "2026-12-31T23:59:59.999999999Z,2026-12-31T23:59:59.999999999Z"
    body = f"a,x,s,ms\n,,{times}\n,unknown,{times}\n".encode()
    framed, options = read_rows(body, "", Options(ignore_unknown=True, truncate_times=True), columns)
    data = Checker(columns, options).check(framed).data
    ask("INSERT INTO $db.t FORMAT JSONEachRow", data, **dict(INSERT_SETTINGS))
    assert ask("SELECT * FROM $db.t FORMAT TSV") == b"7\t2026-12-31 23:59:59\t2026-12-31 23:59:59.999\n" * 2


@pytest.mark.parametrize("kind", ["MATERIALIZED", "ALIAS", "EPHEMERAL"])
def test_the_check_refuses_the_columns_that_clickhouse_does(ask, kind):
    """An insert without a column list cannot write these kinds, so the check names them first."""
    ask(f"CREATE OR REPLACE TABLE $db.t (a UInt8, v UInt8 {kind} 1) ENGINE = Memory")
    framed, options = read_rows(b'{"a":1,"v":2}', "", Options(), None)
    with pytest.raises(pytest.fail.Exception, match="Code: 117"):
        ask("INSERT INTO $db.t FORMAT JSONEachRow", framed.data, **dict(INSERT_SETTINGS))
    [reject] = Checker([Column("a", "UInt8"), Column("v", "UInt8", kind)], options).check(framed).rejects
    assert kind in reject.error
