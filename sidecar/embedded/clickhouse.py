"""ClickHouse's own engine and HTTP handler as a child process."""

import importlib.util
import sys
from pathlib import Path
from xml.etree import ElementTree

import structlog

from sidecar.embedded.chdb_config import adapt_users_to_chdb, server_config, users_config
from sidecar.embedded.child import Child
from sidecar.model import UserError

log = structlog.get_logger()

_READY = r"^listening on port (\d+)$"


class EmbeddedClickHouse:
    """ClickHouse's own HTTP handler, out of chdb, on loopback. It is for development and tests.

    It comes back on the same port with the same data. `config` and `users` are the XML of a server's
    config.xml and users.xml; with a `tcp_port` in `config` it can be another server's shard. Without `users`
    there is one login, `default`, with every grant and no password. Both take effect at the next `start`.

    Unlike a server, it cannot change logins or grants while it runs, its replicated tables are always
    read-only, and async inserts run as ordinary ones. Any login can read and write the files that this
    process can, so requests from web pages are refused.
    """

    def __init__(self, directory: Path, *, port: int = 0, config: str = "", users: str = "") -> None:
        self.config = config
        self.users = users
        self._directory = directory
        self._port = port
        self._child: Child | None = None

    @property
    def url(self) -> str:
        return f"http://127.0.0.1:{self._port}"

    @property
    def pid(self) -> int | None:
        """None while it is down."""
        return self._child.pid if self._child and self._child.running else None

    async def start(self) -> None:
        """Returns once it answers queries."""
        if self.pid:
            return
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        self._child = await self._launch()

    async def stop(self) -> None:
        if self._child:
            await self._child.stop()

    async def kill(self) -> None:
        """Ends it as a crash would. It stays down until `start`."""
        if self._child:
            await self._child.kill()

    async def _launch(self) -> Child:
        if not importlib.util.find_spec("chdb"):
            raise UserError(
                "the embedded ClickHouse needs the `dev` extra: pip install 'ingest-sidecar[dev]'"
            )
        config, users = server_config(self.config, self._port), users_config(self.users)
        adapt_users_to_chdb(users)
        self._write_configuration(config, users)
        protocols = ["HTTP"] if config.find("tcp_port") is None else ["TCP", "HTTP"]
        child = Child("ClickHouse", self._directory, _READY, _relay)
        listening = await child.start(
            [sys.executable, "-P", "-m", "sidecar.embedded.chdb_server", *protocols]
        )
        self._port = int(listening[1])
        return child

    def _write_configuration(self, config: ElementTree.Element, users: ElementTree.Element) -> None:
        (self._directory / "config.xml").write_bytes(ElementTree.tostring(config))
        (self._directory / "users.xml").write_bytes(ElementTree.tostring(users))


def _relay(line: str) -> None:
    if not line.startswith("listening on port"):
        log.warning("embedded ClickHouse says", message=line)
