"""Servers that the sidecar runs as its own children, and the lock on the folder that they write to."""

from sidecar.embedded.clickhouse import EmbeddedClickHouse
from sidecar.embedded.data_dir import lock_data_dir
from sidecar.embedded.nats import EmbeddedNats

__all__ = ["EmbeddedClickHouse", "EmbeddedNats", "lock_data_dir"]
