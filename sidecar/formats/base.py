"""The one interface of all formats: frame, split and join."""

from collections.abc import Iterable
from typing import NamedTuple

from sidecar.model import UserError


class FramingError(UserError):
    """A body whose rows cannot be told apart, or which could spill into the body after it."""


class Framed(NamedTuple):
    data: bytes
    """Whole records and nothing else. Two of these end to end are the records of both."""
    rows: int
    header: bytes = b""
    """What must stand once before the records, such as the names of CSVWithNames."""


class Format:
    """How the bodies of one ClickHouse input format are checked, taken apart and put together.

    This base is the opaque format: a body is one piece that counts as one row and is sent alone.
    """

    merges = False
    """Whether the data of several requests may share an insert."""
    has_records = False
    """Whether `split` gives one piece a row."""

    def __init__(self, name: str) -> None:
        self.name = name

    def frame(self, body: bytes) -> Framed:
        """Checks that `body` is whole and closes its last record. No value's bytes change."""
        return Framed(body, 1 if body else 0)

    def split(self, data: bytes) -> list[bytes]:
        """Cuts framed data into the smallest pieces that can be inserted alone; end to end they are `data`."""
        return [data]

    def count(self, piece: bytes) -> int:
        """The rows in one piece from `split`."""
        return 1

    def join(self, header: bytes, pieces: Iterable[bytes]) -> bytes:
        """The body of an insert of these pieces."""
        return header + b"".join(pieces)
