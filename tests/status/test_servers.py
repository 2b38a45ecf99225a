"""Status says whether ClickHouse answers, with or without traffic."""

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer

from sidecar.settings.types import ClickHouseSettings
from sidecar.status import servers
from sidecar.testing import eventually
from tests.cli.support import numbered
from tests.servers import Login, closed_port, engine_with

clickhouse_url = engine_with(app=Login("secret"))
LONGEST_SECONDS = servers.PROBE_SECONDS + 2 * servers.TIMEOUT_SECONDS


@pytest.fixture(autouse=True)
def _quick(monkeypatch):
    monkeypatch.setattr(servers, "PROBE_SECONDS", 0.05)


async def status(sidecar):
    return (await sidecar.ops("GET", "status", recount=False)).json


async def reaches(sidecar, *states):
    """Waits for the servers to be in these states, and returns that status."""
    found = {}

    async def look():
        found.update(await status(sidecar))
        return tuple(server["state"] for server in found["servers"])

    await eventually(look, states)
    return found


@pytest.mark.parametrize("role", ["all", "ingest"])
async def test_a_stop_shows_while_no_rows_flow(start_sidecar, proxy, role):
    """With the error and since when. While all is well, the probe is a ping and no query."""
    sidecar = await start_sidecar(clickhouse={"url": proxy.url}, server={"role": role})
    well = await reaches(sidecar, "ok")
    assert well["health"] == {"level": "ok", "summary": "healthy"}
    queries, pings = len(proxy.requests), proxy.pings
    await eventually(lambda: proxy.pings > pings + 3)
    assert len(proxy.requests) == queries and await sidecar.metric("sidecar_server_up") == 1

    await proxy.stop()
    down = await reaches(sidecar, "down")
    [server] = down["servers"]
    assert proxy.url in server["error"] and server["since"] > well["servers"][0]["since"]
    assert down["health"] == {"level": "error", "summary": "ClickHouse is down"}
    assert await sidecar.metric("sidecar_server_up") == 0
    await proxy.start()
    assert (await reaches(sidecar, "ok"))["servers"][0]["error"] is None


async def test_a_freeze_shows_long_before_an_insert_times_out(start_sidecar, database, proxy, monkeypatch):
    """The table, which has met no error yet, is said to wait."""
    assert LONGEST_SECONDS < 15
    monkeypatch.setattr("sidecar.clickhouse.health.TIMEOUT_SECONDS", 1)
    await database.create("t")
    sidecar = await start_sidecar(clickhouse={"url": proxy.url, "timeout": "10m"})
    await sidecar.ingest("t", numbered(1), wait=True)
    proxy.hang()
    await sidecar.ingest("t", numbered(2))
    [table] = (await reaches(sidecar, "down"))["tables"]
    assert (table["state"], table["condition"], table["level"]) == ("ok", "waiting", "error")
    proxy.release()
    await reaches(sidecar, "ok")


async def test_status_shows_at_once_what_delivery_has_found(start_sidecar, database, proxy, monkeypatch):
    """They share one probe, so they never disagree about a server."""
    monkeypatch.setattr(servers, "PROBE_SECONDS", 600)
    await database.create("t")
    sidecar = await start_sidecar(clickhouse={"url": proxy.url})
    await reaches(sidecar, "ok")
    await proxy.stop()
    await sidecar.ingest("t", numbered(1))
    await eventually(lambda: sidecar.field("t", "scope"), "server")
    assert (await status(sidecar))["servers"][0]["state"] == "down"
    await proxy.start()
    await eventually(lambda: sidecar.field("t", "delivered_total"), 1)
    assert (await status(sidecar))["servers"][0]["state"] == "ok"


async def test_each_login_and_replica_has_a_state(start_sidecar, clickhouse_url):
    """One replica that is down is a warning, a refused login an error, and a reload is followed."""
    with closed_port() as nowhere:
        sidecar = await start_sidecar(
            clickhouse={"url": [clickhouse_url, f"http://{nowhere}"]},
            tenants={"acme": {"clickhouse": {"url": clickhouse_url, "user": "app", "password": "wrong"}}},
        )
        found = await reaches(sidecar, "ok", "down", "login_refused")
        assert found["health"]["summary"] == "ClickHouse refuses the login for acme; a replica is down"
        assert "clickhouse.password" in found["servers"][2]["remedy"]
        await sidecar.reload(tenants={"acme": {"clickhouse": {"password": "secret"}}})
        assert (await reaches(sidecar, "ok", "down", "ok"))["health"]["level"] == "warning"


async def test_an_outage_that_only_another_sidecar_sees_is_shown(start_sidecar, proxy):
    """As when the one that delivers has lost its route, and the one that is asked has not."""
    await start_sidecar(clickhouse={"url": proxy.url, "name": "one"}, server={"name": "worker"})
    front = await start_sidecar(clickhouse={"name": "one"}, server={"role": "ingest"})
    await proxy.stop()
    assert (await reaches(front, "ok", "down"))["servers"][1]["seen_by"] == "worker"


@pytest.mark.parametrize(
    ("ping", "query", "state"),
    [
        ((200, "<h1>Welcome</h1>"), (200, "<h1>Welcome</h1>"), "down"),
        ((502, "Bad Gateway"), (502, "Bad Gateway"), "down"),
        ((200, "Ok.\n"), (200, ""), "down"),
        ((404, "Not Found"), None, "idle"),
    ],
)
async def test_a_proxy_cannot_answer_for_clickhouse(start_sidecar, clickhouse_url, ping, query, state):
    """One that passes queries but no ping is not taken for down, nor queried over and over."""

    async def handle(request):
        if answer := ping if request.path == "/ping" else query:
            return web.Response(status=answer[0], text=answer[1])
        async with aiohttp.request(
            "POST", clickhouse_url + request.path_qs, data=await request.read()
        ) as reply:
            return web.Response(body=await reply.read(), headers={"X-ClickHouse-Summary": "{}"})

    async with RawTestServer(handle) as front:
        await reaches(await start_sidecar(clickhouse={"url": str(front.make_url(""))}), state)


async def test_a_service_that_sleeps_is_probed_only_while_it_has_work(
    start_sidecar, database, proxy, monkeypatch
):
    """Not even a ping reaches it otherwise, and status does not claim that it is well."""
    monkeypatch.setattr(servers, "RECENT_SECONDS", 0)
    await database.create("t")
    sidecar = await start_sidecar(clickhouse={"url": proxy.url, "sleeps": True})
    assert (await reaches(sidecar, "idle"))["health"]["summary"] == "idle"
    assert (proxy.pings, proxy.requests) == (0, [])
    await proxy.stop()
    await sidecar.ingest("t", numbered(1))
    await reaches(sidecar, "down")
    await proxy.start()
    await reaches(sidecar, "idle")


def test_clickhouse_cloud_is_taken_to_sleep():
    """Unless the setting says otherwise."""
    cloud = "https://abc.eu-west-1.aws.clickhouse.cloud:8443"
    assert ClickHouseSettings(cloud).may_sleep and not ClickHouseSettings(cloud, sleeps=False).may_sleep
    assert not ClickHouseSettings("http://clickhouse.cloud.internal:8123").may_sleep
