"""Two ClickHouse processes, for Distributed tables whose rows really cross the network."""

import contextlib
import secrets
from dataclasses import dataclass

import pytest

from sidecar.testing import Database
from sidecar.testing.engines import has_been_up
from sidecar.testing.ports import Port
from tests.servers import OwnEngine, running


@dataclass
class Shards:
    """One database, of the same name on both servers.

    The clusters `local` and `remote` each have that server as their one shard. `both` has the two in turn.
    """

    local: Database
    remote: Database | None = None

    async def query(self, sql, **settings):
        """Runs it on both servers, and returns the rows of both."""
        servers = filter(None, (self.local, self.remote))
        return [row for server in servers for row in await server.query(sql, **settings)]


@contextlib.asynccontextmanager
async def two_engines(directory):
    """The local and the remote engine, running, each of which knows the clusters that `Shards` describes."""
    ports = Port(), Port()
    local, remote = (
        f"<shard><replica><host>127.0.0.1</host><port>{port.number}</port></replica></shard>"
        for port in ports
    )
    named = f"<local>{local}</local><remote>{remote}</remote><both>{local}{remote}</both>"
    clusters = f"<remote_servers>{named}</remote_servers>"
    async with contextlib.AsyncExitStack() as stack:
        engines = []
        for name, port in zip(("local", "remote"), ports, strict=True):
            config = f"<clickhouse><tcp_port>{port.number}</tcp_port>{clusters}</clickhouse>"
            engines.append(
                await stack.enter_async_context(running(OwnEngine(directory / name, config=config)))
            )
        yield engines


@contextlib.asynccontextmanager
async def sharded_database(engines, name):
    """`Shards` of an empty database, which is dropped afterwards."""
    async with contextlib.AsyncExitStack() as stack:
        databases = [Database(engine.url, name) for engine in engines]
        for database in databases:
            stack.push_async_callback(database.close)
            await database.open()
            await has_been_up(database.url)
            stack.push_async_callback(database.query, f"DROP DATABASE {name} SYNC", database="default")
        yield Shards(*databases)


@pytest.fixture(scope="session")
def shard_engines(background, tmp_path_factory):
    engines = two_engines(tmp_path_factory.mktemp("shards"))
    yield background(engines.__aenter__())
    background(engines.__aexit__(None, None, None))


@pytest.fixture
async def shards(shard_engines):
    """`start_sidecar(clickhouse={"url": shards.local.url, "database": shards.local.name})` writes to it."""
    async with sharded_database(shard_engines, f"test_{secrets.token_hex(4)}") as made:
        yield made
