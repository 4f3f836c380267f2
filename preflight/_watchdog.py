"""Interrupt Python code in this process that has stopped making progress."""

from __future__ import annotations

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator


class Overdue(BaseException):
    """Not an Exception, so that a retry loop in the user's code does not swallow it."""


@contextlib.contextmanager
def alarm(is_stuck: Callable[[], bool], every_s: float) -> Iterator[None]:
    """Ask `is_stuck` at intervals. Does nothing off the main thread, or where the timer is taken."""
    if threading.current_thread() is not threading.main_thread() or signal.getitimer(signal.ITIMER_REAL)[0]:
        yield
        return

    def look(*_: object) -> None:
        if is_stuck():
            raise Overdue

    before = signal.signal(signal.SIGALRM, look)
    signal.setitimer(signal.ITIMER_REAL, every_s, every_s)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
        signal.signal(signal.SIGALRM, before or signal.SIG_DFL)
