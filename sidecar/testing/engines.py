"""A ClickHouse of one test's own, for what the shared one cannot show: a stop, other grants, Keeper."""

import contextlib
import os
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.etree import ElementTree
from xml.sax.saxutils import escape

from sidecar.embedded.chdb_config import users_config
from sidecar.embedded.child import Child
from sidecar.embedded.clickhouse import EmbeddedClickHouse
from sidecar.testing.database import Database
from sidecar.testing.ports import Port
from sidecar.testing.processes import running
from sidecar.testing.waiting import eventually

KEEPER = "<zookeeper><implementation>testkeeper</implementation></zookeeper>"
"""In an engine's `config`, this lets it make replicated tables, which stay read-only in chdb."""

_SERVER_CONFIG = """<clickhouse>
    <listen_host>127.0.0.1</listen_host>
    <http_port>{port}</http_port>
    <path>data/</path>
    <users_config>users.xml</users_config>
    <logger><console>true</console><level>information</level></logger>
    <query_log><table>query_log</table></query_log>
    <mlock_executable>false</mlock_executable>
    <skip_binary_checksum_checks>true</skip_binary_checksum_checks>
    <send_crash_reports><enabled>false</enabled></send_crash_reports>
    <shutdown_wait_unfinished>0</shutdown_wait_unfinished>
    <access_control_improvements>
        <select_from_system_db_requires_grant>true</select_from_system_db_requires_grant>
    </access_control_improvements>
</clickhouse>"""


@dataclass
class EngineUser:
    """`grants` are GRANT and REVOKE statements, and `settings` are the user's profile."""

    password: str = ""
    grants: Sequence[str] = ("GRANT ALL ON *.*",)
    settings: Mapping[str, object] = field(default_factory=dict)


def users(*grants: str, **logins: EngineUser) -> str:
    """A users.xml: `users(app=EngineUser("secret", ["GRANT INSERT ON d.t"], {"max_threads": 1}))`.

    `default` has no password, and only what `grants` give it, or everything if there are none.
    """
    logins = {"default": EngineUser(grants=grants) if grants else EngineUser(), **logins}
    profiles = accounts = ""
    for name, login in logins.items():
        settings = "".join(f"<{key}>{escape(str(value))}</{key}>" for key, value in login.settings.items())
        queries = "".join(f"<query>{escape(grant)}</query>" for grant in login.grants)
        profiles += f"<{name}>{settings}</{name}>"
        accounts += (
            f"<{name}><password>{escape(login.password)}</password><profile>{name}</profile>"
            f"<grants>{queries}</grants></{name}>"
        )
    return f"<clickhouse><profiles>{profiles}</profiles><users>{accounts}</users></clickhouse>"


class OwnEngine(EmbeddedClickHouse):
    """An engine whose port stays its own while it is stopped.

    It is the `clickhouse-server` that `binary` or `SIDECAR_TEST_CLICKHOUSE_BINARY` names, and else chdb.
    A server writes its log to server.log in `directory`.
    """

    def __init__(self, directory: Path, *, binary: str = "", **options: Any) -> None:
        self._binary = binary or os.environ.get("SIDECAR_TEST_CLICKHOUSE_BINARY", "")
        self._held = Port()
        super().__init__(directory, port=self._held.number, **options)

    async def regrant(self, *grants: str, **logins: EngineUser) -> None:
        """Restarts it with these arguments of `users`, since it cannot change them while it runs."""
        await self.stop()
        self.users = users(*grants, **logins)
        await self.start()

    async def _launch(self) -> Child:
        if not self._binary:
            return await super()._launch()
        config = ElementTree.fromstring(self.config or "<clickhouse/>")
        for default in ElementTree.fromstring(_SERVER_CONFIG.format(port=self._port)):
            if config.find(default.tag) is None:
                config.append(default)
        self._write_configuration(config, users_config(self.users))
        child = Child("ClickHouse", self._directory, "Application: Ready for connections", self._log)
        await child.start([self._binary, "--config-file=config.xml"], {"CLICKHOUSE_WATCHDOG_ENABLE": "0"})
        return child

    def _log(self, line: str) -> None:
        with (self._directory / "server.log").open("a") as log:
            print(line, file=log)


async def has_been_up(url: str) -> None:
    """Waits until a server has run for two seconds. Before that, its uptime cannot rule out a restart."""
    database = Database(url, "default")
    try:
        await eventually(lambda: database.query("SELECT 1 WHERE uptime() >= 2"))
    finally:
        await database.close()


@contextlib.asynccontextmanager
async def own_engine(directory: Path, name: str, **options: Any) -> AsyncIterator[tuple[OwnEngine, Database]]:
    """A running `OwnEngine`, and a database in it."""
    async with running(OwnEngine(directory, **options)) as engine:
        database = Database(engine.url, name)
        try:
            await database.open()
            yield engine, database
        finally:
            await database.close()
