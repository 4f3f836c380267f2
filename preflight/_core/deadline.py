"""Two clocks: the time that is left, and the time that has passed without progress."""

from __future__ import annotations

import math
import time


class Deadline:
    def __init__(self, seconds: float = math.inf) -> None:
        self._end = time.monotonic() + seconds

    def extend(self, seconds: float) -> None:
        self._end += seconds

    @property
    def left(self) -> float:
        return max(0.0, self._end - time.monotonic())

    @property
    def passed(self) -> bool:
        return time.monotonic() >= self._end


class StallTimer:
    """Tells a hang from slow work: it counts the time since some sign of progress last changed."""

    def __init__(self) -> None:
        self._sign: object = None
        self.restart()

    def restart(self) -> None:
        self._since = time.monotonic()

    def stalled_s(self, sign: object = None) -> float:
        """Return the seconds since the last restart, or since `sign` last differed from the one before."""
        if sign != self._sign:
            self._sign = sign
            self.restart()
        return time.monotonic() - self._since
