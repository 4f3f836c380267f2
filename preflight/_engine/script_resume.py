"""Decide whether and where a script is cut off and resumed, and hand the two runs to the rules."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable

from preflight._core import budget
from preflight._core.event_sink import EventSink
from preflight._core.record import StopReason
from preflight._core.words import listed
from preflight._engine.script_failure import is_met_only_in_real_steps
from preflight._engine.script_other_process import compare_processes
from preflight._loop.accounts import Account
from preflight._loop.history import History
from preflight._loop.run import Run
from preflight._loop.run_result import RunResult
from preflight._stages import evidence
from preflight._stages.script.launch import Launch
from preflight._stages.script.lookups import LookupLog
from preflight._stages.script.preemption import LAYER, run_resumed, run_to_the_cut
from preflight._system.fork_server import ForkLost

# Of the run. By then the warm-up and the first stages are over, and enough is left to show a schedule that is off.
_LATEST_CUT = 0.6
_MOST_STEPS_TO_CUT = 10_000  # that are replayed a second time, unless the first checkpoint comes later
_A_CHECKPOINT = re.compile(r"[^-].*\.(pt|pth|ckpt|tar|bin|safetensors)|(.*/)?checkpoint[-_]\d+/?")
_NUMBERED = re.compile(r"(epoch|step|iter|checkpoint|ckpt)\W?_?\d")
_NO_FURTHER = "the script has made no step after a checkpoint"
_HOW = 'To try it, give the arguments that make it resume: --resume-args "..."'


class _NotTried(Exception):
    """Its text says why."""


def rehearse_preemption(
    launch: Launch, run: Run, result: RunResult, sink: EventSink, report: Callable[[RunResult], None]
) -> evidence.Resumed | None:
    """`run` is the uncut one. `report` takes a crash that it did not meet."""
    history = run.history
    if not history.steps:
        return None
    if not _steps_with_saves(history):
        # Unless the user expects it to resume, the rule has then left nothing unchecked.
        check = "resuming" if launch.script.resume_args is None else "checkpoint"
        why = "the script saves no checkpoint before its last step" if result.is_finished else _NO_FURTHER
        why = "no checkpoint was saved in the steps that ran" if history.jumped_steps else why
        sink.skip(check, f"resuming was not tried: {why}")
        return None
    try:
        fails_in_training = result.failure is not None and result.doing != "other"
        if fails_in_training or sink.standing.has_any_failed or launch.settings.passed_over.saves:
            raise _NotTried("the script fails without resuming")
        sink.observe(resumed := _rehearse(launch, run, result, sink, report))
        return resumed
    except _NotTried as why:
        sink.skip("checkpoint", f"resuming was not tried: {why}")
    except ForkLost as lost:
        sink.skip("checkpoint", f"resuming was not tried to its end: the script's process was lost ({lost})")
    return None


def _rehearse(
    launch: Launch, run: Run, result: RunResult, sink: EventSink, report: Callable[[RunResult], None]
) -> evidence.Resumed:
    history, more_args = run.history, launch.script.resume_args
    written = [write.path for write in launch.containment.writes()]
    if launch.containment.method == "allow":
        raise _NotTried("with checks.writes: allow, a run that is cut off would write over the first one's files")
    if more_args is None and not next(e for e in run.callbacks if isinstance(e, LookupLog)).would_find(written):
        raise _NotTried(f"the script does not look for its own checkpoint. {_HOW}")
    step = _step_to_cut_at(history)
    awaited = _paths_in(more_args or (), written)
    if any(_NUMBERED.search(os.path.basename(path)) for path in awaited):  # rotation may remove it later on
        step = 0
    is_real = (history.made_up_from or math.inf) > max(step, _steps_with_saves(history)[0])

    sink.progress("running the script to a checkpoint, to cut it off there", 0, None)
    cut = run_to_the_cut(launch, step, awaited, is_real)
    if cut.result is not None:
        _require_in_time(cut.result)
        if is_met_only_in_real_steps(cut.result, history):
            report(cut.result)
        raise _NotTried(_why_uncut(cut, awaited))
    at = cut.checkpoints[-1].state.step

    compare_processes(launch, sink, more_args or (), LAYER)

    sink.progress("resuming the script", 0, None)
    # What resuming has left unset is often first used in the next validation or save, and only real steps convict.
    real_steps = (history.epoch_steps or _steps_with_saves(history)[0]) + 1
    real_steps = real_steps if is_real and real_steps <= history.real_steps else 0
    most_steps = None if result.is_finished else history.steps - at
    resumed = run_resumed(launch, more_args or (), real_steps, most_steps)
    if (
        resumed.result
        and resumed.result.failure
        and result.failure
        and resumed.result.failure.origin == result.failure.origin
    ):
        resumed.result = RunResult(resumed.result.moment, "it fails where the uncut run does")
    if resumed.result is not None and result.is_finished:
        _require_in_time(resumed.result)
    sink.record("script", cut_at=at, not_restored=_unrestored(cut, resumed))
    later = [path for path in written if path not in cut.files]
    return evidence.Resumed(run, result, cut, resumed, more_args, later)


def _unrestored(cut: Account, resumed: Account) -> list[str] | None:
    """List what a script may well choose not to restore. Replayed steps draw otherwise, so only real ones tell."""
    if not cut.history.is_real or not resumed.start.parts:
        return None
    due, found = cut.checkpoints[-1].state.incidentals, resumed.start.incidentals
    return [what for what, value in due.items() if found.get(what, value) != value]


def _require_in_time(result: RunResult) -> None:
    if result.stop is StopReason.DEADLINE:
        raise budget.OutOfTime


def _steps_with_saves(history: History) -> list[int]:
    return sorted({save.step for save in history.saves if 0 < save.step < history.steps})


def _step_to_cut_at(history: History) -> int:
    """Choose a late checkpoint that can be reached without a jump, after each way of saving has run."""
    steps = _steps_with_saves(history)
    firsts = {save.callers: save.step for save in reversed(history.saves) if steps[0] <= save.step <= steps[-1]}
    latest = min(_LATEST_CUT * history.steps, _MOST_STEPS_TO_CUT, history.jumped_at or math.inf)
    # After an even number of epochs, a schedule that starts its period again is more often right by chance.
    return max(*firsts.values(), steps[0], *(step for step in steps[::2] if step <= latest))


def _paths_in(arguments: tuple[str, ...], written: list[str]) -> list[str]:
    """Return the arguments that name a checkpoint, or a folder of them."""
    words = [argument.rpartition("=")[2] for argument in arguments]
    paths = [os.path.join(os.path.abspath(path), "") for path in written]
    return [
        word
        for word in words
        if _A_CHECKPOINT.fullmatch(word) or any(p.startswith(os.path.join(os.path.abspath(word), "")) for p in paths)
        if word and not _is_a_bare_name(word, written)
    ]


def _is_a_bare_name(word: str, written: list[str]) -> bool:
    """Return whether a word names a file to which the script adds its own folder."""
    return not os.path.exists(word) and any(f"/{word.strip('/')}/" in f"/{path}/" for path in written)


def _why_uncut(cut: Account, awaited: list[str]) -> str:
    assert cut.result is not None
    if cut.result.is_finished and awaited:
        wrote = listed(cut.files, 3) or "nothing"
        return f"resume_args names {listed(awaited)}, which is not there while the script trains. It writes {wrote}"
    how = f"it raised {cut.result.failure}" if cut.result.failure else cut.result.reason or "it ended"
    return f"a second run did not come to the checkpoint: {how} at step {cut.history.steps:,}"
