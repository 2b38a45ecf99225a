"""An insert that a client repeats on `/` is dropped where ClickHouse would drop it, and nowhere else."""

import asyncio
import time
import types

import pytest

from sidecar.clickhouse.retries import RetryRules
from sidecar.intake import group_commit
from sidecar.plugin import hookimpl
from tests.api.protocol.support import fate, send
from tests.delivery.support import CHECKED, drained, order, parquet

HELD = {"batch": {"max_wait": "1h"}}
WINDOW = "ENGINE = MergeTree ORDER BY tuple() SETTINGS non_replicated_deduplication_window = {}"
STAMPED = "n UInt64, id UUID DEFAULT generateUUIDv4()"
ID = b"61f0c404-5cb3-11e7-907b-a6006ad3dba0"


def values(*numbers):
    return [("VALUES", b"(%d)" % n) for n in numbers]


async def flush(sidecar):
    await order(sidecar, "flush", table="t")
    await drained(sidecar, "t")


CASES = {
    "a window": ("n UInt64", 100, values(1, 2, 1, 1), {}, 2),
    "no window": ("n UInt64", 0, values(1, 1), {}, 2),
    "still in the window": ("n UInt64", 3, values(1, 2, 3, 1, 2), {}, 3),
    "out of the window": ("n UInt64", 3, values(1, 2, 3, 4, 1, 4, 2), {}, 6),
    "turned off": ("n UInt64", 100, values(1, 1), {"insert_deduplicate": 0, "async_insert": 0}, None),
    "a steady default": ("n UInt64, m UInt64 MATERIALIZED n + 1", 100, values(1, 1), {}, 1),
    "a default that is used": (STAMPED, 100, [("FORMAT JSONEachRow", b'{"n":1}')] * 2, {}, None),
    "a default that is not listed": (STAMPED, 100, [("(n) VALUES", b"(1)")] * 2, {}, None),
    "a default that is not used": (STAMPED, 100, [("FORMAT CSV", b"1,%s\n" % ID)] * 2, {}, 1),
    "a materialized default": ("n UInt64, r UInt64 MATERIALIZED rand64()", 100, values(1, 1), {}, None),
    "RowBinary": ("n UInt64", 100, [("FORMAT RowBinary", bytes(16))] * 2, {}, 2),
    "Parquet": ("n UInt64", 100, [("FORMAT Parquet", parquet(n=[n])) for n in (1, 2, 1)], {}, 2),
    "Parquet with a default": (STAMPED, 100, [("FORMAT Parquet", parquet(n=[1]))] * 2, {}, None),
}
"""The columns, the window, the inserts, their settings, and how many rows land. None: every insert lands,
as it does directly on 24.8 and 25.8.
"""


@pytest.mark.parametrize("one_batch", [True, False], ids=["one batch", "a batch each"])
@pytest.mark.parametrize("case", CASES)
async def test_as_a_direct_insert(start_sidecar, database, case, one_batch):
    columns, window, inserts, settings, landed = CASES[case]
    for table in ("t", "direct"):
        await database.query(f"CREATE TABLE {table} ({columns}) {WINDOW.format(window)}")
    sidecar = await start_sidecar(**HELD)
    for statement, body in inserts:
        own = {"wait_for_async_insert": 0, **settings}
        assert fate(await send(sidecar, f"INSERT INTO t {statement}", body, **own)) == "buffered"
        assert (
            await send(sidecar, f"INSERT INTO direct {statement}", body, url=database.url, **settings)
        ).status == 200
        if not one_batch:
            await flush(sidecar)
    await flush(sidecar)
    if landed:
        assert await database.column("t") == await database.column("direct")
    assert await database.count("t") == (landed or len(inserts))
    accepted = await sidecar.metric("sidecar_rows_accepted_total")
    assert await sidecar.field("t", "deduplicated_total") == accepted - await database.count("t")


@pytest.mark.parametrize(
    ("server", "asked", "is_replicated", "drops"),
    [
        ({"async_insert": "0"}, {}, False, True),
        ({"insert_deduplicate": "0"}, {}, True, False),
        ({"insert_deduplicate": "0"}, {"insert_deduplicate": "true"}, True, True),
        ({"async_insert": "1"}, {}, True, False),
        ({"async_insert": "1"}, {"async_insert_deduplicate": "1"}, True, True),
        ({"async_insert": "1"}, {"async_insert_deduplicate": "1"}, False, False),
        ({"async_insert": "1", "deduplicate_insert": "enable"}, {}, False, True),
        ({"async_insert": "0", "deduplicate_insert": "disable"}, {}, True, False),
        ({"async_insert": "1", "deduplicate_insert": "backward_compatible_choice"}, {}, True, False),
    ],
)
def test_the_settings_of_the_login_and_the_request(server, asked, is_replicated, drops):
    assert RetryRules(100, None, server, is_replicated, ()).drops(tuple(asked.items())) == drops


