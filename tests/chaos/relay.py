"""A TCP link between two of the run's own processes, which can be broken."""

import asyncio
import contextlib
import random

from sidecar.testing.ports import Port


class TcpRelay:
    """Listens on loopback, and passes bytes to and from a `Port`: of several, a random one that connects."""

    def __init__(self, *targets):
        self.targets, self.port = targets, Port()
        self.url = f"nats://{self.port.address}"
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._refusing = False
        self._sockets = set()

    async def start(self):
        self._listener = await asyncio.start_server(self._connect, "127.0.0.1", self.port.number)

    async def stop(self):
        self._listener.close()
        self.cut()
        self._flowing.set()
        self.port.release()

    def stall(self):
        """As when packets are dropped: nobody is told, and what was sent arrives after `heal`."""
        self._flowing.clear()

    def cut(self):
        """As when a firewall rejects: connections are reset, new ones too."""
        self._refusing = True
        for socket in self._sockets:
            socket.transport.abort()

    def heal(self):
        self._refusing = False
        self._flowing.set()

    async def _connect(self, near_reader, near):
        far = None
        try:
            await self._flowing.wait()
            for target in random.sample(self.targets, len(self.targets)):
                with contextlib.suppress(OSError):
                    far_reader, far = await asyncio.open_connection("127.0.0.1", target.number)
                    break
            if far and not self._refusing:
                self._sockets |= {near, far}
                await asyncio.gather(self._pass(near_reader, far), self._pass(far_reader, near))
        finally:
            for socket in filter(None, (near, far)):
                self._sockets.discard(socket)
                socket.close()

    async def _pass(self, reader, writer):
        with contextlib.suppress(OSError):
            while data := await reader.read(1 << 16):
                await self._flowing.wait()
                writer.write(data)
                await writer.drain()
        await self._flowing.wait()
        writer.close()
