"""What can be checked of a split on which no step can be run."""

from __future__ import annotations

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._stages.data import DataChecks
from preflight._stages.supervision import check_tokens_by_name


@budget.stage()
def check_without_model(data: DataChecks, deadline: Deadline) -> None:
    data.check_without_model(budget.TRYING_SUSPECTS.of(deadline))
    if data.split.name == "train" and not data.split.sink.standing.has_failed("train"):
        check_tokens_by_name(data.batches, deadline)
