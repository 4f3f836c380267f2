"""A batch or an output that is kept, to be handed out again and again whatever the script does to it."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

import torch
from torch.utils.weak import WeakIdKeyDictionary

from preflight._tensors.fields import leaves, map_leaves
from preflight._tensors.marks import Mark, is_hollow, marks, set_mark
from preflight._tensors.storage_map import StorageMap
from preflight._tensors.torch_internals import version_of

LARGE = 2**15  # elements: to copy more, or to compute on more, takes a good part of a replayed step

# Takes a copy of a kept tensor, and whether the original required a gradient.
Finish = Callable[[torch.Tensor, bool], torch.Tensor]

_COPIES = WeakIdKeyDictionary()
_LOANS: StorageMap[bool] = StorageMap()


def is_kept(tensor: torch.Tensor) -> bool:
    """Return whether a tensor is preflight's own copy, which real training would not hold."""
    return tensor in _COPIES


def is_lent(storage: torch.UntypedStorage) -> bool:
    """Return whether tensors that real steps would each have allocated share this memory."""
    return storage in _LOANS


class _KeptTensor:
    __slots__ = ("_lent", "_lent_version", "_original", "requires_grad")

    def __init__(self, tensor: torch.Tensor) -> None:
        self.requires_grad = tensor.requires_grad
        self._original = _copy(tensor)
        self._lent: torch.Tensor | None = None
        self._lent_version = 0

    def give(self) -> torch.Tensor:
        """Return a copy. A large one is lent again for as long as nobody writes to it."""
        if self._original.numel() < LARGE:
            return self._original.clone()
        if self._lent is None or version_of(self._lent) != self._lent_version:
            self._lent = _copy(self._original)
            self._lent_version = version_of(self._lent)
            if self._lent.layout is torch.strided:
                _LOANS[self._lent.untyped_storage()] = True
                is_signal = self._lent.is_floating_point() or self._lent.dtype is torch.uint8
                if marks and is_signal and not is_hollow(self._lent):
                    set_mark(self._lent, Mark())  # so that no step works on it
        return self._lent.detach()


class Kept:
    def __init__(self, value: Any, like: Kept | None = None) -> None:
        """With `like`, only the small tensors are kept, and that one's large tensors stand in for the others."""
        spare = {} if like is None else like._large
        self._large: dict[Hashable, _KeptTensor] = {}
        self._tensors: dict[int, _KeptTensor] = {}  # by the id of the placeholder in `_value`
        self.bytes = 0

        def keep(leaf: Any) -> Any:
            if not isinstance(leaf, torch.Tensor):
                return leaf
            is_large = leaf.numel() >= LARGE
            if not is_large or (kept := spare.get(_form(leaf))) is None:
                kept = _KeptTensor(leaf)
                self.bytes += 0 if is_hollow(leaf) else leaf.numel() * leaf.element_size()
            if is_large:
                self._large[_form(leaf)] = kept
            self._tensors[id(kept._original)] = kept
            return kept._original

        self._value = map_leaves(value, keep)

    @property
    def has_large_tensors(self) -> bool:
        return bool(self._large)

    @property
    def form(self) -> Hashable:
        return form_of(self._value)

    def give(self, finish: Finish | None = None) -> Any:
        def give_leaf(leaf: Any) -> Any:
            if (kept := self._tensors.get(id(leaf))) is None:
                return leaf
            return finish(kept.give(), kept.requires_grad) if finish else kept.give()

        return map_leaves(self._value, give_leaf)


def form_of(value: Any) -> Hashable:
    """Return the fields, shapes and dtypes of a value's tensors."""
    return tuple((field, _form(leaf)) for field, leaf in leaves(value) if isinstance(leaf, torch.Tensor))


def _form(tensor: torch.Tensor) -> Hashable:
    return None if tensor.is_nested else tensor.shape, tensor.dtype


def _copy(tensor: torch.Tensor) -> torch.Tensor:
    with torch.inference_mode(False):  # a tensor that is made in that mode can be used in no other
        copy = tensor.detach().clone()
    _COPIES[copy] = None
    return copy
