import asyncio
import ssl

import pytest
from yarl import URL

from sidecar.testing import Database, eventually
from tests import certificates
from tests.intake.support import (
    PADDED,
    Upload,
    fill,
    logging_as,
    numbered,
    patient,  # noqa: F401
)
from tests.lanes.support import NO_LOGIN, OwnNats
from tests.servers import Login, engine_with

clickhouse_url = engine_with(app=Login("hush-password"))

ACME = {"Authorization": "Bearer acme-key"}


@pytest.fixture
async def second(database):
    made = Database(database.url, f"{database.name}_acme")
    await made.open()
    for place in (database, made):
        await place.create("t", PADDED)
    yield made
    await made.query(f"DROP DATABASE {made.name}", database="default")
    await made.close()


def acme(second, url=None, **more):
    return {"keys": ["acme-key"], "clickhouse": {"url": url or second.url, "database": second.name}} | more


@pytest.mark.parametrize("fault", ["down", "hung"])
async def test_a_tenant_fails_alone(start_sidecar, database, second, proxy, fault):
    """With its ClickHouse away and its budget full, another's table of the same name flows."""
    sidecar = await start_sidecar(tenants={"acme": acme(second, proxy.url, queue={"max_bytes": "256KiB"})})
    await sidecar.ingest("t", numbered([0]), headers=ACME, wait=True)
    await proxy.stop() if fault == "down" else proxy.hang()
    end, _ = await fill(sidecar, "t", 1, headers=ACME)
    await sidecar.ingest("t", numbered(range(5000), pad=100), wait=True)
    assert (await database.count("t"), await second.count("t")) == (5000, 1)
    await proxy.start() if fault == "down" else proxy.release()
    await eventually(lambda: second.column("t"), list(range(end)))


async def test_dead_letters_are_the_tenants_own(start_sidecar, second):
    """Also where two tenants write to one table."""
    sidecar = await start_sidecar(tenants={"acme": {"keys": ["acme-key"]}})
    await sidecar.ingest("t", numbered([1, -1]), headers=ACME, wait=True)
    assert len(await eventually(lambda: sidecar.dead_letters(tenant="acme"))) == 1
    assert await sidecar.dead_letters() == []


async def test_tenants_come_and_go_by_reload(start_sidecar, second):
    """A removed tenant's key stops working, and its rows wait until it is back."""
    sidecar = await start_sidecar()
    assert (await sidecar.post("t", numbered([1]), headers=ACME)).status == 401
    assert (await sidecar.reload(tenants={"acme": acme(second)})).json["adopted"]
    await second.break_table("t")
    await sidecar.ingest("t", numbered([1, 2]), headers=ACME)

    del sidecar.settings["tenants"]
    assert (await sidecar.reload()).json["adopted"]
    assert (await sidecar.post("t", numbered([3]), headers=ACME)).status == 401
    await sidecar.restart()
    await second.heal("t")
    assert await sidecar.field("t", "backlog_rows", "acme") == 2
    assert (await sidecar.reload(tenants={"acme": acme(second)})).json["adopted"]
    await eventually(lambda: second.column("t"), [1, 2])


async def test_keys_rotate_by_reload(start_sidecar, second):
    """Old and new can overlap."""
    sidecar = await start_sidecar(tenants={"acme": acme(second, keys=["old"])})
    for keys, expected in ((["old"], [200, 401]), (["old", "new"], [200, 200]), (["new"], [401, 200])):
        await sidecar.reload(tenants={"acme": {"keys": keys}})
        replies = [
            await sidecar.post("t", numbered([1]), headers={"Authorization": f"Bearer {key}"})
            for key in ("old", "new")
        ]
        assert [reply.status for reply in replies] == expected


async def test_no_name_reaches_a_database_that_was_not_given(start_sidecar, database, second):
    """However it is spelt. `databases` widens that, and `allow_tables` narrows it, at once."""
    sidecar, theirs = await start_sidecar(tenants={"acme": acme(second)}), f"{database.name}.t"

    async def status(name, headers=ACME):
        return (await sidecar.post(name, numbered([1]), headers=headers, wait=True)).status

    for name in (theirs, f"`{database.name}`.`t`", "system.one", f"{second.name.upper()}.t"):
        assert await status(name) == 403, name
    for name in (f"`{theirs}`", f"{second.name}.{theirs}", f"{second.name}.`t`` (n) SELECT 1 --`"):
        assert await status(name) == 404, name
    assert await status(f"{second.name}.t", headers={}) == 403
    assert await database.count("t") == await second.count("t") == 0

    await sidecar.reload(tenants={"acme": {"databases": [database.name]}})
    assert (await status(theirs), await status("t")) == (200, 200)
    await second.create("events_secret")
    await sidecar.reload(tenants={"acme": {"allow_tables": ["t*", "events_secre"]}})
    assert (await status(theirs), await status("events_secret"), await status("t")) == (403, 403, 200)
    assert (
        "events_secret" not in (await sidecar.post("events_secre", numbered([1]), headers=ACME)).json["error"]
    )


