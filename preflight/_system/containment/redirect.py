"""Contain writes without privileges: Landlock refuses them all, and those that Python can see go to the layer."""

from __future__ import annotations

import contextlib
import errno
import os
import posix
import re
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from typing import Any

from preflight._system.containment import (
    file_calls,
    imports,
    landlock,
    library_calls,
    places,
    program_calls,
    unenforced,
)
from preflight._system.containment.client import Keeper
from preflight._system.containment.method import Method, Unavailable
from preflight._system.containment.places import DEVICES, SHARED_MEMORY, is_within
from preflight._system.containment.view import Entry, View

# How C, torch and SQLite word a refusal.
_REFUSED = re.compile(r"Permission denied|cannot be opened|unable to open database file|readonly database", re.I)
_MISSING = re.compile(r"No such file|not exist|not found|cannot (?:find|open)|can't open", re.I)
_IN_THE_WAY = re.compile(r"File exists|not empty")
_WORDS = re.compile(r"""[^\s'"`‘’:,;()\[\]]+""")

_WRITE_REFUSED = "preflight refuses the writes that it cannot redirect, which are those of compiled code and programs"
_NOT_SEEN = "preflight redirected that file, and compiled code and programs do not see it"
_PROGRAM_RAN = "preflight cannot redirect the writes of other programs, and the script had started {}"
_KEPT_APART = "preflight cannot link a redirected file with one in the temporary folder"


class Redirect(Method):
    name = "redirect"
    is_enforced = True

    def __init__(self, scratch: str, layer: str, sockets: Sequence[str]) -> None:
        if is_within(os.getcwd(), DEVICES) and not is_within(os.getcwd(), [SHARED_MEMORY]):
            raise Unavailable("the job's folder is under /dev, which has to stay writable")
        if self.is_enforced and is_within(os.getcwd(), [SHARED_MEMORY]):
            raise Unavailable("the job's folder is in shared memory, where the kernel has to let compiled code write")
        self._settings: dict[str, Any] = {"scratch": scratch, "layer": layer, "is_enforced": self.is_enforced}
        self._settings["usual_temporary"] = tempfile.gettempdir()
        if self.is_enforced and not landlock.restrict([*DEVICES, scratch]):
            raise Unavailable("the kernel has no Landlock")
        for name in places.compiler_caches():  # compilers and the driver must really write, and see what they wrote
            os.environ[name] = os.path.join(scratch, name.lower())
        os.environ["GIT_OPTIONAL_LOCKS"] = "0"  # or `git status` would write its index
        self._view = install(**self._settings)
        self._program_log = _program_log(layer)

    def refresh(self) -> None:
        self._view.refresh()

    def for_children(self) -> dict[str, Any] | None:
        return self._settings

    def changes(self) -> dict[str, str]:
        return {"/": self._view.files}

    def blame(self, error: BaseException) -> str | None:
        return self._blame_directly(error) or self._blame_a_program(error)

    def _blame_a_program(self, error: BaseException) -> str | None:
        """Scripts seldom look at what a command returned, so a refused `unzip` shows later, as a missing file."""
        if _MISSING.search(str(error)) or _IN_THE_WAY.search(str(error)):
            with contextlib.suppress(FileNotFoundError), open(self._program_log) as log:
                return _PROGRAM_RAN.format(", ".join(dict.fromkeys(log.read().splitlines())))
        return None

    def _blame_directly(self, error: BaseException) -> str | None:
        if getattr(error, file_calls.GENUINE, False):
            return None
        if isinstance(error, OSError) and error.errno in (errno.EBUSY, errno.EXDEV):
            return _KEPT_APART
        said = str(error)
        if isinstance(error, subprocess.CalledProcessError):
            if error.stderr is None:  # its reason was not captured
                return _WRITE_REFUSED if program_calls.may_write(error.cmd) else None
            said = os.fsdecode(error.stderr)
        message = "\n".join(line for line in said.splitlines() if _REFUSED.search(line) or _MISSING.search(line))
        named = self._entries_named_in(message)
        if _REFUSED.search(message):
            return None if any(map(_is_really_forbidden, named)) else _WRITE_REFUSED
        if any(entry.status and not posix.access(entry.path, os.F_OK) for entry in named):
            return _NOT_SEEN
        return None

    def _entries_named_in(self, message: str) -> list[Entry]:
        entries = []
        for word in _WORDS.findall(message):
            if "/" in word or "." in word.strip("."):
                with contextlib.suppress(OSError, ValueError):
                    entries.append(file_calls.find(self._view, word.rstrip(".")))
        return entries


class PythonOnly(Redirect):
    """The kernel refuses nothing, so the programs and libraries that would write past Python are kept out."""

    name = "python"
    is_enforced = False


def install(scratch: str, layer: str, is_enforced: bool, usual_temporary: str) -> View:
    """Redirect the calls of this Python process."""
    temporary = os.path.join(layer, "tmp")
    os.makedirs(temporary, exist_ok=True)
    tempfile.tempdir = usual_temporary
    os.environ.setdefault("TMPDIR", temporary)  # for compilers. A folder that the user has set may hold staged data
    sys.dont_write_bytecode = True
    view = View(layer, [*DEVICES, scratch])
    file_calls.install(view, temporary)
    library_calls.install(view)
    program_calls.install(view, _program_log(layer), Keeper(scratch), is_enforced)
    imports.install(view)
    if not is_enforced:
        unenforced.install(Keeper(scratch))
    return view


def divert_writes(scratch: str) -> None:
    """Send the later writes of this process's Python code to `scratch`, for good. Nothing else is contained."""
    layer = tempfile.mkdtemp(prefix="diverted-", dir=(scratch := os.path.realpath(scratch)))
    os.mkdir(temporary := os.path.join(layer, "tmp"))
    sys.dont_write_bytecode = True
    view = View(layer, [*DEVICES, scratch])
    file_calls.install(view, temporary)
    library_calls.install(view)


def _program_log(layer: str) -> str:
    return os.path.join(layer, "programs")


def _is_really_forbidden(entry: Entry) -> bool:
    place = entry.path if posix.access(entry.path, os.F_OK) else os.path.dirname(entry.path)
    return posix.access(place, os.F_OK) and not posix.access(place, os.R_OK | os.W_OK)
