"""Help programs that are not Python, and so see the real files, to find those of a view."""

from __future__ import annotations

import contextlib
import inspect
import itertools
import os
import re
import shlex
import subprocess
from typing import Any

from preflight._system.containment import stand_ins
from preflight._system.containment.client import UNCONTAINED, Keeper
from preflight._system.containment.file_calls import find
from preflight._system.containment.keeper.programs import changes_something, git_words
from preflight._system.containment.outbound import guards
from preflight._system.containment.places import SHARED_MEMORY
from preflight._system.containment.view import View

# A command with any of these needs the shell to be understood, and is left as it is.
_SHELL_SYNTAX = re.compile(r"[|&;<>()$`*?\[\]{}~#!\n]|^\s*\w+=")
_DISCARDING = re.compile(r"[12&]?> ?/dev/null|2>&1")
# Libraries and scripts start these to learn about the machine. They make no files that a script would look for.
_READERS = re.compile(
    r"nvidia-smi|rocm-smi|rocminfo|uname|hostname|lscpu|nproc|ldd|file|which|whoami|id|date|df|du|sysctl|getconf|free"
    r"|ps|ls|cat|head|tail|wc|cut|tr|grep|echo|true|false|sleep|clear|stty|pwd|ffprobe|scontrol|squeue|sinfo|sacct"
)
_QUESTIONS = (["--version"], ["-V"], ["-p"])  # the last is ldconfig's
_READING_GIT = {"rev-parse", "rev-list", "describe", "diff", "status", "log", "show", "ls-files", "version"}
_WITHOUT_SITE = re.compile(r"-[A-Za-z]*[ISE][A-Za-z]*")


def install(view: View, log: str, keeper: Keeper, is_enforced: bool) -> None:
    """Translate the paths in commands, and note in the file `log` each program whose writes may be refused.

    A program whose writes the kernel would let through is not started.
    """
    signature = inspect.signature(subprocess.Popen.__init__)

    def prepare(command: Any, folder: str, is_for_a_shell: bool, environment: Any = None) -> Any:
        words = _words_of(command, is_for_a_shell)
        if words and _make_folders(words, folder):
            return "true" if is_for_a_shell else ["true"]
        translated = words and _translate(view, words, folder)
        if _may_write(command, is_for_a_shell) or not _joins_the_view(words, environment, keeper):
            if not is_enforced or f" {SHARED_MEMORY}" in " ".join(translated or [str(command)]):
                translated = _stand_in_for(words or str(command).split(), keeper)
            elif not words or not changes_something(os.path.basename(words[0]), words[1:]):
                with open(log, "a") as file:
                    print(os.path.basename(words[0]) if words else "sh", file=file)
        if not translated or translated == words:
            return command
        return shlex.join(translated) if is_for_a_shell else translated

    def replace(real: Any, /, path: Any, words: Any, *args: Any, **kwargs: Any) -> Any:
        if os.access(path, os.X_OK) and _may_write([path, *words[1:]], is_for_a_shell=False):
            words = _stand_in_for([os.fsdecode(word) for word in words], keeper)
            path = words[0]
        return real(path, words, *args, **kwargs)

    def start(real: Any, /, *args: Any, **kwargs: Any) -> None:
        call = signature.bind(*args, **kwargs)
        given = call.arguments
        folder = os.fsdecode(given.get("cwd") or ".")
        if given.get("cwd"):
            with contextlib.suppress(OSError):  # which Popen will raise too
                given["cwd"] = find(view, folder).actual
        if not isinstance(given["args"], str | bytes | os.PathLike):
            given["args"] = list(given["args"])
        given["args"] = prepare(given["args"], folder, bool(given.get("shell")), given.get("env"))
        real(*call.args, **call.kwargs)

    def system(real: Any, /, command: Any) -> Any:
        return real(prepare(command, ".", is_for_a_shell=True))

    stand_ins.wrap_on_import("subprocess", {"Popen.__init__": start})
    stand_ins.wrap_on_import("os", {"system": system})
    if not is_enforced:
        subprocess._USE_POSIX_SPAWN = False  # type: ignore[misc]  # or its commands would be judged twice
        stand_ins.wrap_on_import("os", dict.fromkeys(("execv", "execve", "posix_spawn"), replace))


