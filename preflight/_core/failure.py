"""An exception, crash or hang of the user's code, reduced to what can cross a process."""

from __future__ import annotations

import builtins
import functools
import io
import os
import re
import site
import sysconfig
import traceback
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import PurePath
from types import FrameType
from typing import Literal, NamedTuple

from preflight._core.words import shortened

_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_SHIPPED_DATASETS = _PACKAGE + "datasets.py"
_DISPATCHING = ("/torch/_ops.py", "/torch/overrides.py")  # on the stack only because a mode is watching
_STEP_FILES = {os.path.join(_PACKAGE, *parts) for parts in (("_loop", "generated.py"), ("_step", "training_step.py"))}
_INSTALLED = tuple(
    os.path.join(folder, "")
    for folder in {sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages()}
)
_DUMPED_FRAME = re.compile(r'^  File "(.*)", line (\d+),? in (.*)$', re.MULTILINE)
# In a printed traceback: the line that follows the indented frames.
_PRINTED_EXCEPTION = re.compile(r"^  .*\n([\w.]+)(?:: (.*))?$", re.MULTILINE)
# Compiled code names its sources relative to the folder that it was built in, on another machine.
_COMPILED_SOURCES = (".pyx", ".pxi", ".pxd", ".c", ".cc", ".cpp", ".rs")
# The driver and its libraries allocate past torch, which has no exception class for their failures.
_NO_GPU_MEMORY = re.compile(r"CUDA error: out of memory|\bCU[A-Z]+_\w*(ALLOC_FAILED|DEVICE_ALLOCATION_FAILED)")
_JSON_SUFFIXES = (".jsonl", ".ndjson", ".json")
_MOST_FRAMES = 40  # of a deep recursion only both ends are kept

# "write": a reader was refused one. "send": a batch cannot leave its worker. "nonfinite": a step gave NaN or infinity.
How = Literal["error", "crash", "hang", "write", "send", "nonfinite"]


class Frame(NamedTuple):
    file: str
    line: int
    function: str

    @property
    def place(self) -> str:
        return f"{_short_path(self.file)}:{self.line}"


@dataclass(frozen=True)
class Failure:
    how: How
    what: str  # the exception's class, or the signal or exit code
    text: str = ""
    frames: tuple[Frame, ...] = ()  # outermost first, without preflight's own
    cause: str = field(default="", kw_only=True)  # the exception that this one wraps, where that says more
    is_io: bool = field(default=False, kw_only=True)  # whether any exception in the chain is an OSError
    json_file: str | None = field(default=None, kw_only=True)  # what a JSON parser that failed was reading
    is_loaders_timeout: bool = field(default=False, kw_only=True)  # a hang: it outlasted that, and not checks.hang_s

    @classmethod
    def caught(cls, error: BaseException) -> Failure:
        frames = [
            Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
            for frame, line in traceback.walk_tb(error.__traceback__)
        ]
        text, cause = _text_of(error), _root_cause(error)
        is_io = any(isinstance(link, OSError) for link in _chain(error))
        if text.startswith("Caught ") and "in DataLoader worker process" in text:  # the worker's stack is in the text
            frames = _parsed(text.rpartition("most recent call last")[2]) or frames
            printed = _PRINTED_EXCEPTION.findall(text)
            is_io = is_io or any(_is_os_error(name) for name, _ in printed)
            if "was the direct cause of" in text and printed:
                cause = printed[0]
        if text.startswith(("The following operation failed in the TorchScript", "Caught ")):
            text = text.strip().splitlines()[-1].removeprefix(f"{type(error).__name__}:")
        how: How = "crash" if isinstance(error, SystemExit) else "error"
        text = shortened(text)
        name, kept = _name_of(error), trimmed(frames)
        return cls(how, name, text, kept, cause=_news(cause, text), is_io=is_io, json_file=_json_file(error))

    @classmethod
    def dumped(cls, how: How, what: str, dump: str, folder: str = "") -> Failure:
        """Read faulthandler's output, which lists the innermost frame first. `folder` is where that process ran."""
        frames = _parsed(dump.rpartition("most recent call first")[2])[::-1]
        ours = [number for number, frame in enumerate(frames) if _is_ours(frame.file)]
        kept = trimmed(frames[ours[-1] :] if ours else frames)
        inside = os.path.join(folder, "")
        return cls(how, what, frames=tuple(frame._replace(file=frame.file.removeprefix(inside)) for frame in kept))

    @property
    def origin(self) -> tuple[object, ...]:
        """What failures of one cause have in common."""
        if self.how == "hang":  # a loop is caught on a different line each time
            return self.how, *(frame.function for frame in self.frames[:1])
        return self.how, self.what, self.source, self.frames[-1:]

    @property
    def is_out_of_gpu_memory(self) -> bool:
        return self.what == "OutOfMemoryError" or bool(_NO_GPU_MEMORY.search(self.text))

    @property
    def source(self) -> str | None:
        return next((frame.place for frame in reversed(self.frames) if is_users(frame.file)), None)

    @property
    def stack(self) -> list[str]:
        return [f"{frame.place} in {frame.function}" for frame in self.frames]

    @property
    def text_with_cause(self) -> str:
        return f"{self.text} (caused by {self.cause})".lstrip() if self.cause else self.text

    def __str__(self) -> str:
        return f"{self.what}: {self.text_with_cause}" if self.text_with_cause else self.what


