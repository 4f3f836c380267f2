"""Make it safe to fork a process that has computed in several threads."""

from __future__ import annotations

import ctypes
import os
import re
import sys
from pathlib import Path

_GNU_OPENMP = re.compile(r"/\S*/libgomp[^/\s]*$", re.MULTILINE)
_OMP_PAUSE_SOFT = 1


def pause_openmp() -> bool:
    """End GNU OpenMP's threads, which start again when needed. A child would wait for them for ever.

    Returns whether that could be done. Other OpenMP runtimes look after a fork themselves.
    """
    if sys.platform != "linux":
        return True
    paths = set(_GNU_OPENMP.findall(os.fsdecode(Path("/proc/self/maps").read_bytes())))
    pauses = [getattr(ctypes.CDLL(path), "omp_pause_resource_all", None) for path in paths]
    return all(pause is not None and pause(_OMP_PAUSE_SOFT) == 0 for pause in pauses)
