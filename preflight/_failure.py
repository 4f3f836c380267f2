"""An exception, crash or hang of the user's code, reduced to what can cross a process."""

from __future__ import annotations

import functools
import os
import re
import site
import sysconfig
import traceback
from collections.abc import Iterable
from dataclasses import dataclass
from types import FrameType
from typing import NamedTuple

from preflight._words import shortened

_PACKAGE = os.path.dirname(__file__) + os.sep
_SHIPPED_DATASETS = _PACKAGE + "datasets.py"
_STEPPER = os.path.join(_PACKAGE, "_step", "stepper.py")
_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in {sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()}
)
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+),? in (.*)$', re.MULTILINE)


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        return f"{_short_path(self.file)}:{self.line}"


@dataclass(frozen=True)
class Failure:
    how: str  # "error", "crash" or "hang"
    what: str  # the exception's class, or the signal or exit code
    text: str = ""
    frames: tuple[Frame, ...] = ()  # outermost first, without preflight's own

    @classmethod
    def caught(cls, error: BaseException) -> Failure:
        frames = [
            Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        # The last line of format_exception_only survives an exception whose __str__ is itself broken.
        text = "".join(traceback.format_exception_only(type(error), error)).partition(": ")[2]
        if text.startswith("Caught ") and "in DataLoader worker process" in text:  # the worker's stack is in the text
            frames = _parsed(text.rpartition("most recent call last")[2]) or frames
        if text.startswith(("The following operation failed in the TorchScript", "Caught ")):
            text = text.strip().splitlines()[-1].removeprefix(f"{type(error).__name__}:")
        how = "crash" if isinstance(error, SystemExit) else "error"
        name = type(error).__name__
        name = f"{type(error).__module__}.{name}" if name.islower() else name
        return cls(how, name, shortened(text), _trimmed(frames))

    @classmethod
    def dumped(cls, how: str, what: str, dump: str, folder: str = "") -> Failure:
        """From faulthandler's output, which lists the innermost frame first. `folder` is where that process ran."""
        frames = _parsed(dump.rpartition("most recent call first")[2])[::-1]
        ours = [number for number, frame in enumerate(frames) if _is_ours(frame.file)]
        kept = _trimmed(frames[ours[-1] :] if ours else frames)
        inside = os.path.join(folder, "")
        return cls(how, what, frames=tuple(frame._replace(file=frame.file.removeprefix(inside)) for frame in kept))

    @property
    def origin(self) -> tuple[object, ...]:
        """What failures of one cause have in common."""
        if self.how == "hang":  # a loop is caught on a different line each time
            return self.how, *(frame.function for frame in self.frames[:1])
        return self.how, self.what, self.source, self.frames[-1:]

    @property
    def source(self) -> str | None:
        return next((frame.place for frame in reversed(self.frames) if is_users(frame.file)), None)

    @property
    def stack(self) -> list[str]:
        return [f"{frame.place} in {frame.function}" for frame in self.frames]

    def __str__(self) -> str:
        return f"{self.what}: {self.text}" if self.text else self.what


def users_line(frame: FrameType | None) -> str | None:
    """The deepest line of the user's own code on a live stack."""
    while frame is not None and frame.f_code.co_filename != _STEPPER:  # above it is only the call of the hook
        if is_users(frame.f_code.co_filename):
            return Frame(frame.f_code.co_filename, frame.f_lineno, "").place
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    if file.startswith("<"):
        return file.startswith(("<ipython", "<stdin"))
    return not file.startswith((_PACKAGE, *_INSTALLED)) and "-packages" not in file and not file.endswith(".pyx")


def _is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE) and file != _SHIPPED_DATASETS


def _trimmed(frames: Iterable[Frame]) -> tuple[Frame, ...]:
    kept = [
        frame
        for frame in frames
        if not _is_ours(frame.file)
        and not frame.file.startswith("<frozen")
        and frame.function not in ("_call_impl", "_wrapped_call_impl")
        and (frame.function != "inner" or is_users(frame.file))
    ]
    return tuple(kept if len(kept) <= 40 else kept[:20] + kept[-20:])


def _parsed(stack: str) -> list[Frame]:
    return [Frame(_unescaped(file), int(line), name) for file, line, name in _DUMPED_FRAME.findall(stack)]


def _unescaped(file: str) -> str:
    """faulthandler writes the accents of a path as escapes."""
    return re.sub(r"\\(x\w{2}|u\w{4}|U\w{8})", lambda match: chr(int(match[1][1:], 16)), file)


def _short_path(file: str) -> str:
    if "-packages/" in file:
        return file.rpartition("-packages/")[2]
    return file.removeprefix(os.getcwd() + os.sep)
