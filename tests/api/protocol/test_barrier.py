"""A statement sees every insert that was acknowledged before it, and flushes no other table."""

import asyncio

import aiohttp
import pytest

from sidecar.model import LaneKey, Table
from sidecar.testing import eventually
from tests.api.protocol.support import ENCODERS, HOLD, backlog, basic, fate, in_blocks, insert, run, send
from tests.servers import Login, engine_with

clickhouse_url = engine_with(
    admin=Login("pw"),
    narrow=Login("pw", ["GRANT INSERT ON narrow.t", "GRANT INSERT, SELECT ON narrow.target"]),
    shop=Login("pw", ["GRANT ALL ON shop.*"]),
)
OWN_NATS = {"url": "", "namespace": "", "user": "", "password": ""}
TABLE = "(n UInt64) ENGINE = MergeTree ORDER BY n"
ROWS = "INSERT INTO t VALUES (1), (2), (3)"
VIEW = "CREATE MATERIALIZED VIEW v TO u AS SELECT n FROM t"
DICTIONARY = "CREATE DICTIONARY d (n UInt64) PRIMARY KEY n SOURCE(CLICKHOUSE({})) LAYOUT(DIRECT())"


@pytest.fixture
async def sidecar(start_sidecar, database):
    """It delivers nothing unasked. The tables `t`, `u` and `other` exist."""
    for name in ("t", "u", "other"):
        await database.query(f"CREATE TABLE {name} {TABLE}")
    return await start_sidecar(batch=HOLD)


PROGRAMS = {
    "count": ([ROWS, "SELECT count() FROM t"], "3"),
    "copy and swap": (
        [
            ROWS,
            "INSERT INTO u SELECT * FROM t",
            "EXCHANGE TABLES t AND u",
            "DROP TABLE u",
            "SELECT count() FROM t",
        ],
        "3",
    ),
    "copy and truncate": (
        [ROWS, "INSERT INTO u SELECT * FROM t", "TRUNCATE TABLE t", "SELECT count() FROM u"],
        "3",
    ),
    "a model on a seed": (
        [
            "INSERT INTO t FORMAT CSV\n1\n2",
            f"CREATE TABLE IF NOT EXISTS m {TABLE} AS SELECT * FROM t",
            "SELECT count() FROM m",
        ],
        "2",
    ),
    "backfill": ([ROWS, VIEW, "INSERT INTO u SELECT n FROM t", "SELECT count() FROM u"], "3"),
    "load past a detached view": (
        [VIEW, "DETACH TABLE v", ROWS, "ATTACH TABLE v", "SELECT count() FROM u"],
        "0",
    ),
    "an insert that passes through": (
        [
            "CREATE TABLE jobs (n UInt32, state String, at DateTime) ENGINE = ReplacingMergeTree ORDER BY n",
            "INSERT INTO jobs VALUES (1, 'old', '2026-01-01 00:00:00')",
            "INSERT INTO jobs VALUES (1, 'new', now())",
            "SELECT state FROM jobs FINAL",
        ],
        "new",
    ),
    "truncate a view's target": ([VIEW, ROWS, "TRUNCATE u", "SELECT count() FROM u"], "0"),
    "delete in a view's target": ([VIEW, ROWS, "DELETE FROM u WHERE n < 3", "SELECT count() FROM u"], "1"),
    "empty what a view joins": (
        [
            "INSERT INTO other SELECT 2",
            "CREATE MATERIALIZED VIEW v TO u AS SELECT n FROM t JOIN other USING n",
            ROWS,
            "TRUNCATE other",
            "SELECT n FROM u",
        ],
        "2",
    ),
    "insert where a view joins": (
        [
            "CREATE MATERIALIZED VIEW v TO u AS SELECT n FROM other JOIN t USING n",
            ROWS,
            "INSERT INTO other SELECT 2",
            "SELECT n FROM u",
        ],
        "2",
    ),
    "rename a column": ([ROWS, "ALTER TABLE t ADD COLUMN m UInt8 FIRST", "SELECT sum(n) FROM t"], "6"),
    "rename a table": ([ROWS, "RENAME TABLE t TO old", "SELECT count() FROM old"], "3"),
    "drop and create": ([ROWS, "DROP TABLE t", f"CREATE TABLE t {TABLE}", "SELECT count() FROM t"], "0"),
    "count parts": (
        [ROWS, "SELECT sum(rows) FROM system.parts WHERE database = currentDatabase() AND active"],
        "3",
    ),
}


