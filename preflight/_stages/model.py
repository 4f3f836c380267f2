"""The model's stages, for each split in turn."""

from __future__ import annotations

import traceback

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._core.event_sink import Activity, EventSink
from preflight._core.failure import Failure
from preflight._core.words import size
from preflight._device.device import Device
from preflight._device.meta import has_meta_weights, weight_bytes
from preflight._stages import evidence
from preflight._stages.data import DataChecks
from preflight._stages.measure_memory import measure_memory
from preflight._stages.memory import estimate_memory
from preflight._stages.steps import StepChecks
from preflight._stages.supervision import check_supervision, check_tokens_by_name
from preflight._stages.sweep import sweep
from preflight._step.job import Job
from preflight._step.movement import Movement, trainable_in
from preflight._step.parts import all_networks
from preflight._step.runner import StepRunner
from preflight._tensors.torch_internals import is_compiled


def check_model(job: Job, device: Device, data: list[DataChecks], deadline: Deadline, sink: EventSink) -> float | None:
    """Returns the seconds that one training step takes, if that was measured."""
    is_meta = has_meta_weights(networks := all_networks(job))
    if is_meta:
        what = f"the model's {size(weight_bytes(networks))} of weights were not allocated"
        sink.skip("step", f"{what}, so no check that needs their values was run")
        with device.lenient(), device.active():
            job = job.with_optimizers()
        estimate_memory(job, device, [checks.batches for checks in data], sink)
    if is_meta or (runner := start_runner(job, device, sink)) is None:
        for checks in data:
            check_without_model(checks, deadline)
        return None
    taught: list[evidence.Evidence] = []
    try:
        return _check_steps(runner, data, deadline, taught, sink)
    finally:  # judged last, when it is known which samples fail a step, and also where the time has run out
        for found in taught:
            sink.observe(found)


def _check_steps(
    runner: StepRunner, data: list[DataChecks], deadline: Deadline, taught: list[evidence.Evidence], sink: EventSink
) -> float | None:
    """Adds to `taught` the evidence of what the model learns."""
    opened: list[StepChecks] = []
    for split_data in data:
        if split_data is not data[0] and not opened and sink.standing.has_failed(data[0].split.name):
            sink.skip("step", f"{split_data.split.name}: no training step passed")
            check_without_model(split_data, deadline)
            continue
        steps = StepChecks(split_data, runner, deadline)
        if _open(steps, opened, sink):
            opened.append(steps)
            taught += _check_supervision(steps, data, deadline) if steps.split.name == "train" else []
            _check_suspects(steps, budget.TRYING_SUSPECTS.of(deadline))
        elif not any(fault.samples for fault in steps.bisector.faults):
            check_without_model(split_data, deadline)
        if opened and steps is not opened[-1]:
            runner.obstacle = None  # validation's, which does not stand in training's way
    _check_memory(runner, [steps.data for steps in opened if steps.bisector.passing_batch], sink)
    # Validation goes first: it is smaller, and what it does not use goes to training.
    for steps in reversed(opened):
        is_whole = sweep(steps, deadline if steps is opened[0] else budget.SWEEPING_VAL.of(deadline))
        sink.record("unstepped", **{steps.split.name: not is_whole})
        if not runner.obstacle:
            sink.observe(evidence.Swept(steps.split, runner, is_whole))
        if steps.split.name == "train" and runner.gradients.backward_count:
            sink.observe(evidence.Differentiated(steps.split, runner, is_whole, steps.trace))
    if any(map(is_compiled, runner.names)):
        sink.skip("torch.compile", "the model ran eagerly, so a failure of the compiler itself would not show")
    return opened[0].step_s if opened and opened[0].split.name == "train" else None


def start_runner(job: Job, device: Device, sink: EventSink) -> StepRunner | None:
    if job.is_placed and not device.simulated:
        device.is_made_current = False
        return StepRunner(job, device, sink)
    what = f"moving the model to {device.name}"
    try:
        with sink.doing(Activity("build-failed", what)), device.active():
            for module in job.modules:
                device.place(module)
    except Exception as error:
        failure = Failure.caught(error)
        if failure.is_out_of_gpu_memory:
            if not device.is_short_of(job.settings.machine):
                sink.observe(evidence.OutOfMemory("train", 0, 0, device.name))
        elif not device.needs_real_gpu(failure):
            sink.observe(evidence.BuildFailed(what, failure))
        sink.skip("step", f"{what} failed: {failure}")
        return None
    return StepRunner(job, device, sink)


