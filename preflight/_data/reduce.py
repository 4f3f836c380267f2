"""A large array's few numbers, taken as soon as it is read: while it is in the cache, and so that it can be let go."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from preflight._data.extremes import extremes

_LARGE = 2**14  # elements
_MOST_PARTS, _MOST_DEPTH, _MOST_FORMS, _MOST_LETTERS = 16, 3, 32, 4096
_SCALARS = frozenset({int, float, bool, type(None), *np.sctypeDict.values()})


@dataclass(slots=True)
class Reduced:
    """Stands in a sample for a large array whose values are all finite."""

    is_tensor: bool
    dtype: np.dtype
    shape: tuple[int, ...]
    low: float
    high: float
    digest: int


class _NeededWhole(Exception):
    pass


class Reducer:
    """A large read leaves none of this code in the cache, so each call and each lookup here costs tenfold."""

    def __init__(self, digests: bool) -> None:
        self._digests = digests
        self._forms: set[tuple[Any, ...]] = set()

    def lightened(self, sample: Any) -> Any | None:
        """None for a sample that is needed whole: one of a new form, or with anything out of the ordinary."""
        parts: list[Any] = []
        try:
            [light] = self._walk((sample,), parts, 0)
        except (_NeededWhole, RuntimeError, TypeError):  # torch's, for a tensor that NumPy cannot view
            return None
        if (form := tuple(parts)) not in self._forms and len(self._forms) < _MOST_FORMS:
            self._forms.add(form)
            return None
        return light if Reduced in form else None

    def _walk(self, values: Iterable[Any], form: list[Any], depth: int) -> list[Any]:
        light = []
        for value in values:
            form.append(kind := type(value))
            if kind is torch.Tensor or kind is np.ndarray:
                array = value if kind is np.ndarray else value.numpy()
                form += array.dtype, array.shape
                if array.size > _LARGE:
                    form.append(Reduced)
                    value = self._reduced(array, kind is not np.ndarray)
            elif kind is dict or kind is tuple or kind is list:
                if depth >= _MOST_DEPTH or len(value) > _MOST_PARTS:
                    raise _NeededWhole
                if kind is dict:
                    form += value
                    value = dict(zip(value, self._walk(value.values(), form, depth + 1)))  # noqa: B905
                else:
                    value = kind(self._walk(value, form, depth + 1))
            elif kind not in _SCALARS and not (kind is str and len(value) < _MOST_LETTERS):
                raise _NeededWhole
            light.append(value)
        return light

    def _reduced(self, array: np.ndarray, is_tensor: bool) -> Reduced:
        if array.dtype.kind not in "biuf" or not is_tensor and min(array.strides) < 0:
            raise _NeededWhole
        low, high = extremes(array)
        if not math.isfinite(high - low):
            raise _NeededWhole
        return Reduced(is_tensor, array.dtype, array.shape, low, high, array_digest(array) if self._digests else 0)


def array_digest(array: Any) -> int:
    data = np.ascontiguousarray(array).reshape(-1).view(np.uint8)
    if (whole := len(data) // 8192 * 8192) > 2**16:
        # Summing along both axes runs at the speed of memory, and any one changed value still shows.
        table = data[:whole].view(np.uint64).reshape(-1, 1024)
        return bytes_digest(table.sum(axis=0).tobytes() + table.sum(axis=1).tobytes() + data[whole:].tobytes())
    return bytes_digest(data.data)


def bytes_digest(data: Any) -> int:
    return int.from_bytes(hashlib.sha1(data, usedforsecurity=False).digest()[:8], "little")
