"""Try a split's suspect samples on a step, whoever runs it, and blame those that fail among good ones."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._core.errors import BatchUnavailable
from preflight._search.bisector import Bisector, Fault
from preflight._search.edge_cases import edge_cases, typical_samples
from preflight._search.traits import Trait
from preflight._stages import evidence
from preflight._stages.data import DataChecks
from preflight._step.bounds import Bound
from preflight._step.diagnose import Diagnosis
from preflight._step.failures import StepFailure
from preflight._tensors.fields import map_leaves, tensors

NARROW = 4  # samples of the least batch that is tried in place of a slow one
_TRIAL_COST = 2.0  # a step that would cost more is tried on a narrower batch
_REDRAWS = 8  # of a batch that holds NaN, to see whether chance put it there


class Trials(abc.ABC):
    def __init__(self, data: DataChecks, deadline: Deadline, reset: Callable[[], None], advice: str = "") -> None:
        """`reset` undoes what earlier steps have left. `advice` is a framework's, for a step that always fails."""
        self.data, self.split, self.reset, self._advice = data, data.split, reset, advice
        self.bisector = Bisector(data.batches, self._trial, deadline, self._report, reset)
        self.tried: set[int] = set()
        self.out_of_memory = False
        self._diagnoses: dict[Fault, Diagnosis] = {}

    @property
    @abc.abstractmethod
    def is_obstructed(self) -> bool:
        """Whether no further step can be run, through no fault of the job."""

    @abc.abstractmethod
    def step_on(self, indices: list[int], batch: Any, seed: int) -> StepFailure | None:
        """Like `step`, but in the state that the last one left, as in an epoch."""

    @abc.abstractmethod
    def _run(self, batch: Any, seed: int, samples: Any = ()) -> StepFailure | None:
        """Run one step. Raises BatchUnavailable if none can be run."""

    @abc.abstractmethod
    def _trial(self, indices: list[int], seed: int) -> StepFailure | None:
        """Form a batch, and `step` on it."""

    @abc.abstractmethod
    def _diagnose(self, fault: Fault) -> Diagnosis:
        """Run a failure again, watched."""

    @abc.abstractmethod
    def _bounds(self) -> Iterable[Bound]:
        """Return those that a step puts on the batch's fields."""

    def narrow_trials(self, sample_cost: float) -> None:
        """Narrow the batches where a whole one is costly to step or slow to read. Narrow ones find the same samples."""
        self.bisector.sample_cost, size = sample_cost, self.split.plan.batch_size
        each, allowed = max(sample_cost, self.data.batches.slow_read_s), _TRIAL_COST * budget.current().scale
        if size >= 4 * NARROW and each * size > allowed:
            self.bisector.trial_batch_size = max(1, int(allowed / each) // NARROW) * NARROW

    def check_suspects(self) -> None:
        stepping = self.bisector.deadline
        self._check_bounds(budget.TRYING_SUSPECTS.of(stepping))
        if self.bisector.passing_batch and (left := self.bisector.test_edge_cases(edge_cases(self.split), stepping)):
            self.split.sink.skip("unusual samples", f"{self.split.name}: no time for {left:,} unusual samples")

    def step(self, indices: list[int], batch: Any, seed: int) -> StepFailure | None:
        nonfinite = nonfinite_fields(batch)  # before the step, which may write to the batch
        failure = self._run(batch, seed, indices)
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
        if field is None or self._run(_without_nan(batch), fault.seed):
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
        bounds = [bound for bound in self._bounds() if not (bound.silent and has_failed)]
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
        return evidence.StepFailed(self.split, fault, failure, found, self._advice, key=("step", id(fault)))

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
        elif found.nonfinite_fields and not self._run(_without_nan(batch), fault.seed):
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
    dense = ((name, t) for name, t in tensors(batch) if t.layout == torch.strided and not t.is_nested)
    # A sum is the quickest way to see one, but it can overflow by itself. Floats of one byte have no sum.
    floats = ((name, t) for name, t in dense if t.is_floating_point() and t.element_size() > 1)
    return [name for name, t in floats if not t.sum().isfinite() and not t.isfinite().all()]


def _outside(bound: Bound, samples: set[int]) -> Trait:
    words = f"has a value outside {bound.low} to {bound.high:,}"
    return Trait(bound.field, "value", words, np.array(sorted(samples)))


def _without_nan(batch: Any) -> Any:
    return map_leaves(batch, lambda leaf: leaf.nan_to_num(0.5, 1, -1) if isinstance(leaf, torch.Tensor) else leaf)
