"""Every route of both ports, taken from the routers, so that a new one is covered unasked."""

import itertools

import aiohttp
import pytest

from sidecar.api.server import ops_runner
from sidecar.testing import eventually
from tests.api.tokens import SECRET, bearer, token
from tests.servers import Login, own_engine

ROW = b'{"n":1}\n'
INSERT = "INSERT INTO t FORMAT JSONEachRow"
INGEST_ROUTES = [("POST", "/v1/ingest"), ("POST", "/v1/ingest/t"), ("GET", "/v1/receipt")]
INGEST_ROUTES += [(method, path) for method in ("GET", "POST") for path in ("/", "/play", "/v1/play")]
PAGES = [
    {"Origin": "https://site.example"},
    {"Origin": "null"},
    {"Origin": "http://["},
    {"Sec-Fetch-Site": "cross-site"},
    {"Sec-Fetch-Site": "same-site"},
    # A site whose name has been pointed at 127.0.0.1.
    {"Host": "site.example:80", "Origin": "http://site.example:80", "Sec-Fetch-Site": "same-origin"},
    {"Host": "site.example:80", "User-Agent": "Mozilla/5.0"},
]


def basic(user, password):
    return {"Authorization": aiohttp.encode_basic_auth(user, password)}


def routes(app):
    found = []
    for route in app.router.routes():
        path = route.resource.canonical.format(table="t", path="play")
        found += [(method, path) for method in (("GET", "POST") if route.method == "*" else (route.method,))]
    assert found
    return found


async def knock(sidecar, base, method, path, headers):
    """A request that would write a row, if the route can and lets it."""
    params = {"table": "t"} if path.startswith("/v1/") else {"query": INSERT}
    body = ROW if method == "POST" else None
    return await sidecar.request(method, base + path, params=params, data=body, headers=headers)


async def test_the_ingest_port_needs_the_tenants_own_credential(start_sidecar, tmp_path):
    """No route writes with no key, a wrong one or another tenant's. Only a ping is answered."""
    async with own_engine(tmp_path, "ours") as (engine, database):
        await database.create("t")
        await engine.regrant(default=Login("pw"), other=Login("other-pw"))
        other = {
            "keys": ["other-key"],
            "clickhouse": {"database": "theirs", "user": "other", "password": "other-pw"},
        }
        sidecar = await start_sidecar(
            clickhouse={"url": engine.url, "database": "ours", "password": "pw"},
            tenants={"default": {"keys": ["our-key"]}, "other": other},
        )
        as_us = {"X-Tenant-ID": "default"}
        strangers = [{}, as_us, bearer(""), bearer("wrong"), bearer("our-ke"), basic("default", "wrong")]
        strangers += [basic("", "other-key") | as_us, bearer(token()), {"Authorization": "Basic é"}]
        strangers += [bearer("other-key") | as_us, basic("other", "other-pw") | as_us]
        for method, path in INGEST_ROUTES:
            for headers in strangers:
                reply = await knock(sidecar, sidecar.url, method, path, headers)
                # ClickHouse shows its /play page to anyone, and it holds no data.
                assert reply.status in (401, 403) or ("/play" in path and reply.status in (200, 404)), (
                    method,
                    path,
                    headers,
                    reply.body,
                )
        assert (await sidecar.post("ours.t", ROW, headers=bearer("other-key"))).status == 403
        assert (await sidecar.request("GET", f"{sidecar.url}/ping")).body == b"Ok.\n"
        assert not sidecar.app.context.namespace.lanes

        await sidecar.ingest("t", ROW, headers=bearer("our-key"), wait=True)
        params = {"query": "SELECT count() FROM ours.t"}
        assert (
            await sidecar.request("GET", sidecar.url, params=params, headers=basic("default", "pw"))
        ).body == b"1\n"
        await sidecar.stop()


@pytest.mark.parametrize("server", [{}, {"ops_token": "token"}])
async def test_the_ops_port_needs_its_token(start_sidecar, server):
    """A tenant's key is not that. Only the probes, the metrics and the page's own files are open."""
    sidecar = await start_sidecar(server=server, tenants={"default": {"keys": ["key"]}})
    for method, path in routes(ops_runner(sidecar.app.context).app):
        public = method in ("GET", "HEAD") and not path.startswith("/v1/")
        for headers in ({}, bearer(""), bearer("wrong"), bearer("key"), basic("token", "token")):
            reply = await knock(sidecar, sidecar.ops_url, method, path, headers)
            assert reply.status == (200 if public else 401), (method, path, headers)
    assert (await sidecar.ops("GET", "status")).status == 200


