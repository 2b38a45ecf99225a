"""How one lane's totals have moved. Pure."""

from collections import deque

from sidecar.plugin import LaneStatus


class Trend:
    def __init__(self, lane: LaneStatus, now: float, window: float, dead_lettered_before: int) -> None:
        self.lane = lane
        self.new_dead_letters = 0
        """Since the sample before."""
        self._window = window
        self._now = self._unstuck_at = self._delivered_at = self._retrying_since = now
        self._retried_at = float("-inf")
        self._scope = lane.scope
        self._dead_lettered = dead_lettered_before
        self._rises: deque[tuple[float, int]] = deque()

    def advance(self, lane: LaneStatus, now: float) -> None:
        if lane.scope and lane.scope != self._scope:  # the server's retries are not held against the table
            self._scope, self._retrying_since = lane.scope, now
        if now - self._retried_at > self._window / 3:
            self._retrying_since = now
        if lane.retries_total > self.lane.retries_total:
            self._retried_at = now
        if lane.delivered_total != self.lane.delivered_total:
            self._delivered_at = now
        if not lane.stuck:
            self._unstuck_at = now
        self.new_dead_letters = max(0, lane.dead_lettered_total - self._dead_lettered)
        if self.new_dead_letters:
            self._rises.append((now, self.new_dead_letters))
        while self._rises and self._rises[0][0] < now - self._window:
            self._rises.popleft()
        self.lane, self._now, self._dead_lettered = lane, now, lane.dead_lettered_total

    @property
    def retrying(self) -> bool:
        """It is failing, or it has failed since the sample before."""
        return bool(self.lane.scope) or self._retried_at == self._now

    @property
    def failing_steadily(self) -> bool:
        """It is failing, and has been for a whole window: throughout, or in every third of it."""
        seconds = max(self.lane.failing_seconds, self._now - self._retrying_since)
        return bool(self.lane.scope) and seconds >= self._window

    @property
    def stuck_steadily(self) -> bool:
        return self._now - self._unstuck_at >= self._window

    @property
    def waiting(self) -> bool:
        """Rows have waited a whole window, though it is neither failing nor paused."""
        lane = self.lane
        return lane.state in ("ok", "lost") and lane.backlog_rows > 0 and lane.oldest_seconds >= self._window

    @property
    def flat(self) -> bool:
        return self._now - self._delivered_at >= self._window

    @property
    def recent_dead_letters(self) -> int:
        return sum(rows for _, rows in self._rises)
