"""What a work reports."""

from typing import NamedTuple

from tests.bench.rig import Sample


class Result(NamedTuple):
    work: str
    ours: float | Sample
    baseline: float | Sample
    target: float | None
    unit: str = "rows/s"
    at_most: bool = False
