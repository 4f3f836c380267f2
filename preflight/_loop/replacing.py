"""Stand between a script and the calls by which it would end or replace its process, and the check with it."""

from __future__ import annotations

import functools
import os
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, NoReturn

from preflight._core.errors import Restart
from preflight._core.failure import is_users
from preflight._core.settings import Script
from preflight._ranks.starts import script_in
from preflight._system.patch import Patch

if TYPE_CHECKING:
    from preflight._loop.run import Run

_MOST_RESTARTS = 3  # a script that sets its environment needs one


def patches(run: Run) -> Iterator[Patch]:
    real_exit, restarts = os._exit, list[Script]()

    def leave(code: int) -> NoReturn:
        if run.is_following() and is_users(sys._getframe(1).f_code.co_filename):
            raise SystemExit(code)
        real_exit(code)

    def replace(real: Callable[..., Any], path: Any, words: Any, *environment: Any) -> Any:
        if not run.is_following() or not os.access(path, os.X_OK):  # `execvp` tries each folder of the PATH
            return real(path, words, *environment)
        script = script_in([path, *words[1:]])
        if script is None or run.history.calls or len(restarts) == _MOST_RESTARTS:
            run.stop(f"it replaces its process with {os.path.basename(path)}, which is not followed")
        for variables in map(dict, environment):
            os.environ.clear()
            os.environ.update(variables)
        restarts.append(script)
        raise Restart(script)

    yield os, "_exit", leave
    yield from ((os, name, functools.partial(replace, getattr(os, name))) for name in ("execv", "execve"))
