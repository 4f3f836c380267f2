"""Results that a model keeps from every step, together with their graphs."""

from __future__ import annotations

from dataclasses import dataclass

import torch

from preflight._data.objects import reachable, tidy_path


@dataclass
class Hoard:
    path: str
    bytes_per_step: float


def find_hoard(model: torch.nn.Module, steps: int) -> Hoard | None:
    """A bank or a queue that is meant to fill holds detached tensors."""
    held: dict[str, list[int]] = {}
    for path, value in reachable({"model": model}, width=10_000, most=100_000, code=False):
        if isinstance(value, torch.Tensor) and value.grad_fn is not None and value.layout == torch.strided:
            held.setdefault(tidy_path(path).partition("[")[0], []).append(value.nbytes)
    hoards = (Hoard(path, sum(sizes) / steps) for path, sizes in held.items() if len(sizes) >= steps)
    return max(hoards, key=lambda hoard: hoard.bytes_per_step, default=None)
