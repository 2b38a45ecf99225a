"""A batch that may have been written keeps its bounds and token, whatever happens next."""

import pytest

from sidecar.testing import Proxy
from tests.delivery.support import (
    CHECKED,
    NO_RETRY,
    UNCHECKED_VIEWS,
    ParkAtOnce,
    drained,
    lines,
    numbers_in,
    order,
    replay,
    returned,
    store,
    stuck,
    tokens_sent,
    without,
)

TEN = list(range(10))


@pytest.fixture
def lose_reply(start_sidecar, database, proxy):
    """Starts a sidecar whose first insert is run but not answered, and which then waits for `resume`."""

    async def lose(body, shape={}, **sections):  # noqa: B006
        await database.create("t", CHECKED)
        sidecar = await start_sidecar(clickhouse={"url": proxy.url}, backoff=NO_RETRY, **sections)
        proxy.lose_replies()
        await store(sidecar, "t", body, **shape)
        await stuck(sidecar, "t", kind="server")
        return sidecar

    return lose


async def test_a_lost_reply(lose_reply, database, proxy):
    """The same batch goes again under the same token, though more rows have come meanwhile."""
    sidecar = await lose_reply(lines(TEN))
    await store(sidecar, "t", lines([10]))
    await order(sidecar, "resume", table="t")
    await drained(sidecar, "t")
    first, again, other = tokens_sent(proxy)
    assert first == again != other
    assert await database.column("t") == [*TEN, 10]


async def test_a_lost_refusal(lose_reply, database):
    """In an unchanged table the first try met the same bad row, so the batch is searched as usual."""
    sidecar = await lose_reply(lines(TEN, refused={3}))
    await order(sidecar, "resume", table="t")
    await drained(sidecar, "t")
    assert await database.column("t") == without(TEN, {3})
    assert [(x["reason"], numbers_in([x])) for x in await sidecar.dead_letters()] == [("bad_row", [3])]


async def test_a_lost_reply_and_then_an_alter(lose_reply, database):
    """The changed table refuses the batch before it looks at the token, but the query log has the answer."""
    sidecar = await lose_reply(lines(TEN))
    await database.query("ALTER TABLE t ADD CONSTRAINT late CHECK n != 3")
    await sidecar.reload(backoff={"initial": "20ms"})
    await drained(sidecar, "t")
    assert (await database.column("t"), await sidecar.dead_letters()) == (TEN, [])


async def test_a_lost_reply_and_then_no_memory(lose_reply, database, proxy):
    """Code 241 says nothing of the first try, so the batch is not split."""
    sidecar = await lose_reply(lines(TEN))
    starved = {"max_memory_usage": 1, "max_untracked_memory": 0}
    await sidecar.reload(clickhouse={"settings": starved}, backoff={"initial": "20ms", "max": "50ms"})
    await stuck(sidecar, "t", code=241, attempts=2)
    await sidecar.reload(clickhouse={"settings": {"max_memory_usage": 0}})
    await drained(sidecar, "t")
    assert (await database.column("t"), len(set(tokens_sent(proxy)))) == (TEN, 1)


@pytest.mark.parametrize("token", ["", "the client's"])
async def test_a_lost_reply_and_then_a_broken_table(lose_reply, database, token):
    """The written batch is parked whole, and returns without a repeat."""
    sidecar = await lose_reply(lines(TEN), {"token": token}, with_plugins={"park": ParkAtOnce})
    await database.break_table("t")
    await store(sidecar, "t", lines([10, 11]))
    await order(sidecar, "resume", table="t")
    await drained(sidecar, "t")
    letters = await sidecar.dead_letters(reason="parked")
    assert [(x["rows"], x["in_doubt"]) for x in letters] == [(10, True), (1, False), (1, False)]
    await database.heal("t")
    await order(sidecar, "resume", table="t")
    await returned(sidecar, "t")
    assert (await database.column("t"), await sidecar.dead_letters()) == ([*TEN, 10, 11], [])


async def test_failover_keeps_the_token(start_sidecar, database, proxy):
    """A batch whose reply one replica lost goes to the next under the same token."""
    await database.create("t")
    second = Proxy(database.url)
    await second.start()
    try:
        sidecar = await start_sidecar(clickhouse={"url": [proxy.url, second.url]})
        proxy.lose_replies()
        await sidecar.ingest("t", lines(TEN), wait=True)
        assert len(tokens_sent(proxy)) == 1
        assert tokens_sent(second) == tokens_sent(proxy)
        await second.stop()
        await sidecar.ingest("t", lines([10]), wait=True)
        assert await database.column("t") == [*TEN, 10]
    finally:
        await second.stop()


