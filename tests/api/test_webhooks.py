"""Senders that are given only a URL, and plugins that verify them."""

import asyncio
import gzip
import json
import urllib.request

from yarl import URL

from sidecar.plugin import Unauthorized, hookimpl
from sidecar.testing import eventually
from tests.api.tokens import SECRET, token
from tests.e2e.process import SidecarProcess

KEY = "c2VjcmV0+a2V5/dGV4dA=="


async def test_a_key_in_the_url_or_as_a_password_reaches_no_log(database, tmp_path):
    """Nor a dead letter, the status or the metrics, whether its request is taken, refused or malformed."""
    table, signed = await database.create("t"), token()
    tenants = {"default": {"keys": [KEY], "jwt": {"secret": SECRET}}}
    settings = {"clickhouse": {"url": database.url}, "tenants": tenants, "log": {"level": "debug"}}
    async with SidecarProcess(tmp_path, **settings) as sidecar:
        url = f"{sidecar.url}/v1/ingest/{table}"

        async def status_for(query, body=b'{"n":1}\n{"n":"bad"}', **options):
            target = URL(f"{url}?{query}", encoded=True)
            return (await sidecar.request("POST", target, data=body, **options)).status

        assert await status_for(f"token={KEY}") == 200
        assert await status_for(f"wait=true&token={KEY.replace('+', '%2B')}&epoch=s") == 200
        assert await status_for(f"token={signed}", headers={"Authorization": "HMAC its own"}) == 200
        assert await status_for(f"token={KEY}", b"{") == 400
        assert await status_for(f"token={KEY}x") == 401
        assert await status_for(f"my_token={KEY}") == 401

        # Like many senders, urllib gives its password only after a challenge.
        passwords = urllib.request.HTTPPasswordMgrWithDefaultRealm()
        passwords.add_password(None, url, "anyone", KEY)
        no_proxy = urllib.request.ProxyHandler({})
        opener = urllib.request.build_opener(no_proxy, urllib.request.HTTPBasicAuthHandler(passwords))
        (await asyncio.to_thread(opener.open, url, b'{"n":1}')).close()

        reader, writer = await asyncio.open_connection(URL(url).host, URL(url).port)
        writer.write(f"POST /v1/ingest/t?token={KEY} HTTP/9\r\n\r\n".encode())
        assert b" 400 " in await reader.readline()
        writer.close()

        await eventually(lambda: database.count("t"), 4)
        letters = await sidecar.dead_letters()
        assert [letter["sender"]["login"] for letter in letters] == ["key 1", "key 1", "jwt"]
        metrics = await sidecar.request("GET", f"{sidecar.ops_url}/metrics")
        shown = json.dumps(letters) + str((await sidecar.ops("GET", "status")).body) + str(metrics.body)
        assert await sidecar.terminate() == 0
        assert [secret for secret in (KEY[:8], signed[-20:]) if secret in shown + sidecar.output] == []


async def test_a_senders_own_parameters_are_ignored_on_request(start_sidecar, database):
    await database.create("t")
    sidecar = await start_sidecar()
    reply = await sidecar.post("t", [{"n": 1}], shop="ours", wait=True)
    assert (reply.status, "ignore_parameters=true" in reply.json["error"]) == (400, True)
    await sidecar.ingest("t", [{"n": 2}], shop="ours", wait=True, ignore_parameters=True)
    assert await database.column("t") == [2]


async def test_a_plugin_sees_the_exact_request_on_both_entrances(start_sidecar, database):
    seen = []

    class Doorman:
        @hookimpl
        def before_store(self, event):
            seen.append(event.body)
            assert "sesame" not in repr(event)
            if event.headers.get("x-signature") != "sesame":
                raise Unauthorized("the signature is wrong")

    table = await database.create("t", deduplicates=False)
    sidecar = await start_sidecar(with_plugins={"doorman": Doorman}, tables={"t": {"plugins": ["doorman"]}})
    body = b'\xef\xbb\xbf{ "N" : 1 }\r\n'
    sent = [(body, {}), (gzip.compress(body), {"Content-Encoding": "gzip"})]
    insert = {"query": f"INSERT INTO {table} FORMAT JSONEachRow"}
    for path, params, refused in (("/v1/ingest/t", {}, 401), ("/", insert, 403)):
        for data, headers in sent:
            for signature, status in (("sesame", 200), ("barley", refused)):
                signed = headers | {"X-Signature": signature}
                reply = await sidecar.request(
                    "POST", sidecar.url + path, params=params, data=data, headers=signed
                )
                assert (reply.status, seen.pop()) == (status, data)
    await eventually(lambda: sidecar.field("t", "delivered_total"), 4)
