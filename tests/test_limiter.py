import asyncio
import contextlib

from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.limiter import MemoryLimiter


@settings(derandomize=True, deadline=None)
@given(st.lists(st.tuples(st.sampled_from("abc"), st.integers(0, 700), st.booleans()), max_size=30))
def test_the_count_is_exact_and_never_reaches_the_total(steps):
    """Whatever is taken and given back, and no holder has over two thirds."""
    allowance, held = MemoryLimiter(900), []
    for holder, size, gives_back in steps:
        if allowance.take(holder, size):
            held.append((holder, size))
        if gives_back and held:
            allowance.give_back(*held.pop(0))
        assert allowance.used == sum(size for _, size in held) < 900
        assert sum(size for name, size in held if name == holder) <= 600


async def test_a_hung_holder_leaves_room_for_others():
    """Its own next turn waits until something is given back; another holder's does not."""
    allowance, grants = MemoryLimiter(9000), []

    async def hang():
        async with allowance.hold("hung", 9000) as granted:
            grants.append(granted)
            await asyncio.Event().wait()

    tasks = [asyncio.create_task(hang()) for _ in range(20)]
    await asyncio.sleep(0)
    assert 1 < (admitted := len(grants)) < 20 and sum(grants) <= 6000
    async with allowance.hold("other", 500) as granted:
        assert granted == 500
    for task in tasks:
        task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await task
    assert len(grants) > admitted and allowance.used == 0


async def test_more_than_there_is_does_not_wait_for_ever():
    """A batch recorded under a larger allowance must still go."""
    async with MemoryLimiter(9000).hold("a", 10**6, least=10**6) as granted:
        assert 0 < granted < 9000
