"""A login in `logins` can have buffered only what its own grants let it insert."""

import pytest

from sidecar.api.protocol import grants
from sidecar.testing import EngineUser, eventually, own_engine
from sidecar.testing.engines import users
from tests.api.protocol.support import basic, insert, lands

USERS = {
    "writer": EngineUser("w", ["GRANT INSERT ON shop.t", "GRANT INSERT ON shop.later"]),
    "reader": EngineUser("r", ["GRANT SELECT ON shop.*"]),
    "readonly": EngineUser("o", settings={"readonly": 1}),
    "partial": EngineUser("p", ["GRANT INSERT(n) ON shop.t"]),
}
LOGINS = [{"user": name, "password": user.password} for name, user in USERS.items()]
ONLY_N = "INSERT INTO t (n) FORMAT JSONEachRow"
WRITER = basic("writer", "w")


@pytest.fixture
async def shop(tmp_path):
    async with own_engine(tmp_path, "shop", users=users(**USERS)) as (engine, database):
        await database.create("t", "n UInt8, secret String", deduplicates=False)
        yield engine, database


def settings(engine, logins=LOGINS):
    return {"url": engine.url, "database": "shop", "logins": logins}


async def fates(sidecar, n, *query):
    return [await insert(sidecar, n, *query, headers=basic(name, USERS[name].password)) for name in USERS]


async def test_the_answers_hold_through_an_outage_and_a_restart(start_sidecar, shop):
    """A login that ClickHouse has never been asked about is told to try again."""
    engine, database = shop
    await database.create("later")
    sidecar = await start_sidecar(clickhouse=settings(engine))
    assert await fates(sidecar, 1) == ["buffered", 497, 497, 497]
    assert await fates(sidecar, 2, ONLY_N) == ["buffered", 497, 497, "buffered"]

    await engine.stop()
    for n in (3, 4):
        assert await fates(sidecar, n, ONLY_N) == ["buffered", 497, 497, "buffered"]
        await sidecar.restart()
    assert (
        await insert(sidecar, 5, "INSERT INTO t (secret, n) FORMAT JSONEachRow", headers=WRITER) == "buffered"
    )
    assert await insert(sidecar, 9, "INSERT INTO later FORMAT JSONEachRow", headers=WRITER) == 202
    await engine.start()
    await lands(database, [1, 2, 2, 3, 3, 4, 4, 5])
    await sidecar.stop()


@pytest.mark.parametrize("fault", ["read_only", "too_many_parts"])
async def test_a_table_that_takes_no_inserts_still_tells_the_logins_apart(start_sidecar, shop, fault):
    engine, database = shop
    await database.break_table("t", fault)
    sidecar = await start_sidecar(clickhouse=settings(engine))
    assert await fates(sidecar, 1) == ["buffered", 497, 497, 497]
    await sidecar.stop()


async def test_a_change_of_grants_is_noticed(start_sidecar, shop, monkeypatch):
    """After a pause, already by the first insert. A password that is being rotated out goes on working."""
    engine, _ = shop
    monkeypatch.setattr(grants, "REFRESH_SECONDS", 0)
    monkeypatch.setattr(grants, "STALE_SECONDS", 0)
    sidecar = await start_sidecar(
        clickhouse=settings(engine, [{"user": "writer", "password": "old"}, *LOGINS])
    )
    assert await insert(sidecar, 1, headers=basic("writer", "old")) == "buffered"
    assert await fates(sidecar, 2) == ["buffered", 497, 497, 497]
    await eventually(lambda: sidecar.field("t", "delivered_total"), 2)

    await engine.regrant(reader=EngineUser("r", ["GRANT INSERT ON shop.*"]), partial=EngineUser("changed"))
    assert await fates(sidecar, 3) == [497, "buffered", 497, 497]
    await sidecar.stop()
