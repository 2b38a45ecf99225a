"""TLS on the two ports, and towards ClickHouse."""

import shutil
import ssl

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import RawTestServer
from yarl import URL

from sidecar.model import UserError
from sidecar.testing import eventually
from tests.certificates import issue
from tests.e2e.process import SidecarProcess


def files(issued):
    return {"cert_file": str(issued.cert), "key_file": str(issued.key)}


async def test_a_renewed_certificate_is_taken_up_by_every_process(database, tmp_path):
    """While only one of the two files is new, the old pair goes on serving. Plain HTTP gets no answer."""
    table, old, new = await database.create("t"), issue(tmp_path / "old"), issue(tmp_path / "new")
    settings = {"clickhouse": {"url": database.url}, "server": files(old) | {"workers": 2}}
    async with SidecarProcess(tmp_path, **settings) as sidecar:
        await eventually(lambda: sidecar.events("a worker is taking inserts"))
        url = f"{sidecar.url}/v1/ingest/{table}".replace("http:", "https:")

        async def write(issued):
            # Each context makes a connection of its own, which either process may take.
            for _ in range(10):
                reply = await sidecar.request("POST", url, json={"n": 1}, ssl=issued.trusting())
                assert reply.status == 200

        await write(old)
        shutil.copy(new.cert, old.cert)
        await write(old)
        shutil.copy(new.key, old.key)
        await write(new)
        with pytest.raises(aiohttp.ClientConnectorCertificateError):
            await write(old)
        with pytest.raises(aiohttp.ClientError):
            await sidecar.post(table, [{"n": 1}])
        await eventually(lambda: database.count("t"), 30)
        assert await sidecar.terminate() == 0
        warnings = {event["event"] for event in sidecar.events() if event["level"] != "info"}
        assert warnings == {"the earlier certificate stays in use"}


async def test_a_pair_that_will_not_do_stops_the_start(start_sidecar, tmp_path):
    one, other = issue(tmp_path / "one"), issue(tmp_path / "other")
    for server, message in (
        (files(one) | {"key_file": str(other.key)}, "its own unencrypted key"),
        (files(one) | {"cert_file": str(tmp_path / "none")}, "No such file"),
        ({"cert_file": str(one.cert)}, "give both"),
        ({"ops_tls": True}, "needs a certificate"),
    ):
        with pytest.raises(UserError, match=message):
            await start_sidecar(server=server)


async def test_clickhouse_is_shown_the_client_certificate(start_sidecar, database, tmp_path):
    """For deliveries and for queries that pass through. A renewed one is adopted like a changed password."""
    await database.create("t")
    trusted, stranger = issue(tmp_path / "trusted"), issue(tmp_path / "stranger")
    demanding = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH, cafile=trusted.ca)
    demanding.load_cert_chain(trusted.cert, trusted.key)
    demanding.verify_mode = ssl.CERT_REQUIRED

    async def relay(request):
        headers = {name: request.headers[name] for name in request.headers.keys() & {"Content-Encoding"}}
        url = URL(database.url + request.raw_path, encoded=True)
        async with aiohttp.request(request.method, url, data=await request.read(), headers=headers) as reply:
            own = {name: value for name, value in reply.headers.items() if name.startswith("X-ClickHouse")}
            return web.Response(status=reply.status, body=await reply.read(), headers=own)

    front = RawTestServer(relay)
    await front.start_server(ssl=demanding, auto_decompress=False)
    url = f"https://127.0.0.1:{front.port}"
    sidecar = await start_sidecar(clickhouse={"url": url, "ca_file": str(trusted.ca)} | files(stranger))
    await sidecar.ingest("t", [{"n": 1}])
    await eventually(lambda: sidecar.field("t", "state"), "backoff")

    shutil.copy(trusted.cert, stranger.cert)
    shutil.copy(trusted.key, stranger.key)
    await eventually(lambda: database.column("t"), [1])
    assert (await sidecar.request("POST", sidecar.url, data="SELECT 7")).body == b"7\n"
    await sidecar.stop()
    await front.close()
