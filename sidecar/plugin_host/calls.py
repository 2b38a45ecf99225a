"""Runs a plugin's code so that raising or hanging costs only that call."""

import asyncio
import concurrent.futures
import contextlib
import inspect
import threading
import traceback
from collections.abc import Callable
from typing import Any

import structlog

from sidecar.jetstream.errors import NatsAway
from sidecar.limiter import Grant, Limiter
from sidecar.logs import Throttle
from sidecar.metrics import Metrics
from sidecar.model import ClickHouseError, LaneKey, UserError
from sidecar.plugin import RowsRefused

log = structlog.get_logger()

ROW_HOOK = "before_store"


class PluginFailed(Exception):
    """A plugin's call raised or timed out. That has already been logged and counted."""


class HookCaller:
    """Calls one plugin's functions under the timeout, and turns every fault into `PluginFailed`."""

    def __init__(self, plugin: str, metrics: Metrics, timeout: Callable[[], float], threads: Limiter) -> None:
        self._plugin = plugin
        self._metrics = metrics
        self._timeout = timeout
        self._log_throttle = Throttle()
        self._threads = threads

    async def call(
        self, hook: str, function: Callable[..., Any], *arguments: Any, table: LaneKey | None = None
    ) -> Any:
        """Each hook has a share of the threads for each `table`, so one that hangs holds up no other."""
        seconds, thread = self._timeout(), self._threads.grant(table, (self, hook))
        # A task of its own, so that we go on even if it ignores its cancellation.
        task = asyncio.create_task(self._run(function, arguments, thread))
        task.add_done_callback(lambda done: done.cancelled() or done.exception())
        try:
            await asyncio.wait([task], timeout=seconds)
        finally:
            hung = task.cancel()
        if hung:
            raise self.failed(hook, TimeoutError(f"no answer within {seconds:g}s"))
        if task.cancelled():
            raise self.failed(hook, RuntimeError("it cancelled itself"))
        if error := task.exception():
            if hook == ROW_HOOK and isinstance(error, RowsRefused):
                raise error
            raise self.failed(hook, error) from error
        return task.result()

    def failed(self, hook: str, error: BaseException) -> PluginFailed:
        self._metrics.plugin_failures.labels(self._plugin, hook).inc()
        expected = isinstance(error, TimeoutError | ClickHouseError | UserError | NatsAway)
        text = str(error) if expected and str(error) else f"{type(error).__name__}: {error}"
        if hook == ROW_HOOK and not isinstance(error, TimeoutError | UserError):
            # The message, and the locals in a traceback, may quote data that the plugin should have removed.
            frames = traceback.extract_tb(error.__traceback__)[-1:]
            where = "".join(f" at {frame.filename}:{frame.lineno}" for frame in frames)
            text, expected = type(error).__name__ + where, True
        if self._log_throttle.allows(hook):
            log.error(
                "a plugin failed", plugin=self._plugin, hook=hook, error=text, exc_info=not expected and error
            )
        return PluginFailed(f"plugin {self._plugin} failed in {hook}: {text}")

    async def _run(self, function: Callable[..., Any], arguments: tuple[Any, ...], thread: Grant) -> Any:
        try:
            if inspect.iscoroutinefunction(function):
                return await function(*arguments)
            result = await self._in_thread(function, arguments, thread)
            return await result if inspect.isawaitable(result) else result
        except (SystemExit, KeyboardInterrupt) as error:
            raise RuntimeError(f"it raised {error!r}") from None

    async def _in_thread(
        self, function: Callable[..., Any], arguments: tuple[Any, ...], thread: Grant
    ) -> Any:
        """Uses a daemon thread, since a hung thread of a pool would keep the process from exiting."""
        loop = asyncio.get_running_loop()
        future: concurrent.futures.Future[Any] = concurrent.futures.Future()
        future.set_running_or_notify_cancel()

        def work() -> None:
            try:
                future.set_result(function(*arguments))
            except BaseException as error:
                # A future cannot carry StopIteration, and the loop would obey a SystemExit.
                plain = isinstance(error, Exception) and not isinstance(error, StopIteration)
                future.set_exception(error if plain else RuntimeError(f"it raised {error!r}"))
            with contextlib.suppress(RuntimeError):  # the loop may have closed meanwhile
                loop.call_soon_threadsafe(thread.release)

        try:
            await thread.wait(1)  # kept for as long as the thread lives, so that hung ones cannot pile up
        except asyncio.CancelledError:
            thread.release(is_done=False)
            raise
        threading.Thread(target=work, name=f"plugin {self._plugin}", daemon=True).start()
        return await asyncio.wrap_future(future)
