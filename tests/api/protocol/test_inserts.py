"""Which inserts are buffered, and what their clients hear."""

import asyncio
import gzip
import json
import random
import uuid

import pytest

from sidecar.testing import eventually
from sidecar.testing.proxy import writes_rows
from tests.api.protocol.support import ENCODERS, JSON, fate, in_blocks, in_pieces, insert, lands, passed, send
from tests.servers import Login, engine_with

clickhouse_url = engine_with(other=Login())


@pytest.fixture
async def sidecar(start_sidecar, database, proxy):
    await database.create("t")
    return await start_sidecar(clickhouse={"url": proxy.url})


async def test_the_insert_is_found_wherever_it_is(sidecar, database):
    """In the URL, the body or both, in any spelling and under any compression."""
    name = database.name
    requests = [
        (JSON, b'{"n":0}', {}),
        ("", b'INSERT INTO t FORMAT JSONEachRow\n{"n":1}', {}),
        ("", b'INSERT INTO t FORMAT JSONEachRow {"n":2}', {}),
        ("INSERT INTO", b"t VALUES (3)", {}),
        ("INSERT INTO t VALUES (4)", b"", {}),
        ("INSERT INTO t VALUES (5),", b"(6)", {}),
        (' /* c */ insert -- x\n into TABLE `t` ("n") settings max_threads=1 format csv', b"7", {}),
        (f"INSERT INTO {name}.t FORMAT TSV", b"8", {"database": None}),
        ("INSERT INTO t FORMAT TSV", b"9", {"database": "no", "headers": {"X-ClickHouse-Database": name}}),
        ("INSERT INTO {d:Identifier}.{t:Identifier} VALUES", b"(10)", {"param_d": name, "param_t": "t"}),
        ("", in_blocks(b"INSERT INTO t VAL") + in_blocks(b"UES (11)"), {"decompress": 1}),
        ("", in_pieces(b"INSERT INTO t FORMAT TSV\n12", 3), {}),
        (
            JSON,
            gzip.compress(in_blocks(b'{"n":13}')),
            {"decompress": 1, "headers": {"Content-Encoding": "gzip"}},
        ),
        *(
            ("", encode(b"INSERT INTO t VALUES (%d)" % n), {"headers": {"Content-Encoding": encoding}})
            for n, (encoding, encode) in enumerate(ENCODERS.items(), 14)
        ),
    ]
    for query, body, options in requests:
        assert fate(await send(sidecar, query, body, **options)) == "buffered", (query, body)
    await lands(database, list(range(18)))


async def test_a_statement_is_not_taken_for_one_that_it_begins_like(sidecar, database):
    """What was worked out for one body holds only for bodies with the very same statement."""
    for body in (
        b"FORMAT CSV\n1",
        b"FORMAT CSVWithNames\nn\n2",
        b"FORMAT CSV 3",
        b"FORMAT CSV \n4",
        b"VALUES(5)",
    ):
        assert fate(await send(sidecar, "", b"INSERT INTO t " + body)) == "buffered"
    await lands(database, [1, 2, 3, 4, 5])
    assert await sidecar.metric("sidecar_rows_accepted_total") == 5


async def test_a_table_without_a_database_is_in_the_logins_own(sidecar, database, proxy):
    """Not in the tenant's, where a query through the same port would not find it. That outlasts a restart."""
    name = database.name
    await database.create(name)
    await database.query(f"CREATE TABLE default.{name} (n UInt64) ENGINE = Memory")
    assert await insert(sidecar, 1, f"INSERT INTO {name} FORMAT JSONEachRow", database=None) == "buffered"
    await eventually(lambda: database.query(f"SELECT n FROM default.{name}"))
    await proxy.stop()
    await sidecar.restart()
    assert await insert(sidecar, 2, f"INSERT INTO {name} FORMAT JSONEachRow", database=None) == "buffered"
    await proxy.start()
    await eventually(lambda: database.query(f"SELECT sum(n) AS n FROM default.{name}"), [{"n": 3}])
    assert await database.count(name) == 0
    await database.query(f"DROP TABLE default.{name}")


async def test_alternating_shapes_make_a_handful_of_parts(sidecar, database, proxy):
    """1,000 one-row inserts, each with ids and a comment of its own, none of which reaches ClickHouse."""
    await sidecar.reload(batch={"max_wait": "10m", "max_rows": 1000})

    async def write(numbers):
        for n in numbers:
            query, body = (JSON, b'{"n":%d}' % n) if n % 2 else ("INSERT INTO t FORMAT CSV", b"%d" % n)
            own = dict.fromkeys(("query_id", "session_id", "log_comment", "quota_key"), uuid.uuid4())
            reply = await send(sidecar, query, body, max_execution_time=n, async_insert=n % 2, **own)
            assert fate(reply) == "buffered"

    await asyncio.gather(*(write(range(start, 1000, 25)) for start in range(25)))
    await lands(database, list(range(1000)))
    assert await database.parts_written("t") <= 4
    inserts = [exchange for exchange in proxy.requests if exchange.query.startswith("INSERT")]
    assert sum(not writes_rows(exchange) for exchange in inserts) == 2, "each shape is tried once"
    assert not {"session_id", "log_comment", "max_execution_time"} & {n for e in inserts for n in e.params}
    assert all(e.params["query_id"].startswith("sidecar-") for e in inserts if "query_id" in e.params)


