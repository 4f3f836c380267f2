"""How a script's run spends its time: when its steps stop being real, and when its epochs are shortened."""

from __future__ import annotations

import contextlib
import math
import sys
import time
from collections.abc import Iterator
from dataclasses import dataclass

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._core.settings import Checks
from preflight._loop.history import History

LEAST_REAL_STEPS = 3  # the first is watched, and the second is the first with an optimizer's state
_UNSTATED_EPOCHS = 20  # that are taken to be left, where the script's variables do not say
_LEAST_TURN_S = 0.05  # what a shortened epoch is taken to cost before one has been timed
_TURN_MARGIN = 1.5
_NEARLY_DONE = 0.8  # of a run's steps: the rest then takes a quarter of the time so far


class Purse:
    """Time that may be spent on one kind of real work during replay."""

    def __init__(self, seconds: float) -> None:
        self.left_s = seconds

    @property
    def has_time(self) -> bool:
        return self.left_s > 0

    @contextlib.contextmanager
    def paying(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.left_s -= time.monotonic() - started


@dataclass
class Lockstep:
    """What the ranks of a job have agreed on. It takes the place of each one's own clock."""

    replays: bool = False
    jumps: bool = False
    counts: bool = True  # a stream of unknown length is still read
    spare_batches: int = 0  # that this rank's pass has beyond the shortest. All jump as many, so that they still show


class Pace:
    def __init__(self, history: History, seconds: float, real_steps: int | None) -> None:
        """`seconds` is the budget, which runs from `start`. `real_steps` is None for as many as it allows."""
        self._history, self.seconds, self._real_steps = history, seconds, real_steps
        self.has_started = self.is_replaying = False
        self.whole = self.end = self._real_end = self._exact_end = self._finish = Deadline()
        self.novelties = Purse(seconds * budget.NOVELTIES.fraction)
        self.validation = Purse(seconds * budget.READING_VALIDATION.fraction)
        self.counting = Purse(min(seconds, Checks.budget_s) * budget.READING_A_STREAM.fraction)
        self.epoch_batches: int | None = None
        self.lockstep: Lockstep | None = None
        self.max_steps: int | None = None  # the step that counts as the script's end
        self.heads_for_the_end = True  # or else for some earlier step
        self._turn_s = _LEAST_TURN_S
        self._epoch_ended_at: float | None = None

    def start(self) -> None:
        """Start the clock, at the script's first batch or call. What came before was its building."""
        if not self.has_started:
            self.has_started, self.whole = True, Deadline(self.seconds)
            self.end = Deadline(self.seconds * budget.RUNNING_A_SCRIPT.fraction)
            self._real_end = Deadline(self.seconds * budget.REAL_STEPS.fraction)
            self._exact_end = Deadline(self.seconds * budget.WHOLE_EPOCHS.fraction)
            self._finish = Deadline(self.end.left + self.seconds * budget.FINISHING_A_SCRIPT.fraction)

    def begin_replay(self) -> None:
        self.is_replaying = True
        self.novelties.left_s = min(self.novelties.left_s, self.end.left * budget.LATE_NOVELTIES.fraction)

    def lift(self) -> None:
        """Make every step from here on real, for as long as it takes."""
        self.has_started, self.is_replaying, self._real_steps = True, False, sys.maxsize
        self.seconds, self.whole, self.end = math.inf, Deadline(), Deadline()
        self.lockstep = self.max_steps = None

    def is_time_to_stop(self) -> bool:
        """Return whether the time is up. A replayed run whose end is near gets a little longer to reach it."""
        if not self.end.passed:
            return False
        history = self._history
        steps = history.planned_steps or 0
        is_near = self.is_replaying and self.heads_for_the_end and _NEARLY_DONE * steps <= history.steps <= steps
        return not is_near or self._finish.passed

    def is_time_to_replay(self) -> bool:
        return self.lockstep.replays if self.lockstep else self.wants_replay()

    def is_time_to_jump(self) -> bool:
        return self.lockstep.jumps if self.lockstep else self.wants_jump()

    def is_time_to_cut(self) -> bool:
        """Return whether to end a stream of unknown length. If it is the whole run, that waits for the last moment."""
        if self.max_steps and not self._history.stated_epochs:
            return False
        return bool(self.lockstep or self._history.stated_epochs) or self._history.epochs > 1 or self.is_late()

    def has_time_to_renew(self) -> bool:
        """Return whether a pass begins with a real batch. The last epoch's does, as a curriculum peaks there."""
        return self.novelties.has_time or self._history.epochs + 1 == self._history.stated_epochs

    def has_time_to_refresh(self) -> bool:
        """Return whether a call is computed only because its numbers have changed. New shapes come first."""
        return (
            self._history.epochs + 1 == self._history.stated_epochs
            or self.novelties.left_s > self.seconds * budget.NOVELTIES.fraction / 2
        )

    def has_time_to_count(self) -> bool:
        return self.lockstep.counts if self.lockstep else self.counting.has_time

    @property
    def spare_batches(self) -> int:
        return self.lockstep.spare_batches if self.lockstep else 0

    def wants_replay(self) -> bool:
        history = self._history
        if self._real_steps is not None and history.steps >= self._real_steps:
            return True
        if math.isinf(self.seconds):
            return self._real_steps is None and history.epochs > 1  # every sample has been through the model
        if self._real_steps is not None:
            return False
        if history.steps < LEAST_REAL_STEPS or history.step_s is None:
            return self._exact_end.passed or (self._real_end.passed and not history.backwards)
        return self._real_end.passed or self._real_run_s(history.step_s) > self.end.left

    def wants_jump(self) -> bool:
        """Return whether only shortened epochs can still reach the end. It is put off for as long as it can be."""
        history = self._history
        if not self.heads_for_the_end:
            return self._exact_end.passed
        stated = history.stated_epochs
        epochs_left = stated - history.epochs + 1 if stated and stated >= history.epochs else _UNSTATED_EPOCHS
        return self._exact_end.passed or self.end.left < epochs_left * self._turn_s * _TURN_MARGIN

    def is_late(self) -> bool:
        """Return whether validation must be shortened too. A script is far likelier to count its samples."""
        return not self.lockstep and self.end.left < self.seconds * budget.SHORTENING_VALIDATION.fraction

    def epoch_ends(self) -> None:
        self._epoch_ended_at = time.monotonic()

    def epoch_begins(self) -> None:
        """Time what lies between two epochs, such as validation and a checkpoint, which no jump saves."""
        if self._epoch_ended_at is not None and self.is_replaying and self._history.epochs > 2:
            self._turn_s = (self._turn_s + time.monotonic() - self._epoch_ended_at) / 2

    def _real_run_s(self, step_s: float) -> float:
        """Return the least that the rest of the run would take in real steps."""
        history = self._history
        if history.epoch_steps:
            return history.epoch_steps * max(0, (history.stated_epochs or 0) - history.epochs) * step_s
        if self.epoch_batches is None and history.stated_steps:
            return (history.stated_steps - history.steps) * step_s
        steps_per_batch = min(1.0, history.steps / max(1, history.backwards))
        return max(0.0, (self.epoch_batches or 0) * steps_per_batch - history.steps) * step_s
