"""Decide whether the failure that ended a script is the script's own, and hand it to the rules if it is."""

from __future__ import annotations

import dataclasses

from preflight._core.budget import OUT_OF_TIME
from preflight._core.record import StopReason
from preflight._data.split import Split
from preflight._loop.counters import has_own_intervals
from preflight._loop.history import History
from preflight._loop.run import Run
from preflight._loop.run_result import RunResult
from preflight._loop.trainer_counters import is_raised_by_a_trainer
from preflight._search.bisector import Fault
from preflight._stages import evidence
from preflight._stages.script.launch import Launch
from preflight._stages.script.second_look import STEPS_BEFORE, look_again
from preflight._step.diagnose import Diagnosis

_IN_A_STEP = ("step", "backward", "optimizer")
_MAY_COME_OF_A_JUMP = ("other", "reading", "loading", "scheduler")


def report_failure(launch: Launch, run: Run, result: RunResult, split: Split, is_repeated: bool) -> str | None:
    """Return why it could not be verified, or else report it. `is_repeated`: a trial has failed in the same way."""
    failure, history, sink = result.failure, run.history, split.sink
    assert failure is not None
    what = f"{failure.source or 'it'} raised {failure}"
    if result.endless:
        sink.observe(evidence.NeverEnds(result.endless, failure, moment=result.moment))
        return None
    if result.doing == "reading" and sink.standing.has_any_failed:
        return None  # the scan has named the samples
    is_a_trainers = result.doing == "other" and is_raised_by_a_trainer(failure.frames) and not has_own_intervals()
    has_jumped = history.jumped_at is not None and not result.was_real and result.doing in _MAY_COME_OF_A_JUMP
    may_be_of_a_jump = result.doubt == "unconfirmed" and has_jumped and not is_a_trainers
    if result.doubt == "values" or (may_be_of_a_jump and result.moment.step > run.policy.most_whole_steps):
        return f"{what}, which may come of the made-up values or the jumped steps, and so could not be verified"
    found = result.diagnosis
    may_be_of_the_watch = result.was_watched and not is_repeated and (found is None or found.cause == "other")
    is_in_a_step = result.doing in _IN_A_STEP or failure.how == "nonfinite"
    lacks_a_cause = is_in_a_step and (found is None or failure.how == "nonfinite")
    if result.divergence and result.divergence.has_blown_up:
        found = Diagnosis("nonfinite")  # the operation that happens to overflow first is not the cause
    elif result.doubt == "unconfirmed" or may_be_of_the_watch or lacks_a_cause:
        sink.progress("running the script again, to where it failed", 0, None)
        watches = is_in_a_step and not may_be_of_the_watch
        jumps_alike = history.jumped_at is not None and not may_be_of_a_jump
        whole_steps = (history.jumped_at or 0) if jumps_alike else result.moment.step + STEPS_BEFORE + 1
        # A trainer's steps are slow to replay, and most of its failures come at an event that a jump stops at.
        again = look_again(launch, result, 0, watches) if is_a_trainers and not result.was_real else None
        if not (again and _is_alike(again, result)):
            again = look_again(launch, result, whole_steps, watches)
        if again and _is_alike(again, result):
            found = again.diagnosis or found
        elif result.doubt == "unconfirmed" or may_be_of_the_watch:
            if again and again.stop is StopReason.DEADLINE:
                return f"{OUT_OF_TIME} before a second run could confirm that {what}"
            return f"{what}, which a second run did not repeat"
    if is_in_a_step or failure.is_out_of_gpu_memory or (found and found.cause == "device"):
        found = found or Diagnosis("nonfinite" if failure.how == "nonfinite" else "other", failure.module)
        failure = dataclasses.replace(failure, text=found.text or failure.text)
        fault = Fault(failure, "loop", [], 0)
        failed = evidence.StepFailed(split, fault, failure, found, doing=result.doing, moment=result.moment)
        sink.observe(dataclasses.replace(failed, divergence=result.divergence, is_of_no_split=result.is_of_no_split))
    else:
        sink.observe(evidence.ScriptFailed(run, failure, result.doing, result.escape, moment=result.moment))
    return None


def _is_alike(again: RunResult, first: RunResult) -> bool:
    """A watched step refuses a bad index itself, so only the line and the layer need be the same."""
    if again.failure is None or first.failure is None:
        return False
    if first.failure.how == "nonfinite" or again.failure.how == "nonfinite":
        return again.failure.how == first.failure.how
    is_same_kind = again.failure.what == first.failure.what or again.bound is not None or again.was_watched
    # Elsewhere in the run its steps were replayed, which may be all that makes it fail.
    is_confirmed = (
        again.was_real or abs(again.moment.step - first.moment.step) <= STEPS_BEFORE or again.doing == "saving"
    )
    return is_same_kind and is_confirmed and again.failure.source == first.failure.source


def is_met_only_in_real_steps(result: RunResult, first: History) -> bool:
    """Return whether a further run has failed where the first one's steps were replayed.

    An earlier failure is of what only a further run meets, such as a port that the first one still holds.
    """
    is_later = first.made_up_from is not None and result.moment.step >= first.made_up_from
    return result.failure is not None and result.was_real and is_later
