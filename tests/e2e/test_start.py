"""Starting: what stops a start, and what must not."""

import socket

import pytest

from sidecar.embedded.clickhouse import EmbeddedClickHouse
from sidecar.embedded.nats import EmbeddedNats
from sidecar.testing import Database, eventually
from sidecar.testing.ports import Port


async def refusal(sidecar):
    """What a sidecar that must not start says last. `new_process` sees to it that there is no traceback."""
    sidecar.spawn()
    assert await sidecar.process.wait() == 1
    return sidecar.output.splitlines()[-1]


async def test_data_folder_is_locked(start_process, new_process, database):
    """A second sidecar on a data folder is refused with the first one's pid, and does it no harm."""
    await database.create("t")
    first = await start_process()
    second = new_process(server={"data_dir": first.settings["server"]["data_dir"]})
    assert f"in use by another sidecar (pid {first.pid})" in await refusal(second)
    await first.ingest("t", [{"n": 1}], wait=True)
    assert await database.column("t") == [1]


@pytest.mark.parametrize("setting", ["listen", "ops_listen"])
async def test_port_in_use(new_process, setting):
    """A port in use is named with its setting."""
    with socket.create_server(("127.0.0.1", 0)) as taken:
        address = f"127.0.0.1:{taken.getsockname()[1]}"
        said = await refusal(new_process(server={setting: address}))
    assert address in said
    assert f"server.{setting}" in said


@pytest.mark.parametrize(
    ("sections", "remedy"),
    [
        ({"batch": {"max_rose": 1}}, "max_rose"),
        ({"nats": {"binary": "no-such-nats"}}, "nats.binary"),
        ({"server": {"data_dir": "sidecar.toml/data"}}, "server.data_dir"),
        ({"server": {"role": "ingest"}}, "nats.url"),
        ({"plugins": {"enabled": ["no-such-plugin"]}}, "no-such-plugin"),
    ],
)
async def test_mistakes_in_the_settings(new_process, sections, remedy):
    """A mistake ends the start with a sentence that names what to change."""
    assert remedy in await refusal(new_process(**sections))


async def test_external_nats_away(start_process, database, tmp_path):
    """Without its NATS a sidecar starts, lives, answers 503 and can stop. It is ready once NATS comes."""
    await database.create("t")
    port = Port()
    nats = EmbeddedNats(tmp_path / "nats", port=port.number)
    login = {"url": nats.url, "user": nats.user, "password": nats.password, "namespace": "late"}
    sidecar = await start_process(ready=False, nats=login)
    assert await sidecar.terminate() == 0
    await sidecar.start(ready=False)
    mistaken = await start_process(ready=False, nats=login | {"password": "wrong"})

    assert (await sidecar.probe("livez"), await sidecar.probe("readyz")) == (200, 503)
    reply = await sidecar.post("t", [{"n": 1}])
    assert (reply.status, reply.headers["Retry-After"]) == (503, "1")

    await nats.start()
    try:
        await eventually(sidecar.probe, 200)
        await sidecar.ingest("t", [{"n": 2}], wait=True)
        assert await database.column("t") == [2]
        assert await mistaken.process.wait() == 1
        assert "refused our login" in mistaken.output.splitlines()[-1]
    finally:
        await nats.stop()
        port.release()
    await eventually(sidecar.probe, 503)
    assert await sidecar.probe("livez") == 200


async def test_restart_while_clickhouse_is_down(start_process, tmp_path):
    """ClickHouse stops, the sidecar is restarted, ClickHouse starts: each row with a 200 arrives once."""
    port = Port()
    engine = EmbeddedClickHouse(tmp_path / "clickhouse", port=port.number)
    await engine.start()
    database = Database(engine.url, "shop")
    try:
        await database.open()
        await database.create("t")
        sidecar = await start_process(clickhouse={"url": engine.url, "database": "shop"})
        await sidecar.ingest("t", [{"n": n} for n in range(100)])
        await engine.stop()
        await sidecar.ingest("t", [{"n": n} for n in range(100, 200)])
        assert await sidecar.terminate() == 0
        await sidecar.start()
        await sidecar.ingest("t", [{"n": n} for n in range(200, 300)])
        await eventually(lambda: sidecar.field("t", "scope"), "server")

        await engine.start()
        await eventually(lambda: sidecar.field("t", "backlog_rows"), 0)
        assert await database.column("t") == list(range(300))
        assert await sidecar.dead_letters() == []
    finally:
        await database.close()
        await engine.stop()
        port.release()
