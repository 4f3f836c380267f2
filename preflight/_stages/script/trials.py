"""One loader's suspect samples, through the script's own loop."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._core.errors import BatchUnavailable
from preflight._data.batches import CollateResult
from preflight._device.footprint import Footprint
from preflight._loop.run import Run
from preflight._loop.run_result import RunResult
from preflight._loop.trial import TrialRecord
from preflight._search.bisector import Fault
from preflight._stages import evidence
from preflight._stages.script.forks import Forks
from preflight._stages.script.launch import Launch
from preflight._stages.script.loaders import SeenLoader
from preflight._stages.trials import Trials
from preflight._step.diagnose import Diagnosis
from preflight._step.failures import StepFailure
from preflight._step.job import Job
from preflight._tensors.cost import COSTLY_STEP, can_probe

_ACCUMULATING = 1.5  # backward passes for each step


class ScriptTrials(Trials):
    def __init__(
        self, seen: SeenLoader, job: Job, launch: Launch, run: Run, result: RunResult, deadline: Deadline
    ) -> None:
        assert seen.data is not None
        self._seen, self._result, self._forks = seen, result, Forks(seen, launch, run)
        super().__init__(seen.data, job, run, self._forks, deadline)
        self.has_explained = False  # the failure that ended the script, which has then been reported
        self.has_repeated = False  # that failure, in a step that was not watched

    def close(self) -> None:
        self._forks.close()

    def open(self) -> bool:
        """Find a batch that passes, and learn its bounds. Returns whether further trials can tell anything."""
        self.narrow_trials(
            0.0 if self.run.device.needs_guard else self.run.history.batch_cost / self.split.plan.batch_size
        )
        self.full_cost = self.run.history.full_batch_cost / self.split.plan.batch_size
        self.find_passing_batch()
        if self.run.history.batch_cost > COSTLY_STEP and self.run.watch.bounds:
            self.watched.bounds = list(self.run.watch.bounds)  # those of its own first step
        elif self.bisector.passing_batch:
            self.watch_passing_batch()
        return bool(self.bisector.passing_batch)

    def look_into(self, batches: Iterable[list[int]]) -> None:
        """Look for the samples that ended the script, among its last batches."""
        for batch in batches:
            if not self.has_explained:
                self.bisector.test(batch, natural=True)

    def footprint_of(self, form: Callable[[], CollateResult]) -> Footprint | None:
        """Return what the loop holds on the simulated GPU for a batch, or None if that cannot be tried."""
        uses = 2 if self.split.name == "train" else 1  # a loop's variables keep some of a step until the next is made
        if not self.bisector.passing_batch or not can_probe(uses * self.run.history.batch_cost):
            return None
        with contextlib.suppress(BatchUnavailable, budget.OutOfTime):
            trial = self._try(form().batch, self.bisector.passing_seed, uses=uses)
            return None if trial.result else trial.footprints.get(self.split.name)
        return None

    @property
    def accumulates(self) -> bool:
        return self.run.history.backwards > _ACCUMULATING * self.run.history.steps

    @property
    def obstacle(self) -> str:
        return self._forks.obstacle or "no batch of our own making passed in the script's loop"

    def step_on(self, indices: list[int], batch: Any, seed: int) -> StepFailure | None:
        """A failure counts only if it recurs as the loop's first step: these steps are not the run's own."""
        has_failed = self._try(batch, seed, goes_on=True).result is not None
        self.tried.update(indices)
        return self.step(indices, batch, seed) if has_failed else None

    def _try(self, batch: Any, seed: int, is_watched: bool = False, **options: Any) -> TrialRecord:
        if not is_watched:
            budget.require_time()
        is_guarded = is_watched or self.run.device.needs_guard
        trial = super()._try(batch, seed, is_watched=is_guarded, accumulates=self.accumulates, **options)
        self.has_repeated |= not is_watched and self._is_the_scripts(trial.failure)
        return trial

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
