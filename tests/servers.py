"""Servers of a test's own, for what the shared ones cannot show: a stop, a crash, other grants."""

import contextlib

import pytest

from sidecar.testing import KEEPER, OwnEngine, Port, Process, own_engine, running
from sidecar.testing import EngineUser as Login
from sidecar.testing.engines import users

__all__ = [
    "KEEPER",
    "Login",
    "OwnEngine",
    "Process",
    "closed_port",
    "engine_with",
    "needs_json",
    "needs_read_only",
    "own_engine",
    "running",
    "users",
]

needs_json = pytest.mark.min_clickhouse("25.3", "the types JSON, Dynamic and Variant")
needs_read_only = pytest.mark.min_clickhouse("26.3", "the setting table_readonly")


@contextlib.contextmanager
def closed_port():
    """`host:port` of a port that is ours and refuses connections."""
    port = Port()
    yield port.address
    port.release()


def engine_with(**logins):
    """Gives a whole module real logins: `clickhouse_url = engine_with(app=Login("secret"))`.

    The fixtures `database`, `proxy` and `start_sidecar` then use that engine, whose `default` stays open.
    """

    @pytest.fixture(scope="module")
    def clickhouse_url(background, tmp_path_factory):
        engine = OwnEngine(tmp_path_factory.mktemp("clickhouse"), users=users(**logins))
        background(engine.start())
        yield engine.url
        background(engine.stop())

    return clickhouse_url
