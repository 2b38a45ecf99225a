import asyncio
import contextlib

import pytest

from tests.clients.programs import LOGIN, PASSWORD, USER
from tests.servers import Login, OwnEngine, users


@pytest.fixture(scope="session")
def engine(background, tmp_path_factory):
    """A ClickHouse that checks passwords, and may be stopped."""
    server = OwnEngine(tmp_path_factory.mktemp("clients"), users=users(**{USER: Login(PASSWORD)}))
    background(server.start())
    yield server
    background(server.stop())


@pytest.fixture
def clickhouse_url(engine, background):
    background(engine.start())
    return engine.url


@pytest.fixture(autouse=True)
def long_patience(monkeypatch):
    """The sidecar waits long for a silent server, so that a busy machine is no outage."""
    monkeypatch.setattr("sidecar.api.protocol.patience.SECONDS", 60)


@pytest.fixture
async def sidecar(start_sidecar):
    return await start_sidecar(clickhouse=LOGIN)


@pytest.fixture
def outage(engine, background, sidecar):
    """Inside `async with outage():` ClickHouse is stopped, and the sidecar has been restarted since."""

    @contextlib.asynccontextmanager
    async def stopped():
        await asyncio.to_thread(background, engine.stop())
        try:
            await sidecar.restart()
            yield
        finally:
            await asyncio.to_thread(background, engine.start())

    return stopped
