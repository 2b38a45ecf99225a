"""A whole sidecar on an operator's own NATS."""

import asyncio

import pytest
import uvloop

from sidecar.embedded.nats import EmbeddedNats
from sidecar.jetstream.connection import Connection
from sidecar.jetstream.errors import NoAnswer
from sidecar.jetstream.version import MIN_NATS_VERSION, check_version
from sidecar.model import UserError
from sidecar.settings.types import NatsSettings
from sidecar.testing import eventually
from sidecar.units import Secret
from tests import certificates
from tests.lanes.support import NO_LOGIN, MiB, OwnNats, noise
from tests.tools import need

PASSWORD = 'authorization { user: "app", password: "right-secret" }'
TOKEN = 'authorization { token: "right-secret" }'


@pytest.mark.parametrize(
    ("config", "login"),
    [(PASSWORD, {"user": "app", "password": "right-secret"}), (TOKEN, {"token": "right-secret"})],
    ids=["password", "token"],
)
async def test_logins(start_sidecar, database, tmp_path, config, login):
    """The right login delivers; a wrong one, or none, stops the start without being quoted."""
    await database.create("t")
    async with OwnNats(tmp_path, config) as server:
        base = NO_LOGIN | {"url": server.url}
        for wrong in ({}, {name: value.replace("right", "wrong") for name, value in login.items()}):
            with pytest.raises(UserError, match="refused our login") as refusal:
                await start_sidecar(nats=base | wrong)
            assert "secret" not in str(refusal.value)
        sidecar = await start_sidecar(nats=base | login)
        await sidecar.ingest("t", [{"n": 1}], wait=True)
        await sidecar.stop()
    assert await database.column("t") == [1]


async def test_tls_with_a_private_authority(start_sidecar, database, tmp_path):
    """The server is verified against `ca_file`, and is shown our certificate."""
    await database.create("t")
    ours, strangers = certificates.issue(tmp_path / "ours"), certificates.issue(tmp_path / "strangers")
    files = f'cert_file: "{ours.cert}", key_file: "{ours.key}", ca_file: "{ours.ca}"'
    config = f"tls {{ {files}, verify: true, timeout: 30 }}"
    async with OwnNats(tmp_path, config) as server:
        nats = NO_LOGIN | {"url": server.url.replace("nats:", "tls:")}
        nats |= {"cert_file": str(ours.cert), "key_file": str(ours.key)}
        with pytest.raises(UserError, match=r"TLS to NATS .* Check nats\.ca_file"):
            await start_sidecar(nats=nats | {"ca_file": str(strangers.ca)})
        sidecar = await start_sidecar(nats=nats | {"ca_file": str(ours.ca)})
        await sidecar.ingest("t", [{"n": 1}], wait=True)
        await sidecar.stop()
    assert await database.column("t") == [1]


@pytest.mark.parametrize("scheme", ["tls", "nats"])
async def test_tls_is_never_dropped_in_silence(start_sidecar, tmp_path, scheme):
    """With TLS asked for, a server that offers none is refused."""
    ca = str(certificates.issue(tmp_path).ca)
    async with OwnNats(tmp_path) as server:
        with pytest.raises(UserError, match="offers no TLS"):
            await start_sidecar(nats=NO_LOGIN | {"url": server.url.replace("nats", scheme), "ca_file": ca})


async def test_the_default_max_payload(start_sidecar, database, tmp_path):
    """A row three times the size of NATS's largest message arrives whole."""
    await database.create("t", "s String")
    text = noise(3 * MiB).hex()
    async with OwnNats(tmp_path, "max_payload: 1MB") as server:
        sidecar = await start_sidecar(nats=NO_LOGIN | {"url": server.url})
        await sidecar.ingest("t", [{"s": text}], wait=True, headers={"Idempotency-Key": "k" * 4000})
        await sidecar.stop()
    assert await database.column("t", "s") == [text]


async def test_an_outage(start_sidecar, database, tmp_path):
    """Without NATS the answer is 503 and nothing is stored, then or later. Intake resumes unaided."""
    await database.create("t")
    async with OwnNats(tmp_path) as server:
        sidecar = await start_sidecar(nats=NO_LOGIN | {"url": server.url})
        await sidecar.ingest("t", [{"n": 1}], wait=True)
        await server.stop()
        await eventually(lambda: not sidecar.app.context.ready)
        reply = await sidecar.post("t", [{"n": 2}])
        assert (reply.status, reply.headers["Retry-After"]) == (503, "1")
        assert "Nothing was stored" in reply.json["error"]
        await server.start()
        await eventually(lambda: sidecar.app.context.ready)
        await sidecar.ingest("t", [{"n": 3}], wait=True)
        await sidecar.stop()
    assert await database.column("t") == [1, 3]


async def test_debians_server_is_refused(start_sidecar, tmp_path):
    """2.9.10 deletes on a shrink. It is refused for that, embedded or by URL, before anything is stored."""
    binary, reason = need("nats-server-debian"), r"2\.9\.10 is too old: it can lose rows"
    with pytest.raises(UserError, match=reason):
        await EmbeddedNats(tmp_path / "embedded", binary=binary).start()
    async with OwnNats(tmp_path, binary=binary) as server:
        with pytest.raises(UserError, match=reason):
            await start_sidecar(nats=NO_LOGIN | {"url": server.url})
    assert not list(tmp_path.rglob("streams"))


def test_versions_are_compared_as_numbers():
    """The oldest that we accept passes, and the one before it is told which to use."""
    major, minor, patch = MIN_NATS_VERSION
    for version in (f"{major}.{minor}.{patch}", f"v{major}.{minor}.100", f"{major}.100.0-RC.1"):
        check_version(version)
    with pytest.raises(UserError, match=f"Use {major}.{minor}.{patch} or newer"):
        check_version(f"{major}.{minor}.{patch - 1}")


async def test_a_new_login_is_used_at_the_next_connection(tmp_path):
    """Even a login of another kind, and one that arrives only after NATS has refused the old one."""
    async with OwnNats(tmp_path, PASSWORD) as server:
        connection = Connection(
            NatsSettings(server.url, "n", user="app", password=Secret("right-secret")), "t"
        )
        await connection.connect()
        await server.stop()
        config = tmp_path / "nats.conf"
        config.write_text(config.read_text().replace(PASSWORD, TOKEN))
        await server.start()
        await eventually(lambda: "authentication error" in (tmp_path / "nats.log").read_text())
        assert not connection.up
        connection.use_login(NatsSettings(server.url, "n", token=Secret("right-secret")))
        await eventually(lambda: connection.up)
        assert connection.generation == 2
        await connection.close()


def test_a_request_on_a_socket_that_has_just_closed_is_in_doubt(nats_server):
    """Under uvloop, nats-py meets the closed socket in our call, and may then send the message later."""

    async def scenario():
        login = {"user": nats_server.user, "password": Secret(nats_server.password)}
        connection = Connection(NatsSettings(nats_server.url, "n", **login), "test")
        await connection.connect()
        await connection.request("$JS.API.INFO", b"")
        client = connection._client
        # The flusher has ended at the closed socket, and the reader has not had its turn yet.
        for task in (client._flusher_task, client._reading_task):
            task.cancel()
            await asyncio.wait([task])
        transport = client._transport._io_writer.transport
        transport.abort()
        await eventually(lambda: "closed=True" in repr(transport))
        try:
            with pytest.raises(NoAnswer, match="was lost"):
                await connection.request("$JS.API.INFO", b"")
        finally:
            await connection.close()

    uvloop.run(scenario())
