"""Ports and child processes for the servers that these tests start."""

import contextlib
import secrets
import socket
import subprocess


def free_ports(count):
    """From below the range of port 0, so that no other test is given one before it is used."""
    ports = set()
    while len(ports) < count:
        port = 15_000 + secrets.randbelow(15_000)
        with contextlib.suppress(OSError), socket.create_server(("127.0.0.1", port)):
            ports.add(port)
    return list(ports)


@contextlib.contextmanager
def running(arguments, log, **options):
    with log.open("ab") as output:
        process = subprocess.Popen(arguments, stdout=output, stderr=output, **options)
    try:
        yield process
    finally:
        process.kill()
        process.wait()
