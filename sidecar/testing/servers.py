"""The real servers that a test session shares."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from typing import Any

import pytest
import pytest_asyncio

from sidecar.embedded.nats import EmbeddedNats
from sidecar.testing.database import Database
from sidecar.testing.engines import OwnEngine, has_been_up
from sidecar.testing.processes import running
from sidecar.testing.proxy import Proxy

Background = Callable[[Coroutine[Any, Any, Any]], Any]


@pytest.fixture(scope="session")
def background() -> Iterator[Background]:
    """Runs a coroutine on a loop that outlives each test's own, so that servers can be shared."""
    loop = asyncio.new_event_loop()
    thread = threading.Thread(target=loop.run_forever, daemon=True)
    thread.start()
    yield lambda work: asyncio.run_coroutine_threadsafe(work, loop).result()
    loop.call_soon_threadsafe(loop.stop)
    thread.join()
    loop.close()


@pytest.fixture(scope="session")
def clickhouse_url(background: Background, tmp_path_factory: pytest.TempPathFactory) -> Iterator[str]:
    """ClickHouse's HTTP interface: an `OwnEngine`, or the server at `SIDECAR_TEST_CLICKHOUSE_URL`."""
    if url := os.environ.get("SIDECAR_TEST_CLICKHOUSE_URL"):
        yield url.rstrip("/")
        return
    server = OwnEngine(tmp_path_factory.mktemp("clickhouse"))
    background(server.start())
    background(has_been_up(server.url))
    yield server.url
    background(server.stop())


def pytest_configure(config: pytest.Config) -> None:
    config.addinivalue_line(
        "markers",
        "min_clickhouse(version, feature): skips the test on older servers",
    )


@pytest.fixture(autouse=True)
def skip_on_older_clickhouse(request: pytest.FixtureRequest) -> None:
    """Obeys a mark such as `@pytest.mark.min_clickhouse("25.3", "the JSON type")`."""
    for mark in request.node.iter_markers("min_clickhouse"):
        needed, feature = mark.args
        background = request.getfixturevalue("background")
        if not background(_is_at_least(request.getfixturevalue("clickhouse_url"), needed)):
            pytest.skip(f"ClickHouse before {needed} lacks {feature}")


async def _is_at_least(url: str, version: str) -> bool:
    database = Database(url, "default")
    try:
        return await database.is_at_least(version)
    finally:
        await database.close()


@pytest.fixture(scope="session")
def nats_server(background: Background, tmp_path_factory: pytest.TempPathFactory) -> Iterator[EmbeddedNats]:
    """A real nats-server: the usual one, or the binary at `SIDECAR_TEST_NATS_BINARY`."""
    server = EmbeddedNats(
        tmp_path_factory.mktemp("nats"), binary=os.environ.get("SIDECAR_TEST_NATS_BINARY", "")
    )
    background(server.start())
    yield server
    background(server.stop())


@pytest_asyncio.fixture
async def proxy(clickhouse_url: str) -> AsyncIterator[Proxy]:
    """For a lost reply or an outage of ClickHouse: `start_sidecar(clickhouse={"url": proxy.url})`."""
    async with running(Proxy(clickhouse_url)) as between:
        yield between
