"""What a request says of itself reaches its own rows, and no others."""

import pytest

from tests.api.protocol.support import HOLD, JSON, insert, lands, send
from tests.delivery.support import order
from tests.servers import needs_json


async def test_a_default_gets_its_own_requests_header(start_sidecar, database):
    allowed = {"allow_get_client_http_header": 1}
    columns = "n UInt8, region String DEFAULT getClientHTTPHeader('X-Region')"
    await database.query(f"CREATE TABLE t ({columns}) ENGINE MergeTree ORDER BY n", **allowed)
    sidecar = await start_sidecar()
    for n, region in enumerate(["eu", "us"], 1):
        assert await insert(sidecar, n, headers={"X-Region": region}, async_insert=0, **allowed) == "passed"
    assert await database.column("t", "region") == ["eu", "us"]
    (entry,) = (await sidecar.ops("GET", "status")).json["unprotected"]
    assert entry["reason"] == "request" and "headers" in entry["remedy"]


async def test_a_view_gets_its_own_requests_id(start_sidecar, database):
    await database.create("t")
    await database.create("ids", "id String")
    await database.query("CREATE MATERIALIZED VIEW v TO ids AS SELECT initialQueryID() AS id FROM t")
    sidecar = await start_sidecar()
    ids = [f"{database.name}-{n}" for n in (1, 2)]
    assert [await insert(sidecar, 1 + n, query_id=each, async_insert=0) for n, each in enumerate(ids)] == [
        "passed"
    ] * 2
    assert await database.column("ids", "id") == ids


async def test_the_login_that_delivers_is_still_buffered_where_only_the_user_is_read(start_sidecar, database):
    await database.create("t", "n UInt8, who String DEFAULT currentUser(), user String")
    assert await insert(await start_sidecar(), 1) == "buffered"
    await lands(database, ["default"], expression="who")


@pytest.mark.parametrize(
    "limits", [{"max_rows_to_group_by": 2, "max_rows_to_read": 2}, {"max_rows_in_distinct": 1, "limit": 1}]
)
async def test_a_limit_for_one_request_does_not_apply_to_the_batch(start_sidecar, database, limits):
    await database.create("t", "n UInt8, at DateTime64(3) DEFAULT now64()")
    await database.create("seen", "n UInt8")
    await database.query("CREATE MATERIALIZED VIEW v TO seen AS SELECT DISTINCT n FROM t GROUP BY n")
    sidecar = await start_sidecar(batch=HOLD)
    for n in range(5):
        assert await insert(sidecar, n, **limits) == "buffered"
    await order(sidecar, "flush", table="t")
    assert (await database.column("seen"), await database.parts_written("t")) == ([0, 1, 2, 3, 4], 1)


async def test_a_cell_keeps_its_type_in_a_dynamic_column(start_sidecar, database):
    await database.query(
        "CREATE TABLE t (n UInt8, d Dynamic) ENGINE MergeTree ORDER BY n", allow_experimental_dynamic_type=1
    )
    cells = {
        "7": "Int64",
        "-1.5": "Float64",
        "true": "Bool",
        "x": "String",
        "007": "String",
        "1e999": "String",
        "2026-02-30": "String",
        "[1": "String",
    }
    body = "n,d\n" + "".join(f"{n},{cell}\n" for n, cell in enumerate([*cells, "[1]"]))
    await (await start_sidecar()).ingest("t", body.encode(), headers={"Content-Type": "text/csv"}, wait=True)
    *scalars, array = await database.query(
        "SELECT toString(d) AS cell, dynamicType(d) AS type FROM t ORDER BY n"
    )
    assert {row["cell"]: row["type"] for row in scalars} == cells
    assert array["type"].startswith("Array(")


@needs_json
async def test_a_setting_that_a_batch_would_ignore_still_has_its_effect(start_sidecar, database):
    await database.create("t", "j JSON")
    body, settings = b'{"j":{"a":"12"}}', {"input_format_json_try_infer_numbers_from_strings": 1}
    assert (await send(await start_sidecar(), JSON, body, **settings)).status == 200
    await lands(database, ["Int64"], expression="dynamicType(j.a)")