async def insert(sidecar, *numbers, **options):
    for n in numbers:
        await send(sidecar, f"INSERT INTO t (n) VALUES ({n})", **options)
    await flush(sidecar)


async def test_async_inserts(start_sidecar, database):
    """Only a server that has the setting `deduplicate_insert` deduplicates them by default."""
    await database.create("t")
    await insert(await start_sidecar(**HELD), 1, 1, async_insert=1)
    is_newer = await database.query("SELECT 1 FROM system.settings WHERE name = 'deduplicate_insert'")
    assert await database.column("t") == ([1] if is_newer else [1, 1])


async def test_what_is_never_dropped(start_sidecar, database):
    """Requests of /v1/ingest, requests with different keys, and any with `body = false`."""
    await database.create("t")
    sidecar = await start_sidecar(**HELD)
    await asyncio.gather(*(sidecar.ingest("t", [{"n": 1}]) for _ in range(2)))
    for key in "ab":
        await insert(sidecar, 2, headers={"Idempotency-Key": key})
    await sidecar.reload(tables={f"{database.name}.t": {"dedupe": {"body": False}}})
    await insert(sidecar, 3, 3)
    assert await database.column("t") == [1, 1, 2, 2, 3, 3]


async def test_across_a_restart_until_the_table_is_truncated(start_sidecar, database):
    await database.create("t")
    sidecar = await start_sidecar(**HELD)
    await insert(sidecar, 1)
    await sidecar.restart()
    await insert(sidecar, 1, 2)
    assert await database.column("t") == [1, 2]
    await database.query("TRUNCATE TABLE t")
    await insert(sidecar, 1, 1)
    assert await database.column("t") == [1]


async def test_other_writers_move_the_window_too(start_sidecar, database):
    await database.query(f"CREATE TABLE t (n UInt64) {WINDOW.format(2)}")
    sidecar = await start_sidecar(**HELD)
    await insert(sidecar, 1)
    for n in (2, 3):
        await database.query(f"INSERT INTO t VALUES ({n})")
    await insert(sidecar, 1)
    assert await database.column("t") == [1, 1, 2, 3]


async def test_the_retry_of_a_refused_insert_adds_what_is_missing(start_sidecar, database):
    """Directly, the first try would have failed whole, and the second would land whole."""
    await database.create("t", CHECKED)
    sidecar = await start_sidecar(**HELD)
    for _ in range(2):
        await send(sidecar, "INSERT INTO t VALUES (1, 1), (2, 0)")
        await flush(sidecar)
        await database.query("ALTER TABLE t DROP CONSTRAINT IF EXISTS is_ok")
    assert await database.column("t") == [1, 2]


@pytest.mark.parametrize(("key", "landed"), [("n", [1]), ("rand()", [1, 1])])
async def test_a_distributed_table(start_sidecar, shards, key, landed):
    """Its shards have the windows, and a repeat reaches the same one unless the key is random."""
    local = shards.local
    await shards.query(f"CREATE TABLE part (n UInt64) {WINDOW.format(100)}")
    await local.query(f"CREATE TABLE t AS part ENGINE = Distributed(both, {local.name}, part, {key})")
    sidecar = await start_sidecar(clickhouse={"url": local.url, "database": local.name}, **HELD)
    await insert(sidecar, 1, 1)
    assert await local.column("t") == landed


async def test_a_replicated_table(start_sidecar, replicas, monkeypatch):
    """It has a window as ClickHouse makes it, which also ends with time."""
    await replicas.create("t", clauses="ORDER BY n SETTINGS replicated_deduplication_window_seconds = 60")
    sidecar = await start_sidecar(clickhouse={"url": replicas.first.url, "database": replicas.name}, **HELD)
    now = time.time()
    for seconds in (-100, -50, 0):
        clock = types.SimpleNamespace(time=lambda at=now + seconds: at, monotonic=time.monotonic)
        monkeypatch.setattr(group_commit, "time", clock)
        await insert(sidecar, 1)
    assert await replicas.column("t") == [1, 1]


async def test_requests_that_a_plugin_makes_equal(start_sidecar, database):
    """Only the one that was sent twice is a retry."""

    class Zero:
        @hookimpl
        async def before_store(self, event):
            return [{"n": 0} for _ in event.rows]

    await database.create("t")
    tables = {f"{database.name}.t": {"plugins": ["zero"]}}
    sidecar = await start_sidecar(with_plugins={"zero": Zero}, tables=tables, **HELD)
    for n in (1, 2, 1):
        await send(sidecar, "INSERT INTO t FORMAT JSONEachRow", b'{"n":%d}' % n)
    await flush(sidecar)
    assert await database.column("t") == [0, 0]
