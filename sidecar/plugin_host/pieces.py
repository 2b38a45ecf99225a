"""Cuts a request's rows into pieces by what they will take as Python objects. Pure."""

import re
from collections.abc import Iterator

from sidecar.formats.base import Format
from sidecar.formats.delimited import CSV, TSV
from sidecar.plugin import RowsRefused

MAX_VALUES = 500_000
"""Of one row, at any depth. A row cannot be divided."""
_VALUE_BYTES = 200
"""What a value takes beside its text, at most: a Decimal that keeps its digits, with its place in a dict."""
_TEXT_COPIES = 3
"""The piece, its strings, and the text that they are written back as."""
_JSON_MARKS = (b",", b"{", b"[", b"\n")
_JSON_STRING = re.compile(rb'(?s)"(?:[^"\\]++|\\.)*+"')
_CSV_STRING = re.compile(rb'"[^"]*+"')


class RowPieces:
    """The rows of a request that plugins have not seen yet."""

    def __init__(self, form: Format, data: bytes) -> None:
        self._format = form
        self._data = data
        self._marks: tuple[bytes, ...] = _JSON_MARKS
        if isinstance(form, CSV):
            self._marks = (form.delimiter.encode(), b"\n", b"\n")  # a row has a dict, and one cell more
        elif isinstance(form, TSV):
            self._marks = (b"\t", b"\n", b"\n")
        self._start = 0
        self._rows: Iterator[tuple[int, int]] | None = None
        self._next: tuple[int, int] | None = None
        self.size = self._estimate(0, len(data))
        """About what all the rows will take. Marks within strings make it too high."""

    def __bool__(self) -> bool:
        return self._start < len(self._data)

    def next_row_size(self) -> int:
        """Raises `RowsRefused` if that row is too large to be shown."""
        if self._rows is None:
            self._rows = self._measure_rows()
            self._next = next(self._rows, None)
        return self._next[1] if self._next else 0

    def take(self, size: int) -> bytes:
        """The next rows that fit in `size`, and at least one. Raises as `next_row_size` does."""
        start, end = self._start, len(self._data)
        if start or self.size > size:
            left = max(size, self.next_row_size())
            assert self._rows
            while self._next and self._next[1] <= left:
                end, left = self._next[0], left - self._next[1]
                self._next = next(self._rows, None)
        self._start = end
        return self._data[start:end]

    def _measure_rows(self) -> Iterator[tuple[int, int]]:
        """Where each row ends, and what it will take."""
        start = 0
        for length in self._format.sizes(self._data):
            end = start + length
            size = self._estimate(start, end)
            if size > MAX_VALUES * _VALUE_BYTES // 100:
                size = self._measure_large_row(self._data[start:end])
            yield end, size
            start = end

    def _estimate(self, start: int, end: int) -> int:
        values = sum(self._data.count(mark, start, end) for mark in self._marks)
        return _VALUE_BYTES * values + _TEXT_COPIES * (end - start)

    def _measure_large_row(self, row: bytes) -> int:
        """Leaves out the marks within strings, so that a long text is not taken for many values."""
        string = _CSV_STRING if isinstance(self._format, CSV) else _JSON_STRING
        values = sum(map(row.count, self._marks))
        if not isinstance(self._format, TSV):
            for found in string.finditer(row):
                values -= sum(row.count(mark, *found.span()) for mark in self._marks)
        if values > MAX_VALUES:
            raise RowsRefused(f"one row has over {MAX_VALUES:,} values: send its arrays as several rows")
        return _VALUE_BYTES * values + _TEXT_COPIES * len(row)
