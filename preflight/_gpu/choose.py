"""From `device` and `checks.simulate` to a Device."""

from __future__ import annotations

import torch

from preflight._gpu.device import Device
from preflight._journal import Journal
from preflight._settings import Settings


def choose_device(settings: Settings, journal: Journal) -> Device:
    name = settings.device
    device = Device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    journal.record("device", name=device.name, simulated=device.simulated)
    return device
