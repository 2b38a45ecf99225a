"""Notices when embedded NATS's memory runs away.

After a write that is cut short, as by a full disk, nats-server 2.15.1 can list every sequence from 1 to the
stream's last as lost, at 8 bytes each. A flipped bit in a sequence has a like effect. NATS logs neither.
"""

import contextlib
import time
from collections import deque
from collections.abc import Callable

import psutil

from sidecar.units import Size

_LOOK_SECONDS = 0.05
"""Memory that runs away grows by about 1 GB a second."""
_WINDOW_SECONDS = 30
_STREAM_BYTES = 1 << 20
"""What a stream that has just been written to may hold, although Go would like it back."""


def soft_limit(gomemlimit: str) -> int:
    """In bytes. For `off`, it is 1 GiB. nats-server does not start with any other word."""
    return 1 << 30 if gomemlimit in ("off", "") else Size.parse(gomemlimit)


class MemoryWatch:
    """Memory runs away if it is over twice the soft limit, and has doubled within 30 seconds.

    So a server that slowly comes to need more than its soft limit, as for idempotency keys, is left alone.
    """

    def __init__(self, limit: int, count_streams: Callable[[], int]) -> None:
        self._limit = limit
        self._count_streams = count_streams
        self._recent: deque[tuple[float, int]] = deque()
        """The time and the memory of one look in each second."""

    def has_run_away(self, memory: int, now: float) -> bool:
        recent = self._recent
        if not recent or now - recent[-1][0] >= 1:
            recent.append((now, memory))
        while len(recent) > 1 and now - recent[0][0] > _WINDOW_SECONDS:
            recent.popleft()
        if memory <= 2 * self._limit:
            return False
        usual = max(self._limit, min(earlier for _, earlier in recent))
        return memory > 2 * usual and memory > 2 * usual + _STREAM_BYTES * self._count_streams()

    def follow(self, pid: int, on_runaway: Callable[[int], None]) -> None:
        """Returns when the process has ended or run away. It needs a thread, as the loop can be busy."""
        with contextlib.suppress(psutil.NoSuchProcess):
            process = psutil.Process(pid)
            while not self.has_run_away(memory := process.memory_info().rss, time.monotonic()):
                time.sleep(_LOOK_SECONDS)
            on_runaway(memory)
