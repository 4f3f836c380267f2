"""Which files a script looks for before it trains. One that looks for what it later writes may resume by itself."""

from __future__ import annotations

import fnmatch
import functools
import glob
import linecache
import os
import re
import sys
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import torch

from preflight._core import debug
from preflight._core.failure import is_users
from preflight._loop.callback import LoopCallback
from preflight._loop.places import users_frames
from preflight._loop.run import Run
from preflight._system.patch import Patch

_MOST_PER_LINE = 16  # a dataset may ask after each of its files
_MAKES_A_FOLDER = re.compile(r"mkdir|makedirs|rmtree")
_LIGHTNINGS_OWN = re.compile(r"""ckpt_path\s*=\s*["']last["']""")  # which it looks for in its own way
_LOGS = re.compile(r"\.(log|csv|jsonl|png|jpg)$|tfevents")


def _itself(path: Any, *_: Any) -> str:
    return glob.escape(os.path.abspath(path))


def _inside(folder: Any = ".", pattern: Any = "*", *_: Any) -> str:
    return os.path.join(_itself(folder), os.fspath(pattern))


def _matching(pattern: Any, *_: Any) -> str:
    return _inside(".", pattern)


# Each function that looks, with what turns its arguments into a pattern of paths.
_LOOKS: list[tuple[Any, tuple[str, ...], Callable[..., str]]] = [
    (os.path, ("exists", "lexists", "isfile", "isdir", "islink"), _itself),
    (Path, ("exists", "is_file", "is_dir", "is_symlink"), _itself),
    (torch, ("load",), _itself),
    (os, ("listdir",), _inside),
    (Path, ("iterdir", "glob"), _inside),
    (Path, ("rglob",), lambda folder, pattern: _inside(folder, f"*{pattern}")),
    (glob, ("glob", "iglob"), _matching),
]


class LookupLog(LoopCallback):
    def __init__(self, run: Run) -> None:
        self._run = run
        self._patterns: defaultdict[tuple[str, int], list[str]] = defaultdict(list)  # by file and line
        self._trains_from: float | None = None
        self._asks_for_the_last = False

    def patches(self) -> list[Patch]:
        return [
            (owner, name, self._noting(getattr(owner, name), pattern_of))
            for owner, names, pattern_of in _LOOKS
            for name in names
        ]

    def step_ends(self) -> None:
        if self._trains_from is None:
            self._trains_from = time.time() - 1  # a file's time may be rounded down
            sources = ("".join(linecache.getlines(frame.f_code.co_filename)) for frame in users_frames())
            self._asks_for_the_last = any(map(_LIGHTNINGS_OWN.search, sources))

    def would_find(self, written: Sequence[str]) -> bool:
        """Return whether the script, started again, would come upon a file that its training has written."""
        paths = [path for path in map(os.path.abspath, written) if not _LOGS.search(path) and self._is_new(path)]
        for (file, line), patterns in self._patterns.items():
            if _MAKES_A_FOLDER.search(linecache.getline(file, line) + linecache.getline(file, line + 1)):
                continue
            for pattern in patterns:
                if fnmatch.filter(paths, pattern.replace("**/", "*")) or fnmatch.filter(paths, f"{pattern}/*"):
                    return True
                if not glob.has_magic(pattern) and os.path.islink(pattern) and self._is_new(pattern):
                    return True
        return self._asks_for_the_last

    def _is_new(self, path: str) -> bool:
        with debug.suppress(OSError):
            return self._trains_from is not None and os.lstat(path).st_mtime >= self._trains_from
        return False

    def _noting(self, real: Callable[..., Any], pattern_of: Callable[..., str]) -> Callable[..., Any]:
        @functools.wraps(real)
        def look(*args: Any, **kwargs: Any) -> Any:
            if self._trains_from is None and all(isinstance(each, str | os.PathLike) for each in args[:1]):
                caller = sys._getframe(1)
                code = caller.f_code
                if self._run.is_following() and (is_users(code.co_filename) or code.co_name == "get_last_checkpoint"):
                    if len(patterns := self._patterns[code.co_filename, caller.f_lineno]) < _MOST_PER_LINE:
                        with debug.suppress(TypeError, OSError):  # it is called with keywords, or in a removed folder
                            patterns.append(pattern_of(*args))
            return real(*args, **kwargs)

        return look
