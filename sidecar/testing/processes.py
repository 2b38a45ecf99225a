"""Other programs that a test runs, such as the server that a plugin talks to."""

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import AsyncIterator, Mapping, Sequence
from pathlib import Path
from typing import NoReturn, Protocol, Self, TypeVar

import pytest

from sidecar.testing.waiting import eventually

# Standard input is a pipe that closes when we die, however that happens. The watcher then kills the group.
_KILL_WITH_PARENT = 'exec 3<&0 </dev/null; (read _ <&3; kill -s KILL 0) >/dev/null 2>&1 & exec "$@" 3<&-'


def need(name: str) -> str:
    """The path of a program on PATH. Without it the test is skipped."""
    return shutil.which(name) or missing(name)


def missing(name: str) -> NoReturn:
    """Skips the test, or fails it if `SIDECAR_TEST_REQUIRE_TOOLS` is set."""
    if os.environ.get("SIDECAR_TEST_REQUIRE_TOOLS"):
        pytest.fail(f"{name} is not installed")
    pytest.skip(f"{name} is not installed")


class Process:
    """One run of a program that cannot outlive the tests. Its output is added to `log`."""

    def __init__(self, command: Sequence[object], log: Path, env: Mapping[str, str] | None = None) -> None:
        with log.open("ab") as output:
            self._popen = subprocess.Popen(
                ["sh", "-c", _KILL_WITH_PARENT, "sh", *map(str, command)],
                stdin=subprocess.PIPE,
                stdout=output,
                stderr=output,
                cwd=log.parent,
                env=env,
                start_new_session=True,
            )
        self.pid = self._popen.pid

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._popen.kill()
        self._reap()

    @property
    def running(self) -> bool:
        return self._popen.poll() is None

    def signal(self, number: int) -> None:
        self._popen.send_signal(number)

    async def wait(self, timeout: float = 60) -> int:
        """Returns its exit status."""
        await eventually(lambda: not self.running, timeout=timeout)
        return self._reap()

    async def kill(self) -> None:
        """kill -9, of this process alone."""
        self.signal(signal.SIGKILL)
        await self.wait()

    def _reap(self) -> int:
        status = self._popen.wait()
        assert self._popen.stdin
        self._popen.stdin.close()
        return status


class _Startable(Protocol):
    async def start(self) -> None: ...

    async def stop(self) -> None: ...


S = TypeVar("S", bound=_Startable)


@contextlib.asynccontextmanager
async def running(server: S) -> AsyncIterator[S]:
    """Starts a `Proxy`, an `OwnEngine` or the like, and stops it after the block."""
    await server.start()
    try:
        yield server
    finally:
        await server.stop()
