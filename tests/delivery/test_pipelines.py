"""Merged rows reach views, shards and JSON columns as they would have directly, or the table is named."""

import json

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from sidecar.check import check
from sidecar.clickhouse import describe
from sidecar.clickhouse.client import Client
from sidecar.testing import eventually
from sidecar.testing.engines import has_been_up
from sidecar.testing.proxy import Proxy
from tests.api.protocol.support import fate, send
from tests.delivery.support import (
    ParkAtOnce,
    drained,
    key_of,
    lines,
    numbers_in,
    order,
    reasons_of,
    replay,
    store,
    stuck,
    without,
)
from tests.delivery.test_binary import written
from tests.servers import Login, needs_json, own_engine, running, users

WINDOW = "SETTINGS non_replicated_deduplication_window = 1000"


async def merged(sidecar, bodies, statement="INSERT INTO t FORMAT JSONEachRow"):
    """Sends each body as a request of its own, and has them all delivered as one batch."""
    await order(sidecar, "pause", table="t")
    for body in bodies:
        assert fate(await send(sidecar, statement, body.encode())) == "buffered"
    await order(sidecar, "resume", table="t")


async def warnings_of(sidecar):
    report = await check(sidecar.app.context.tenants.settings, "default", ["t"])
    return [f.message for f in report.findings if f.severity == "warning" and f.subject.endswith(".t")]


FAN_IN = {
    "two views": [
        "CREATE TABLE t (n UInt64) ENGINE = Null",
        "CREATE MATERIALIZED VIEW a TO out AS SELECT n FROM t WHERE n % 2",
        "CREATE MATERIALIZED VIEW b TO out AS SELECT n FROM t WHERE NOT n % 2",
    ],
    "two Distributed tables": [
        "CREATE TABLE t (n UInt64) ENGINE = Null",
        "CREATE TABLE other AS out",
        "CREATE MATERIALIZED VIEW a TO out AS SELECT n FROM t WHERE n % 2",
        "CREATE MATERIALIZED VIEW b TO other AS SELECT n FROM t WHERE NOT n % 2",
    ],
    "Distributed, view, Distributed": [
        "CREATE TABLE middle (n UInt64) ENGINE = Null",
        "CREATE TABLE t (n UInt64) ENGINE = Distributed(both, currentDatabase(), middle, n)",
        "CREATE MATERIALIZED VIEW a TO out AS SELECT n FROM middle",
    ],
}


@pytest.mark.parametrize("statements", FAN_IN.values(), ids=FAN_IN)
async def test_an_insert_that_reaches_a_shard_twice(start_sidecar, shards, statements):
    """No row is lost, not even of equal batches, and a lost reply repeats none."""
    await shards.query(f"CREATE TABLE kept (n UInt64) ENGINE = MergeTree ORDER BY n {WINDOW}")
    await shards.query("CREATE TABLE out (n UInt64) ENGINE = Distributed(remote, currentDatabase(), kept)")
    for statement in statements:
        await shards.query(statement)
    async with running(Proxy(shards.local.url)) as proxy:
        sidecar = await start_sidecar(clickhouse={"url": proxy.url, "database": shards.local.name})
        proxy.lose_replies()
        for _ in range(2):
            await store(sidecar, "t", lines(range(4)))
            await drained(sidecar, "t")
        assert (proxy.lost, await shards.remote.column("kept")) == (1, [0, 0, 1, 1, 2, 2, 3, 3])
        await sidecar.stop()


@pytest.mark.parametrize("is_seen", [True, False])
async def test_a_shard_that_is_reached_once(start_sidecar, shards, is_seen):
    """It keeps its token, so a lost reply repeats nothing. A table that only the shard has is found there."""
    for server in (shards.local, shards.remote) if is_seen else (shards.remote,):
        await server.create("kept")
    await shards.local.query(
        "CREATE TABLE t (n UInt64) ENGINE = Distributed(remote, currentDatabase(), kept)"
    )
    async with running(Proxy(shards.local.url)) as proxy:
        sidecar = await start_sidecar(clickhouse={"url": proxy.url, "database": shards.local.name})
        proxy.lose_replies()
        await sidecar.ingest("t", lines(range(4)), wait=True)
        assert (proxy.lost, await shards.remote.column("kept")) == (1, [0, 1, 2, 3])
        assert await warnings_of(sidecar) == []
        await sidecar.stop()


VALUES = ["2026-03-04T10:00:00Z", "12", "May", [1.5], [9007199254740993]]


