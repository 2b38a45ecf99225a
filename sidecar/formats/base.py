"""The one interface of all formats: frame and split."""

import re
from collections import deque
from collections.abc import Iterator
from itertools import accumulate, pairwise
from typing import NamedTuple

from sidecar.model import UserError

BOM = b"\xef\xbb\xbf"


class FramingError(UserError):
    """A body whose rows cannot be told apart, or which could spill into the body after it."""


class NotBufferable(FramingError):
    """A body that ClickHouse may well take, but that would not mean the same later or beside others."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(message)
        self.reason = reason
        """One of a few fixed words, fit for a metric's label."""


class Framed(NamedTuple):
    data: bytes
    """Whole records and nothing else. Two of these end to end are the records of both."""
    rows: int
    header: bytes = b""
    """What must stand once before the records, such as the names of CSVWithNames."""


class Format:
    """How the bodies of one ClickHouse input format are checked and taken apart.

    This base is the opaque format: a body is one piece that counts as one row and is sent alone.
    """

    merges = False
    """Whether the data of several requests may share an insert."""
    has_records = False
    """Whether `split` gives one piece a row."""
    is_binary = False
    """Whether delivery has ClickHouse take its bodies apart, to merge them or to find a bad row."""

    def __init__(self, name: str) -> None:
        self.name = name

    def frame(self, body: bytes) -> Framed:
        """Checks that `body` is whole and closes its last record. No value's bytes change."""
        return Framed(body, 1 if body else 0)

    def split(self, data: bytes) -> list[bytes]:
        """Cuts framed data into the smallest pieces that can be inserted alone. Joined, they are `data`."""
        return [data[start:end] for start, end in pairwise(accumulate(self.sizes(data), initial=0))]

    def sizes(self, data: bytes) -> Iterator[int]:
        """The length of each piece of `split`, without holding all the pieces at once."""
        yield len(data)

    def count(self, piece: bytes) -> int:
        """The rows in one piece from `split`."""
        return 1


def last_match(pattern: re.Pattern[bytes], data: bytes) -> tuple[int, re.Match[bytes]]:
    """How often `pattern` matches, which must be at least once, and the last match. No other is kept."""
    return deque(enumerate(pattern.finditer(data), 1), maxlen=1)[0]


def take_header(framed: Framed, records: list[bytes], count: int, name: str) -> Framed:
    """Moves the first `count` of `records`, with which `framed.data` begins, into the header."""
    if 0 < framed.rows < count:
        raise FramingError(f"the body ends after the names, but {name} needs a row of types too")
    header = b"".join(records[:count])
    return Framed(framed.data[len(header) :], max(framed.rows - count, 0), header)
