"""Reads and checks rows a piece at a time, so that memory goes by the piece and not by the file."""

import codecs
import functools
import io
import math
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice, repeat, tee
from typing import NamedTuple

from msgspec.structs import replace

from sidecar.formats.base import BOM, Framed
from sidecar.formats.brackets import RowScanner
from sidecar.formats.json_rows import JSONEachRow
from sidecar.model import Column
from sidecar.schema.bodies import GrowsTooLarge, identify, undecodable
from sidecar.schema.cells import Cells
from sidecar.schema.checker import Checked, Checker
from sidecar.schema.delimited import Row, Sheet
from sidecar.schema.names import Names
from sidecar.schema.options import Options

_BLOCK = 64 << 10
_ROWS_AT_ONCE = 1024
"""The time of a check goes by the number of rows, and a block can hold tens of thousands."""
_JSON = JSONEachRow("JSONEachRow")


class Piece(NamedTuple):
    body: bytes
    """UTF-8, whatever the file was: send it with every option but `charset`."""
    content_type: str
    rows: int
    sources: Sequence[Row] = ()
    """For CSV and TSV, the rows of the file that follow the `sep=` line with which the body begins."""

    def line_in_file(self, line: int) -> int:
        """For CSV and TSV, the line of the file that is this line of the body."""
        line -= 2
        for row in self.sources:
            if line < row.span:
                return row.line + line
            line -= row.span
        return line + 2


def cut(file: io.BufferedIOBase, size: int, options: Options) -> Iterator[Piece]:
    """Bodies for /v1/ingest of about `size` bytes that, sent in turn, give the rows of the whole file.

    The same file, size and options always give the same pieces. The file need not be seekable, and is closed
    at the end. A fault in it raises FramingError, after the pieces before the fault.
    """
    buffered = io.BufferedReader(file)  # a pipe's own `peek` gives only what has arrived so far
    is_json, encoding = identify(buffered.peek(), "", options)
    # A byte that is not UTF-8 costs only its own row of JSON, when the row is checked.
    errors = "surrogateescape" if is_json and encoding.startswith("utf-8") else "strict"
    text = io.TextIOWrapper(buffered, encoding, errors, newline="")

    def read(count: int) -> bytes:
        return text.read(count).encode(errors=errors)

    try:
        if is_json:
            rows = iter(RowScanner(read(4096).removeprefix(BOM), b"{", read).next_row, b"")
            for piece in _gather((row + b"\n" for row in rows), size):
                yield Piece(piece.data, "application/x-ndjson; charset=utf-8", piece.rows)
        elif lines := _lines(text):
            sheet = Sheet(lines, options, None)
            declared, header = f"sep={sheet.delimiter}\n", sheet.header.source
            # The titles go with the first piece, so that the server can confirm the header.
            titles = "".join(title.source for title in sheet.titles)
            heads = (declared + titles + header).encode(), (declared + header).encode()
            above, (ahead, behind) = [*sheet.titles, sheet.header], tee(sheet.rows())
            for piece in _gather((row.source.encode() for row in ahead), size, *heads):
                sources = [*above, *islice(behind, piece.rows)]
                yield Piece(piece.header + piece.data, "text/csv; charset=utf-8", piece.rows, sources)
                above = [sheet.header]
    except UnicodeError as error:
        raise undecodable(error) from None
    finally:
        text.close()


def read_in_pieces(
    body: bytes,
    content_type: str,
    options: Options,
    columns: Sequence[Column] | None,
    max_bytes: float = math.inf,
) -> tuple[Iterator[Framed | Cells], Options]:
    """A body of /v1/ingest as pieces of JSONEachRow records, and the options to check them under.

    Without `columns`, the records are the same, or the body is refused. A fault is raised either here or
    after the pieces before it.
    """
    is_json, encoding = identify(body, content_type, options)
    # What was only needed for reading must not divide the checkers or the batches.
    settled = replace(options, charset="", backslash="", delimiter="", text=False)
    if is_json and encoding.startswith("utf-8"):
        # `text` is already set for cells that were made JSON earlier, to be shown to plugins.
        return _JSON.windows(body), options if options.text else settled
    if not (lines := _lines(_decoded(body, encoding, _BLOCK if is_json else -1))):
        return iter(()), settled
    if is_json:
        return _JSON.windows(_as_utf8(lines)), settled
    names = None if columns is None else Names(column.name for column in columns)
    sheet = Sheet(lines, options, names)
    sheet.confirm(names)
    pieces = sheet.blocks(_ROWS_AT_ONCE, 4 * _BLOCK)
    return _limited(pieces, max_bytes), replace(settled, text=True, delimiter=sheet.delimiter)


