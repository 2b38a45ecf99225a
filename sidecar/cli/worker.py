"""The program that each of `server.workers` runs, other than the first. The main process steers it."""

import asyncio
import functools
import os
import signal
import socket
import sys

import uvloop

from sidecar import logs
from sidecar.api.server import IngestRunner, Listener
from sidecar.app import Sidecar
from sidecar.cli.tuning import tune_process
from sidecar.settings.load import Source
from sidecar.workers.channel import Channel
from sidecar.workers.processes import Boot, map_usage


class IntakeWorker(Sidecar):
    """The parts of a sidecar that take rows in. When it ends it is killed, so it closes nothing."""

    def __init__(self) -> None:
        super().__init__(Source(), on_settings=lambda settings: logs.configure(settings.log))
        self.workers.is_main = False
        self.workers.handlers["start"] = self._set_up

    async def _set_up(self, boot: Boot) -> None:
        logs.configure(boot.settings.log)
        namespace = boot.namespace()
        self.context = context = self._wire(boot.settings, namespace, delivers=False)
        context.resources.share_with(map_usage(boot.usage), boot.number)
        await namespace.connection.connect()
        await namespace.refresh_lanes()
        await context.supervisor.start()
        self._tasks.spawn(namespace.carry_signals(), "carry signals")
        context.opening.set()
        ingest = Listener(IngestRunner(context), context, tls=bool(boot.settings.server.cert_file))
        self.workers.handlers |= {
            "settings": context.reloader.follow,
            "listen": functools.partial(self._listen, ingest, boot.sockets),
            "stop": functools.partial(self._drain, ingest),
        }

    async def _listen(self, ingest: Listener, sockets: tuple[int, ...]) -> None:
        tune_process()
        await ingest.adopt(sockets)

    async def _drain(self, ingest: Listener) -> None:
        context = self.context
        context.stopping = True
        ingest.stop_listening()
        await self._finish_requests(context.tenants.settings.server.drain_timeout / 2)
        context.intake.stop_waiting()
        await ingest.close()
        await context.supervisor.stop(0)


async def main(descriptor: int) -> None:
    worker = IntakeWorker()
    channel = await Channel.open(socket.socket(fileno=descriptor), worker.workers.handlers)
    worker.workers.channels[os.getppid()] = channel
    await asyncio.wait([channel.closed])
    os._exit(1)  # the main process was killed, and its successor needs the port at once


if __name__ == "__main__":
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):  # a supervisor may signal all processes
        signal.signal(number, signal.SIG_IGN)
    uvloop.run(main(int(sys.argv[1])))
