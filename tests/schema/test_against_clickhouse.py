"""Whatever the check accepts, ClickHouse stores with the same value.

Each maker returns some JSON and a judge. The judge knows what the JSON was meant to say, which is often
more than the column can hold, and compares that with what ClickHouse gives back.
"""

import ipaddress
import json
import random
import struct
import urllib.error
import urllib.parse
import urllib.request
import uuid
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo

import pytest

from sidecar.model import Column
from sidecar.schema import Checker, Options, insert_settings, read_rows

ROWS = 1000


def integers(bits):
    def make(rng):
        edge = rng.choice([0, 2 ** (bits - 1), 2**bits, -(2 ** (bits - 1))])
        number = rng.choice([edge + rng.randint(-2, 2), rng.getrandbits(rng.randint(1, bits + 1))])
        if rng.random() < 0.1:
            return f"{number}.5", lambda stored: False
        text = rng.choice(["{}", "{}", '"{}"', "{}.0", '" {} "', "{}e0", '"{:,}.00"']).format(number)
        return text, lambda stored: int(stored) == number

    return make


def decimals(precision, scale):
    def make(rng):
        whole = rng.randrange(10 ** rng.randint(0, precision - scale + 1))
        fraction = "".join(rng.choices("0123456789", k=rng.randint(1, scale + 1)))
        plain = rng.choice(["", "-"]) + rng.choice([f"{whole}.{fraction}", f"{whole}"])
        text = rng.choice([plain, f'"{plain}"', f'"{plain.replace(".", ",")}"', f"{Decimal(plain):e}"])
        return text, lambda stored: Fraction(stored) == Fraction(plain)

    return make


def floats(layout, largest_exponent):
    def nearest(number):
        return struct.pack(layout, float(number))

    def make(rng):
        if rng.random() < 0.3:
            whole = rng.getrandbits(rng.randint(1, 60)) | 1
            text = rng.choice([f"{whole}", f'"{whole}"'])
            return text, lambda stored: struct.unpack(layout, nearest(stored))[0] == whole
        plain = repr(rng.uniform(-9, 9)) + rng.choice(["", f"e{rng.randint(-30, largest_exponent + 9)}"])
        text = rng.choice([plain, f'"{plain}"'])
        return text, lambda stored: "inf" not in stored and nearest(stored) == nearest(plain)

    return make


def some_day(rng):
    year = rng.choice([1899, 1900, 1969, 1970, 2106, 2149, 2262, 2299, 2300] + [2024, 2026, 2099, 2100] * 4)
    month, day = rng.choice(
        [(1, 1), (12, 31), (2, 29), (2, 30), (3, 29), (10, 25), (6, 6), (6, 7), (2, 7), (4, 11), (4, 31)]
        + [(rng.randint(1, 12), rng.randint(1, 28))] * 5
    )
    spelling = rng.choice(["{0}-{1:02}-{2:02}"] * 4 + ["{2}.{1}.{0}", "{0}/{1}/{2}", "{0}{1:02}{2:02}"])
    return (year, month, day), spelling.format(year, month, day)


def days(rng):
    parts, text = some_day(rng)
    return f'"{text}"', lambda stored: date.fromisoformat(stored).timetuple()[:3] == parts


def times(zone):
    def read(stored):
        seconds, _, fraction = stored.removesuffix("Z").partition(".")
        return datetime.fromisoformat(seconds).replace(tzinfo=UTC), Fraction(f"0.{fraction or 0}")

    def make(rng):
        digits = "".join(rng.choices("0123456789", k=rng.choice([0, 0, 0, 0, 1, 3, 6, 9])))
        fraction = Fraction(f"0.{digits or 0}")
        if rng.random() < 0.25:
            seconds = rng.randint(10**9, 45 * 10**8)
            instant = datetime.fromtimestamp(seconds, UTC)
            number = f"{seconds}{digits}" if len(digits) % 3 == 0 else f"{seconds}.{digits}"
            return rng.choice([number, f'"{number}"']), lambda stored: read(stored) == (instant, fraction)
        day, text = some_day(rng)
        clock = (rng.choice([0, 2, 2, 6, 23, 23, 24]), rng.choice([0, 28, 47, 59]), rng.choice([0, 16, 59]))
        text += rng.choice(" T") + "{:02}:{:02}:{:02}".format(*clock) + (f".{digits}" if digits else "")
        suffix, minutes = rng.choice(
            [
                ("", None),
                ("", None),
                ("Z", 0),
                ("+05:30", 330),
                ("-00:30", -30),
                ("-0800", -480),
                ("+14", 840),
            ]
        )
        wall = ZoneInfo(zone) if minutes is None else timezone(timedelta(minutes=minutes))

        def judge(stored):
            instant, rest = read(stored)
            return (instant.astimezone(wall).timetuple()[:6], rest) == (day + clock, fraction)

        return f'"{text}{suffix}"', judge

    return make


