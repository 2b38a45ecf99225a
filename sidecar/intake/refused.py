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
        self._tallies: LRUCache[LaneKey, _Refusals] = LRUCache(_MAX_TABLES)
        self.elsewhere: Collection[Mapping[LaneKey, _Refusals]] = ()
        """What `tallies` last gave in each of the sidecar's workers."""

    def count(self, key: LaneKey, status: int, error: str) -> None:
        """Passes over a table that is not known to exist, so that no client can make up a label."""
        if key in self._namespace.lanes or self._catalog.peek(key).definition:
            self._metrics.table_refused.labels(key.tenant, str(key.table), status).inc()
            # The error can quote a value that the table's plugins would have removed.
            text = "" if key in self._tenants.row_plugins else error[:_MAX_CHARACTERS]
            text = text.encode(errors="backslashreplace").decode().strip()
            last = f"{status}: {text}" if text else str(status)
            self._tallies[key] = _Refusals(
                self._tallies.get(key, _Refusals()).total + 1, last, time.monotonic()
            )

    def tables(self) -> list[LaneKey]:
        """Those with a recent refusal."""
        return [key for key in list(self._tallies) if self.recent(key)]

    def tallies(self) -> dict[LaneKey, _Refusals]:
        return dict(self._tallies)

    def total(self, key: LaneKey) -> int:
        return sum(tally.total for tally in self._all(key))

    def _all(self, key: LaneKey) -> list[_Refusals]:
        return [tallies[key] for tallies in (self._tallies, *self.elsewhere) if key in tallies]

    def recent(self, key: LaneKey) -> str | None:
        """The status and the error of the last, if that was in the last ten minutes."""
        tally = max(self._all(key), key=lambda tally: tally.at, default=None)
        return tally.last if tally and time.monotonic() - tally.at < _RECENT_SECONDS else None
