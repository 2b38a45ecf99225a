"""A server process that never outlives us and never shares its folder."""

import asyncio
import fcntl
import os
import re
import signal
import subprocess
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from sidecar.model import UserError

START_SECONDS = 600
"""Generous, since a server reads its whole store after a crash."""
STOP_SECONDS = 10
LOCK_SECONDS = 10

# The shell leaves a watcher in the new process group, then becomes the server. Its three descriptors are:
#   0  the folder's lock, which is thus held for exactly as long as the server lives;
#   1  the lifeline, a pipe that the kernel closes when we die, at which the watcher kills the group;
#   2  the server's output.
# Unlike PR_SET_PDEATHSIG this works on macOS, and does not depend on which thread started the child.
_LAUNCH = '(read _ <&1; kill -s KILL 0) 2>/dev/null & exec "$@" >&2'


class Child:
    """One run of a server, in a session of its own so that signals to our process group pass it by.

    It is tied to no event loop. `on_line` gets each line of output, in a thread that ends with the server.
    """

    def __init__(self, name: str, directory: Path, ready: str, on_line: Callable[[str], None]) -> None:
        self._name = name
        self._directory = directory
        self._ready = re.compile(ready)
        self._on_line = on_line
        self._last_lines: deque[str] = deque(maxlen=12)
        self._announced: Future[re.Match[str] | None] = Future()
        self._exited: Future[int] = Future()
        # A running future cannot be cancelled by one of its waiters.
        self._announced.set_running_or_notify_cancel()
        self._exited.set_running_or_notify_cancel()

    @property
    def pid(self) -> int:
        return self._process.pid

    @property
    def running(self) -> bool:
        return not self._exited.done()

    async def start(self, command: Sequence[str], env: Mapping[str, str] | None = None) -> re.Match[str]:
        """Runs `command` in the folder until a line matches `ready`. A failure leaves nothing running."""
        with (self._directory / "server.lock").open("ab") as lock:
            await self._acquire(lock)
            self._spawn(command, env or {}, lock)
        match = None
        try:
            with suppress(TimeoutError):
                match = await asyncio.wait_for(asyncio.wrap_future(self._announced), START_SECONDS)
        finally:
            if not match:
                await self.kill()
        if not match:
            said = "".join(f"\n  {line}" for line in self._last_lines) or " nothing"
            raise UserError(f"{self._name} did not start (exit status {await self.wait()}). It said:{said}")
        return match

    async def wait(self) -> int:
        """Returns the exit status once the server is gone and its output has been read."""
        return await asyncio.wrap_future(self._exited)

    async def stop(self) -> None:
        """Asks the server to end, and kills it if it takes too long."""
        self._process.terminate()
        try:
            with suppress(TimeoutError):
                await asyncio.wait_for(self.wait(), STOP_SECONDS)
        finally:
            await self.kill()

    async def kill(self) -> None:
        self.abort()
        await self.wait()

    def abort(self) -> None:
        """Kills the server and whatever it started, without waiting. Safe in `on_line`."""
        # Until the run has ended the watcher keeps the group alive, so its id cannot be another's.
        if self.running:
            with suppress(ProcessLookupError, PermissionError):  # The latter is macOS's word for zombies.
                os.killpg(self.pid, signal.SIGKILL)

    async def _acquire(self, lock: BinaryIO) -> None:
        """Waits, because the server of a sidecar that was just killed may still be on its way out."""
        for _ in range(1 + LOCK_SECONDS * 50):
            with suppress(BlockingIOError):
                return fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            await asyncio.sleep(0.02)
        raise UserError(
            f"another {self._name} is using {self._directory}. Stop it, or choose another server.data_dir"
        )

    def _spawn(self, command: Sequence[str], env: Mapping[str, str], lock: BinaryIO) -> None:
        watched, lifeline = os.pipe()
        try:
            self._process = subprocess.Popen(
                ["/bin/sh", "-c", _LAUNCH, self._name, *command],
                stdin=lock,
                stdout=watched,
                stderr=subprocess.PIPE,
                cwd=self._directory,
                env={**os.environ, **env},
                start_new_session=True,
                errors="replace",
            )
        except OSError:
            os.close(lifeline)
            raise
        finally:
            os.close(watched)
        threading.Thread(target=self._follow, args=(lifeline,), name=self._name, daemon=True).start()

    def _follow(self, lifeline: int) -> None:
        assert self._process.stderr
        try:
            with self._process.stderr as output:
                for line in map(str.rstrip, output):
                    self._last_lines.append(line)
                    # A log that cannot be written is no reason to lose the server.
                    with suppress(OSError, ValueError):
                        self._on_line(line)
                    if not self._announced.done() and (match := self._ready.search(line)):
                        self._announced.set_result(match)
            self._process.wait()
        finally:
            os.close(lifeline)
            self._exited.set_result(self._process.wait())
            if not self._announced.done():
                self._announced.set_result(None)
