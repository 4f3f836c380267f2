"""One split's batches through a generated loop: its first steps, its short batches, and what a trial needs there."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Sequence
from typing import Any

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._core.errors import BatchUnavailable
from preflight._loop.callback import LoopCallback
from preflight._loop.generated import GeneratedLoop
from preflight._loop.replay_policy import LEAST_REAL_STEPS
from preflight._loop.trial import TrialSpec
from preflight._search.bisector import Fault
from preflight._search.edge_cases import typical_samples
from preflight._stages import evidence
from preflight._stages.advice import advise
from preflight._stages.data import DataChecks
from preflight._stages.supervision import MOST_WATCHED
from preflight._stages.target_tracer import TargetTracer
from preflight._stages.trials import NARROW, Trials, nonfinite_fields
from preflight._step.diagnose import Diagnosis
from preflight._step.failures import StepFailure
from preflight._step.retained_graph import find_retained_graph
from preflight._step.wiring import WiredStep
from preflight._system import host
from preflight._tensors.cost import COSTLY_STEP

_MOST_SHORT_SIZES = 4  # each worker's part of a stream may end on a size of its own
_RETAINING_STEPS = 16  # after which a graph that grows with each step is told from one that is kept once
_STEPS_TO_SPARE = 20  # that must fit in the time that is left, for one to be spent on timing alone


class GeneratedTrials(Trials):
    loop: GeneratedLoop

    def __init__(self, data: DataChecks, loop: GeneratedLoop, deadline: Deadline) -> None:
        super().__init__(data, loop.job, loop.run, loop, deadline)
        self.step_s: float | None = None
        loop.on_assertion = lambda *facts: data.split.sink.observe(evidence.KernelAsserted(*facts))

    def open(self) -> bool:
        """Find a batch that passes, and learn from it. Returns whether further steps can tell anything."""
        bisector, split = self.bisector, self.split
        self._choose_width()
        with budget.overtime() if split.name == "train" else budget.stage():  # however late, one batch is stepped
            self.find_passing_batch()
        while (
            not bisector.passing_batch and not bisector.faults and self.out_of_memory and bisector.trial_batch_size > 1
        ):
            bisector.trial_batch_size //= 2  # the other checks can still be made
            self.out_of_memory = False
            bisector.find_passing_batch()
        if bisector.passing_batch:
            self.watch_passing_batch()
            rows = len(bisector.passing_batch)
            bisector.sample_cost, self.full_cost = self.watched.paid_cost / rows, self.watched.cost / rows
        elif self.out_of_memory and self.run.device.is_short_of(split.settings.machine):
            split.sink.skip("step", f"{split.name}: no batch fits on this GPU, and `machine` names others")
        elif self.out_of_memory:
            split.sink.observe(evidence.OutOfMemory(split.name, 1, 0, self.run.device.name))
        elif not bisector.faults and not self.loop.obstacle:
            split.sink.skip("step", f"{split.name}: no batch could be formed")
        return bool(bisector.passing_batch)

    def trace_targets(self, tracer: TargetTracer) -> None:
        """Step the epoch's first batches. The passing one has samples of the usual length, and perhaps no padding."""
        split, batches, passing = self.split, self.data.batches, self.bisector.passing_batch
        ordinary = (batch[: len(passing)] for batch in batches.epoch(split.settings.seed, budget.current().end))
        tried = [*itertools.islice(ordinary, 0 if split.is_stream else MOST_WATCHED - 1), passing]
        for seed, indices in enumerate(indices for indices in tried if len(indices) == len(passing)):
            if tracer.is_over or (tracer.supervision.has_watched and self.watched.paid_cost > COSTLY_STEP):
                break
            with contextlib.suppress(BatchUnavailable), self.loop.telling(tracer):
                self.loop.reset()
                self._try(batches.form(indices, seed).batch, seed, samples=indices)  # the sweep meets a failure again
            tracer.forget_step()

    def run_in_a_row(self, updates: bool, callbacks: Sequence[LoopCallback] = ()) -> bool:
        """Some faults need a second step, or the optimizer's. Returns whether the steps passed."""
        bisector, times = self.bisector, []
        passing, seed = bisector.passing_batch, bisector.passing_seed
        spec = TrialSpec(self.split.name, seed, updates=updates)
        with contextlib.suppress(BatchUnavailable):
            for number in range(LEAST_REAL_STEPS):
                batch = self._batch(passing)
                nonfinite = nonfinite_fields(batch)
                with self.loop.telling(*callbacks):
                    failure, seconds = self.loop.timed(batch, spec)
                if failure and self._blame_draw(Fault(failure, "samples", passing, seed), batch, nonfinite):
                    continue
                if failure and failure.is_out_of_gpu_memory:
                    break  # the memory stage reports it
                if failure:
                    fault = Fault(failure, "later" if number else "always", passing, seed)
                    self._report_sequence(fault, [passing] * (number + 1), updates)
                    return failure.phase in ("optimizer", "weight")
                times.append(seconds)
            if times and bisector.deadline.left > _STEPS_TO_SPARE * min(times) and not self.run.device.simulated:
                failure, seconds = self.loop.timed(self._batch(passing), spec, checks_values=False)
                times += [] if failure else [seconds]
        is_true = times and not self.run.device.hollow.has_left_out
        self.step_s = min(times) if is_true and bisector.trial_batch_size == self.split.plan.batch_size else None
        return True

    @property
    def short_sizes(self) -> list[int]:
        sizes = self.data.short_batches + sorted(set(self.split.plan.sizes.tolist()))[:1]
        return sorted({size for size in sizes if size < self.split.plan.batch_size})

    def check_short_batches(self) -> None:
        """Between two full batches, as at the turn of an epoch: a model may carry state from one to the next."""
        passing, seed = self.bisector.passing_batch, self.bisector.passing_seed
        for size in [size for size in self.short_sizes if size < len(passing)][:_MOST_SHORT_SIZES]:
            short = passing[:size]
            sequence = [short] if self.watched.paid_cost > COSTLY_STEP else [passing, short, passing]
            with contextlib.suppress(BatchUnavailable):
                for number, indices in enumerate(sequence):
                    if failure := self._try(self._batch(indices), seed, samples=indices).failure:
                        if failure.how != "nonfinite" or not self._passes_with_others(size):
                            self._report_sequence(Fault(failure, "size", short, seed), sequence[: number + 1])
                        return
                self.loop.reset()

    def step_on(self, indices: list[int], batch: Any, seed: int) -> StepFailure | None:
        failure = self.step(indices, batch, seed)
        if self.split.name == "train" and self.loop.steps_since_reset == _RETAINING_STEPS:
            self._check_retained_graph()
        return failure

    def _check_retained_graph(self) -> None:
        device, plan, machine = self.run.device, self.split.plan, self.split.settings.machine
        if (retained := find_retained_graph(self.job.models, _RETAINING_STEPS)) is None:
            return
        self.loop.reset()  # or the sweep itself would fill the memory
        stated = machine.gpu_memory_gib or (None if device.is_cuda else machine.ram_gib)
        limit = stated * 2**30 if stated else device.capacity() or host.total_memory()
        each = retained.bytes_per_step * plan.batch_size / self.bisector.trial_batch_size
        on_gpu = device.is_cuda or bool(machine.gpu_memory_gib)
        self.split.sink.observe(evidence.GraphsRetained(self.split, retained.path, each, limit, on_gpu, key="retained"))

    def _trial(self, indices: list[int], seed: int) -> StepFailure | None:
        if not self.tried and isinstance(step := self.job.steps[self.split.name], WiredStep):
            formed = self.data.batches.form(indices, seed)
            wrapped = self.loop.as_wrapped(self.split.name, formed.batch)
            step.require_fields(self.job.model, wrapped, lambda: self._advice_in_words(formed.batch))
        is_of_another_size = self.bisector.passing_batch and len(indices) != len(self.bisector.passing_batch)
        if is_of_another_size:
            self.loop.reset()
        failure = super()._trial(indices, seed)
        self.split.sink.cover(self.split.name, stepped=len(self.tried))
        if is_of_another_size:
            self.loop.reset()
        return failure

    def _advice_in_words(self, batch: Any) -> str | None:
        advice = advise(self.loop, self.split.name, batch)
        return f"{advice.problem} To describe this job, {advice.fix}" if advice else None

    def _choose_width(self) -> None:
        """Count the operations of a step on a few samples, to know whether whole batches can be tried."""
        split, size, typical = self.split, self.split.plan.batch_size, typical_samples(self.data.batches)
        if size < 4 * NARROW or split.settings.full or self.run.device.needs_guard or len(typical) < NARROW:
            return
        with contextlib.suppress(BatchUnavailable):
            trial = self._try(self._batch(typical[:NARROW].tolist()), 0, is_watched=True)
            if not trial.result:
                self.narrow_trials(trial.paid_cost / (size if self.run.device.hollow.is_triggered else NARROW))
        if (narrow := self.bisector.trial_batch_size) < size:
            reason = f"{split.name}: steps ran on {narrow} samples, as {size} would take too long on a CPU"
            split.sink.skip("full batches", reason)
        self.loop.reset()

    def _passes_with_others(self, size: int) -> bool:
        """A NaN in a tiny batch may come from its samples, as when no token is masked. The edge cases judge that."""
        others = typical_samples(self.data.batches)[: 8 * size].tolist()
        chunks = (others[start : start + size] for start in range(0, len(others), size))
        return all(self._trial(chunk, self.bisector.new_seed()) is None for chunk in chunks if len(chunk) == size)

    def _report_sequence(self, fault: Fault, sequence: list[list[int]], updates: bool = False) -> None:
        self._diagnoses[fault] = self._diagnose(fault, sequence, updates)
        self.bisector.add(fault)

    def _diagnose(self, fault: Fault, sequence: Sequence[list[int]] = (), updates: bool = False) -> Diagnosis:
        found, failure = super()._diagnose(fault, sequence, updates), fault.failure
        assert isinstance(failure, StepFailure)
        # Once training's steps have passed, the same wiring cannot be what is wrong in validation.
        if fault.scope == "always" and failure.how == "error" and self.split.name == "train":
            with contextlib.suppress(BatchUnavailable):
                if not self.bisector.passing_batch:
                    batch = self.data.batches.form(fault.batch, fault.seed).batch
                    found.advice = advise(self.loop, "train", batch, failure, found.cause)
        return found