async def test_a_failing_view(start_sidecar, database):
    """It holds the lane, makes no letters though its code is a row's, and repeats nothing in either table."""
    await database.create("t", deduplicates=False)
    await database.create("target", "n UInt64, CONSTRAINT small CHECK n > 100", deduplicates=False)
    await database.query("CREATE MATERIALIZED VIEW v TO target AS SELECT n FROM t")
    sidecar = await start_sidecar()
    await store(sidecar, "t", lines(TEN))
    await stuck(sidecar, "t", kind="view", code=469, attempts=3)
    await database.query("ALTER TABLE target DROP CONSTRAINT small")
    await drained(sidecar, "t")
    assert (await database.column("t"), await database.column("target")) == (TEN, TEN)
    assert await sidecar.dead_letters() == []


async def test_an_error_that_echoes_a_zero_byte(start_sidecar, database):
    """Even if that cuts the message short, the bad row is found, in a table and in a view."""
    await database.create("plain", "n UInt64, ip IPv4")
    await database.create("viewed", "n UInt64, ip String")
    await database.query("CREATE MATERIALIZED VIEW v ENGINE = Null AS SELECT toIPv4(ip) AS x FROM viewed")
    sidecar = await start_sidecar()
    for table in ("plain", "viewed"):
        await store(sidecar, table, b'{"n":1,"ip":"10.0.0.1"}\n{"n":2,"ip":"a\\u0000b"}\n')
        await drained(sidecar, table)
        assert await database.column(table) == [1]
    assert numbers_in(await sidecar.dead_letters()) == [2, 2]


async def test_skip(start_sidecar, database):
    """The stuck batch becomes a letter that keeps its token, and the rows behind it flow."""
    await database.create("t")
    await database.query("CREATE MATERIALIZED VIEW v ENGINE = Null AS SELECT throwIf(n = 3) AS x FROM t")
    sidecar = await start_sidecar(tables=UNCHECKED_VIEWS)
    await store(sidecar, "t", lines(TEN))
    await stuck(sidecar, "t", kind="view")
    await store(sidecar, "t", lines([10]))
    await order(sidecar, "skip", table="t")
    await drained(sidecar, "t")
    (letter,) = await sidecar.dead_letters()
    assert (letter["reason"], letter["code"], letter["rows"], letter["in_doubt"]) == (
        "skipped",
        395,
        10,
        True,
    )
    await database.query("DROP VIEW v")
    await replay(sidecar, "t")
    assert (await database.column("t"), await sidecar.dead_letters()) == ([*TEN, 10], [])


async def test_a_client_token_with_bad_rows(start_sidecar, database):
    """A retry of the request repeats no good row, and the token drops none of its letters on replay."""
    await database.create("t", CHECKED)
    sidecar = await start_sidecar()
    body = lines(TEN, refused={2, 7})
    await store(sidecar, "t", body, token="mine")
    await drained(sidecar, "t")
    ids = [letter["id"] for letter in await sidecar.dead_letters()]
    await store(sidecar, "t", body, token="mine")
    await drained(sidecar, "t")
    assert await database.column("t") == without(TEN, {2, 7})
    await database.query("ALTER TABLE t DROP CONSTRAINT is_ok")
    for one in ids:
        await replay(sidecar, "t", id=one)
    assert await database.column("t") == TEN


async def test_a_client_token_on_a_request_that_is_one_bad_row(start_sidecar, database):
    """The letter is the whole request, so it keeps the token, and a replay does not repeat a retry."""
    await database.create("t", CHECKED)
    sidecar = await start_sidecar()
    await store(sidecar, "t", lines([1], refused={1}), token="mine")
    await drained(sidecar, "t")
    await database.query("ALTER TABLE t DROP CONSTRAINT is_ok")
    await store(sidecar, "t", lines([1], refused={1}), token="mine")
    assert await replay(sidecar, "t") == 1
    assert await database.column("t") == [1]


async def test_a_client_token_through_parking(start_sidecar, database):
    """A request that was parked twice over, as a client's retry would be, arrives once."""
    await database.create("t")
    await database.break_table("t")
    sidecar = await start_sidecar(with_plugins={"park": ParkAtOnce})
    for token in ("a", "a", "b"):
        await store(sidecar, "t", lines([1, 2] if token == "a" else [3, 4]), token=token)
    await drained(sidecar, "t")
    assert [letter["rows"] for letter in await sidecar.dead_letters()] == [2, 2, 2]
    await database.heal("t")
    await returned(sidecar, "t")
    assert await database.column("t") == [1, 2, 3, 4]


async def test_a_bad_row_in_the_last_of_several_partitions(start_sidecar, database):
    """The refused insert has not left the first partitions behind."""
    await database.query(
        "CREATE TABLE t (n UInt64) ENGINE = MergeTree PARTITION BY n ORDER BY intDiv(1, 4 - n)"
    )
    sidecar = await start_sidecar()
    await store(sidecar, "t", lines(range(5)))
    await drained(sidecar, "t")
    assert (await database.column("t"), numbers_in(await sidecar.dead_letters())) == ([0, 1, 2, 3], [4])
