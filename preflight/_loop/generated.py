"""The loop that preflight writes for a config or the hook. It runs in this process, and undoes what it does."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator
from typing import Any

from preflight._core import budget
from preflight._core.errors import BatchUnavailable
from preflight._core.event_sink import EventSink
from preflight._core.failure import Failure
from preflight._device.device import Device
from preflight._loop.callback import LoopCallback
from preflight._loop.loader_iterator import LoaderIterator, Opening, Source
from preflight._loop.replay_policy import RunSpec
from preflight._loop.run import Run
from preflight._loop.trial import Trial, TrialRecord, TrialSpec
from preflight._ranks.solo import NeedsOtherRanks, alone
from preflight._step.copies import COPIES_TO_UPDATE, COPIES_TO_UPDATE_ON_GPU, has_room_for
from preflight._step.failures import StepFailure, lacks_its_loop
from preflight._step.hangs import StepClock
from preflight._step.job import Job, NoBatch
from preflight._step.training_step import TrainingStep
from preflight._step.undo import UpdateUndoer
from preflight._system.patch import Patch, patched
from preflight._system.watchdog import Overdue
from preflight._tensors.operations import IndexGuard
from preflight._tensors.snapshot import Snapshot


class GeneratedLoop:
    def __init__(self, job: Job, device: Device, sink: EventSink) -> None:
        with device.active():
            job = job.with_optimizers()
        self.job, self.device, self._sink = job, device, sink
        self.run = run = Run(device, RunSpec(math.inf, math.inf), job)
        run.policy.lift()
        run.policy.clock, run.take, run.watches_what_is_new = budget.current(), lambda _: self._batch, False
        self.step = TrainingStep(job, device, job.settings.precision, run.events)
        self.obstacle: str | None = None
        self.on_assertion: Callable[[str, StepFailure, list[int]], None] = lambda *_: None  # with the batch's samples
        self.steps_since_reset = 0
        self._batch: Any = None
        self._iterators = {split: self._iterator_over(split) for split in job.loaders}
        self._passed: set[str] = set()  # the splits of which a step has passed
        self._left_on_host: set[str] = set()  # those whose step moves what it needs, and cannot take the rest moved
        self._is_timed, self._step_s = False, 0.0
        self._lacks_its_loop = False
        self._clock = StepClock(job.settings.checks.hang_s, sink)
        self._own_updates = UpdateUndoer(device)
        self._start = Snapshot([*job.modules, *job.steps.values()], weights=False, skip=job.loaders.values())

    def _turn(self, spec: TrialSpec) -> None:
        """Take a batch and train or validate on it, as one turn of a script's loop would."""
        split, iterator = spec.split, self._iterators[spec.split]
        iterator.served, iterator.indices = iterator.served + 1, list(spec.samples) or None
        is_guarded = self.device.needs_guard and not self._is_timed and not spec.is_watched  # a watch guards too
        with self.step.observed(split, *[] if spec.updates else [self._own_updates]):
            batch = self._moved(split, self._wrapped(split, next(iterator)))
            with IndexGuard() if is_guarded else contextlib.nullcontext():
                self._step_s = self.device.timed(lambda: self.step.run(split, batch, spec.updates))

    def telling(self, *callbacks: LoopCallback) -> contextlib.AbstractContextManager[None]:
        """Have the steps inside count as the job's own, which callbacks hear of. They hear of no other trial."""
        return patched([(self.run, "callbacks", list(callbacks))])

    def reset(self) -> None:
        """Go back to the buffers and attributes of before the first step."""
        self._own_updates.undo()
        self._own_updates.forget()
        self._start.restore()
        self.step.mode = None
        self.steps_since_reset = 0

    def ready(self, split: str) -> contextlib.AbstractContextManager[Any]:
        self.reset()
        self.step.set_mode(split)
        return self.step.guarded()

    @contextlib.contextmanager
    def undoing_updates(self) -> Iterator[bool]:
        """Put the weights back at the end, so that no finding comes from drift. Gives whether there is room to."""
        parameters = list(self.run.parameters.values())
        can_undo = has_room_for(COPIES_TO_UPDATE_ON_GPU if self.device.needs_guard else COPIES_TO_UPDATE, parameters)
        optimizers = [*self.job.optimizers.values(), *self.step.stepped_by_step.values()]
        before = Snapshot([parameters, *optimizers], weights=True) if can_undo else None
        try:
            yield can_undo
        finally:
            self._own_updates.undo()
            if before:
                before.restore()
            self.reset()

    def try_batch(self, batch: Any, spec: TrialSpec) -> TrialRecord:
        """Only with `spec.updates`, which is for use inside `undoing_updates`, does it leave the weights changed."""
        budget.require_time()
        record = TrialRecord() if self.obstacle else self._attempt(batch, spec)
        if record.failure:
            budget.lift_end()
        if record.failure and record.failure.has_ruined_gpu:
            self.on_assertion(spec.split, record.failure, list(spec.samples))
            self.obstacle, record = "a kernel's assertion has left the GPU unusable", TrialRecord()
        if record.failure and not spec.is_watched and self._may_be_due_to_move(spec.split, record.failure):
            record = self._unmoved(batch, spec, record)
        if failure := record.failure:
            self.obstacle = self._obstacle_behind(failure, spec.split)
            if self.obstacle and self.device.needs_real_gpu(failure) and self.device.stand_down():
                self._sink.skip("device-mismatch", self.obstacle)
                self.obstacle = None
                return self.try_batch(batch, spec)
        if self.obstacle:
            self._sink.skip("step", self.obstacle)
        if self.obstacle or (failure and failure.what == NoBatch.__name__):
            raise BatchUnavailable
        return record

    def timed(self, batch: Any, spec: TrialSpec, checks_values: bool = True) -> tuple[StepFailure | None, float]:
        """Run and time a batch that has passed before, without the guards and the undoing that would slow it.

        Only without `checks_values` is the time that of training: looking for NaN reads every gradient and weight.
        """
        checking: list[Patch] = [(each, "checks_values", checks_values) for each in (self.step, self.run.updates)]
        with patched([(self, "_is_timed", self._clock.has_timed_a_step), *checking]):
            return self.try_batch(batch, spec).failure, self._step_s

    def as_wrapped(self, split: str, batch: Any) -> Any:
        """Return the batch as the loader's wrapper gives it. Raises BatchUnavailable if that fails."""
        try:
            with self.device.active():
                return self.job.as_wrapped(split, batch)
        except NoBatch:
            raise BatchUnavailable from None
        except Exception as error:
            reason = f"{split}: the loader's wrapper could not be given a batch alone ({Failure.caught(error)})"
            self._sink.skip("step", reason)
            raise BatchUnavailable from None

    def _iterator_over(self, split: str) -> LoaderIterator:
        """Make an iterator that reads nothing: the trials form its batches."""
        source = Source(loader := self.job.loaders[split])
        source.role, source.is_counted = "train" if split == "train" else "val", True
        iterator = LoaderIterator(loader, source, self.run, Opening(lambda _: None))
        iterator.is_counted = True
        return iterator

    def _attempt(self, batch: Any, spec: TrialSpec) -> TrialRecord:
        def execute() -> None:
            with self._clock.limiting(spec.split, spec.samples, self.run.parameters.values()):
                try:
                    self._turn(spec)
                except Exception as error:
                    self._lacks_its_loop |= lacks_its_loop(error, self.job.framework)
                    raise

        trial, self._batch, self._lacks_its_loop = Trial(self.run, spec), batch, False
        self.device.seed(spec.seed)
        with self.telling(*self.run.callbacks, trial), alone():
            result = self.run.attempt(execute)
        self._batch = self.step.loss = None
        if result is None:
            if not spec.updates and not self._is_timed:
                self._own_updates.undo()
            self.steps_since_reset += 1
            self._passed.add(spec.split)
            return trial.finish()
        if result.failure is None:
            raise RuntimeError(result.own_failure or result.reason)
        if result.failure.what == Overdue.__name__:
            what = f"no answer in {self._clock.limit_s:.3g} s"
            result.failure = dataclasses.replace(result.failure, how="hang", what=what, text="")
        if not result.failure.has_ruined_gpu:  # or this would fail too, and in the failure's place
            self.reset()
        self.step.clear_gradients()
        return trial.finish(result)

    def _obstacle_behind(self, failure: StepFailure, split: str) -> str | None:
        """Say why a failure is not the job's own, if it is not."""
        if self.device.needs_real_gpu(failure):
            return f"the simulated GPU cannot run {failure.source or 'the step'} ({failure})"
        if failure.what == NeedsOtherRanks.__name__:
            return f"it calls {failure.text}, and the ranks cannot search for a fault in step with each other"
        if failure.what == NoBatch.__name__:
            return None
        # Without a real GPU, a framework has placed its own parts for the CPU.
        is_misplaced = self.device.simulated and failure.source is None and self.device.is_refusal(failure)
        is_unready = self._lacks_its_loop or (is_misplaced and self.job.framework.modules)
        if failure.phase == "imitation" or (is_unready and failure.how == "error" and split not in self._passed):
            return f"{split}: preflight could not run it as the script's framework or wrapper does ({failure})"
        return None

    def _wrapped(self, split: str, batch: Any) -> Any:
        try:
            return self.job.as_wrapped(split, batch)
        except Exception:
            self._lacks_its_loop = True
            raise

    def _moved(self, split: str, batch: Any) -> Any:
        if move_batch := self.job.framework.move_batch:
            return move_batch(batch, self.device, split)
        return batch if split in self._left_on_host else self.device.move(batch)

    def _may_be_due_to_move(self, split: str, failure: StepFailure) -> bool:
        """Return whether moving the batch may be at fault: a script may leave some of its fields on the CPU."""
        if not self.job.borrowed or self.job.framework.move_batch or self.device.name == "cpu":
            return False
        if split in self._left_on_host or failure.how != "error" or failure.is_out_of_gpu_memory:
            return False
        return split not in self._passed or self.device.is_refusal(failure)

    def _unmoved(self, batch: Any, spec: TrialSpec, moved: TrialRecord) -> TrialRecord:
        """Try the batch as the loader gives it, and keep to that if the step gets past what was refused."""
        assert moved.failure is not None
        was_refused = self.device.is_refusal(moved.failure)
        self._left_on_host.add(spec.split)
        again = self._attempt(batch, spec)
        if again.failure is None:
            return again
        if was_refused and spec.split not in self._passed and not self.device.is_refusal(again.failure):
            if again.failure.source != moved.failure.source or again.failure.how == "nonfinite":
                return again
        self._left_on_host.remove(spec.split)
        return moved
