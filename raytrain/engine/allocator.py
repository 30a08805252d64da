"""Stops glibc from handing freed memory back to the system, only to fault every page in again at the next step."""

import ctypes
import os
import platform

_TRIM_THRESHOLD, _TOP_PAD, _MMAP_THRESHOLD = -1, -2, -3


def keep_freed_memory() -> None:
    """It lasts as long as the process. A user's own settings for malloc are left alone."""
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        option = ctypes.CDLL(None).mallopt
        option(_MMAP_THRESHOLD, 32 << 20)  # The most that it accepts.
        option(_TRIM_THRESHOLD, 1 << 30)
        option(_TOP_PAD, 64 << 20)  # A thread's heaps have this size, and an empty one is kept only with such a pad.
