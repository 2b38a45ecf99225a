"""Fuzzes the decoders with sound streams that are then cut, changed or fed in odd steps."""

import gzip
import struct
import zlib

import lz4.block
import lz4.frame
from clickhouse_cityhash.cityhash import CityHash128

from sidecar.formats.compression import MAX_PIECE_BYTES, CorruptBody, decoder, zstd
from tests.fuzz.harness import fuzz


def block(method, packed, size):
    rest = struct.pack("<BII", method, len(packed) + 9, size) + packed
    return struct.pack("<QQ", *divmod(CityHash128(rest), 2**64)) + rest


CODECS = {
    "gzip": ("gzip", lambda text: gzip.compress(text, 1, mtime=0)),
    "deflate": ("deflate", lambda text: zlib.compress(text, 1)),
    "zstd": ("zstd", zstd.compress),
    "lz4": ("lz4", lz4.frame.compress),
    "none block": ("clickhouse", lambda text: block(0x02, text, len(text))),
    "lz4 block": (
        "clickhouse",
        lambda text: block(0x82, lz4.block.compress(text, store_size=False), len(text)),
    ),
    "zstd block": ("clickhouse", lambda text: block(0x90, zstd.compress(text), len(text))),
}


def decode(encoding, body, step):
    """The decoded body, or None if it is corrupt."""
    stream, pieces = decoder(encoding), []
    try:
        for start in range(0, len(body), step):
            pieces += stream.feed(body[start : start + step])
        stream.finish()
    except CorruptBody:
        return None
    assert all(type(piece) is bytes and 0 < len(piece) <= MAX_PIECE_BYTES for piece in pieces)
    return b"".join(pieces)


def check(data):
    if len(data) < 4:
        return
    encoding, compress = list(CODECS.values())[data[0] % len(CODECS)]
    step, text = data[1] + 1, data[4:]
    member = compress(text)
    place = data[2] % len(member)
    assert decode(encoding, member * 2, step) == text * 2
    assert decode(encoding, member + member[:place], step) == (None if place else text)
    changed = member[:place] + data[3:4] + member[place + 1 :]
    for body in changed, member[:place] + text, block(member[16 % len(member)], text, data[3]):
        assert decode(encoding, body, step) == decode(encoding, body, len(body) + 1)


if __name__ == "__main__":
    fuzz(check)
