"""Decodes compressed bodies as they arrive, in pieces of bounded size."""

import struct
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Protocol

import brotli
import lz4.block
import lz4.frame
from clickhouse_cityhash.cityhash import CityHash128

from sidecar.model import UserError

if sys.version_info >= (3, 14):
    from compression import zstd as zstd
else:
    from backports import zstd as zstd

MAX_PIECE_BYTES = 256 * 1024
MAX_WINDOW_LOG = 25
"""A zstd frame may ask for a window of 32 MiB, which is enough for every level up to 20."""
MAX_BLOCK_BYTES = 64 * 1024 * 1024
"""The largest block of ClickHouse's own framing. An LZ4 block can only be inflated whole."""

# A member's end copies the input that is left, so a long input of tiny members would take quadratic time.
_STEP = 32 * 1024
_BLOCK_HEAD = struct.Struct("<QQBII")
_CHECKSUM_BYTES = 16
_NONE, _LZ4, _ZSTD = 0x02, 0x82, 0x90
_LZ4_BEST_RATIO = 255
# Rows repeat their near neighbours, so a hash table that fits in the CPU's first cache finds as much, sooner.
_QUICK: dict[int, int] = {
    zstd.CompressionParameter.compression_level: 1,
    zstd.CompressionParameter.hash_log: 12,
}
_SHARED = zstd.ZstdCompressor(options=_QUICK)
"""Making one costs more than compressing a few rows. Large inputs would hold its lock too long."""


class UnknownEncoding(UserError):
    """A Content-Encoding that cannot be decoded here."""


class CorruptBody(UserError):
    """A body that is not what its encoding says, or is cut short."""


class Decoder:
    """Decodes one body. This base is the identity."""

    def feed(self, data: bytes) -> Iterator[bytes]:
        """Yields what `data` adds, in pieces of 1 to MAX_PIECE_BYTES bytes, inflating only as they are taken.

        Take them all before feeding more. Raises CorruptBody.
        """
        for start in range(0, len(data), MAX_PIECE_BYTES):
            yield data[start : start + MAX_PIECE_BYTES]

    def finish(self) -> None:
        """Raises CorruptBody if the body stopped in the middle of a frame. An empty body is whole."""


def compress(data: bytes) -> bytes:
    """One zstd frame."""
    compressor = _SHARED if len(data) < _STEP else zstd.ZstdCompressor(options=_QUICK)
    return compressor.compress(data, zstd.ZstdCompressor.FLUSH_FRAME)


def decompress(frames: bytes) -> bytes:
    """For frames that we made ourselves: their size is not bounded here."""
    return zstd.decompress(frames)


def decoder(encoding: str) -> Decoder:
    """A new decoder for a Content-Encoding, or for "clickhouse", the framing of `decompress=1`."""
    match name := encoding.strip().lower():
        case "" | "identity":
            return Decoder()
        case "gzip" | "x-gzip":
            return _Concatenated(name, lambda: _Zlib(zlib.MAX_WBITS | 16))
        case "deflate":
            return _Concatenated(name, lambda: _Zlib(zlib.MAX_WBITS))
        case "zstd":
            options: dict[int, int] = {zstd.DecompressionParameter.window_log_max: MAX_WINDOW_LOG}
            return _Concatenated(name, lambda: zstd.ZstdDecompressor(options=options))
        case "lz4":
            return _Concatenated(name, lz4.frame.LZ4FrameDecompressor)
        case "br":
            return _Brotli()
        case "clickhouse":
            return _Blocks()
    raise UnknownEncoding(
        f"unknown Content-Encoding {encoding[:40]!r}: use gzip, deflate, zstd, lz4, br or none"
    )


class _Decompressor(Protocol):
    """The decompressor of one gzip member or one frame, which keeps the input that it has not used yet."""

    @property
    def eof(self) -> bool: ...
    @property
    def unused_data(self) -> bytes | None: ...
    def decompress(self, data: bytes, max_length: int) -> bytes: ...


