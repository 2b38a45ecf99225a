"""An idle sidecar lets ClickHouse sleep."""

import pytest

from sidecar.deadletters import recount
from sidecar.testing import eventually

STORE = "sidecar_dead_letters"


@pytest.fixture
async def sidecar(start_sidecar, database, proxy, monkeypatch):
    """With the default plugins and two letters in the store. Every count is old at once."""
    monkeypatch.setattr(recount, "FRESH_SECONDS", 0)
    monkeypatch.setattr(recount, "RETRY_SECONDS", 0)
    monkeypatch.setattr("sidecar.catalog.REFRESH_SECONDS", 0)
    await database.create("t")
    sidecar = await start_sidecar(
        defaults=True, clickhouse={"url": proxy.url}, plugins={"alerts": {"window": "100ms"}}
    )
    await sidecar.ingest("t", [{"n": 1}, {"n": "x"}, {"n": "y"}], wait=True)
    await eventually(lambda: sidecar.metric("sidecar_budget_used_bytes"), 0)
    await eventually(lambda: letters(sidecar), 2)
    return sidecar


def letters(sidecar):
    return sidecar.metric("sidecar_dead_letters")


async def falls_silent(sidecar, proxy):
    """Waits until 20 rounds of all that polls a sidecar have sent ClickHouse nothing."""

    async def requests_caused():
        before = len(proxy.requests)
        for _ in range(20):
            for path in ("metrics", "readyz", "livez"):
                assert (await sidecar.request("GET", f"{sidecar.ops_url}/{path}")).status == 200
            assert (await sidecar.ops("GET", "status", recount=False)).status == 200
        return len(proxy.requests) - before

    await eventually(requests_caused, 0, timeout=20)


async def test_polling_sends_clickhouse_nothing(sidecar, database, proxy):
    """Nor do the alerts. What a TTL has deleted shows once an operator asks, or rows are delivered."""
    await falls_silent(sidecar, proxy)
    await database.query(f"DELETE FROM {STORE} WHERE payload LIKE '%x%'")
    before = len(proxy.requests)
    await eventually(lambda: sidecar.metric("sidecar_alert_firing"), 0)
    assert (await letters(sidecar), len(proxy.requests)) == (2, before)
    await eventually(lambda: sidecar.field("t", "dead_letters"), 1)

    await database.query(f"TRUNCATE TABLE {STORE}")
    await sidecar.ingest("t", [{"n": 2}], wait=True)
    await eventually(lambda: letters(sidecar), 0)


async def test_a_store_that_fails_is_not_asked_for_ever(sidecar, database, proxy):
    """The last count stands meanwhile."""
    await database.query(f"DETACH TABLE {STORE}")
    await eventually(lambda: sidecar.field("t", "dead_letters_stale"))
    await falls_silent(sidecar, proxy)
    assert await letters(sidecar) == 2
    await database.query(f"ATTACH TABLE {STORE}")


async def test_a_table_that_is_gone_is_left_alone(sidecar, database, proxy):
    """Once no rows wait for it."""
    await sidecar.ops("POST", "pause", table="t")
    await sidecar.ingest("t", [{"n": 2}])
    await database.break_table("t", "missing")
    await sidecar.ops("POST", "resume", table="t")
    await eventually(lambda: sidecar.field("t", "state"), "backoff")
    await sidecar.ops("POST", "skip", table="t")
    await eventually(lambda: sidecar.field("t", "state"), "ok")
    await falls_silent(sidecar, proxy)


async def test_a_purge_reaches_the_count_of_every_sidecar(sidecar, start_sidecar):
    """Though it changes nothing but the store."""
    other = await start_sidecar(
        defaults=True, clickhouse=sidecar.settings["clickhouse"], server={"role": "ingest"}
    )
    assert (await other.ops("POST", "dlq/purge", all=True)).json["purged"] == 2
    await eventually(lambda: letters(sidecar), 0)
