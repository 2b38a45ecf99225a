"""Public names of the first release that the sidecar itself no longer uses."""

import sidecar_parking
from aiohttp import web
from aiohttp.test_utils import TestClient, TestServer

from sidecar.api.protocol import Entrance


def test_parking_keeps_its_names():
    """Settings that are built under the first release's names still take effect."""
    settings = sidecar_parking.Settings(tables={"t": sidecar_parking.TableSettings(enabled=False)})
    assert not settings.for_table("d.t", "d").enabled
    assert sidecar_parking.TABLE_IS_READ_ONLY == 242


async def test_the_protocol_can_be_attached_to_an_application(start_sidecar, database):
    """It buffers, waits and passes through on aiohttp's own connections too."""
    table, sidecar = await database.create("t"), await start_sidecar()
    Entrance(sidecar.app.context).attach(app := web.Application())
    async with TestClient(TestServer(app)) as client:
        reply = await client.post("/?wait_for_async_insert=1", data=f"INSERT INTO {table} (n) VALUES (7)")
        assert reply.headers["X-Sidecar-Delivered"] == "1"
        assert await (await client.post("/", data=f"SELECT n FROM {table}")).text() == "7\n"
