"""Finds the rows of JSON by brackets and quotes alone, whatever stands between them."""

import re
from array import array
from collections.abc import Iterator
from itertools import accumulate

from sidecar.formats.base import FramingError

MAX_DEPTH = 256
"""How deep a row may nest, itself included."""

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


def find_rows(body: bytes, opener: bytes) -> Iterator[tuple[int, int]]:
    """The start and end of each row. Rows that are objects may stand in one array."""
    position = _skip(_SPACE, body, 0)
    in_array = opener == b"{" and body.startswith(b"[", position)
    if in_array:
        position = _skip(_SPACE, body, position + 1)
    row = 1
    while body.startswith(opener, position):
        end = _end_of_row(body, position, row)
        yield position, end
        position, row = _skip(_SEPARATOR, body, end), row + 1
    if in_array and position == len(body):
        raise FramingError(f"the array is not closed after row {row - 1}: the body seems to be cut short")
    if in_array and body.startswith(b"]", position):
        if not _END.fullmatch(body, position + 1):
            raise FramingError(
                f"more follows the array that ends at byte {position}: send one array a request"
            )
    elif in_array or not _END.fullmatch(body, position):
        kind = "object" if opener == b"{" else "array"
        raise FramingError(
            f"row {row} is not a JSON {kind}: at byte {position} it begins {body[position : position + 20]!r}"
        )


def check_depth(text: bytes, row: int) -> None:
    """Refuses a well-bracketed row that nests too deep."""
    if text.count(b"{") + text.count(b"[") > MAX_DEPTH:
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
    return FramingError(
        f"row {row} nests deeper than {MAX_DEPTH} levels: flatten it, or send that part as a string"
    )
