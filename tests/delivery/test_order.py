"""Rows reach a table in order wherever that can change the result, and after the rows that they look up."""

import random

import pytest

from sidecar.clickhouse.client import Client
from sidecar.clickhouse.order import conflict_key, order_sensitive_tables
from sidecar.clickhouse.pipeline import table_facts, trace
from sidecar.delivery.batch import Batch
from sidecar.delivery.order import MAX_RANGES, keep_in_place
from sidecar.lanes.chunk import Chunk, Header, Stored
from sidecar.lanes.lane import Signal
from sidecar.model import ClickHouseError, Failure, Kind, Shape, Table
from sidecar.settings.types import ClickHouseSettings
from sidecar.testing import eventually
from tests.api.protocol.support import HOLD, fate, run, send
from tests.delivery.support import NO_RETRY, ParkAtOnce, drained, lane_of, order, stuck

REPLACING = "ENGINE ReplacingMergeTree ORDER BY n SETTINGS non_replicated_deduplication_window = 100"
FORMS = {
    "Values": ("VALUES", "({n},'{s}')"),
    "JSON": ("FORMAT JSONEachRow", '{{"n":{n},"s":"{s}"}}'),
    "CSV": ("FORMAT CSV", "{n},{s}\n"),
    "listed": ("(s, n) FORMAT CSV", "{s},{n}\n"),
    "a stray quote": ("FORMAT CSV", '{n},{s} 5" disk\n'),
    "a setting": ("SETTINGS input_format_null_as_default = 0 FORMAT CSV", "{n},{s}\n"),
}


async def write(sidecar, database, form, n, s, table="t"):
    if form in FORMS:
        statement, body = FORMS[form][0], FORMS[form][1].format(n=n, s=s).encode()
    else:
        statement, select = f"FORMAT {form}", f"SELECT toUInt32({n}) AS n, '{s}' AS s FORMAT {form}"
        body = (await send(sidecar, select, url=database.url)).body
    assert fate(await send(sidecar, f"INSERT INTO {table} {statement}", body)) == "buffered"


async def latest(database, table="t"):
    return [row["s"] for row in await database.query(f"SELECT s FROM {table} FINAL ORDER BY n")]


async def test_the_last_write_of_a_key_wins_whatever_the_shapes(start_sidecar, database):
    await database.query(f"CREATE TABLE t (n UInt32, s String) {REPLACING}")
    sidecar = await start_sidecar(batch=HOLD)
    pairs = [("Values", "JSON"), ("CSV", "a stray quote"), ("CSV", "listed"), ("CSV", "a setting")]
    pairs += [("Parquet", "JSON"), ("JSON", "Parquet"), ("Native", "RowBinary")]
    for n, (usual, other) in enumerate(pairs):
        for form, s in ((usual, "first"), (other, "second"), (usual, "third")):
            await write(sidecar, database, form, n, s)
        await order(sidecar, "flush", table="t")
    assert await latest(database) == ["third"] * len(pairs)


async def test_order_is_kept_behind_a_view(start_sidecar, database):
    await database.query("CREATE TABLE t (n UInt32, s String) ENGINE Null")
    await database.query(f"CREATE TABLE last (n UInt32, s String) {REPLACING}")
    await database.query("CREATE MATERIALIZED VIEW v TO last AS SELECT 1 AS n, s FROM t")
    sidecar = await start_sidecar(batch=HOLD)
    for n in range(9):
        await write(sidecar, database, ("CSV", "JSON")[n % 2], n, n)
    await order(sidecar, "flush", table="t")
    assert await latest(database, "last") == ["8"]


@pytest.mark.parametrize(
    ("engine", "settings", "parts"),
    [
        ("MergeTree", {}, 2),
        ("MergeTree", {"keep_order": True}, 21),
        ("ReplacingMergeTree", {}, 3),
        ("ReplacingMergeTree", {"keep_order": False}, 2),
    ],
)
async def test_a_batch_is_divided_only_where_shapes_meet_on_a_key(
    start_sidecar, database, engine, settings, parts
):
    await database.query(f"CREATE TABLE t (n UInt32, s String) ENGINE {engine} ORDER BY n")
    sidecar = await start_sidecar(batch=HOLD, tables={"t": settings})
    for n in range(20):
        await write(sidecar, database, ("CSV", "JSON")[n % 2], n, "old")
    await write(sidecar, database, "CSV", 19, "new")
    await order(sidecar, "flush", table="t")
    assert await database.parts_written("t") == parts
    if parts == 3:
        assert await latest(database) == ["old"] * 19 + ["new"]