@pytest.mark.min_clickhouse("26.1", describe.JSON_SUBCOLUMNS)
@pytest.mark.parametrize(
    ("columns", "value", "is_old", "is_slow"),
    [
        ("j JSON", "j.v", False, False),
        ("j JSON", "j.v", True, True),
        ("j JSON(v Dynamic)", "j.v", False, True),
        ("j String, p JSON MATERIALIZED j", "p.v", False, False),
        ("j String, p JSON MATERIALIZED j", "p.v", True, True),
        ("j String, p Dynamic MATERIALIZED JSONExtract(j, 'v', 'Dynamic')", "p", False, True),
    ],
)
async def test_neighbours_change_no_value(
    start_sidecar, database, monkeypatch, columns, value, is_old, is_slow
):
    """Also on a server that lacks the setting for it. Only a table for which that is slow is named."""
    if is_old:
        monkeypatch.setattr(describe, "JSON_SUBCOLUMNS", "no_such_setting")
    await database.create("t", f"n UInt8, {columns}")
    sidecar = await start_sidecar()
    await merged(sidecar, [json.dumps({"n": n, "j": {"v": v}}) for n, v in enumerate(VALUES)])
    await drained(sidecar, "t")
    stored = await database.query(f"SELECT toString({value}) AS v FROM t WHERE n > 0 ORDER BY n")
    assert [row["v"] for row in stored] == ["12", "May", "[1.5]", "[9007199254740993]"]
    assert bool(await warnings_of(sidecar)) == is_slow
    assert await database.parts_written("t") == (len(VALUES) if is_slow and "MATERIALIZED" in columns else 1)


PARSED_LATER = {
    "in a view's target": ("x JSON(v Dynamic)", "SELECT n, j AS x FROM t"),
    "under the name of a column of that type": ("d JSON(v Dynamic)", "SELECT n, j AS d FROM t"),
    "by a default of a view's target": ("j String, x JSON(v Dynamic) DEFAULT j", "SELECT n, j FROM t"),
    "in a shard": ("j JSON(v Dynamic)", None),
    "by a default of a shard": ("j String, x JSON(v Dynamic) MATERIALIZED j", None),
}


@needs_json
@pytest.mark.parametrize(("columns", "select"), PARSED_LATER.values(), ids=PARSED_LATER)
async def test_text_that_is_parsed_in_a_later_table(start_sidecar, shards, columns, select):
    """Its neighbours do not change it, whether or not the first table has a column of such a type too."""
    database, engine = shards.local, "Null" if select else "Distributed(remote, currentDatabase(), out)"
    await shards.query(f"CREATE TABLE out (n UInt8, {columns}) ORDER BY n")
    await database.query(
        f"CREATE TABLE t (n UInt8, j String{', d JSON(v Dynamic)' * bool(select)}) ENGINE = {engine}"
    )
    if select:
        await database.query(f"CREATE MATERIALIZED VIEW v TO out AS {select}")
    sidecar = await start_sidecar(clickhouse={"url": database.url, "database": database.name})
    await merged(sidecar, [json.dumps({"n": n, "j": {"v": v}}) for n, v in enumerate(VALUES[:2])])
    await drained(sidecar, "t")
    name = columns.partition(" JSON")[0].split()[-1]
    assert await shards.query(f"SELECT toString({name}.v) AS v FROM out WHERE n = 1") == [{"v": "12"}]


@pytest.mark.min_clickhouse("26.1", describe.JSON_SUBCOLUMNS)
async def test_a_client_cannot_have_its_rows_share_json_subcolumns(start_sidecar, database):
    await database.create("t", "n UInt8, j JSON")
    sidecar = await start_sidecar()
    bodies = [json.dumps({"n": n, "j": {"v": v}}) for n, v in enumerate(VALUES[:2])]
    await merged(sidecar, bodies, f"INSERT INTO t SETTINGS {describe.JSON_SUBCOLUMNS} = 9 FORMAT JSONEachRow")
    await drained(sidecar, "t")
    assert await database.query("SELECT toString(j.v) AS v FROM t WHERE n = 1") == [{"v": "12"}]


