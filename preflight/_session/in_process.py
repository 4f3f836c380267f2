"""One call of the hook: run the stages here, print the report, and raise on no-go."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import sys
import traceback
import warnings
from collections.abc import Callable, Sequence
from typing import Any

from preflight._core.errors import ConfigError
from preflight._core.event_sink import EventSink
from preflight._engine.judge import Judge
from preflight._engine.pipeline import run_stages
from preflight._engine.report_builder import ReportBuilder
from preflight._ranks.group import joined, world_size
from preflight._ranks.solo import is_sharded
from preflight._report import terminal
from preflight._report.progress import showing_progress
from preflight._report.report import PreflightError, Report
from preflight._rules.system.environment import TRACE_FIX
from preflight._session.agreement import on_all_ranks
from preflight._session.shield import Shield
from preflight._session.traceless import named_storages_restored, objects_restored
from preflight._sources import lightning
from preflight._sources.live.loaders import one_shot_part
from preflight._stages.device import choose_device
from preflight._step.job import Job
from preflight._system.patch import patched
from preflight._tensors.process_state import process_restored

Stages = Callable[..., None]  # of a Job, a Device, a EventSink and a `shield`
Around = Callable[[EventSink], contextlib.AbstractContextManager[Any]]


def check_in_process(
    job: Job,
    raise_on_error: bool,
    stages: Stages = run_stages,
    around: Around | None = None,
    others: Sequence[Any] = (),
) -> Report:
    """`around` is a framework's own preparation, and `others` are its objects that a step may change."""
    checks = job.settings.checks
    report_builder = ReportBuilder(checks, from_hook=True)
    try:
        with process_restored(), joined(checks.hang_s) as group, contextlib.ExitStack() as stack:
            job = dataclasses.replace(job, group=group)
            progress = stack.enter_context(showing_progress()) if job.group.rank == 0 else None
            report_builder = ReportBuilder(checks, progress, from_hook=True)
            work = functools.partial(_work, job, stages, around, list(others))
            on_all_ranks(job.group, checks, EventSink(report_builder.take), work)
    except ConfigError:
        raise
    except KeyboardInterrupt:
        report_builder.stop("interrupted")
        terminal.show(report_builder.report())
        raise
    except Exception:
        report_builder.failed(traceback.format_exc())
    report = report_builder.report()
    if report_builder.rank == 0:
        terminal.show(report)
        sys.stdout.flush()
    if report_builder.own_failure:
        warn_of_own_failure(report_builder.own_failure)
    has_left_a_trace = any(finding.fix == TRACE_FIX for finding in report.findings)
    if has_left_a_trace or (raise_on_error and report._stops_training):
        raise PreflightError(report)
    if report.verdict == "inconclusive" and not report_builder.own_failure:
        _warn(f"preflight's check was inconclusive: {report._notes.doubt}")
    return report


def warn_of_own_failure(trace: str) -> None:
    _warn(f"preflight itself failed, so its report is incomplete:\n{trace}")


def _warn(text: str) -> None:
    try:
        warnings.warn(text, stacklevel=5)
    except UserWarning:  # warnings are errors in this script, and training must still go on
        print(text, file=sys.stderr)


def _work(job: Job, stages: Stages, around: Around | None, others: list[Any], sink: EventSink) -> None:
    Judge(sink, job.settings.checks)
    if job.group.size < world_size():
        sink.skip("rank-uneven", "not every rank called check, so this one checked its data alone")
    loaders = dict(job.loaders)
    for name, loader in job.loaders.items():
        if part := one_shot_part(loader, job.settings.checks.workers != 0):
            sink.stop(f"{name}: {part} can be read only once, so it was left for training", early=False)
            del loaders[name]
    job = dataclasses.replace(job, loaders=loaders)
    device = choose_device(job.settings, sink)
    if job.model is not None and (not device.usable or any(map(is_sharded, job.models.values()))):
        sink.record("unstepped", train=True)
        why = "the model is sharded among the ranks" if device.usable else "there is no usable GPU"
        job, others = job.without_model(why), []
    with contextlib.ExitStack() as stack:
        stack.enter_context(named_storages_restored(job))
        if around or lightning.is_module(job.model):  # a framework's preparation changes its objects
            stack.enter_context(objects_restored(job, others, is_thorough=False))
        if lightning.is_module(job.model):
            stack.enter_context(lightning.unlogged(job.model, sink))
        if fabric := sys.modules.get("lightning.fabric.wrappers") or sys.modules.get("lightning_fabric.wrappers"):
            # Fabric refuses a backward that is not its own, as preflight's is not.
            stack.enter_context(patched([(fabric, "_in_fabric_backward", True)]))
        if around:
            stack.enter_context(around(sink))
        stages(job, device, sink, shield=Shield(job, device, sink, others))