async def test_a_restart_forms_the_same_statements_whatever_the_settings_are_now(
    start_sidecar, database, proxy
):
    await database.create("t", "n UInt32, s String")
    sidecar = await start_sidecar(
        batch=HOLD, backoff=NO_RETRY, clickhouse={"url": proxy.url}, tables={"t": {"keep_order": True}}
    )
    for n in range(3):
        await write(sidecar, database, ("CSV", "JSON")[n % 2], n, n)
    proxy.lose_replies(100)
    lane_of(sidecar, "t").tell(Signal.HURRY)
    await stuck(sidecar, "t")
    await sidecar.stop()
    proxy.lose_replies(0)
    await sidecar.start(tables={"t": {"keep_order": False}})
    await order(sidecar, "resume", table="t")
    await order(sidecar, "flush", table="t")
    assert await database.column("t") == [0, 1, 2]


async def test_a_row_that_was_passed_over_does_not_overwrite_a_later_one(
    start_sidecar, database, monkeypatch
):
    """The table fails with an unlisted code, and recovers just as the second row is tried alone."""
    await database.query(f"CREATE TABLE t (n UInt32, s String) {REPLACING}")
    sidecar = await start_sidecar(batch=HOLD)
    insert, tries = Client.insert, []

    async def failing_at_first(client, statement, body, *rest):
        if body and "FUNCTION" not in statement:
            tries.append(statement)
            if len(tries) <= 4:  # both rows and then the first alone, each of them twice
                raise ClickHouseError(Failure(Kind.TABLE, 9999, "something new", refused=False))
        await insert(client, statement, body, *rest)

    monkeypatch.setattr(Client, "insert", failing_at_first)
    for s in ("first", "second"):
        await write(sidecar, database, "CSV", 1, s)
    await order(sidecar, "flush", table="t")
    assert await latest(database) == ["second"]
    assert [letter["payload"] for letter in await sidecar.dead_letters()] == ["1,first\n"]


async def test_a_table_that_keeps_order_is_not_parked(start_sidecar, database):
    await database.query(f"CREATE TABLE t (n UInt32, s String) {REPLACING}")
    sidecar = await start_sidecar(with_plugins={"park": ParkAtOnce})
    await sidecar.ingest("t", [{"n": 1, "s": "first"}], wait=True)
    await database.break_table("t")
    await sidecar.ingest("t", [{"n": 1, "s": "second"}])
    await stuck(sidecar, "t", attempts=3)
    assert lane_of(sidecar, "t").cursor.value.parking is None
    await database.heal("t")
    await sidecar.ingest("t", [{"n": 1, "s": "third"}])
    await drained(sidecar, "t")
    assert await latest(database) == ["third"]


SENSITIVE = {
    "(k UInt8, n UInt8) ENGINE MergeTree ORDER BY k": False,
    "(k UInt8, n UInt8) ENGINE Null": False,
    "(k UInt8, `n n` Float64, d Date) ENGINE SummingMergeTree PARTITION BY d ORDER BY k": False,
    "(k UInt8, s String, n UInt8) ENGINE SummingMergeTree(n) ORDER BY (k, s)": False,
    "(k UInt8, u AggregateFunction(uniq, String), m SimpleAggregateFunction(max, UInt8)) "
    "ENGINE AggregatingMergeTree ORDER BY k": False,
    "(k UInt8, s String, n UInt8) ENGINE SummingMergeTree ORDER BY k": True,
    "(k UInt8, m UInt8, n UInt8) ENGINE SummingMergeTree(n) ORDER BY k": True,
    "(at DateTime, n UInt8) ENGINE SummingMergeTree ORDER BY toDate(at)": True,
    "(k UInt8, s SimpleAggregateFunction(anyLast, String)) ENGINE AggregatingMergeTree ORDER BY k": True,
    "(k UInt8, sign Int8) ENGINE CollapsingMergeTree(sign) ORDER BY k": True,
    "(k UInt8, s String) ENGINE Join(ANY, LEFT, k)": True,
    "(k UInt8, id UUID DEFAULT generateUUIDv7()) ENGINE MergeTree ORDER BY k": True,
}


async def test_which_tables_are_sensitive_to_order(database):
    client = Client(ClickHouseSettings(database.url))

    async def pipeline(name, definition):
        await database.query(f"CREATE TABLE {name} {definition}")
        table = Table(database.name, name)
        return await trace(client, table, await table_facts(client, table))

    found = {x: bool(order_sensitive_tables(await pipeline(f"t{n}", x))) for n, x in enumerate(SENSITIVE)}
    keyed = await pipeline("keyed", "(k UInt8, s String) ENGINE ReplacingMergeTree ORDER BY (k, lower(s))")
    random_key = await pipeline("r", "(k UInt32 DEFAULT rand()) ENGINE ReplacingMergeTree ORDER BY k")
    await client.close()
    assert found == SENSITIVE
    assert (conflict_key(keyed), conflict_key(random_key)) == ("(k, lower(s))", "")


