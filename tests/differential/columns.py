"""Column types: how to draw a value of each, and how to read it back with nothing hidden."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from tests.differential.values import (
    DAYS,
    LOOKALIKES,
    NULL,
    NUMBERS,
    SCALARS,
    TEXTS,
    TIMES,
    array,
    bare,
    document,
    mapping,
    strings,
)


@dataclass(frozen=True)
class ColumnType:
    sql: str
    draw: Callable
    """Takes a random generator, and returns a value that the type usually accepts."""
    shown: str = "{0}"
    """An expression of a value of this type. It adds the value's own type where that can vary."""


def _plain(sql, values, shown="{0}"):
    return ColumnType(sql, lambda rng: rng.choice(values), shown)


def _length(rng, item):
    # The sidecar reads each JSON value as if it came alone, which ClickHouse does not do within one row.
    return rng.randrange(2 if "JSON" in item.sql else 3)


def _array(item):
    return ColumnType(
        f"Array({item.sql})",
        lambda rng: array([item.draw(rng) for _ in range(_length(rng, item))]),
        f"arrayMap(x -> {item.shown.format('x')}, {{0}})",
    )


def _map(item):
    return ColumnType(
        f"Map(String, {item.sql})",
        lambda rng: mapping({key: item.draw(rng) for key in rng.sample("abc", _length(rng, item))}),
        f"mapApply((key, x) -> (key, {item.shown.format('x')}), {{0}})",
    )


def _tuple(item):
    return ColumnType(
        f"Tuple(Int32, {item.sql})",
        lambda rng: array([*bare(rng.randrange(9)), item.draw(rng)], "()"),
        f"({{0}}.1, {item.shown.format('({0}.2)')})",
    )


def _anything(rng):
    if rng.random() < 0.75:
        return rng.choice(SCALARS)
    pool = rng.choice([NUMBERS, LOOKALIKES, TIMES, DAYS, SCALARS])
    return array(rng.choices(pool, k=rng.randrange(3)))


def _document(rng, depth=1):
    def member():
        if depth and rng.random() < 0.2:
            inner = _document(rng, depth - 1)
            return rng.choice([inner, array([inner])])
        return _anything(rng)

    return document({key: member() for key in rng.sample("aab", rng.randint(1, 2))})


def _json(parameters=""):
    return ColumnType(f"JSON{parameters}", _document, "({0}, JSONAllPathsWithTypes({0}))")


def _dynamic(parameters=""):
    return ColumnType(f"Dynamic{parameters}", _anything, "({0}, dynamicType({0}))")


def _variant(types, values):
    return _plain(f"Variant({types})", [*values, NULL], "({0}, variantType({0}))")


INTEGER = _plain("Int64", [*bare(0, 1, -7, 300, 2**53 + 1), *strings("12")])
STRING = _plain("String", TEXTS + LOOKALIKES)
_SCALAR = [
    INTEGER,
    STRING,
    _plain("UInt8", [*bare(0, 1, 255, 300, "true"), NULL]),
    _plain("Float32", NUMBERS),
    _plain("Float64", NUMBERS),
    _plain("Bool", bare("true", "false", 0, 1)),
    _plain("Decimal(18, 2)", [*bare(0, 12, -7, 1.5, 1.239, "1e3"), *strings("1.50")]),
    _plain("Date", DAYS),
    _plain("DateTime", [*TIMES, *DAYS, *bare(1767323045)]),
    _plain("DateTime64(3, 'Asia/Tokyo')", [*TIMES, *DAYS, *bare(1767323045, 1767323045.5)]),
    _plain("Enum8('x' = 1, '12' = 2)", [*strings("x", "12"), *bare(1, 2)], "CAST({0}, 'Int8')"),
    _plain("FixedString(4)", strings("", "ab", "abcd")),
    _plain("IPv4", strings("1.2.3.4", "0.0.0.0")),
    _plain("Nullable(Int32)", [*bare(0, -7), NULL]),
    _plain("Nullable(String)", [*TEXTS, *LOOKALIKES, NULL, NULL]),
    _plain("LowCardinality(String)", TEXTS),
    _plain("LowCardinality(Nullable(String))", [*LOOKALIKES, NULL]),
]
_CONTAINERS = (_array, _map, _tuple)

TYPES = {
    "plain": _SCALAR + [container(item) for container in _CONTAINERS for item in _SCALAR[::3]],
    "json": [
        *(_json(p) for p in ("", "(max_dynamic_paths=1)", "(max_dynamic_types=1)", "(b String, SKIP a.b)")),
        *(container(_json()) for container in _CONTAINERS),
    ],
    "dynamic": [_dynamic(), _dynamic("(max_types=1)"), *(c(_dynamic()) for c in _CONTAINERS)],
    "variant": [
        _variant("Int64, String", LOOKALIKES + bare(1, -7)),
        _variant("DateTime, Float64, String", SCALARS),
        _variant("Array(UInt8), Bool, String, UInt64", [*SCALARS, array([]), array(bare(1, 2))]),
        _array(_variant("DateTime, Int64, String", TIMES + LOOKALIKES + bare(12))),
    ],
}
"""By the feature that turns them on."""

