"""The model's stages, for each split in turn."""

from __future__ import annotations

import torch

from preflight._budget import Deadline
from preflight._data import host
from preflight._gpu.device import Device
from preflight._job import Job
from preflight._journal import Activity, Journal
from preflight._rules import training, values
from preflight._stages.data import DataChecks
from preflight._stages.steps import StepChecks
from preflight._stages.sweep import sweep
from preflight._step.parameters import find_untrained
from preflight._step.state import Snapshot
from preflight._step.stepper import Stepper
from preflight._torch import is_compiled
from preflight._words import size

_MIXING_COST = 25  # as many samples' steps


def check_model(job: Job, device: Device, data: list[DataChecks], budget: Deadline, journal: Journal) -> float | None:
    """Returns the seconds that one training step takes, if that was measured."""
    with journal.doing(Activity("build-failed", f"moving the model to {device.name}")):
        stepper = Stepper(job, device, journal)
    opened: list[StepChecks] = []
    for split_data in data:
        if split_data is not data[0] and not opened and data[0].split.has_error:
            journal.skip("step", f"{split_data.split.name}: no training step passed")
            check_without_model(split_data, budget)
            continue
        checks = StepChecks(split_data, stepper, budget)
        if _open(checks, journal):
            opened.append(checks)
            _check_suspects(checks, budget.share(0.7 if split_data is data[-1] else 0.5, at_least=2))
        elif not any(fault.samples for fault in checks.hunt.faults):
            check_without_model(split_data, budget)
        journal.cover(split_data.split.name, stepped=len(checks.tried))
    # Validation goes first: it is smaller, and what it does not use goes to training.
    for checks in reversed(opened):
        swept_all = sweep(checks, budget.share(0.3 if checks is not opened[0] else 1))
        if checks.split.name == "train":
            _check_parameters(checks, swept_all, journal)
    if any(map(is_compiled, stepper.names)):
        journal.skip("torch.compile", "the model ran eagerly, so a failure of the compiler itself would not show")
    return opened[0].step_s if opened and opened[0].split.name == "train" else None


def check_without_model(data: DataChecks, budget: Deadline) -> None:
    data.screen([], budget.share(0.6, at_least=1))
    for finding in values.untried_nonfinite(data.split):
        data.split.report(finding)


def _open(checks: StepChecks, journal: Journal) -> bool:
    stepper = checks.stepper
    if not checks.open():
        return False
    if checks.split.name != "train" or not _will_update(stepper, journal):
        return checks.run_in_a_row(update=False)
    # Later steps start from the first weights again, so that no finding comes from drift.
    weights = Snapshot([list(stepper.parameters.values()), stepper.optimizer], weights=True)
    try:
        return checks.run_in_a_row(update=True)
    finally:
        weights.restore()
        stepper.reset()


def _will_update(stepper: Stepper, journal: Journal) -> bool:
    if not stepper.job.settings.checks.backward:
        journal.skip("backward", "checks.backward is false")
    elif not stepper.has_loss:
        journal.skip("backward", "there is no loss, and the model's output holds none")
    elif stepper.optimizer is None:
        journal.skip("optimizer", "there is no optimizer")
    else:
        weights = sum(p.nbytes for p in stepper.parameters.values() if not torch.nn.parameter.is_lazy(p))
        # The copy, the gradients, and an optimizer's two moments with a copy of those.
        if 6 * weights < host.available_memory():
            return True
        journal.skip("optimizer", f"there is no room for a copy of {size(weights)} of weights to undo its step with")
    return False


def _check_suspects(checks: StepChecks, deadline: Deadline) -> None:
    checks.hunt.deadline = deadline
    checks.check_short_batches()
    checks.check_suspects(deadline.share(0.5, at_least=1), deadline)
    if checks.split.name == "train" and checks.split.plan.batch_size > 1:
        if checks.hunt.trial_s * _MIXING_COST / checks.hunt.width < max(deadline.left, 2):
            checks.check_mixing()
        else:
            checks.split.journal.skip("batch-mixing", "there was no time left")


def _check_parameters(checks: StepChecks, swept_all: bool, journal: Journal) -> None:
    stepper = checks.stepper
    if stepper.backward_count and not stepper.runs_own_backward:
        for found in find_untrained(stepper, checks.trace):
            journal.finding(training.untrained(found, swept_all, stepper.job.ranks))
