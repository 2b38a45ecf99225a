"""A misspelt name is refused, and a table that has gone is not, on both entrances."""

import asyncio

import pytest

from sidecar.api.protocol import patience, probes
from sidecar.clickhouse import codes
from sidecar.intake import tables
from sidecar.model import ClickHouseError, Failure, Kind
from sidecar.testing import eventually
from tests.api.protocol.support import JSON, passed, send


async def by_ingest(sidecar, n):
    return (await sidecar.post("t", [{"n": n}])).status


async def by_protocol(sidecar, n):
    return (await send(sidecar, JSON, b'{"n":%d}' % n)).status


ENTRANCES = pytest.mark.parametrize("insert", [by_ingest, by_protocol])


@pytest.fixture(autouse=True)
def prompt(monkeypatch):
    monkeypatch.setattr(patience, "SECONDS", 60)
    monkeypatch.setattr(probes, "_RETRY_SECONDS", 0)
    monkeypatch.setattr("sidecar.catalog.CONFIRM_SECONDS", 0)


@ENTRANCES
@pytest.mark.parametrize("trouble", ["outage", "load"])
async def test_a_typo_that_got_a_200_does_not_keep_it(
    start_sidecar, database, proxy, monkeypatch, insert, trouble
):
    """It gets 404 once ClickHouse answers, also after a restart, and works as soon as the table is made."""
    sidecar = await start_sidecar(clickhouse={"url": proxy.url})
    with monkeypatch.context() as hurried:
        hurried.setattr(patience, "SECONDS", 0.05)
        hurried.setattr(tables, "_PATIENCE_SECONDS", 0.05)
        await proxy.stop() if trouble == "outage" else proxy.hang()
        assert await insert(sidecar, 1) == 200
    await proxy.start() if trouble == "outage" else proxy.release()
    await eventually(lambda: insert(sidecar, 1), 404)
    await sidecar.restart()
    assert await insert(sidecar, 1) == 404
    await database.create("t")
    assert await insert(sidecar, 2) == 200
    await eventually(lambda: database.column("t", "max(n) = 2"), [1])


async def test_a_known_typo_gets_no_200_from_a_slow_server(start_sidecar, database, proxy, monkeypatch):
    """ClickHouse's last answer stands until it gives another."""
    sidecar = await start_sidecar(clickhouse={"url": proxy.url})
    assert (await by_ingest(sidecar, 1), await by_protocol(sidecar, 1)) == (404, 404)
    monkeypatch.setattr(patience, "SECONDS", 0.05)
    monkeypatch.setattr(tables, "_PATIENCE_SECONDS", 0.05)
    proxy.hang()
    assert await by_ingest(sidecar, 1) == 404
    passing = asyncio.create_task(by_protocol(sidecar, 1))
    await eventually(lambda: passed(sidecar, "refused"), 2)
    proxy.release()
    assert await passing == 404


@ENTRANCES
async def test_a_table_that_was_seen_is_no_typo(start_sidecar, database, insert):
    """It is dropped before its first row is delivered. Its rows are buffered, across a restart too."""
    await database.create("t")
    sidecar = await start_sidecar(batch={"max_wait": "1h"})
    assert await insert(sidecar, 1) == 200
    (lane,) = sidecar.app.context.namespace.existing()
    await eventually(lambda: sidecar.app.context.catalog.get_and_schedule_refresh(lane.key).saved)
    await database.query("DROP TABLE t SYNC")
    await sidecar.restart(batch={"max_wait": "10ms"})
    assert [await insert(sidecar, n) for n in (2, 3)] == [200, 200]
    await database.create("t")
    await eventually(lambda: database.column("t"), [1, 2, 3])


async def test_a_grant_on_something_else_is_not_blamed_on_the_name(start_sidecar, database, monkeypatch):
    """The table is there, so the answer is 403 with ClickHouse's words, and suggests no spelling."""

    async def denied(*arguments, **options):
        raise ClickHouseError(Failure(Kind.TABLE, codes.ACCESS_DENIED, "needs SELECT ON system.settings"))

    monkeypatch.setattr("sidecar.catalog.describe", denied)
    await database.create("t")
    reply = await (await start_sidecar()).post("t", [{"n": 1}])
    assert (reply.status, reply.json["maybe_stored"]) == (403, False)
    assert reply.json["error"].endswith(f"describe {database.name}.t: needs SELECT ON system.settings")
