"""Try a split's suspect samples in a training loop, and blame those that fail among good ones."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._core.errors import BatchUnavailable
from preflight._loop.run import Run
from preflight._loop.trial import Loop, TrialRecord, TrialSpec
from preflight._search.bisector import Bisector, Fault
from preflight._search.edge_cases import edge_cases, typical_samples
from preflight._search.traits import Trait
from preflight._stages import evidence
from preflight._stages.data import DataChecks
from preflight._step.bounds import Bound
from preflight._step.diagnose import Diagnosis
from preflight._step.failures import StepFailure
from preflight._step.job import Job
from preflight._tensors.cost import CALL
from preflight._tensors.fields import is_plain, map_leaves, tensors
from preflight._tensors.torch_internals import BatchNorm

NARROW = 4  # samples of the least batch that is tried in place of a slow one
_TRIAL_COST = 2.0  # a step that would cost more is tried on a narrower batch
_BYTE_COST = 1e-7  # to read, collate and hand over a byte of a sample
_FEW_ROWS_COST = 10.0  # of the one step that a hollow run computes
_REDRAWS = 8  # of a batch that holds NaN, to see whether chance put it there


class Trials:
    def __init__(self, data: DataChecks, job: Job, run: Run, loop: Loop, deadline: Deadline) -> None:
        self.data, self.split, self.job, self.run, self.loop = data, data.split, job, run, loop
        self.bisector = Bisector(data.batches, self._trial, deadline, self._report, loop.reset)
        self.tried: set[int] = set()
        self.out_of_memory = False
        self.watched = TrialRecord()  # of the passing batch
        self.full_cost = 0.0  # of a step for each of its samples, if all were computed
        self._diagnoses: dict[Fault, Diagnosis] = {}

    def find_passing_batch(self) -> None:
        bisector, size = self.bisector, self.split.plan.batch_size
        if not bisector.find_passing_batch() and bisector.trial_batch_size < size and not bisector.faults:
            bisector.trial_batch_size = size
            bisector.find_passing_batch()

    def watch_passing_batch(self) -> None:
        """Learn what a step costs, and the bounds that it puts on the batch's fields."""
        with contextlib.suppress(BatchUnavailable):
            self.watched = self._try(
                self._batch(self.bisector.passing_batch), self.bisector.passing_seed, is_watched=True
            )
        self.loop.reset()

    def called(self) -> evidence.Called:
        bisector = self.bisector
        passing = bisector.passing_batch, self.full_cost
        return evidence.Called(self.split, self.job, self.run, *passing, self._calls_on, self.loop.ready)

    def compute_few_rows(self) -> TrialRecord:
        """Give a hollow run's rules their arithmetic, on as many samples as can be afforded."""
        passing, size = self.bisector.passing_batch, self.split.plan.batch_size
        least = 2 if any(isinstance(layer, BatchNorm) for layer in self.run.names) else 1
        rows = min(size, NARROW, max(least, int(_TRIAL_COST / max(self.full_cost, CALL))))
        is_affordable = self.full_cost * rows <= _FEW_ROWS_COST * budget.current().scale
        if not passing or not is_affordable or self.run.device.hollow.has_hollow_weights:
            return TrialRecord()
        with contextlib.suppress(BatchUnavailable):
            options = {"is_on_few_rows": True, "updates": True}
            trial = self._try(self._batch(passing[:rows]), self.bisector.passing_seed, **options)
            if trial.failure and trial.failure.how == "nonfinite":
                others = np.resize(typical_samples(self.data.batches)[::-1], rows).tolist()
                again = self._try(self._batch(others), 0, is_watched=True, seeks_nonfinite=True, **options).result
                if again and again.failure and again.failure.how == "nonfinite":
                    fault, found = Fault(again.failure, "always", others, 0), again.diagnosis or Diagnosis("nonfinite")
                    self.split.sink.observe(
                        evidence.StepFailed(self.split, fault, again.failure, found, rows=rows if rows < size else None)
                    )
            if trial.is_computed:
                self.split.sink.record("device", computed_rows=rows)
            return trial
        return TrialRecord()

    def step_on(self, indices: list[int], batch: Any, seed: int) -> StepFailure | None:
        """Like `step`, but in the state that the last one left, as in an epoch."""
        return self.step(indices, batch, seed)

    def _try(self, batch: Any, seed: int, **options: Any) -> TrialRecord:
        hollow = self.run.device.hollow
        spec = TrialSpec(self.split.name, seed, is_hollow=hollow.is_triggered, **options)
        trial = self.loop.try_batch(batch, spec)
        if trial.result and trial.result.doubt == "values" and hollow.has_left_out and not spec.is_watched:
            trial = self.loop.try_batch(batch, dataclasses.replace(spec, is_watched=True))  # which may prove it
        if trial.result and trial.result.doubt == "values" and hollow.has_left_out:
            self.split.sink.skip(
                "step", f"{self.split.name}: a step raised {trial.failure}, which may come of made-up values"
            )
            raise BatchUnavailable
        return trial

    def _batch(self, indices: list[int]) -> Any:
        return self.data.batches.form(indices, self.bisector.passing_seed).batch

    def _trial(self, indices: list[int], seed: int) -> StepFailure | None:
        self.split.sink.progress(f"{self.split.name} samples tried on the model", len(self.tried), None)
        failure = self.step(indices, self.data.batches.form(indices, seed).batch, seed)
        self.tried.update(indices)
        return failure

    def _calls_on(self, indices: list[int]) -> list[tuple[torch.nn.Module, Any]] | None:
        self.loop.reset()
        trial = self._try(self._batch(indices), 0, captures_calls=True)
        modules = {name: module for module, name in self.run.names.items()}
        return None if trial.result else [(modules[name], each) for name, each in trial.calls if name in modules]

    def _diagnose(self, fault: Fault, sequence: Sequence[list[int]] = (), updates: bool = False) -> Diagnosis:
        """Run a failure again, watched. The plain run came first because watching can change what happens.

        It is that of the last batch of `sequence`, which by default is the fault's alone.
        """
        failure, (*before, last) = fault.failure, sequence or [fault.batch]
        assert isinstance(failure, StepFailure)
        is_nonfinite = failure.how == "nonfinite"
        found = Diagnosis("nonfinite" if is_nonfinite else "other", failure.module)
        if failure.how != "error" and (updates or not is_nonfinite):
            return found
        with contextlib.suppress(BatchUnavailable):
            self.loop.reset()
            for indices in before:
                self._try(self.data.batches.form(indices, fault.seed).batch, fault.seed, updates=updates)
            formed = self.data.batches.form(last, fault.seed)
            again = self._try(
                formed.batch, fault.seed, updates=updates, is_watched=True, seeks_nonfinite=is_nonfinite
            ).result
            if again and again.failure and again.diagnosis:
                if (again.failure.how, again.failure.phase) == (failure.how, failure.phase) or again.diagnosis.role:
                    found = again.diagnosis
                    found.module, found.source = found.module or failure.module, found.source or failure.source
                    if fault.scope == "always" and len(typical_samples(self.data.batches)):
                        self._name_samples(fault, found, again.bound, formed.batch)
            self.loop.reset()
        return found

    def narrow_trials(self, sample_cost: float) -> None:
        """Narrow the batches where a whole one is costly to step or slow to read. Narrow ones find the same samples."""
        self.bisector.sample_cost, size = sample_cost, self.split.plan.batch_size
        each, allowed = max(sample_cost, self.data.batches.slow_read_s), _TRIAL_COST * budget.current().scale
        if is_hollow := self.run.device.hollow.is_triggered:  # the step costs the same at any width, but not its data
            records = self.split.records
            each = max(self.data.batches.slow_read_s, _BYTE_COST * records.sample_bytes / max(1, records.described))
        if size >= 4 * NARROW and each * size > allowed:
            self.bisector.trial_batch_size = max(1, int(allowed / each) // NARROW) * NARROW
        if is_hollow:
            self.bisector.sample_cost = each + sample_cost * size / self.bisector.trial_batch_size

    def check_suspects(self) -> None:
        stepping = self.bisector.deadline
        self._check_bounds(budget.TRYING_SUSPECTS.of(stepping))
        if self.bisector.passing_batch and (left := self.bisector.test_edge_cases(edge_cases(self.split), stepping)):
            self.split.sink.skip("unusual samples", f"{self.split.name}: no time for {left:,} unusual samples")

    def step(self, indices: list[int], batch: Any, seed: int) -> StepFailure | None:
        nonfinite = nonfinite_fields(batch)  # before the step, which may write to the batch
        failure = self._try(batch, seed, samples=indices).failure
        if failure and failure.is_out_of_gpu_memory:
            self.out_of_memory = True  # the memory stage reports it, with the size that fits
            raise BatchUnavailable
        if failure and self._blame_draw(Fault(failure, "samples", indices, seed), batch, nonfinite):
            raise BatchUnavailable
        return failure

    def _blame_draw(self, fault: Fault, batch: Any, nonfinite: list[str]) -> bool:
        """Report a failure that comes of a NaN which a random draw put in the batch. Returns whether it was one."""
        unseen = [name for name in nonfinite if not self._is_known_nonfinite(name, fault.batch)]
        if not unseen or fault.failure.how == "hang":
            return False
        redrawn = (self.data.batches.redraw(fault.batch, self.bisector.new_seed()).batch for _ in range(_REDRAWS))
        field = next((name for again in redrawn for name in unseen if name not in nonfinite_fields(again)), None)
        if field is None or self._try(_without_nan(batch), fault.seed).failure:
            return False
        fault.trait, fault.by_chance = Trait(field, "nonfinite", "holds NaN or infinity", np.empty(0, np.int64)), True
        self._diagnoses[fault] = Diagnosis("nonfinite" if fault.failure.how == "nonfinite" else "other")
        self.bisector.add(fault)
        return True

    def _is_known_nonfinite(self, field: str, indices: list[int]) -> bool:
        """Whether the scan saw such a value in one of these samples, and another read shows it again."""
        records = self.split.records
        # A collate function may rename a field.
        columns = records.columns(field) or [column for _, column in records.all_columns()]
        flagged = (column.indices[column.nonfinite > 0] for column in columns if column.nonfinite is not None)
        if not (seen := [index for samples in flagged for index in np.intersect1d(indices, samples).tolist()]):
            return False
        again = self.data.batches.redraw(seen, self.bisector.new_seed())
        return again.failure is not None or field in nonfinite_fields(again.batch)

    def _check_bounds(self, deadline: Deadline) -> None:
        has_failed = self.split.sink.standing.has_failed(self.split.name)
        bounds = [bound for bound in self.watched.bounds if not (bound.silent and has_failed)]
        for bound, samples in self.data.screen(bounds, deadline).items():
            if bound.silent:
                self.split.sink.observe(evidence.TargetsOutside(self.split, bound, samples))
            elif self.bisector.passing_batch:
                self.bisector.confirm(_outside(bound, samples))

    def _report(self, fault: Fault) -> None:
        if fault not in self._diagnoses:
            if self._is_artefact_of_width(fault):
                self.bisector.faults.remove(fault)
                return
            self._diagnoses[fault] = self._diagnose(fault)
        assert isinstance(fault.failure, StepFailure)
        found = self._diagnoses[fault]
        failure = dataclasses.replace(fault.failure, text=found.text or fault.failure.text)
        self.split.sink.observe(self._evidence(fault, failure, found))

    def _evidence(self, fault: Fault, failure: StepFailure, found: Diagnosis) -> evidence.StepFailed:
        return evidence.StepFailed(self.split, fault, failure, found, self.job.advice, key=("step", id(fault)))

    def _is_artefact_of_width(self, fault: Fault) -> bool:
        size = self.split.plan.batch_size
        if (
            self.bisector.trial_batch_size == size
            or len(fault.batch) != self.bisector.trial_batch_size
            or fault.scope == "unrepeated"
        ):
            return False
        fill = typical_samples(self.data.batches).tolist() or fault.batch
        with contextlib.suppress(BatchUnavailable):
            return self._trial(fault.batch + np.resize(fill, size - len(fault.batch)).tolist(), fault.seed) is None
        return False

    def _name_samples(self, fault: Fault, found: Diagnosis, bound: Bound | None, batch: Any) -> None:
        """No batch passes, so there are no good samples to compare with. The cause may still say which are bad."""
        if found.cause == "range" and bound:
            samples = self.data.screen([bound], budget.TRYING_SUSPECTS.of(self.bisector.deadline)).get(bound)
            if samples and self._others_pass(samples, fault.seed):
                fault.samples, fault.trait = samples, _outside(bound, samples)
        elif found.nonfinite_fields and not self._try(_without_nan(batch), fault.seed).failure:
            flagged = [
                (n, c) for n, c in self.split.records.all_columns() if c.nonfinite is not None and c.nonfinite.any()
            ]
            flagged.sort(key=lambda item: not np.any(item[1].nonfinite & 1))  # type: ignore[operator]
            for name, column in flagged[:1]:
                fault.trait = Trait(name, "nonfinite", "holds NaN or infinity", column.indices[column.nonfinite > 0])  # type: ignore[operator]
                fault.samples = set(fault.trait.indices.tolist())

    def _others_pass(self, suspects: set[int], seed: int) -> bool:
        others = [index for index in typical_samples(self.data.batches).tolist() if index not in suspects]
        return bool(others) and self._trial(np.resize(others, self.bisector.trial_batch_size).tolist(), seed) is None


def nonfinite_fields(batch: Any) -> list[str]:
    dense = ((name, t) for name, t in tensors(batch) if is_plain(t))
    # A sum is the quickest way to see one, but it can overflow by itself. Floats of one byte have no sum.
    floats = ((name, t) for name, t in dense if t.is_floating_point() and t.element_size() > 1)
    return [name for name, t in floats if not t.sum().isfinite() and not t.isfinite().all()]


def _outside(bound: Bound, samples: set[int]) -> Trait:
    words = f"has a value outside {bound.low} to {bound.high:,}"
    return Trait(bound.field, "value", words, np.array(sorted(samples)))


def _without_nan(batch: Any) -> Any:
    return map_leaves(batch, lambda leaf: leaf.nan_to_num(0.5, 1, -1) if isinstance(leaf, torch.Tensor) else leaf)
