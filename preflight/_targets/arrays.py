"""The fields of a batch that may be tokens, masks or labels, as arrays."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from preflight._tensors.fields import as_array, leaves

Arrays = dict[str, np.ndarray]

_LARGEST_FLOATS = 2**22  # a larger field of floats is an input


def arrays_of(batch: Any, copy: bool = False) -> Arrays:
    """With `copy` the result outlasts a step that writes to the batch."""
    found = {}
    for name, leaf in leaves(batch):
        if isinstance(leaf, torch.Tensor) and (leaf.is_nested or leaf.is_floating_point()):
            if leaf.is_nested or leaf.numel() > _LARGEST_FLOATS:
                continue
        if isinstance(leaf, torch.Tensor | np.ndarray) and (array := as_array(leaf)) is not None and array.size:
            found[name] = array.copy() if copy else array
    return found


def is_whole(array: np.ndarray) -> bool:
    return array.dtype.kind in "iu"


def is_binary(array: np.ndarray) -> bool:
    return bool(((array == 0) | (array == 1)).all())
