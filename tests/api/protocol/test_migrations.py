"""A statement that changes a table runs after the rows that were acknowledged before it."""

import pytest

from sidecar.api.protocol.statements import changes_tables, named_tables, outline
from sidecar.testing import eventually
from tests.api.protocol.support import basic, fate, insert, lands, send
from tests.servers import Login, engine_with

clickhouse_url = engine_with(admin=Login("pw"))
SLOW = {"max_wait": "1h"}


@pytest.mark.parametrize(
    ("text", "names"),
    [
        ("alter table d.t ON CLUSTER c ADD COLUMN x UInt8", ["d.t"]),
        ('/* c */ ALTER TABLE `a b` MOVE PARTITION 1 TO TABLE d."u"', [".a b", "d.u"]),
        ("ALTER TABLE {t:Identifier} REPLACE PARTITION 1 FROM u", [".given", ".u"]),
        ("RENAME TABLE a TO b, d.c TO a", [".a", ".b", "d.c"]),
        ("EXCHANGE TABLES a AND d.b", [".a", "d.b"]),
        ("TRUNCATE t", [".t"]),
        ("TRUNCATE TABLE IF EXISTS t", [".t"]),
        ("TRUNCATE ALL TABLES FROM d", ["ALL.", "d."]),
        ("DELETE FROM t WHERE s = 'FROM x'", [".t"]),
        ("UPDATE d.t SET n = 1 WHERE 1", ["d.t"]),
        ("DROP TABLE IF EMPTY a, b SYNC", [".a", ".b"]),
        ("DROP DATABASE IF EXISTS d", ["d."]),
        ("DETACH TABLE t PERMANENTLY", [".t"]),
        ("CREATE OR REPLACE TABLE t (n UInt8) ENGINE = Null", [".t"]),
        ("DROP TABLE 'never closed", []),
        ("CREATE TABLE t (n UInt8)", None),
        ("SELECT 'DROP TABLE t' FROM t", None),
    ],
)
def test_the_tables_of_a_statement_are_found(text, names):
    """By its tokens. Reads and CREATE concern no row that is held."""
    found = sorted(map(".".join, named_tables(text.encode(), {"t": "given"})))
    assert (found if changes_tables(outline(text.encode())) else None) == names


@pytest.mark.parametrize(
    ("statement", "table", "column", "expected"),
    [
        ("ALTER TABLE t RENAME COLUMN n TO m", "t", "m", [1]),
        ("TRUNCATE TABLE t", "t", "n", []),
        ("DELETE FROM t WHERE n = 1", "t", "n", []),
        ("EXCHANGE TABLES u AND t", "u", "n", [1]),
        ("RENAME TABLE t TO old", "old", "n", [1]),
    ],
)
async def test_it_ends_as_it_would_directly(start_sidecar, database, statement, table, column, expected):
    """Under an administrator's login, which the sidecar does not know, and with the statement in the body."""
    for name in "tu":
        await database.query(f"CREATE TABLE {name} (n UInt64) ENGINE = MergeTree ORDER BY ()")
    sidecar = await start_sidecar(batch=SLOW)
    assert await insert(sidecar, 1) == "buffered"
    reply = await send(sidecar, body=statement.encode(), headers=basic("admin", "pw"))
    assert (fate(reply), reply.headers["X-Sidecar-Flushed"]) == ("passed", "1")
    assert await sidecar.field("t", "backlog_rows") == 0
    assert await database.column(table, column) == expected


async def test_the_next_row_is_read_the_new_way(start_sidecar, database):
    """300 is refused right after its column was narrowed."""
    await database.create("t", "n UInt64, v UInt64")
    sidecar = await start_sidecar()
    await sidecar.ingest("t", [{"n": 1, "v": 3}])
    assert fate(await send(sidecar, "ALTER TABLE t MODIFY COLUMN v UInt8")) == "passed"
    assert (await sidecar.post("t", [{"n": 2, "v": 300}])).status == 400


async def test_a_repair_does_not_wait_for_the_rows_that_need_it(start_sidecar, database):
    """Nor does a paused table hold up a statement. The reply says that rows were left."""
    await database.create("t")
    sidecar = await start_sidecar(server={"wait_timeout": "1h"})
    await database.break_table("t")
    await insert(sidecar, 1)
    await eventually(lambda: sidecar.field("t", "state"), "backoff")
    repair = await send(sidecar, "ALTER TABLE t MODIFY SETTING table_readonly = 0")
    await lands(database, [1])
    await sidecar.ops("POST", "pause", table="t")
    await insert(sidecar, 2)
    paused = await send(sidecar, "ALTER TABLE t ADD COLUMN a UInt8")
    assert [(r.status, r.headers["X-Sidecar-Flushed"]) for r in (repair, paused)] == [(200, "0")] * 2


async def test_only_the_named_tables_are_flushed_and_only_for_a_real_login(start_sidecar, database):
    """A wrong password flushes nothing; a statement on the database flushes all."""
    for name in "tu":
        await database.create(name)
    sidecar = await start_sidecar(batch=SLOW)
    await insert(sidecar, 1)
    assert fate(await send(sidecar, "TRUNCATE t", headers=basic("admin", "wrong"))) == 516
    assert fate(await send(sidecar, "TRUNCATE u")) == "passed"
    assert await sidecar.field("t", "backlog_rows") == 1
    assert fate(await send(sidecar, f"TRUNCATE ALL TABLES FROM {database.name}")) == "passed"
    assert (await sidecar.field("t", "backlog_rows"), await database.count("t")) == (0, 0)
