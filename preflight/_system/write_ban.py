"""Forbid this process for good, and those that it starts, to change any file or to call on a local server."""

from __future__ import annotations

import errno
import os
import sys
from typing import Any

from preflight._system.containment import landlock
from preflight._system.containment.client import SOCKET_NAME

_ALWAYS_WRITABLE = ("/dev", "/proc")
_WRITING_FLAGS = os.O_WRONLY | os.O_RDWR | os.O_CREAT | os.O_TRUNC
_CHANGING_EVENTS = {"os.remove", "os.rename", "os.rmdir", "os.truncate", "os.link", "os.symlink"}


class WriteBan:
    """Landlock stops compiled code too. Python's audit events also tell of an attempt whose failure is caught."""

    def __init__(self, scratch: str) -> None:
        self.refused: str | None = None  # the first path that Python code tried to change
        self._writable = (*_ALWAYS_WRITABLE, scratch)
        sys.dont_write_bytecode = True
        landlock.restrict(self._writable)
        sys.addaudithook(self._audit)

    def _audit(self, event: str, args: tuple[Any, ...]) -> None:
        if event == "open":
            changes = args[2] & _WRITING_FLAGS
        elif event == "socket.connect":  # a multiprocessing Manager's address is a path
            changes, args = (
                isinstance(args[1], str | bytes) and not os.fsdecode(args[1]).endswith(SOCKET_NAME),
                args[1:],
            )
        elif event == "os.mkdir":
            changes = not os.path.exists(args[0])
        else:
            changes = event in _CHANGING_EVENTS
        if changes and not isinstance(args[0], int):
            path = os.path.abspath(os.fsdecode(args[0]).replace("\0", "@"))
            if not any(os.path.commonpath([path, folder]) == folder for folder in self._writable):
                self.refused = self.refused or path
                raise PermissionError(errno.EACCES, "preflight's readers do not write", path)
