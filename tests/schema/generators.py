"""Seeded makers of types and of values for them.

Each maker returns some JSON and a judge. The judge knows what the JSON was meant to say, which is often
more than the column can hold, and compares that with what ClickHouse gives back.
"""

import ipaddress
import json
import re
import struct
import uuid
from array import array
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from zoneinfo import ZoneInfo


class Bare(str):
    """A number that stood without quotes."""

    __slots__ = ()


def parse(text):
    return json.loads(text, parse_int=Bare, parse_float=Bare)


def holds(judge, stored):
    """A judge may fail on a value of another kind than it expects."""
    try:
        return judge(stored)
    except (ValueError, TypeError, AttributeError, LookupError, ArithmeticError):
        return False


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


FLOAT_STEPS = 0
"""By how many floats a stored one may miss the nearest."""


def floats(layout, largest_exponent):
    def nearest(number):
        return struct.pack(layout, float(number))

    def steps_between(*numbers):
        one, other = (int.from_bytes(nearest(number), "little") for number in numbers)
        return abs(one - other)

    def make(rng):
        if rng.random() < 0.3:
            whole = rng.getrandbits(rng.randint(1, 60)) | 1
            text = rng.choice([f"{whole}", f'"{whole}"'])
            return text, lambda stored: struct.unpack(layout, nearest(stored))[0] == whole
        plain = repr(rng.uniform(-9, 9)) + rng.choice(["", f"e{rng.randint(-30, largest_exponent + 9)}"])
        text = rng.choice([plain, f'"{plain}"'])
        return text, lambda stored: "inf" not in stored and steps_between(stored, plain) <= FLOAT_STEPS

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
    groups = [rng.choice(["0", "1", "aB", "ffff", "0db8"]) for _ in range(rng.choice([1, 2, 5, 7, 8, 8, 9]))]
    gap = rng.randint(0, len(groups))
    text = rng.choice([":".join(groups), ":".join(groups[:gap]) + "::" + ":".join(groups[gap:])])
    return f'"{text}"', lambda stored: ipaddress.ip_address(stored) == ipaddress.ip_address(text)


def or_null(inner, share=0.2):
    return lambda rng: ("null", lambda stored: stored is None) if rng.random() < share else inner(rng)


def sequence(*inners, repeat=False):
    def make(rng):
        parts = [inner(rng) for inner in (inners * rng.randint(0, 2) if repeat else inners)]
        text = "[" + rng.choice([",", ", "]).join(text for text, _ in parts) + "]"
        return (
            text,
            lambda stored: (
                type(stored) is list
                and all(judge(item) for (_, judge), item in zip(parts, stored, strict=True))
            ),
        )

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


def half_floats(rng):
    if rng.random() < 0.4:
        whole = rng.randint(-600, 3000)
        return str(whole), lambda stored: float(stored) == whole
    plain = f"{rng.uniform(-9, 9):.3f}" + rng.choice(["", "e20", "e38"])
    return plain, lambda stored: abs(float(stored) - float(plain)) <= abs(float(plain)) / 128


def clocks(rng):
    def seconds(text):
        hours, minutes, rest = text.lstrip("-").split(":")
        return (int(hours) * 3600 + int(minutes) * 60 + Fraction(rest)) * (-1 if text[0] == "-" else 1)

    text = (
        f"{rng.choice(['0', '09', '23', '-0', '-30', '999', '1000'])}:{rng.choice(['00', '59', '59', '61'])}"
    )
    text += rng.choice(["", ":07", ":07", ":59", ":59.5", ":00.123", ":00.1234"])
    cases = [(f'"{text}"', text)] * 6 + [("3600", "1:00:00"), ('"12:05 AM"', "0:05:00"), ("4000000", "")]
    sent, meant = rng.choice(cases)
    return sent, lambda stored: seconds(stored) == seconds(meant) and ":61" not in meant


SCALARS = [
    *["0", "7", "300", "-1", "1.5", "1e3", "0.1", "1e400", "true", "false", "null"],
    *map(str, [2**53 + 1, 2**63 + 1, 2**64 + 1, -(2**63) - 1]),
    *map(json.dumps, ["", "x", "é", "12", "007", "2.7", "May", "true", "NULL", "1.2.3.4", "10:00:00"]),
    *map(json.dumps, ["2026-02-30", "2026/03/04", "2026-03-04T10:00:00+02:00"]),
]


