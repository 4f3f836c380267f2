"""One split's batches through the model: first what is sure to work, then what is suspect, then all the rest."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable
from typing import Any

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._core.errors import BatchUnavailable
from preflight._search.bisector import Fault
from preflight._search.edge_cases import typical_samples
from preflight._stages import evidence
from preflight._stages.data import DataChecks
from preflight._stages.trials import NARROW, Trials, nonfinite_fields
from preflight._step.advice import advise
from preflight._step.bounds import Bound
from preflight._step.cost import COSTLY_STEP, CostCounter
from preflight._step.diagnose import Diagnosis, diagnose
from preflight._step.failures import StepFailure
from preflight._step.retained_graph import find_retained_graph
from preflight._step.runner import StepRunner
from preflight._step.trace import Trace
from preflight._step.wiring import WiredStep
from preflight._system import host

_OPENING_STEPS = 3
_RETAINING_STEPS = 16  # after which a graph that grows with each step is told from one that is kept once
_STEPS_TO_SPARE = 20  # that must fit in the time that is left, for one to be spent on timing alone


class StepChecks(Trials):
    def __init__(self, data: DataChecks, runner: StepRunner, deadline: Deadline) -> None:
        super().__init__(data, deadline, runner.reset, runner.job.advice)
        self.runner, self.trace = runner, Trace(runner)
        self.step_s: float | None = None
        runner.on_assertion = lambda *facts: data.split.sink.observe(evidence.KernelAsserted(*facts))

    def open(self) -> bool:
        """Find a batch that passes, and learn from it. Returns whether further steps can tell anything."""
        self._choose_width()
        with budget.overtime() if self.split.name == "train" else budget.stage():  # however late, one batch is stepped
            if (
                not self.bisector.find_passing_batch()
                and self.bisector.trial_batch_size < self.split.plan.batch_size
                and not self.bisector.faults
            ):
                self.bisector.trial_batch_size = self.split.plan.batch_size
                self.bisector.find_passing_batch()
        while (
            not self.bisector.passing_batch
            and not self.bisector.faults
            and self.out_of_memory
            and self.bisector.trial_batch_size > 1
        ):
            self.bisector.trial_batch_size, self.out_of_memory = (
                self.bisector.trial_batch_size // 2,
                False,
            )  # the other checks can still be made
            self.bisector.find_passing_batch()
        if not self.bisector.passing_batch:
            if self.out_of_memory and self.runner.device.is_short_of(self.split.settings.machine):
                self.split.sink.skip(
                    "step", f"{self.split.name}: no batch fits on this GPU, and `machine` names others"
                )
            elif self.out_of_memory:
                self.split.sink.observe(evidence.OutOfMemory(self.split.name, 1, 0, self.runner.device.name))
            elif not self.bisector.faults and not self.runner.obstacle:
                self.split.sink.skip("step", f"{self.split.name}: no batch could be formed")
            return False
        with contextlib.suppress(BatchUnavailable):
            self.runner.run(
                self.split.name,
                self._batch(self.bisector.passing_batch),
                self.bisector.passing_seed,
                watch=self.trace.watching,
            )
        self.bisector.sample_cost = self.trace.cost / len(self.bisector.passing_batch)
        self.runner.reset()
        return True

    def run_in_a_row(self, update: bool) -> bool:
        """Some faults need a second step, or the optimizer's. Returns whether the steps passed."""
        passing_batch, times = self.bisector.passing_batch, []
        with contextlib.suppress(BatchUnavailable):
            for number in range(_OPENING_STEPS - (self.trace.cost > COSTLY_STEP)):
                batch = self._batch(passing_batch)
                nonfinite = nonfinite_fields(batch)
                failure, seconds = self.runner.timed(self.split.name, batch, self.bisector.passing_seed, update)
                if failure and self._blame_draw(
                    Fault(failure, "samples", passing_batch, self.bisector.passing_seed), batch, nonfinite
                ):
                    continue
                if failure and failure.is_out_of_gpu_memory:
                    break  # the memory stage reports it
                if failure:
                    self._report_sequence(
                        Fault(failure, "later" if number else "always", passing_batch, self.bisector.passing_seed),
                        [passing_batch] * number,
                        update,
                    )
                    return failure.phase in ("optimizer", "weight")
                times.append(seconds)
            if (
                times
                and self.bisector.deadline.left > _STEPS_TO_SPARE * min(times)
                and not self.runner.device.simulated
            ):
                batch, seed = self._batch(passing_batch), self.bisector.passing_seed
                failure, seconds = self.runner.timed(self.split.name, batch, seed, update, checks_values=False)
                times += [] if failure else [seconds]
        self.step_s = min(times) if times and self.bisector.trial_batch_size == self.split.plan.batch_size else None
        return True

    def check_short_batches(self) -> None:
        """Between two full batches, as at the turn of an epoch: a model may carry state from one to the next."""
        passing_batch, seed = self.bisector.passing_batch, self.bisector.passing_seed
        sizes = self.data.short_batches + sorted(set(self.split.plan.sizes.tolist()))[:1]
        sizes = [size for size in sizes if size < self.split.plan.batch_size]
        for size in sorted({size for size in sizes if size < len(passing_batch)})[:4]:
            short = passing_batch[:size]
            sequence = [short] if self.trace.cost > COSTLY_STEP else [passing_batch, short, passing_batch]
            with contextlib.suppress(BatchUnavailable):
                for number, indices in enumerate(sequence):
                    if failure := self.runner.run(self.split.name, self._batch(indices), seed, samples=indices):
                        if failure.how != "nonfinite" or not self._passes_with_others(size):
                            self._report_sequence(
                                Fault(failure, "size", passing_batch[:size], seed), sequence[: number + 1]
                            )
                        return
                self.runner.reset()
        self.split.sink.observe(evidence.ShortBatchesTried(self.split, sizes, len(passing_batch)))

    @property
    def is_obstructed(self) -> bool:
        return self.runner.obstacle is not None

    def step_on(self, indices: list[int], batch: Any, seed: int) -> StepFailure | None:
        failure = self.step(indices, batch, seed)
        if self.split.name == "train" and self.runner.steps_since_reset == _RETAINING_STEPS:
            self._check_retained_graph()
        return failure

    def _check_retained_graph(self) -> None:
        runner, plan, machine = self.runner, self.split.plan, self.split.settings.machine
        if (retained := find_retained_graph(runner.job.models, _RETAINING_STEPS)) is None:
            return
        runner.reset()  # or the sweep itself would fill the memory
        stated = machine.gpu_memory_gib or (None if runner.device.is_cuda else machine.ram_gib)
        limit = stated * 2**30 if stated else runner.device.capacity() or host.total_memory()
        each = retained.bytes_per_step * plan.batch_size / self.bisector.trial_batch_size
        on_gpu = runner.device.is_cuda or bool(machine.gpu_memory_gib)
        self.split.sink.observe(evidence.GraphsRetained(self.split, retained.path, each, limit, on_gpu, key="retained"))

    def _run(self, batch: Any, seed: int, samples: Any = ()) -> StepFailure | None:
        return self.runner.run(self.split.name, batch, seed, samples=samples)

    def _bounds(self) -> Iterable[Bound]:
        return self.trace.bounds

    def _trial(self, indices: list[int], seed: int) -> StepFailure | None:
        batch = self.data.batches.form(indices, seed).batch
        if not self.tried and isinstance(step := self.runner.job.steps[self.split.name], WiredStep):
            spare = self.data.batches.form(indices, seed).batch if self.runner.job.wrappers else batch
            wrapped = self.runner.as_wrapped(self.split.name, spare)
            step.require_fields(self.runner.job.model, wrapped, lambda: self._advice_in_words(batch))
        self.split.sink.progress(f"{self.split.name} samples tried on the model", len(self.tried), None)
        if self.bisector.passing_batch and len(indices) != len(self.bisector.passing_batch):
            self.runner.reset()
        failure = self.step(indices, batch, seed)
        self.tried.update(indices)
        self.split.sink.cover(self.split.name, stepped=len(self.tried))
        if self.bisector.passing_batch and len(indices) != len(self.bisector.passing_batch):
            self.runner.reset()
        return failure

    def _advice_in_words(self, batch: Any) -> str | None:
        advice = advise(self.runner, self.split.name, batch)
        return f"{advice.problem} To describe this job, {advice.fix}" if advice else None

    def _batch(self, indices: list[int]) -> Any:
        return self.data.batches.form(indices, self.bisector.passing_seed).batch

    def _choose_width(self) -> None:
        """Count the operations of a step on a few samples, to know whether whole batches can be tried."""
        split, size, bisector = self.split, self.split.plan.batch_size, self.bisector
        typical = typical_samples(self.data.batches)
        if size < 4 * NARROW or split.settings.full or self.runner.device.needs_guard or len(typical) < NARROW:
            return
        with contextlib.suppress(BatchUnavailable):
            batch, counter = self._batch(typical[:NARROW].tolist()), CostCounter()
            if not self.runner.run(split.name, batch, 0, watch=lambda _: counter):
                self.narrow_trials(counter.cost / NARROW)
        if (narrow := bisector.trial_batch_size) < size:
            reason = f"{split.name}: steps ran on {narrow} samples, as {size} would take too long on a CPU"
            split.sink.skip("full batches", reason)
        self.runner.reset()

    def _passes_with_others(self, size: int) -> bool:
        """A NaN in a tiny batch may come from its samples, as when no token is masked. The edge cases judge that."""
        others = typical_samples(self.data.batches)[: 8 * size].tolist()
        chunks = (others[start : start + size] for start in range(0, len(others), size))
        return all(self._trial(chunk, self.bisector.new_seed()) is None for chunk in chunks if len(chunk) == size)

    def _report_sequence(self, fault: Fault, sequence: list[list[int]], update: bool = False) -> None:
        before = sequence if fault.scope != "size" else sequence[:-1]
        last = fault.batch if fault.scope != "size" else sequence[-1]
        self._diagnoses[fault] = self._diagnose_after(fault, before, last, update)
        self.bisector.add(fault)

    def _diagnose(self, fault: Fault) -> Diagnosis:
        return self._diagnose_after(fault, [], fault.batch)

    def _diagnose_after(
        self, fault: Fault, before: list[list[int]], last: list[int], update: bool = False
    ) -> Diagnosis:
        """Run the failure again, watched. The plain run came first because watching can change what happens."""
        failure, name = fault.failure, self.split.name
        assert isinstance(failure, StepFailure)
        found = Diagnosis("nonfinite" if failure.how == "nonfinite" else "other", failure.module)
        if failure.how == "hang" or failure.phase == "weight" or (failure.how == "nonfinite" and update):
            return found
        with contextlib.suppress(BatchUnavailable):
            self.runner.reset()
            for indices in before:
                self.runner.run(name, self.data.batches.form(indices, fault.seed).batch, fault.seed, update)
            formed = self.data.batches.form(last, fault.seed)
            trace = Trace(self.runner, seek_nonfinite=failure.how == "nonfinite")
            if again := self.runner.run(name, formed.batch, fault.seed, update, trace.watching):
                if (again.how, again.phase) == (failure.how, failure.phase) or trace.broken_limit:
                    found = diagnose(again, trace, formed.batch)
                    found.module, found.source = found.module or failure.module, found.source or failure.source
            if fault.scope == "always":
                bound = trace.broken_limit and trace.provenance.bound(trace.broken_limit[0])
                self._name_samples(fault, found, bound, formed.batch)
            # Once training's steps have passed, the same wiring cannot be what is wrong in validation.
            if fault.scope == "always" and name == "train" and not self.bisector.passing_batch:
                found.advice = advise(self.runner, name, formed.batch, failure, found.cause)
            self.runner.reset()
        return found
