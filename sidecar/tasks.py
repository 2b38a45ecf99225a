"""Background work that has an owner, and the waits that it is made of."""

import asyncio
import contextlib
import functools
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Generic, TypeVar

import structlog

T = TypeVar("T")

log = structlog.get_logger()

THREAD_BYTES = 512 * 1024
"""Work on more bytes than this leaves the event loop; for less, the hop costs more than it saves."""


class Tasks:
    """Owns tasks: logs their exceptions, and cancels them all on `stop`."""

    def __init__(self) -> None:
        self._tasks: set[asyncio.Task[Any]] = set()

    def spawn(self, work: Coroutine[Any, Any, T], name: str) -> asyncio.Task[T]:
        task = asyncio.create_task(work, name=name)
        self._tasks.add(task)
        task.add_done_callback(self._done)
        return task

    async def stop(self) -> None:
        await cancel(*self._tasks)

    def _done(self, task: asyncio.Task[Any]) -> None:
        self._tasks.discard(task)
        if not task.cancelled() and task.exception():
            log.error("a task failed", task=task.get_name(), exc_info=task.exception())


class SharedCall(Generic[T]):
    """Lets concurrent callers share one run of some work. Each gets a run that began after it asked."""

    def __init__(self) -> None:
        self._lock = asyncio.Lock()
        self._runs_begun = 0
        self._latest: tuple[int, T] | None = None
        """The number of the last run that has finished, and its result."""

    async def run(self, work: Callable[[], Awaitable[T]]) -> T:
        begun_before = self._runs_begun
        async with self._lock:
            if not self._latest or self._latest[0] <= begun_before:
                self._runs_begun += 1
                self._latest = (self._runs_begun, await work())
            return self._latest[1]


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    """Returns once the tasks have ended. Asks again, since some libraries swallow a cancellation."""
    pending = set(tasks)
    while pending:
        for task in pending:
            task.cancel()
        _, pending = await asyncio.wait(pending, timeout=1)


async def wait_for_event(event: asyncio.Event, seconds: float | None) -> None:
    """Sleeps until `event` is set or the time is up, and clears it."""
    with contextlib.suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
    event.clear()


async def offload(size: int, work: Callable[..., T], *args: Any, thread_from: int = THREAD_BYTES) -> T:
    """Runs CPU work on `size` bytes: in place if small, else in a thread."""
    return work(*args) if size < thread_from else await in_thread(work, *args)


async def in_thread(work: Callable[..., T], *args: Any) -> T:
    """As `asyncio.to_thread`, whose few threads are left to plugins: those can hang in all of them."""
    return await asyncio.get_running_loop().run_in_executor(_threads(), work, *args)


@functools.cache
def _threads() -> ThreadPoolExecutor:
    return ThreadPoolExecutor(thread_name_prefix="sidecar")
