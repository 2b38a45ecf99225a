"""Bodies in binary formats are merged, counted and searched for bad rows as text is."""

import asyncio
import base64
import json
import struct
from urllib.parse import urlsplit

import clickhouse_connect
import pandas
import pyarrow
import pyarrow.parquet
import pytest

from sidecar.clickhouse.client import Client
from sidecar.delivery import binary
from sidecar.formats.binary import BINARY
from sidecar.testing import eventually, own_engine
from tests.api.protocol.support import fate, send
from tests.delivery.support import (
    CHECKED,
    NO_RETRY,
    UNCHECKED_VIEWS,
    ParkAtOnce,
    drained,
    numbers_in,
    order,
    parquet,
    replay,
    returned,
    stuck,
    tokens_sent,
    without,
)
from tests.servers import needs_json

FORMATS = ["RowBinary", "RowBinaryWithNames", "RowBinaryWithNamesAndTypes", "RowBinaryWithDefaults"]
FORMATS += ["Arrow", "ArrowStream", "Parquet", "Native"]
HELD = {"batch": {"max_wait": "1h"}}

AWKWARD = {
    "Float64": ["nan", "-0.0", "reinterpretAsFloat64(toUInt64(1))", "-inf", "0.1 + 0.2"],
    "Float32": ["-nan", "1 / 3"],
    "String": ["unhex('ff00c3280a5c22')"],
    "FixedString(3)": ["unhex('ff')"],
    "UInt256": [f"'{2**256 - 1}'"],
    "Int256": [f"'{-(2**255)}'"],
    "Decimal(76, 40)": ["'0.1234567890123456789012345678901234567891'"],
    "DateTime('Europe/Berlin')": ["1729989000", "1729992600"],
    "DateTime64(9, 'Europe/Berlin')": ["'1729989000.123456789'", "'1729992600.123456789'"],
    "LowCardinality(Nullable(String))": ["NULL", "''"],
    "Map(String, Tuple(a Int8, b Array(Nullable(Float64))))": ["map('k', (1, [nan, NULL]))"],
    "Tuple(a Tuple(b Int8, c Tuple(d String)), e Variant(String, UInt8))": ["((1, tuple('d')), 'v')"],
    "Enum8('it''s' = 1)": ["1"],
    "JSON": ["""'{"a":1,"b":{"c":[1.5],"d":"x"}}'"""],
}


async def written(sidecar, database, select, format):
    """ClickHouse writes the body."""
    reply = await send(sidecar, body=f"{select} FORMAT {format}".encode(), url=database.url)
    assert reply.status == 200, reply.body
    return reply.body


async def checked_rows(sidecar, database, format, numbers, bad=()):
    """For a table of `CHECKED`."""
    if format == "RowBinaryWithDefaults":
        return b"".join(struct.pack("<BQ", 0, n) + (b"\0\0" if n in bad else b"\1") for n in numbers)
    select = f"SELECT toUInt64(arrayJoin({list(numbers)})) AS n, toUInt8(NOT has({[-1, *bad]}, n)) AS ok"
    return await written(sidecar, database, select, format)


async def insert(sidecar, format, body, table="t", **options):
    reply = await send(sidecar, f"INSERT INTO {table} FORMAT {format}", body, **options)
    assert fate(reply) == "buffered"
    return int(json.loads(reply.headers["X-ClickHouse-Summary"])["written_rows"])


async def delivered(sidecar):
    await order(sidecar, "flush", table="t")
    await drained(sidecar, "t")


@pytest.mark.parametrize("format", FORMATS)
async def test_forty_requests(start_sidecar, database, format):
    """They share an insert in their order, count as their rows, and one bad row is one readable letter."""
    await database.create("t", CHECKED)
    sidecar = await start_sidecar(**HELD)
    for first in range(0, 400, 10):
        body = await checked_rows(sidecar, database, format, range(first, first + 10), bad=[234])
        assert await insert(sidecar, format, body) == 10
    await eventually(lambda: sidecar.field("t", "backlog_rows"), 400)
    await delivered(sidecar)
    assert await database.parts_written("t") == 1
    assert [row["n"] for row in await database.query("SELECT n FROM t")] == without(range(400), {234})
    (letter,) = await sidecar.dead_letters()
    assert (letter["payload"], letter["rows"], letter["code"]) == ('{"n":234,"ok":0}\n', 1, 469)
    names = ["accepted", "delivered", "dead_lettered"]
    assert [await sidecar.metric(f"sidecar_rows_{name}_total") for name in names] == [400, 399, 1]


