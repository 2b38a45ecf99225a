from decimal import Decimal

import pytest
import sidecar_add_columns
from sidecar_add_columns import plan
from structlog.testing import capture_logs

from sidecar.plugin import UserError
from sidecar.testing import eventually, own_engine


@pytest.fixture
def start(start_sidecar):
    def start(own=None, **sections):
        plugins = {"enabled": ["add-columns"], "add-columns": {"tables": ["t"], **(own or {})}}
        return start_sidecar(plugins=plugins, **sections)

    return start


@pytest.fixture
def logged():
    with capture_logs() as lines:
        yield lambda event: [line for line in lines if line["event"].startswith(event)]


async def types(database, table="t"):
    return {column["name"]: column["type"] for column in await database.query(f"DESCRIBE {table}")}


async def payloads(sidecar):
    return [letter["payload"].strip() for letter in await sidecar.dead_letters()]


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        ([True, None], "Bool"),
        ([1, -(2**63)], "Int64"),
        ([1, Decimal("0.10")], "Float64"),
        ([2**63], "String"),
        ([Decimal("0.12345678901234567890123")], "String"),
        ([Decimal("1e999")], "String"),
        ([2**53 + 1, Decimal("0.5")], "String"),
        ([1, True], "String"),
        (["1"], "String"),
        ([[1]], "String"),
        ([None], "String"),
    ],
)
def test_types(values, kind):
    """A type is chosen only if it holds every value seen exactly."""
    assert plan.type_for(values) == kind


@pytest.mark.parametrize("defaults", [False, True], ids=["nats", "store"])
async def test_new_keys_become_columns(start, database, logged, defaults):
    """Their rows land once. Other letters are not touched, and other tables are not altered."""
    await database.create("t", "n UInt16")
    await database.create("other")
    sidecar = await start(defaults=defaults)
    await sidecar.ingest("other", [{"n": 0}, {"n": 1, "new": 1}])
    rows = [
        {"n": 0},
        {"n": 1, "ok": True, "tags": ["a"]},
        {"n": -1},
        {"N": 2, "price": 1.5, "Ok": False, "id": 7},
    ]
    await sidecar.ingest("t", rows)
    await eventually(lambda: database.column("t"), [0, 1, 2])
    assert await database.query("SELECT * FROM t WHERE n > 0 ORDER BY n") == [
        {"n": 1, "ok": True, "tags": '["a"]', "price": None, "id": None},
        {"n": 2, "ok": False, "tags": None, "price": 1.5, "id": 7},
    ]
    await eventually(lambda: payloads(sidecar), ['{"n":1,"new":1}', '{"n":-1}'])
    assert await sidecar.metric("sidecar_rows_replayed_total") == 2
    assert await sidecar.metric("sidecar_columns_added_total") == 4
    assert ["`price` Nullable(Float64)" in line["sql"] for line in logged("adding columns")] == [True]
    assert await types(database, "other") == {"n": "UInt64"}


async def test_many_rows_of_csv_and_rows_on_the_root(start, database):
    """More than one order can name by id; and what ClickHouse itself refuses, when it is told to."""
    table = await database.create("t")
    sidecar = await start(tables={"t": {"settings": {"input_format_skip_unknown_fields": 0}}})
    await sidecar.ingest("t", b"n,city\n0,\n" + b"".join(b"%d,007\n" % n for n in range(1, 1200)))
    await eventually(lambda: database.column("t"), list(range(1200)))
    body = b"".join(b'{"n":%d,"later":1}' % n for n in range(1200, 1500))
    await sidecar.request(
        "POST", sidecar.url, params={"query": f"INSERT INTO {table} FORMAT JSONEachRow"}, data=body
    )
    await eventually(lambda: database.column("t"), list(range(1500)))
    assert await database.query("SELECT max(city) AS city, sum(later) AS later FROM t") == [
        {"city": "007", "later": 300}
    ]


async def test_limits(start, database, logged):
    """A row gets all its columns or none, and the limit outlasts a restart."""
    await database.create("t")
    sidecar = await start({"max_columns": 2, "infer_types": False})
    unfit = [{"n": 8, "a": 1, "x`; DROP": 1}, {"n": 9, "b": 1, "c": 1, "d": 1}]
    await sidecar.ingest("t", [{"n": 0}, *unfit, {"n": 1, "e": 1, "f": 1}])
    await eventually(lambda: database.column("t"), [0, 1])
    await sidecar.restart()
    await sidecar.ingest("t", [{"n": 2}, {"n": 7, "g": 1}])
    await eventually(lambda: len(logged("no column is added")), 3)
    assert ["max_columns" in line["problem"] for line in logged("no column is added")] == [False, True, True]
    assert await types(database) == {"n": "UInt64", "e": "Nullable(String)", "f": "Nullable(String)"}
    assert len(await payloads(sidecar)) == 3


