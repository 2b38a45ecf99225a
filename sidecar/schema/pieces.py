"""Cuts a file of any size into bodies for /v1/ingest."""

import io
import json
import re
from collections.abc import Iterable, Iterator
from itertools import chain, repeat
from typing import IO, NamedTuple

from sidecar.formats.base import FramingError
from sidecar.schema.bodies import identify, undecodable
from sidecar.schema.delimited import Sheet
from sidecar.schema.options import Options

MAX_RECORD = 64 * 2**20
_BLOCK = 2**18


class Piece(NamedTuple):
    body: bytes
    """UTF-8, whatever the file was: send it with every option but `charset`."""
    content_type: str
    rows: int


def cut(file: IO[bytes], size: int, options: Options, content_type: str = "") -> Iterator[Piece]:
    """Pieces of about `size` bytes that, sent in turn, give the rows of the whole file.

    The same file, size and options always give the same pieces. The file need not be seekable, and is left
    open. A fault in it raises FramingError, after the pieces before the fault.
    """
    start = file.read(4096)
    is_json, encoding = identify(start, content_type, options)
    text = io.TextIOWrapper(io.BufferedReader(_Resumed(start, file)), encoding, newline="")
    try:
        if is_json:
            yield from _gather(_JsonRecords(text), size, "application/x-ndjson; charset=utf-8")
        elif lines := _lines(text):
            sheet = Sheet(lines, options, None)
            declared, header = f"sep={sheet.delimiter}\n", sheet.header.source
            # The titles go with the first piece, so that the server can confirm the header.
            titles = "".join(title.source for title in sheet.titles)
            sources = (row.source for row in sheet.rows())
            heads = (declared + titles + header).encode(), (declared + header).encode()
            yield from _gather(sources, size, "text/csv; charset=utf-8", *heads)
    except UnicodeError as error:
        raise undecodable(error) from None


def _gather(
    records: Iterable[str], size: int, content_type: str, head: bytes = b"", later_head: bytes = b""
) -> Iterator[Piece]:
    held: list[bytes] = []
    length = 0
    for record in map(str.encode, records):
        if held and len(head) + length + len(record) > size:
            yield Piece(head + b"".join(held), content_type, len(held))
            held, length, head = [], 0, later_head
        held.append(record)
        length += len(record)
    if held:
        yield Piece(head + b"".join(held), content_type, len(held))


def _lines(text: IO[str]) -> Iterator[str] | None:
    """None if they are all blank."""
    line, blank = text.readline().removeprefix("\ufeff"), 0
    while line.isspace():
        line, blank = text.readline(), blank + 1
    return chain(repeat("\n", blank), [line], text) if line else None


class _Resumed(io.RawIOBase):
    """A file with the bytes that were read from it put back."""

    def __init__(self, start: bytes, file: IO[bytes]) -> None:
        self._start = io.BytesIO(start)
        self._file = file

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: memoryview) -> int:  # type: ignore[override]
        data = self._start.read(len(buffer)) or self._file.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _JsonRecords:
    """The objects of a JSON text, whether they stand in an array or one after another."""

    def __init__(self, text: IO[str]) -> None:
        self._text = text
        self._buffer = text.read(_BLOCK).removeprefix("\ufeff")
        self._at = 0
        self._lines_dropped = 0
        self._scan = json.JSONDecoder(parse_int=len, parse_float=len, strict=False).raw_decode
        self._find_token = re.compile(r"[^ \t\r\n,]").search

    def __iter__(self) -> Iterator[str]:
        in_array = False
        while token := self._next_token():
            if token == "{":
                yield self._record() + "\n"
            elif token == ("]" if in_array else "["):
                in_array = not in_array
                self._at += 1
            else:
                raise self._fault(self._at, f"a row must be an object, but {token!r} stands here")
        if in_array:
            raise self._fault(self._at, "the array is never closed")

    def _next_token(self) -> str:
        while not (token := self._find_token(self._buffer, self._at)):
            self._at = len(self._buffer)
            if not self._read_more():
                return ""
        self._at = token.start()
        return token[0]

    def _record(self) -> str:
        while True:
            try:
                start, self._at = self._at, self._scan(self._buffer, self._at)[1]
                return self._buffer[start : self._at]
            except RecursionError:
                raise self._fault(self._at, "the row is nested too deeply") from None
            except json.JSONDecodeError as error:
                # An error near the buffer's end may only mean that the rest has not been read yet.
                cut_short = error.pos > len(self._buffer) - 16 or error.msg.startswith("Unterminated")
                offset = error.pos - self._at
                if cut_short and len(self._buffer) - self._at > MAX_RECORD:
                    raise self._fault(self._at, f"the row is longer than {MAX_RECORD >> 20} MiB") from None
                if not (cut_short and self._read_more()):
                    raise self._fault(self._at + offset, error.msg) from None

    def _read_more(self) -> bool:
        self._lines_dropped += self._buffer.count("\n", 0, self._at)
        rest = self._buffer[self._at :]
        more = self._text.read(max(_BLOCK, len(rest)))
        self._buffer, self._at = rest + more, 0
        return bool(more)

    def _fault(self, at: int, cause: str) -> FramingError:
        line = self._lines_dropped + self._buffer.count("\n", 0, at) + 1
        return FramingError(f"line {line} is not JSON that can be sent ({cause}): mend the file there")
