"""Finds the rows of JSON by brackets and quotes alone, whatever stands between them."""

import re
from array import array
from itertools import accumulate

from sidecar.formats.base import FramingError, NotBufferable

MAX_DEPTH = 256
"""How deep a row may nest, itself included."""
SHORT = 2 * MAX_DEPTH
"""No row up to this length can nest too deep."""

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
    """Walks over the rows of a body. Rows that are objects may stand in one array."""

    def __init__(self, body: bytes, opener: bytes) -> None:
        self._body = body
        self._opener = opener
        self.rows = 0
        """How many have been passed."""
        self.position = _skip(_SPACE, body, 0)
        """Where the next row begins."""
        self._in_array = opener == b"{" and body.startswith(b"[", self.position)
        if self._in_array:
            self.position = _skip(_SPACE, body, self.position + 1)

    def next_row(self) -> bytes:
        """Passes one row. After the last, checks that the body ends well and returns nothing."""
        start = self.position
        if not self._body.startswith(self._opener, start):
            self._check_end()
            return b""
        end = _end_of_row(self._body, start, self.rows + 1)
        self.pass_rows(1, end)
        return self._body[start:end]

    def pass_rows(self, count: int, end: int) -> None:
        """Moves past rows that the caller has found to stop at `end`."""
        self.rows += count
        self.position = _skip(_SEPARATOR, self._body, end)

    def _check_end(self) -> None:
        body, position = self._body, self.position
        if self._in_array and position == len(body):
            raise FramingError(f"the array is not closed after row {self.rows}: the body is cut short")
        if self._in_array and body.startswith(b"]", position):
            if not _END.fullmatch(body, position + 1):
                raise FramingError(f"more follows the array that ends at byte {position}: send one a request")
        elif self._in_array or not _END.fullmatch(body, position):
            kind, found = "object" if self._opener == b"{" else "array", body[position : position + 20]
            raise FramingError(f"row {self.rows + 1} is not a JSON {kind}: byte {position} begins {found!r}")


def check_depth(text: bytes, row: int) -> None:
    """Refuses a well-bracketed row that nests too deep."""
    if len(text) > SHORT and text.count(b"{") + text.count(b"[") > MAX_DEPTH:
        steps = _STRINGS.sub(b"", text).translate(_STEPS, _NOT_BRACKETS)
        if max(accumulate(array("b", steps))) > MAX_DEPTH:
            raise _too_deep(row)


def _end_of_row(body: bytes, start: int, row: int) -> int:
    closers = [_CLOSERS[body[start : start + 1]]]
    position = start + 1
    while closers:
        position = _skip(_UP_TO_BRACKET, body, position)
        found = body[position : position + 1]
        if found in _CLOSERS:
            closers.append(_CLOSERS[found])
            if len(closers) > MAX_DEPTH:
                raise _too_deep(row)
        elif found in (b"", b'"'):
            what = f"the string at byte {position}" if found else f"a bracket from byte {start} on"
            raise FramingError(f"row {row}: {what} is never closed: the body is cut short or broken")
        elif found != (expected := closers.pop()):
            raise FramingError(
                f"row {row}: expected {expected.decode()} at byte {position}, not {found.decode()}"
            )
        position += 1
    return position


def _skip(pattern: re.Pattern[bytes], body: bytes, position: int) -> int:
    match = pattern.match(body, position)
    return match.end() if match else position


def _too_deep(row: int) -> FramingError:
    return NotBufferable(
        "depth", f"row {row} nests deeper than {MAX_DEPTH} levels: send that part as a string"
    )
