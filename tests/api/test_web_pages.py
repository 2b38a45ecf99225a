"""Pages that write to /v1/ingest from an origin that their tenant lists."""

import re

import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from playwright.async_api import async_playwright

from sidecar.settings.origins import origin_pattern
from sidecar.testing import eventually
from tests.api.tokens import SECRET, bearer, token
from tests.certificates import issue
from tests.tools import ROOT, need

FETCH = """async ([url, token, body]) => {
    const headers = {Authorization: `Bearer ${token}`, "Content-Type": "application/json"};
    try {
        return (await fetch(url, {method: "POST", headers, body})).status;
    } catch {
        return "blocked";
    }
}"""
BEACON = """([url, body, type]) => navigator.sendBeacon(url, type ? new Blob([body], {type}) : body)"""


async def test_a_page_writes_under_a_jwt_over_tls(start_sidecar, database, tmp_path):
    """In Chromium. It cannot write as another user, and a page on another origin cannot write at all."""
    await database.create("events", "n UInt8, name String, user_id String")

    async def serve_page(request):
        return web.Response(text="<!doctype html><title>Shop</title>", content_type="text/html")

    async with RawTestServer(serve_page) as site, async_playwright() as playwright:
        issued, origin = issue(tmp_path), f"http://localhost:{site.port}"
        tenant = {"origins": [origin], "jwt": {"secret": SECRET, "claims": {"user_id": "sub"}}}
        server = {"cert_file": str(issued.cert), "key_file": str(issued.key)}
        sidecar = await start_sidecar(server=server, tenants={"default": tenant})
        url, ann = f"{sidecar.url}/v1/ingest/events", token()
        assert url.startswith("https://")
        browser = await playwright.chromium.launch(
            executable_path=need("chromium"), args=["--disable-gpu", "--disable-quic"]
        )
        page = await browser.new_page(ignore_https_errors=True)

        await page.goto(f"http://127.0.0.1:{site.port}")
        assert await page.evaluate(FETCH, [url, ann, '{"n": 9}']) == "blocked"
        async with page.expect_response(re.compile("token=")) as beacon:
            await page.evaluate(BEACON, [f"{url}?token={ann}", '{"n": 9}', ""])
        assert (await beacon.value).status == 403

        await page.goto(origin)
        assert await page.evaluate(FETCH, [url, ann, '{"n": 1, "user_id": "bob"}']) == 200
        as_bob = ".".join([*token(sub="bob").split(".")[:2], ann.split(".")[2]])
        for refused in (as_bob, token(exp=1)):
            assert await page.evaluate(FETCH, [url, refused, '{"n": 9}']) == 401
        assert await page.evaluate(FETCH, [f"{sidecar.url}/", ann, "SELECT 1"]) == "blocked"
        for n, kind in ((2, ""), (3, "application/json")):
            await page.evaluate(BEACON, [f"{url}?token={ann}", f'{{"n": {n}, "User ID": "bob"}}', kind])

        manual = re.search(r"```js\n(.*?)```", (ROOT / "docs/browsers.md").read_text(), re.DOTALL)[1]
        script = manual.replace("https://ingest.example.com", sidecar.url)
        await page.evaluate(f"async (jwt) => {{ {script} }}", ann)
        expected = [[n, "ann"] for n in "00123"]
        await eventually(lambda: database.column("events", "[toString(n), user_id]"), expected)
        await browser.close()


async def test_an_origin_is_listed_for_one_tenant_and_one_route(start_sidecar, database):
    await database.create("t")
    origin = "https://app.example"
    tenants = {"web": {"keys": ["web"], "origins": [origin]}, "other": {"keys": ["other"]}}
    sidecar = await start_sidecar(tenants=tenants)
    # As behind a proxy on the same machine.
    page = {"Origin": origin, "Sec-Fetch-Site": "cross-site", "Host": "ingest.example"}
    for credential, status in ((bearer("web"), 200), (bearer("other"), 403), ({}, 403), (bearer("?"), 401)):
        reply = await sidecar.post("t", [{"n": 1}], headers=page | credential)
        assert (reply.status, reply.headers["Access-Control-Allow-Origin"]) == (status, origin)
        assert "Basic" not in str(reply.headers)  # the browser would ask its user for a password
    for method, path in (("GET", "/v1/receipt"), ("OPTIONS", "/v1/receipt"), ("POST", "/"), ("OPTIONS", "/")):
        reply = await sidecar.request(method, sidecar.url + path, headers=page | bearer("web"))
        assert (reply.status, "Access-Control-Allow-Origin" in reply.headers) == (403, False)
    assert [key.tenant for key in sidecar.app.context.namespace.lanes] == ["web"]

    await sidecar.reload(tenants={"web": {"origins": []}})
    assert (await sidecar.post("t", [{"n": 1}], headers=page | bearer("web"))).status == 403


@pytest.mark.parametrize(
    ("entry", "listed", "others"),
    [
        (
            "HTTPS://App.Example:443/",
            "https://app.example",
            ["http://app.example", "https://app.example:8443"],
        ),
        (
            "https://a.example",
            "https://a.example",
            ["https://a.example.evil", "https://aXexample", "null", ""],
        ),
        ("https://*.a.example", "https://x.y.a.example", ["https://a.example", "https://evila.example"]),
        ("http://[::1]:3000", "http://[::1]:3000", ["http://[::1]:30000"]),
        ("https://bücher.example", "https://xn--bcher-kva.example", ["https://bücher.example"]),
        ("capacitor://localhost", "capacitor://localhost", ["http://localhost"]),
    ],
)
def test_origins_as_people_write_them(entry, listed, others):
    pattern = origin_pattern((entry,))
    assert [origin for origin in (listed, *others) if pattern.fullmatch(origin)] == [listed]
