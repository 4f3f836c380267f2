"""One loader's suspect samples, through the script's own loop."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

import torch

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._core.errors import BatchUnavailable
from preflight._data.batches import CollateResult
from preflight._device.footprint import Footprint
from preflight._loop.callback import LoopCallback
from preflight._loop.loader_iterator import LoaderIterator
from preflight._loop.run import Run
from preflight._loop.run_result import RunResult
from preflight._loop.trial import TrialRecord, TrialSpec
from preflight._loop.trial import Trials as TrialsInTheLoop
from preflight._search.bisector import Fault
from preflight._search.edge_cases import typical_samples
from preflight._stages import evidence
from preflight._stages.script.launch import Launch
from preflight._stages.script.loaders import Counter, SeenLoader
from preflight._stages.trials import Trials
from preflight._step.bounds import Bound
from preflight._step.cost import can_probe
from preflight._step.diagnose import Diagnosis
from preflight._step.failures import StepFailure
from preflight._system.fork_server import Fork, ForkLost
from preflight._tensors.packing import pack, unpack

_MOST_RESTARTS = 12  # of a script that cannot be forked. Naming one sample takes five failures, and each like it one
_SLOWER = 10  # than a real step, that a trial may be before it has hung
_ACCUMULATING = 1.5  # backward passes for each step


class LoopTrials(Trials):
    def __init__(self, seen: SeenLoader, launch: Launch, run: Run, result: RunResult, deadline: Deadline) -> None:
        assert seen.data is not None
        super().__init__(seen.data, deadline, lambda: None)
        self._seen, self._main, self._result = seen, run, result
        self._forks = _Forks(seen, launch, run)
        self._seen_bounds: dict[Bound, None] = {}
        self.has_explained = False  # the failure that ended the script, which has then been reported
        self.has_repeated = False  # that failure, in a step that was not watched

    def close(self) -> None:
        self._forks.close()

    def open(self) -> bool:
        """Find a batch that passes, and learn its bounds. Returns whether further trials can tell anything."""
        bisector, size = self.bisector, self.split.plan.batch_size
        self.narrow_trials(0.0 if self._main.device.needs_guard else self._main.history.batch_cost / size)
        if not bisector.find_passing_batch() and bisector.trial_batch_size < size:
            bisector.trial_batch_size = size
            bisector.find_passing_batch()
        if bisector.passing_batch:
            with contextlib.suppress(BatchUnavailable):
                batch = self.data.batches.form(bisector.passing_batch, bisector.passing_seed).batch
                self._seen_bounds = dict.fromkeys(self._try(batch, bisector.passing_seed, is_watched=True).bounds)
        return bool(bisector.passing_batch)

    def look_into(self, batches: Iterable[list[int]]) -> None:
        """Look for the samples that ended the script, among its last batches."""
        for batch in batches:
            if not self.has_explained:
                self.bisector.test(batch, natural=True)

    def calls_on(self, indices: list[int]) -> list[tuple[torch.nn.Module, Any]] | None:
        """Return the loop's outermost calls on a batch, each with its arguments, or None if it fails."""
        batch = self.data.batches.form(indices, self.bisector.passing_seed).batch
        trial = self._try(batch, 0, captures_calls=True)
        modules = {name: module for module, name in self._main.names.items()}
        calls = [(modules[name], unpack(packed)) for name, packed in trial.calls if name in modules]
        return None if trial.result else calls

    def footprint_of(self, form: Callable[[], CollateResult]) -> Footprint | None:
        """Return what the loop holds on the simulated GPU for a batch, or None if that cannot be tried."""
        uses = 2 if self.split.name == "train" else 1  # a loop's variables keep some of a step until the next is made
        if not self.bisector.passing_batch or not can_probe(uses * self._main.history.batch_cost):
            return None
        with contextlib.suppress(BatchUnavailable):
            trial = self._try(form().batch, self.bisector.passing_seed, uses=uses)
            return None if trial.result else trial.footprints.get(self.split.name)
        return None

    @property
    def accumulates(self) -> bool:
        return self._main.history.backwards > _ACCUMULATING * self._main.history.steps

    @property
    def obstacle(self) -> str:
        return self._forks.obstacle or "no batch of our own making passed in the script's loop"

    @property
    def is_obstructed(self) -> bool:
        return self._forks.obstacle is not None

    def step_on(self, indices: list[int], batch: Any, seed: int) -> StepFailure | None:
        """A failure counts only if it recurs as the loop's first step: these steps are not the run's own."""
        budget.require_time()
        has_failed = self._try(batch, seed, goes_on=True).result is not None
        self.tried.update(indices)
        return self.step(indices, batch, seed) if has_failed else None

    def _run(self, batch: Any, seed: int, samples: Any = ()) -> StepFailure | None:
        budget.require_time()
        result = self._try(batch, seed).result
        if result and self._is_the_scripts(result.failure):
            self.has_repeated = True
        return result.failure if result else None

    def _try(
        self, batch: Any, seed: int, is_watched: bool = False, goes_on: bool = False, **options: Any
    ) -> TrialRecord:
        is_watched |= self._main.device.needs_guard
        spec = TrialSpec(pack(batch), seed, is_watched, accumulates=self.accumulates, **options)
        trial = self._forks.answer_to(spec, goes_on)
        if trial.result and not trial.result.failure:
            self._forks.obstacle = trial.result.reason or "the script ends before it asks for a second batch"
            raise BatchUnavailable
        return trial

    def _trial(self, indices: list[int], seed: int) -> StepFailure | None:
        self.split.sink.progress(f"{self.split.name} samples tried in the loop", len(self.tried), None)
        failure = self.step(indices, self.data.batches.form(indices, seed).batch, seed)
        self.tried.update(indices)
        return failure

    def _bounds(self) -> Iterable[Bound]:
        return self._seen_bounds

    def _is_the_scripts(self, failure: Any) -> bool:
        ended_by = self._result.failure
        return ended_by is not None and failure is not None and failure.origin == ended_by.origin

    def _report(self, fault: Fault) -> None:
        """The script's own run is the judge of what fails whatever the samples are. A trial only names samples."""
        is_the_scripts = self._is_the_scripts(fault.failure)
        if fault.scope == "always" and is_the_scripts and self._seen.source.role is None:
            self._diagnoses[fault] = self._diagnose(fault)
        elif fault.scope in ("always", "unrepeated") or (fault.scope == "size" and not is_the_scripts):
            self.bisector.faults.remove(fault)
            return
        super()._report(fault)
        self.has_explained |= is_the_scripts and fault in self.bisector.faults

    def _evidence(self, fault: Fault, failure: StepFailure, found: Diagnosis) -> evidence.StepFailed:
        failed = super()._evidence(fault, failure, found)
        if self._is_the_scripts(fault.failure) and not fault.samples:
            return dataclasses.replace(failed, moment=self._result.moment, doing=self._result.doing)
        return failed

    def _diagnose(self, fault: Fault) -> Diagnosis:
        failure = fault.failure
        assert isinstance(failure, StepFailure)
        found = Diagnosis("nonfinite" if failure.how == "nonfinite" else "other", failure.module)
        if failure.how not in ("error", "nonfinite"):
            return found
        with contextlib.suppress(BatchUnavailable):
            batch = self.data.batches.form(fault.batch, fault.seed).batch
            again = self._try(batch, fault.seed, is_watched=True, seeks_nonfinite=failure.how == "nonfinite").result
            if again and again.failure and again.diagnosis and again.failure.how == failure.how:
                found = again.diagnosis
                found.module, found.source = found.module or failure.module, found.source or failure.source
                if fault.scope == "always" and len(typical_samples(self.data.batches)):
                    self._name_samples(fault, found, again.bound, batch)
        return found


