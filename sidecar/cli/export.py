"""Writes dead letters as files that can be sent again: their exact bytes, under one header."""

import base64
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
from sidecar.cli.text import plain, report, rows, say
from sidecar.formats import get_format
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


def to_file(letters: Iterable[Letter], path: Path | None) -> None:
    """Writes nothing unless all the letters could be read and fit in one file."""
    first, tally, note = None, Counter[bool](), ""
    with tempfile.TemporaryFile() as spool:
        for letter in letters:
            sort = _file_kind(letter)
            if not first:
                first = sort
                spool.write(sort.header)
            if sort != first:
                what = next(name for name in _FileKind._fields if getattr(sort, name) != getattr(first, name))
                if what == "settings":
                    what = ", ".join(sorted({name for name, _ in set(sort.settings) ^ set(first.settings)}))
                raise UserError(
                    f"these letters cannot share a file, as they differ in {what}: {first}, and {sort}. "
                    "Narrow the filters, or give --split FOLDER"
                )
            spool.write(_bytes(letter, "payload"))
            note = note or _note(letter)
            tally[letter["in_doubt"]] += letter["rows"]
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
    say(f"Exported {rows(tally.total())} of {first}.", err=True)
    if path and path.is_file():
        _write_note(path, note)
    elif note:
        say(f"To send them again, give `sidecar send` the option --read-as {shlex.quote(note)}", err=True)
    _warn_of_doubt(tally[True])


def to_folder(letters: Iterable[Letter], folder: Path) -> None:
    folder.mkdir(parents=True, exist_ok=True)
    if any(folder.iterdir()):
        raise UserError(f"{folder} is not empty: name a new folder")
    paths: dict[_FileKind, Path] = {}
    notes: dict[_FileKind, str] = {}
    counts, in_doubt = Counter[_FileKind](), 0
    for sort, run in itertools.groupby(letters, _file_kind):
        name = re.sub(r"[^\w.-]", "_", f"{len(paths) + 1}-{sort.table[:100]}.{sort.format}", flags=re.ASCII)
        with paths.setdefault(sort, folder / name).open("ab") as file:
            if not file.tell():
                file.write(sort.header)
            for letter in run:
                file.write(_bytes(letter, "payload"))
                notes[sort] = notes.get(sort) or _note(letter)
                counts[sort] += letter["rows"]
                in_doubt += letter["rows"] * letter["in_doubt"]
    for sort, path in paths.items():
        say(f"{path}: {rows(counts[sort])} of {sort}")
        _write_note(path, notes[sort])
    _warn_of_doubt(in_doubt)


def _file_kind(letter: Letter) -> _FileKind:
    alone = "" if get_format(letter["format"], letter["settings"]).merges else letter["id"]
    # No setting changes how a row of JSON is written down, and the two entrances always differ in some.
    settings = () if letter["format"] == "JSONEachRow" else tuple(sorted(letter["settings"].items()))
    return _FileKind(
        letter["table"], letter["format"], letter["columns"], _bytes(letter, "header"), settings, alone
    )


def _note(letter: Letter) -> str:
    """How ClickHouse is to read the letter's file. Empty if `sidecar send` reads it rightly by itself."""
    format, settings = letter["format"], letter["settings"]
    if format == "JSONEachRow":
        is_plain = "payload_base64" not in letter and "session_timezone" not in settings
        by_itself = is_plain or letter["reason"] == Reason.INVALID  # those must be checked again
    elif format in ("CSVWithNames", "TSVWithNames"):
        by_itself = settings.keys() <= {"format_csv_delimiter"} and b"\\" not in _bytes(letter, "payload")
    else:
        by_itself = format in ("Parquet", "Arrow", "ArrowStream") and not (settings or letter["columns"])
    return "" if by_itself else read_as.spelt(format, letter["columns"], settings)


def _write_note(path: Path, note: str) -> None:
    beside = read_as.note_for(path)
    beside.unlink(missing_ok=True)  # of an earlier export
    if note:
        beside.write_text(f"{note}\n")
        say(f"Keep {beside} beside it: it tells `sidecar send` the format.", err=True)


def _bytes(letter: Letter, name: str) -> bytes:
    exact = letter.get(f"{name}_base64")
    return base64.b64decode(exact) if exact else str(letter[name]).encode()


def _warn_of_doubt(count: int) -> None:
    if count:
        advice = "only `sidecar dlq replay` sends those without repeating them"
        report("warning", f"{rows(count)} may be in the table already: {advice}", err=True)
