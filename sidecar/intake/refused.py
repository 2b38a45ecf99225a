"""Counts the requests that stored nothing, since they leave no other trace."""

import time
from collections.abc import Collection, Mapping
from typing import NamedTuple

from cachetools import LRUCache

from sidecar.catalog import Catalog
from sidecar.lanes.namespace import Namespace
from sidecar.metrics import Metrics
from sidecar.model import LaneKey
from sidecar.tenants import Tenants

_RECENT_SECONDS = 600
_MAX_TABLES = 10_000
_MAX_CHARACTERS = 500


class _Refusals(NamedTuple):
    total: int = 0
    last: str = ""
    at: float = 0


class RefusedRequests:
    """By this sidecar, since it started."""

    def __init__(self, namespace: Namespace, tenants: Tenants, catalog: Catalog, metrics: Metrics) -> None:
        self._namespace = namespace
        self._tenants = tenants
        self._catalog = catalog
        self._metrics = metrics
        self._counts: LRUCache[LaneKey, _Refusals] = LRUCache(_MAX_TABLES)
        self.elsewhere: Collection[Mapping[LaneKey, _Refusals]] = ()
        """What `counts` last gave in each of the sidecar's workers."""

    def count(self, key: LaneKey, status: int, error: str) -> None:
        """Passes over a table that is not known to exist, so that no client can make up a label."""
        if key in self._namespace.lanes or self._catalog.get_and_schedule_refresh(key).definition:
            self._metrics.table_refused.labels(key.tenant, str(key.table), status).inc()
            # The error can quote a value that the table's plugins would have removed.
            text = "" if self._tenants.row_plugins(key) else error[:_MAX_CHARACTERS]
            text = text.encode(errors="backslashreplace").decode().strip()
            last = f"{status}: {text}" if text else str(status)
            self._counts[key] = _Refusals(
                self._counts.get(key, _Refusals()).total + 1, last, time.monotonic()
            )

    def tables(self) -> list[LaneKey]:
        """Those with a recent refusal."""
        keys = set(self._counts).union(*self.elsewhere)
        return [key for key in keys if self.recent(key)]

    def counts(self) -> dict[LaneKey, _Refusals]:
        return dict(self._counts)

    def total(self, key: LaneKey) -> int:
        return sum(count.total for count in self._all(key))

    def _all(self, key: LaneKey) -> list[_Refusals]:
        return [counts[key] for counts in (self._counts, *self.elsewhere) if key in counts]

    def recent(self, key: LaneKey) -> str | None:
        """The status and the error of the last, if that was in the last ten minutes."""
        count = max(self._all(key), key=lambda count: count.at, default=None)
        return count.last if count and time.monotonic() - count.at < _RECENT_SECONDS else None
