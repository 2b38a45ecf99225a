import random
import struct
import tracemalloc

import brotli
import pytest

from sidecar.formats.compression import MAX_PIECE_BYTES, CorruptBody, UnknownEncoding, decoder, zstd
from tests.fuzz import compression
from tests.fuzz.compression import CODECS, block, decode
from tests.fuzz.harness import samples


@pytest.mark.parametrize("codec", CODECS)
@pytest.mark.parametrize("step", [1000, 10**7])
def test_members_end_to_end(codec, step):
    """Members of any size decode whole, in bounded pieces, however the bytes arrive."""
    encoding, compress = CODECS[codec]
    texts = [
        b"a" * 4 * MAX_PIECE_BYTES,
        b"",
        random.Random(1).randbytes(300_000),
        b"b" * (MAX_PIECE_BYTES + 1),
        b"c",
    ]
    assert decode(encoding, b"".join(map(compress, texts)), step) == b"".join(texts)


@pytest.mark.parametrize("codec", CODECS)
def test_cut_or_followed_by_junk(codec):
    """No prefix of a stream passes for the whole, nor does a stream with junk after it."""
    encoding, compress = CODECS[codec]
    body = compress(b"some rows\n" * 9)
    assert {decode(encoding, body[:cut], 7) for cut in range(1, len(body))} == {None}
    assert decode(encoding, body + b"junk" * 9, 7) is None


@pytest.mark.parametrize("codec", ["gzip", "deflate", "zstd", "lz4", "zstd block", "br"])
def test_a_bomb_inflates_only_as_far_as_it_is_read(codec):
    """A caller that stops after the first piece has paid for little more."""
    encoding, compress = (CODECS | {"br": ("br", lambda text: brotli.compress(text, quality=4))})[codec]
    body = compress(bytes(32 * 2**20))
    tracemalloc.start()
    try:
        assert next(decoder(encoding).feed(body))
        assert tracemalloc.get_traced_memory()[1] < 2**20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("step", [1000, 10**7])
def test_brotli(step):
    """It decodes whole, in bounded pieces. A stream that is cut, or has junk after it, does not pass."""
    text = b"a" * 9 * MAX_PIECE_BYTES + random.Random(1).randbytes(300_000)
    assert decode("br", brotli.compress(text, quality=1), step) == text
    assert decode("br", b"", step) == b""
    body = brotli.compress(b"some rows\n" * 9)
    assert {decode("br", body[:cut], step) for cut in range(1, len(body))} == {None}
    assert decode("br", body + b"junk", step) is decode("br", body + b"junk", len(body)) is None


def test_zstd_window_is_bounded():
    """A few bytes cannot reserve a huge window."""
    stream = zstd.ZstdCompressor(options={zstd.CompressionParameter.window_log: 26})
    with pytest.raises(CorruptBody, match="window is over 32 MiB"):
        list(decoder("zstd").feed(stream.compress(b"a") + stream.flush()))


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (block(0x02, b"abc", 3)[:-1] + b"x", "checksum"),
        (block(0x02, b"abc", 2), "size that it states"),
        (block(0x02, b"abc", 4), "size that it states"),
        (block(0x82, b"\xff\xff", 9), "not valid LZ4"),
        (block(0x91, b"abc", 3), "LZ4, ZSTD or NONE"),
        (struct.pack("<16xBII", 0x82, 2**31, 1), "over 64 MiB"),
    ],
)
def test_bad_blocks(body, message):
    """Each field of ClickHouse's framing is checked."""
    with pytest.raises(CorruptBody, match=message):
        list(decoder("clickhouse").feed(body))


@pytest.mark.parametrize(
    "written",
    [
        "469b54285c2bb82bbcecdbd41effffee82170000001c0000005e1b726f77200400507720726f77",
        "ad5cc9b599113cf00d42db8aa91e73a7901d0000001c00000028b52ffd201c5d0000281b726f77200100d74e0b",
    ],
)
def test_blocks_that_clickhouse_wrote(written):
    """These are the files of a TinyLog column, with CODEC(LZ4) and CODEC(ZSTD), checksums and all."""
    assert decode("clickhouse", bytes.fromhex(written), 5) == b"\x1brow row row row row row row"


def test_names():
    """Letter case does not matter, nothing means identity, and an unknown name is told the known ones."""
    assert (
        decode(" GZip", CODECS["gzip"][1](b"a"), 9)
        == decode("", b"a", 9)
        == decode("identity", b"a", 9)
        == b"a"
    )
    with pytest.raises(UnknownEncoding, match="'xz': use gzip"):
        decoder("xz")


def test_invariants():
    """Damaged streams give the same answer in any steps, and no error but CorruptBody."""
    for data in samples(4, 1000):
        compression.check(data)