@budget.stage()
def check_without_model(data: DataChecks, deadline: Deadline) -> None:
    data.check_without_model(budget.TRYING_SUSPECTS.of(deadline))
    if data.split.name == "train" and not data.split.sink.standing.has_failed("train"):
        check_tokens_by_name(data.batches, deadline)


@budget.stage()
def _open(checks: StepChecks, earlier: list[StepChecks], sink: EventSink) -> bool:
    runner = checks.runner
    if not checks.open():
        return False
    known = {(doubt.problem, place) for other in earlier for doubt, place in other.trace.doubts}
    for doubt, place in checks.trace.doubts:
        if (doubt.problem, place) not in known:  # a fault of the code, which each call and each split would repeat
            known.add((doubt.problem, place))
            sink.observe(evidence.LossDoubted(checks.split, doubt, place))
    if checks.split.name != "train":
        return checks.run_in_a_row(update=False)
    movement = Movement(runner.device.suspended, is_due=lambda step: step == 0)  # the later steps are timed
    try:
        with runner.undoing_updates() as can_undo:
            with runner.step.events.observing(movement):
                passed = checks.run_in_a_row(update=_will_update(runner, can_undo, sink))
            sink.observe(evidence.Updated(runner, can_undo, sink))
    finally:  # the first update tells, though there be no time for a second
        if runner.step.trains_on("train"):
            parameters, optimizers = runner.parameters, runner.optimizers
            trainable = trainable_in(parameters.values(), optimizers)
            sink.observe(evidence.WeightsWatched(checks.split, parameters, optimizers, movement.moves, trainable))
    return passed


def _check_supervision(train: StepChecks, data: list[DataChecks], deadline: Deadline) -> list[evidence.Evidence]:
    batches, sink = {checks.split.name: checks.batches for checks in data}, train.split.sink
    try:
        with budget.stage():
            return check_supervision(train.runner, batches, train.bisector.passing_batch, train.trace, deadline)
    except budget.OutOfTime as why:
        sink.skip("supervision", str(why))
    except Exception as error:  # the other steps are still to come
        sink.skip("supervision", f"preflight itself failed ({Failure.caught(error)})")
        sink.failed(traceback.format_exc(), is_fatal=False)
    return []


def _will_update(runner: StepRunner, can_undo: bool, sink: EventSink) -> bool:
    if not runner.job.settings.checks.backward:
        sink.skip("backward", "checks.backward is false")
    elif runner.step.scales_itself:
        sink.skip("optimizer", "the step scales its loss with a GradScaler of its own")
    elif not runner.step.has_loss:
        sink.skip("backward", "there is no loss, and the model's output holds none")
    elif not runner.optimizers:
        sink.skip("optimizer", "there is no optimizer")
    elif not can_undo:
        weights = size(weight_bytes(runner.job.model))
        sink.skip("optimizer", f"there is no room for a copy of {weights} of weights to undo its step with")
    else:
        return True
    return False


@budget.stage()
def _check_memory(runner: StepRunner, data: list[DataChecks], sink: EventSink) -> None:
    job, device, batches = runner.job, runner.device, [checks.batches for checks in data]
    if not batches:
        return
    # Neither a larger GPU nor a rank's shard can be measured on this one.
    if device.capacity() is not None and not device.is_short_of(job.settings.machine):
        with runner.undoing_updates() as can_undo:
            measure_memory(runner, batches, can_undo, sink)
    elif device.is_cuda or job.settings.machine.gpu_memory_gib:
        estimate_memory(job, device, batches, sink)


@budget.stage()
def _check_suspects(checks: StepChecks, deadline: Deadline) -> None:
    checks.bisector.deadline = deadline
    checks.check_short_batches()
    checks.check_suspects()
    if checks.split.name == "train":
        bisector = checks.bisector
        passing = bisector.passing_batch, bisector.passing_seed
        checks.split.sink.observe(evidence.Opened(checks.split, checks.runner, *passing, bisector.sample_cost))
