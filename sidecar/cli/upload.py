"""Sends a file in pieces, each once."""

import bz2
import contextlib
import gzip
import hashlib
import lzma
import os
import re
import sys
import time
import zlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import IO, Any

import lz4.frame

from sidecar.cli import views
from sidecar.cli.bookmark import Bookmark, StoredPiece
from sidecar.cli.flags import with_flags
from sidecar.cli.read_as import cut_as, recognised
from sidecar.cli.receipts import ReceiptFollower
from sidecar.cli.remote import Away, Endpoint, JsonReply, NotConnected
from sidecar.cli.text import age, report, rows, say
from sidecar.formats.compression import compress, zstd
from sidecar.model import UserError
from sidecar.schema.options import Options
from sidecar.schema.pieces import Piece, cut

_OPENERS: Mapping[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".zst": zstd.open,
    ".lz4": lz4.frame.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
}
_UNREADABLE = (OSError, EOFError, RuntimeError, zlib.error, zstd.ZstdError, lzma.LZMAError)
_LINE = re.compile(r"(?<=\bline )\d+(?= \(| has | names )")
_TRY_AGAIN = (408, 429, 502, 503, 504)
_LONGEST_PAUSE_SECONDS = 2
_USUAL_WINDOW_SECONDS = 120
_ERRORS_SHOWN = 100


