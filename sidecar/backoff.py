"""How long to wait before trying again."""

import random

from sidecar.settings.types import BackoffSettings

_LONGEST_SPACING = 3600


def delay(settings: BackoffSettings, attempts: int) -> float:
    """Doubles up to the maximum. Half of it is jitter, so that lanes and sidecars fall out of step."""
    window: float = min(settings.max, settings.initial * 2 ** min(attempts - 1, 40))
    return window * random.uniform(0.5, 1)


def costly_delay(settings: BackoffSettings, attempts: int) -> float:
    """For a retry that repeats rows each time: it starts at the maximum and grows fourfold."""
    return float(min(max(_LONGEST_SPACING, settings.max), settings.max * 4 ** min(attempts - 1, 20)))
