"""How far a send has come, kept in the user's state folder so that it can resume after kill -9."""

import contextlib
import fcntl
import hashlib
import os
import secrets
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec
from msgspec import Struct, field

from sidecar.model import UserError

_RECORD_BYTES = 512
"""The progress is one sector, overwritten in place, so it is never half written. Stored pieces follow."""


class SendProgress(Struct, frozen=True):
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
    stored: int = 0
    settled: int = 0
    """The last piece whose delivery need not be asked about again."""
    landed: int = 0
    refused: int = 0
    repeats: int = 0
    """Rows that the table's `dedupe` dropped."""
    unknown: int = 0
    """Rows that were delivered, but whose outcome the sidecar had forgotten."""


class StoredPiece(Struct, frozen=True, array_like=True):
    number: int
    receipt: str
    rows_before: int
    rows: int
    """Those that were valid."""
    invalid: list[int]
    """The first of the others, counted from 1 within the piece."""

    def row_in_file(self, valid_row: int) -> int:
        for invalid in self.invalid:
            valid_row += invalid <= valid_row
        return self.rows_before + valid_row


class Bookmark:
    def __init__(self, progress: SendProgress, descriptor: int | None = None) -> None:
        self.progress = progress
        self.waiting: deque[StoredPiece] = deque()
        """The pieces that are stored, and not yet known to be delivered."""
        self._descriptor = descriptor

    @property
    def is_kept(self) -> bool:
        return self._descriptor is not None

    def use_key(self, key: str, *, rotated: bool) -> None:
        """Refuses to resume with another key, which could divide the file between two tenants."""
        digest = hashlib.sha256(f"{self.progress.run} {key}".encode()).hexdigest()[:16]
        if self.progress.key not in ("", digest) and not rotated:
            raise UserError(
                "an interrupted send of this file used another key. Give --new-key if this one is the same "
                "tenant's, or --restart to send the whole file"
            )
        self.move(key=digest)

    def add(self, piece: StoredPiece) -> None:
        """Call this before the `move` that counts the piece, which also makes it durable."""
        self.waiting.append(piece)
        if self._descriptor is not None:
            os.lseek(self._descriptor, 0, os.SEEK_END)
            os.write(self._descriptor, b"\n" + msgspec.json.encode(piece))

    def recall(self, lines: bytes) -> None:
        """Takes up the pieces of an interrupted send. One that was cut short is sent again anyway."""
        pieces = {}
        for line in lines.splitlines():
            with contextlib.suppress(msgspec.DecodeError):
                piece = msgspec.json.decode(line, type=StoredPiece)
                pieces[piece.number] = piece
        first, last = self.progress.settled + 1, self.progress.pieces
        self.waiting.extend(pieces[n] for n in sorted(pieces) if first <= n <= last)

    def move(self, **changes: Any) -> None:
        self.progress = msgspec.structs.replace(self.progress, **changes)
        if self._descriptor is not None:
            os.pwrite(self._descriptor, msgspec.json.encode(self.progress).ljust(_RECORD_BYTES), 0)
            os.fsync(self._descriptor)


@contextlib.contextmanager
def bookmark_for(file: Path, target: Sequence[str], piece_size: int, *, restart: bool) -> Iterator[Bookmark]:
    """The bookmark's file stays only if the block fails after sending something. A pipe has no file."""
    fresh = SendProgress(int(piece_size))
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
            if restart:
                kept.truncate(0)
            record = kept.read(_RECORD_BYTES)
            progress = msgspec.json.decode(record, type=SendProgress) if record else fresh
            bookmark = Bookmark(progress, kept.fileno())
            bookmark.recall(kept.read())
        except BlockingIOError:
            raise UserError(f"another `sidecar send` is sending {file} to that table just now") from None
        except msgspec.DecodeError:
            raise UserError(f"the progress in {path} is damaged: --restart sends the whole file") from None
        try:
            yield bookmark
        except BaseException:
            if not (bookmark.progress.pieces or bookmark.progress.in_doubt):
                path.unlink(missing_ok=True)
            raise
        path.unlink(missing_ok=True)
