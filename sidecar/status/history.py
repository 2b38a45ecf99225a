"""Each table's recent backlog, for the status page's charts. It is kept in memory, by every sidecar."""

import time
from collections import deque
from collections.abc import Mapping
from typing import Any, NamedTuple

from sidecar.model import LaneKey

STEP_SECONDS = 5.0
_SAMPLES = 360


class _Sample(NamedTuple):
    at: float
    backlog: Mapping[LaneKey, int]
    parked: Mapping[LaneKey, int]


class History:
    def __init__(self) -> None:
        self._samples: deque[_Sample] = deque(maxlen=_SAMPLES)

    def add(self, backlog: Mapping[LaneKey, int], parked: Mapping[LaneKey, int]) -> None:
        """A table that is left out has no such rows."""
        self._samples.append(_Sample(round(time.time(), 1), backlog, parked))

    def describe(self) -> dict[str, Any]:
        """Figures for each of `times`, for every table that had rows waiting at one of them."""
        samples = self._samples
        tables = [
            {
                "tenant": key.tenant,
                "table": str(key.table),
                "backlog_rows": [sample.backlog.get(key, 0) for sample in samples],
                "parked_rows": [sample.parked.get(key, 0) for sample in samples],
            }
            for key in sorted({key for sample in samples for key in (*sample.backlog, *sample.parked)})
        ]
        return {"step_seconds": STEP_SECONDS, "times": [sample.at for sample in samples], "tables": tables}
