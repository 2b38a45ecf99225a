"""`server.workers`: further processes that take rows in on the same port, and that are one sidecar with it.

Each is a member of the namespace under the role `ingest`, and reaches NATS by itself. It holds no row that
it has acknowledged, so it can be killed and replaced at any time. The main process does all the rest.
"""

import asyncio
import contextlib
import itertools
import mmap
import os
import socket
import sys
import tempfile
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import structlog
from msgspec.structs import replace

from sidecar.jetstream.disk import Disk
from sidecar.lanes.members import Member, worker_id
from sidecar.lanes.namespace import Namespace
from sidecar.resources import SHARED_COUNTERS, Resources
from sidecar.settings.types import NatsSettings, Settings
from sidecar.tasks import Tasks
from sidecar.workers.channel import Channel

log = structlog.get_logger()

_ANSWER_SECONDS = 30
"""A worker that takes longer is hung, and is replaced."""
_PING_SECONDS = 5


class Boot(NamedTuple):
    """What a process is started with. A worker reads no settings itself: the file may have been refused."""

    settings: Settings
    nats: NatsSettings
    me: Member
    data_dir: Path | None
    """Of embedded NATS, whose disk bounds the lanes."""
    number: int = 0
    sockets: tuple[int, ...] = ()
    usage: int = -1
    """A file that has, for each process, what it holds of `server.intake_memory`."""

    def namespace(self) -> Namespace:
        me = replace(self.me, id=worker_id(self.me.id, self.number)) if self.number else self.me
        disk = Disk(self.data_dir) if self.data_dir else None
        return Namespace(self.nats, me, disk, self.settings.server.workers)


def map_usage(descriptor: int) -> memoryview:
    return memoryview(mmap.mmap(descriptor, 0)).cast("q")


class Workers:
    """The other processes of this sidecar. In a worker, `channels` has only the main process."""

    def __init__(self) -> None:
        self.handlers: dict[str, Callable[..., Any]] = {"ping": lambda: None, "relay": self._relay}
        """What this process does when another calls it."""
        self.channels: dict[int, Channel] = {}
        """By the process's id."""
        self.is_main = True
        self._tasks = Tasks()
        self._stopping = False
        self._exit = contextlib.AsyncExitStack()

    async def ask(self, name: str, *arguments: object, patience: float = 1) -> dict[int, Any]:
        """The answers that come in time, by process."""
        answers = {}

        async def ask(pid: int, channel: Channel) -> None:
            with contextlib.suppress(ConnectionError, TimeoutError):
                answers[pid] = await asyncio.wait_for(channel.call(name, *arguments), patience)

        await asyncio.gather(*itertools.starmap(ask, self.channels.items()))
        return answers

    async def tell(self, name: str, *arguments: object) -> None:
        """Returns once every other process has done it. A worker that fails to is replaced."""
        if not self.is_main:
            await self.ask("relay", name, *arguments, patience=2 * _ANSWER_SECONDS)
            return
        asked = dict(self.channels)
        for pid in asked.keys() - await self.ask(name, *arguments, patience=_ANSWER_SECONDS):
            asked[pid].closed.cancel()

    def start(self, boot: Callable[[], Boot], sockets: Sequence[int], resources: Resources) -> None:
        """`boot` gives the settings in force."""
        if (count := boot().settings.server.workers) == 1 or not sockets:
            return
        file = self._exit.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        # Written out, since touching a page that a full disk has no room for would kill the process.
        file.write(bytes(8 * SHARED_COUNTERS * count))
        file.flush()
        resources.share_with(usage := map_usage(file.fileno()), 0)

        async def keep(number: int) -> None:
            failures = 0
            while not self._stopping:
                own = boot()._replace(number=number, sockets=tuple(sockets), usage=file.fileno())
                failures = 0 if await self._run(own, boot) else min(failures + 1, 6)
                resources.forget_process(usage, number)
                await asyncio.sleep(0 if self._stopping else 0.1 * 2**failures)

        for number in range(1, count):
            self._tasks.spawn(keep(number), f"worker {number}")

    async def finish(self, seconds: float) -> None:
        """Has each worker stop listening and answer the requests that it has in hand."""
        self._stopping = True
        await self.ask("stop", patience=seconds)

    async def stop(self) -> None:
        await self._tasks.stop()
        await self._exit.aclose()

    async def _relay(self, name: str, *arguments: object) -> None:
        self.handlers[name](*arguments)
        await self.tell(name, *arguments)

    async def _run(self, boot: Boot, current: Callable[[], Boot]) -> bool:
        """Runs one worker process until it ends. Returns whether it got as far as listening."""
        ours, theirs = socket.socketpair()
        with theirs:
            process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-P", "-m", "sidecar.cli.worker", str(theirs.fileno())),
                pass_fds=(theirs.fileno(), boot.usage, *boot.sockets),
                env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
                start_new_session=True,
            )
        channel, listens, why = await Channel.open(ours, self.handlers), False, "the process has ended"
        try:
            await channel.call("start", boot)
            self.channels[process.pid] = channel
            await channel.call("settings", current().settings)
            if listens := not self._stopping:
                await channel.call("listen")
                log.info("a worker is taking inserts", worker=boot.number, pid=process.pid)
            while not (await asyncio.wait([channel.closed], timeout=_PING_SECONDS))[0]:
                await asyncio.wait_for(channel.call("ping"), _ANSWER_SECONDS)
        except (ConnectionError, TimeoutError) as error:
            why = str(error) or "it did not answer"
        finally:
            self.channels.pop(process.pid, None)
            with contextlib.suppress(ProcessLookupError):
                process.kill()
            await process.wait()
            await channel.close()
        if not self._stopping:
            log.error("a worker is replaced", worker=boot.number, why=why, status=process.returncode)
        return listens
