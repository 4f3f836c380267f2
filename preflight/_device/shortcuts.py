"""Run a call past the dispatch modes, where they could find nothing new in it.

To follow a call into its kernels takes far longer than a small call itself. That is left out for a call on the CPU's
tensors alone and, in a replayed step, for a call whose like has been followed before.
"""

from __future__ import annotations

import sys
from collections.abc import Hashable, Iterable
from typing import Any

import torch

from preflight._core.failure import users_line
from preflight._device import halves
from preflight._device.refusals import HALVES
from preflight._device.tags import HOST, Tag, Tags
from preflight._hollow.mode import Hollow
from preflight._tensors.fields import storage_of, tensors_in
from preflight._tensors.marks import is_hollow, is_made_up
from preflight._tensors.torch_internals import dispatch_mode_count, without_dispatch_modes

_OWN_MODES = 2  # the simulation's and the hollow tensors'
_MOST_KNOWN = 10_000
_MOST_VALUES = 2**22  # of a result. A larger one may have been given no memory
_PLAIN = (int, bool, str, type(None), torch.dtype, torch.Size, type(Ellipsis))
_RUNS_OTHER_CODE = {"backward", "grad", "apply_", "map_", "map2_"}


class Shortcuts:
    def __init__(self, tags: Tags, hollow: Hollow) -> None:
        self._tags, self._hollow = tags, hollow
        self.is_replaying = False
        self._known: dict[Hashable, list[Tag]] = {}  # the tags of each kind of call's results

    def are_open(self, name: str, given: list[torch.Tensor]) -> bool:
        """Return whether no watch and no hollow tensor needs to see this call's kernels."""
        if dispatch_mode_count() != _OWN_MODES or name in _RUNS_OTHER_CODE:
            return False
        return all(type(each) in (torch.Tensor, torch.nn.Parameter) and not is_hollow(each) for each in given)

    def call(self, name: str, function: Any, args: Any, kwargs: Any, given: list[torch.Tensor], tag: Tag | None) -> Any:
        """`tag` is where the caller has asked for the result to be."""
        if self.are_open(name, given):
            places = [self._tags.of(each) for each in given]
            if tag in (None, HOST) and all(place is HOST for place in places):
                if not self._hollow.may_leave_out(name, given) and not any(each.dtype in HALVES for each in given):
                    return self._on_host(function, args, kwargs, given)
            elif self.is_replaying and not torch.is_autocast_enabled("cuda"):
                return self._repeated(name, function, args, kwargs, given, (tag, *places))
        return halves.call(name, function, args, kwargs)

    def _on_host(self, function: Any, args: Any, kwargs: Any, given: list[torch.Tensor]) -> Any:
        with without_dispatch_modes():
            result = function(*args, **kwargs)
        inputs = [storage_of(each) for each in given]
        for output in tensors_in(result):
            if (storage := storage_of(output)) is not None and not any(storage is each for each in inputs):
                made_at = next(filter(None, map(self._tags.made_at, given)), None) or users_line(sys._getframe())
                self._tags.set_storage(storage, HOST, made_at)
        return result

    def _repeated(
        self, name: str, function: Any, args: Any, kwargs: Any, given: list[torch.Tensor], places: Hashable
    ) -> Any:
        if any(each.dtype in HALVES or each.is_nested or is_made_up(each) for each in given):
            return halves.call(name, function, args, kwargs)
        key = function, places, _form_of(args), _form_of(kwargs.items()) if kwargs else None
        if (tags := self._known.get(key)) is not None:
            with without_dispatch_modes():
                result = function(*args, **kwargs)
            for output, tag in zip(tensors_in(result), tags, strict=False):
                self._tags.set(output, tag)
            return result
        left_out = self._hollow.count
        result = halves.call(name, function, args, kwargs)
        tags = [self._tags.of(each) for each in tensors_in(result)]
        is_computed = self._hollow.count == left_out and all(each.numel() < _MOST_VALUES for each in tensors_in(result))
        if is_computed and HOST not in tags and name != "histc" and len(self._known) < _MOST_KNOWN:
            self._known[key] = tags
        return result


def _form_of(values: Iterable[Any]) -> Hashable:
    form: list[Any] = []
    for value in values:
        if isinstance(value, torch.Tensor):
            form.append((value.shape, value.dtype))
        elif type(value) in _PLAIN:
            form.append(value)
        else:
            form.append(_form_of(value) if isinstance(value, list | tuple) else type(value))
    return tuple(form)
