"""From samples of the lanes to alerts that fire once and resolve. Pure: it is told the time."""

from collections.abc import Iterable, Mapping, Sequence

from msgspec.structs import replace

from sidecar.plugin import LaneStatus

from . import rules
from .alert import Alert, Key
from .settings import Settings
from .trend import Trend

Totals = Mapping[tuple[str, str], int]


class Evaluator:
    """An alert resolves only after a whole window without a sign of it, so none flaps."""

    def __init__(
        self, settings: Settings, firing: Iterable[Alert] = (), totals: Totals | None = None
    ) -> None:
        """`firing` and `totals` are those of the evaluator that this one takes over from."""
        self.firing = {alert.key: alert for alert in firing}
        self._settings = settings
        self._inherited = dict(totals or {})
        self._trends: dict[tuple[str, str], Trend] = {}
        self._quiet_since: dict[Key, float] = {}

    @property
    def totals(self) -> Totals:
        """The dead-lettered rows that have been taken into account, by tenant and table."""
        seen = {name: trend.lane.dead_lettered_total for name, trend in self._trends.items()}
        return self._inherited | {name: total for name, total in seen.items() if total}

    def sample(self, lanes: Sequence[LaneStatus], now: float) -> list[Alert]:
        """Returns the alerts that have just fired or resolved."""
        self._trends = {(lane.tenant, lane.table): self._advance(lane, now) for lane in lanes}
        self._inherited = {}
        changes, signed = [], set()
        for key, strong, facts in rules.signs(self._trends.values(), self._settings):
            signed.add(key)
            if key in self.firing:
                self.firing[key] = replace(self.firing[key], facts=facts)
            elif strong:
                self.firing[key] = Alert(key, now, facts=facts)
                changes.append(self.firing[key])
        self._quiet_since = {key: self._quiet_since.get(key, now) for key in self.firing if key not in signed}
        for key, since in list(self._quiet_since.items()):
            if now - since >= self._settings.window:
                del self._quiet_since[key]
                changes.append(replace(self.firing.pop(key), resolved_at=now))
        return changes

    def _advance(self, lane: LaneStatus, now: float) -> Trend:
        name = lane.tenant, lane.table
        if not (trend := self._trends.get(name)):
            # When a lane is first seen, the dead letters that it still has count as new.
            before = self._inherited.get(name, max(0, lane.dead_lettered_total - lane.dead_letters))
            trend = Trend(lane, now, self._settings.window, before)
        trend.advance(lane, now)
        return trend
