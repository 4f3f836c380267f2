"""A few values of a weight, by which its copies and its descendants are known again."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn.parameter import is_lazy

from preflight._tensors.fields import is_plain, local_part
from preflight._tensors.marks import mark_of
from preflight._tensors.torch_internals import without_any_mode

_VALUES = 256  # with so many, chance gives a correlation of about 0.06
_KEY_VALUES = 8
_UNRELATED = 0.3  # a correlation. Pruning, rounding, scaling and averaging all leave more
LEAST_VALUES = 64  # of a weight that can be told from another


@dataclass(frozen=True, eq=False)
class Fingerprint:
    shape: tuple[int, ...]
    values: np.ndarray | None  # None for made-up ones
    seed: int | None = None  # of a hollow tensor, which its copies share

    def equals(self, other: Fingerprint) -> bool:
        if self.values is None or other.values is None:
            return self.shape == other.shape and self.seed is not None and self.seed == other.seed
        return self.shape == other.shape and np.array_equal(self.values, other.values)

    def is_unrelated_to(self, other: Fingerprint) -> bool:
        """Return false where that cannot be told."""
        if self.values is None or other.values is None or self.shape != other.shape or not np.ptp(self.values):
            return False
        return not np.ptp(other.values) or bool(abs(np.corrcoef(self.values, other.values)[0, 1]) < _UNRELATED)

    @property
    def key(self) -> tuple[tuple[int, ...], bytes] | None:
        """What a copy has too, in float32 or in bfloat16. None for constants, which any two layers may share."""
        if self.values is None or not np.ptp(self.values):
            return None
        bits = self.values[:_KEY_VALUES].astype(np.float32).view(np.uint32)
        return self.shape, ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).tobytes()


def fingerprint_of(tensor: torch.Tensor) -> Fingerprint | None:
    """Return None for all but plain floats."""
    with without_any_mode():
        own = local_part(tensor)
        if type(own) not in (torch.Tensor, torch.nn.Parameter) or is_lazy(own) or not own.is_floating_point():
            return None
        if not is_plain(own) or own.is_meta or not own.numel():
            return None
        if mark := mark_of(own):
            return Fingerprint(tuple(own.shape), None, mark.seed if mark.is_hollow else None)
        places = torch.arange(0, own.numel(), own.numel() // _VALUES | 1, device=own.device)
        values = own.detach()[torch.unravel_index(places, own.shape)] if own.ndim else own.detach().reshape(1)
        return Fingerprint(tuple(own.shape), values.to("cpu", torch.float64).numpy())