async def test_a_dry_run(start, database, logged):
    """It changes nothing. The statement that it logs works, and names the cluster."""
    await database.create("t")
    sidecar = await start({"dry_run": True, "pattern": ".+", "cluster": "main"})
    await sidecar.ingest("t", [{"n": 0}, {"n": 1, "x`; DROP": 1}])
    [line] = await eventually(lambda: logged("would add columns"))
    assert (await types(database), await sidecar.metric("sidecar_rows_replayed_total")) == (
        {"n": "UInt64"},
        0,
    )
    before, after = line["sql"].split(" ON CLUSTER `main`")
    await database.query(before + after)
    assert await types(database) == {"n": "UInt64", "x`; DROP": "Nullable(Int64)"}


@pytest.mark.parametrize(
    ("engine", "words"), [("Null", "on to nothing"), ("MergeTree ORDER BY n", "several servers")]
)
async def test_a_table_whose_values_are_kept_elsewhere_is_refused(
    start, database, proxy, logged, engine, words
):
    """The log has the cause, and the row stays a dead letter."""
    await database.query(f"CREATE TABLE t (n UInt64) ENGINE = {engine}")
    sidecar = await start(clickhouse={"url": [database.url, proxy.url]})
    await sidecar.ingest("t", [{"n": 0}, {"n": 1, "new": 1}])
    [line] = await eventually(lambda: logged("no column is added"))
    assert words in line["problem"]
    assert (await types(database), len(await payloads(sidecar))) == ({"n": "UInt64"}, 1)


@pytest.mark.parametrize(
    ("engine", "cluster", "refused"),
    [("Distributed", "main", True), ("ReplicatedMergeTree", "", False), ("MergeTree", "main", False)],
)
def test_clusters(engine, cluster, refused):
    """With several servers, the column must reach them all."""
    assert bool(plan.obstacle(engine, 2, cluster)) == refused


async def test_an_alter_whose_reply_is_lost(start, database, proxy):
    """The rows are replayed all the same, though no key is unknown at the second try."""
    await database.create("t")
    sidecar = await start(clickhouse={"url": proxy.url})
    proxy.lose_replies(when=lambda exchange: b"ADD COLUMN" in exchange.text or "ADD COLUMN" in exchange.query)
    await sidecar.ingest("t", [{"n": 0}, {"n": 1, "new": 1}])
    await eventually(lambda: database.column("t"), [0, 1])
    assert proxy.lost == 1


async def test_a_row_that_no_column_mends_is_not_replayed_for_ever(start, database, logged, monkeypatch):
    """ClickHouse does not take `user id` for `user_id`, and a column so alike would confuse the check."""
    monkeypatch.setattr(sidecar_add_columns, "_RETRY_SECONDS", 0)
    table = await database.create("t", "user_id UInt64")
    sidecar = await start(tables={"t": {"settings": {"input_format_skip_unknown_fields": 0}}})
    query = {"query": f"INSERT INTO {table} FORMAT JSONEachRow"}
    await sidecar.request("POST", sidecar.url, params=query, data=b'{"user id":1}')
    await eventually(lambda: logged("no longer replaying"))
    assert (await sidecar.metric("sidecar_rows_replayed_total"), await types(database)) == (
        3,
        {"user_id": "UInt64"},
    )


async def test_it_waits_for_its_grant(start, tmp_path):
    """The README's grant is enough, beside INSERT."""
    async with own_engine(tmp_path, "d") as (engine, database):
        await database.create("t")
        await engine.regrant("GRANT INSERT ON d.t")
        sidecar = await start(clickhouse={"url": engine.url, "database": "d"})
        await sidecar.ingest("t", [{"n": 0}, {"n": 1, "new": 1}])
        await eventually(lambda: sidecar.metric("sidecar_plugin_failures_total"))
        await engine.regrant("GRANT INSERT, ALTER ADD COLUMN ON d.t")
        await eventually(lambda: sidecar.field("t", "delivered_total"), 2)
        await sidecar.stop()


@pytest.mark.parametrize(
    ("own", "message"),
    [({"tables": []}, "must list the tables"), ({"pattern": "("}, "not a regular expression")],
)
async def test_bad_settings_stop_the_start(start, own, message):
    """With the remedy."""
    with pytest.raises(UserError, match=message):
        await start(own)


async def test_a_deploy_that_adds_a_field_to_every_row(start, database):
    """With `keep_refused`, the first request is answered with 200, and lands."""
    await database.create("t")
    sidecar = await start(tables={"t": {"dead_letters": {"keep_refused": True}}})
    assert (await sidecar.ingest("t", [{"n": n, "new": n} for n in range(3)]))["dead_lettered"] == 3
    await eventually(lambda: database.count("t"), 3)
    assert (await sidecar.ingest("t", [{"n": 3, "new": 3}], wait=True))["accepted"] == 1
    assert await database.column("t", "new") == [0, 1, 2, 3]
