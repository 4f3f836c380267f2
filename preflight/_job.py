"""What is checked: the one thing that a config and the hook both produce."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch.utils.data import DataLoader

from preflight._gpu.device import Device
from preflight._ranks.group import Group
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
    why_no_step: str = "no model"
    advice: str = ""  # a framework's usual cause, for a step that fails on every batch
    ddp: str | None = None  # where DDP wraps the model: "strict", or "tolerant" of unused parameters
    group: Group = field(default_factory=Group)
    # Who gives each rank its part of the data: "user", "framework", or "unsaid" where a config names no sampler.
    divided_by: str = "user"
    rebuild_loader: Callable[[], DataLoader | None] | None = None  # for playing another rank; it can be pickled

    @property
    def modules(self) -> list[torch.nn.Module]:
        return [part for part in (self.model, self.loss) if isinstance(part, torch.nn.Module)]

    @property
    def ranks(self) -> int:
        """How many processes will train."""
        return self.settings.machine.world_size or self.group.size
