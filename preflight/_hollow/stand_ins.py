"""Put hollow tensors in the place of a job's own."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Hashable, Iterable
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from preflight._tensors.fields import map_leaves, storage_of, tensors
from preflight._tensors.marks import hollow_like, is_hollow
from preflight._tensors.torch_internals import replace_tensors, without_any_mode


def make_hollow(modules: torch.nn.Module, optimizers: Iterable[Any]) -> None:
    """Exchange the modules' tensors, and empty the optimizers. A Snapshot must put them back."""
    made: dict[int, tuple[torch.Tensor, torch.Tensor]] = {}
    by_place: dict[Hashable, torch.Tensor] = {}  # two tensors on the same memory still share it

    def stand_in(tensor: Any) -> Any:
        if not isinstance(tensor, torch.Tensor) or is_lazy(tensor):
            return tensor
        if id(tensor) not in made:
            place = storage_of(tensor), tensor.storage_offset(), tensor.shape, tensor.dtype
            if (hollow := by_place.get(place)) is None:
                hollow = by_place[place] = _like(tensor)
            if isinstance(tensor, torch.nn.Parameter):
                hollow = torch.nn.Parameter(hollow, tensor.requires_grad)
            made[id(tensor)] = tensor, hollow
            if type(tensor) is not torch.nn.Parameter:  # a quantised weight keeps its scales in attributes
                vars(hollow).update({name: stand_ins(value) for name, value in _public(tensor).items()})
        return made[id(tensor)][1]

    def stand_ins(value: Any) -> Any:
        holds_tensors = not isinstance(value, torch.nn.Module) and next(tensors(value), None)
        return map_leaves(value, stand_in) if holds_tensors else value

    for layer in modules.modules():
        is_quantised = any(not weight.is_floating_point() for weight in layer.parameters(recurse=False))
        for name, value in _public(layer).items():
            if is_quantised or (isinstance(value, torch.Tensor) and not value.is_cpu):
                vars(layer)[name] = stand_ins(value)
    replace_tensors(modules, stand_in)
    for each in optimizers:
        each.state = defaultdict(dict)
        for group in each.param_groups:
            group["params"] = [stand_in(parameter) for parameter in group["params"]]


def _like(tensor: torch.Tensor) -> torch.Tensor:
    """A buffer of indices or counts keeps its values, which may decide on shapes."""
    if isinstance(tensor, torch.nn.Parameter) or tensor.is_floating_point() or tensor.is_meta or is_hollow(tensor):
        return hollow_like(tensor)
    with without_any_mode():
        return tensor.to("cpu", copy=True)


def _public(owner: Any) -> dict[str, Any]:
    return {name: value for name, value in vars(owner).items() if not name.startswith("_")}
