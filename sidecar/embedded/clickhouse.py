"""ClickHouse's own engine as a child process that speaks HTTP."""

import importlib.util
import json
import sys
from collections.abc import Mapping
from pathlib import Path
from xml.etree import ElementTree

import structlog

from sidecar.embedded.child import Child
from sidecar.model import UserError

log = structlog.get_logger()

_READY = r"^listening on port (\d+)$"


class EmbeddedClickHouse:
    """chdb on loopback, for development and tests. It comes back on the same port with the same data.

    `config` and `users` are the XML of a server's config.xml and users.xml; queries run as the user
    `default`, whoever logs in. `logins` maps users to passwords, and None accepts anyone. All three are
    attributes that take effect at the next `start`.

    Unlike a server, it cannot change grants while it runs, its replicated tables are always read-only, and
    a `query_id` is only echoed.
    """

    def __init__(
        self,
        directory: Path,
        *,
        port: int = 0,
        config: str = "",
        users: str = "",
        logins: Mapping[str, str] | None = None,
    ) -> None:
        self.config = config
        self.users = users
        self.logins = logins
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
        if not importlib.util.find_spec("chdb"):
            raise UserError(
                "the embedded ClickHouse needs the `dev` extra: pip install 'ingest-sidecar[dev]'"
            )
        self._write_config()
        child = Child("ClickHouse", self._directory, _READY, _relay)
        logins = None if self.logins is None else dict(self.logins)
        listening = await child.start(
            [sys.executable, "-P", "-m", "sidecar.embedded.front", str(self._port)],
            {"EMBEDDED_CLICKHOUSE_LOGINS": json.dumps(logins)},
        )
        self._child, self._port = child, int(listening[1])

    async def stop(self) -> None:
        if self._child:
            await self._child.stop()

    async def kill(self) -> None:
        """Ends it as a crash would. It stays down until `start`."""
        if self._child:
            await self._child.kill()

    def _write_config(self) -> None:
        config = _parse("config", self.config or "<clickhouse/>")
        # chdb lays a database of its own over the file system, where a table's name may mean a file or a
        # glob. Under another name it leaves `default` free to be an ordinary one.
        ElementTree.SubElement(config, "default_database").text = "_files"
        self._directory.mkdir(mode=0o700, parents=True, exist_ok=True)
        if self.users:
            users = self._directory.absolute() / "users.xml"
            users.write_bytes(ElementTree.tostring(_parse("users", self.users)))
            ElementTree.SubElement(config, "users_config").text = str(users)
        (self._directory / "engine.xml").write_bytes(ElementTree.tostring(config))


def _parse(name: str, xml: str) -> ElementTree.Element:
    try:
        return ElementTree.fromstring(xml)
    except ElementTree.ParseError as error:
        raise UserError(
            f"the embedded ClickHouse's {name} must be one <clickhouse> element: {error}"
        ) from None


def _relay(line: str) -> None:
    if not line.startswith("listening on port"):
        log.warning("embedded ClickHouse says", message=line)