@pytest.mark.parametrize("format", ["Parquet", "ArrowStream"])
async def test_a_broken_body_is_alone(start_sidecar, database, format):
    """Two cut bodies that would make whole rows together are each a letter, and their neighbours land."""
    await database.create("t", CHECKED)
    sidecar = await start_sidecar(**HELD)
    bodies = [await checked_rows(sidecar, database, format, [2 * n, 2 * n + 1]) for n in range(5)]
    cut = len(bodies[2]) * 3 // 4
    halves = [bodies[2][:cut], bodies[2][cut:]]
    for body in [*bodies[:2], *halves, *bodies[3:]]:
        await insert(sidecar, format, body)
    await delivered(sidecar)
    assert await database.column("t") == [0, 1, 2, 3, 6, 7, 8, 9]
    assert await database.parts_written("t") == 2
    letters = await sidecar.dead_letters()
    assert [base64.b64decode(x.get("payload_base64", "")) or x["payload"].encode() for x in letters] == halves


def bodies_read(proxy):
    """For each query in which ClickHouse has read bodies, how many."""
    counts = (sent.text.count(b"unhex(") for sent in proxy.requests)
    return [count for count in counts if count]


async def test_bodies_share_a_query(start_sidecar, database, proxy):
    """Their rows keep their order, also around a body that has none."""
    await database.create("t")
    sidecar = await start_sidecar(clickhouse={"url": proxy.url}, **HELD)
    for first in range(0, 1800, 30):
        await insert(sidecar, "Parquet", parquet(n=range(first, first + 30)))
    await insert(sidecar, "Parquet", parquet(n=pyarrow.array([], "int64")))
    await insert(sidecar, "Parquet", parquet(n=range(1800, 4000)))
    await delivered(sidecar)
    assert [row["n"] for row in await database.query("SELECT n FROM t")] == list(range(4000))
    assert (bodies_read(proxy)[:2], await database.parts_written("t")) == ([50, 12], 1)
    if await database.is_at_least("26.1"):  # older servers fail that query for the empty body
        assert len(bodies_read(proxy)) == 2


@pytest.mark.parametrize(("format", "rows"), [("Parquet", 1_500_000), ("Parquet", 10_001), ("ORC", 10_001)])
async def test_a_good_batch_goes_as_it_is(start_sidecar, database, proxy, format, rows):
    """However few bytes it has."""
    await database.create("t")
    sidecar = await start_sidecar(clickhouse={"url": proxy.url}, **HELD)
    for n in range(2):
        select = f"SELECT toUInt64({n}) AS n FROM numbers({rows})"
        await insert(sidecar, format, await written(sidecar, database, select, format))
    await delivered(sidecar)
    assert (bodies_read(proxy), await database.count("t")) == ([], 2 * rows)


@pytest.mark.parametrize("format", FORMATS[:4])
async def test_row_binary_is_walked(start_sidecar, database, proxy, format):
    """A cut body gets ClickHouse's own error at once, and the others need no query to share an insert."""
    await database.create("t", CHECKED)
    sidecar = await start_sidecar(clickhouse={"url": proxy.url}, **HELD)
    bodies = [await checked_rows(sidecar, database, format, [2 * n, 2 * n + 1]) for n in range(5)]
    await asyncio.gather(*(insert(sidecar, format, body) for body in bodies[1:]))
    await delivered(sidecar)
    reply = await send(sidecar, f"INSERT INTO t FORMAT {format}", bodies[0][:-3])
    assert (reply.status != 200, "X-Sidecar-Buffered" in reply.headers) == (True, False)
    assert await database.column("t") == list(range(2, 10))
    assert (bodies_read(proxy), await database.parts_written("t")) == ([], 1)


