"""Faults of the disk under embedded NATS. They stay within a tmpfs or a process of the run's own."""

import asyncio
import contextlib
import shutil

import psutil

from sidecar.testing import eventually
from tests.disks import can_mount, cap_memory, fill, small_disk


@contextlib.contextmanager
def own_disk(directory):
    """Yields a sidecar's data folder, on a small disk where one can be mounted. What it held is kept."""
    if not can_mount():
        yield directory / "data"
        return
    (disk := directory / "disk").mkdir(parents=True)
    with small_disk(disk, "256m"):
        try:
            yield disk / "data"
        finally:
            with contextlib.suppress(FileNotFoundError):
                shutil.copytree(disk / "data", directory / "data")


async def fill_disk(world, target, seconds, rng):
    """To its last byte, or so far that only delivery may still write."""
    (sidecar,) = world.sidecars.values()
    filler = await asyncio.to_thread(fill, sidecar.directory / "disk", rng.choice((0, 0, 4 << 20)))
    await asyncio.sleep(seconds)
    filler.unlink()


async def cut_a_write_short(world, target, seconds, rng):
    """As a quota does, with no sign beforehand. It lasts until NATS is replaced."""
    (sidecar,) = world.sidecars.values()
    pid, size = await eventually(lambda: sidecar.running and sidecar.nats_pid), rng.randrange(1, 8000)
    with contextlib.suppress(psutil.NoSuchProcess):
        cap_memory(pid)
        nats = psutil.Process(pid)
        nats.rlimit(psutil.RLIMIT_FSIZE, (size, size))
        await eventually(nats.is_running, False)
