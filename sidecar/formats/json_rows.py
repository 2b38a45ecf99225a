"""JSONEachRow and JSONCompactEachRow. Rows are checked by msgspec, but never decoded."""

import re
from io import BytesIO
from operator import itemgetter

from msgspec import DecodeError, Raw, Struct
from msgspec.json import Decoder

from sidecar.formats.base import BOM, Format, Framed, FramingError, take_header
from sidecar.formats.brackets import SHORT, RowScanner, check_depth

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
        """Takes only strict JSON in UTF-8, and puts each row on one line."""
        if not body.isascii():
            try:
                body.decode()
            except UnicodeDecodeError as error:
                raise FramingError(f"byte {error.start} is not UTF-8, which JSON must be") from None
        return self._frame(body, strict=True)

    def frame_as_clickhouse(self, body: bytes) -> Framed:
        """Takes any well-bracketed row. Its line breaks stay: a String column keeps an object's text."""
        return self._frame(body, strict=False)

    def split(self, data: bytes) -> list[bytes]:
        try:
            return [b"%s\n" % row for row in _VALUE.decode_lines(data)]
        except DecodeError:
            return [row + b"\n" for row in iter(RowScanner(data, self._opener).next_row, b"")]

    def _frame(self, body: bytes, *, strict: bool) -> Framed:
        if body.startswith(BOM):
            body = b"   " + body[3:]  # Blanked, not cut, so that errors count bytes as the sender does.
        if (
            len(body) <= _WINDOW
            and body[:1] == self._opener
            and (framed := self._frame_quickly(body, 0, strict))
        ):
            return framed
        scanner, out = RowScanner(body, self._opener), BytesIO()
        while True:
            start = scanner.position
            end = self._guess_end_of_rows(body, start)
            if end and (framed := self._frame_quickly(body[start:end], scanner.rows, strict)):
                out.write(framed.data)
                scanner.pass_rows(framed.rows, end)
                continue
            while (offset := scanner.position) < (end or start + _WINDOW):
                if not (row := scanner.next_row()):
                    data = out.getvalue()
                    return Framed(body if body == data else data, scanner.rows)
                check_depth(row, scanner.rows)
                out.write((_strict(row, scanner.rows, offset) if strict else row) + b"\n")

    def _guess_end_of_rows(self, body: bytes, start: int) -> int:
        """Where a row near the window's end seems to stop, or 0. A wrong guess does not decode."""
        if not body.startswith(self._opener, start):
            return 0
        if (end := body.rfind(self._between_lines, start, start + _WINDOW)) >= 0:
            return end + 1
        gap = self._up_to_last_gap.match(body, start, start + _WINDOW)
        return gap.end() if gap else 0

    def _frame_quickly(self, text: bytes, rows_before: int, strict: bool) -> Framed | None:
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
            lines = [bytes(value).translate(None, b"\r\n" if strict else b"") + b"\n" for value in values]
            data = b"".join(lines)
        if bytes(map(_FIRST_BYTE, lines)).strip(self._opener):
            return None
        if max(map(len, lines)) > SHORT:
            for number, line in enumerate(lines, rows_before + 1):
                check_depth(line, number)
        return Framed(text if text == data else data, len(lines))


class JSONEachRow(JSONRows):
    """Objects: alone, in one array, or one after another with or without commas."""

    def __init__(self, name: str) -> None:
        super().__init__(name, b"{", b"}")

    def _frame(self, body: bytes, *, strict: bool) -> Framed:
        # One short row is the most frequent request of all.
        if len(body) <= SHORT and body[:1] == b"{":
            data = body + b"\n" if body[-1:] == b"}" else body
            if data.find(b"\n") == len(data) - 1 and data[-2:] == b"}\n":
                try:
                    _OBJECT.decode(data)
                    return Framed(data, 1)
                except (DecodeError, RecursionError):
                    pass
        return super()._frame(body, strict=strict)


class JSONCompactEachRow(JSONRows):
    """Arrays, one after another, of which the first may hold names and the second types."""

    def __init__(self, name: str, header_rows: int) -> None:
        super().__init__(name, b"[", b"]")
        self._header_rows = header_rows

    def _frame(self, body: bytes, *, strict: bool) -> Framed:
        framed = super()._frame(body, strict=strict)
        if not self._header_rows:
            return framed
        scanner = RowScanner(framed.data, self._opener)
        records = [scanner.next_row() + b"\n" for _ in range(min(self._header_rows, framed.rows))]
        return take_header(framed, records, self._header_rows, self.name)


def _strict(row: bytes, number: int, start: int) -> bytes:
    """The row on one line, if it is JSON."""
    try:
        _VALUE.decode(row)
    except DecodeError as error:
        found = re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", str(error))
        # The row is well bracketed, so msgspec runs out of input only while it reads an escape.
        cause, offset = found.groups() if found else ("incomplete \\u escape in the row", 0)
        problem = f"row {number} is not valid JSON: {cause} at byte {start + int(offset)}"
        if row.startswith((b"NaN", b"Infinity"), int(offset)):  # as Python's json.dumps writes them
            problem += '. JSON has no NaN or Infinity: write null, or "nan" and "inf" in quotes'
        raise FramingError(problem) from None
    return row.translate(None, b"\r\n")
