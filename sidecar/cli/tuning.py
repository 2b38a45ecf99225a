"""Settings of the interpreter and of the C library, for a process that serves."""

import ctypes
import gc
import platform
import sys

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def tune_process() -> None:
    """Call it once all that lives for as long as the process has been made."""
    # Requests that wait for an fsync are not garbage, so frequent collections would free nothing.
    gc.freeze()
    gc.set_threshold(20_000)
    # While a thread computes, the event loop waits this long for the GIL after each call to the system.
    sys.setswitchinterval(0.001)
    if platform.libc_ver()[0] == "glibc":
        # By default glibc keeps freed buffers of up to 32 MiB for each thread, which adds 150 MB under load.
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_THRESHOLD, 1 << 20)
        libc.mallopt(_M_TRIM_THRESHOLD, 8 << 20)
