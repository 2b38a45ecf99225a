"""pytest fixtures, for our tests and for plugin authors: `pytest_plugins = ["sidecar.testing"]`."""

from sidecar.testing.client import Reply, SidecarClient
from sidecar.testing.database import Database
from sidecar.testing.engines import KEEPER, EngineUser, OwnEngine, own_engine
from sidecar.testing.ports import Port
from sidecar.testing.processes import Process, need, running
from sidecar.testing.proxy import Proxy, writes_rows
from sidecar.testing.servers import (
    background,
    clickhouse_url,
    nats_server,
    proxy,
    pytest_configure,
    skip_on_older_clickhouse,
)
from sidecar.testing.sidecars import RunningSidecar, database, read_settings, start_sidecar
from sidecar.testing.waiting import eventually

__all__ = [
    "KEEPER",
    "Database",
    "EngineUser",
    "OwnEngine",
    "Port",
    "Process",
    "Proxy",
    "Reply",
    "RunningSidecar",
    "SidecarClient",
    "background",
    "clickhouse_url",
    "database",
    "eventually",
    "nats_server",
    "need",
    "own_engine",
    "proxy",
    "pytest_configure",
    "read_settings",
    "running",
    "skip_on_older_clickhouse",
    "start_sidecar",
    "writes_rows",
]
