"""The plan of a script's run, in counts: its real steps, its whole epochs, and what is computed during replay.

The core is the first steps, every new call, the edges of each epoch, the first of each event that goes by a count, and
the end. The rest is depth. Each kind of depth ends at its own count or, on a machine that is too slow for that, at its
share of the budget.
"""

from __future__ import annotations

import contextlib
import itertools
import math
import sys
import time
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._core.settings import Checks
from preflight._loop.history import History

LEAST_REAL_STEPS = 3  # the first is watched, and the second is the first with an optimizer's state

# Counts, for the default budget. A larger one raises them in proportion. Costs are in the units of `_tensors/cost.py`.
_MOST_REAL_COST = 20  # for a job that this runs whole, or far enough to diverge
_DIVERGING_STEPS = 1000  # a rate that is too high shows once the warm-up is over
_FEW_REAL_COST = 3  # for any other job
_FIRST_STEPS_COST = 45  # past which even the first steps are replayed, as with many accumulated batches
_HOLLOW_STEP_COST = 5  # beyond which a hollow step runs only its first batch, or the first step two
_RENEWALS_COST = 18  # of the calls that are computed during replay
_MOST_WHOLE_STEPS = 100_000  # that are replayed one by one, at a few tenths of a millisecond each
_FIRST_WHOLE_STEPS = 20_000  # of a longer run: they hold the usual intervals of logs, validations and saves
_PACING_EPOCHS = 3  # the last ones, which tell how long the rest will take

# Shares of the budget.
_REAL_SHARE = 0.45  # of what the scan has left
_WHOLE_SHARE, _LEAST_WHOLE_SHARE = 0.8, 1 / 3  # of what the real steps have left, and of all of it
_RENEWING_SHARE, _READING_SHARE = 0.4, 0.1
_RUNNING_SHARE = 0.8  # of the deadline. The trials need the rest, even of a script that has no end


@dataclass(frozen=True)
class RunSpec:
    """One run of a script. The check's own, a confirmation, a cut and its resumption differ only in these."""

    budget_s: float
    deadline_s: float  # like the budget, it runs from the first batch or call
    real_steps: int | None = None  # None for as many as the job's sizes give
    whole_steps: int | None = None  # before epochs are shortened, however long they take. None as above
    max_steps: int | None = None  # the step that counts as the script's end
    is_timed: bool = False  # a forecast rests on the real steps and calls, so a few are not enough
    may_run_over: bool = False  # nobody has set the deadline, so a run that is in sight of its end gets as long again


class Quota:
    """What may still be spent on one kind of real work during replay."""

    def __init__(self, seconds: float, cost: float = math.inf) -> None:
        self._whole = self._left = seconds, cost

    def has_left(self, share: float = 0.0) -> bool:
        return all(
            math.isinf(left) or left > share * whole for left, whole in zip(self._left, self._whole, strict=True)
        )

    def spend(self, seconds: float, cost: float = 0.0) -> None:
        self._left = self._left[0] - seconds, self._left[1] - cost

    @contextlib.contextmanager
    def timing(self) -> Iterator[None]:
        started = time.monotonic()
        try:
            yield
        finally:
            self.spend(time.monotonic() - started)


@dataclass
class Lockstep:
    """What the ranks of a job have agreed on. It takes the place of each one's own choice."""

    replays: bool = False
    jumps: bool = False
    counts: bool = True  # a stream of unknown length is still read
    spare_batches: int = 0  # that this rank's pass has beyond the shortest. All jump as many, so that they still show


