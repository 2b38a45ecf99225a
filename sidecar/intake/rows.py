"""A request's rows, in the forms that they take on their way to a lane."""

from array import array
from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from sidecar.formats.compression import compress
from sidecar.intake.claims import Claims
from sidecar.lanes.chunk import Cause, Entry, Request
from sidecar.model import LaneKey, Pairs, Reason, RowSender, Shape
from sidecar.schema.checker import Reject
from sidecar.schema.options import Options

MAX_ERRORS = 100
"""How many invalid rows a reply names."""
_FRAME_BYTES = 4 << 20
_ENTRY_BYTES = 128


class Upload(Protocol):
    """The request that has brought some rows, with its share of `server.intake_memory`."""

    @property
    def headers(self) -> Mapping[str, str]: ...

    def assign(self, table: LaneKey) -> None:
        """Counts its memory as this table's, or refuses the request."""

    def reserve(self, size: int) -> None:
        """Grows its share to `size`, or refuses the request."""

    def release(self) -> None: ...

    def exact_body(self) -> bytes:
        """The whole body as it was sent, so still compressed if it has a Content-Encoding."""


class Document(Struct, frozen=True, gc=False):
    """A body of /v1/ingest, not yet read or checked."""

    data: bytes
    content_type: str
    options: Options
    claims: Claims | None = None


class Spool:
    """Collects bytes, and compresses them every few MiB so that a large request is not held twice."""

    def __init__(self) -> None:
        self.size = self.held = 0
        self._frames: list[bytes] = []
        self._plain = bytearray()

    def write(self, data: bytes) -> None:
        self._plain += data
        self.size += len(data)
        if len(self._plain) >= _FRAME_BYTES:
            self._frames.append(compress(bytes(self._plain)))
            self._plain.clear()
        self.held = len(self._plain) + sum(map(len, self._frames))

    def rows(self, shape: Shape, count: int) -> "Rows":
        if not self._frames:
            return Rows(shape, bytes(self._plain), count, self.size)
        data = b"".join([*self._frames, compress(bytes(self._plain))])
        return Rows(shape, data, count, self.size, compressed=True)


class RejectSpool:
    """Collects a request's invalid rows. Past the first hundred, it keeps only what a dead letter needs."""

    def __init__(self) -> None:
        self.first: list[Reject] = []
        self.indexes = array("Q")
        self.entries: list[Entry] = []
        self.errors: dict[str, int] = {}
        """Each distinct error, with the number by which entries refer to it."""
        self.records = Spool()
        self.overhead = 0
        """About how many bytes this holds beside the records."""

    def add(self, rejects: list[Reject]) -> None:
        self.first += rejects[: MAX_ERRORS - len(self.first)]
        self.records.write(b"".join(reject.record for reject in rejects))
        for reject in rejects:
            if reject.error not in self.errors:
                self.errors[reject.error] = len(self.errors)
                self.overhead += _ENTRY_BYTES + len(reject.error)
            self.indexes.append(reject.index)
            self.entries.append(Entry("", len(reject.record), 1, 0, "", self.errors[reject.error]))
        self.overhead += _ENTRY_BYTES * len(rejects)

    def finish(self, shape: Shape) -> "Invalid":
        causes = [Cause(Reason.INVALID, 0, error) for error in self.errors]
        return Invalid(
            self.records.rows(shape, len(self.entries)), self.entries, causes, self.first, self.indexes
        )


class Rows(Struct, gc=False):
    """Framed rows of one shape, ready to be stored."""

    shape: Shape
    data: bytes
    count: int
    size: int
    """Of the rows before compression."""
    merges: bool = True
    """Whether they may share an insert with other requests' rows."""
    compressed: bool = False
    """Whether `data` is zstd frames already."""
    invalid: "Invalid | None" = None
    """The request's other rows, which failed the check."""
    truncated: frozenset[str] = frozenset()
    """The columns in which a time lost digits of its second."""
    senders: list[tuple[int, RowSender]] = []
    """The requests that brought them, each with its share of `size`."""
    requests: list[Request] = []
    """Empty unless delivery must be able to tell them apart."""
    deduplication: Pairs | None = None
    """Set for an insert on `/`, with its own settings on whether ClickHouse would drop a repeat of it."""


class Invalid(Struct, frozen=True):
    """Invalid rows as they are stored. Their shape holds the options under which a replay checks them."""

    rows: Rows
    entries: list[Entry]
    causes: list[Cause]
    first: list[Reject]
    indexes: Sequence[int]
    """Their places in the body, from 0."""
