"""Waiting for a condition, never for a time."""

import asyncio
import inspect
import time
from collections.abc import Callable
from typing import Any

_TRUTHY = object()


async def eventually(probe: Callable[[], Any], expected: Any = _TRUTHY, *, timeout: float = 60) -> Any:
    """Calls `probe`, plain or async, until it gives `expected`, or anything true. Returns what it gave."""
    deadline, pause = time.monotonic() + timeout, 0.01
    while True:
        value = probe()
        if inspect.isawaitable(value):
            value = await value
        if value if expected is _TRUTHY else value == expected:
            return value
        if time.monotonic() > deadline:
            wanted = "something true" if expected is _TRUTHY else repr(expected)[:500]
            raise AssertionError(f"after {timeout:g}s, still {repr(value)[:500]} and not {wanted}")
        await asyncio.sleep(pause)
        pause = min(pause * 1.3, 0.2)
