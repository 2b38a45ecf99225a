"""Disks that a test can fill without harm to the machine, and a cap for memory that may run away."""

import contextlib
import functools
import os
import shutil
import subprocess
import sys
import tempfile

import psutil

from tests.tools import missing


@functools.cache
def can_mount():
    with tempfile.TemporaryDirectory() as folder:
        mount = ["mount", "-t", "tmpfs", "tmpfs", folder]
        if sys.platform != "linux" or subprocess.run(mount, capture_output=True).returncode:
            return False
        subprocess.run(["umount", folder], check=True)
        return True


@contextlib.contextmanager
def small_disk(folder, size):
    """Mounts a tmpfs on the folder."""
    if not can_mount():
        missing("the right to mount a tmpfs")
    subprocess.run(["mount", "-t", "tmpfs", "-o", f"size={size}", "tmpfs", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def fill(disk, leave=0):
    """Takes all the room but `leave` bytes, as another program would. Returns the file to delete."""
    assert os.path.ismount(disk) and shutil.disk_usage(disk).total <= 2**30
    filler = disk / "filler"
    with filler.open("ab", buffering=0) as file, contextlib.suppress(OSError):
        while (more := shutil.disk_usage(disk).free - leave) > 0:
            file.write(bytes(min(more, 2**20)))
    return filler


def cap_memory(pid, size=2**31):
    """For the process, those that it has started and those that it will start."""
    main = psutil.Process(pid)
    for process in (main, *main.children(recursive=True)):
        with contextlib.suppress(psutil.NoSuchProcess):
            process.rlimit(psutil.RLIMIT_DATA, (size, size))
