"""Turn the error that ends a run into its result: the failure, its diagnosis, and whether it can be trusted."""

from __future__ import annotations

import dataclasses
import traceback
from typing import TYPE_CHECKING

from preflight._core import debug
from preflight._core.failure import Failure
from preflight._core.settings import Machine
from preflight._device.device import Device
from preflight._hollow.mode import CANNOT_LEAVE_OUT
from preflight._loop import passing_over
from preflight._loop.crashes import wrapped_error_of
from preflight._loop.divergence import divergence_of
from preflight._loop.doubts import doubt_about, doubt_about_hollow
from preflight._loop.endless import EndlessPass
from preflight._loop.epochs import own_epoch
from preflight._loop.history import Moment
from preflight._loop.run_result import RunResult, came_through_a_watch, doing_at
from preflight._step.diagnose import Diagnosis, diagnose
from preflight._step.failures import NotFinite, Phase, StepFailure, failure_of, frames_above, refused_loss
from preflight._system.containment.holds import HELD_BACK
from preflight._system.patch import patched

if TYPE_CHECKING:
    from preflight._loop.run import Run

_PHASES: dict[str, Phase] = {"backward": "backward", "optimizer": "optimizer"}


def _moment_of(run: Run, error: BaseException) -> Moment:
    """Between two passes, only the script's own count tells which epoch it is in."""
    now, epoch = run.history.now(), own_epoch([frame for frame, _ in traceback.walk_tb(error.__traceback__)])
    first_epoch = run.passes.first_epoch
    if epoch is not None and first_epoch is not None and epoch - first_epoch == run.history.epochs:
        return dataclasses.replace(now, epoch=run.history.epochs)
    return now


def result_of(run: Run, error: BaseException) -> RunResult:
    if isinstance(error, EndlessPass):
        failure = StepFailure("hang", "it never ends", "", frames_above())
        return RunResult(run.history.now(), None, failure, "reading", endless=error, was_real=run.history.is_real)
    trace, history = run.watch.end() if run.is_own_thread() else None, run.history
    is_ours = isinstance(error, NotFinite)
    doing = "step" if is_ours else doing_at(error)
    failure = failure_of(error, _PHASES.get(doing, "forward"), run.names)
    if is_ours:  # above a generated loop there is only the call of the hook
        failure = dataclasses.replace(failure, frames=() if run.is_generated else frames_above())
    elif (loss := refused_loss(error)) is not None:
        run.updates.last_loss = loss.shape, loss.requires_grad
    elif (cause := wrapped_error_of(error)) is not None:
        failure = dataclasses.replace(failure, frames=failure.frames + Failure.caught(cause).frames)
    since = 0.0 if doing == "reading" else run.progressed_at  # workers read ahead
    if not run.is_generated and (
        excuse := run.excuse(error, since)
        or passing_over.excuse(run.passed_over, error, doing)
        or _beyond_a_check(failure, run.device, run.machine)
    ):
        raised = failure.what if HELD_BACK in failure.text else failure
        return RunResult(history.now(), f"{excuse} ({failure.source or 'the script'} raised {raised})")
    result = RunResult(_moment_of(run, error), None, failure, doing, was_steered=run.was_steered)
    result.was_watched = trace is not None and came_through_a_watch(error)
    result.was_real, result.is_of_no_split = history.is_real, run.evaluates_other_data and doing == "step"
    with patched([(run, "is_paused", True)] if run.is_own_thread() else []):
        if is_ours:
            with debug.suppress(Exception):
                result.divergence = divergence_of(history, run.batch)
        if trace is not None and doing != "reading":
            result.diagnosis = diagnose(failure, trace, trace.batch)
            result.bound = trace.broken_limit and trace.provenance.bound(trace.broken_limit[0])
        elif run.device.is_refusal(failure):
            result.diagnosis = Diagnosis("device", failure.module, refusal=run.device.refusal_details(run.models))
        is_proven = result.diagnosis is not None and result.diagnosis.cause != "other"
        if history.is_real and history.left_out_from is not None and doing in ("step", "backward", "optimizer"):
            result.doubt = doubt_about_hollow(error, result.diagnosis, run.device.hollow.has_steered)
        elif not (is_proven and (doing == "step" or run.device.is_refusal(failure))):
            result.doubt = doubt_about(error, doing, history, run.was_steered)
    return result


def _beyond_a_check(failure: StepFailure, device: Device, machine: Machine) -> str | None:
    if failure.is_out_of_gpu_memory and device.is_short_of(machine):
        return "it does not fit on this GPU, and `machine` names others"
    if CANNOT_LEAVE_OUT in failure.text:
        return "it needs a real GPU"
    if device.needs_real_gpu(failure):
        return "it needs more of a GPU than the simulated one has, so check it with device=cpu"
    return None