async def test_row_binary_for_columns_not_seen_yet(start_sidecar, database):
    """A body that does not fit the columns last seen is not taken for a cut one."""
    await database.create("t")
    sidecar = await start_sidecar()
    await insert(sidecar, "RowBinary", struct.pack("<Q", 0), wait_for_async_insert=1)
    await database.query("ALTER TABLE t ADD COLUMN x UInt8")
    assert await insert(sidecar, "RowBinary", struct.pack("<QB", 1, 7), wait_for_async_insert=1) == 1
    assert await database.column("t", "(n, x)") == [[0, 0], [1, 7]]


async def test_row_binary_that_fits_both_versions(start_sidecar, database):
    """Two old rows are as long as a new one. No two requests become one row, nor one request two."""
    await database.create("t")
    sidecar = await start_sidecar(**HELD)
    await insert(sidecar, "RowBinary", struct.pack("<Q", 0))
    await asyncio.gather(*(insert(sidecar, "RowBinary", struct.pack("<Q", n)) for n in (1, 2, 3)))
    await database.query("ALTER TABLE t ADD COLUMN x UInt64")
    await insert(sidecar, "RowBinary", struct.pack("<QQ", 4, 77))
    await delivered(sidecar)
    letters = b"".join(letter["payload"].encode() for letter in await sidecar.dead_letters())
    landed = await database.column("t", "(n, x)")
    assert landed[:4] == [[0, 0], [1, 0], [2, 0], [3, 0]]
    # Which of these it is depends on whether the sidecar had looked at the table again.
    assert (landed[4:], letters) in [([], struct.pack("<QQ", 4, 77)), ([[4, 77]], b"")]


@pytest.mark.parametrize("format", ["RowBinary", "RowBinaryWithDefaults"])
async def test_a_change_between_the_look_and_the_insert(start_sidecar, database, monkeypatch, format):
    """Joined rows are not read as half as many wider ones."""
    await database.create("t")
    sidecar, send_insert = await start_sidecar(**HELD), Client.insert
    for n in range(2):
        await insert(sidecar, format, b"\0" * (format != "RowBinary") + struct.pack("<Q", n))

    async def change_first(client, *arguments):
        await database.query("ALTER TABLE t ADD COLUMN IF NOT EXISTS x UInt64")
        await send_insert(client, *arguments)

    monkeypatch.setattr(Client, "insert", change_first)
    await delivered(sidecar)
    assert await database.column("t", "(n, x)") == [[0, 0], [1, 0]]


async def test_parked_row_binary_returns_together(start_sidecar, database):
    await database.create("t", "n UInt64, s String")
    await database.break_table("t")
    sidecar = await start_sidecar(with_plugins={"park": ParkAtOnce})
    await insert(sidecar, "RowBinary", b"".join(struct.pack("<Q", n) + b"\1\xff" for n in range(50)))
    await eventually(lambda: sidecar.field("t", "dead_letters"), 50)
    await database.heal("t")
    await returned(sidecar, "t")
    assert (await database.column("t"), await database.parts_written("t")) == (list(range(50)), 1)


async def test_shapes_in_turn(start_sidecar, database):
    """Formats that alternate get an insert each."""
    await database.create("t", CHECKED)
    sidecar = await start_sidecar(**HELD)
    for n in range(12):
        format = ["RowBinary", "Avro", "ORC"][n % 3]
        await insert(sidecar, format, await checked_rows(sidecar, database, format, [2 * n, 2 * n + 1]))
    await delivered(sidecar)
    assert (await database.column("t"), await database.parts_written("t")) == (list(range(24)), 3)
    assert await sidecar.metric("sidecar_rows_accepted_total") == 24