def joined(pieces: Iterable[Framed | Cells]) -> Framed:
    data, rows = io.BytesIO(), 0
    for piece in pieces:
        data.write(piece.data)
        rows += piece.rows
    return Framed(data.getvalue(), rows)


def check_pieces(
    checker: Checker, pieces: Iterable[Framed | Cells], *, as_sent: bool = False
) -> Iterator[Checked]:
    """Checks at most 1,024 rows at each step. A reject's index counts from the first piece's first row.

    With `as_sent`, the good rows are not rewritten, so they must be checked again before they are inserted.
    """
    before = 0
    for piece in chain.from_iterable(map(_divided, pieces)):
        checked = checker.check_cells(piece) if isinstance(piece, Cells) else checker.check(piece)
        if as_sent:
            bad = {reject.index for reject in checked.rejects}
            good = (record for index, record in enumerate(_JSON.split(piece.data)) if index not in bad)
            checked = replace(checked, data=b"".join(good) if bad else piece.data)
        yield replace(checked, rejects=[replace(r, index=before + r.index) for r in checked.rejects])
        before += piece.rows


def check_stored(checker: Checker, records: bytes) -> Iterator[Checked]:
    """Like `check_pieces`, for JSONEachRow records as they were stored."""
    return check_pieces(checker, _JSON.windows(records))


def _divided(piece: Framed | Cells) -> Iterator[Framed | Cells]:
    if piece.rows <= _ROWS_AT_ONCE:
        yield piece
        return
    records = _JSON.split(piece.data)
    for start in range(0, len(records), _ROWS_AT_ONCE):
        some = records[start : start + _ROWS_AT_ONCE]
        yield Framed(b"".join(some), len(some))


def _gather(
    records: Iterable[bytes], size: int, head: bytes = b"", later_head: bytes = b""
) -> Iterator[Framed]:
    """Runs of records that, with their header, have at most `size` bytes or are one record."""
    held: list[bytes] = []
    length = 0
    for record in records:
        if held and len(head) + length + len(record) > size:
            yield Framed(b"".join(held), len(held), head)
            held, length, head = [], 0, later_head
        held.append(record)
        length += len(record)
    if held:
        yield Framed(b"".join(held), len(held), head)


def _limited(pieces: Iterable[Cells], max_bytes: float) -> Iterator[Cells]:
    size = rows = 0
    for piece in pieces:
        if size + piece.size > max_bytes:
            row = rows + min(piece.rows, piece.data.count(b"\n", 0, int(max_bytes) - size) + 1)
            raise GrowsTooLarge(
                f"with the header's names on every row, the body is over {max_bytes} bytes at row {row}: "
                "send it in smaller pieces, as `sidecar send` does"
            )
        size, rows = size + piece.size, rows + piece.rows
        yield piece


def _decoded(body: bytes, encoding: str, longest: int) -> Iterator[str]:
    """The lines, cut after `longest` characters unless that is -1. An error counts bytes in the body."""
    if encoding in ("utf-16", "utf-32") and not body.startswith(
        (codecs.BOM_LE, codecs.BOM_BE, b"\0\0\xfe\xff")
    ):
        encoding += "-le"  # as bytes.decode reads them; the streaming decoders demand a byte-order mark
    file = io.BytesIO(body)
    text = io.TextIOWrapper(file, encoding, newline="")
    try:
        yield from iter(functools.partial(text.readline, longest), "")
    except UnicodeDecodeError as error:
        at = file.tell() - len(error.object)
        error.object, error.start, error.end = body, at + error.start, at + error.end
        raise undecodable(error) from None


def _as_utf8(lines: Iterable[str]) -> bytes:
    out = io.BytesIO()
    out.writelines(map(str.encode, lines))
    return out.getvalue()


def _lines(text: Iterator[str]) -> Iterator[str] | None:
    """The lines without a byte-order mark, or None if they are all blank."""
    line, blank = next(text, "").removeprefix("\ufeff"), 0
    while line.isspace():
        line, blank = next(text, ""), blank + 1
    return chain(repeat("\n", blank), [line], text) if line else None