def may_write(command: Any) -> bool:
    """Return whether a command, as `subprocess` takes it, may try writes that cannot be redirected."""
    return _may_write(command, is_for_a_shell=isinstance(command, str | bytes))


def _words_of(command: Any, is_for_a_shell: bool) -> list[str] | None:
    """Return the words of a command, or None if only a shell can tell what it does."""
    words = [os.fsdecode(word) for word in (command if isinstance(command, list | tuple) else [command])]
    if not is_for_a_shell:
        return words
    with contextlib.suppress(ValueError):  # an open quote
        if len(words) == 1 and not _SHELL_SYNTAX.search(words[0]):
            return shlex.split(words[0])
    return None


def _may_write(command: Any, is_for_a_shell: bool) -> bool:
    if is_for_a_shell and isinstance(command, str) and ("|" in command or _DISCARDING.search(command)):
        return any(_may_write(part, True) for part in _DISCARDING.sub("", command).split("|"))
    if (words := _words_of(command, is_for_a_shell)) is None:
        return True
    if not words or _is_python(words[0]):
        return False
    program = os.path.basename(words[0])
    if program == "git":
        subcommand, *operands = git_words(words[1:]) or ["version"]
        only_asks = (subcommand, len(operands)) in (("branch", 0), ("config", 1)) and "--unset" not in words
        return subcommand not in _READING_GIT and not only_asks
    return not _READERS.fullmatch(program) and words[1:] not in _QUESTIONS


def _joins_the_view(words: list[str] | None, environment: Any, keeper: Keeper) -> bool:
    """Return false for a Python that will not run the `sitecustomize` which sets it up."""
    if not words or not _is_python(words[0]):
        return True
    options = itertools.takewhile(lambda word: word.startswith("-") and word not in ("-c", "-m"), words[1:])
    search_path = (os.environ if environment is None else environment).get("PYTHONPATH", "")
    return keeper.scratch in search_path and not any(map(_WITHOUT_SITE.fullmatch, options))


def _stand_in_for(words: list[str], keeper: Keeper) -> list[str]:
    return [*guards.command_for(keeper, UNCONTAINED, os.path.basename(words[0])), *words[1:]]


def _is_python(program: str) -> bool:
    return os.path.basename(program).startswith("python")


def _make_folders(words: list[str], folder: str) -> bool:
    """Do the work of a plain `mkdir`, with which many scripts begin. Return whether it is done."""
    names = [word for word in words[1:] if word not in ("-p", "--parents")]
    if words[:1] != ["mkdir"] or not names or any(name.startswith("-") for name in names):
        return False
    try:
        for name in names:
            if len(names) < len(words) - 1:
                os.makedirs(os.path.join(folder, name), exist_ok=True)
            else:
                os.mkdir(os.path.join(folder, name))
    except OSError:  # the program is left to fail in its own words
        return False
    return True


def _translate(view: View, words: list[str], folder: str) -> list[str]:
    if words and _is_python(words[0]):  # which joins the view, but opens its script in compiled code
        script = next((word for word in words[1:] if not word.startswith("-")), "")
        return [_actual(view, word, folder) if word is script and word.endswith(".py") else word for word in words]
    return [_actual(view, word, folder) for word in words]


def _actual(view: View, word: str, folder: str) -> str:
    """Return the place in the layer for a word that names something written, or a new file beside such."""
    with contextlib.suppress(OSError, ValueError):  # it is no path
        entry = find(view, os.path.join(folder, word))
        if entry.actual != entry.path and not word.startswith("-"):
            if "/" in word or (entry.status and not entry.is_folder):  # a bare word may be a subcommand
                return entry.actual
    return word
