"""The script's processes: all that descend from the keeper, which adopts those whose parent has gone."""

from __future__ import annotations

import contextlib
import ctypes
import os
import re
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import psutil

from preflight._system.inheritance import files_open_for_writing

_SET_CHILD_SUBREAPER = 36  # from linux/prctl.h
# These remove shared memory and semaphores once their users have gone, and then end by themselves.
_CLEANERS = re.compile(r"multiprocessing\.resource_tracker|torch_shm_manager")
_CLEANING_S = 3.0  # torch's manager waits two seconds for a new client
_KILLING_S = 10.0  # a process that waits for a lost disk cannot be killed
_POLL_S = 0.005
_MAPPED_FOR_WRITING = re.compile(r"^\S+ rw.s \S+ \S+ \d+ +(/.*)$", re.MULTILINE)


class Processes:
    def __init__(self) -> None:
        self._keeper = psutil.Process()
        self.adopts_orphans = sys.platform == "linux" and not ctypes.CDLL(None).prctl(_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        self._seen: set[psutil.Process] = set()

    def living(self) -> list[psutil.Process]:
        """Where orphans are not adopted, only those are known that an earlier call has seen."""
        found = set(self._keeper.children(recursive=True))
        for orphan in self._seen - found:
            with contextlib.suppress(psutil.NoSuchProcess):
                found |= {orphan, *orphan.children(recursive=True)}
        self._seen = found
        return [each for each in found if _is_running(each)]

    def line_of(self, pid: int) -> list[int]:
        """Return a process and its ancestors, up to the keeper. It is empty for one that is not the script's."""
        line = []
        with contextlib.suppress(psutil.Error):
            while pid > 1 and pid != self._keeper.pid:
                line.append(pid)
                pid = psutil.Process(pid).ppid()
        return line if pid == self._keeper.pid else []

    def is_own(self, pid: int) -> bool:
        return bool(self.line_of(pid)) or any(each.pid == pid for each in self.living())

    def stranger_behind(self, target: int) -> str | None:
        """Return who would get a signal for this argument of `kill`, if that is not only the script's own."""
        if target == -1:
            return "every process"
        if target == 0 or (target > 0 and self.is_own(target)) or (target < 0 and -target in self._groups()):
            return None
        try:
            os.kill(target, 0)
            return f"process group {-target}" if target < 0 else f"process {target} ({psutil.Process(target).name()})"
        except (ProcessLookupError, PermissionError, psutil.Error):  # the script is told so by the kernel
            return None

    def files_being_written(self) -> set[str]:
        """Return them as the kernel names them, which may be with a prefix before the script's own path."""
        found: set[str] = set()
        for process in self.living():
            with contextlib.suppress(OSError, psutil.Error):
                if sys.platform != "linux":
                    found.update(file.path for file in process.open_files())
                    continue
                found.update(files_open_for_writing(process.pid))
                found.update(_MAPPED_FOR_WRITING.findall(os.fsdecode(Path(f"/proc/{process.pid}/maps").read_bytes())))
        return found

    def end_all(self) -> None:
        started = time.monotonic()
        while (left := self.living()) and (spent_s := time.monotonic() - started) < _KILLING_S:
            for process in left:
                with contextlib.suppress(psutil.Error):
                    if spent_s > _CLEANING_S or not _CLEANERS.search(" ".join(process.cmdline())):
                        process.kill()
            time.sleep(_POLL_S)

    def _groups(self) -> Iterator[int]:
        for process in self._keeper.children(recursive=True):
            with contextlib.suppress(ProcessLookupError):
                yield os.getpgid(process.pid)


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        return bool(process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False
