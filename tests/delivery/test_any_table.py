"""Once, on tables as ClickHouse makes them: a batch in doubt is looked for, and not guessed at."""

import asyncio
import contextlib
import itertools

import pytest

from sidecar.testing import Port, Proxy, eventually
from sidecar.testing.engines import has_been_up
from sidecar.testing.proxy import writes_rows
from tests.delivery.support import (
    NO_RETRY,
    UNCHECKED_VIEWS,
    drained,
    lines,
    numbers_in,
    order,
    replay,
    store,
    stuck,
    tokens_sent,
    without,
)
from tests.servers import Login, own_engine, running, users

TEN = list(range(10))
PLAIN = "ENGINE = MergeTree ORDER BY n"
WINDOW = "SETTINGS non_replicated_deduplication_window = 1000"
NO_LOG = {"log_queries": 0}


@pytest.fixture
def interrupt(start_sidecar):
    """Starts a sidecar whose first insert gets no reply, and which then waits for `resume`.

    With `lands=False`, that insert never reaches ClickHouse.
    """
    proxies = contextlib.AsyncExitStack()

    async def send(database, body, *, lands=True, settings={}, **sections):  # noqa: B006
        await has_been_up(database.url)
        proxy = await proxies.enter_async_context(running(Proxy(database.url)))
        clickhouse = {"url": proxy.url, "database": database.name, "settings": settings}
        sidecar = await start_sidecar(clickhouse=clickhouse, backoff=NO_RETRY, **sections)
        if lands:
            proxy.lose_replies()
        else:
            proxy.hang(writes_rows)
        await store(sidecar, "t", body)
        if not lands:
            await eventually(lambda: tokens_sent(proxy))
            await proxy.stop()
            proxy.release()
            await proxy.start()
        await stuck(sidecar, "t", kind="server")
        context = sidecar.app.context
        context.tenants.by_name["default"].health.retry_at = 0
        return sidecar, proxy

    send.proxies = proxies
    return send


@pytest.fixture(autouse=True)
async def close_proxies(interrupt):
    async with interrupt.proxies:
        yield


async def resume_and_get_outcomes(sidecar):
    """Lets the lane go on, and returns what it found out."""
    await sidecar.reload(backoff={"initial": "20ms", "max": "100ms"})
    await order(sidecar, "resume", table="t")
    await drained(sidecar, "t")
    outcomes = ("resent", "landed", "not_landed", "partly_landed", "unknown")
    return [x for x in outcomes if await sidecar.metric("sidecar_batches_in_doubt_total", {"outcome": x})]


@pytest.mark.parametrize("lands", [True, False], ids=["landed", "not landed"])
@pytest.mark.parametrize("engine", [PLAIN, "ENGINE = SummingMergeTree ORDER BY tuple()", "ENGINE = Memory"])
async def test_the_query_log_tells(interrupt, database, engine, lands):
    """For any engine, and whatever others insert meanwhile."""
    await database.query(f"CREATE TABLE t (n UInt64) {engine}")
    sidecar, _ = await interrupt(database, lines(TEN), lands=lands)
    await database.query("INSERT INTO t SELECT number FROM numbers(10)")
    assert await resume_and_get_outcomes(sidecar) == ["landed" if lands else "not_landed"]
    assert await database.query("SELECT sum(n) AS total FROM t") == [{"total": 90}]


async def test_a_table_that_is_away_for_a_moment_is_asked_again(interrupt, database):
    await database.query(f"CREATE TABLE t (n UInt64) {PLAIN}")
    sidecar, proxy = await interrupt(database, lines(TEN), settings=NO_LOG)

    def reads_back(request):
        return b"WITH ` batch`" in request.text

    proxy.hang(reads_back)
    await order(sidecar, "resume", table="t")
    await eventually(lambda: any(map(reads_back, proxy.requests)))
    await database.query("RENAME TABLE t TO away")
    proxy.release()
    await stuck(sidecar, "t", code=60)
    await database.query("RENAME TABLE away TO t")
    assert (await resume_and_get_outcomes(sidecar), await database.column("t")) == (["landed"], TEN)


