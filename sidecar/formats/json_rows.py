"""JSONEachRow and JSONCompactEachRow. Rows are checked by msgspec, but never decoded."""

import re
from collections.abc import Sequence
from io import BytesIO

from msgspec import DecodeError, Raw, Struct
from msgspec.json import Decoder

from sidecar.formats.base import BOM, Format, Framed, FramingError, take_header
from sidecar.formats.brackets import MAX_DEPTH, check_depth, find_rows

_SHORT = 2 * MAX_DEPTH
"""No row up to this length can nest too deep."""


class _AnyObject(Struct, gc=False):
    pass


_OBJECT = Decoder(_AnyObject)
_VALUE = Decoder(Raw)
_ARRAY = Decoder(list[Raw])
_ARRAY_START = re.compile(rb"\s*+\[")


class JSONRows(Format):
    """Rows of JSON, each followed by a newline."""

    merges = True
    has_records = True
    opener: bytes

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
        rows: Sequence[Raw | bytes]
        try:
            rows = _VALUE.decode_lines(data)
        except DecodeError:
            rows = [data[start:end] for start, end in find_rows(data, self.opener)]
        return [bytes(row) + b"\n" for row in rows]

    def _frame(self, body: bytes, *, strict: bool) -> Framed:
        if body.startswith(BOM):
            body = b"   " + body[3:]  # Blanked, not cut, so that errors count bytes as the sender does.
        try:
            if framed := self._frame_lines(body, self._decode(body)):
                return framed
        except (DecodeError, RecursionError):
            pass
        rows = []
        for number, (start, end) in enumerate(find_rows(body, self.opener), 1):
            row = body[start:end]
            if len(row) > _SHORT:
                check_depth(row, number)
            rows.append(_strict(row, number, start) if strict else row)
        return Framed(b"\n".join([*rows, b""]), len(rows))

    def _decode(self, body: bytes) -> list[Raw]:
        """The values in a body that is laid out in one of the usual ways."""
        if self.opener == b"{" and _ARRAY_START.match(body):
            return _ARRAY.decode(body)
        try:
            return _VALUE.decode_lines(body)
        except DecodeError:
            return _ARRAY.decode(b"[%s]" % body)

    def _frame_lines(self, body: bytes, values: list[Raw]) -> Framed | None:
        """The fast path, with no Python a row. None unless each value is a row and fits on one line."""
        data = b"\n".join([*values, b""])
        lines = BytesIO(data).readlines()
        # If the least and the greatest line begin with the bracket, they all do.
        if not lines or len(lines) != len(values) or not min(lines)[:1] == max(lines)[:1] == self.opener:
            return None
        if max(map(len, lines)) > _SHORT:
            for number, line in enumerate(lines, 1):
                check_depth(line, number)
        return Framed(body if body == data else data, len(lines))


class JSONEachRow(JSONRows):
    """Objects: alone, in one array, or one after another with or without commas."""

    opener = b"{"

    def _frame(self, body: bytes, *, strict: bool) -> Framed:
        # One short row is the most frequent request of all.
        if len(body) <= _SHORT and body[:1] == b"{":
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

    opener = b"["

    def __init__(self, name: str, header_rows: int) -> None:
        super().__init__(name)
        self._header_rows = header_rows

    def _frame(self, body: bytes, *, strict: bool) -> Framed:
        framed = super()._frame(body, strict=strict)
        if not self._header_rows:
            return framed
        spans = zip(range(self._header_rows), find_rows(framed.data, self.opener), strict=False)
        records = [framed.data[start : end + 1] for _, (start, end) in spans]
        return take_header(framed, records, self._header_rows, self.name)


def _strict(row: bytes, number: int, start: int) -> bytes:
    """The row on one line, if it is JSON."""
    try:
        _VALUE.decode(row)
    except DecodeError as error:
        found = re.fullmatch(r"JSON is malformed: (.*) \(byte (\d+)\)", str(error))
        # The row is well bracketed, so msgspec runs out of input only while it reads an escape.
        cause, offset = found.groups() if found else ("incomplete \\u escape in the row", 0)
        raise FramingError(f"row {number} is not valid JSON: {cause} at byte {start + int(offset)}") from None
    return row.translate(None, b"\r\n")
