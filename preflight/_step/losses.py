"""Calls of a loss that run without an error and teach the model the wrong thing."""

from __future__ import annotations

import contextlib
from dataclasses import dataclass
from typing import Any

import torch

from preflight._step.provenance import Provenance
from preflight._tensors.marks import is_made_up

_ELEMENTWISE = {"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss", "poisson_nll_loss", "kl_div"}
_SUBTRACTIONS = {"sub", "__sub__", "__rsub__", "subtract"}
_RESHAPES = ("View", "Reshape", "Squeeze", "Unsqueeze", "Transpose", "Permute", "Clone", "ToCopy", "Slice", "Select")


@dataclass(frozen=True)
class LossDoubt:
    problem: str  # "broadcast", "softmax", "sigmoid", "one-class" or "not-logs"
    output: tuple[int, ...]
    target: tuple[int, ...]
    field: str | None
    maker: Any  # the node of the graph that gave the output its values


def doubt_about(name: str, args: Any, kwargs: dict[str, Any], provenance: Provenance) -> LossDoubt | None:
    if len(args) < 2 or not all(isinstance(value, torch.Tensor) for value in args[:2]):
        return None
    output, target = args[:2]
    problem = None
    if name in _SUBTRACTIONS:
        output, target = (output, target) if output.requires_grad else (target, output)
        # A column of predictions less a row of labels. Pairwise losses subtract predictions from predictions.
        pairwise = sorted((output.shape, target.shape), key=len) == [(output.numel(),), (output.numel(), 1)]
        if pairwise and output.numel() > 1 and output.requires_grad and provenance.is_direct(target):
            problem = "broadcast"
    elif name in _ELEMENTWISE and _broadcasts(output, target):
        problem = "broadcast"
    elif name == "cross_entropy" and output.ndim > 1 and output.shape[1] == 1:
        problem = "one-class"
    elif name in ("cross_entropy", "binary_cross_entropy_with_logits"):
        problem = {"SoftmaxBackward0": "softmax", "SigmoidBackward0": "sigmoid"}.get(type(_maker(output)).__name__)
    elif name in ("nll_loss", "kl_div", "ctc_loss") and output.requires_grad and not is_made_up(output):
        problem = "not-logs" if (output.detach() > 1e-3).any() else None
    if problem is None:
        return None
    field = next(iter(provenance.fields(target)), None) if problem == "broadcast" else None
    return LossDoubt(problem, tuple(output.shape), tuple(target.shape), field, _maker(output))


def _broadcasts(output: torch.Tensor, target: torch.Tensor) -> bool:
    """Whether each prediction meets several targets. One target for several predictions can be meant."""
    with contextlib.suppress(RuntimeError):
        return torch.broadcast_shapes(output.shape, target.shape).numel() > output.numel()
    return False


def _maker(tensor: torch.Tensor) -> Any:
    node = tensor.grad_fn
    while node is not None and (
        node.name().removeprefix("Unsafe").startswith(_RESHAPES) or node.name() == "TBackward0"
    ):
        node = node.next_functions[0][0]
    return node
