"""The values that a hollow tensor is read as."""

from __future__ import annotations

import functools
import math
from typing import Any

import numpy as np
import torch

from preflight._hollow.kernels import Kernel
from preflight._tensors.fields import tensors_in
from preflight._tensors.marks import Mark, mark_of
from preflight._tensors.torch_internals import with_tensors

_POOL = 2**20  # random numbers, of which each tensor reads a window
_STARTS = 4099  # places at which a window may begin; a prime, so that consecutive seeds stay apart
_LOWEST, _HIGHEST = 0.05, 0.95  # any of these is a valid score, probability, variance or loss
WEIGHTS_SPREAD = 0.02  # the usual initialisation of a Transformer
_THIN_RANK = 64
THIN_SAVING = 8  # how many times less a Transformer of a billion weights then takes, with its attention


def read(tensor: torch.Tensor, mark: Mark, as_weights: bool = False) -> torch.Tensor:
    """Return a hollow tensor's values, as a view that overlaps itself and so takes next to no memory."""
    if mark.constant is not None or not tensor.is_floating_point():
        return torch.full((), mark.constant or 0, dtype=tensor.dtype, device="cpu").expand(tensor.shape)
    start, pool = (mark.seed * 997 + int(tensor.storage_offset())) % _STARTS, _pool(tensor.dtype, as_weights)
    if (needed := start + sum(tensor.shape)) >= len(pool):
        pool = pool.repeat(needed // len(pool) + 1)
    return pool.as_strided(tensor.shape, [1] * tensor.ndim, start)


def read_whole(tensor: torch.Tensor, mark: Mark, as_weights: bool = False) -> torch.Tensor:
    """Return those values in the tensor's own layout, which the layout of a result follows."""
    return torch.empty_like(tensor).copy_(read(tensor, mark, as_weights))


def keep_finite(scalar: torch.Tensor) -> None:
    """Scripts give up on a loss that is not finite, as a made-up one may be: a mean of no boxes, or a logarithm."""
    if not math.isfinite(scalar.item()):
        scalar.fill_(_HIGHEST)


def thin_product(rows: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
    """Multiply by random weights of that shape and of low rank. For a probe they do as well as any others."""
    seed = mark.seed if (mark := mark_of(weights)) else 0
    down, up = (
        read(torch.empty(shape, dtype=torch.float32, device="meta"), Mark(seed=seed + number), as_weights=True)
        for number, shape in enumerate([(len(weights), _THIN_RANK), (_THIN_RANK, weights.shape[1])])
    )
    return ((rows.float() @ down / (WEIGHTS_SPREAD * _THIN_RANK**0.5)) @ up).to(rows.dtype)


@functools.cache
def _pool(dtype: torch.dtype, as_weights: bool) -> torch.Tensor:
    generator = np.random.default_rng(0)
    values = generator.normal(0, WEIGHTS_SPREAD, _POOL) if as_weights else generator.uniform(_LOWEST, _HIGHEST, _POOL)
    with torch.inference_mode(False):
        return torch.from_numpy(values).to(dtype)


def constant_of(kernel: Kernel, args: Any, kwargs: Any, dtype: torch.dtype) -> float | None:
    """Return the one value that stands for all of a left-out result, where random ones would mislead a script."""
    name = kernel.name.removeprefix("_foreach_").removeprefix("new_").removesuffix("_like").strip("_")
    if name in ("zero", "zeros", "ones"):
        return float(name == "ones")
    if name in ("fill", "full") and isinstance(args[-1], int | float):
        return args[-1]
    if name in ("softmax", "safe_softmax", "log_softmax"):
        share = 1 / max(1, args[0].shape[args[1]])
        return math.log(share) if name == "log_softmax" else share
    if dtype is torch.bool:
        return _truth_of(kernel, args, kwargs)
    return 1 if name in ("sum", "count_nonzero") and not dtype.is_floating_point else None


def _truth_of(kernel: Kernel, args: Any, kwargs: Any) -> bool:
    """Answer a test, such as `isnan` or `any`, from one element of each operand."""
    if not kernel.is_pointwise and kernel.name not in ("any", "all"):
        return True
    elements = []
    for tensor in tensors_in((args, kwargs)):
        values = read(tensor, mark) if (mark := mark_of(tensor)) and mark.is_hollow else tensor
        elements.append(values[(slice(1),) * tensor.ndim].clone())
    args, kwargs = with_tensors((args, kwargs), elements)
    return bool(kernel.operation(*args, **kwargs).all())
