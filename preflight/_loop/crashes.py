"""Notice the errors that do not end the script's process: those that it catches, and those of its other threads."""

from __future__ import annotations

import ast
import concurrent.futures
import functools
import logging
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Iterator
from types import CodeType
from typing import Any

from preflight._core.deadline import Deadline
from preflight._core.failure import is_users
from preflight._loop.places import is_an_exit, statements_at
from preflight._loop.run_result import doing_at
from preflight._system.patch import Patch

_THREADS_WAIT_S = 30.0  # for a last save in the background. Python would wait for ever
_CATCH_ALL = {"Exception", "BaseException", "RuntimeError"}
_OF_THIS_MACHINE = (OSError, ImportError)  # what a monitor raises where there is no GPU to look at


class Crashes:
    def __init__(self, is_following: Callable[[], bool], in_a_thread: Callable[[BaseException], None]) -> None:
        """`in_a_thread` is called, in that thread, for a crash that counts."""
        self._is_following, self._in_a_thread = is_following, in_a_thread
        self._caught: BaseException | None = None  # the latest
        self._training_lines: dict[CodeType, int] = {}  # of the stack at the first backward
        self._futures: weakref.WeakSet[concurrent.futures.Future[Any]] = weakref.WeakSet()
        self._unseen: dict[int, BaseException] = {}  # the errors of futures that nobody has asked, by the future's id

    def patches(self) -> Iterator[Patch]:
        for owner, name in ((sys.stdout, "write"), (sys.stderr, "write"), (logging.Logger, "_log")):
            yield owner, name, self._noting(getattr(owner, name))
        yield traceback, "format_exc", self._noting(traceback.format_exc)
        yield from self._thread_patches()

    def note(self, error: BaseException | None) -> None:
        """Take note of an error that the script may catch."""
        if isinstance(error, Exception) and not isinstance(error, StopIteration) and self._is_following():
            self._caught = error

    def forget(self) -> None:
        self._caught = None

    def note_training(self) -> None:
        if not self._training_lines:
            self._training_lines = {frame.f_code: line for frame, line in traceback.walk_stack(sys._getframe())}

    def take_fatal(self, has_never_begun: bool = False) -> BaseException | None:
        """Return an error that has been caught since this was last called, if it took the script out of its loop.

        `has_never_begun`: the script has ended without a batch or a call, so what cut its set-up short counts too.
        """
        error, self._caught = self._caught, None
        if error is None or error.__traceback__ is None or _is_expected(error):
            return None
        is_out_of_a_function = sum(is_users(each.filename) for each in traceback.extract_tb(error.__traceback__)) > 1
        is_of_the_set_up = has_never_begun and is_out_of_a_function and not isinstance(error, ImportError)
        return error if is_of_the_set_up or self._has_left_the_loop(error) else None

    def given_up_for(self) -> BaseException | None:
        """Return the last error that was caught, if its handler exits, or returns from a function that trains."""
        if self._caught is None or self._caught.__traceback__ is None:
            return None
        frame, line = next(traceback.walk_tb(self._caught.__traceback__))
        attempts = [each for each in statements_at(frame, line) if isinstance(each, ast.Try)]
        nodes = [node for attempt in attempts[-1:] for handler in attempt.handlers for node in ast.walk(handler)]
        returns = frame.f_code in self._training_lines and any(isinstance(node, ast.Return) for node in nodes)
        return self._caught if returns or any(map(is_an_exit, nodes)) else None

    def wait_for_threads(self) -> BaseException | None:
        """Wait for the work that the script has left running. Return the error of a task that nobody has asked for."""
        deadline = Deadline(_THREADS_WAIT_S)
        concurrent.futures.wait(list(self._futures), deadline.left)
        for thread in threading.enumerate():
            if not thread.daemon and thread is not threading.current_thread() and _runs_the_users_work(thread):
                thread.join(deadline.left)
        return next(iter(self._unseen.values()), None)

    def _noting(self, real: Callable[..., Any]) -> Callable[..., Any]:
        """What a handler prints or logs tells that it is handling something."""

        @functools.wraps(real)
        def call(*args: Any, **kwargs: Any) -> Any:
            self.note(sys.exc_info()[1])
            if real.__name__ == "_log":  # whose record must name the caller's line
                kwargs["stacklevel"] = kwargs.get("stacklevel", 1) + 1
            return real(*args, **kwargs)

        return call

    def _thread_patches(self) -> Iterator[Patch]:
        future, pool = concurrent.futures.Future, concurrent.futures.ThreadPoolExecutor
        real_hook, real_submit, real_set = threading.excepthook, pool.submit, future.set_exception

        def hook(crash: Any) -> None:
            real_hook(crash)
            if _counts(crash.exc_value, bool(crash.thread and crash.thread.daemon)):
                self._in_a_thread(crash.exc_value)

        def submit(*args: Any, **kwargs: Any) -> Any:
            task = real_submit(*args, **kwargs)
            if is_users(sys._getframe(1).f_code.co_filename):
                self._futures.add(task)
            return task

        def set_exception(task: Any, error: BaseException) -> None:
            if _counts(error, is_daemon=True):
                self._unseen[id(task)] = error
            real_set(task, error)

        def asking(real: Callable[..., Any]) -> Callable[..., Any]:
            def ask(task: Any, *args: Any, **kwargs: Any) -> Any:
                try:
                    return real(task, *args, **kwargs)
                finally:
                    self._unseen.pop(id(task), None)

            return ask

        yield from ((threading, "excepthook", hook), (pool, "submit", submit), (future, "set_exception", set_exception))
        yield from ((future, name, asking(getattr(future, name))) for name in ("result", "exception"))

    def _has_left_the_loop(self, error: BaseException) -> bool:
        places = list(traceback.walk_tb(error.__traceback__))
        if not self._training_lines:
            return doing_at(error) in ("reading", "step", "backward")
        for number, (frame, line) in enumerate(places):
            if (training := self._training_lines.get(frame.f_code)) is None:
                continue
            around = list(statements_at(frame, line))
            if not number:  # this frame has caught it, and a loop around the handler goes on
                handlers = [place for place, each in enumerate(around) if isinstance(each, ast.Try)]
                around = around[handlers[-1] :] if handlers else around
            loops = (each for each in around if isinstance(each, ast.For | ast.While))
            if any(loop.lineno <= training <= (loop.end_lineno or 0) for loop in loops):
                return True
        return False


