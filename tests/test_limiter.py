import asyncio
import types

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from sidecar import limiter as limiters
from sidecar.limiter import COUNTERS, Limiter
from sidecar.tasks import cancel

TOTAL, FLOOR = 9600, 20


@pytest.fixture
def clock(monkeypatch):
    clock = types.SimpleNamespace(now=0.0)
    monkeypatch.setattr(limiters, "time", types.SimpleNamespace(monotonic=lambda: clock.now))
    return clock


def processes(count):
    counters = memoryview(bytearray(8 * COUNTERS * count)).cast("q")
    made = [Limiter("memory", TOTAL, floor=FLOOR) for _ in range(count)]
    for number, limiter in enumerate(made):
        limiter.share_with(counters, number)
    return made


def stall(limiter, table, clock):
    grant = limiter.grant(table)
    assert grant.take(1)
    clock.now += limiters.STALLED_SECONDS
    grant.release()


STEPS = st.lists(
    st.tuples(
        st.sampled_from(["start", "grow", "shrink", "end", "give up", "wait"]),
        st.integers(0, 99),
        st.integers(1, 7000) | st.integers(1, 200),
    ),
    max_size=60,
)
ASKS = st.lists(st.tuples(st.integers(0, 199), st.integers(1, 3000) | st.integers(1, 100)), max_size=300)
EXAMPLES = settings(
    derandomize=True, deadline=None, suppress_health_check=[HealthCheck.function_scoped_fixture]
)


@EXAMPLES
@given(st.integers(1, 4), STEPS)
def test_the_count_is_exact_and_a_newcomer_always_gets_the_floor(clock, count, steps):
    """No table has over two thirds, only floors go beyond the total, and in the end all is free again."""
    each, held = processes(count), []
    for action, number, size in steps:
        grant = held[number % len(held)] if held else None
        if action == "start" or not grant:
            held.append(grant := each[number % count].grant(number % 5))
            grant.take(size)
        elif action == "grow":
            grant.take(size)
        elif action == "shrink":
            grant.resize(min(size, grant.size))
        elif action == "wait":
            clock.now += size / 100
        else:
            grant.release(is_done=action == "end")
        assert each[0].used == sum(grant.size for grant in held) < TOTAL + 5 * count * FLOOR
        assert all(grant.size <= 2 * TOTAL // 3 for grant in held)
        newcomer = each[0].grant("newcomer")
        assert newcomer.take(FLOOR)
        newcomer.release()
    for grant in held:
        grant.release()
    stall(each[0], "last", clock)
    assert each[0].used == 0 and each[0].grant("last").take(2 * TOTAL // 3)


@EXAMPLES
@given(st.integers(1, 4), ASKS)
def test_stalled_tables_share_a_third_however_many_they_are(clock, count, asks):
    each = processes(count)
    first = [each[number % count].grant(number) for number in dict(asks)]
    assert all(grant.take(1) for grant in first)
    clock.now += limiters.STALLED_SECONDS
    for grant in first:
        grant.release()
    for number, size in asks:
        each[number % count].grant(number).take(size)
    floors = FLOOR * len(dict(asks))
    assert each[0].used <= TOTAL // 3 + floors


@EXAMPLES
@given(st.integers(1, 4), st.lists(st.integers(0, 79), min_size=100, max_size=400))
def test_a_flood_for_tables_that_hang_leaves_room_before_any_has_timed_out(clock, count, requests):
    """20 tables get bodies of a 64th of the total, in up to four processes. Another takes four at once."""
    each = processes(count)
    for number in requests:
        each[number % count].grant(number // 4).take(TOTAL // 64)
    for at_once in (1, 2, 4):
        grants = [each[0].grant("healthy") for _ in range(at_once)]
        assert all(grant.take(TOTAL // 64) for grant in grants)
        for grant in grants:
            grant.release()


def test_a_table_is_not_stalled_for_ever(clock):
    """Even if others keep the third full, so that it cannot show that it has recovered."""
    limiter = Limiter("memory", TOTAL)
    while limiter.grant("flooded").take(100):
        pass
    stall(limiter, "recovered", clock)
    assert not limiter.grant("recovered").take(200)
    clock.now += 60
    assert limiter.grant("recovered").take(200)


def test_slow_work_proves_nothing(clock):
    """A table whose work does end, but only after seconds, stays within the third for unproven work."""
    limiter = Limiter("memory", TOTAL)
    for _ in range(10):
        grants = [grant for _ in range(100) if (grant := limiter.grant("slow")).take(100)]
        assert limiter.used < TOTAL // 2
        clock.now += 2
        for grant in grants:
            grant.release()


async def test_small_work_does_not_wait_behind_large():
    """The large work is named as waiting, holds nothing meanwhile, and goes when there is room."""
    limiter, hung = Limiter("memory", TOTAL), []
    for table in "ab":
        hung.append(limiter.grant(table))
        await hung[-1].wait(3200)
    large = limiter.grant("large")
    waiting = asyncio.create_task(large.wait(3200))
    await asyncio.sleep(0)
    async with limiter.hold("small", 20) as small:
        assert (small.size, large.size, limiter.tables_waiting(0)) == (20, 0, {"large"})
    async with limiter.hold("flexible", 3200, least=10) as flexible:
        assert 10 < flexible.size < 3200
    hung[0].release()
    await waiting
    assert (large.size, limiter.tables_waiting(0)) == (3200, set())


async def test_a_wait_that_is_cancelled_as_it_is_granted_keeps_nothing():
    limiter = Limiter("memory", TOTAL)

    async def work():
        async with limiter.hold("b", 6000):
            await asyncio.Event().wait()

    async with limiter.hold("a", 6000):
        waiting = asyncio.create_task(work())
        await asyncio.sleep(0)
    await cancel(waiting)
    assert limiter.used == 0


async def test_a_waiter_sees_what_another_process_gives_back():
    ours, theirs = processes(2)
    async with theirs.hold("a", 6000):
        waiting = asyncio.create_task(ours.grant("b").wait(6000))
        await asyncio.sleep(0)
        assert not waiting.done()
    await waiting


async def test_more_than_there_is_does_not_wait_for_ever():
    """A batch recorded under a larger allowance must still go. It is counted at its true size."""
    limiter = Limiter("memory", TOTAL)
    async with limiter.hold("a", 10**6):
        assert limiter.used == 10**6
