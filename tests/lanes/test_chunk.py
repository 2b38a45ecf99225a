import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.jetstream.errors import UnknownFormat
from sidecar.lanes.chunk import Assembler, Chunk, Header, encode
from sidecar.model import Shape

shapes = st.builds(Shape, columns=st.text(max_size=8) | st.just("(a long list)" * 100), header=st.binary())
headers = st.builds(Header, shape=shapes, rows=st.integers(0, 2**40), size=st.just(1), at=st.floats(0, 2e9))
writes = st.lists(st.builds(Chunk, headers, st.binary(max_size=200)), min_size=1, max_size=3)
limits = st.integers(6, 400)
seeded = settings(derandomize=True, deadline=None, max_examples=40)


def assemble(numbered):
    assembler = Assembler()
    return [stored for seq, message in numbered for stored in assembler.add(seq, message)]


@seeded
@given(writes, limits)
def test_round_trip(chunks, limit):
    """A write reads back as it was, wherever it was cut, and no message is over the limit or the last."""
    messages = encode(chunks, limit)
    found = assemble(enumerate(messages, 7))
    assert max(map(len, messages)) == len(messages[-1]) <= limit
    assert [stored.chunk for stored in found] == chunks
    assert [stored[:3] for stored in found] == [(7, 6 + len(messages), n) for n in range(len(chunks))]


@seeded
@given(
    st.lists(st.tuples(writes, limits, st.sampled_from(["whole", "torn", "holed"])), max_size=5), st.data()
)
def test_only_whole_writes_are_read(history, data):
    """A write that was torn, or has lost a message, yields nothing and spoils none of its neighbours."""
    numbered, whole, seq = [], [], 1
    for chunks, limit, fate in history:
        messages = list(enumerate(encode(chunks, limit), seq))
        cut = data.draw(st.integers(0, len(messages) - 1))
        seq += cut if fate == "torn" else len(messages)
        numbered += {
            "whole": messages,
            "torn": messages[:cut],
            "holed": messages[:cut] + messages[cut + 1 :],
        }[fate]
        whole += chunks if fate == "whole" else []
    assert [stored.chunk for stored in assemble(numbered)] == whole


def test_halves_of_two_writes_make_no_chunk():
    """The start of one write and the end of another are not joined across a gap."""
    one, other = (
        encode([Chunk(Header(shape=Shape(), rows=1, size=1, at=0), b * 90)], 100) for b in (b"a", b"b")
    )
    assert len(one) == len(other) == 2
    assert assemble([(1, one[0]), (4, other[1])]) == []


@pytest.mark.parametrize("message", [b"", b"\x01", b"\x02\0\0\0\x01rest"])
def test_another_version_is_not_guessed_at(message):
    """What this release cannot read stops the lane, and is never passed over."""
    with pytest.raises(UnknownFormat, match="Nothing is lost"):
        Assembler().add(1, message)
