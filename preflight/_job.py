"""What is checked: the one thing that a config and the hook both produce."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from preflight._gpu.device import Device
from preflight._settings import Settings

Step = Callable[[Any, Any], Any]


@dataclass
class Job:
    settings: Settings
    loaders: dict[str, DataLoader] = field(default_factory=dict)  # by split
    model: Any = None
    steps: dict[str, Step] = field(default_factory=dict)  # by split
    loss: Any = None
    # Called once the model is on its device.
    make_optimizer: Callable[[], torch.optim.Optimizer | None] = lambda: None
    move_batch: Callable[[Any, Device], Any] = lambda batch, device: device.move(batch)
    input_fields: list[str] | None = None
    # The objects are the caller's, who goes on to train them, and this process cannot be thrown away.
    borrowed: bool = False

    @property
    def ranks(self) -> int:
        """How many processes will train."""
        return self.settings.machine.world_size or 1