def strings(rng):
    if rng.random() < 0.15:
        number = rng.choice(["1.50", "1e3", "-0", "7", "9" * 30])
        return number, lambda stored: stored.rstrip("\0") == number
    text = "".join(
        rng.choices(["a", " ", '"', "\\", "\n", "é", "😀", "}", "{", "\\N", "\0x"], k=rng.randint(0, 4))
    )
    return json.dumps(text, ensure_ascii=rng.random() < 0.5), lambda stored: stored.rstrip("\0") == text


def one_of(*cases):
    def make(rng):
        text, meaning = rng.choice(cases)
        return text, lambda stored: stored == meaning

    return make


def uuids(rng):
    value = uuid.UUID(int=rng.getrandbits(128))
    text = rng.choice([str(value), str(value).upper(), value.hex, f"{{{value}}}", f"{value}"[:-1] + "g"])
    return f'"{text}"', lambda stored: "g" not in text and stored == str(value)


def ipv4(rng):
    text = ".".join(
        str(rng.choice([0, 9, 99, 199, 249, 255, 255, 256])) for _ in range(rng.choice([3, 4, 4]))
    )
    return f'"{text}"', lambda stored: stored == text


def ipv6(rng):
    groups = [rng.choice(["0", "1", "aB", "ffff", "0db8"]) for _ in range(rng.choice([2, 5, 7, 8, 8, 9]))]
    gap = rng.randint(0, len(groups))
    text = rng.choice([":".join(groups), ":".join(groups[:gap]) + "::" + ":".join(groups[gap:])])
    return f'"{text}"', lambda stored: ipaddress.ip_address(stored) == ipaddress.ip_address(text)


def or_null(inner, share=0.2):
    return lambda rng: ("null", lambda stored: stored is None) if rng.random() < share else inner(rng)


def sequence(*inners, repeat=False):
    def make(rng):
        parts = [inner(rng) for inner in (inners * rng.randint(0, 2) if repeat else inners)]
        text = "[" + rng.choice([",", ", "]).join(text for text, _ in parts) + "]"
        return text, lambda stored: all(judge(item) for (_, judge), item in zip(parts, stored, strict=True))

    return make


def mapping(key, inner):
    def make(rng):
        (name, judge_key), (text, judge) = key(rng), inner(rng)
        name = name if name[0] == '"' else f'"{name}"'
        return (
            f"{{{name}: {text}}}",
            lambda stored: [judge_key(k) and judge(v) for k, v in stored.items()] == [True],
        )

    return make


def record(**inners):
    def make(rng):
        parts = {name: inner(rng) for name, inner in inners.items()}
        pairs = [f'"{rng.choice([name, name, name.upper()])}":{text}' for name, (text, _) in parts.items()]
        text = rng.choice([f"{{{','.join(pairs)}}}", f"{{{','.join(reversed(pairs))}}}"])
        return text, lambda stored: all(judge(stored[name]) for name, (_, judge) in parts.items())

    return make


ENUM = r"Enum8('a' = 1, '2' = 3, 'it\'s, (b)' = 2)"
enums = one_of(
    ('"a"', "a"), ("1", "a"), ('"2"', "2"), ("2", "it's, (b)"), ('"it\'s, (b)"', "it's, (b)"), ("9", 9)
)
TYPES = {
    **{f"{sign}Int{bits}": integers(bits) for sign in ("", "U") for bits in (8, 16, 32, 64, 128, 256)},
    **{f"Decimal({p}, {s})": decimals(p, s) for p, s in [(6, 2), (4, 4), (9, 0), (38, 10), (76, 40)]},
    "Float32": floats("<f", 38),
    "Float64": floats("<d", 308),
    "Date": days,
    "Date32": days,
    "DateTime('UTC')": times("UTC"),
    "DateTime('Europe/Berlin')": times("Europe/Berlin"),
    "DateTime('America/New_York')": times("America/New_York"),
    "DateTime64(0, 'Asia/Tokyo')": times("Asia/Tokyo"),
    "DateTime64(3, 'Europe/Berlin')": times("Europe/Berlin"),
    "DateTime64(6, 'America/Los_Angeles')": times("America/Los_Angeles"),
    "DateTime64(9, 'UTC')": times("UTC"),
    "String": strings,
    "FixedString(4)": strings,
    "LowCardinality(Nullable(String))": or_null(strings),
    "Bool": one_of(("true", True), ("0", False), ('"TRUE"', True), ('"no"', False), ("2", 2), ('""', "")),
    "UUID": uuids,
    "IPv4": ipv4,
    "IPv6": ipv6,
    ENUM: enums,
    "Nullable(UInt64)": or_null(integers(64)),
    "SimpleAggregateFunction(max, UInt8)": integers(8),
    "Array(Nullable(Int16))": sequence(or_null(integers(16)), repeat=True),
    "Array(Array(Decimal(6, 2)))": sequence(sequence(decimals(6, 2), repeat=True), repeat=True),
    "Array(DateTime64(3, 'UTC'))": sequence(times("UTC"), repeat=True),
    "Map(String, UInt8)": mapping(strings, integers(8)),
    "Map(UInt8, Nullable(Date))": mapping(integers(8), or_null(days)),
    "Map(Date, Array(Float32))": mapping(days, sequence(floats("<f", 38), repeat=True)),
    "Map(DateTime('UTC'), IPv4)": mapping(times("UTC"), ipv4),
    "Tuple(UInt8, String)": sequence(integers(8), strings),
    f"Tuple(UInt64, UUID, {ENUM})": sequence(integers(64), uuids, enums),
    "Array(Tuple(a Int8, b Nullable(String)))": sequence(
        record(a=integers(8), b=or_null(strings)), repeat=True
    ),
}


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