@pytest.mark.parametrize(("statements", "expected"), PROGRAMS.values(), ids=PROGRAMS)
async def test_a_program_ends_as_it_would_directly(sidecar, statements, expected):
    assert await run(sidecar, *statements) == expected


ROUTES = {
    "materialized view": ([VIEW], "FROM u"),
    "views in a row": (
        [VIEW, "CREATE MATERIALIZED VIEW w ENGINE = Memory AS SELECT n FROM u"],
        "FROM w",
    ),
    "plain views": (["CREATE VIEW a AS SELECT * FROM t", "CREATE VIEW b AS SELECT * FROM a"], "FROM b"),
    "view with a parameter": (["CREATE VIEW a AS SELECT * FROM t WHERE n > {x:UInt8}"], "FROM a(x = 0)"),
    "Merge": ([VIEW, "CREATE TABLE m AS t ENGINE = Merge(currentDatabase(), '^u$')"], "FROM m"),
    "merge()": ([], "FROM merge('^t$')"),
    "table as a function": (["CREATE TABLE f AS merge(DB, '^t$')"], "FROM f"),
    "Buffer": (["CREATE TABLE b AS t ENGINE = Buffer(DB, t, 1, 1, 1, 1, 1, 1, 1)"], "FROM b"),
    "dictionary": ([DICTIONARY.format("DB 'DB' TABLE 't'")], "FROM numbers(9) WHERE dictHas('d', number)"),
    "dictionary of a query": ([DICTIONARY.format("QUERY 'SELECT n FROM DB.t'")], "FROM d"),
    "IN": ([], "FROM numbers(9) WHERE number IN t"),
    "SQL function": (
        ["CREATE FUNCTION f_DB AS (x) -> x IN (SELECT n FROM DB.t)"],
        "FROM numbers(9) WHERE f_DB(number)",
    ),
}


@pytest.mark.parametrize(("definitions", "source"), ROUTES.values(), ids=ROUTES)
async def test_rows_are_followed_along_a_route_that_was_just_made(sidecar, database, definitions, source):
    """The route is made around the sidecar, after the rows came. An unrelated table keeps its rows."""

    def named(sql):
        return sql.replace("DB '", "db '").replace("DB", database.name)

    await run(sidecar, ROWS, "INSERT INTO other VALUES (1)", "SELECT count() FROM u")
    for definition in definitions:
        await database.query(named(definition))
    assert await run(sidecar, named(f"SELECT count() {source}")) == "3"
    assert await backlog(sidecar, "other") == 1


async def test_a_definition_is_read_again_once_it_has_changed(sidecar, database):
    """Also when its last change was long enough ago for it to be remembered."""
    await database.query(VIEW)
    await database.query("CREATE MATERIALIZED VIEW w TO other AS SELECT n FROM u WHERE 0")
    await database.query("CREATE VIEW a AS SELECT * FROM other")
    ages = "SELECT min(now() - metadata_modification_time) > 1 FROM system.tables WHERE database = database()"
    await eventually(lambda: run(sidecar, ages), "1")
    assert await run(sidecar, "INSERT INTO u VALUES (1)", "SELECT count() FROM a") == "0"

    await database.query("CREATE OR REPLACE VIEW a AS SELECT * FROM t")
    assert await run(sidecar, ROWS, "SELECT count() FROM a") == "3"


async def test_rows_that_were_sent_to_a_buffer_table_are_in_front_of_its_destination(sidecar, database):
    await database.query("CREATE TABLE b AS t ENGINE = Buffer(currentDatabase(), t, 1, 0, 0, 0, 0, 0, 0)")
    assert await run(sidecar, "INSERT INTO b VALUES (1), (2)", "SELECT count() FROM t") == "2"


