"""Writes dead letters as files that can be sent again: their exact bytes, under one header."""

import itertools
import re
import shlex
import shutil
import sys
import tempfile
from collections import Counter
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

from sidecar.cli import read_as
from sidecar.cli.text import exact_bytes, plain, report, rows, say
from sidecar.formats.registry import get_format
from sidecar.model import Reason, UserError

Letter = Mapping[str, Any]


class _FileKind(NamedTuple):
    """Rows can share a file only if all of this is equal."""

    table: str
    format: str
    columns: str
    header: bytes
    settings: tuple[tuple[str, str], ...]
    letter: str
    """Set for a format in which a second body would be lost, such as Parquet."""

    def __str__(self) -> str:
        return " ".join(filter(None, (self.table, self.columns, "as", self.format)))

    def difference(self, other: "_FileKind") -> str:
        """The first field that differs; for the settings, their names."""
        field = next(name for name in self._fields if getattr(self, name) != getattr(other, name))
        names = {name for name, _ in set(self.settings) ^ set(other.settings)}
        return ", ".join(sorted(names)) if field == "settings" else field


def to_file(letters: Iterable[Letter], path: Path | None) -> None:
    """Writes nothing unless all the letters could be read and fit in one file."""
    first, count, in_doubt, note = None, 0, 0, ""
    with tempfile.TemporaryFile() as spool:
        for letter in letters:
            kind = _file_kind(letter)
            if not first:
                first = kind
                spool.write(kind.header)
            if kind != first:
                raise UserError(
                    f"these letters cannot share a file, as they differ in {kind.difference(first)}: "
                    f"{first}, and {kind}. Narrow the filters, or give --split FOLDER"
                )
            spool.write(exact_bytes(letter, "payload"))
            note = note or _note(letter)
            count += letter["rows"]
            in_doubt += letter["rows"] * letter["in_doubt"]
        spool.seek(0)
        if path:
            with path.open("wb") as file:
                shutil.copyfileobj(spool, file)
        elif sys.stdout.isatty():
            sys.stdout.writelines(
                plain(line.decode(errors="backslashreplace"), keep="\n\t") for line in spool
            )
        else:
            shutil.copyfileobj(spool, sys.stdout.buffer)
        sys.stdout.flush()
    say(f"Exported {rows(count)} of {first}.", err=True)
    if path and path.is_file():
        _write_note(path, note)
    elif note:
        say(f"To send them again, give `sidecar send` the option --read-as {shlex.quote(note)}", err=True)
    _warn_of_doubt(in_doubt)


def to_folder(letters: Iterable[Letter], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise UserError(f"{folder} is not empty: name a new folder")
    paths: dict[_FileKind, Path] = {}
    notes: dict[_FileKind, str] = {}
    counts, in_doubt = Counter[_FileKind](), 0
    for kind, run in itertools.groupby(letters, _file_kind):
        name = re.sub(r"[^\w.-]", "_", f"{len(paths) + 1}-{kind.table[:100]}.{kind.format}", flags=re.ASCII)
        with paths.setdefault(kind, folder / name).open("ab") as file:
            if not file.tell():
                file.write(kind.header)
            for letter in run:
                file.write(exact_bytes(letter, "payload"))
                notes[kind] = notes.get(kind) or _note(letter)
                counts[kind] += letter["rows"]
                in_doubt += letter["rows"] * letter["in_doubt"]
    for kind, path in paths.items():
        say(f"{path}: {rows(counts[kind])} of {kind}")
        _write_note(path, notes[kind])
    _warn_of_doubt(in_doubt)


def _file_kind(letter: Letter) -> _FileKind:
    alone = "" if get_format(letter["format"], letter["settings"]).merges else letter["id"]
    # No setting changes how a row of JSON is written down, and the two entrances always differ in some.
    settings = () if letter["format"] == "JSONEachRow" else tuple(sorted(letter["settings"].items()))
    header = exact_bytes(letter, "header")
    return _FileKind(letter["table"], letter["format"], letter["columns"], header, settings, alone)


def _note(letter: Letter) -> str:
    """How ClickHouse is to read the letter's file. Empty if `sidecar send` reads it rightly by itself."""
    format, settings = letter["format"], letter["settings"]
    if format == "JSONEachRow":
        is_plain = "payload_base64" not in letter and "session_timezone" not in settings
        by_itself = is_plain or letter["reason"] == Reason.INVALID  # those must be checked again
    elif format in ("CSVWithNames", "TSVWithNames"):
        has_escapes = b"\\" in exact_bytes(letter, "payload")
        by_itself = settings.keys() <= {"format_csv_delimiter"} and not has_escapes
    else:
        by_itself = format in ("Parquet", "Arrow", "ArrowStream") and not (settings or letter["columns"])
    return "" if by_itself else read_as.spelt(format, letter["columns"], settings)


def _write_note(path: Path, note: str) -> None:
    beside = read_as.note_for(path)
    beside.unlink(missing_ok=True)  # of an earlier export
    if note:
        beside.write_text(f"{note}\n")
        say(f"Keep {beside} beside it: it tells `sidecar send` the format.", err=True)


def _warn_of_doubt(count: int) -> None:
    if count:
        advice = "only `sidecar dlq replay` sends those without repeating them"
        report("warning", f"{rows(count)} may be in the table already: {advice}", err=True)
