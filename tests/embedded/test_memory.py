import pytest

from sidecar.embedded.memory import MemoryWatch, soft_limit

MiB = 2**20


def first_alarm(megabytes_at, seconds, streams=0):
    """The memory at which the watch first speaks up, in MiB."""
    watch = MemoryWatch(192 * MiB, lambda: streams)
    looks = ((step / 20, megabytes_at(step / 20)) for step in range(20 * seconds))
    return next((size for now, size in looks if watch.has_run_away(size * MiB, now)), None)


@pytest.mark.parametrize("a_second", [20, 1000])
def test_memory_that_runs_away_is_noticed_at_twice_the_soft_limit(a_second):
    assert 384 < first_alarm(lambda now: 30 + a_second * max(0, now - 60), 120) < 440


def test_memory_that_is_needed_is_left_alone():
    """As for idempotency keys, which add up slowly, or for many streams that are written to at once."""
    assert first_alarm(lambda now: 30 + 2 * now, 1000) is None
    assert first_alarm(lambda now: 80 if now < 5 else 900, 100, streams=1000) is None
    assert first_alarm(lambda now: 900, 100) is None


@pytest.mark.parametrize(("text", "size"), [("192MiB", 192 * MiB), ("2GiB", 2048 * MiB), ("5000", 5000)])
def test_the_soft_limit_is_read_as_go_reads_it(text, size):
    assert soft_limit(text) == size