async def test_the_reply_has_the_headers_that_clients_read(sidecar):
    """The query's id is the client's or a new one, and cannot add a header."""
    reply = await send(sidecar, JSON, b'{"n":1}{"n":2}', query_id="a b\r\nX: 1")
    assert json.loads(reply.headers["X-ClickHouse-Summary"])["written_rows"] == "2"
    assert (reply.body, reply.headers["X-ClickHouse-Query-Id"]) == (b"", "a b%0D%0AX: 1")
    ids = {
        uuid.UUID((await send(sidecar, JSON, b'{"n":1}')).headers["X-ClickHouse-Query-Id"]) for _ in range(2)
    }
    assert len(ids) == 2


async def test_a_typo_gets_clickhouses_own_error(sidecar, database):
    """At once and word for word, as does a broken body; and nothing is queued."""
    mistakes = [
        ("INSERT INTO tt FORMAT CSV", b"1", {}),
        (JSON, b'{"n":1}', {"database": "nowhere"}),
        ("INSERT INTO t (m) FORMAT CSV", b"1", {}),
        ("INSERT INTO t FORMAT CVS", b"1", {}),
        ("INSERT INTO t FORMAT Pretty", b"1", {}),
        (JSON, b'{"n":1}', {"max_treads": 1}),
        (JSON, b'{"n":1}', {"input_format_null_as_default": "maybe"}),
        ("INSERT INTO t FORMAT CSVWithNames", b"m\n1", {"input_format_skip_unknown_fields": 0}),
        ("INSERT t VALUES", b"(1)", {}),
        (JSON, b'{"n":1', {}),
        (JSON, gzip.compress(b'{"n":1}')[:-9], {"headers": {"Content-Encoding": "gzip"}}),
        (JSON, b'{"n":1}', {"headers": {"Content-Encoding": "rot13"}}),
        ("INSERT INTO t VALUES (1)", b"", {"method": "GET"}),
    ]
    for query, body, options in mistakes:
        ours = await send(sidecar, query, body, **options)
        direct = await send(sidecar, query, body, url=database.url, **options)
        assert (ours.status, ours.body) == (direct.status, direct.body) and ours.status >= 400, (
            query,
            options,
        )
    assert await sidecar.metric("sidecar_rows_accepted_total") == 0
    await database.create("tt")
    assert fate(await send(sidecar, "INSERT INTO tt FORMAT CSV", b"1")) == "buffered"


async def test_what_cannot_be_buffered_faithfully_passes_through(sidecar, database):
    """Its rows are there at once, and the metric says why."""
    await database.create("direct")
    await database.query("ALTER TABLE t MODIFY SETTING non_replicated_deduplication_window = 0")
    await sidecar.reload(server={"max_body": "1KiB"}, tables={f"{database.name}.direct": {"buffer": False}})
    padded = b'{"n":1}' + b" " * 200_000
    cases = [
        ("select", "INSERT INTO t SELECT 1", b"", {}),
        ("expression", "INSERT INTO t VALUES", b"(now() > 0)", {}),
        ("settings", "INSERT INTO t FORMAT TSV", b"1\nx\n", {"input_format_allow_errors_num": 5}),
        ("too_big", JSON, padded, {}),
        ("too_big", "", in_pieces(JSON.encode() + b"\n" + padded, 500), {}),
        ("too_big", JSON, gzip.compress(padded), {"headers": {"Content-Encoding": "gzip"}}),
        ("login", JSON, b'{"n":1}', {"user": "other"}),
    ]
    for count, (reason, query, body, options) in enumerate(cases, 1):
        before = await passed(sidecar, reason)
        assert fate(await send(sidecar, query, body, **options)) == "passed"
        assert (await passed(sidecar, reason), await database.column("t")) == (before + 1, [1] * count)
    assert fate(await send(sidecar, "INSERT INTO FUNCTION null('n UInt8') VALUES (1)")) == "passed"
    assert fate(await send(sidecar, "INSERT INTO direct VALUES (1)")) == "passed"
    assert (await passed(sidecar, "function"), await passed(sidecar, "unbuffered")) == (1, 1)
    assert sidecar.app.context.resources.bodies.used == 0


