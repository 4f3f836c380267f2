"""Have glibc's allocator use freed memory again."""

from __future__ import annotations

import ctypes
import platform

_TRIM_THRESHOLD, _MMAP_THRESHOLD = -1, -3  # from malloc.h
_MOST_KEPT_BYTES = 2**28
_LARGEST_REUSED_BYTES = 2**25  # the most that glibc allows


def keep_freed_memory() -> None:
    """It would hand each step's tensors back to the kernel, and to fault their pages in again takes most of a step."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).mallopt(_TRIM_THRESHOLD, _MOST_KEPT_BYTES)
        ctypes.CDLL(None).mallopt(_MMAP_THRESHOLD, _LARGEST_REUSED_BYTES)
