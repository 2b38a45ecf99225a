"""Ports and child processes for the servers that these tests start."""

import contextlib
import socket
import subprocess


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [stack.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(count)]
        return [each.getsockname()[1] for each in sockets]


@contextlib.contextmanager
def running(arguments, log, **options):
    with log.open("ab") as output:
        process = subprocess.Popen(arguments, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
