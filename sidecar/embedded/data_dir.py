"""One sidecar at a time in a data folder, and only one that understands its format."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path

from sidecar.model import UserError

FORMAT_VERSION = 1


@contextmanager
def lock_data_dir(path: Path) -> Iterator[None]:
    """Makes the folder if need be and holds it. The lock ends with the process, however that ends."""
    with ExitStack() as stack:
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)
            lock = os.open(path / "lock", os.O_RDWR | os.O_CREAT, 0o600)
            stack.callback(os.close, lock)
            _claim(lock, path)
            _check_format(path)
        except OSError as error:
            raise UserError(
                f"cannot use the data folder {path}: {error.strerror}. "
                "Point server.data_dir at a folder that this user can write to"
            ) from error
        yield


def _claim(lock: int, path: Path) -> None:
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        holder = os.read(lock, 20).decode(errors="replace").strip() or "unknown"
        raise UserError(
            f"the data folder {path} is in use by another sidecar (pid {holder}). "
            "Stop that one, or give this one its own server.data_dir"
        ) from None
    # Overwriting in place needs no new block, so a restart works on a full disk.
    os.write(lock, b"%-19d\n" % os.getpid())


def stored_format(path: Path) -> str:
    """The format that the folder is marked with; empty if it has no mark yet."""
    marker = path / "format"
    return marker.read_text(errors="replace").strip() if marker.exists() else ""


def _check_format(path: Path) -> None:
    if not (found := stored_format(path)):
        (path / "format").write_text(f"{FORMAT_VERSION}\n")
    elif found != str(FORMAT_VERSION):
        raise UserError(
            f"the data folder {path} has format {found[:20]!r}, and this sidecar reads format "
            f"{FORMAT_VERSION}. Run the newer sidecar that wrote it, or choose another server.data_dir"
        )
