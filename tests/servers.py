"""Servers of a test's own, for what the shared ones cannot show: a stop, a crash, other grants."""

import contextlib
import signal
import subprocess
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from xml.sax.saxutils import escape

import pytest

from sidecar.embedded import EmbeddedClickHouse
from sidecar.testing import Database, eventually
from sidecar.testing.ports import Port

KEEPER = "<zookeeper><implementation>testkeeper</implementation></zookeeper>"
"""In an engine's `config`, this lets it make replicated tables, which stay read-only."""

# Standard input is a pipe that closes when we die, however that happens. The watcher then kills the group.
_TETHER = 'exec 3<&0 </dev/null; (read _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" 3<&-'


class Process:
    """One run of a program that cannot outlive us. Its output is added to `log`."""

    def __init__(self, command, log, env=None):
        with log.open("ab") as output:
            self._popen = subprocess.Popen(
                ["sh", "-c", _TETHER, "sh", *map(str, command)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=log.parent,
                env=env,
                start_new_session=True,
            )
        self.pid = self._popen.pid

    def __enter__(self):
        return self

    def __exit__(self, *exception):
        self._popen.kill()
        self._popen.wait()
        self._popen.stdin.close()

    @property
    def running(self):
        return self._popen.poll() is None

    def signal(self, number):
        self._popen.send_signal(number)

    async def wait(self, timeout=60):
        """Returns its exit status."""
        await eventually(lambda: not self.running, timeout=timeout)
        self._popen.stdin.close()
        return self._popen.returncode

    async def kill(self):
        """kill -9, of this process alone."""
        self.signal(signal.SIGKILL)
        await self.wait()


@contextlib.contextmanager
def closed_port():
    """`host:port` of a port that is ours and refuses connections."""
    port = Port()
    yield port.address
    port.release()


@contextlib.asynccontextmanager
async def running(server):
    await server.start()
    try:
        yield server
    finally:
        await server.stop()


@dataclass
class Login:
    """A user of an engine. `grants` are GRANT and REVOKE statements, and `settings` are its profile."""

    password: str = ""
    grants: Sequence[str] = ("GRANT ALL ON *.*",)
    settings: Mapping[str, object] = field(default_factory=dict)


def users(*grants, **logins):
    """A users.xml: `users(app=Login("secret", ["GRANT INSERT ON d.t"], {"max_threads": 1}))`.

    `default` has no password, and only what `grants` give it, or everything if there are none.
    """
    logins = {"default": Login(grants=grants) if grants else Login(), **logins}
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

    def __init__(self, directory, **options):
        self._held = Port()
        super().__init__(directory, port=self._held.number, **options)

    async def regrant(self, *grants, **logins):
        """Restarts it with these arguments of `users`, since it cannot change them while it runs."""
        await self.stop()
        self.users = users(*grants, **logins)
        await self.start()


@contextlib.asynccontextmanager
async def own_engine(directory, name, **options):
    """A running `OwnEngine`, and a database in it."""
    async with running(OwnEngine(directory, **options)) as engine:
        database = Database(engine.url, name)
        try:
            await database.open()
            yield engine, database
        finally:
            await database.close()


def engine_with(**logins):
    """Gives a whole module real logins: `clickhouse_url = engine_with(app=Login("secret"))`.

    The fixtures `database`, `proxy` and `start_sidecar` then use that engine, whose `default` stays open.
    """

    @pytest.fixture(scope="module")
    def clickhouse_url(background, tmp_path_factory):
        engine = EmbeddedClickHouse(tmp_path_factory.mktemp("clickhouse"), users=users(**logins))
        background(engine.start())
        yield engine.url
        background(engine.stop())

    return clickhouse_url