async def test_rows_are_followed_through_distributed_tables(start_sidecar, shards):
    """Also when only the shard has the tables and the view between them."""
    for statement in (f"CREATE TABLE t {TABLE}", f"CREATE TABLE u {TABLE}", VIEW):
        await shards.remote.query(statement)
    for name in "tu":
        engine = f"Distributed(remote, currentDatabase(), {name})"
        await shards.local.query(f"CREATE TABLE all_{name} (n UInt64) ENGINE = {engine}")
    await shards.query(f"CREATE TABLE other {TABLE}")
    await shards.local.query(
        "CREATE TABLE all_other AS other ENGINE = Distributed(both, currentDatabase(), other, n)"
    )
    server = {"url": shards.local.url, "database": shards.local.name}
    sidecar = await start_sidecar(batch=HOLD, clickhouse=server)

    await run(sidecar, "INSERT INTO all_t VALUES (1), (2)", "INSERT INTO other VALUES (1)")
    assert await run(sidecar, "SELECT count() FROM all_u") == "2"
    assert await backlog(sidecar, "other") == 1
    assert await run(sidecar, "SELECT count() FROM all_other") == "1"

    # As with ON CLUSTER, which these servers lack, the statement names a table that only the shard has.
    await run(sidecar, "INSERT INTO all_t VALUES (3)", "TRUNCATE TABLE IF EXISTS t")
    assert await shards.remote.count("t") == 3
    assert await run(sidecar, "INSERT INTO all_other VALUES (2), (4)", "SELECT count() FROM other") == "3"


def form(**fields):
    data = aiohttp.FormData(fields, default_to_multipart=True)
    data.add_field("extra", b"1\n", filename="extra")
    return data


COUNT = b"SELECT count() FROM t"
REQUESTS = {
    "GET": lambda: {"query": COUNT.decode(), "method": "GET"},
    "URL and body": lambda: {"query": "SELECT count()", "body": b"FROM t"},
    "gzip": lambda: {"body": ENCODERS["gzip"](COUNT), "headers": {"Content-Encoding": "gzip"}},
    "blocks": lambda: {"body": in_blocks(COUNT), "decompress": 1},
    "parameter": lambda: {"query": "SELECT count() FROM {x:Identifier}", "param_x": "t"},
    "form beside the URL": lambda: {"query": COUNT.decode(), "body": form(), "extra_structure": "x UInt8"},
    "form with the query": lambda: {
        "body": form(query="SELECT count() FROM {x:Identifier}", param_x="t"),
        "extra_structure": "x UInt8",
    },
    "long": lambda: {"body": b"SELECT count() /*" + b" " * 100_000 + b"*/ FROM t"},
    "a login that is no tenant's": lambda: {"body": COUNT, "headers": basic("admin", "pw")},
}


@pytest.mark.parametrize("options", REQUESTS.values(), ids=REQUESTS)
async def test_the_statement_is_found_however_it_is_sent(sidecar, options):
    await run(sidecar, ROWS, "INSERT INTO other VALUES (1)")
    reply = await send(sidecar, **options())
    assert (reply.body, reply.headers["X-Sidecar-Flushed"]) == (b"3\n", "1")
    assert await backlog(sidecar, "other") == 1


async def test_a_session_may_be_in_another_database(sidecar, database):
    await run(sidecar, ROWS)
    session = {"session_id": database.name, "database": None}
    assert await run(sidecar, f"USE {database.name}", COUNT.decode(), **session) == "3"


@pytest.mark.parametrize(
    "options",
    [
        {"query": "SYSTEM FLUSH ASYNC INSERT QUEUE"},
        {"body": b"SELECT 1" + b" " * 300_000, "max_query_size": 400_000},
        {"body": ENCODERS["gzip"](b"SELECT 1"), "headers": {"Content-Encoding": "gz"}},
    ],
    ids=["the async queue", "too long to read", "an unknown encoding"],
)
async def test_what_may_touch_any_table_flushes_them_all(sidecar, database, options):
    await run(sidecar, ROWS, "INSERT INTO other VALUES (1)")
    await send(sidecar, **options)
    assert [await database.count(name) for name in ("t", "other")] == [3, 1]


