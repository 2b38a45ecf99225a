"""Servers of other versions than the newest."""

import pytest

from sidecar.check import check
from sidecar.clickhouse.classify import classify
from sidecar.clickhouse.client import Client
from sidecar.model import ClickHouseError
from sidecar.settings.types import ClickHouseSettings
from sidecar.testing import OwnEngine, eventually, running
from tests.tools import need


async def test_a_server_that_is_too_old_loses_no_row(start_sidecar, tmp_path):
    """On 24.5 a token would drop the second view's rows. They wait, and land once the server is upgraded."""
    old = OwnEngine(tmp_path, binary=need("clickhouse-server-24.5"))
    new = OwnEngine(tmp_path, binary=need("clickhouse-server-24.8"))
    window = "ENGINE = MergeTree ORDER BY n SETTINGS non_replicated_deduplication_window = 100"
    clickhouse = {"name": "upgraded", "database": "default"}
    async with running(old):
        sidecar = await start_sidecar(clickhouse=clickhouse | {"url": old.url})

        async def send(statement):
            reply = await sidecar.request("POST", sidecar.url, data=statement)
            assert reply.status == 200, reply.body
            return reply.body

        await send(f"CREATE TABLE source (n UInt64) {window}")
        await send(f"CREATE TABLE target (n UInt64) {window}")
        await send("CREATE MATERIALIZED VIEW ones TO target AS SELECT n FROM source")
        await send("CREATE MATERIALIZED VIEW tens TO target AS SELECT n * 10 AS n FROM source")
        await sidecar.ingest("source", [{"n": 1}, {"n": 2}])
        await eventually(lambda: sidecar.field("source", "state"), "backoff")
        assert "24.5 is too old" in await sidecar.field("source", "last_error")
        assert "upgrade ClickHouse to 24.8" in await sidecar.field("source", "remedy")
        report = await check(sidecar.app.context.tenants.settings, "default", [])
        [error] = [finding for finding in report.findings if finding.severity == "error"]
        assert "24.5 is too old" in error.message and "upgrade ClickHouse" in error.remedy
    async with running(new):
        assert (await sidecar.reload(clickhouse={"url": new.url})).json["adopted"]
        await eventually(lambda: sidecar.field("source", "delivered_total"), 2)
        assert await send("SELECT groupArray(n) FROM (FROM target SELECT n ORDER BY n)") == b"[1,2,10,20]\n"
        assert await sidecar.dead_letters() == []


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        ("Enum('JSON' = 1)", "'JSON'"),
        ("LowCardinality(UInt8)", "7"),
        ("FixedString(300)", "'x'"),
        ("Variant(UInt8, UInt16)", "NULL"),
        ("JSON", "'{}'"),
    ],
)
async def test_a_bad_row_of_a_binary_body_costs_only_itself_whatever_the_types(
    start_sidecar, database, kind, value
):
    """Taking the body apart names the types. That must need no setting that is missing, or left off."""
    switches = ["experimental_json_type", "experimental_variant_type", "suspicious_variant_types"]
    switches += ["suspicious_low_cardinality_types", "suspicious_fixed_string_types"]
    allowed = {f"allow_{name}": 1 for name in switches}
    for table, rule in (("source", ""), ("t", ", CONSTRAINT odd CHECK n != 1")):
        await database.query(f"CREATE TABLE {table} (n UInt8, v {kind}{rule}) ENGINE = Memory", **allowed)
    await database.query(f"INSERT INTO source VALUES (0, {value}), (1, {value}), (2, {value})", **allowed)
    sidecar = await start_sidecar()
    rows = await sidecar.request(
        "POST", database.url, data=f"FROM {database.name}.source SELECT * FORMAT RowBinaryWithNamesAndTypes"
    )
    statement = f"INSERT INTO {database.name}.t FORMAT RowBinaryWithNamesAndTypes"
    assert (
        await sidecar.request("POST", sidecar.url, params={"query": statement}, data=rows.body)
    ).status == 200
    await eventually(lambda: database.column("t"), [0, 2])
    assert [letter["reason"] for letter in await sidecar.dead_letters()] == ["bad_row"]


@pytest.mark.parametrize(
    ("version", "kind"),
    [
        ("23.8.16.16 (official build)", "server"),
        ("24.3.5.47.altinitystable (altinity build)", "server"),
        ("24.8.1.1", "statement"),
        ("24.10.1.1", "statement"),
    ],
)
def test_an_unknown_setting_blames_no_rows_on_an_old_server(version, kind):
    message = f"Code: 115. DB::Exception: Unknown setting 'x'. (UNKNOWN_SETTING) (version {version})\n"
    assert classify(404, 115, message).kind == kind


async def test_a_views_failure_is_recognised_in_a_reply_that_would_be_json(database):
    """Servers before 25.11 wrap it in the output format, unless they are told not to."""
    table = await database.create("t")
    await database.break_table("t", "view")
    client = Client(ClickHouseSettings(database.url))
    with pytest.raises(ClickHouseError) as raised:
        await client.query(f"INSERT INTO {table} SELECT 1")
    await client.close()
    assert (raised.value.failure.kind, raised.value.failure.refused) == ("view", False)
