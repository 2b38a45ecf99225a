"""Finds the rows of JSON by brackets and quotes alone, whatever stands between them."""

import re
from array import array
from collections.abc import Callable
from itertools import accumulate

from sidecar.formats.base import FramingError, NotBufferable

MAX_DEPTH = 256
"""How deep a row may nest, itself included."""
SHORT = 2 * MAX_DEPTH
"""No row up to this length can nest too deep."""
MAX_STREAMED_ROW = 64 * 2**20
_MAX_OPEN_BRACKETS = 10_000
"""Beyond this depth the end of a row is not even looked for, since each bracket costs a step."""
_BLOCK = 2**18

_STRING = rb'"(?:[^"\\]++|\\.)*+"'
_FLAT = rb'[^"{}\[\]]++|' + _STRING


def _balanced(depth: int) -> bytes:
    inside = rb"(?:%s)*+" % (_FLAT + b"|" + _balanced(depth - 1) if depth > 1 else _FLAT)
    return rb"\{%s\}|\[%s\]" % (inside, inside)


# The first levels of nesting are left to the regex, so that most rows take one step of the loop.
_UP_TO_BRACKET = re.compile(rb"(?s)(?:%s|%s)*+" % (_FLAT, _balanced(3)))
_STRINGS = re.compile(rb"(?s)" + _STRING)
_SPACE = re.compile(rb"\s*+")
_SEPARATOR = re.compile(rb"\s*+,?+\s*+")
_END = re.compile(rb"\s*+;?+\s*+")
_CLOSERS = {b"{": b"}", b"[": b"]"}
_STEPS = bytes.maketrans(b"{[}]", b"\x01\x01\xff\xff")
_NOT_BRACKETS = bytes(set(range(256)) - set(b"{[}]"))


class RowScanner:
    """Walks over the rows of a body. Rows that are objects may stand in one array.

    With `read`, `body` is only the start of a file. The rest is read as needed and forgotten once passed,
    and several arrays may follow each other.
    """

    def __init__(self, body: bytes, opener: bytes, read: Callable[[int], bytes] | None = None) -> None:
        self._body = body
        self._opener = opener
        self._read = read
        self._bytes_dropped = self._lines_dropped = 0
        self.rows = 0
        """How many have been passed."""
        self.position = 0
        """Where the next row begins."""
        self._enter_array()

    def next_row(self) -> bytes:
        """Passes one row. After the last, checks that the body ends well and returns nothing."""
        if self._read and self.position > _BLOCK:
            self._bytes_dropped += self.position
            self._lines_dropped += self._body.count(b"\n", 0, self.position)
            self._body, self.position = self._body[self.position :], 0
        while not self._body.startswith(self._opener, self.position):
            if self._is_at_end():
                return b""
        start, end = self.position, self._end_of_row()
        self.pass_rows(1, end)
        return self._body[start:end]

    def pass_rows(self, count: int, end: int) -> None:
        """Moves past rows that the caller has found to stop at `end`."""
        self.rows += count
        self.position = self._skip(_SEPARATOR, end)

    def _enter_array(self) -> bool:
        self.position = self._skip(_SPACE, self.position)
        self._in_array = self._opener == b"{" and self._body.startswith(b"[", self.position)
        if self._in_array:
            self.position = self._skip(_SPACE, self.position + 1)
        return self._in_array

    def _is_at_end(self) -> bool:
        """Called where no row begins. False if a file goes on after an array or with one."""
        closed = self._in_array and self._body.startswith(b"]", self.position)
        if closed:
            self._in_array = False
            self.pass_rows(0, self.position + 1)
        if self._in_array:
            if self.position == len(self._body):
                raise self._fault(f"the array is not closed after row {self.rows}: the body is cut short")
        elif self._skip(_END, self.position) == len(self._body):
            return True
        elif self._read and (self._enter_array() or closed):
            return False
        elif closed:
            raise self._fault("more follows the array that ends here: send one a request")
        kind, found = "object" if self._opener == b"{" else "array", self._body[self.position :][:20]
        at = self._bytes_dropped + self.position
        raise self._fault(f"row {self.rows + 1} is not a JSON {kind}: byte {at} begins {found!r}")

    def _end_of_row(self) -> int:
        row, position, closers = self.rows + 1, self.position + 1, [_CLOSERS[self._opener]]
        while closers:
            position = self._skip(_UP_TO_BRACKET, position)
            found, at = self._body[position : position + 1], self._bytes_dropped + position
            if found in _CLOSERS:
                closers.append(_CLOSERS[found])
                if len(closers) > _MAX_OPEN_BRACKETS:
                    raise too_deep(row)
            elif found == b'"' and self._read_more():
                continue
            elif found in (b"", b'"'):
                start = self._bytes_dropped + self.position
                what = f"the string at byte {at}" if found else f"a bracket from byte {start} on"
                raise self._fault(f"row {row}: {what} is never closed: the body is cut short or broken")
            elif found != (expected := closers.pop()):
                raise self._fault(
                    f"row {row}: expected {expected.decode()} at byte {at}, not {found.decode()}"
                )
            position += 1
        return position

    def _skip(self, pattern: re.Pattern[bytes], position: int) -> int:
        while True:
            match = pattern.match(self._body, position)
            assert match, "each pattern matches an empty string"
            if match.end() < len(self._body) or not self._read_more():
                return match.end()

    def _read_more(self) -> bool:
        if not self._read:
            return False
        if (held := len(self._body) - self.position) > MAX_STREAMED_ROW:
            raise self._fault(f"row {self.rows + 1} is never closed, or is over {MAX_STREAMED_ROW >> 20} MiB")
        more = self._read(max(_BLOCK, held))
        self._body += more
        return bool(more)

    def _fault(self, problem: str) -> FramingError:
        """Names the line on which the row at fault begins."""
        line = self._lines_dropped + self._body.count(b"\n", 0, self.position) + 1
        return FramingError(f"line {line}: {problem}")


def is_too_deep(row: bytes, limit: int = MAX_DEPTH) -> bool:
    """Whether well-bracketed JSON nests deeper than the limit."""
    if len(row) <= 2 * limit or row.count(b"{") + row.count(b"[") <= limit:
        return False
    steps = _STRINGS.sub(b"", row).translate(_STEPS, _NOT_BRACKETS)
    return max(accumulate(array("b", steps))) > limit


def too_deep(row: int) -> FramingError:
    return NotBufferable(
        "depth", f"row {row} nests deeper than {MAX_DEPTH} levels: send that part as a string"
    )
