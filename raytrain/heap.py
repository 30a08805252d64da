"""Tells glibc's malloc when to keep freed memory, and when to return it."""

import ctypes
import os
import platform

# glibc's numbers for the options of mallopt.
_TRIM_THRESHOLD = -1
_TOP_PAD = -2
_MMAP_THRESHOLD = -3


def keep_freed_memory() -> None:
    """Stops glibc from returning freed memory to the system, only to fault every page in again at the next step.

    It lasts as long as the process. A user's own settings for malloc are left alone.
    """
    if platform.libc_ver()[0] == "glibc" and not any(name.startswith("MALLOC_") for name in os.environ):
        option = ctypes.CDLL(None).mallopt
        option(_MMAP_THRESHOLD, 32 << 20)  # The most that it accepts.
        option(_TRIM_THRESHOLD, 1 << 30)
        option(_TOP_PAD, 64 << 20)  # A thread's heaps have this size, and an empty one is kept only with such a pad.


def return_freed_memory() -> None:
    """Gives back the gaps that a one-off job has left, such as drawing whole tensors to keep some of their rows."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)
