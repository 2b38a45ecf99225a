"""A private certificate authority, and certificates that it has signed."""

import ssl
import subprocess
from pathlib import Path
from typing import NamedTuple

from tests.tools import need


class Certificates(NamedTuple):
    ca: Path
    cert: Path
    """For 127.0.0.1, as a server or as a client."""
    key: Path

    def trusting(self):
        """A client's context that trusts this authority alone."""
        return ssl.create_default_context(cafile=self.ca)


def issue(directory):
    directory.mkdir(exist_ok=True)
    request = [need("openssl"), "req", "-x509", "-nodes", "-days", "2"]
    request += ["-newkey", "ec", "-pkeyopt", "ec_paramgen_curve:prime256v1"]
    for arguments in (
        "-subj /CN=authority -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        "-subj /CN=leaf -keyout leaf.key -out leaf.pem -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run([*request, *arguments.split()], cwd=directory, check=True, capture_output=True)
    return Certificates(directory / "ca.pem", directory / "leaf.pem", directory / "leaf.key")