async def test_tls_to_clickhouse(start_sidecar, database, tmp_path):
    """Rows wait while the server cannot be verified, and go once `ca_file` names its authority."""
    await database.create("t")
    issued, engine = certificates.issue(tmp_path), URL(database.url)
    tls = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
    tls.load_cert_chain(issued.cert, issued.key)

    async def pipe(reader, writer):
        try:
            while data := await reader.read(1 << 16):
                writer.write(data)
        finally:
            writer.close()

    async def terminate(reader, writer):
        upstream = await asyncio.open_connection(engine.host, engine.port)
        await asyncio.gather(pipe(reader, upstream[1]), pipe(upstream[0], writer), return_exceptions=True)

    front = await asyncio.start_server(terminate, "127.0.0.1", 0, ssl=tls)
    sidecar = await start_sidecar(
        clickhouse={"url": f"https://127.0.0.1:{front.sockets[0].getsockname()[1]}"}
    )
    await sidecar.ingest("t", numbered([1]))
    assert "certificate" in await eventually(lambda: sidecar.field("t", "last_error"))
    assert await database.count("t") == 0
    await sidecar.reload(clickhouse={"ca_file": str(issued.ca)})
    await eventually(lambda: database.column("t"), [1])
    await sidecar.stop()
    front.close()


async def test_secrets_go_nowhere(start_sidecar, database, proxy, tmp_path, capsys):
    """After good and bad requests and an outage, no log, reply, dead letter or byte in NATS has one."""
    await database.create("t", "n UInt8, CONSTRAINT small CHECK n < 100")
    key, token = ({"Authorization": f"Bearer hush-{name}"} for name in ("key", "token"))
    async with OwnNats(tmp_path, 'authorization { token: "hush-nats" }') as nats, logging_as("json"):
        sidecar = await start_sidecar(
            server={"ops_token": "hush-token"},
            nats=NO_LOGIN | {"url": nats.url, "token": "hush-nats"},
            clickhouse={"url": proxy.url, "user": "app", "password": "hush-password"},
            tenants={"default": {"keys": ["hush-key"]}},
        )
        replies = [
            await sidecar.post("t", numbered([1, 100, 300]), headers=key, wait=True),
            await sidecar.post("typo", numbered([1]), headers=key),
            await sidecar.post("t", numbered([1]), headers={"Authorization": "Bearer hush-wrong"}),
        ]
        await (await Upload.begin(sidecar, "t", "Authorization: Bearer hush-key\0")).answer()
        await proxy.stop()
        await sidecar.ingest("t", numbered([2]), headers=key | {"Idempotency-Key": "hush-retry"})
        (lane,) = sidecar.app.context.namespace.existing()
        await eventually(lambda: lane.cursor.value.trouble)
        sidecar.settings["tenants"]["default"]["keys"] = ["hush-key", "hush-new"]
        sidecar.settings["clickhouse"]["password"] = "hush-rotated"
        for method, path in [
            ("POST", "v1/ops/reload"),
            *(("GET", p) for p in ("v1/ops/status", "v1/ops/dlq", "metrics")),
        ]:
            replies.append(await sidecar.request(method, f"{sidecar.ops_url}/{path}", headers=token))
        assert [reply.status for reply in replies] == [200, 404, 401, 200, 200, 200, 200]
        chunks = [
            s.chunk
            for stream in (lane.rows, lane.dead)
            async for s in stream.read(stream.origin, stream.origin + 100)
        ]
        await sidecar.stop()
    log, files = (
        capsys.readouterr().err.encode(),
        [path.read_bytes() for path in nats.store.rglob("*") if path.is_file()],
    )
    assert b"started" in log and len(chunks) > 1 and files
    for text in (
        log,
        *files,
        *(r.body for r in replies),
        *(repr(c.header).encode() + c.data() for c in chunks),
    ):
        assert b"hush" not in text