async def test_a_view_that_our_login_cannot_see_hides_no_rows(start_sidecar, database):
    for statement in (
        "CREATE DATABASE narrow",
        f"CREATE TABLE narrow.t {TABLE}",
        f"CREATE TABLE narrow.target {TABLE}",
        "CREATE MATERIALIZED VIEW narrow.v TO narrow.target DEFINER = default SQL SECURITY DEFINER "
        "AS SELECT n FROM narrow.t",
    ):
        await database.query(statement)
    login = {"user": "narrow", "password": "pw"}
    sidecar = await start_sidecar(batch=HOLD, clickhouse=login | {"database": "narrow"})
    assert await insert(sidecar, 1, **login) == "buffered"
    assert await run(sidecar, "SELECT count() FROM target", **login) == "1"


async def test_a_view_in_another_database_hides_no_rows(start_sidecar, database):
    """All our tables are flushed then, but one that is failing still holds up no delete in another."""
    await database.query("CREATE DATABASE shop")
    for name in ("t", "target", "failing"):
        await database.query(f"CREATE TABLE shop.{name} {TABLE}")
    await database.query("ALTER TABLE shop.failing MODIFY SETTING parts_to_throw_insert = 0")
    await database.query(
        "CREATE MATERIALIZED VIEW v TO shop.target DEFINER = default SQL SECURITY DEFINER "
        "AS SELECT n FROM shop.t"
    )
    login = {"user": "shop", "password": "pw"}
    sidecar = await start_sidecar(batch=HOLD, clickhouse=login | {"database": "shop"})
    program = [ROWS, "INSERT INTO failing VALUES (1)", "DELETE FROM target WHERE n = 1"]
    assert await run(sidecar, *program, "SELECT count() FROM target", **login) == "2"
    assert await backlog(sidecar, "shop.failing") == 1


async def test_what_touches_no_held_row_flushes_nothing(sidecar, database):
    await run(sidecar, ROWS)
    await database.query(f"CREATE DATABASE {database.name}_2")
    await database.query(f"CREATE TABLE {database.name}_2.t {TABLE}")
    await run(
        sidecar,
        "SELECT 1",
        "SELECT now()",
        "DESCRIBE t",
        "EXISTS TABLE t",
        "SHOW TABLES",
        "SELECT * FROM t LIMIT 0",
        "SELECT name FROM system.columns WHERE table = 't' AND database = currentDatabase()",
        "SELECT n AS t, 't' FROM u ORDER BY n, t",
        f"SELECT count() FROM {database.name}_2.t",
        "TRUNCATE u",
        "CREATE TABLE like_t AS t",
        f"CREATE TABLE IF NOT EXISTS t {TABLE}",
    )
    assert (await sidecar.request("GET", f"{sidecar.url}/ping")).status == 200
    assert fate(await send(sidecar, "TRUNCATE t", headers=basic("admin", "wrong"))) == 516
    assert await backlog(sidecar, "t") == 3

    await run(sidecar, f"TRUNCATE ALL TABLES FROM {database.name}")
    assert (await backlog(sidecar, "t"), await database.count("t")) == (0, 0)


async def test_concurrent_reads_share_a_flush(sidecar, database):
    for n in range(10):
        await insert(sidecar, n)
    counts = await asyncio.gather(*(run(sidecar, COUNT.decode()) for _ in range(20)))
    assert (set(counts), await database.parts_written("t")) == ({"10"}, 1)
    assert await sidecar.metric("sidecar_statement_flushes_total", {"outcome": "flushed"}) >= 1


