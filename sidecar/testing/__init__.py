"""pytest fixtures, for our tests and for plugin authors: `pytest_plugins = ["sidecar.testing"]`."""

from sidecar.testing.servers import background, clickhouse_url, nats_server

__all__ = ["background", "clickhouse_url", "nats_server"]