class _Zlib:
    def __init__(self, wbits: int) -> None:
        self._stream = zlib.decompressobj(wbits)
        self.eof = False
        self.unused_data = b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        piece = self._stream.decompress(self._stream.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = self._stream.eof, self._stream.unused_data
        return piece


class _Concatenated(Decoder):
    """Any number of members or frames, end to end."""

    def __init__(self, name: str, new_member: Callable[[], _Decompressor]) -> None:
        self._name = name
        self._new_member = new_member
        self._member: _Decompressor | None = None

    def feed(self, data: bytes) -> Iterator[bytes]:
        for start in range(0, len(data), _STEP):
            yield from self._inflate(data[start : start + _STEP])

    def finish(self) -> None:
        if self._member is not None:
            raise CorruptBody(f"the {self._name} body is cut short: send it again")

    def _inflate(self, data: bytes) -> Iterator[bytes]:
        while data or self._member is not None:
            member = self._member = self._member or self._new_member()
            try:
                piece = member.decompress(data, MAX_PIECE_BYTES)
            except (zlib.error, zstd.ZstdError, RuntimeError) as error:
                raise CorruptBody(self._explain(error)) from None
            if piece:
                yield piece
            if member.eof:
                data, self._member = member.unused_data or b"", None
            elif piece:
                data = b""
            else:
                return

    def _explain(self, error: Exception) -> str:
        if "too much memory" in str(error):
            return (
                f"the zstd window is over {2**MAX_WINDOW_LOG >> 20} MiB: use a level up to 20, without --long"
            )
        return f"the body is not valid {self._name} ({error}): check its Content-Encoding"


class _Brotli(Decoder):
    """One stream. Brotli has no members, so nothing may follow its end."""

    def __init__(self) -> None:
        self._stream = brotli.Decompressor()
        self._has_begun = False

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._has_begun |= bool(data)
        while True:
            try:
                inflated = self._stream.process(data, output_buffer_limit=MAX_PIECE_BYTES)
            except brotli.error:
                raise CorruptBody("the body is not valid br: check its Content-Encoding") from None
            yield from super().feed(inflated)  # The library can pass its limit by as much again.
            if not inflated and self._stream.can_accept_more_data():
                return
            data = b""

    def finish(self) -> None:
        if self._has_begun and not self._stream.is_finished():
            raise CorruptBody("the br body is cut short: send it again")


class _Blocks(Decoder):
    """ClickHouse's blocks: a checksum, a method, the sizes packed and unpacked, and the data."""

    def __init__(self) -> None:
        self._buffer = bytearray()

    def feed(self, data: bytes) -> Iterator[bytes]:
        self._buffer += data
        while len(self._buffer) >= _BLOCK_HEAD.size:
            high, low, method, packed, size = _BLOCK_HEAD.unpack_from(self._buffer)
            end = _CHECKSUM_BYTES + packed
            if method not in (_NONE, _LZ4, _ZSTD) or end < _BLOCK_HEAD.size:
                raise CorruptBody(
                    "with decompress=1 the body must be ClickHouse's blocks of LZ4, ZSTD or NONE"
                )
            if max(packed, size) > MAX_BLOCK_BYTES:
                raise CorruptBody(
                    f"a compressed block is over {MAX_BLOCK_BYTES >> 20} MiB: send smaller ones"
                )
            if len(self._buffer) < end:
                return
            block = bytes(self._buffer[_CHECKSUM_BYTES:end])
            del self._buffer[:end]
            if CityHash128(block) != high << 64 | low:
                raise CorruptBody("a compressed block does not match its checksum: send the body again")
            for piece in self._unpack(method, block[_BLOCK_HEAD.size - _CHECKSUM_BYTES :], size):
                size -= len(piece)
                if size < 0:
                    break
                yield piece
            if size:
                raise CorruptBody("a compressed block does not have the size that it states")

    def finish(self) -> None:
        if self._buffer:
            raise CorruptBody("the last compressed block is cut short: send the body again")

    def _unpack(self, method: int, data: bytes, size: int) -> Iterator[bytes]:
        if method == _LZ4:
            try:
                data = lz4.block.decompress(data, uncompressed_size=min(size, len(data) * _LZ4_BEST_RATIO))
            except lz4.block.LZ4BlockError:
                raise CorruptBody("a compressed block is not valid LZ4") from None
        inner = decoder("zstd") if method == _ZSTD else Decoder()
        yield from inner.feed(data)
        inner.finish()