async def test_a_doubt_is_settled_while_its_table_refuses_inserts(interrupt, database):
    """Otherwise the batch would be parked in doubt, and later rows could hide whether it has landed."""
    await database.query(f"CREATE TABLE t (n UInt64) {PLAIN} {WINDOW}")
    sidecar, _ = await interrupt(database, lines(TEN))
    await database.break_table("t")
    assert (await resume_and_get_outcomes(sidecar))[-1] == "landed"
    assert await database.column("t") == TEN


async def test_a_token_that_has_left_its_window(interrupt, database):
    await database.query(
        f"CREATE TABLE t (n UInt64) {PLAIN} SETTINGS non_replicated_deduplication_window = 2"
    )
    sidecar, _ = await interrupt(database, lines(TEN))
    for n in (10, 11):
        await database.query(f"INSERT INTO t VALUES ({n})")
    assert (await resume_and_get_outcomes(sidecar), await database.column("t")) == (
        ["landed"],
        list(range(12)),
    )


async def test_a_window_that_came_too_late(interrupt, database):
    await database.query(f"CREATE TABLE t (n UInt64) {PLAIN}")
    sidecar, _ = await interrupt(database, lines(TEN))
    await database.query("ALTER TABLE t MODIFY SETTING non_replicated_deduplication_window = 1000")
    assert (await resume_and_get_outcomes(sidecar), await database.column("t")) == (["landed"], TEN)


async def test_a_partition_key_from_the_clock(interrupt, database):
    columns = "n UInt64, at DateTime64(6) DEFAULT now64(6)"
    await database.query(f"CREATE TABLE t ({columns}) {PLAIN} PARTITION BY toString(at) {WINDOW}")
    sidecar, _ = await interrupt(database, lines(TEN))
    assert (await resume_and_get_outcomes(sidecar), await database.column("t")) == (["landed"], TEN)


async def test_an_attempt_that_still_runs_is_waited_for(start_sidecar, database):
    """The sidecar has given up on the reply, and the insert lands after that."""
    await database.query(f"CREATE TABLE t (n UInt64, slow UInt8 MATERIALIZED sleepEachRow(0.25)) {PLAIN}")
    sidecar = await start_sidecar(clickhouse={"timeout": "2s"})
    await store(sidecar, "t", lines(TEN))
    await drained(sidecar, "t")
    assert await database.column("t") == TEN
    assert await sidecar.metric("sidecar_batches_in_doubt_total", {"outcome": "landed"}) == 1


TYPES = (
    "n UInt64, s LowCardinality(Nullable(String)), f Float32 DEFAULT nan, "
    "m Map(String, Array(Decimal(9, 2))), "
    "id UUID DEFAULT generateUUIDv4(), at DateTime DEFAULT now(), e UInt8 EPHEMERAL 3, "
    "x UInt64 MATERIALIZED n * e, a ALIAS n + 1, it Nested(k String, v Float64), d Date DEFAULT '2026-01-02'"
)
ODD_ROWS = (
    b'{"n":1,"s":"a\\u0000","f":0.1,"m":{"z":[1.239],"a":[]},"it.k":["x"],"it.v":[-0.0]}\n{"n":2}\n{"n":2}\n'
)


@pytest.mark.parametrize("lands", [True, False], ids=["landed", "not landed"])
@pytest.mark.parametrize("partition", ["tuple()", "(n, d)", "toDate(at)"])
async def test_the_rows_are_read_back(interrupt, database, partition, lands):
    """Without a log. An equal batch came before, and another writer's rows came after."""
    await database.query(f"CREATE TABLE t ({TYPES}) {PLAIN} PARTITION BY {partition}")
    await database.query("SYSTEM STOP MERGES t")
    await database.query(f"INSERT INTO t FORMAT JSONEachRow\n{ODD_ROWS.decode()}")
    sidecar, _ = await interrupt(database, ODD_ROWS, lands=lands, settings=NO_LOG)
    await database.query("INSERT INTO t (n) VALUES (3)")
    assert await resume_and_get_outcomes(sidecar) == ["landed" if lands else "not_landed"]
    assert await database.column("t") == [1, 1, 2, 2, 2, 2, 3]