_RETYPINGS = {
    "Int64": ["UInt8", "String", "Float64", "Nullable(Int32)"],
    "UInt8": ["Int64"],
    "Float32": ["Float64"],
    "Float64": ["Float32", "Int64", "Decimal(18, 2)"],
    "Decimal(18, 2)": ["Decimal(18, 4)"],
    "String": ["Int64", "LowCardinality(String)", "Nullable(String)"],
    "Date": ["DateTime"],
    "DateTime": ["Date", "DateTime64(3, 'Asia/Tokyo')"],
    "Enum8('x' = 1, '12' = 2)": ["Enum8('x' = 1, '12' = 2, 'y' = 3)"],
    "Array(Int64)": ["Array(Float32)"],
}
_WIDENED = ("UInt8", "Float32", "Decimal(18, 2)", "Date", "DateTime")
"""A row from about the time of a change may keep what these would have cut off, such as a third decimal."""
RETYPABLE = [kind for kind in TYPES["plain"] if kind.sql in _RETYPINGS]

_BY_BLOCK = ["rowNumberInBlock()", "blockSize()", "rowNumberInAllBlocks()"]
_CLOCKS = [
    ("DateTime64(3)", "DEFAULT now64()"),
    ("DateTime64(6, 'Asia/Tokyo')", "MATERIALIZED now64(6)"),
    ("Nullable(DateTime64(6))", "DEFAULT now64(6) + INTERVAL 1 DAY"),
]


@dataclass(frozen=True)
class Field:
    """A column of the table that requests write to."""

    name: str
    type: ColumnType
    default: str = ""
    """Its DEFAULT or MATERIALIZED clause."""

    @property
    def declaration(self):
        return f"`{self.name}` {self.type.sql} {self.default}".strip()

    @property
    def infers_types(self):
        """Whether ClickHouse may read its value in the light of the rows before it."""
        return self.name == "raw" or "JSON" in self.type.sql or "Dynamic" in self.type.sql

    @property
    def writable(self):
        return not self.default.startswith("MATERIALIZED")


NUMBER = Field("n", _plain("UInt64", []))
"""Numbers the rows in the order in which they are sent."""
KEY = Field("k", _plain("UInt8", bare(0, 1, 2)))
NESTED = (Field("nest.a", _array(INTEGER)), Field("nest.b", _array(STRING)))
"""What `nest Nested(a Int64, b String)` declares: two arrays that must be equally long."""
ZONED = (Field("local", _plain("DateTime", TIMES)), Field("hour", INTEGER, "DEFAULT toHour(`local`)"))
"""Columns whose values depend on a request's `session_timezone`."""


def retypings(old):
    """The types that a column may be changed to."""
    known = {kind.sql: kind for kind in TYPES["plain"]}
    options = (known.get(sql) or replace(old, sql=sql) for sql in _RETYPINGS.get(old.sql, ()))
    coarse = f"CAST({{0}}, '{old.sql}')"
    return [replace(new, shown=coarse) if old.sql in _WIDENED else new for new in options]


def draw_fields(rng, likely=()):
    """Half of the plain columns have one of the `likely` types, if any are given."""
    fields = [NUMBER, KEY]
    for number in range(rng.randint(1, 4)):
        family = next((name for name in ("json", "dynamic", "variant") if rng.uses(name, 0.06)), "plain")
        kind = rng.choice(likely if likely and family == "plain" and rng.random() < 0.5 else TYPES[family])
        default = ""
        if kind in (INTEGER, STRING):
            default = rng.choice(["", "DEFAULT n + 5", "DEFAULT 7"])
        elif kind in _SCALAR and rng.random() < 0.3:
            default = f"DEFAULT {kind.draw(rng).sql}".removesuffix("DEFAULT NULL")
        fields.append(Field(f"c{number}", kind, default))
    if rng.uses("failing_defaults", 0.05):
        # Once a row leaves it out, ClickHouse computes it for the whole block, where `k` may be 0.
        fields.append(Field("d", INTEGER, "DEFAULT intDiv(100, k)"))
    if rng.random() < 0.3:
        fields.append(Field("m", STRING, f"MATERIALIZED toString((n, {rng.choice(fields).name}))"))
    if rng.uses("block_defaults", 0.05):
        fields.append(Field("b", INTEGER, f"MATERIALIZED {rng.choice(_BY_BLOCK)}"))
    if rng.uses("json", 0.1) and rng.random() < 0.4:
        # A string becomes JSON inside the server, after the rows have been parsed.
        text = ColumnType("String", lambda rng: strings(_document(rng).json)[0])
        parsed = rng.choice([(_json(), "raw"), (_dynamic(), "JSONExtract(raw, 'a', 'Dynamic')")])
        fields += Field("raw", text, "DEFAULT '{}'"), Field("parsed", parsed[0], f"MATERIALIZED {parsed[1]}")
    if rng.uses("uneven_nested", 0) or rng.random() < 0.15:
        fields += NESTED
    if rng.uses("time_zones", 0.05):
        fields += ZONED
    if rng.uses("clock", 0.15):
        kind, default = rng.choice(_CLOCKS)
        # The two runs differ in their times, but must agree on which rows are later than which.
        fields.append(Field("at", _plain(kind, [*TIMES, NULL], "dense_rank() OVER (ORDER BY {0})"), default))
    return tuple(fields)