@pytest.mark.parametrize("seed", range(30))
def test_no_chunk_overtakes_one_that_may_share_a_key(seed):
    rng = random.Random(seed)
    batch, keys, spread = Batch("e", (0, 0)), [], rng.choice([3, 30, 3000])
    for seq in range(rng.choice([10, 100, 1500])):
        shape = Shape(rng.choice(["CSV", "TSV", "Values"]))
        header = Header(shape=shape, rows=1, size=1, at=0, alone=rng.random() < 0.02)
        header.rejected = rng.random() < 0.05
        batch.add(Stored(seq, seq, 0, Chunk(header, b""), 0, 0))
        keys.append(None if rng.random() < 0.02 else rng.choices(range(spread), k=2))
    in_order = keep_in_place(batch.parts, keys)
    batch.regroup(in_order)

    sent = [part.first for each in batch.statements if not each.rejected for part in each.parts]
    assert sorted(sent) == [part.first for part in batch.parts if not part.chunk.header.rejected]
    assert len(in_order) <= MAX_RANGES
    for key in {key for some in keys for key in some or ()}:
        holders = [seq for seq in sent if keys[seq] is None or key in keys[seq]]
        assert holders == sorted(holders)


LOOKUPS = {
    "a join": "CREATE MATERIALIZED VIEW v TO out AS SELECT n, names.s AS s FROM t LEFT JOIN names USING n",
    "a join with a view": (
        "CREATE VIEW named AS SELECT * FROM names;"
        "CREATE MATERIALIZED VIEW v TO out AS SELECT n, named.s AS s FROM t LEFT JOIN named USING n"
    ),
    "a default, of a view's target": (
        "CREATE TABLE j (n UInt32, s String) ENGINE Join(ANY, LEFT, n);"
        "CREATE MATERIALIZED VIEW fill TO j AS SELECT * FROM names;"
        "ALTER TABLE out MODIFY COLUMN s String DEFAULT joinGet('{database}.j', 's', n);"
        "CREATE MATERIALIZED VIEW v TO out AS SELECT n FROM t"
    ),
}


@pytest.fixture
def looking_up(start_sidecar, database):
    """Rows of `names` wait for an hour by themselves, and those of `t` go at once."""

    async def start(statements=LOOKUPS["a join"], **sections):
        for table in ("t", "names", "out"):
            await database.create(table, "n UInt32, s String")
        for statement in statements.format(database=database.name).split(";"):
            await database.query(statement)
        return await start_sidecar(tables={"names": {"batch": HOLD}}, **sections)

    return start


@pytest.mark.parametrize("how", LOOKUPS)
async def test_a_table_that_is_looked_up_gets_its_earlier_rows_first(looking_up, database, how):
    sidecar = await looking_up(LOOKUPS[how])
    await run(sidecar, "INSERT INTO names VALUES (1, 'one')", "INSERT INTO t VALUES (1, '')")
    await eventually(lambda: database.column("out", "s"), ["one"])


async def test_it_also_goes_first_after_an_outage(looking_up, database, proxy):
    sidecar = await looking_up(clickhouse={"url": proxy.url}, backoff=NO_RETRY)
    await proxy.stop()
    await run(sidecar, "INSERT INTO names VALUES (1, 'one')", "INSERT INTO t VALUES (1, '')")
    lane_of(sidecar, "names").tell(Signal.HURRY)
    for table in ("t", "names"):
        await stuck(sidecar, table, scope="server")
    await proxy.start()
    lane_of(sidecar, "t").tell(Signal.RETRY)
    await eventually(lambda: database.column("out", "s"), ["one"])


async def test_a_failing_table_holds_up_none_that_look_it_up(looking_up, database):
    sidecar = await looking_up(server={"wait_timeout": "1h"})
    await sidecar.ingest("names", [{"n": 1, "s": "one"}])
    await database.break_table("names")
    await sidecar.ingest("t", [{"n": 1}])
    await eventually(lambda: database.column("out", "s"), [""])


async def test_tables_that_read_each_other_do_not_wait_for_ever(looking_up, database):
    back = "CREATE MATERIALIZED VIEW back ENGINE Null AS SELECT n FROM names WHERE n IN (SELECT n FROM t)"
    sidecar = await looking_up(f"{LOOKUPS['a join']};{back}", server={"wait_timeout": "1h"})
    await run(sidecar, "INSERT INTO names VALUES (1, 'one')", "INSERT INTO t VALUES (1, '')")
    assert await run(sidecar, "SELECT (SELECT count() FROM names), (SELECT count() FROM t)") == "1\t1"