async def test_a_jwt_opens_only_v1_ingest(start_sidecar, database):
    """However it is sent. The tenant's ClickHouse user has no password, so only the sidecar is in the way."""
    await database.create("t")
    theirs = "another tenant's secret, of 32 bytes"
    other = {"jwt": {"secret": theirs}, "clickhouse": {"database": "theirs"}}
    sidecar = await start_sidecar(tenants={"default": {"jwt": {"secret": SECRET}}, "other": other})
    good, table = token(), f"{database.name}.t"
    bad = [
        "",
        "a.b.c",
        good[:-2],
        token(key="a secret that no tenant has, at all"),
        token(exp=1),
        token(key=theirs),
    ]
    ways = [
        lambda credential: ({}, bearer(credential)),
        lambda credential: ({}, basic("default", credential)),
        lambda credential: ({}, basic(credential, "")),
        lambda credential: ({"token": credential}, {}),
    ]

    async def statuses(base, method, path, credentials):
        found = set()
        for way, credential in itertools.product(ways, credentials):
            params, headers = way(credential)
            params |= (
                {"table": table}
                if path.startswith("/v1/")
                else {"query": INSERT.replace(" t ", f" {table} ")}
            )
            reply = await sidecar.request(method, base + path, params=params, data=ROW, headers=headers)
            found.add(reply.status)
        return found

    for path in ("/v1/ingest", f"/v1/ingest/{table}"):
        assert await statuses(sidecar.url, "POST", path, bad) == {401, 403}
    for method, path in [("GET", "/v1/receipt"), ("GET", "/"), ("POST", "/"), ("POST", "/query")]:
        assert await statuses(sidecar.url, method, path, [*bad, good]) <= {401, 403}, (method, path)
    for method, path in routes(ops_runner(sidecar.app.context).app):
        if path.startswith("/v1/"):
            assert await statuses(sidecar.ops_url, method, path, [good]) == {401}, (method, path)
    assert (await database.count("t"), sidecar.app.context.namespace.lanes) == (0, {})
    assert await statuses(sidecar.url, "POST", "/v1/ingest", [good]) == {200}


async def test_web_pages_are_refused(start_sidecar, database):
    """A page in the user's browser can neither write to a loopback sidecar nor drive it. Its own page can."""
    await database.create("t")
    sidecar = await start_sidecar(tenants={"default": {"origins": ["https://app.example"]}})
    context = sidecar.app.context
    private = [route for route in routes(ops_runner(context).app) if route[1].startswith("/v1/")]
    for base, found in ((sidecar.url, INGEST_ROUTES), (sidecar.ops_url, private)):
        for method, path in [*found, ("OPTIONS", found[0][1])]:
            for headers in PAGES:
                reply = await knock(sidecar, base, method, path, headers)
                # A site that was pointed at the ops port is its own origin, but lacks the token.
                lacks_token = base == sidecar.ops_url and "Host" in headers
                assert reply.status == (401 if lacks_token else 403), (method, path, headers)
                assert "Access-Control-Allow-Origin" not in reply.headers
    assert (await database.count("t"), context.namespace.lanes) == (0, {})
    own = {"Origin": sidecar.ops_url, "Sec-Fetch-Site": "same-origin", "User-Agent": "Mozilla/5.0"}
    own |= bearer(sidecar.ops_token)
    assert (await sidecar.request("POST", f"{sidecar.ops_url}/v1/ops/reload", headers=own)).status == 200


@pytest.mark.parametrize(
    ("headers", "outcome"),
    [({}, "default"), ({"X-Tenant-ID": "open"}, "open"), ({"Authorization": "bearer  k"}, "keyed")],
)
async def test_who_is_calling(start_sidecar, database, headers, outcome):
    """A key picks its tenant, a name one without keys, and neither the default."""
    await database.create("t")
    sidecar = await start_sidecar(tenants={"open": {}, "keyed": {"keys": ["k"]}})
    assert (await sidecar.post("t", ROW, headers={"X-Tenant-ID": "nobody"})).status == 404
    await sidecar.ingest("t", ROW, headers=headers)
    assert await eventually(lambda: sidecar.status("t", outcome))
    assert [key.tenant for key in sidecar.app.context.namespace.lanes] == [outcome]
