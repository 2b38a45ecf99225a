"""Servers of a test's own, for what the shared ones cannot show: a stop, a crash, other grants."""

import contextlib
import signal
import subprocess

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


def users(*grants):
    """A users.xml whose login has only what these GRANT and REVOKE statements give it."""
    queries = "".join(f"<query>{grant}</query>" for grant in grants)
    login = f"<default><password/><grants>{queries}</grants></default>"
    return f"<clickhouse><profiles><default/></profiles><users>{login}</users></clickhouse>"


class OwnEngine(EmbeddedClickHouse):
    """An engine whose port stays its own while it is stopped."""

    def __init__(self, directory, **options):
        self._held = Port()
        super().__init__(directory, port=self._held.number, **options)

    async def regrant(self, *grants):
        """Restarts it with these grants alone, since it cannot change them while it runs."""
        await self.stop()
        self.users = users(*grants)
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