async def test_rows_that_other_sidecars_took_are_seen(sidecar, start_sidecar):
    """One takes the rows, one delivers them, and a third gets the read, also of a lane that is new to it."""
    writer = await start_sidecar(server={"role": "ingest"})
    reader = await start_sidecar(server={"role": "ingest"})
    for n in range(1, 6):
        await writer.ingest("t", [{"n": n}])
        assert await run(reader, COUNT.decode()) == str(n)


@pytest.mark.parametrize("workers", [1, 2])
async def test_on_embedded_nats_every_process_sees_the_rows(start_sidecar, database, tmp_path, workers):
    await database.create("t")
    server = {"data_dir": str(tmp_path), "workers": workers}
    sidecar = await start_sidecar(batch=HOLD, nats=OWN_NATS, server=server)
    await eventually(lambda: len(sidecar.app.workers.channels), workers - 1)

    async def write_and_read(first):
        alone = {"headers": {"Connection": "close"}}  # A new connection may reach any process.
        for n in range(first, first + 5):
            assert await insert(sidecar, n, **alone) == "buffered"
            assert await run(sidecar, f"SELECT count() FROM t WHERE n = {n}", **alone) == "1"

    await asyncio.gather(*(write_and_read(first) for first in range(0, 20, 5)))


async def test_rows_in_a_stream_that_was_made_anew_are_seen(start_sidecar, database, tmp_path):
    """Their sequences are lower than the cursor's, which is still in the old stream."""
    await database.create("t")
    sidecar = await start_sidecar(batch=HOLD, nats=OWN_NATS, server={"data_dir": str(tmp_path)})
    assert await run(sidecar, ROWS, "INSERT INTO t VALUES (4)", COUNT.decode()) == "4"
    (lane,) = sidecar.app.context.namespace.existing()
    await lane.rows.destroy()
    assert await run(sidecar, "INSERT INTO t VALUES (5)", COUNT.decode()) == "5"


async def test_a_setting_lets_plain_reads_go_ahead(sidecar):
    await sidecar.reload(server={"flush_before_reads": False})
    await run(sidecar, ROWS)
    reply = await send(sidecar, body=COUNT)
    assert (reply.body, reply.headers["X-Sidecar-Flushed"]) == (b"0\n", "0")
    assert await run(sidecar, "INSERT INTO u SELECT * FROM t", "SELECT count() FROM u") == "3"


@pytest.mark.parametrize("sidecars", [1, 2])
async def test_a_change_is_noted_before_the_table_has_taken_a_row(start_sidecar, database, sidecars):
    """Else the first rows could be meant for the old default or the new, and would be dead letters."""
    await database.create("t", "n UInt64, v UInt8 DEFAULT 1")
    started = [await start_sidecar(batch=HOLD) for _ in range(sidecars)]
    await started[0].app.context.catalog.refresh(LaneKey("default", Table(database.name, "t")))
    await run(started[-1], "ALTER TABLE t MODIFY COLUMN v DEFAULT 2")
    assert await run(started[0], "INSERT INTO t (n) VALUES (1)", "SELECT v FROM t") == "2"


async def test_dedupe_forgets_rows_that_another_sidecar_sent_through_a_null_table(start_sidecar, database):
    await database.create("u")
    await database.query("CREATE TABLE t (n UInt64) ENGINE = Null")
    await database.query(VIEW)
    writer, other = [await start_sidecar(tables={"t": {"dedupe": {"key": "n"}}}) for _ in range(2)]
    assert await run(writer, ROWS, "SELECT count() FROM u") == "3"
    await run(other, "TRUNCATE u")
    assert await run(writer, ROWS, "SELECT count() FROM u") == "3"


async def test_the_next_row_is_read_the_new_way(start_sidecar, database):
    """300 is refused right after its column was narrowed."""
    await database.create("t", "n UInt64, v UInt64")
    sidecar = await start_sidecar()
    await sidecar.ingest("t", [{"n": 1, "v": 3}])
    await run(sidecar, "ALTER TABLE t MODIFY COLUMN v UInt8")
    assert (await sidecar.post("t", [{"n": 2, "v": 300}])).status == 400