def users_line(frame: FrameType | None) -> str | None:
    """The deepest line of the user's own code on a live stack."""
    while frame is not None and frame.f_code.co_filename not in _STEP_FILES:  # above them is only the call of the hook
        if is_users(frame.f_code.co_filename):
            return Frame(frame.f_code.co_filename, frame.f_lineno, "").place
        frame = frame.f_back
    return None


@functools.lru_cache(maxsize=4096)
def is_users(file: str) -> bool:
    if file.startswith("<"):
        return file.startswith(("<ipython", "<stdin"))
    if file.endswith(_COMPILED_SOURCES):
        return False
    return not file.startswith((_PACKAGE, *_INSTALLED)) and "-packages" not in file


def _name_of(error: BaseException) -> str:
    name = type(error).__name__
    return f"{type(error).__module__}.{name}" if name.islower() else name


def _text_of(error: BaseException) -> str:
    """Returns what an exception says. format_exception_only survives one whose __str__ is itself broken."""
    return "".join(traceback.format_exception_only(type(error), error)).partition(": ")[2]


def _chain(error: BaseException) -> list[BaseException]:
    """Lists an exception and those that led to it, the latest first."""
    chain = [error]
    while True:
        earlier = chain[-1].__context__ if chain[-1].__cause__ is None else chain[-1].__cause__
        if earlier is None or any(earlier is link for link in chain):
            return chain
        chain.append(earlier)


def _root_cause(error: BaseException) -> tuple[str, str] | None:
    """Returns the class and the text of the innermost exception that `error` wraps."""
    root = error
    for earlier in _chain(error)[1:]:
        if not _wraps(root, earlier):
            break
        root = earlier
    return None if root is error else (_name_of(root), _text_of(root))


def _wraps(error: BaseException, earlier: BaseException) -> bool:
    """Tells `raise ... from`, or a handler's own raise, from a fallback that fails for a reason of its own."""
    if error.__cause__ is earlier:
        return True
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    if error.__suppress_context__ or not frames or earlier.__traceback__ is None:
        return False
    return frames[-1] is earlier.__traceback__.tb_frame


def _news(cause: tuple[str, str] | None, text: str) -> str:
    """Words a cause, unless the wrapping exception's `text` has already said it."""
    if cause is None:
        return ""
    name, said = cause[0], shortened(cause[1])
    if not said:
        return name
    return "" if said in text else f"{name}: {said}"


def _json_file(error: BaseException) -> str | None:
    """Finds the file that a JSON parser failed on. Parsers see only bytes, so it is in their callers' variables."""
    for link in reversed(_chain(error)):
        if "JSON" not in f"{type(link).__name__} {_text_of(link)}":
            continue
        for frame, _ in reversed(list(traceback.walk_tb(link.__traceback__))):
            for value in list(frame.f_locals.values()):
                path = getattr(value, "name", None) if isinstance(value, io.IOBase) else value
                if isinstance(path, str | PurePath) and str(path).endswith(_JSON_SUFFIXES) and os.path.isfile(path):
                    return os.path.abspath(path)
    return None


def _is_os_error(name: str) -> bool:
    kind = getattr(builtins, name, None)
    return isinstance(kind, type) and issubclass(kind, OSError)


def _is_ours(file: str) -> bool:
    return file.startswith(_PACKAGE) and file != _SHIPPED_DATASETS


def trimmed(frames: Iterable[Frame]) -> tuple[Frame, ...]:
    kept = [
        frame
        for frame in frames
        if not _is_ours(frame.file)
        and not frame.file.startswith("<frozen")
        and frame.function not in ("_call_impl", "_wrapped_call_impl")
        and (frame.function != "inner" or is_users(frame.file))
        and not frame.file.endswith(_DISPATCHING)
    ]
    return tuple(kept if len(kept) <= _MOST_FRAMES else kept[: _MOST_FRAMES // 2] + kept[-_MOST_FRAMES // 2 :])


def _parsed(stack: str) -> list[Frame]:
    return [Frame(_unescaped(file), int(line), name) for file, line, name in _DUMPED_FRAME.findall(stack)]


def _unescaped(file: str) -> str:
    """faulthandler writes the accents of a path as escapes."""
    return re.sub(r"\\(x\w{2}|u\w{4}|U\w{8})", lambda match: chr(int(match[1][1:], 16)), file)


def _short_path(file: str) -> str:
    if "-packages/" in file:
        return file.rpartition("-packages/")[2]
    return file.removeprefix(os.getcwd() + os.sep)