async def test_rows_that_have_been_merged_are_read_back(interrupt, database):
    await database.query(f"CREATE TABLE t (n UInt64) {PLAIN}")
    await database.query("INSERT INTO t SELECT number FROM numbers(10)")
    sidecar, _ = await interrupt(database, lines(TEN), settings=NO_LOG)
    await database.query("OPTIMIZE TABLE t FINAL")
    assert (await resume_and_get_outcomes(sidecar), await database.column("t")) == (
        ["landed"],
        sorted(TEN * 2),
    )


@pytest.mark.parametrize(
    "table",
    [
        f"(n UInt64, at DateTime, v UInt64 TTL at + INTERVAL 1 DAY) {PLAIN}",
        f"(n UInt64, at DateTime, v UInt64) {PLAIN} TTL at + INTERVAL 1 DAY GROUP BY n SET v = sum(v)",
    ],
    ids=["of a column", "that groups"],
)
async def test_rows_that_a_ttl_has_changed_are_not_sent_again(interrupt, database, table):
    await database.query(f"CREATE TABLE t {table}")
    body = 2 * b'{"n":1,"at":"2020-01-01 00:00:00","v":1}\n'
    sidecar, _ = await interrupt(database, body, settings=NO_LOG)
    await database.query("OPTIMIZE TABLE t FINAL")
    values = await database.column("t", "v")
    assert (await resume_and_get_outcomes(sidecar), await database.column("t", "v")) == (["unknown"], values)


async def test_rows_in_another_time_zone_are_not_sent_again(interrupt, database):
    """The query that reads them back need not see a time, or its day, as the insert did."""
    await database.query(f"CREATE TABLE t (n UInt64, at DateTime) {PLAIN} PARTITION BY toDate(at)")
    settings = NO_LOG | {"session_timezone": "Pacific/Kiritimati"}
    sidecar, _ = await interrupt(database, b'{"n":1,"at":"2026-01-01 01:00:00"}\n', settings=settings)
    assert await resume_and_get_outcomes(sidecar) in (["landed"], ["unknown"])
    assert await database.column("t") == [1]


async def test_only_the_missing_partitions_are_sent(interrupt, database):
    """A crash can leave some partitions committed, which dropping the others imitates."""
    await database.query(f"CREATE TABLE t (n UInt64) {PLAIN} PARTITION BY n % 3")
    sidecar, _ = await interrupt(database, lines(TEN), lands=False, settings=NO_LOG)
    await database.query("INSERT INTO t VALUES (0), (3), (6), (9)")
    assert (await resume_and_get_outcomes(sidecar), await database.column("t")) == (["partly_landed"], TEN)


async def test_a_view_that_has_failed_after_its_source_is_completed(start_sidecar, database):
    """The table fails until the view is mended. No table has a window, and none gets a row twice."""
    for table in ("t", "later"):
        await database.query(f"CREATE TABLE {table} (n UInt64) {PLAIN}")
    await database.query(f"CREATE TABLE out (n UInt64, CONSTRAINT k CHECK n > 100) {PLAIN}")
    await database.query("CREATE MATERIALIZED VIEW v TO out AS SELECT n FROM t")
    await database.query("CREATE MATERIALIZED VIEW w TO later AS SELECT n FROM out")
    sidecar = await start_sidecar(tables=UNCHECKED_VIEWS)
    await store(sidecar, "t", lines(TEN))
    await stuck(sidecar, "t", kind="view", code=469, attempts=3)
    await database.query("ALTER TABLE out DROP CONSTRAINT k")
    await drained(sidecar, "t")
    assert [await database.column(table) for table in ("t", "out", "later")] == [TEN] * 3
    assert await sidecar.dead_letters() == []


