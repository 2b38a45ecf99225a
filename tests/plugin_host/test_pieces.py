"""Rows that go to plugins in pieces."""

import json
import tracemalloc

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.formats.request import frame_request
from sidecar.model import Shape
from sidecar.plugin_host.rows import RowCodec


def opened(form, data):
    name, kept, framed = frame_request(form, {}, data)
    codec = RowCodec(Shape(name, "", framed.header, tuple(kept.items())), ())
    return codec, codec.pieces(framed)


def through_a_plugin(form, data, keys, sizes):
    """It gives each row the keys that are listed for it."""
    codec, pieces = opened(form, data)
    wanted = iter(keys)
    for size in sizes:
        if pieces:
            codec.write(
                [{key: row.get(key, "new") for key in next(wanted)} for row in codec.read(pieces.take(size))]
            )
    assert not pieces
    return codec.finish()


BODIES = {
    "JSONEachRow": (b"", b'{"a": 1.50, "b": "x,\\ny"}\n'),
    "CSVWithNames": (b"a,b\n", b'1.50,"x,\ny"\n'),
    "TSVWithNames": (b"a\tb\n", b"1.50\tx\\ty\n"),
}


@settings(derandomize=True, deadline=None)
@given(
    st.sampled_from(list(BODIES)),
    st.lists(st.lists(st.sampled_from("abcd"), unique=True), min_size=1, max_size=8),
    st.lists(st.integers(0, 2500), min_size=8, max_size=8),
)
def test_pieces_store_what_the_whole_would(form, keys, sizes):
    """Also when a later piece brings a key that the earlier ones lack."""
    header, row = BODIES[form]
    data = header + row * len(keys)
    assert through_a_plugin(form, data, keys, sizes) == through_a_plugin(form, data, keys, [2**30])


@pytest.mark.parametrize(
    ("form", "data"),
    [
        ("JSONEachRow", (json.dumps({"v": [0.123456] * 768}) + "\n").encode() * 60),
        ("JSONEachRow", b'{"v":[{},{},[],[[]]]}\n' * 5000),
        ("JSONEachRow", b"{}\n" * 30_000),
        ("JSONEachRow", b'{"s":"%s"}\n' % (b"x" * 100_000) * 30 + b'{"v":[1.5,2.5]}\n' * 10_000),
        ("CSVWithNames", b"a,b,c\n" + b"10,20,30\n" * 10_000),
        ("TSVWithNames", b"a\n" + b"x\\ty\n" * 20_000),
    ],
    ids=["floats", "nested", "empty", "uneven", "csv", "tsv"],
)
def test_a_piece_takes_about_what_was_granted(form, data):
    codec, pieces = opened(form, data)
    sizes = []
    while pieces:
        piece = pieces.take(2**21)
        tracemalloc.start()
        rows = codec.read(piece)
        sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
        del rows
    assert len(sizes) > 1 and 2**21 / 8 < max(sizes) < 2**21 * 1.25