@needs_json
@pytest.mark.parametrize("is_parked", [True, False], ids=["parked", "skipped"])
async def test_a_batch_in_doubt_is_read_as_it_was_at_first(start_sidecar, database, is_parked):
    """It is sent again as one body, but its rows still came from several requests."""
    for table in ("t", "out"):
        await database.create(table, "n UInt8, j JSON(v Dynamic)")
    await database.query("CREATE MATERIALIZED VIEW v TO out AS SELECT * FROM t WHERE throwIf(n >= 0)")
    sidecar = await start_sidecar(with_plugins={"p": ParkAtOnce} if is_parked else {})
    await merged(sidecar, [json.dumps({"n": n, "j": {"v": v}}) for n, v in enumerate(VALUES[:2])])
    await stuck(sidecar, "t", kind="view")
    if not is_parked:
        await order(sidecar, "skip", table="t")
    await eventually(sidecar.dead_letters)
    await database.query("ALTER TABLE v MODIFY QUERY SELECT * FROM t")
    if not is_parked:
        await replay(sidecar, "t")
    await eventually(lambda: database.count("out"), 2)
    assert await database.query("SELECT toString(j.v) AS v FROM out WHERE n = 1") == [{"v": "12"}]


@needs_json
@pytest.mark.parametrize(("old", "new"), [("JSON(v Dynamic)", "String"), ("String", "JSON(v Dynamic)")])
async def test_rows_that_are_cast_to_a_changed_table(start_sidecar, database, old, new):
    """They are read in a query, where they must not change each other either."""
    await database.create("t", f"n UInt8, j {old}")
    sidecar = await start_sidecar()
    await order(sidecar, "pause", table="t")
    for n, v in enumerate(VALUES[:2]):
        await send(sidecar, "INSERT INTO t FORMAT JSONEachRow", json.dumps({"n": n, "j": {"v": v}}).encode())
    await sidecar.app.context.catalog.refresh(key_of(sidecar, "t"), at_once=True)
    await database.query(f"ALTER TABLE t MODIFY COLUMN j {new}")
    await order(sidecar, "resume", table="t")
    await drained(sidecar, "t")
    assert await database.query("SELECT toString(j) AS j FROM t WHERE n = 1") == [{"j": '{"v":"12"}'}]
    assert len(set(await database.column("t", "_part"))) == 1


@needs_json
async def test_blocks_with_too_many_rows_to_cast_apart(start_sidecar, database):
    """The limit counts rows, of which one Native block holds many."""
    await database.create("t", "n UInt8, j String")
    sidecar = await start_sidecar()
    await order(sidecar, "pause", table="t")
    for n, v in enumerate(VALUES[:2]):
        select = f"SELECT {n} AS n, '{json.dumps({'v': v})}' AS j FROM numbers(3000) FORMAT Native"
        block = await send(sidecar, body=select.encode(), url=database.url)
        assert fate(await send(sidecar, "INSERT INTO t FORMAT Native", block.body)) == "buffered"
    await sidecar.app.context.catalog.refresh(key_of(sidecar, "t"), at_once=True)
    await database.query("ALTER TABLE t MODIFY COLUMN j JSON(v Dynamic)")
    await order(sidecar, "resume", table="t")
    await drained(sidecar, "t")
    assert await database.query("SELECT DISTINCT toString(j.v) AS v FROM t WHERE n = 1") == [{"v": "12"}]


@needs_json
async def test_a_dynamic_column_in_csv(start_sidecar, database):
    """The text NULL does not become an array because its neighbour is one."""
    await database.create("t", "n UInt8, d Dynamic")
    sidecar = await start_sidecar()
    await merged(sidecar, ["1,\"['2026-01-01']\"\n", '2,"NULL"\n'], "INSERT INTO t FORMAT CSV")
    await drained(sidecar, "t")
    assert await database.column("t", "toString(d)") == ["NULL", "['2026-01-01']"]


@pytest.mark.parametrize(
    "grants", [[], ["GRANT CREATE TEMPORARY TABLE ON *.*"]], ids=["insert", "documented"]
)
async def test_the_least_grants(start_sidecar, database, tmp_path, grants):
    """Rows land, a row that fails with a code we do not list is a letter, and a retry repeats nothing.

    The login's profile would turn deduplication off, and send a header for each step of an insert.
    """
    profile = {"insert_deduplicate": 0, "send_progress_in_http_headers": 1}
    if await database.is_at_least("26.2"):
        profile["deduplicate_insert"] = "disable"
    login = Login("pw", ["GRANT INSERT ON d.*", *grants], profile | {"http_headers_progress_interval_ms": 0})
    async with own_engine(tmp_path, "d", users=users(app=login)) as (engine, database):
        await database.create("plain", deduplicates=False)
        await database.create("t", "n UInt64, it Nested(sku String, qty UInt8)")
        async with running(Proxy(engine.url)) as proxy:
            sidecar = await start_sidecar(
                clickhouse={"url": proxy.url, "database": "d", "user": "app", "password": "pw"}
            )
            await sidecar.ingest("plain", [{"n": 1}], wait=True)
            await has_been_up(database.url)
            proxy.lose_replies()
            await sidecar.ingest("t", [{"n": 0}], wait=True)
            await store(sidecar, "t", b'{"n":1,"it.sku":["x"]}\n{"n":2}\n{"n":3}\n')
            await drained(sidecar, "t")
            assert (await database.column("plain"), await database.column("t")) == ([1], [0, 2, 3])
            assert [(x["code"], numbers_in([x])) for x in await sidecar.dead_letters()] == [(190, [1])]
            assert {sent.params["send_progress_in_http_headers"] for sent in proxy.requests} == {"0"}
            await sidecar.stop()


