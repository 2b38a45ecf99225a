"""Two whole ClickHouse servers on a ZooKeeper, for tables that really replicate."""

import asyncio
import contextlib
import os
import secrets
from dataclasses import dataclass

import pytest

from sidecar.testing import Database, OwnEngine, Port, Process, eventually, need, running


class ZooKeeper:
    """A session ends after 4 s of silence, so that a short freeze makes the replicas read-only."""

    def __init__(self, directory):
        self.port = Port()
        self.process = None
        self._directory = directory

    async def start(self):
        program = need("zookeeper-server")
        self._directory.mkdir(parents=True, exist_ok=True)
        settings = {
            "dataDir": self._directory,
            "clientPortAddress": "127.0.0.1",
            "clientPort": self.port.number,
            "tickTime": 500,
            "maxSessionTimeout": 4000,
            "admin.enableServer": "false",
        }
        config = self._directory / "zoo.cfg"
        config.write_text("".join(f"{name}={value}\n" for name, value in settings.items()))
        self.process = Process([program, config], self._directory / "server.log")
        await eventually(self._is_serving)

    async def stop(self):
        await self.process.kill()

    async def _is_serving(self):
        try:
            reader, writer = await asyncio.open_connection("127.0.0.1", self.port.number)
            with contextlib.closing(writer):
                writer.write(b"srvr")
                return b"Mode: standalone" in await asyncio.wait_for(reader.read(), 2)
        except OSError:
            return False


class Replica(OwnEngine):
    """A server of the version that the tests run on, or of 24.8 if they run on chdb."""

    def __init__(self, directory, zookeeper_port, more_config=""):
        binary = need(os.environ.get("SIDECAR_TEST_CLICKHOUSE_BINARY") or "clickhouse-server-24.8")
        self._interserver_port = Port()
        config = f"""<clickhouse>
            <zookeeper>
                <node><host>127.0.0.1</host><port>{zookeeper_port}</port></node>
                <session_timeout_ms>4000</session_timeout_ms>
                <operation_timeout_ms>2000</operation_timeout_ms>
            </zookeeper>
            <interserver_http_host>127.0.0.1</interserver_http_host>
            <interserver_http_port>{self._interserver_port.number}</interserver_http_port>
            <!-- chdb's builds have one thread for each, with which a replica takes minutes to catch up. -->
            <background_fetches_pool_size>8</background_fetches_pool_size>
            <background_schedule_pool_size>16</background_schedule_pool_size>
            <macros><shard>1</shard><replica>{directory.name}</replica></macros>
            {more_config}
        </clickhouse>"""
        super().__init__(directory, binary=binary, config=config)
        self.port = self._held


def replicated_engine(database, table):
    return f"ReplicatedMergeTree('/tables/{database}/{table}', '{{replica}}')"


@dataclass
class Replicas:
    """One database, of the same name on both servers."""

    first: Database
    second: Database

    @property
    def name(self):
        return self.first.name

    def __iter__(self):
        return iter((self.first, self.second))

    async def create(self, table, columns="n UInt64", clauses="ORDER BY tuple()"):
        for replica in self:
            engine = replicated_engine(replica.name, table)
            await replica.query(f"CREATE TABLE {table} ({columns}) ENGINE = {engine} {clauses}")

    async def column(self, table, expression="n"):
        """The values that both replicas have once they have caught up."""
        for replica in self:
            await replica.query(f"SYSTEM SYNC REPLICA {table}")
        first, second = [await replica.column(table, expression) for replica in self]
        assert first == second
        return first


@pytest.fixture(scope="session")
def replica_servers(background, tmp_path_factory):
    directory = tmp_path_factory.mktemp("replicas")
    need("zookeeper-server")
    zookeeper = ZooKeeper(directory / "zookeeper")
    servers = [Replica(directory / name, zookeeper.port.number) for name in ("first", "second")]
    stack = contextlib.AsyncExitStack()
    for server in (zookeeper, *servers):
        background(stack.enter_async_context(running(server)))
    yield servers
    background(stack.aclose())


@pytest.fixture
async def replicas(replica_servers):
    """A sidecar writes to it given `clickhouse={"url": replicas.first.url, "database": replicas.name}`."""
    name = f"test_{secrets.token_hex(4)}"
    async with contextlib.AsyncExitStack() as stack:
        databases = [Database(server.url, name) for server in replica_servers]
        for database in databases:
            stack.push_async_callback(database.close)
            await database.open()
            stack.push_async_callback(database.query, f"DROP DATABASE {name} SYNC", database="default")
        yield Replicas(*databases)
