"""Try a chosen batch in a training loop. It has passed when the loop has used it, and asks for another."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, Protocol

from preflight._core import debug
from preflight._device.footprint import Footprint
from preflight._loop.callback import LoopCallback
from preflight._loop.calls import Call
from preflight._loop.run import Run
from preflight._loop.run_result import RunResult
from preflight._step.bounds import Bound
from preflight._step.events import Event, Kind
from preflight._step.failures import StepFailure
from preflight._step.losses import LossDoubt
from preflight._step.movement import Movement, Moves
from preflight._step.trace import Place
from preflight._system.patch import patched
from preflight._tensors.seeds import seed_globals

_MOST_CAPTURED = 4  # calls of one trial


@dataclass(frozen=True)
class TrialSpec:
    split: str
    seed: int
    samples: Sequence[int] = ()
    is_watched: bool = False
    seeks_nonfinite: bool = False
    captures_calls: bool = False
    is_hollow: bool = False  # large arithmetic is left out from its start
    is_on_few_rows: bool = False  # and so is computed, if it can be, though the run is hollow
    updates: bool = False  # a generated loop steps its optimizers. A script always does
    goes_on: bool = False  # if it passes, the next trial is the same loop's next step
    accumulates: bool = False  # the loop does, so a bad gradient shows before any update
    uses: int = 1  # of the batch, one after the other


@dataclass
class TrialRecord:
    result: RunResult | None = None  # None if the batch has passed
    has_left: bool = False  # the loop has gone on to another loader, and may take an epoch to come back
    calls: list[tuple[str, Any]] = field(default_factory=list)  # each module's name, with `[args, kwargs]`
    footprints: dict[str, Footprint] = field(default_factory=dict)  # on a simulated GPU: training's and validation's
    # If it was on few rows:
    is_computed: bool = False  # its loss and its gradients were
    moves: list[Moves] = field(default_factory=list)
    # If it was watched:
    bounds: list[Bound] = field(default_factory=list)
    doubts: dict[tuple[str, Place], LossDoubt] = field(default_factory=dict)
    cost: float = 0.0  # if all were computed
    paid_cost: float = 0.0

    @property
    def failure(self) -> StepFailure | None:
        return self.result.failure if self.result else None


class Loop(Protocol):
    """A training loop that takes batches of our own making: a script's, or a generated one."""

    obstacle: str | None  # why it takes no more, through no fault of the job

    def try_batch(self, batch: Any, spec: TrialSpec) -> TrialRecord:
        """Run one step. Raises BatchUnavailable if none can be run."""

    def reset(self) -> None:
        """Undo what earlier steps have left."""

    def ready(self, split: str) -> contextlib.AbstractContextManager[Any]:
        """Return the context in which its networks can be called here, in the mode of a split."""


class Trial(LoopCallback):
    """Sets a run up for one trial, and takes down its record."""

    kinds = frozenset({Kind.BACKWARD})

    def __init__(self, run: Run, spec: TrialSpec, keep: Callable[[Any], Any] = lambda arguments: arguments) -> None:
        self._run, self.spec, self._keep, self.record = run, spec, keep, TrialRecord()
        run.watch.end()
        if spec.is_watched:
            run.watch.start_anew()
        if run.memory:
            run.memory.take_highest()  # those are of what came before
        run.watches_everything, run.watch.seeks_nonfinite = spec.is_watched, spec.seeks_nonfinite
        seed_globals(spec.seed)
        hollow, self._stack = run.device.hollow, contextlib.ExitStack()
        hollow.is_triggered |= spec.is_hollow
        self._left_out = hollow.count
        self._movement = Movement(run.device.suspended, is_due=lambda step: step == 0)
        if spec.is_on_few_rows:
            self._stack.enter_context(patched([(hollow, "is_triggered", False), (hollow, "most_call_cost", math.inf)]))
            self._stack.enter_context(run.events.observing(self, self._movement))

    def after(self, event: Event) -> None:
        self.record.is_computed = self._run.device.hollow.count == self._left_out

    def call_begins(self, call: Call) -> None:
        name, calls = self._run.names.get(call.module), self.record.calls
        if self.spec.captures_calls and name is not None and len(calls) < _MOST_CAPTURED:
            with debug.suppress(Exception), self._run.unwatched(), self._run.device.suspended():
                calls.append((name, self._keep([list(call.args), call.kwargs])))

    def finish(self, result: RunResult | None = None) -> TrialRecord:
        run, record = self._run, self.record
        run.watch.end()
        self._stack.close()
        record.moves = self._movement.moves
        record.result, record.footprints = result, run.memory.take_highest() if run.memory else {}
        if self.spec.is_watched:
            record.bounds, record.doubts, record.cost = list(run.watch.bounds), run.watch.doubts, run.watch.cost
            record.paid_cost = run.watch.paid_cost
        return record
