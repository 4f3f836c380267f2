"""A large array's few numbers, taken as soon as it is read: while it is in the cache, and so that it can be let go."""

from __future__ import annotations

import hashlib
import math
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

_LARGE = 2**14  # elements
_BLOCK_BYTES = 2**19  # the second pass over a block finds it in the core's own cache
_MOST_PARTS, _MOST_DEPTH, _MOST_FORMS = 16, 3, 32
_NUMBERS = {torch.float32, torch.float64, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64, torch.bool}


@dataclass(slots=True)
class Reduced:
    """Stands in a sample for a large array whose values are all finite."""

    is_tensor: bool
    dtype: np.dtype
    shape: tuple[int, ...]
    low: float
    high: float
    digest: int


class Reducer:
    def __init__(self, digests: bool) -> None:
        self._digests = digests
        self._forms: set[tuple[Any, ...]] = set()
        self._form: list[Any] = []
        self._is_lighter = self._is_plain = False

    def lightened(self, sample: Any) -> Any | None:
        """None for a sample that is needed whole: one of a new form, or with anything out of the ordinary."""
        self._form, self._is_lighter, self._is_plain = [], False, True
        try:
            light = self._walk(sample, 0)
        except RuntimeError:  # a nested tensor has no shape
            return None
        if (form := tuple(self._form)) not in self._forms and len(self._forms) < _MOST_FORMS:
            self._forms.add(form)
            return None
        return light if self._is_lighter and self._is_plain else None

    def _walk(self, value: Any, depth: int) -> Any:
        kind = type(value)
        self._form.append(kind)
        if kind is torch.Tensor or kind is np.ndarray:
            self._form += value.dtype, value.shape
            return self._reduced(value) if math.prod(value.shape) > _LARGE else value
        if kind in (dict, tuple, list) and depth < _MOST_DEPTH and len(value) <= _MOST_PARTS:
            if kind is not dict:
                return kind([self._walk(part, depth + 1) for part in value])
            self._form += value
            return {name: self._walk(part, depth + 1) for name, part in value.items()}
        self._is_plain &= (
            value is None or isinstance(value, int | float | np.generic) or kind is str and len(value) < 4096
        )
        return value

    def _reduced(self, value: Any) -> Any:
        if is_tensor := type(value) is torch.Tensor:
            plain = (
                value.dtype in _NUMBERS and value.is_cpu and value.layout == torch.strided and not value.requires_grad
            )
        else:
            plain = value.dtype.kind in "biuf" and value.dtype != np.float16 and min(value.strides) >= 0
        if plain:
            array = value.numpy() if is_tensor else value
            low, high = extremes(array)
            if math.isfinite(low) and math.isfinite(high):
                self._is_lighter = True
                return Reduced(
                    is_tensor, array.dtype, array.shape, low, high, array_digest(array) if self._digests else 0
                )
        self._is_plain = False
        return value


def extremes(array: np.ndarray) -> tuple[float, float]:
    """Both are NaN if any value is."""
    if array.nbytes <= 2 * _BLOCK_BYTES or not array.flags.forc:
        return float(np.minimum.reduce(array, None)), float(np.maximum.reduce(array, None))
    flat, step = array.ravel("K"), _BLOCK_BYTES // array.itemsize
    ends: list[Any] = []
    for stop in range(len(flat), 0, -step):  # what was written last is nearest at hand
        block = flat[max(0, stop - step) : stop]
        ends += np.minimum.reduce(block), np.maximum.reduce(block)
    return extremes(np.array(ends))


def array_digest(array: Any) -> int:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if (whole := len(data) // 8192 * 8192) > 2**16:
        # Summing along both axes runs at the speed of memory, and any one changed value still shows.
        table = data[:whole].view(np.uint64).reshape(-1, 1024)
        return bytes_digest(table.sum(axis=0).tobytes() + table.sum(axis=1).tobytes() + data[whole:].tobytes())
    return bytes_digest(data.data)


def bytes_digest(data: Any) -> int:
    return int.from_bytes(hashlib.sha1(data, usedforsecurity=False).digest()[:8], "little")