async def test_an_unknown_code_from_a_row_that_is_alone(start_sidecar, database):
    """The dry run shows that the row is at fault, so no other row is needed."""
    await database.create("t", "n UInt64, it Nested(sku String, qty UInt8)")
    sidecar = await start_sidecar()
    await store(sidecar, "t", b'{"n":1,"it.sku":["x"]}\n')
    await drained(sidecar, "t")
    assert reasons_of(await sidecar.dead_letters(code=190)) == {"bad_row": 1}


@pytest.fixture
async def null_into_views(database):
    async def create(*expressions):
        await database.query("CREATE TABLE t (n UInt64, ok UInt8 DEFAULT 1) ENGINE = Null")
        for number, expression in enumerate(expressions):
            await database.create(f"out{number}", "n UInt64, x Int64")
            await database.query(
                f"CREATE MATERIALIZED VIEW v{number} TO out{number} AS SELECT n, {expression} AS x FROM t"
            )

    return create


REFUSING = ["toInt64(if(ok, '1', 'no'))", "throwIf(NOT t.ok)"]
"""The first fails with a code that is known to blame a row, and the second with one that is not."""


@pytest.mark.parametrize("expression", REFUSING)
async def test_a_view_of_a_null_table_refuses_a_row(start_sidecar, database, null_into_views, expression):
    """That row is a letter, and the others land."""
    await null_into_views(expression)
    sidecar = await start_sidecar()
    await store(sidecar, "t", lines(range(40), refused={0, 17}))
    await drained(sidecar, "t")
    assert await database.column("out0") == without(range(40), {0, 17})
    assert numbers_in(await sidecar.dead_letters(reason="bad_row")) == [0, 17]


@pytest.mark.parametrize("expression", REFUSING)
async def test_one_of_several_views_refuses_a_row(start_sidecar, database, null_into_views, expression):
    """No target gets a row twice. One that ran before the failure has the bad row too, as directly."""
    await null_into_views("1", expression, "2")
    sidecar = await start_sidecar()
    await store(sidecar, "t", lines(range(40), refused={0, 17}))
    await drained(sidecar, "t")
    good = without(range(40), {0, 17})
    assert await database.column("out1") == good
    assert all([await database.column(table) in (good, list(range(40))) for table in ("out0", "out2")])
    assert numbers_in(await sidecar.dead_letters(reason="bad_row")) == [0, 17]


@pytest.mark.parametrize("expression", REFUSING)
@pytest.mark.parametrize("format", ["RowBinary", "Parquet", "Native"])
async def test_one_of_several_views_refuses_a_row_of_a_lone_body(
    start_sidecar, database, null_into_views, expression, format
):
    await null_into_views("1", expression, "2")
    sidecar, select = await start_sidecar(), "SELECT number AS n, toUInt8(n != 3) AS ok FROM numbers(6)"
    await store(sidecar, "t", await written(sidecar, database, select, format), format)
    await drained(sidecar, "t")
    good = without(range(6), {3})
    assert await database.column("out1") == good
    assert all([await database.column(table) in (good, list(range(6))) for table in ("out0", "out2")])
    assert numbers_in(await sidecar.dead_letters(reason="bad_row")) == [3]


async def test_one_of_several_views_refuses_a_row_that_is_alone(start_sidecar, database, null_into_views):
    """The code is one that we do not know, and no other row is there to compare with."""
    await null_into_views("1", "throwIf(NOT ok)")
    sidecar = await start_sidecar()
    for body in (lines([1], refused={1}), lines([2])):
        await store(sidecar, "t", body)
        await drained(sidecar, "t")
    assert (await database.column("out1"), numbers_in(await sidecar.dead_letters())) == ([2], [1])


