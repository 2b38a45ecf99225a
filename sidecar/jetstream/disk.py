"""The disk under embedded NATS, which the sidecar stops writing to just before it is full.

nats-server does not survive a write that is cut short: the stream refuses all others until a restart, and the
server may take memory without limit. One that is never sent such a write goes on as soon as there is room.
"""

import shutil
import time
from pathlib import Path

from sidecar.jetstream.errors import DiskFull
from sidecar.units import Size

FOR_HEALTHY_TABLES = 128 << 20
"""With less than this free, only a lane that is delivering can grow."""
FOR_DELIVERY = 16 << 20
"""With less than this free, no rows are taken. The rest is for the cursors and dead letters of delivery."""
FOR_NATS = 1 << 20
"""With less than this free, nothing is written. The rest is for NATS's own indexes."""

_PLENTY = 1 << 30
_LOOK_SECONDS = 0.1
"""How long a look that found plenty of room is trusted. On a network's disk, each look is a round trip."""


class Disk:
    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._free = 0
        self._looked = 0.0

    def free(self) -> int:
        now = time.monotonic()
        if self._free < _PLENTY or now - self._looked > _LOOK_SECONDS:
            self._free, self._looked = shutil.disk_usage(self._directory).free, now
        return self._free

    def shortage(self, size: int = 0, keep: int = FOR_DELIVERY) -> DiskFull | None:
        """The refusal for a write of `size` bytes, if it would leave less than `keep` free."""
        free = self.free()
        if free >= size + keep:
            return None
        return DiskFull(f"the disk under server.data_dir ({self._directory}) has only {Size(free)} free")

    def require(self, size: int = 0, keep: int = FOR_DELIVERY) -> None:
        if refusal := self.shortage(size, keep):
            raise refusal
