"""The files in the data folder that tell the commands where a sidecar listens, and give them its token."""

import fcntl
import os
import secrets
from pathlib import Path

import msgspec

from sidecar.units import Secret

TOKEN_FILE = "ops-token"
_ADDRESSES_FILE = "addresses.json"


class Addresses(msgspec.Struct, frozen=True):
    url: str
    ops_url: str
    cert_file: str = ""
    """The certificate that a port shows if its URL is https."""


def ensure_token(folder: Path) -> Secret:
    """Returns the folder's ops token, and makes one if it has none yet. Raises `OSError`."""
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    with open(os.open(folder / TOKEN_FILE, os.O_RDWR | os.O_CREAT, 0o600), "r+") as file:
        fcntl.flock(file, fcntl.LOCK_EX)  # sidecars on external NATS may share a folder
        token = file.read().strip()
        if not token:
            token = secrets.token_urlsafe(32)
            file.write(token)
    return Secret(token)


def write_addresses(folder: Path, addresses: Addresses) -> None:
    (folder / _ADDRESSES_FILE).write_bytes(msgspec.json.encode(addresses))


def read_addresses(folder: Path) -> Addresses | None:
    """Those of the sidecar that last started in this folder, if any did."""
    try:
        return msgspec.json.decode((folder / _ADDRESSES_FILE).read_bytes(), type=Addresses)
    except (OSError, msgspec.DecodeError):
        return None
