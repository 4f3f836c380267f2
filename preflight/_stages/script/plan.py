"""What the real run will be, for the report."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from torch.nn.parameter import is_lazy

from preflight._device.sharding import unsharded_counts
from preflight._loop.forecast import has_true_rates
from preflight._loop.history import Rates
from preflight._loop.run import Run
from preflight._loop.run_result import RunResult
from preflight._step.optimizers import parameters_of
from preflight._system.containment.contain import Containment

_MOST_POINTS = 200  # of a curve, which a plot can still tell apart
_MOST_CURVES = 4
_MOST_WRITES = 1000


def plan_of(run: Run, result: RunResult, containment: Containment) -> dict[str, Any]:
    """Return the JSON report's `script`."""
    history, writes = run.history, containment.writes()
    weights = {name: each for name, each in run.parameters.items() if not is_lazy(each)}
    counts = unsharded_counts(run.models.values())
    held = {id(each) for optimizer in run.updates.optimizers for each in parameters_of(optimizer)}
    trained = [
        each
        for name, each in weights.items()
        # One whose values are all on other ranks gets no gradient here.
        if (name in run.updates.given or (id(each) in counts and each.requires_grad)) and (id(each) in held or not held)
    ]
    seconds = None if run.device.simulated else history.now().after_s
    reached_s = None if seconds is None else round(seconds, 1)
    return {
        "finished": result.is_finished,
        "stopped": result.reason,
        "at_max_steps": result.is_at_max_steps,
        "steps": history.steps,
        "planned_steps": _planned_steps(run, result),
        "real_steps": history.real_steps,
        "jumped_steps": history.jumped_steps,
        "jumped_batches": history.jumped_batches,
        "cut_streams": history.cut_streams,
        "epochs": history.epochs or None,
        "epoch_steps": history.epoch_steps or (history.steps if history.epochs and result.is_finished else None),
        "parameters": sum(counts.get(id(each)) or _count_of(each) for each in weights.values()),
        "trained_parameters": sum(counts.get(id(each), each.numel()) for each in trained),
        "projected_s": reached_s if result.is_finished and not history.cut_streams else None,
        "reached_s": reached_s,
        "rates": [_curve(rates) for rates in history.rates[:_MOST_CURVES] if rates.values],
        "has_true_rates": has_true_rates(run.updates.schedules, history),
        "validations": _thinned(history.validations),
        "validation_count": len(history.validations),
        "checkpoints": _thinned(saves := sorted({save.step for save in history.saves})),
        "checkpoint_count": len(saves),
        "writes": [{"path": write.path, "bytes": write.bytes} for write in writes[:_MOST_WRITES]],
        "written_files": len(writes),
        "written_bytes": sum(write.bytes for write in writes),
        "contained_by": containment.method,
        "held_uploads": containment.held_back,
        "kept_files": containment.kept_files,
    }


def _count_of(parameter: Any) -> int:
    """bitsandbytes packs two weights into each byte."""
    return math.prod(getattr(getattr(parameter, "quant_state", None), "shape", None) or parameter.shape)


def _planned_steps(run: Run, result: RunResult) -> int | None:
    history = run.history
    if result.is_finished:
        return None if history.cut_streams else history.steps
    planned = history.planned_steps
    return planned if planned and planned >= history.steps else None


def _curve(rates: Rates) -> list[list[float]]:
    """Return some of the steps, each with its rate. The highest and the lowest are among them."""
    values = np.nan_to_num(np.array(rates.values))
    places = {*_thinned(range(len(values))), int(values.argmax()), int(values.argmin())}
    return [[rates.steps[place], float(values[place])] for place in sorted(places)]


def _thinned(values: Sequence[int]) -> list[int]:
    count = min(len(values), _MOST_POINTS)
    return [values[place] for place in np.linspace(0, len(values) - 1, count).round().astype(int)]