async def test_equal_rows_that_cannot_be_told_apart(interrupt, database):
    """An equal batch, another writer and a merge leave no way to tell, so nothing is taken for granted."""
    await database.query(f"CREATE TABLE t (n UInt64) {PLAIN}")
    await database.query("INSERT INTO t SELECT number FROM numbers(10)")
    sidecar, _ = await interrupt(database, lines(TEN), lands=False, settings=NO_LOG)
    await database.query("INSERT INTO t VALUES (99)")
    await database.query("OPTIMIZE TABLE t FINAL")
    assert await resume_and_get_outcomes(sidecar) == ["unknown"]
    assert numbers_in(await sidecar.dead_letters(reason="in_doubt")) == TEN


async def test_a_batch_that_nothing_can_judge(interrupt, database):
    """It becomes one letter, and later rows flow. Only a replay that singles it out sends it."""
    await database.query("CREATE TABLE t (n UInt64) ENGINE = Memory")
    sidecar, _ = await interrupt(database, lines(TEN), lands=False, settings=NO_LOG)
    await store(sidecar, "t", lines([10]))
    assert (await resume_and_get_outcomes(sidecar), await database.column("t")) == (["unknown"], [10])
    (letter,) = await sidecar.dead_letters()
    assert (letter["reason"], letter["in_doubt"], numbers_in([letter])) == ("in_doubt", True, TEN)
    assert "has the engine Memory" in letter["error"] and "replay it by its id" in letter["error"]
    await replay(sidecar, "t")
    assert ([x["id"] for x in await sidecar.dead_letters()], await database.column("t")) == (
        [letter["id"]],
        [10],
    )
    await replay(sidecar, "t", id=letter["id"])
    assert (await sidecar.dead_letters(), await database.column("t")) == ([], [*TEN, 10])


async def test_a_table_that_prefers_a_repeat(interrupt, database):
    await database.query("CREATE TABLE t (n UInt64) ENGINE = Memory")
    tables = {"*.*": {"when_in_doubt": "resend"}}
    sidecar, _ = await interrupt(database, lines(TEN), settings=NO_LOG, tables=tables)
    await resume_and_get_outcomes(sidecar)
    assert (await database.column("t"), await sidecar.dead_letters()) == (sorted(TEN * 2), [])


async def test_a_crash_between_the_token_and_the_part(interrupt, tmp_path):
    """The table remembers the token and lacks the rows, so the same insert would be dropped with an OK."""
    async with own_engine(tmp_path, "d") as (engine, database):
        await database.query(f"CREATE TABLE t (n UInt64) {PLAIN} {WINDOW}")
        sidecar, proxy = await interrupt(database, lines(TEN), settings=NO_LOG)
        (part,) = await database.query("SELECT path FROM system.parts WHERE table = 't'")
        await engine.kill()
        await asyncio.to_thread((tmp_path / part["path"]).rename, tmp_path / "never committed")
        await engine.start()
        assert (await resume_and_get_outcomes(sidecar), await database.column("t")) == (["not_landed"], TEN)
        assert len(set(tokens_sent(proxy))) == 2
        await sidecar.stop()


async def test_random_sharding(interrupt, shards):
    """Each insert goes to one shard, and so does its retry. Over many inserts, both shards get rows."""
    await shards.query(f"CREATE TABLE kept (n UInt64) {PLAIN} {WINDOW}")
    await shards.query(
        "CREATE TABLE t (n UInt64) ENGINE = Distributed(both, currentDatabase(), kept, rand())"
    )
    sidecar, _ = await interrupt(shards.local, lines(TEN), settings=NO_LOG)
    assert await resume_and_get_outcomes(sidecar) == ["resent"]
    for n in range(10, 40):
        await sidecar.ingest("t", [{"n": n}], wait=True)
    assert await shards.local.column("t") == list(range(40))
    assert await shards.local.count("kept") not in (0, 40)