@pytest.mark.parametrize("format", ["RowBinary", "Native"])
@pytest.mark.min_clickhouse("25.3", "the JSON type")
async def test_exact_values(start_sidecar, database, format):
    """Merged rows, and a letter that is replayed, store the bytes that a direct insert does."""
    values = [(kind, value) for kind, some in AWKWARD.items() for value in some]
    columns = "n UInt64, " + ", ".join(f"`c {i}` {kind}" for i, (kind, _) in enumerate(values))
    casts = ", ".join(f"CAST({value}, $${kind}$$) AS `c {i}`" for i, (kind, value) in enumerate(values))
    await database.create("direct", columns)
    await database.create("t", f"{columns}, CONSTRAINT not_one CHECK n != 1")
    sidecar = await start_sidecar(**HELD)
    for first in (0, 2):
        body = await written(
            sidecar, database, f"SELECT number AS n, {casts} FROM numbers({first}, 2)", format
        )
        await insert(sidecar, format, body)
        await send(sidecar, f"INSERT INTO direct FORMAT {format}", body, url=database.url)
    await delivered(sidecar)
    (letter,) = await sidecar.dead_letters()
    if await database.is_at_least("26.1"):  # an older server cannot read all of them back, so it stays binary
        assert json.loads(letter["payload"])["c 9"] == 2**256 - 1
    await database.query("ALTER TABLE t DROP CONSTRAINT not_one")
    await replay(sidecar, "t")
    exact = f"hex(formatRow('RowBinary', * EXCEPT `c {len(values) - 1}`)) || toString(`c {len(values) - 1}`)"
    assert await database.column("t", exact) == await database.column("direct", exact)
    assert await database.count("t") == 4


@needs_json
@pytest.mark.min_clickhouse("25.3", "the Dynamic type")
async def test_what_json_cannot_hold(start_sidecar, database):
    """A row that would change as JSON, here the type of a Dynamic value, is a letter of one binary row."""
    await database.create("t", "n UInt64, d Dynamic, CONSTRAINT not_one CHECK n != 1")
    sidecar = await start_sidecar()
    select = "SELECT number AS n, 5::UInt8::Dynamic AS d FROM numbers(3)"
    await insert(sidecar, "Native", await written(sidecar, database, select, "Native"))
    await drained(sidecar, "t")
    assert [(x["format"], x["rows"]) for x in await sidecar.dead_letters()] == [
        ("RowBinaryWithNamesAndTypes", 1)
    ]
    await database.query("ALTER TABLE t DROP CONSTRAINT not_one")
    await replay(sidecar, "t")
    assert await database.column("t", "dynamicType(d)") == ["UInt8"] * 3


async def test_defaults(start_sidecar, database):
    """Values that a body leaves out get their defaults, in the table and in a letter."""
    columns = "n UInt64, s String DEFAULT concat('row ', toString(n)), m UInt64 MATERIALIZED n + 1"
    await database.create("t", f"{columns}, z UInt64 DEFAULT m * 2, CONSTRAINT not_one CHECK n != 1")
    sidecar = await start_sidecar(**HELD)
    for n in (0, 1):
        await insert(sidecar, "RowBinaryWithDefaults", struct.pack("<BQB", 0, n, 1), table="t (n, s)")
    await insert(sidecar, "Parquet", parquet(n=[2, 3], s=[None, "given"], z=[7, 7]))
    await insert(sidecar, "Parquet", parquet(n=[4], z=[7]))
    await insert(sidecar, "Parquet", parquet(n=[5]))  # its default needs a column that is not sent
    await delivered(sidecar)
    assert [x["payload"] for x in await sidecar.dead_letters()] == ['{"n":1,"s":"row 1"}\n']
    expected = [[0, "row 0", 2], [2, "row 2", 7], [3, "given", 7], [4, "row 4", 7], [5, "row 5", 12]]
    assert await database.column("t", "(n, s, z)") == expected
    assert await database.parts_written("t") == 3


async def test_text_that_is_no_value(start_sidecar, database):
    """Text that ClickHouse cannot cast to its column costs its own row, and a NULL beside it is a default."""
    await database.create("t", "n UInt64, x UInt8 DEFAULT 9, e Nullable(Enum8('a' = 1))")
    sidecar = await start_sidecar()
    body = parquet(n=[0, 1, 2, 3, 4], x=["1", "one", None, "", "5"], e=["a", "a", None, "a", "b"])
    assert await insert(sidecar, "Parquet", body, wait_for_async_insert=1) == 2
    assert await database.column("t", "(n, x, e)") == [[0, 1, "a"], [2, 9, None]]
    letters = [json.loads(letter["payload"]) for letter in await sidecar.dead_letters()]
    assert [list(letter.values()) for letter in letters] == [[1, "one", "a"], [3, "", "a"], [4, "5", "b"]]


