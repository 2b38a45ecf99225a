"""Two whole ClickHouse servers behind one address, each with a link to ZooKeeper that can be broken."""

import asyncio
import contextlib

from sidecar.model import ClickHouseError
from sidecar.testing import Database, Port, eventually, running
from tests.chaos.relay import TcpRelay
from tests.replicas import Replica, ZooKeeper

REPLICAS = ("first", "second")
CLUSTER = "both"
_IN_STEP_SECONDS = 180


class ReplicaSet:
    def __init__(self, directory, database):
        self.zookeeper = ZooKeeper(directory / "zookeeper")
        self.keeper_links = {name: TcpRelay(self.zookeeper.port) for name in REPLICAS}
        self._native_ports = {name: Port() for name in REPLICAS}
        self.servers = {
            name: Replica(directory / name, self.keeper_links[name].port.number, self._cluster_config(name))
            for name in REPLICAS
        }
        self.databases = {name: Database(server.url, database) for name, server in self.servers.items()}
        self._balancer = TcpRelay(*(server.port for server in self.servers.values()))
        self.url = f"http://{self._balancer.port.address}"
        """Each connection goes to a random replica that takes it, whether or not that replica is well."""
        self._stack = contextlib.AsyncExitStack()

    async def start(self):
        for part in (self.zookeeper, *self.keeper_links.values(), self._balancer):
            await self._stack.enter_async_context(running(part))
        for name, server in self.servers.items():
            self._stack.push_async_callback(server.kill)
            self._stack.push_async_callback(self.databases[name].close)
        await asyncio.gather(*(server.start() for server in self.servers.values()))

    async def stop(self):
        await self._stack.aclose()

    @contextlib.contextmanager
    def leading_to(self, name):
        """Meanwhile the balancer knows only this replica."""
        both, self._balancer.targets = self._balancer.targets, [self.servers[name].port]
        try:
            yield
        finally:
            self._balancer.targets = both

    async def is_read_only(self, name):
        return bool(await self.databases[name].query("SELECT 1 FROM system.replicas WHERE is_readonly"))

    async def in_step(self, *tables):
        """Returns once both replicas of these tables take inserts, and have all of the other's changes."""

        async def synced():
            await asyncio.sleep(0.2)
            try:
                for table in tables:
                    for database in self.databases.values():
                        await database.query(f"SYSTEM SYNC REPLICA {table}", receive_timeout=10)
            except ClickHouseError as error:
                return str(error)
            return "in step"

        await eventually(synced, "in step", timeout=_IN_STEP_SECONDS)

    def _cluster_config(self, name):
        """For ON CLUSTER, by which the dead-letter table is made."""
        replicas = "".join(
            f"<replica><host>127.0.0.1</host><port>{port.number}</port></replica>"
            for port in self._native_ports.values()
        )
        return f"""
            <tcp_port>{self._native_ports[name].number}</tcp_port>
            <remote_servers><{CLUSTER}><shard>{replicas}</shard></{CLUSTER}></remote_servers>
            <distributed_ddl><path>/ddl</path></distributed_ddl>"""