class FileSender:
    def __init__(
        self,
        endpoint: Endpoint,
        table: str,
        tenant: str,
        options: Mapping[str, str],
        bookmark: Bookmark,
        patience: float,
        set_aside: Path | None,
    ) -> None:
        self._endpoint = endpoint
        self._options = Options.from_query(options)
        self._query = {**options, "table": table, "charset": None}  # the pieces are UTF-8
        self._headers = {"X-Tenant-ID": ascii(tenant)[1:-1].encode()} if tenant else {}
        self._bookmark = bookmark
        self._patience = patience
        self._set_aside = set_aside
        self._shown = 0
        self._warned = ""
        self._follower = ReceiptFollower(endpoint, table, self._headers, bookmark, self._show_error)

    def run(self, path: Path, wait: float = 0) -> None:
        """Stores or sets aside every row, then waits for delivery. It always says how far it came."""
        try:
            self._send_file(path)
            self._follower.wait(wait)
        except (UserError, KeyboardInterrupt):
            if done := self._bookmark.progress.rows:
                then = "; the same command goes on from there" if self._bookmark.is_kept else ""
                say(f"Stopped after row {done:,}{then}.", err=True)
            raise
        progress = self._bookmark.progress
        settled = progress.landed + progress.refused + progress.repeats + progress.unknown
        waiting = max(0, progress.stored - settled)
        if progress.landed or not (waiting or progress.unknown):
            say(f"Sent {rows(progress.landed)} to {self._query['table']}.")
        if progress.repeats:
            say(f"Dropped as repeats by the table's dedupe: {rows(progress.repeats)}.")
        if waiting:
            say(
                f"Stored by the sidecar, but not yet seen in {self._query['table']}: {rows(waiting)}. "
                "Do not send them again. See `sidecar status`."
            )
        if progress.refused:
            refused = rows(progress.refused)
            say(f"Refused by ClickHouse, and kept as dead letters: {refused}. See `sidecar dlq list`.")
        if progress.unknown:
            unknown = rows(progress.unknown)
            say(f"Delivered, but some may be dead letters or repeats: {unknown}. See `sidecar dlq list`.")
        if progress.invalid:
            say(f"Invalid, and kept as dead letters: {rows(progress.invalid)}. See `sidecar dlq list`.")
        if progress.set_aside:
            say(f"Set aside, and not stored: {rows(progress.set_aside)}.")

    def _send_file(self, path: Path) -> None:
        resumed, digest, number = self._bookmark.progress, "", 0
        if resumed.pieces:
            say(f"Resuming after row {resumed.rows:,}.", err=True)
        with (
            contextlib.nullcontext(sys.stdin.buffer) if str(path) == "-" else path.open("rb") as file,
            views.bar(in_bytes=True) as bar,
        ):
            task = bar.add_task("Sending", total=os.fstat(file.fileno()).st_size or None)
            for number, piece in enumerate(self._pieces(file, path), 1):
                digest = hashlib.sha256(digest.encode() + piece.body).hexdigest()
                expected = {resumed.pieces: resumed.digest, resumed.pieces + 1: resumed.in_doubt}.get(number)
                if expected and digest != expected:
                    raise _changed(path)
                if number > resumed.pieces:
                    self._send_piece(piece, digest)
                    self._follower.keep_up()
                done = file.tell() if file.seekable() else None
                bar.update(task, description=rows(self._bookmark.progress.rows), completed=done)
        if number < resumed.pieces + bool(resumed.in_doubt):
            raise _changed(path)
        if not number:
            raise UserError(f"{path} holds no rows: send JSON objects, or CSV or TSV with a header")

    def _pieces(self, file: IO[bytes], path: Path) -> Iterator[Piece]:
        opener = _OPENERS.get(path.suffix.lower(), contextlib.nullcontext)
        try:
            with opener(file) as content:
                size = self._bookmark.progress.piece_size
                if read_as := self._query.get("read_as") or recognised(content.peek(16)):
                    self._query["read_as"] = read_as
                    yield from cut_as(read_as, content.read(), size)
                else:
                    yield from cut(content, size, self._options)
        except _UNREADABLE as error:
            raise UserError(f"cannot read {path}: {error}") from None
        except UserError as error:
            raise UserError(with_flags(str(error))) from None

    def _send_piece(self, piece: Piece, digest: str) -> None:
        before = self._bookmark.progress
        first, last = before.rows + 1, before.rows + piece.rows
        span = f"row {first:,}" if first == last else f"rows {first:,} to {last:,}"
        status, reply = response = self._post(piece, digest, span)
        for error in reply.get("errors", ()):
            self._show_error(before.rows + error["row"], error["error"])
        if (warning := reply.get("warning")) and warning != self._warned:
            self._warned = warning
            report("warning", with_flags(warning), err=True)
        invalid = aside = 0
        if status == 200 and "accepted" in reply:
            invalid = reply["dead_lettered"]
            if receipt := reply.get("receipt"):
                # These only serve to number the rows in later errors, and those are no longer shown.
                places = [error["row"] for error in reply["errors"]] if self._shown < _ERRORS_SHOWN else []
                self._bookmark.add(
                    StoredPiece(before.pieces + 1, receipt, before.rows, reply["accepted"], places)
                )
        elif status == 400 and "errors" in reply and self._set_aside:
            aside = piece.rows
            report("warning", f"not stored: {span}, now in {self._put_aside(piece, first, last)}", err=True)
        else:
            raise UserError(self._explain(response, span, piece))
        self._bookmark.move(
            pieces=before.pieces + 1,
            digest=digest,
            rows=last,
            stored=before.stored + reply.get("accepted", 0),
            invalid=before.invalid + invalid,
            set_aside=before.set_aside + aside,
            in_doubt="",
        )

    def _show_error(self, row: int, error: str) -> None:
        self._shown += 1
        if self._shown <= _ERRORS_SHOWN:
            say(f"row {row}: {with_flags(error)}", err=True)
        if self._shown == _ERRORS_SHOWN:
            say("Further invalid rows are counted, but not shown.", err=True)

    def _post(self, piece: Piece, digest: str, span: str) -> JsonReply:
        """Tries until the answer is final. The bookmark says all along whether the piece may be stored."""
        bookmark, body = self._bookmark, compress(piece.body)
        headers = self._headers | {
            "Content-Type": piece.content_type.encode(),
            "Content-Encoding": b"zstd",
            "X-Sidecar-Receipt": b"true",
            "Idempotency-Key": f"{bookmark.progress.run}-{bookmark.progress.pieces}".encode(),
        }
        deadline, pause, said = time.monotonic() + self._patience, 0.05, False
        while True:
            doubt = bookmark.progress.in_doubt_since if bookmark.progress.in_doubt else 0
            bookmark.move(in_doubt=digest, in_doubt_since=doubt or time.time())
            try:
                reply = self._endpoint.request("POST", "/v1/ingest", self._query, body, headers)
            except Away as error:
                problem, untouched = str(error), isinstance(error, NotConnected)
            else:
                problem = reply.body.get("error", f"{self._endpoint.url} answered {reply.status}")
                untouched = not reply.body.get("maybe_stored", not 300 <= reply.status < 500)
                if reply.status not in _TRY_AGAIN:
                    problem = ""
            if untouched and not doubt:
                bookmark.move(in_doubt="")
            if not problem:
                if doubt and reply.status == 200 and (waited := time.time() - doubt) > _USUAL_WINDOW_SECONDS:
                    risk = f"may be stored twice, unless queue.idempotency_window is above {age(waited)}"
                    report("warning", f"a try that got no answer sent {span} too, which {risk}", err=True)
                return reply
            if time.monotonic() >= deadline:
                raise UserError(f"gave up waiting: {problem}")
            if not said:
                said = True
                report("warning", f"{problem}. Waiting, for up to {self._patience}", err=True)
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_SECONDS)

    def _put_aside(self, piece: Piece, first: int, last: int) -> Path:
        assert self._set_aside
        suffix = "csv" if "csv" in piece.content_type else "ndjson"
        self._set_aside.mkdir(parents=True, exist_ok=True)
        path = self._set_aside / f"rows-{first}-{last}-{self._bookmark.progress.run[:6]}.{suffix}"
        path.write_bytes(piece.body)
        return path

    def _explain(self, reply: JsonReply, span: str, piece: Piece) -> str:
        error = with_flags(str(reply.body.get("error")))
        if "error" not in reply.body or (reply.status == 401 and "server.ops_token" in error):
            return (
                f"{self._endpoint.url} answered {reply.status}, and not as an ingest port does. "
                "--url or SIDECAR_URL must name a running sidecar's server.listen"
            )
        if "errors" in reply.body:
            # The reply counts rows from the start of the piece. Those in the file were printed above.
            return (
                f"{span}: {error.partition('. Row ')[0]}. Mend the rows, add the option that they need, or "
                "give --set-aside FOLDER to go on without this piece"
            )
        if reply.status == 401:
            return "the sidecar wants a tenant's key that it knows: give one in SIDECAR_KEY or --key-file"
        if reply.status == 413 and self._query.get("read_as") and piece.rows == 1:
            return f"{error}. This file cannot be cut into pieces: insert it with a ClickHouse client"
        if reply.status == 413:
            return f"{span}: {error}. Try a smaller --piece-size"
        return _LINE.sub(lambda line: str(piece.line_in_file(int(line[0]))), error)


def _changed(path: Path) -> UserError:
    return UserError(
        f"{path} has changed in the part that was already sent. Put that part back as it was, or give "
        "--restart to send all of it, which stores those rows a second time"
    )