def any_json(rng, depth=3):
    kind = rng.random() if depth else 0
    if kind < 0.5:
        return rng.choice(SCALARS)
    if kind < 0.75:
        return f"[{','.join(any_json(rng, depth - 1) for _ in range(rng.randint(0, 3)))}]"
    return any_object(rng, depth)


def any_object(rng, depth=3):
    keys = rng.sample(["p", "q", "r", "x.y", "é"], k=rng.randint(0, 2))
    return "{" + ",".join(f'"{key}":{any_json(rng, depth - 1)}' for key in keys) + "}"


def same(sent, stored, *, as_paths=False):
    """Equal in kind and value. `as_paths` is for JSON, which stores only the paths that have a value."""
    if as_paths and isinstance(sent, dict):
        return same(dict(paths(sent)), dict(paths(stored)), as_paths=None)
    as_paths = as_paths is not False
    if isinstance(sent, dict) and isinstance(stored, dict):
        return sent.keys() == stored.keys() and all(same(sent[k], stored[k], as_paths=as_paths) for k in sent)
    if isinstance(sent, list) and isinstance(stored, list):
        return all(same(one, other, as_paths=as_paths) for one, other in zip(sent, stored, strict=True))
    if isinstance(sent, Bare) and isinstance(stored, Bare):
        return Fraction(sent) == Fraction(stored)
    return (sent, stored) == ({}, "{}") or (type(sent) is type(stored) and sent == stored)


def paths(value, prefix=""):
    for key, part in value.items():
        if isinstance(part, dict):
            yield from paths(part, f"{prefix}{key}.")
        elif part is not None:
            yield prefix + key, part


def dynamic(*, as_paths):
    def make(rng):
        text = any_json(rng)
        return text, lambda stored: same(parse(text), stored, as_paths=as_paths)

    return make


def documents(typed=None):
    """For JSON(t.u TYPE, SKIP s), or for plain JSON."""

    def make(rng):
        free = any_object(rng)
        text, judge = typed(rng) if typed else ("", None)
        declared = rng.choice([f'"t":{{"u":{text}}}', f'"t.u":{text},"s":1e3']) if typed else ""

        def judge_all(stored):
            rest = {key: part for key, part in stored.items() if key != "t"}
            return same(parse(free), rest, as_paths=True) and (not judge or judge(stored["t"]["u"]))

        return "{" + ",".join(filter(None, [declared, free[1:-1]])) + "}", judge_all

    return make


def alternatives(*inners):
    """A Variant may hold a value as any of its types, so no one judge fits. See `equivalent`."""
    return lambda rng: (rng.choice(inners)(rng)[0] if rng.random() < 0.7 else rng.choice(SCALARS), None)


def equivalent(checked, stored):
    """Whether ClickHouse kept the kind and the value that the check gave it, in whatever spelling."""
    if isinstance(checked, dict):
        return (checked, stored) == ({}, "{}") or (
            isinstance(stored, dict) and all(_has(stored, key, part) for key, part in checked.items())
        )
    if isinstance(checked, list):
        return (
            isinstance(stored, list) and len(checked) == len(stored) and all(map(equivalent, checked, stored))
        )
    if isinstance(checked, Bare) or isinstance(stored, Bare):
        is_float = not checked.lstrip("-").isdigit() or "e" in stored
        is_near = is_float and abs(float(checked) - float(stored)) <= abs(float(checked)) / 128
        is_exact = Fraction(checked) in (float(stored), _single(stored))
        return isinstance(stored, Bare) and (is_near or is_exact or Fraction(checked) == Fraction(stored))
    return checked == stored or any(
        holds(lambda pair, f=f: f(pair[0]) == f(pair[1]), (checked, stored)) for f in _READERS
    )


def _has(stored, key, part):
    if key == "s" or part is None or (isinstance(part, dict) and not dict(paths(part))):
        return True
    if any(
        holds(lambda name: equivalent(key, name) and equivalent(part, stored[name]), name) for name in stored
    ):
        return True
    first, dot, rest = key.partition(".")
    return bool(dot) and _has(stored, first, {rest: part})


def _minute_and_second(text):
    """The hour depends on the column's zone, which the tests of each type cover."""
    return re.fullmatch(r"(?:[-\d]{10}[ T]|-?)\d+(:\d\d:\d\d(?:\.\d*[1-9])?)\.?0*Z?", text)[1]


