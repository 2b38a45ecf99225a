"""Ports that tests running in parallel cannot take from each other."""

import socket
import sys
import weakref


class Port:
    """A free port on loopback, which the kernel gives to nobody else while its server is down.

    It refuses connections while nothing listens, and is held until `release`, or for the life of this object.
    """

    def __init__(self) -> None:
        held = socket.socket()
        self.release = weakref.finalize(self, held.close)
        held.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        held.bind(("127.0.0.1", 0))
        self.number: int = held.getsockname()[1]
        self.address = f"127.0.0.1:{self.number}"
        if sys.platform != "linux":  # only Linux lets a server listen on a port that is held so
            self.release()
