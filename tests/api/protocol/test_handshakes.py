"""What clients ask before they insert is answered through an outage, and nothing else is."""

import pytest

from sidecar.api.protocol.handshakes import MAX_REPLY_BYTES, HandshakeCache
from sidecar.api.protocol.outlines import changes_database, changes_session, creates_if_absent, outline
from tests.api.protocol.support import basic, fate, insert, lands, send
from tests.servers import Login, engine_with

clickhouse_url = engine_with(other=Login("x"))


@pytest.mark.parametrize(
    ("text", "changes", "moves"),
    [
        ("use a", True, True),
        ("-- c\nSET ROLE r", True, False),
        ("CREATE OR REPLACE TEMPORARY TABLE t (n UInt8)", True, False),
        ("BEGIN TRANSACTION", True, False),
        ("CREATE TABLE temporary (n UInt8)", False, False),
        ("SELECT 'SET a = 1'", False, False),
    ],
)
def test_statements_that_leave_state_in_a_session_are_known(text, changes, moves):
    """By their tokens, not by their text."""
    words = outline(text.encode())
    assert (changes_session(words), changes_database(words)) == (changes, moves)


async def test_the_last_good_reply_stands_in(start_sidecar, database, proxy):
    """For a new session and after a restart; not for another login, format or database, nor for data."""
    await database.create("t")
    sidecar, stranger = await start_sidecar(clickhouse={"url": proxy.url}), basic("other", "x")
    await send(sidecar, "DESCRIBE t")
    await database.query("ALTER TABLE t ADD COLUMN added String")
    good = await send(sidecar, "DESCRIBE t", session_id=database.name, query_id="1")
    assert b"added" in good.body and "X-Sidecar-Remembered" not in good.headers
    await send(sidecar, "DESCRIBE t", headers=stranger)
    await send(sidecar, "SELECT count() FROM t")
    assert fate(await send(sidecar, "DESCRIBE nothing")) == 60

    await proxy.stop()
    await sidecar.restart()
    again = await send(sidecar, "DESCRIBE t", session_id="new", query_id="2")
    assert (again.body, again.headers["Content-Type"]) == (good.body, good.headers["Content-Type"])
    assert (again.headers["X-Sidecar-Remembered"], again.headers["X-ClickHouse-Query-Id"]) == ("1", "2")
    for query, options in [
        ("DESCRIBE t", {"headers": stranger}),
        ("DESCRIBE t", {"default_format": "JSON"}),
        ("DESCRIBE t", {"database": "default"}),
        ("DESCRIBE nothing", {}),
        ("SELECT count() FROM t", {}),
    ]:
        assert fate(await send(sidecar, query, **options)) == 210
    pings = [
        await sidecar.request("GET", f"{sidecar.url}/ping", headers=headers) for headers in ({}, stranger)
    ]
    assert [ping.status for ping in pings] == [200, 503]


async def test_a_missing_table_is_described_while_its_inserts_are_buffered(start_sidecar, database):
    """So a client that asks first goes on through a migration. Any other missing table is an error."""
    for table in ("t", "unused"):
        await database.create(table)
    sidecar, stranger = await start_sidecar(), basic("other", "x")
    questions = ["DESCRIBE t", f"DESC TABLE `{database.name}`.t FORMAT JSON", "DESCRIBE unused"]
    good = [await send(sidecar, question) for question in questions]
    assert await insert(sidecar, 1) == "buffered"
    await lands(database, [1])
    await database.query("RENAME TABLE t TO old, unused TO older")

    again = [await send(sidecar, question) for question in questions]
    assert [reply.body for reply in again[:2]] == [reply.body for reply in good[:2]]
    assert again[0].headers["X-Sidecar-Remembered"] == "1"
    assert fate(again[2]) == fate(await send(sidecar, "DESCRIBE t", headers=stranger)) == 60
    assert (await send(sidecar, "EXISTS t")).body == b"0\n"

    await database.query("CREATE TABLE t (n UInt64, added String) ENGINE = Memory")
    assert b"added" in (await send(sidecar, "DESCRIBE t")).body


async def test_a_server_that_is_out_of_memory_counts_as_away(start_sidecar):
    """For a question that it has answered before."""
    sidecar, question = await start_sidecar(), "SELECT name, value FROM system.settings LIMIT 99"
    assert fate(await send(sidecar, question, max_untracked_memory=0, max_memory_usage=1)) == 241
    good = await send(sidecar, question, max_untracked_memory=0)
    assert (await send(sidecar, question, max_untracked_memory=0, max_memory_usage=1)).body == good.body


async def test_a_hung_server_is_not_waited_for(start_sidecar, proxy, patience):
    """If there is a reply to stand in."""
    sidecar = await start_sidecar(clickhouse={"url": proxy.url})
    await send(sidecar, "SELECT 1")
    patience(0.1)
    proxy.hang()
    assert (await send(sidecar, "SELECT 1")).body == b"1\n"
    assert (await sidecar.request("GET", f"{sidecar.url}/ping")).body == b"Ok.\n"


async def test_the_cache_is_bounded(start_sidecar):
    """The oldest replies make room."""
    state = (await start_sidecar()).app.context.namespace.state
    cache = HandshakeCache(state)
    for question in range(40):
        await cache.put(question, bytes(MAX_REPLY_BYTES), {})
    restarted = HandshakeCache(state)
    kept = [question for question in range(40) if await restarted.get(question)]
    assert 39 in kept and len(kept) * MAX_REPLY_BYTES <= 8 << 20


async def test_create_if_not_exists_is_confirmed_only_for_what_exists(start_sidecar, database, proxy):
    """Because it was created or is in use; not once it, or its database, has been dropped."""
    await database.create("t")
    sidecar, other = await start_sidecar(clickhouse={"url": proxy.url}), f"{database.name}_other"

    async def create(name):
        what = "DATABASE" if name == other else "TABLE"
        columns = "" if name == other else "(n UInt8) ENGINE = Memory"
        return fate(await send(sidecar, "", f"CREATE {what} IF NOT EXISTS {name} {columns}".encode()))

    assert await insert(sidecar, 1) == "buffered"
    await lands(database, [1])
    for name in ("kept", "dropped", other, f"{other}.t"):
        assert await create(name) == "passed"
    for statement in ("DROP TABLE dropped", f"DROP DATABASE {other}"):
        assert fate(await send(sidecar, statement)) == "passed"
    await proxy.stop()
    await sidecar.restart()
    assert [await create(name) for name in ("t", f"{database.name}.`kept`")] == ["passed"] * 2
    assert [await create(name) for name in ("new", "dropped", other, f"{other}.t")] == [210] * 4


@pytest.mark.parametrize(
    ("text", "may_do_nothing"),
    [
        ("create database if not exists `a b` ENGINE = Atomic", True),
        ("CREATE TABLE IF NOT EXISTS d.t (n UInt8)", True),
        ("CREATE MATERIALIZED VIEW IF NOT EXISTS v TO t AS SELECT 1", True),
        ("CREATE TABLE t (n UInt8)", False),
        ("CREATE OR REPLACE TABLE IF NOT EXISTS t (n UInt8)", False),
        ("CREATE TEMPORARY TABLE IF NOT EXISTS t (n UInt8)", False),
    ],
)
def test_only_a_create_that_may_do_nothing_is_known(text, may_do_nothing):
    assert creates_if_absent(outline(text.encode())) is may_do_nothing
