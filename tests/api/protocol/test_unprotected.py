"""An insert that passes through is named in the metric and in status, with its table."""

from tests.api.protocol.support import basic, fate, insert, send
from tests.cli.support import Command
from tests.servers import Login, engine_with

clickhouse_url = engine_with(other=Login("x"))


async def test_status_names_the_table_the_reason_and_the_remedy(start_sidecar, database, tmp_path):
    """Also for a table that has no lane. Neither a typo nor a refused login can make up a label."""
    await database.create("t")
    sidecar, table = await start_sidecar(), f"{database.name}.t"

    async def counted(reason, table):
        return await sidecar.metric("sidecar_passthrough_requests_total", {"reason": reason, "table": table})

    assert fate(await send(sidecar, "INSERT INTO t SELECT 1")) == "passed"
    assert (await sidecar.ops("GET", "status")).json["health"]["level"] == "ok"
    assert fate(await send(sidecar, "INSERT INTO t VALUES (rand())")) == "passed"
    assert await insert(sidecar, 1, headers=basic("other", "x")) == "passed"
    assert (
        await insert(sidecar, 1, "INSERT INTO made_up FORMAT JSONEachRow", headers=basic("other", "y")) == 516
    )
    assert await insert(sidecar, 1, "INSERT INTO typo FORMAT JSONEachRow") == 60

    assert [await counted(reason, table) for reason in ("select", "expression", "login")] == [1, 1, 1]
    assert [await counted(reason, "") for reason in ("login", "refused")] == [1, 1]
    status = (await sidecar.ops("GET", "status")).json
    assert status["health"] == {"level": "warning", "summary": "some inserts are not buffered"}
    assert [(line["table"], line["reason"]) for line in status["unprotected"]] == [
        (table, reason) for reason in ("expression", "login", "select")
    ]
    out = (await Command(tmp_path, sidecar)("status")).out
    assert table in out and "not buffered" in out and "clickhouse.logins" in out