class _Forks:
    """Processes that stand at the loader's first batch: forks of a snapshot, or else new runs of the script."""

    def __init__(self, seen: SeenLoader, launch: Launch, run: Run) -> None:
        self._seen, self._launch = seen, launch
        self._limit_s = max(launch.settings.checks.hang_s, _SLOWER * (run.history.step_s or 0))
        self._stack, self._starts = contextlib.ExitStack(), itertools.count()
        self._fork: Fork | None = None
        self._has_passed = self._has_failed = False
        self.obstacle = "another thread takes its batches" if seen.is_in_a_thread else None

    def close(self) -> None:
        self._stack.close()
        self._fork = None

    def answer_to(self, spec: TrialSpec, goes_on: bool) -> TrialRecord:
        """`goes_on`: if it passes, the next trial is the same process's next step."""
        if self.obstacle:
            raise BatchUnavailable
        fork = self._fork or self._start()
        fork.send(spec)
        try:
            trial: TrialRecord = fork.receive(Deadline(self._limit_s))
        except ForkLost as lost:
            self.close()
            if not self._has_passed:
                self.obstacle = f"a copy of the script's process does not get through a step ({lost})"
                raise BatchUnavailable from None
            what = f"no answer in {self._limit_s:.3g} s" if lost.has_hung else str(lost)
            return TrialRecord(RunResult.lost(StepFailure("hang" if lost.has_hung else "crash", what)))
        self._has_passed |= trial.result is None
        self._has_failed |= trial.result is not None
        if trial.has_left and not (self._seen.snapshot or self._has_failed):  # only a culprit is worth a new start
            self.obstacle = "the script cannot be forked there, and its loop has left that loader"
        # A fork is cheap, so each trial starts from the same state.
        if trial.result or trial.has_left or (self._seen.snapshot and not goes_on):
            self.close()
        return trial

    def _start(self) -> Fork:
        if self._seen.snapshot:
            self._fork = self._stack.enter_context(self._seen.snapshot.fork())
            return self._fork
        if self._launch.again is None or (count := next(self._starts)) >= _MOST_RESTARTS:
            self.obstacle = "the script cannot be forked there, and has been started as often as it may be"
            raise BatchUnavailable
        layer = f"trial-{self._seen.number}-{count}"
        fork = self._fork = self._stack.enter_context(self._launch.again(layer, _RunToLoader(self._seen.number)))
        try:
            is_there = fork.receive(Deadline(budget.SCRIPT_BUILD_S + self._launch.settings.checks.budget_s)) is True
        except ForkLost as lost:
            self.obstacle = f"a second run of the script ended before it came to that loader ({lost})"
            raise BatchUnavailable from None
        assert is_there
        return fork


@dataclass
class _RunToLoader(LoopCallback):
    """A task: run the script up to a loader's first batch, and serve trials there."""

    number: int

    def __call__(self, launch: Launch, connection: Connection) -> None:
        self._run, self._connection, self._counter = launch.new_run(launch.spec(real_steps=1)), connection, Counter()
        self._run.callbacks.append(self)
        launch.run(self._run)

    def pass_begins(self, iterator: LoaderIterator) -> None:
        if self._counter.count(iterator) == self.number:
            TrialsInTheLoop(self._run, iterator, self._connection, is_forked=False)
            self._connection.send(True)