def _instant(text):
    return (
        datetime.fromisoformat(text).astimezone(UTC) if re.search(r"(Z|[-+]\d\d:\d\d)$", text) else object()
    )


def _single(text):
    return array("f", [float(text)])[0]


def _as_key(text):
    return _single(text) if re.fullmatch(r"-?(0|[1-9]\d*)(\.\d+)?(e.+)?", text) else object()


_READERS = [
    lambda text: text.rstrip("\0"),
    uuid.UUID,
    ipaddress.ip_address,
    _instant,
    _minute_and_second,
    _as_key,
]


POINT = sequence(floats("<d", 308), floats("<d", 308))
LINE = sequence(POINT, repeat=True)
LINES = sequence(LINE, repeat=True)
TYPES = {
    "BFloat16": half_floats,
    "Enum16('x' = 1000, 'y' = 0)": one_of(('"x"', "x"), ("0", "y"), ('"z"', "z")),
    "Time": clocks,
    "Time64(3)": clocks,
    "IntervalDay": integers(64),
    "Point": POINT,
    **dict.fromkeys(["Ring", "LineString", "MultiPoint"], LINE),
    **dict.fromkeys(["Polygon", "MultiLineString"], LINES),
    "MultiPolygon": sequence(LINES, repeat=True),
    "Geometry": alternatives(POINT, LINE, LINES),
    "QBit(Float32, 2)": sequence(floats("<f", 38), floats("<f", 38)),
    "QBit(Int8, 2)": sequence(integers(8), integers(8)),
    "Dynamic": dynamic(as_paths=False),
    "JSON": documents(),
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
_NOT_IN_JSON = ("BFloat16", "Interval", "QBit", "SimpleAggregate", "Map(UInt8", "Map(Date")
_NOT_NULLABLE = ("Nullable", "LowCardinality", "Simple", "Dynamic", "Geometry", "Variant")


def some_type(rng, depth, *, in_json=False):
    """A type that nests up to this deep, and its maker."""

    def inner(but=()):
        while (found := some_type(rng, depth - 1, in_json=in_json))[0].startswith(but):
            pass
        return found

    kinds = ["Array", "Map", "Tuple", "Named", "Nested", "Nullable", "Variant", "Variant", "JSON"]
    match rng.choice(kinds) if depth and rng.random() < 0.8 else "":
        case "Array":
            name, make = inner()
            return f"Array({name})", sequence(make, repeat=True)
        case "Map":
            key = "String" if in_json else rng.choice(KEYS)
            name, make = inner()
            return f"Map({key}, {name})", mapping(TYPES[key], make)
        case "Tuple":
            names, makers = zip(inner(), inner(), strict=True)
            return f"Tuple({', '.join(names)})", sequence(*makers)
        case "Named" | "Nested" as kind:
            (a, make_a), (b, make_b) = inner(), inner()
            make = record(a=make_a, b=make_b)
            return (
                (f"Tuple(a {a}, b {b})", make)
                if kind == "Named"
                else (f"Nested(a {a}, b {b})", sequence(make, repeat=True))
            )
        case "Nullable":
            name = rng.choice(KEYS)
            return f"Nullable({name})", or_null(TYPES[name])
        case "Variant":
            members = dict(inner(but=_NOT_NULLABLE) for _ in range(rng.randint(2, 3)))
            members |= {"String": strings} if rng.random() < 0.5 else {}
            return f"Variant({', '.join(members)})", alternatives(*members.values())
        case "JSON":
            name, make = some_type(rng, depth - 1, in_json=True)
            limit = rng.choice(["", "max_dynamic_paths=1, ", "max_dynamic_types=1, "])
            return f"JSON({limit}t.u {name}, SKIP s)", documents(make)
    name = rng.choice([name for name in TYPES if not (in_json and name.startswith(_NOT_IN_JSON))])
    return name, dynamic(as_paths=True) if in_json and name == "Dynamic" else TYPES[name]


KEYS = [
    name
    for name in TYPES
    if name.startswith(("Int", "UInt", "Date", "Time", "Dec", "Fl", "S", "Fix", "UU", "IP", "Enum16"))
    and not name.startswith(_NOT_IN_JSON)
]