async def null_on_shards(shards, cluster):
    await shards.query("CREATE TABLE source (n UInt64, ok Bool DEFAULT 1) ENGINE = Null")
    await shards.query(
        "CREATE TABLE out (n UInt64) ENGINE = MergeTree ORDER BY n "
        "SETTINGS non_replicated_deduplication_window = 9"
    )
    await shards.query("CREATE MATERIALIZED VIEW v TO out AS SELECT n FROM source WHERE NOT throwIf(NOT ok)")
    await shards.query(
        f"CREATE TABLE t AS source ENGINE = Distributed({cluster}, currentDatabase(), source, n)"
    )
    return {"url": shards.local.url, "database": shards.local.name}


@pytest.mark.parametrize("refused", [{0}, {1}, {0, 2, 5}, {4, 5, 6, 7}], ids=str)
async def test_a_view_refuses_rows_of_a_statement_that_is_sent_in_parts(
    start_sidecar, shards, monkeypatch, refused
):
    """A row that moved up into the refused attempt would be dropped by the shard that has its token."""
    monkeypatch.setattr("sidecar.delivery.dedupe.MAX_ROWS", 4)
    tables = {f"{shards.local.name}.t": {"dedupe": {"key": "n"}}}
    sidecar = await start_sidecar(clickhouse=await null_on_shards(shards, "both"), tables=tables)
    await store(sidecar, "t", lines(range(12), refused=refused))
    await drained(sidecar, "t")
    assert sorted(row["n"] for row in await shards.query("SELECT n FROM out")) == without(range(12), refused)
    assert numbers_in(await sidecar.dead_letters(reason="bad_row")) == sorted(refused)


@pytest.mark.parametrize("cluster", ["remote", "both"])
async def test_a_view_of_a_null_table_on_a_shard_refuses_a_row(start_sidecar, shards, cluster):
    """The shard that had taken its rows does not get them twice."""
    sidecar = await start_sidecar(clickhouse=await null_on_shards(shards, cluster))
    await store(sidecar, "t", lines(range(40), refused={17}))
    await drained(sidecar, "t")
    assert sorted(row["n"] for row in await shards.query("SELECT n FROM out")) == without(range(40), {17})
    assert numbers_in(await sidecar.dead_letters(reason="bad_row")) == [17]


@pytest.mark.parametrize("others", [(), ("1",)], ids=["one view", "two views"])
async def test_a_view_that_refuses_every_row(start_sidecar, database, null_into_views, others):
    """With a code that we do not know, that is the view's fault: the rows wait until it is mended."""
    await null_into_views("throwIf(n >= 0)", *others)
    sidecar = await start_sidecar()
    await store(sidecar, "t", lines(range(3)))
    await stuck(sidecar, "t", kind="view", code=395, attempts=2)
    await database.query("ALTER TABLE v0 MODIFY QUERY SELECT n, 1 AS x FROM t")
    await drained(sidecar, "t")
    assert (await database.column("out0"), await sidecar.dead_letters()) == ([0, 1, 2], [])


@pytest.mark.parametrize(("body", "format"), [(lines([2]), "JSONEachRow"), (b"2,1\n", "CSV")])
async def test_a_row_alone_waits_for_another(start_sidecar, database, null_into_views, body, format):
    """The view refuses a row of defaults too. Only a row that it takes shows that the first is bad."""
    await null_into_views("throwIf(n < 2)")
    sidecar = await start_sidecar()
    await store(sidecar, "t", lines([1]))
    await stuck(sidecar, "t", code=395, attempts=2)
    assert await sidecar.dead_letters() == []
    await store(sidecar, "t", body, format)
    await drained(sidecar, "t")
    assert (await database.column("out0"), numbers_in(await sidecar.dead_letters())) == ([2], [1])


async def test_a_target_that_is_partitioned_more_finely(start_sidecar, database):
    """120 requests of one row land as they would directly, and only once in a source without a window."""
    await database.create("t", deduplicates=False)
    await database.create("fine", clauses="PARTITION BY n ORDER BY n")
    await database.query("CREATE MATERIALIZED VIEW v TO fine AS SELECT n FROM t")
    sidecar = await start_sidecar()
    await store(sidecar, "t", lines(range(120)))
    await drained(sidecar, "t")
    assert await database.column("t") == await database.column("fine") == list(range(120))


