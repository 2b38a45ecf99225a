"""When to try again."""

import pytest

from sidecar.backoff import costly_delay, delay
from sidecar.settings.types import BackoffSettings


@pytest.mark.parametrize(("attempts", "window"), [(1, 1), (2, 2), (5, 16), (6, 30), (10**6, 30)])
def test_delays_double_up_to_the_maximum(attempts, window):
    """Each is somewhere in the later half of its window."""
    delays = {delay(BackoffSettings(), attempts) for _ in range(20)}
    assert len(delays) > 1 and window / 2 <= min(delays) and max(delays) <= window


def test_costly_delays_reach_an_hour():
    """So a failing view repeats a batch at most once an hour."""
    delays = [costly_delay(BackoffSettings(), attempts) for attempts in (1, 2, 3, 4, 5, 10**6)]
    assert delays == [30, 120, 480, 1920, 3600, 3600]
