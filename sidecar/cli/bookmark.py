"""How far a send has come, kept in the user's state folder so that it can resume after kill -9."""

import contextlib
import fcntl
import hashlib
import os
import secrets
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from sidecar.model import UserError

_RECORD_BYTES = 512
"""One sector, overwritten in place, so that a record is either the old one or the new."""


class Place(Struct, frozen=True):
    piece_size: int
    run: str = field(default_factory=lambda: secrets.token_hex(12))
    """Begins each piece's Idempotency-Key: a resume keeps it, and a second send gets another."""
    key: str = ""
    """A digest of the key in use, which picks the tenant."""
    pieces: int = 0
    digest: str = ""
    """Of all those pieces, which tells whether the part of the file that was sent has changed."""
    rows: int = 0
    invalid: int = 0
    set_aside: int = 0
    in_doubt: str = ""
    """What `digest` would be after the next piece, if that may have been stored."""
    in_doubt_since: float = 0


class Bookmark:
    def __init__(self, place: Place, descriptor: int | None = None) -> None:
        self.place = place
        self._descriptor = descriptor

    @property
    def is_kept(self) -> bool:
        return self._descriptor is not None

    def use_key(self, key: str, *, rotated: bool) -> None:
        """Resuming as another tenant would leave it without the rows that went to the first."""
        digest = hashlib.sha256(f"{self.place.run} {key}".encode()).hexdigest()[:16]
        if self.place.key not in ("", digest) and not rotated:
            raise UserError(
                "an interrupted send of this file used another key. Give --new-key if this one is the same "
                "tenant's, or --restart to send the whole file"
            )
        self.move(key=digest)

    def move(self, **changes: Any) -> None:
        self.place = msgspec.structs.replace(self.place, **changes)
        if self._descriptor is not None:
            os.pwrite(self._descriptor, msgspec.json.encode(self.place).ljust(_RECORD_BYTES), 0)
            os.fsync(self._descriptor)


@contextlib.contextmanager
def bookmark_for(file: Path, target: Sequence[str], piece_size: int, *, restart: bool) -> Iterator[Bookmark]:
    """It outlives the block only if that fails with something sent. That of a pipe is never kept."""
    fresh = Place(int(piece_size))
    if str(file) == "-" or not file.is_file():
        yield Bookmark(fresh)
        return
    folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "ingest-sidecar"
    path = folder / f"send-{hashlib.sha256(ascii((str(file.resolve()), *target)).encode()).hexdigest()[:32]}"
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path.touch(0o600)
        kept = path.open("r+b")
    except OSError as error:
        raise UserError(
            f"cannot keep progress in {folder}: {error.strerror}. Set XDG_STATE_HOME to a writable folder"
        ) from None
    with kept:
        try:
            fcntl.flock(kept, fcntl.LOCK_EX | fcntl.LOCK_NB)
            record = b"" if restart else kept.read()
            bookmark = Bookmark(msgspec.json.decode(record, type=Place) if record else fresh, kept.fileno())
        except BlockingIOError:
            raise UserError(f"another `sidecar send` is sending {file} to that table just now") from None
        except msgspec.DecodeError:
            raise UserError(f"the progress in {path} is damaged: --restart sends the whole file") from None
        try:
            yield bookmark
        except BaseException:
            if not (bookmark.place.pieces or bookmark.place.in_doubt):
                path.unlink(missing_ok=True)
            raise
        path.unlink(missing_ok=True)
