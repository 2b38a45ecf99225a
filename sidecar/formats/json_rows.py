"""JSONEachRow and JSONCompactEachRow. msgspec finds where rows end, without decoding their values."""

import re
from collections.abc import Iterator
from io import BytesIO
from operator import itemgetter

from msgspec import DecodeError, Raw, Struct
from msgspec.json import Decoder

from sidecar.formats.base import BOM, Format, Framed, take_header
from sidecar.formats.brackets import SHORT, RowScanner, is_too_deep, too_deep

# Rows are read a window at a time, so that memory goes by a body's bytes and not by its number of rows.
_WINDOW = 256 * 1024


class _AnyObject(Struct, gc=False):
    pass


_OBJECT = Decoder(_AnyObject)
_VALUE = Decoder(Raw)
_ARRAY = Decoder(list[Raw])
_FIRST_BYTE = itemgetter(0)


class JSONRows(Format):
    """Rows of JSON, each followed by a newline."""

    merges = True
    has_records = True

    def __init__(self, name: str, opener: bytes, closer: bytes) -> None:
        super().__init__(name)
        self._opener = opener
        self._between_lines = closer + b"\n" + opener
        self._up_to_last_gap = re.compile(rb"(?s).*\%s(?=\s*+,?+\s*+\%s)" % (closer, opener))

    def frame(self, body: bytes) -> Framed:
        """Keeps the line breaks in a row, since a String column stores an object's text. Limits nesting."""
        out, rows = BytesIO(), 0
        for window in self.windows(body, as_clickhouse=True):
            if window.data is body:
                return window
            out.write(window.data)
            rows += window.rows
        data = out.getvalue()
        return Framed(body if body == data else data, rows)

    def split(self, data: bytes) -> list[bytes]:
        try:
            return [b"%s\n" % row for row in _VALUE.decode_lines(data)]
        except (DecodeError, RecursionError):
            return [row + b"\n" for row in iter(RowScanner(data, self._opener).next_row, b"")]

    def sizes(self, data: bytes) -> Iterator[int]:
        scanner = RowScanner(data, self._opener)
        while (start := scanner.position) < len(data):
            end = self._guess_end_of_rows(data, start) if start + _WINDOW < len(data) else len(data)
            try:
                rows = _VALUE.decode_lines(data[start:end])
            except (DecodeError, RecursionError):
                rows = []
            if rows:
                scanner.pass_rows(len(rows), end)
                yield from [len(row) + 1 for row in rows]
            while scanner.position < max(end, start + 1):
                if not (row := scanner.next_row()):
                    return
                yield len(row) + 1

    def windows(self, body: bytes, *, as_clickhouse: bool = False) -> Iterator[Framed]:
        """The framed rows, about 256 KiB at a time. A fault is raised after the windows before it.

        Unless `as_clickhouse`, each row of valid JSON is put on one line, and may nest to any depth.
        """
        if body.startswith(BOM):
            body = b"   " + body[3:]  # Blanked, not cut, so that errors count bytes as the sender does.
        if (
            len(body) <= _WINDOW
            and body[:1] == self._opener
            and (framed := self._frame_quickly(body, 0, as_clickhouse))
        ):
            yield framed
            return
        scanner, row = RowScanner(body, self._opener), b"start"
        while row:
            start = scanner.position
            end = self._guess_end_of_rows(body, start)
            if end and (framed := self._frame_quickly(body[start:end], scanner.rows, as_clickhouse)):
                scanner.pass_rows(framed.rows, end)
                yield framed
                continue
            rows = []
            while scanner.position < (end or start + _WINDOW) and (row := scanner.next_row()):
                if as_clickhouse and is_too_deep(row):
                    raise too_deep(scanner.rows)
                rows.append((row if as_clickhouse else _on_one_line(row)) + b"\n")
            if rows:
                yield Framed(b"".join(rows), len(rows))

    def _guess_end_of_rows(self, body: bytes, start: int) -> int:
        """Where a row near the window's end seems to stop, or 0. After a wrong guess, decoding fails."""
        if not body.startswith(self._opener, start):
            return 0
        if (end := body.rfind(self._between_lines, start, start + _WINDOW)) >= 0:
            return end + 1
        gap = self._up_to_last_gap.match(body, start, start + _WINDOW)
        return gap.end() if gap else 0

    def _frame_quickly(self, text: bytes, rows_before: int, as_clickhouse: bool) -> Framed | None:
        """None unless `text` is rows of valid JSON. While each is on one line, no Python runs for a row."""
        try:
            try:
                values = _VALUE.decode_lines(text)
            except DecodeError:
                values = _ARRAY.decode(b"[%s]" % text)
        except (DecodeError, RecursionError):
            return None
        data = b"\n".join([*values, b""])
        lines = BytesIO(data).readlines()
        if len(lines) != len(values):
            breaks = b"" if as_clickhouse else b"\r\n"
            lines = [bytes(value).translate(None, breaks) + b"\n" for value in values]
            data = b"".join(lines)
        if bytes(map(_FIRST_BYTE, lines)).strip(self._opener):
            return None
        if as_clickhouse and max(map(len, lines)) > SHORT:
            for number, line in enumerate(lines, rows_before + 1):
                if is_too_deep(line):
                    raise too_deep(number)
        return Framed(text if text == data else data, len(lines))


class JSONEachRow(JSONRows):
    """Objects: alone, in one array, or one after another with or without commas."""

    def __init__(self, name: str) -> None:
        super().__init__(name, b"{", b"}")

    def frame(self, body: bytes) -> Framed:
        # One short row is the most frequent request of all.
        if len(body) <= SHORT and body[:1] == b"{":
            data = body + b"\n" if body[-1:] == b"}" else body
            if data.find(b"\n") == len(data) - 1 and data[-2:] == b"}\n":
                try:
                    _OBJECT.decode(data)
                    return Framed(data, 1)
                except (DecodeError, RecursionError):
                    pass
        return super().frame(body)


class JSONCompactEachRow(JSONRows):
    """Arrays, one after another, of which the first may hold names and the second types."""

    def __init__(self, name: str, header_rows: int) -> None:
        super().__init__(name, b"[", b"]")
        self._header_rows = header_rows

    def frame(self, body: bytes) -> Framed:
        framed = super().frame(body)
        if not self._header_rows:
            return framed
        scanner = RowScanner(framed.data, self._opener)
        records = [scanner.next_row() + b"\n" for _ in range(min(self._header_rows, framed.rows))]
        return take_header(framed, records, self._header_rows, self.name)


def _on_one_line(row: bytes) -> bytes:
    """Leaves a row that is not valid JSON alone: without a line break in a string it might become valid."""
    try:
        _VALUE.decode(row)
    except (DecodeError, RecursionError):
        return row
    return row.translate(None, b"\r\n")
