"""Fixtures that start real sidecars inside the test's own event loop."""

import contextlib
import copy
import secrets
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any, TypeVar

import pytest
import pytest_asyncio

from sidecar.app import Sidecar
from sidecar.embedded.nats import EmbeddedNats
from sidecar.model import ClickHouseError
from sidecar.plugin_host import discovery
from sidecar.settings.convert import convert
from sidecar.settings.load import Raw, Source, merge
from sidecar.testing.client import Reply, SidecarClient
from sidecar.testing.database import Database

T = TypeVar("T")

QUICK: Raw = {
    "server": {"listen": "127.0.0.1:0", "ops_listen": "127.0.0.1:0", "drain_timeout": "2s"},
    "batch": {"max_wait": "20ms"},
    "backoff": {"initial": "20ms", "max": "200ms"},
}
"""Settings under which nothing is worth sleeping through."""


def read_settings(kind: type[T], name: str, values: Raw) -> T:
    """Reads `[plugins.NAME]` into a plugin's `Settings` as a sidecar does. Raises `UserError`."""
    return convert(values, kind, f"plugins.{name}")


class RunningSidecar(SidecarClient):
    def __init__(self, settings: Raw, plugins: Mapping[str, Any], config: Path | None) -> None:
        super().__init__()
        self.settings = settings
        self.app: Sidecar | None = None
        self._plugins = plugins
        self._config = config

    async def start(self, **changes: Any) -> None:
        self._change(changes)
        source = Source(self._config, environment={}, overrides=self.settings)
        self.app = await Sidecar(source, plugins=self._plugins).__aenter__()
        self.url, self.ops_url = self.app.url, self.app.ops_url
        self.ops_token = self.app.context.ops_token.value

    async def stop(self) -> None:
        if app := self.app:
            self.app = None
            await app.__aexit__()

    async def restart(self, **changes: Any) -> None:
        """Stops, and starts again on the same stored rows, with these sections laid over its settings."""
        await self.stop()
        await self.start(**changes)

    async def reload(self, *, dry_run: bool = False, **changes: Any) -> Reply:
        """Lays these sections over its settings and reloads. They stay only if they were adopted."""
        before = copy.deepcopy(self.settings)
        self._change(changes)
        reply = await self.ops("POST", "reload", dry_run=dry_run)
        if not reply.json["adopted"]:
            self.settings.clear()
            self.settings.update(before)
        elif self.app:
            self.ops_token = self.app.context.ops_token.value
        return reply

    def _change(self, changes: Raw) -> None:
        self.settings.update(merge(self.settings, changes))


@pytest_asyncio.fixture
async def database(clickhouse_url: str) -> AsyncIterator[Database]:
    """An empty database, which is the sidecar's own too."""
    made = Database(clickhouse_url, f"test_{secrets.token_hex(4)}")
    await made.open()
    yield made
    with contextlib.suppress(ClickHouseError):
        await made.query(f"DROP DATABASE {made.name}", database="default")
    await made.close()


@pytest_asyncio.fixture
async def start_sidecar(
    database: Database, nats_server: EmbeddedNats, tmp_path_factory: pytest.TempPathFactory
) -> AsyncIterator[Callable[..., Awaitable[RunningSidecar]]]:
    """`await start_sidecar(with_plugins={"mine": Plugin}, queue={"max_bytes": "1MiB"})`.

    Keywords are sections of the settings. Plugins in `with_plugins` are on without being installed; the
    default plugins are off unless `defaults=True` or `plugins.enabled` names them. The sidecars of one test
    share a namespace.
    """
    started: list[RunningSidecar] = []
    login = {"url": nats_server.url, "user": nats_server.user, "password": nats_server.password}
    base = QUICK | {
        "clickhouse": {"url": database.url, "database": database.name},
        "nats": login | {"namespace": database.name},
    }

    async def start(
        *,
        with_plugins: Mapping[str, Any] | None = None,
        defaults: bool = False,
        config: Path | None = None,
        **sections: Any,
    ) -> RunningSidecar:
        own_folder = {"server": {"data_dir": str(tmp_path_factory.mktemp("sidecar-data"))}}
        settings = merge(merge(base, own_folder), sections)
        plugins = settings["plugins"] = dict(settings.get("plugins", {}))
        plugins["enabled"] = [*plugins.get("enabled", ()), *(with_plugins or ())]
        plugins.setdefault(
            "disabled", [] if defaults else [n for n in discovery.defaults() if n not in plugins["enabled"]]
        )
        started.append(sidecar := RunningSidecar(settings, with_plugins or {}, config))
        await sidecar.start()
        return sidecar

    yield start
    for sidecar in started:
        await sidecar.stop()
        await sidecar.close()
