"""The networks that a script calls, under the names that findings give their layers."""

from __future__ import annotations

import weakref
from collections.abc import Hashable
from dataclasses import dataclass
from types import FrameType
from typing import Any

import torch
from torch.nn.parameter import is_lazy

from preflight._loop.places import users_frames
from preflight._loop.switches import Switches
from preflight._tensors.objects import attributes
from preflight._tensors.torch_internals import forward_hook_tables


@dataclass
class Contents:
    """What a module holds, listed once, since a replayed step has no time to walk it."""

    parameters: list[torch.nn.Parameter]
    layers: list[torch.nn.Module]  # without the module itself, which could then never be freed
    hook_tables: list[Any]
    switches: Switches | None = None

    def state(self) -> Hashable:
        """Return what decides the course of a call, apart from its arguments."""
        trained = [parameter.requires_grad for parameter in self.parameters]
        modes = [layer.training for layer in self.layers]
        return bytes(trained), bytes(modes), sum(map(len, self.hook_tables))


class Networks:
    def __init__(self) -> None:
        # Those of the first steps. A script that goes on to make others, fold by fold, must be able to free them.
        self.models: dict[str, torch.nn.Module] = {}
        self.names: dict[torch.nn.Module, str] = {}
        self.parameters: dict[str, torch.nn.Parameter] = {}
        self.takes_more = True
        self._shapes: set[torch.Size] = set()
        self._contents: weakref.WeakKeyDictionary[torch.nn.Module, Contents] = weakref.WeakKeyDictionary()

    def contents_of(self, module: torch.nn.Module) -> Contents:
        if (contents := self._contents.get(module)) is None:
            layers = list(module.modules())
            tables = [table for layer in layers for table in forward_hook_tables(layer)]
            contents = self._contents[module] = Contents(list(module.parameters()), layers[1:], tables)
            self._shapes.update(each.shape for each in contents.parameters if not is_lazy(each))
            if contents.parameters and self.takes_more and module not in self.names:
                self._add(module)
        return contents

    def switches_of(self, module: torch.nn.Module) -> Switches:
        contents = self.contents_of(module)
        if contents.switches is None or contents.switches.is_outdated:
            contents.switches = Switches([module, *contents.layers])
        return contents.switches

    def is_like_a_weight(self, tensor: torch.Tensor) -> bool:
        """Return whether a tensor has the shape of some parameter, as its average or its momentum does."""
        return tensor.is_floating_point() and tensor.shape in self._shapes

    def forget_contents(self, *_: Any) -> None:
        """Take note that some module has been given a layer or a parameter."""
        self._contents.clear()

    def _add(self, module: torch.nn.Module) -> None:
        frames = list(users_frames())
        owners = (frame.f_locals.get("self") for frame in reversed(frames))
        holds_it = (each for each in owners if isinstance(each, torch.nn.Module) and module in set(each.modules()))
        root = next(holds_it, module)  # as a LightningModule, which is never called itself
        name = _variable_for(root, frames) if self.models else "model"
        while name in self.models or name in self.names.values():
            name += "_"
        self.models[name], prefix = root, "" if name == "model" else name
        for path, layer in root.named_modules(prefix=prefix):
            self.names.setdefault(layer, path)
        known = set(map(id, self.parameters.values()))
        self.parameters |= {path: each for path, each in root.named_parameters(prefix) if id(each) not in known}


def _variable_for(module: torch.nn.Module, frames: list[FrameType]) -> str:
    for frame in reversed(frames):
        for name, value in (frame.f_locals | attributes(frame.f_locals.get("self"))).items():
            if value is module and name != "self":
                return name
    return type(module).__name__
