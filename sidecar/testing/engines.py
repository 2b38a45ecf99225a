"""A ClickHouse of one test's own, for what the shared one cannot show: a stop, other grants, Keeper."""

import contextlib
from collections.abc import AsyncIterator, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from xml.sax.saxutils import escape

from sidecar.embedded import EmbeddedClickHouse
from sidecar.testing.database import Database
from sidecar.testing.ports import Port
from sidecar.testing.processes import running

KEEPER = "<zookeeper><implementation>testkeeper</implementation></zookeeper>"
"""In an engine's `config`, this lets it make replicated tables, which stay read-only."""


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
    """An engine whose port stays its own while it is stopped."""

    def __init__(self, directory: Path, **options: Any) -> None:
        self._held = Port()
        super().__init__(directory, port=self._held.number, **options)

    async def regrant(self, *grants: str, **logins: EngineUser) -> None:
        """Restarts it with these arguments of `users`, since it cannot change them while it runs."""
        await self.stop()
        self.users = users(*grants, **logins)
        await self.start()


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
