"""The dry run of a view refuses the rows that a real insert would, and no others."""

import pytest

from tests.delivery.support import drained, lines, numbers_in, store
from tests.servers import Login, own_engine, users

COLUMNS = "n UInt64, s String"
NUMBER_AND_TEXT = b'{"n":1,"s":"1"}\n{"n":2,"s":"x"}\n'


@pytest.fixture
def deliver(start_sidecar, database):
    """Sends a body to the table `t`, and returns what `out` then holds and the numbers of the letters."""

    async def send(body, **shape):
        sidecar = await start_sidecar()
        await store(sidecar, "t", body, **shape)
        await drained(sidecar, "t")
        return await database.column("out"), numbers_in(await sidecar.dead_letters())

    return send


async def test_an_alias_column_is_not_computed(deliver, database):
    await database.create("t", COLUMNS)
    await database.create("out", f"{COLUMNS}, parsed UInt64 ALIAS toUInt64(s), CONSTRAINT k CHECK n > 0")
    await database.query("CREATE MATERIALIZED VIEW v TO out AS SELECT n, s FROM t")
    assert await deliver(NUMBER_AND_TEXT) == ([1, 2], [])


async def test_a_view_never_meets_the_rows_that_an_earlier_one_leaves_out(deliver, database):
    for table in ("t", "middle", "out"):
        await database.create(table, COLUMNS)
    first = "SELECT sum(n) AS n, s FROM t GROUP BY s HAVING n = 1"
    await database.query(f"CREATE MATERIALIZED VIEW v TO middle AS {first}")
    await database.query("CREATE MATERIALIZED VIEW w TO out AS SELECT n, s FROM middle WHERE toUInt64(s) > 0")
    assert await deliver(NUMBER_AND_TEXT) == ([1], [])


async def test_an_omitted_member_of_a_nested_column_is_as_long_as_the_others(deliver, database):
    await database.create("t", "n UInt64, it Nested(k String, v UInt8)")
    await database.create("out")
    select = "SELECT length(it.k) + it.v AS n FROM t ARRAY JOIN it.k, it.v"
    await database.query(f"CREATE MATERIALIZED VIEW v TO out AS {select}")
    body = b'{"n":1,"it.k":[]}\n{"n":2,"it.k":["a","bb"]}\n'
    assert await deliver(body, columns="(n, `it.k`)") == ([1, 2], [])


@pytest.mark.parametrize("expression", ["6 / n", "toUInt64(ratio)"])
async def test_an_infinity_that_must_become_an_integer(deliver, database, expression):
    await database.create("t", "n UInt64, ratio Float64 MATERIALIZED 6 / n")
    await database.create("out", "x UInt64, n UInt64 ALIAS x")
    await database.query(f"CREATE MATERIALIZED VIEW v TO out AS SELECT {expression} AS x FROM t")
    assert await deliver(lines([0, 2])) == ([3], [0])


async def test_keywords_in_the_text_of_a_column(deliver, database):
    await database.create("t", COLUMNS)
    odd = "e Enum8('no DEFAULT set' = 1), d String DEFAULT 'a TTL b' COMMENT 'the DEFAULT one'"
    await database.create("out", f"n UInt64, {odd}")
    await database.query("CREATE MATERIALIZED VIEW v TO out AS SELECT toUInt64(s) AS n FROM t")
    assert await deliver(NUMBER_AND_TEXT) == ([1], [2])


async def test_a_login_that_may_not_make_dry_runs(start_sidecar, tmp_path):
    """Without CREATE TEMPORARY TABLE it can run a view on no rows, but not on ours. They land unchecked."""
    login = Login("pw", ["GRANT INSERT, SELECT ON d.*"])
    async with own_engine(tmp_path, "d", users=users(app=login)) as (engine, database):
        for table in ("t", "out"):
            await database.create(table)
        await database.query("CREATE MATERIALIZED VIEW v TO out AS SELECT intDiv(6, n) AS n FROM t")
        clickhouse = {"url": engine.url, "database": "d", "user": "app", "password": "pw"}
        sidecar = await start_sidecar(clickhouse=clickhouse)
        await store(sidecar, "t", lines([1, 2]))
        await drained(sidecar, "t")
        assert await database.column("out") == [3, 6]
        await sidecar.stop()
