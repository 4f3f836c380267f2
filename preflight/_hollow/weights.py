"""Give a model hollow weights once it has more than can be computed with."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator
from typing import Any

import torch
from torch.nn.modules.module import register_module_parameter_registration_hook
from torch.nn.parameter import is_lazy
from torch.utils.weak import WeakIdKeyDictionary

from preflight._hollow.mode import Hollow
from preflight._tensors.fields import storage_of
from preflight._tensors.marks import is_hollow

_MOST_BYTES = 768 * 2**20  # of true weights at the default budget, beside which their gradients and a few rows fit
_LEAST_HOLLOW_BYTES = 2**20  # smaller ones, such as norms and adapters, stay true


class Scale:
    """Weighs the parameters that are made, for as long as each lives."""

    def __init__(self, hollow: Hollow) -> None:
        self.hollow, self._weighed = hollow, WeakIdKeyDictionary()

    @contextlib.contextmanager
    def weighing(self) -> Iterator[None]:
        with register_module_parameter_registration_hook(self._weigh):
            yield

    def has_room_for(self, count: int) -> bool:
        def fits() -> bool:
            return sum(self._weighed.values()) + count <= _MOST_BYTES * self.hollow.scale

        if not fits() and not self.hollow.is_triggered:
            gc.collect()  # a model that has been dropped may still be in a cycle
        return fits()

    def _weigh(self, module: torch.nn.Module, name: str, parameter: Any) -> None:
        if parameter is None or is_lazy(parameter) or parameter.is_meta or parameter in self._weighed:
            return
        if not self.hollow.is_following() or storage_of(parameter) is None or parameter.nbytes < _LEAST_HOLLOW_BYTES:
            return
        if is_hollow(parameter):
            return
        if self.has_room_for(parameter.nbytes):
            self._weighed[parameter] = parameter.nbytes
            self.hollow.hold(parameter, parameter.nbytes)
            return
        self.hollow.is_triggered = self.hollow.has_hollow_weights = True
        with self.hollow.engaged():
            parameter.data = torch.empty_like(parameter.data)
            self.hollow.make_up(parameter)
