"""Whether this machine has the memory for further copies of the weights."""

from __future__ import annotations

from collections.abc import Iterable

import torch
from torch.nn.parameter import is_lazy

from preflight._system import host
from preflight._tensors.marks import is_hollow

COPIES_TO_UNDO = 3  # a copy of the weights and of an optimizer's two moments
COPIES_TO_RESTORE = 4  # a copy of the caller's weights, gradients and two moments
COPIES_TO_UPDATE = 6  # the gradients and two moments, and a copy to undo the update with
COPIES_TO_UPDATE_ON_GPU = COPIES_TO_UNDO  # the GPU holds the rest


def has_room_for(copies: int, weights: Iterable[torch.Tensor]) -> bool:
    held = (weight.nbytes for weight in weights if not is_lazy(weight) and not is_hollow(weight))
    return copies * sum(held) < host.available_memory()


def weight_bytes(model: torch.nn.Module) -> int:
    return sum(parameter.nbytes for parameter in model.parameters() if not is_lazy(parameter))


def has_meta_weights(model: torch.nn.Module) -> bool:
    return any(parameter.is_meta for parameter in model.parameters())