@pytest.fixture
async def balancer(database):
    """Passes requests on to ClickHouse, unless its `answer` gives a reply for one."""
    async with running(Proxy(database.url)) as proxy:

        async def handle(request):
            if (reply := server.answer(request)) is None:
                return await proxy._forward(request)
            await request.read()
            return reply

        server = RawTestServer(handle)
        server.answer = lambda request: None
        await server.start_server(auto_decompress=False, max_line_size=1 << 20)
        yield server
        await server.close()


async def test_a_wide_statement_behind_a_limit_on_urls(start_sidecar, database, balancer):
    """It travels in the body, and so does the dry run that finds its bad row."""
    names = [f"a_rather_long_name_for_column_{n}" for n in range(300)]
    await database.create("t", ", ".join(f"{name} UInt8" for name in names))
    balancer.answer = lambda request: web.Response(status=414) if len(request.raw_path) > 8192 else None
    sidecar = await start_sidecar(clickhouse={"url": str(balancer.make_url(""))})
    rows = "".join(",".join([cell] * 300) + "\n" for cell in "1x3")
    statement = f"INSERT INTO t ({', '.join(names)}) FORMAT CSV\n{rows}"
    assert fate(await send(sidecar, "", statement.encode())) == "buffered"
    await eventually(lambda: database.column("t", names[-1]), [1, 3])
    await drained(sidecar, "t")
    assert (await database.parts_written("t"), len(await sidecar.dead_letters())) == (1, 1)


@pytest.mark.parametrize("only_inserts", [True, False])
@pytest.mark.parametrize(("status", "text"), [(200, ""), (200, "<html>Hello</html>"), (404, "no"), (500, "")])
async def test_a_reply_that_is_not_clickhouses(start_sidecar, database, balancer, status, text, only_inserts):
    """It is neither a delivery nor the table's fault, so nothing is lost or parked."""
    await database.create("t")
    sidecar = await start_sidecar(
        clickhouse={"url": str(balancer.make_url(""))}, with_plugins={"p": ParkAtOnce}
    )
    await sidecar.ingest("t", [{"n": 0}], wait=True)
    balancer.answer = lambda request: (
        web.Response(status=status, text=text) if "query" in request.query or not only_inserts else None
    )
    await store(sidecar, "t", lines([1]))
    trouble = await stuck(sidecar, "t", kind="server", attempts=3)
    assert "did not answer as ClickHouse does" in trouble.message
    assert (await sidecar.field("t", "backlog_rows"), await sidecar.dead_letters()) == (1, [])
    balancer.answer = lambda request: None
    await drained(sidecar, "t")
    assert await database.column("t") == [0, 1]


async def test_a_misspelt_table_that_took_rows_in_an_outage(start_sidecar, database, proxy):
    """Once ClickHouse says that there is no such table, they are letters, and the lane is well."""
    sidecar = await start_sidecar(clickhouse={"url": proxy.url})
    await proxy.stop()
    await sidecar.ingest("tpyo", [{"n": 1}])
    await stuck(sidecar, "tpyo", kind="server")
    await proxy.start()
    await drained(sidecar, "tpyo")
    assert [(x["reason"], x["code"]) for x in await sidecar.dead_letters()] == [("bad_statement", 60)]
    assert (await sidecar.field("tpyo", "state"), (await sidecar.post("tpyo", [{"n": 2}])).status) == (
        "ok",
        404,
    )


async def test_a_view_that_is_broken_in_the_middle_of_a_batch(start_sidecar, database, monkeypatch):
    """The rows that landed before it was made do not show that it works, so no row is blamed."""
    await database.create("t")
    sidecar = await start_sidecar()
    await sidecar.ops("POST", "pause", table="t")
    for format, body in (("TSV", "1\n2\n"), ("CSV", "3\n4\n")):
        statement = f"INSERT INTO {database.name}.t FORMAT {format}\n{body}"
        assert (await sidecar.request("POST", sidecar.url, data=statement)).status == 200
    insert = Client.insert

    async def insert_and_break(client, *arguments):
        monkeypatch.setattr(Client, "insert", insert)
        await insert(client, *arguments)
        await database.break_table("t", "view")

    monkeypatch.setattr(Client, "insert", insert_and_break)
    await sidecar.ops("POST", "resume", table="t")
    await stuck(sidecar, "t", kind="view")
    await database.heal("t")
    await eventually(lambda: database.column("t"), [1, 2, 3, 4])
    assert await sidecar.dead_letters() == []