def behind_an_exit(error: BaseException) -> BaseException:
    """Return the error for which a handler exits with a failure, as Hydra's does, or else this one."""
    cause = error.__context__
    if not isinstance(error, SystemExit) or not isinstance(cause, Exception) or not cause.__traceback__:
        return error
    return cause if _comes_through_the_user(cause) or cause.__cause__ is not None else error


def wrapped_error_of(error: BaseException) -> BaseException | None:
    """Return the error in the user's code that a library has raised this one for, as Hydra's `instantiate` does."""
    *_, (innermost, _) = [(None, 0), *traceback.walk_tb(error.__traceback__)]
    cause = None if innermost is None or is_users(innermost.f_code.co_filename) else error.__cause__
    while cause is not None and not _comes_through_the_user(cause):
        cause = cause.__cause__
    return cause


def _comes_through_the_user(error: BaseException) -> bool:
    return any(is_users(frame.f_code.co_filename) for frame, _ in traceback.walk_tb(error.__traceback__))


def _is_expected(error: BaseException) -> bool:
    """Return whether the script ends its loop by this error on purpose: it is of its own kind, or is caught by name."""
    if not type(error).__module__.startswith(("builtins", "torch", "numpy", "omegaconf", "_pickle", "json", "PIL")):
        return True
    frame, line = next(traceback.walk_tb(error.__traceback__))
    attempts = [each for each in statements_at(frame, line) if isinstance(each, ast.Try)]
    handlers = [handler.type for attempt in attempts for handler in attempt.handlers if handler.type]
    named = {ast.unparse(part).rpartition(".")[2] for each in handlers for part in getattr(each, "elts", [each])}
    return bool({kind.__name__ for kind in type(error).__mro__} & (named - _CATCH_ALL))


def _counts(error: BaseException | None, is_daemon: bool) -> bool:
    """A library's own background work is its own affair, and a monitor may fail only on this machine."""
    if not isinstance(error, Exception):
        return False
    if doing_at(error) == "saving":
        return True
    if is_daemon and (isinstance(error, _OF_THIS_MACHINE) or "nvml" in type(error).__module__):
        return False
    return _comes_through_the_user(error)


def _runs_the_users_work(thread: threading.Thread) -> bool:
    """An executor's workers wait until Python ends, and so may a library's own threads."""
    function = getattr(thread, "_target", None) or type(thread).run
    while isinstance(function, functools.partial):
        function = function.func
    code = getattr(function, "__code__", None)
    return code is not None and (is_users(code.co_filename) or "save" in code.co_name)
