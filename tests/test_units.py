import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.units import Duration, Secret, Size


def test_sizes_and_durations():
    """They read as people write them."""
    assert [Size.parse(v) for v in ("64MiB", "64 mb", " 1.5GiB", 512, "512")] == [
        2**26,
        64e6,
        3 << 29,
        512,
        512,
    ]
    assert [Duration.parse(v) for v in ("200ms", "15m", "1h30m", "1h 30m", "0.5s")] == [
        0.2,
        900,
        5400,
        5400,
        0.5,
    ]


@pytest.mark.parametrize(
    ("kind", "values"),
    [
        (Size, ["", "64M", "-1", "1,5GiB", "MiB", 1.5, True, "1e3"]),
        (Duration, ["", 30, "30", "-1s", "1w", "1s1", "s"]),
    ],
)
def test_what_is_unclear_is_refused(kind, values):
    """The error shows how to write it."""
    for value in values:
        with pytest.raises(ValueError, match="write it like"):
            kind.parse(value)


@settings(derandomize=True, deadline=None)
@given(st.integers(0, 2**50), st.integers(1, 10**10))
def test_what_is_printed_can_be_written_back(size, milliseconds):
    """To within its rounding, so that a value in a message works in the settings."""
    assert Size.parse(f"{Size(size)}") == pytest.approx(size, rel=0.05)
    assert Duration.parse(f"{Duration(milliseconds / 1000)}") == pytest.approx(milliseconds / 1000, rel=0.05)


def test_a_secret_prints_as_stars():
    """However it is formatted, and also when it is refused."""
    secret = Secret.parse("hush")
    assert f"{secret} {secret!r} {[secret]}" == "*** *** [***]"
    with pytest.raises(ValueError, match=r"^a secret must be a string: put it in quotes$"):
        Secret.parse(12345)
