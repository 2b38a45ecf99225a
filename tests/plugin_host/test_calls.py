import asyncio
import contextlib
import threading

import pytest

from sidecar.metrics import Metrics
from sidecar.plugin_host.calls import HookCaller, PluginFailed
from sidecar.resources import Resources
from sidecar.settings.types import ServerSettings
from sidecar.testing import eventually


def threads():
    return Resources(ServerSettings()).plugin_threads


@pytest.mark.parametrize("plain", [True, False], ids=["plain", "async"])
@pytest.mark.parametrize(
    "error", [ValueError, SystemExit, KeyboardInterrupt, StopIteration, asyncio.CancelledError]
)
async def test_whatever_is_raised_is_contained(error, plain):
    """It is counted and reported at once, and reaches neither the caller's task nor the loop."""

    def raises():
        raise error

    async def raises_later():
        raise error

    metrics = Metrics()
    with pytest.raises(PluginFailed, match="plugin p failed in hook") as caught:
        await HookCaller("p", metrics, lambda: 60, threads()).call("hook", raises if plain else raises_later)
    assert "no answer" not in str(caught.value)
    assert (
        metrics.registry.get_sample_value("sidecar_plugin_failures_total", {"plugin": "p", "hook": "hook"})
        == 1
    )


async def test_a_hook_that_ignores_cancellation_is_left_behind():
    """The caller goes on when the time is up."""
    released = asyncio.Event()

    async def stubborn():
        while not released.is_set():
            with contextlib.suppress(asyncio.CancelledError):
                await released.wait()

    with pytest.raises(PluginFailed, match=r"no answer within 0\.01s"):
        await HookCaller("p", Metrics(), lambda: 0.01, threads()).call("hook", stubborn)
    released.set()


async def test_hung_threads_do_not_pile_up():
    """A hook has about a third of them, and works again once they end."""
    released, seconds = threading.Event(), 0.02
    caller = HookCaller("hung", Metrics(), lambda: seconds, threads())
    for _ in range(30):
        with pytest.raises(PluginFailed):
            await caller.call("hook", released.wait)

    def alive():
        return sum(thread.name == "plugin hung" for thread in threading.enumerate())

    assert 0 < alive() <= 17
    released.set()
    await eventually(alive, 0)
    seconds = 60
    assert await caller.call("hook", threading.current_thread) is not threading.current_thread()