class ReplayPolicy:
    def __init__(self, history: History, spec: RunSpec) -> None:
        self._history, self.spec = history, spec
        self.has_started = self.is_replaying = self.is_lifted = False
        self.clock = budget.Clock()
        self.stop_at = self._whole_end = Deadline()
        self._real_end: Deadline | None = None
        self._scale = budget.start_clock(spec.budget_s, spec.deadline_s).scale
        self.renewals = Quota(spec.budget_s * _RENEWING_SHARE, _RENEWALS_COST * self._scale)
        self.validation = Quota(spec.budget_s * _READING_SHARE)
        self.counting = Quota(min(spec.budget_s, Checks.budget_s) * _READING_SHARE)
        self.lockstep: Lockstep | None = None
        self._overtime_s = spec.deadline_s if spec.may_run_over else 0.0
        self._epochs_began_at: deque[float] = deque(maxlen=_PACING_EPOCHS + 1)

    def start(self) -> None:
        """Start the clock, at the script's first batch or call. What came before was its building."""
        if not self.has_started:
            self.has_started, self.clock = True, budget.start_clock(self.spec.budget_s, self.spec.deadline_s)
            self.stop_at = Deadline(self.spec.deadline_s * _RUNNING_SHARE)

    def begin_epoch(self) -> None:
        self._epochs_began_at.append(time.monotonic())

    def is_out_of_time(self) -> bool:
        if self.stop_at.passed and self._seconds_to_the_end() < self._overtime_s:
            self.stop_at.extend(self._overtime_s)
            self.clock.end.extend(self._overtime_s)
            self._overtime_s = 0.0
        return self.stop_at.passed

    def begin_replay(self) -> None:
        self.is_replaying = True
        self._whole_end = Deadline(max(self.clock.depth.left * _WHOLE_SHARE, self.spec.budget_s * _LEAST_WHOLE_SHARE))

    def lift(self) -> None:
        """Make every step from here on real, for as long as it takes."""
        self.spec, self.clock, self.stop_at = RunSpec(math.inf, math.inf, sys.maxsize), budget.Clock(), Deadline()
        self.has_started, self.is_lifted, self.is_replaying, self.lockstep = True, True, False, None

    def should_replay(self) -> bool:
        return self.lockstep.replays if self.lockstep else self.wants_replay()

    def is_in_first_steps(self) -> bool:
        """They are computed even where replay has begun before them, in a long pass without gradients."""
        history = self._history
        is_affordable = history.training_cost <= _FIRST_STEPS_COST * self._scale
        if history.left_out_from is not None:  # further batches of a long accumulation would show nothing new
            is_first_batch = history.backwards - history.backwards_before_step < (1 if history.steps else 2)
            is_affordable = is_first_batch or history.training_cost <= _HOLLOW_STEP_COST * (history.steps + 1)
        return history.steps < min(LEAST_REAL_STEPS, self.spec.real_steps or math.inf) and is_affordable

    def should_jump(self) -> bool:
        return self.lockstep.jumps if self.lockstep else self.wants_jump()

    def should_jump_in_validation(self) -> bool:
        """A script is far likelier to count those samples, so this waits until the budget is spent."""
        is_whole = self._history.steps < (self.spec.whole_steps or 0)
        return not self.lockstep and not is_whole and self.clock.depth.passed

    def should_cut(self) -> bool:
        """Return whether to end a stream of unknown length. If it is the whole run, that is put off."""
        history = self._history
        if self.spec.max_steps and not history.stated_epochs:
            return False
        is_long = self.clock.depth.passed or history.steps >= _MOST_WHOLE_STEPS * self._scale
        return bool(self.lockstep or history.stated_epochs) or history.epochs > 1 or is_long

    def should_renew(self) -> bool:
        """Return whether a pass begins with a real batch. The last epoch's does, as a curriculum peaks there."""
        return self.renewals.has_left() or self._is_in_last_epoch()

    def should_refresh(self) -> bool:
        """Return whether a call is computed only because its numbers have changed. New shapes come first."""
        return self.renewals.has_left(0.5) or self._is_in_last_epoch()

    def should_count(self) -> bool:
        return self.lockstep.counts if self.lockstep else self.counting.has_left()

    @property
    def spare_batches(self) -> int:
        return self.lockstep.spare_batches if self.lockstep else 0

    @property
    def most_whole_steps(self) -> float:
        """How far a run is replayed on any machine for an event, or a failure, that no jump can be trusted with."""
        return _MOST_WHOLE_STEPS * self._scale

    def wants_replay(self) -> bool:
        history = self._history
        if self.spec.real_steps is not None:
            return history.steps >= self.spec.real_steps
        if history.left_out_from is not None and (
            history.steps >= LEAST_REAL_STEPS or (history.calls > LEAST_REAL_STEPS and not history.training_cost)
        ):
            return True  # further steps would tell nothing of the values
        if math.isinf(self._scale):
            return history.epochs > 1  # every sample has been through the model
        if history.backwards and history.steps < LEAST_REAL_STEPS:
            return not self.is_in_first_steps()
        if self._real_end is None and (history.calls > 1 or history.steps):  # its first loader has been scanned
            self._real_end = Deadline(self.clock.depth.left * _REAL_SHARE)
        return history.cost > self._real_cost() * self._scale or bool(self._real_end and self._real_end.passed)

    def wants_jump(self) -> bool:
        if self.spec.whole_steps is not None:
            return self._history.steps >= self.spec.whole_steps
        return self._history.steps >= self._whole_steps() or self._whole_end.passed

    def _real_cost(self) -> float:
        """Return what the real steps may cost in all. A run of unknown length may end only by learning."""
        history = self._history
        step_cost = history.training_cost / max(1, history.steps)
        worthwhile = min(history.planned_steps or history.first_epoch_steps or 0, _DIVERGING_STEPS)
        is_cheap = step_cost * worthwhile <= _MOST_REAL_COST * self._scale
        return _MOST_REAL_COST if is_cheap or self.spec.is_timed else _FEW_REAL_COST

    def _whole_steps(self) -> float:
        is_longer = (self._history.planned_steps or 0) > _MOST_WHOLE_STEPS * self._scale
        return self._scale * (_FIRST_WHOLE_STEPS if is_longer else _MOST_WHOLE_STEPS)

    def _seconds_to_the_end(self) -> float:
        history = self._history
        if len(self._epochs_began_at) < 2 or history.epochs > (history.stated_epochs or 0):
            return math.inf
        epoch_s = min(later - earlier for earlier, later in itertools.pairwise(self._epochs_began_at))
        return epoch_s * ((history.stated_epochs or 0) - history.epochs + 1)

    def _is_in_last_epoch(self) -> bool:
        return self._history.epochs + 1 == self._history.stated_epochs
