"""With `wait = true`, an insert is in its table by the time of its reply, for any connection to read."""

import gzip

import pytest

from tests.api.protocol.support import HOLD, JSON, basic, fate, insert, send
from tests.delivery.support import ParkAtOnce
from tests.servers import Login, engine_with

clickhouse_url = engine_with(loader=Login("pw"))


@pytest.mark.parametrize("headers", [{}, {"Idempotency-Key": "k"}])
async def test_it_holds_for_a_pattern_and_for_a_login(start_sidecar, database, headers):
    for name in ("staging_a", "t"):
        await database.create(name)
    logins = [{"user": "loader", "password": "pw", "wait": True}]
    sidecar = await start_sidecar(
        batch=HOLD, tables={"staging_*": {"wait": True}}, clickhouse={"logins": logins}
    )

    assert await insert(sidecar, 1, "INSERT INTO staging_a FORMAT JSONEachRow", headers=headers) == "buffered"
    assert await database.column("staging_a") == [1]
    assert await insert(sidecar, 1, headers=headers) == "buffered"
    assert await database.column("t") == []
    assert await insert(sidecar, 2, headers=headers | basic("loader", "pw")) == "buffered"
    assert await database.column("t") == [1, 2]


@pytest.mark.parametrize("plugins", [{}, {"park": ParkAtOnce}], ids=["held", "parked"])
async def test_late_rows_get_no_200_and_their_retry_stores_nothing(start_sidecar, database, plugins):
    await database.create("t")
    await database.break_table("t")
    sidecar = await start_sidecar(
        tables={"t": {"wait": True}}, server={"wait_timeout": "200ms"}, with_plugins=plugins
    )
    for _ in range(2):
        reply = await send(sidecar, JSON, b'{"n":1}')
        assert (reply.status, fate(reply)) == (503, 319)

    await database.heal("t")
    assert (await sidecar.ops("POST", "flush", table="t", timeout=200)).json["flushed"]
    await sidecar.reload(server={"wait_timeout": "1h"})
    reply = await send(sidecar, JSON, b'{"n":1}')
    assert (reply.status, reply.headers["Idempotent-Replayed"]) == (200, "true")
    assert await database.column("t") == [1]


@pytest.mark.parametrize("encoding", ["gz", "auto"])
async def test_the_encodings_of_dlt_pass_through(start_sidecar, database, encoding):
    await database.create("t")
    sidecar = await start_sidecar(batch=HOLD)
    body = b'{"n":1}'
    reply = await send(
        sidecar,
        JSON,
        gzip.compress(body) if encoding == "gz" else body,
        headers={"Content-Encoding": encoding},
    )
    assert (fate(reply), await database.column("t")) == ("passed", [1])