@pytest.mark.parametrize("type_name", TYPES)
def test_accepted_values_read_back_the_same(ask, type_name):
    """Every accepted row is inserted without an error, and holds the value that was meant."""
    rng = random.Random(type_name)
    cases = [or_null(TYPES[type_name], share=0.02)(rng) for _ in range(ROWS)]
    ask(f"CREATE OR REPLACE TABLE $db.t (n UInt32, v {type_name}) ENGINE = Memory")
    described = map(json.loads, ask("DESCRIBE TABLE $db.t FORMAT JSONEachRow").splitlines())
    columns = [Column(line["name"], line["type"]) for line in described]
    body = "".join(f'{{"n":{n},"v":{text}}}\n' for n, (text, _) in enumerate(cases)).encode()

    framed, options = read_rows(body, "", Options(truncate_times=False), columns)
    checked = Checker(columns, options).check(framed)
    ask("INSERT INTO $db.t FORMAT JSONEachRow", checked.data, **dict(insert_settings(options)))

    lines = ask(
        "SELECT n, v FROM $db.t FORMAT JSONCompactEachRow",
        date_time_output_format="iso",
        output_format_json_quote_denormals=1,
    ).splitlines()
    stored = {
        int(n): value for n, value in (json.loads(line, parse_int=str, parse_float=str) for line in lines)
    }
    assert sorted([*stored, *(reject.index for reject in checked.rejects)]) == list(range(ROWS))
    assert len(stored) > ROWS // 20
    changed = [
        (cases[n][0], value)
        for n, value in stored.items()
        if (cases[n][0] == "null") != (value is None) or not cases[n][1](value)
    ]
    assert changed == []


@pytest.mark.parametrize(
    ("type_name", "value"),
    [("UInt8", '1,"v":2'), ("Date", '"2026-02-30","v":"2026-02-03"'), ("Tuple(a UInt8)", '{"a":1,"a":2}')],
)
def test_a_repeated_key_is_refused_by_the_check_or_by_clickhouse(ask, type_name, value):
    """The shortcut sees only the last of two equal keys, which is safe because ClickHouse refuses the row."""
    ask(f"CREATE OR REPLACE TABLE $db.t (v {type_name}) ENGINE = Memory")
    framed, options = read_rows(f'{{"v":{value}}}'.encode(), "", Options(ignore_unknown=True), None)
    checked = Checker([Column("v", type_name)], options).check(framed)
    if not checked.rejects:
        with pytest.raises(pytest.fail.Exception, match="Code: 117"):
            ask("INSERT INTO $db.t FORMAT JSONEachRow", checked.data, **dict(insert_settings(options)))
    assert ask("SELECT count() FROM $db.t") == b"0\n"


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
    ask("INSERT INTO $db.t FORMAT JSONEachRow", data, **dict(insert_settings(options)))
    assert ask("SELECT * FROM $db.t FORMAT TSV") == b"7\t2026-12-31 23:59:59\t2026-12-31 23:59:59.999\n" * 2


@pytest.mark.parametrize("kind", ["MATERIALIZED", "ALIAS", "EPHEMERAL"])
def test_the_check_refuses_the_columns_that_clickhouse_does(ask, kind):
    """An insert without a column list cannot write these kinds, so the check names them first."""
    ask(f"CREATE OR REPLACE TABLE $db.t (a UInt8, v UInt8 {kind} 1) ENGINE = Memory")
    framed, options = read_rows(b'{"a":1,"v":2}', "", Options(), None)
    with pytest.raises(pytest.fail.Exception, match="Code: 117"):
        ask("INSERT INTO $db.t FORMAT JSONEachRow", framed.data, **dict(insert_settings(options)))
    [reject] = Checker([Column("a", "UInt8"), Column("v", "UInt8", kind)], options).check(framed).rejects
    assert kind in reject.error