@needs_json
@pytest.mark.min_clickhouse("25.3", "the Variant type")
async def test_a_type_that_cannot_be_cast(start_sidecar, database):
    """No row of the body can be read, so it is kept whole, and its neighbour lands."""
    await database.create("t", "n UInt64, v Variant(DateTime, String)")
    sidecar = await start_sidecar()
    await insert(sidecar, "Parquet", parquet(n=[0, 1], v=[1.5, None]))
    await insert(sidecar, "Parquet", parquet(n=[2], v=["a"]))
    await drained(sidecar, "t")
    assert await database.column("t") == [2]
    assert [(letter["code"], letter["rows"]) for letter in await sidecar.dead_letters()] == [(70, 2)]


async def test_clickhouse_connect(start_sidecar, database):
    """One bad value in a frame of 50,000 rows costs that row, whichever way the client sends it."""
    await database.create("t", "n UInt64, s String, CONSTRAINT sane CHECK n % 50000 != 31337")
    sidecar = await start_sidecar()

    def work():
        port, frame = urlsplit(sidecar.url).port, pandas.DataFrame({"n": range(50_000), "s": "x" * 60})
        with clickhouse_connect.get_client(host="127.0.0.1", port=port, database=database.name) as client:
            return [
                client.insert_df("t", frame),
                client.insert_arrow("t", pyarrow.Table.from_pandas(frame.assign(n=frame.n + 50_000))),
                client.insert("t", [[131_336, "a"], [131_337, "b"]]),
            ]

    assert [summary.written_rows for summary in await asyncio.to_thread(work)] == [50_000, 50_000, 2]
    await drained(sidecar, "t")
    assert await database.query("SELECT count() AS a, uniqExact(n) AS b FROM t") == [
        {"a": 99_999, "b": 99_999}
    ]
    letters = await sidecar.dead_letters()
    assert numbers_in(letters) == [31_337, 81_337, 131_337]


