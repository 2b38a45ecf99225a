"""Any mix of requests fills a table through the sidecar as it does sent directly."""

import csv
import io
import json
import random

import pytest

from sidecar.sql import quote_string
from sidecar.testing import eventually
from tests.api.protocol.support import ENCODERS, fate, in_blocks, in_pieces, send

COLUMNS = "n UInt64, s String DEFAULT 'none', a Array(String), at DateTime('UTC') DEFAULT 0"
TEXTS = [
    "",
    "n",
    "s",
    "a,b",
    'say "hi"',
    "it's",
    "line\nbreak",
    "tab\t",
    "back\\",
    "é😀",
    "/*",
    "['",
    ");",
    "{",
]
SETTINGS = [
    {},
    {},
    {"async_insert": 0, "wait_end_of_query": 1},
    {"input_format_defaults_for_omitted_fields": 0},
    {"input_format_csv_empty_as_default": 0},
    {"insert_deduplicate": 0},
    {"session_timezone": "Asia/Tokyo"},
    {"input_format_with_names_use_header": 0},
    {"no_such_setting": 1},
]
UNFINISHED = {
    "JSONEachRow": b'{"n":1,"s":"',
    "JSONCompactEachRow": b"[1,",
    "Values": b"(1,'",
    "TSV": b"1\t\\",
}


def literal(value):
    if isinstance(value, list):
        return f"[{','.join(map(literal, value))}]"
    return quote_string(value) if isinstance(value, str) else str(value)


def encode(form, names, rows, style):
    """`style` picks among the ways in which a format may part and end its rows."""
    family, header = form.removesuffix("WithNames"), [names] if form.endswith("WithNames") else []
    if family == "JSONEachRow":
        return ["\n", ",", " "][style].join(json.dumps(dict(zip(names, row, strict=True))) for row in rows)
    if family == "JSONCompactEachRow":
        return "\n".join(map(json.dumps, header + rows))
    if family == "Values":
        return ",".join(f"({','.join(map(literal, row))})" for row in rows) + ["", ";", "\n"][style]
    if family == "CSV":
        out = io.StringIO()
        cells = ([literal(v) if isinstance(v, list) else v for v in row] for row in header + rows)
        csv.writer(out, lineterminator="\n", quoting=csv.QUOTE_NONNUMERIC).writerows(cells)
        return out.getvalue()[: None if style else -1]
    escapes = str.maketrans({"\\": "\\\\", "\n": "\\n", "\t": "\\t"})
    lines = (
        "\t".join(v.translate(escapes) if isinstance(v, str) else literal(v) for v in r)
        for r in header + rows
    )
    return "\n".join(lines) + "\n" * bool(style)


async def body_of(sidecar, database, form, names, rows, style):
    if form not in ("Native", "RowBinary", "Parquet", "JSON"):
        return encode(form, names, rows, style).encode()
    types = {"n": "UInt64", "s": "String", "a": "Array(String)", "at": "DateTime"}
    structure = quote_string(", ".join(f"{name} {types[name]}" for name in names))
    values = ",".join(f"({','.join(map(literal, row))})" for row in rows)
    query = f"SELECT * FROM values({structure}, {values}) FORMAT {form}"
    return (await send(sidecar, "", query.encode(), url=database.url)).body


def wrap(rng, statement, body):
    """The same request, put in one of the ways in which clients put it."""
    query, options = statement, {"headers": {}, "query_id": rng.random()}
    if rng.random() < 0.4:
        query, body = "", statement.encode() + b"\n" + body
    if rng.random() < 0.15:
        body, options["decompress"] = in_blocks(body), 1
    if rng.random() < 0.3:
        options["headers"]["Content-Encoding"] = encoding = rng.choice(list(ENCODERS))
        body = ENCODERS[encoding](body)
    return query, in_pieces(body, 17) if rng.random() < 0.2 else body, options


@pytest.mark.parametrize("seed", range(2))
async def test_the_table_ends_up_the_same(start_sidecar, database, seed):
    """The same replies too; except that a bad row is dead-lettered, and its neighbours land."""
    for table in ("t", "direct"):
        await database.create(table, COLUMNS)
    sidecar, rng = await start_sidecar(), random.Random(seed)
    await sidecar.reload(batch={"max_wait": "10m"})
    text = ["JSONEachRow", "JSONCompactEachRow", "CSV", "TSV", "Values"]
    forms = [
        *text,
        *text,
        *(f"{form}WithNames" for form in text[1:4]),
        "Native",
        "RowBinary",
        "Parquet",
        "JSON",
    ]
    lists = [["n", "s", "a", "at"], ["n", "s", "a", "at"], ["s", "n"]]
    shapes = [(form, rng.choice(lists), rng.choice(SETTINGS)) for form in forms]
    fates, bad_rows = [], 0

    for number in range(70):
        form, names, settings = rng.choice(shapes)
        values = (
            {
                "n": 10 * number + i,
                "s": rng.choice(TEXTS),
                "a": rng.sample(TEXTS, i),
                "at": "2026-01-02 03:04:05",
            }
            for i in range(rng.randint(1, 3))
        )
        rows, style, roll = [[row[name] for name in names] for row in values], rng.randrange(3), rng.random()
        ours = theirs = await body_of(sidecar, database, form, names, rows, style)
        spoiled = roll < 0.15 and form.removesuffix("WithNames") in text
        if spoiled:
            rows.insert(
                rng.randint(0, len(rows)), [{"n": "bad", "a": [], "at": 0}.get(n, "x") for n in names]
            )
            ours = encode(form, names, rows, style).encode()
        elif roll < 0.25 and form in UNFINISHED:
            ours = theirs = ours.rstrip(b";\n") + b"\n" + UNFINISHED[form]
        elif roll < 0.4:
            settings = settings | {
                "insert_deduplication_token": rng.choice("ab") + str((form, names, settings))
            }

        heard, way = [], rng.random()
        for table, url, body in (("t", sidecar.url, ours), ("direct", database.url, theirs)):
            statement = f"INSERT INTO {table} {'(s, n)' if len(names) == 2 else ''} FORMAT {form}"
            query, data, options = wrap(random.Random(way), statement, body)
            heard.append(fate(await send(sidecar, query, data, url=url, **settings, **options)))
        assert heard[0] == heard[1] or heard == ["buffered", "passed"], (statement, settings, ours)
        fates.append(heard[0])
        bad_rows += spoiled and heard[0] == "buffered"

    await sidecar.reload(batch={"max_wait": "20ms"})
    await eventually(lambda: sidecar.field("t", "backlog_rows"), 0)
    everything = "toString((n, s, a, at))"
    assert await database.column("t", everything) == await database.column("direct", everything)
    assert await sidecar.metric("sidecar_rows_dead_lettered_total") == bad_rows > 0
    assert 35 < fates.count("buffered") < len(fates)
