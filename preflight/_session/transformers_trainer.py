"""Check what a Transformers Trainer is about to run."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any

from transformers import Trainer

from preflight._report.report import Report
from preflight._session.in_process import check_in_process
from preflight._sources.live.transformers_trainer import changeable_parts, job_of_trainer


def check_trainer(loader: Any, options: dict[str, Any]) -> Report:
    trainer = _calling_trainer()
    return check_in_process(job_of_trainer(trainer, loader, options), False, others=changeable_parts(trainer))


def _calling_trainer() -> Any:
    """Find the Trainer on the stack. A callback is given only its parts, and its `training_step` is the step."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        if isinstance(owner := frame.f_locals.get("self"), Trainer):
            return owner
        frame = frame.f_back
    raise RuntimeError("the callback was not called by a Trainer")