@pytest.mark.parametrize(
    ("format", "is_counted"), [("Native", True), ("RowBinary", True), ("Avro", True), ("Avro", False)]
)
async def test_a_waiting_client(start_sidecar, database, monkeypatch, format, is_counted):
    """It hears how many of its rows landed, even if they could not be counted when they came."""
    if not is_counted:
        monkeypatch.setitem(BINARY, format, lambda body: 0)
    await database.create("t", CHECKED)
    sidecar = await start_sidecar()
    for bad in (0, 13):
        body = await checked_rows(sidecar, database, format, range(bad // 10 * 10, bad // 10 * 10 + 5), [bad])
        assert await insert(sidecar, format, body, wait_for_async_insert=1) == 4


async def test_own_token(start_sidecar, database):
    """A request with the client's token is merged with none, and sending it again repeats no row."""
    await database.create("t", CHECKED)
    sidecar = await start_sidecar(**HELD)
    for token, numbers in [("a", [0, 1]), ("a", [0, 1]), ("b", [2, 3, 4]), ("b", [2, 3, 4])]:
        body = await checked_rows(sidecar, database, "RowBinary", numbers, bad=[3])
        await insert(sidecar, "RowBinary", body, insert_deduplication_token=token)
    await delivered(sidecar)
    assert await database.column("t") == [0, 1, 2, 4]


async def test_a_lost_reply(start_sidecar, database, proxy):
    """Merged bodies are sent again under their token, though a default gives other rows at each reading."""
    await database.create("t", "n UInt64, id UUID DEFAULT generateUUIDv4()")
    sidecar = await start_sidecar(clickhouse={"url": proxy.url}, **HELD)
    for n in range(3):
        await insert(sidecar, "Parquet", parquet(n=[n]))
    proxy.lose_replies()
    await delivered(sidecar)
    first, second = tokens_sent(proxy)
    assert (first, await database.column("t")) == (second, [0, 1, 2])


async def test_an_intent_from_before_merging(start_sidecar, database, proxy, monkeypatch):
    """A body that is in doubt by itself keeps its token, and only those behind it are merged."""
    await database.create("t")
    sidecar = await start_sidecar(
        clickhouse={"url": proxy.url}, backoff=NO_RETRY, batch={"max_rows": 3, "max_wait": "1h"}
    )
    proxy.lose_replies()
    with monkeypatch.context() as patch:
        patch.setattr(binary, "MAX_MERGED_BODY", 0)
        for n in range(3):
            await insert(sidecar, "Parquet", parquet(n=[n]))
        await stuck(sidecar, "t")
    await sidecar.restart(backoff={"initial": "20ms"})
    await delivered(sidecar)
    first, again, _ = tokens_sent(proxy)
    assert (first, await database.column("t")) == (again, [0, 1, 2])


async def test_parking_rows_in_doubt(start_sidecar, database):
    """Merged rows that a view refused are parked under their token, and return without a repeat."""
    await database.create("t")
    await database.break_table("t", "view")
    batch = {"max_rows": 3, "max_wait": "1h"}
    sidecar = await start_sidecar(with_plugins={"park": ParkAtOnce}, batch=batch, tables=UNCHECKED_VIEWS)
    for n in range(3):
        await insert(sidecar, "Parquet", parquet(n=[n]))
    await eventually(lambda: sidecar.field("t", "dead_letters"), 3)
    assert [(letter["rows"], letter["in_doubt"]) for letter in await sidecar.dead_letters()] == [(3, True)]
    await database.heal("t")
    await returned(sidecar, "t")
    assert await database.column("t") == [0, 1, 2]


async def test_a_row_that_fails_an_expression(start_sidecar, database):
    """It is found although its error code could as well be the table's."""
    await database.create("t", "n UInt64, m UInt8 MATERIALIZED throwIf(n = 2)")
    sidecar = await start_sidecar()
    await insert(sidecar, "Parquet", parquet(n=range(5)))
    await drained(sidecar, "t")
    assert (await database.column("t"), numbers_in(await sidecar.dead_letters())) == ([0, 1, 3, 4], [2])


async def test_a_changed_table(start_sidecar, database):
    """Held RowBinary is read by the columns that it was sent for, and is still merged."""
    await database.create("t", "n UInt32, x UInt32")
    sidecar = await start_sidecar(**HELD)
    catalog = sidecar.app.context.catalog
    for n in range(3):
        await insert(sidecar, "RowBinary", struct.pack("<II", n, 7))
    await catalog.refresh(key := next(iter(sidecar.app.context.namespace.lanes)), at_once=True)
    await database.query("ALTER TABLE t MODIFY COLUMN x Float32, ADD COLUMN a UInt8 FIRST")
    await catalog.refresh(key, at_once=True)
    for n in range(3, 6):
        await insert(sidecar, "RowBinary", struct.pack("<BIf", 1, n, 0.5))
    await delivered(sidecar)
    assert await database.column("t", "(a, n, x)") == [[n // 3, n, [7, 0.5][n // 3]] for n in range(6)]
    assert await database.parts_written("t") == 2 + 1  # the ALTER takes a number too


async def test_too_many_partitions(start_sidecar, database):
    """One body that ClickHouse finds too big is split like any batch."""
    await database.create("t", clauses="PARTITION BY n ORDER BY n")
    sidecar = await start_sidecar(clickhouse={"settings": {"max_partitions_per_insert_block": 2}})
    await insert(sidecar, "Parquet", parquet(n=range(6)))
    await drained(sidecar, "t")
    assert await database.column("t") == list(range(6))


async def test_without_the_grant(start_sidecar, tmp_path):
    """A login that may not use table functions delivers each body by itself. RowBinary needs none."""
    async with own_engine(tmp_path, "d") as (engine, database):
        await database.create("t", CHECKED)
        await engine.regrant("GRANT SELECT, INSERT ON d.*")
        sidecar = await start_sidecar(clickhouse={"url": engine.url, "database": "d"}, **HELD)
        for n in range(3):
            await insert(sidecar, "Parquet", parquet(n=[2 * n, 2 * n + 1], ok=[1, int(n != 1)]))
        body = await checked_rows(sidecar, database, "RowBinaryWithDefaults", [6, 7, 8], bad=[7])
        await insert(sidecar, "RowBinaryWithDefaults", body)
        await delivered(sidecar)
        assert await database.column("t") == [0, 1, 4, 5, 6, 8]
        assert [letter["rows"] for letter in await sidecar.dead_letters()] == [2, 1]
        await sidecar.stop()