async def test_a_session_with_state_is_not_buffered(sidecar, database):
    """A temporary table hides the real one, and SET applies, even after the sidecar restarts."""
    temporary, setting = ({"session_id": f"{database.name} {n}"} for n in range(2))
    assert await insert(sidecar, 1, **temporary) == "buffered"
    await send(sidecar, "", b"CREATE TEMPORARY TABLE t (n UInt64)", **temporary)
    await send(sidecar, "SET input_format_skip_unknown_fields = 0", **setting)
    assert await insert(sidecar, 2, **temporary) == "passed"
    await sidecar.restart()
    assert await insert(sidecar, 3, session_id="another") == "buffered"
    assert await insert(sidecar, 4, **temporary) == "passed"
    assert fate(await send(sidecar, JSON, b'{"m":1}', **setting)) == 117
    assert (await send(sidecar, "SELECT sum(n) FROM t", **temporary)).body == b"6\n"
    await lands(database, [1, 3])


async def test_tokens_and_idempotency_keys_keep_their_meaning(sidecar, database):
    """A token drops a repeat, also of a direct insert; a key drops only the very same request."""
    await insert(sidecar, 1, url=database.url, insert_deduplication_token="a")
    for n, token in ((2, "a"), (3, "b"), (4, "b")):
        assert await insert(sidecar, n, insert_deduplication_token=token) == "buffered"
    await insert(sidecar, 5, "INSERT INTO t SETTINGS insert_deduplication_token='b' FORMAT JSONEachRow")
    assert await insert(sidecar, 6, insert_deduplication_token="c", insert_deduplicate=0) == "passed"
    replies = [
        await send(sidecar, JSON, b'{"n":%d}' % n, headers={"Idempotency-Key": "k"}) for n in (7, 7, 8)
    ]
    assert [reply.headers.get("Idempotent-Replayed") for reply in replies] == [None, "true", None]
    await lands(database, [1, 3, 6, 7, 8])


async def test_a_client_can_wait_for_its_rows(sidecar, database, proxy):
    """It hears an error only if none landed, and a 200 that says so if they are late."""
    assert await insert(sidecar, 1, wait_for_async_insert=1) == "buffered"
    assert await database.column("t") == [1]
    wait = {"X-Sidecar-Wait": "1"}
    some = await send(sidecar, JSON, b'{"n":"x"}{"n":2}', headers=wait)
    assert (some.status, some.headers["X-Sidecar-Dead-Lettered"]) == (200, "1")
    assert await database.column("t") == [1, 2]
    direct = fate(await send(sidecar, JSON, b'{"n":"x"}', url=database.url))
    assert fate(await send(sidecar, JSON, b'{"n":"x"}', headers=wait)) == direct
    await sidecar.reload(server={"wait_timeout": "50ms"})
    await proxy.stop()
    late = await send(sidecar, JSON, b'{"n":3}', headers=wait)
    assert (late.status, late.headers["X-Sidecar-Delivered"]) == (200, "0")
    await proxy.start()
    await lands(database, [1, 2, 3])


@pytest.mark.parametrize("fault", ["missing", "read_only"])
async def test_a_failing_table_still_buffers(sidecar, database, fault):
    """Even a new shape, after a restart: a table that has taken rows is no typo."""
    await insert(sidecar, 1, wait_for_async_insert=1)
    await database.break_table("t", fault)
    await sidecar.restart()
    assert fate(await send(sidecar, "INSERT INTO t VALUES (2)")) == "buffered"
    await database.heal("t")
    await lands(database, [1, 2])


async def test_a_hung_server_still_buffers(sidecar, database, proxy, patience):
    """The trial of a new shape is not waited out."""
    await sidecar.reload(clickhouse={"timeout": "1h"})
    patience(0.1)
    proxy.hang()
    assert [await insert(sidecar, n) for n in (1, 2)] == ["buffered"] * 2
    proxy.release()
    await lands(database, [1, 2])


async def test_our_own_errors_have_clickhouses_form(sidecar, proxy):
    """A full buffer is a 503, which clients retry; a broken body is a 400 even with ClickHouse away."""
    await sidecar.reload(queue={"max_bytes": "256KiB"})
    await proxy.stop()
    assert fate(await send(sidecar, JSON, b'{"n":1')) == 36
    away = await send(sidecar, "INSERT INTO t SELECT 1")
    assert (away.status, fate(away)) == (503, 210)
    noise = random.Random(0)
    for _ in range(100):
        reply = await send(sidecar, JSON, b'{"s":"%s"}' % noise.randbytes(8000).hex().encode())
        if reply.status != 200:
            break
    assert (reply.status, fate(reply), reply.headers["Retry-After"]) == (503, 202, "1")
    assert reply.body.endswith(b"(TOO_MANY_SIMULTANEOUS_QUERIES)\n") and b"buffer is full" in reply.body
