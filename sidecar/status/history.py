"""Each table's recent backlog, for the status page's charts. It is kept in memory, by every sidecar."""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any

from sidecar.model import LaneKey

STEP_SECONDS = 5.0
_SAMPLES = 360


class History:
    def __init__(self) -> None:
        self._samples: deque[tuple[float, Mapping[LaneKey, int]]] = deque(maxlen=_SAMPLES)

    def add(self, backlog: Mapping[LaneKey, int]) -> None:
        """A table that is left out has no rows waiting."""
        self._samples.append((round(time.time(), 1), backlog))

    def describe(self) -> dict[str, Any]:
        """A figure for each of `times`, for every table that had a backlog at one of them."""
        tables = [
            {
                "tenant": key.tenant,
                "table": str(key.table),
                "backlog_rows": [backlog.get(key, 0) for _, backlog in self._samples],
            }
            for key in sorted({key for _, backlog in self._samples for key in backlog})
        ]
        return {"step_seconds": STEP_SECONDS, "times": [at for at, _ in self._samples], "tables": tables}
