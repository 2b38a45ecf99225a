"""A chunk, and how it is laid out in messages. This is a stored format: see docs/storage.md."""

import struct
import zlib
from collections.abc import Sequence
from typing import NamedTuple

import msgspec
from msgspec import Struct

from sidecar.formats.compression import compress, decompress
from sidecar.jetstream.errors import UnknownFormat
from sidecar.model import Pairs, RowSender, Shape

VERSION = 1

_PART = struct.Struct(">BHH")  # version, index, count
_HEAD = struct.Struct(">?II")  # whether the header is compressed, its length, the frame's length
_OVERHEAD = 130  # the least that JetStream adds to one of our messages
_PACK_FROM = 1024


class Cause(Struct, frozen=True, array_like=True):
    reason: str
    code: int
    error: str


class Entry(Struct, array_like=True, gc=False):
    """One dead letter, whose bytes are the next `size` of its chunk's."""

    id: str
    size: int
    rows: int
    received_at: float
    origin: str
    cause: int = 0
    sender: RowSender = RowSender()


class Request(Struct, array_like=True, omit_defaults=True, gc=False):
    """One request, whose rows are the next `size` bytes of its chunk's."""

    size: int
    key: bytes = b""
    """The fingerprint of its idempotency key and its body."""
    digest: bytes = b""
    """Of its content, if a request that repeats that may have to be dropped."""
    deduplication: Pairs = ()
    """Its own settings on whether ClickHouse would drop such a repeat."""


class Header(Struct, omit_defaults=True, kw_only=True):
    shape: Shape
    rows: int
    size: int
    """Of the rows before compression."""
    at: float
    """When the rows came in; for dead letters, when they failed."""
    origin: str = ""
    alone: bool = False
    """It is inserted in a statement of its own."""
    key: str = ""
    """In place of `requests`, from releases up to 0.2.0: the fingerprint of its one request, in hex."""
    awaited: bool = False
    """A client is waiting to hear what became of it."""
    rejected: bool = False
    """Intake found these rows invalid; delivery makes dead letters of them."""
    replay: tuple[int, int] | None = None
    """Rises with each replayed chunk, so that delivery can skip one that was staged twice."""
    doubt: str = ""
    entries: list[Entry] = []
    causes: list[Cause] = []
    ordinal: int = 0
    """In a dead-letter lane: how many rows that lane took before these."""
    renames: Pairs = ()
    """For replayed rows: the columns that the operator has renamed, or with an empty name dropped."""
    job: str = ""
    """For replayed rows: the id of their replay."""
    senders: list[tuple[int, RowSender]] = []
    """Who sent the rows, in order, each with the number of bytes of its run."""
    requests: list[Request] = []
    """In order. It is empty if delivery has no need to tell them apart."""

    @property
    def all_requests(self) -> list[Request]:
        """A chunk that lists none counts as one."""
        return self.requests or [Request(self.size, bytes.fromhex(self.key))]


class Chunk(NamedTuple):
    header: Header
    frame: bytes
    """The rows, as zstd frames end to end."""

    def data(self) -> bytes:
        return decompress(self.frame)


class Stored(NamedTuple):
    """A chunk as read back. The chunks of one write share its messages, and so all but `number`."""

    first: int
    last: int
    number: int
    """Its place in the write, from 0."""
    chunk: Chunk
    mark: int
    """A checksum of the last message, by which a reused sequence is noticed."""
    stored_bytes: int
    """About what the write counts against its stream's limit; given for its first chunk only."""


_encoder = msgspec.msgpack.Encoder()
_decoder = msgspec.msgpack.Decoder(Header)


def encode(chunks: Sequence[Chunk], limit: int) -> list[bytes]:
    """One write as messages of at most `limit` bytes. It is cut anywhere, so any format and row size fits.

    Only the first is short: see `JetStream.publish`.
    """
    fields: list[bytes] = []
    for chunk in chunks:
        header = _encoder.encode(chunk.header)
        if packed := len(header) > _PACK_FROM:
            header = compress(header)
        fields += (_HEAD.pack(packed, len(header), len(chunk.frame)), header, chunk.frame)
    whole = memoryview(b"".join(fields))
    step = limit - _PART.size
    ends = range(len(whole), 0, -step)[::-1]
    return [_PART.pack(VERSION, i, len(ends)) + whole[max(0, end - step) : end] for i, end in enumerate(ends)]


class Assembler:
    """Puts messages together again, in the order in which they were stored.

    A write that lacks a message is passed over. It is the remains of a write that was never acknowledged
    (a full disk can tear even an atomic batch), or of dead letters that were being deleted.
    """

    def __init__(self) -> None:
        self._parts: list[memoryview] = []
        self._last = 0

    def add(self, seq: int, message: bytes) -> list[Stored]:
        """The chunks of the write that this message completes, if it does."""
        if len(message) < _PART.size or message[0] != VERSION:
            raise UnknownFormat(f"message {seq} of this lane", message[0] if message else None)
        _, index, count = _PART.unpack_from(message)
        if index != len(self._parts) or seq != self._last + 1:
            self._parts = []
        if index != len(self._parts):
            return []
        self._parts.append(memoryview(message)[_PART.size :])
        self._last = seq
        if index + 1 < count:
            return []
        rest = self._parts[0] if count == 1 else memoryview(b"".join(self._parts))
        self._parts = []
        found: list[Stored] = []
        mark, size = zlib.crc32(message), len(rest) + count * _OVERHEAD
        while rest:
            packed, header_size, frame_size = _HEAD.unpack_from(rest)
            middle = _HEAD.size + header_size
            header, frame = bytes(rest[_HEAD.size : middle]), bytes(rest[middle : middle + frame_size])
            chunk = Chunk(_decoder.decode(decompress(header) if packed else header), frame)
            found.append(Stored(seq - index, seq, len(found), chunk, mark, 0 if found else size))
            rest = rest[middle + frame_size :]
        return found
