"""Files that only ClickHouse can read: how `dlq export` notes their format, and how `send` finds it."""

import re
from collections.abc import Iterator, Mapping
from pathlib import Path

from sidecar.formats.registry import READING_SETTING, get_format
from sidecar.formats.request import frame_request
from sidecar.model import UserError
from sidecar.schema.pieces import Piece
from sidecar.sql.insert import Insert, parse_insert
from sidecar.sql.quoting import quote_string

_SIGNATURES = {
    re.compile(rb"PAR1(?:\x15|.{0,4}[\0-\x08])", re.DOTALL): "Parquet",
    re.compile(rb"ARROW1\0\0"): "Arrow",
    re.compile(rb"\xff\xff\xff\xff"): "ArrowStream",
    re.compile(rb"Obj\x01"): "Avro",
}


def note_for(file: Path) -> Path:
    return file.with_name(f"{file.name}.read-as")


def spelt(format: str, columns: str, settings: Mapping[str, str]) -> str:
    """What follows the table in an INSERT of such rows."""
    pairs = ", ".join(f"{k} = {quote_string(v)}" for k, v in settings.items() if re.match(READING_SETTING, k))
    return " ".join(filter(None, (columns, pairs and f"SETTINGS {pairs}", "FORMAT", format)))


def noted(file: Path) -> str:
    """What the export of this file wrote beside it, if anything."""
    try:
        return note_for(file).read_text().strip()
    except FileNotFoundError:
        return ""
    except (OSError, ValueError) as error:
        raise UserError(f"cannot read {note_for(file)}: {error}") from None


def recognised(start: bytes) -> str:
    """For the formats that a file's first bytes give away."""
    return next((f"FORMAT {name}" for signature, name in _SIGNATURES.items() if signature.match(start)), "")


def cut_as(read_as: str, body: bytes, piece_size: int) -> Iterator[Piece]:
    """A body that cannot be cut between rows, such as Parquet, is one piece that counts as one row."""
    insert = parse_insert(f"INSERT INTO t {read_as}\n".encode(errors="surrogateescape"))
    if not isinstance(insert, Insert):
        raise UserError("--read-as must look like 'FORMAT Parquet' or '(a, b) SETTINGS x = 1 FORMAT CSV'")
    name, settings, framed = frame_request(insert.format, dict(insert.settings), body, insert.names)
    format, start, end, rows = get_format(name, settings), 0, 0, 0
    for size in format.sizes(framed.data) if framed.data else ():
        end, rows = end + size, rows + format.count(framed.data[end : end + size])
        if end - start >= piece_size or end == len(framed.data):
            yield Piece(framed.header + framed.data[start:end], "application/octet-stream", rows)
            start, rows = end, 0
