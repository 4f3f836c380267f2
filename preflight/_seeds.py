"""The three global random generators."""

from __future__ import annotations

import random

import numpy as np
import torch


def seed_globals(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed % 2**32)
    # torch.manual_seed also visits every kind of accelerator, which is slow and must not happen in a worker.
    torch.default_generator.manual_seed(seed % 2**63)
