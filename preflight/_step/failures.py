"""How a step failed: in which phase and which module, or through preflight's own imitation of a framework."""

from __future__ import annotations

import sys
import traceback
from collections.abc import Mapping
from dataclasses import dataclass
from types import FrameType
from typing import Literal

import torch

from preflight._core.failure import Failure, Frame, trimmed
from preflight._step.job import CannotImitate, Framework, NoBatch
from preflight._step.wiring import apply_loss
from preflight._tensors.torch_internals import LossModule

# Where a step failed or, for a value that is not finite, which that is: the loss or one of the last three.
Phase = Literal["imitation", "forward", "loss", "backward", "optimizer", "output", "gradient", "weight"]
Cause = Literal["dtype", "shape", "range", "nonfinite", "device", "memory", "other"]  # as a diagnosis finds it


@dataclass(frozen=True)
class StepFailure(Failure):
    phase: Phase = "forward"
    module: str | None = None

    @property
    def has_ruined_gpu(self) -> bool:
        return "device-side assert" in self.text

    @property
    def origin(self) -> tuple[object, ...]:
        if self.how == "nonfinite":
            return (self.how,)
        return *super().origin, self.phase, self.module if self.how == "error" else None


class NotFinite(Exception):
    """Its argument is the Phase that says what is not finite."""


def failure_of(error: BaseException, phase: Phase, names: Mapping[torch.nn.Module, str]) -> StepFailure:
    """Describe an error of a step that was in `phase`. The traceback may show a more exact one."""
    if isinstance(error, NotFinite):
        return StepFailure("nonfinite", "NaN or infinity", phase=error.args[0])
    module = None
    for frame in _frames_of(error):
        owner = frame.f_locals.get("self")
        if phase == "forward" and _is_in_loss(frame):
            phase = "loss"
        elif phase == "forward" and frame.f_code is torch.Tensor.backward.__code__:
            phase = "backward"  # the step's own, refused before it began
        if isinstance(owner, torch.nn.Module) and owner in names:
            module = names[owner] or None
    if isinstance(error, NoBatch):
        phase = "forward"
    elif isinstance(error, CannotImitate):
        phase = "imitation"
    return StepFailure(**vars(Failure.caught(error)), phase=phase, module=module)


def frames_above(innermost: FrameType | None = None) -> tuple[Frame, ...]:
    """Return a running stack, by default the caller's, as a failure would have it."""
    places = traceback.walk_stack(innermost or sys._getframe(1))
    running = [Frame(frame.f_code.co_filename, line, frame.f_code.co_name) for frame, line in places]
    if running[-1].file == "<string>":  # the command that started this process
        running.pop()
    return trimmed(reversed(running))


def refused_loss(error: BaseException) -> torch.Tensor | None:
    """Return the tensor whose `backward` raised the error."""
    frames = (frame for frame in _frames_of(error) if frame.f_code is torch.Tensor.backward.__code__)
    return next((frame.f_locals.get("self") for frame in frames), None)


def lacks_its_loop(error: BaseException, framework: Framework) -> bool:
    """Return whether the framework's own code failed for want of something that its running loop sets."""
    is_unset = isinstance(error, AttributeError | AssertionError) or "NoneType" in Failure.caught(error).text
    innermost = _frames_of(error)[-1:]
    return is_unset and any(str(frame.f_globals.get("__name__")).startswith(framework.modules) for frame in innermost)


def _frames_of(error: BaseException) -> list[FrameType]:
    # Not the first frame, which is still running: its f_locals would hold the error, and so the activations.
    return [frame for frame, _ in traceback.walk_tb(error.__traceback__)][1:]


def _is_in_loss(frame: FrameType) -> bool:
    name = frame.f_code.co_name
    if frame.f_globals is vars(torch.nn.functional) and ("loss" in name or "entropy" in name):
        return True
    return frame.f_code is apply_loss.__code__ or isinstance(frame.f_locals.get("self"), LossModule)
