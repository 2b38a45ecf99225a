"""pytest fixtures, for our tests and for plugin authors: `pytest_plugins = ["sidecar.testing"]`."""

from sidecar.testing.client import Reply, SidecarClient
from sidecar.testing.database import Database
from sidecar.testing.proxy import Proxy
from sidecar.testing.servers import background, clickhouse_url, nats_server, proxy
from sidecar.testing.sidecars import RunningSidecar, database, start_sidecar
from sidecar.testing.waiting import eventually

__all__ = [
    "Database",
    "Proxy",
    "Reply",
    "RunningSidecar",
    "SidecarClient",
    "background",
    "clickhouse_url",
    "database",
    "eventually",
    "nats_server",
    "proxy",
    "start_sidecar",
]