async def test_views_that_the_login_cannot_see(start_sidecar, tmp_path):
    """They reach one shard twice, where a token would have the second view's rows dropped."""
    port = Port()
    shard = f"<shard><replica><host>127.0.0.1</host><port>{port.number}</port></replica></shard>"
    config = f"<tcp_port>{port.number}</tcp_port><remote_servers><own>{shard}</own></remote_servers>"
    login = Login("pw", ["GRANT INSERT, SELECT ON d.t"], {"prefer_localhost_replica": 0})
    options = {"config": f"<clickhouse>{config}</clickhouse>", "users": users(app=login)}
    async with own_engine(tmp_path, "d", **options) as (engine, database):
        await database.query("CREATE TABLE t (n UInt64) ENGINE = Null")
        await database.query(f"CREATE TABLE kept (n UInt64) {PLAIN} {WINDOW}")
        await database.query("CREATE TABLE out (n UInt64) ENGINE = Distributed(own, d, kept)")
        for half in (0, 1):
            select = f"SELECT n FROM t WHERE n % 2 = {half}"
            await database.query(f"CREATE MATERIALIZED VIEW v{half} TO out AS {select}")
        clickhouse = {"url": engine.url, "database": "d", "user": "app", "password": "pw"}
        sidecar = await start_sidecar(clickhouse=clickhouse)
        await sidecar.ingest("t", lines(range(4)), wait=True)
        assert await database.column("kept") == [0, 1, 2, 3]
        await sidecar.stop()


@pytest.mark.parametrize("settings", [(), (("materialized_views_ignore_errors", "1"),)], ids=["", "ignoring"])
@pytest.mark.parametrize("window", ["", WINDOW], ids=["plain", "windows"])
async def test_a_row_that_a_view_refuses_costs_that_row(start_sidecar, database, window, settings):
    """Its neighbours reach every table once, later rows flow, and a replay adds it to each table once."""
    for table in ("t", "first", "picky"):
        await database.query(f"CREATE TABLE {table} (n UInt64, ok UInt8 DEFAULT 1) {PLAIN} {window}")
    await database.query("CREATE MATERIALIZED VIEW a TO first AS SELECT n FROM t")
    await database.query("CREATE MATERIALIZED VIEW b TO picky AS SELECT n FROM t WHERE NOT throwIf(NOT ok)")
    sidecar = await start_sidecar()
    for body in (lines(range(6), refused={3}), lines([6], refused={6}), lines([7])):
        await store(sidecar, "t", body, settings=settings)
        await drained(sidecar, "t")
    assert [await database.column(table) for table in ("t", "first", "picky")] == [
        without(range(8), {3, 6})
    ] * 3
    letters = await sidecar.dead_letters(reason="bad_row")
    assert numbers_in(letters) == [3, 6] and all(f"the view {database.name}.b" in x["error"] for x in letters)
    await database.query("ALTER TABLE b MODIFY QUERY SELECT n FROM t")
    await replay(sidecar, "t")
    assert [await database.column(table) for table in ("t", "first", "picky")] == [list(range(8))] * 3


async def test_a_batch_that_is_not_in_doubt_costs_two_queries(start_sidecar, database, proxy):
    """They are the look at the table, and the insert. A usual rollup needs no dry run."""
    await database.query(f"CREATE TABLE t (n UInt64) {PLAIN}")
    await database.query(f"CREATE MATERIALIZED VIEW v {PLAIN} AS SELECT n, count() AS c FROM t GROUP BY n")
    sidecar = await start_sidecar(clickhouse={"url": proxy.url})
    for n in range(5):
        await store(sidecar, "t", lines([n]))
        await drained(sidecar, "t")
    inserts = [place for place, sent in enumerate(proxy.requests) if writes_rows(sent)]
    assert min(later - earlier for earlier, later in itertools.pairwise(inserts)) == 2
