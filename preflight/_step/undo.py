"""Undo the updates that a step makes by itself."""

from __future__ import annotations

from typing import Any

from preflight._device.device import Device
from preflight._step.copies import COPIES_TO_UNDO, has_room_for
from preflight._step.events import Event, Kind, Observer
from preflight._step.optimizers import parameters_of
from preflight._tensors.snapshot import Snapshot


class UpdateUndoer(Observer):
    """Remembers each optimizer, with its weights, and each scheduler, before it first steps."""

    kinds = frozenset({Kind.OPTIMIZER_STEP, Kind.SCHEDULER_STEP})

    def __init__(self, device: Device) -> None:
        self._device = device
        self._snapshots: dict[int, Snapshot] = {}  # by the subject's id
        self._has_moved = False

    def before(self, event: Event) -> None:
        self._has_moved = True
        if id(event.subject) not in self._snapshots:
            take = _optimizer_now if event.kind is Kind.OPTIMIZER_STEP else _scheduler_now
            with self._device.suspended():
                self._snapshots[id(event.subject)] = take(event.subject)

    def undo(self) -> None:
        """Put back what has stepped. The earliest snapshot has the last word on what several hold."""
        if self._has_moved:
            for snapshot in reversed(self._snapshots.values()):
                snapshot.restore()
        self._has_moved = False

    def forget(self) -> None:
        self._snapshots.clear()


def _optimizer_now(optimizer: Any) -> Snapshot:
    """Remember an optimizer and its weights, if there is room, but not the gradients, which are large."""
    parameters = parameters_of(optimizer)
    if not has_room_for(COPIES_TO_UNDO, parameters):
        return Snapshot([], weights=False)
    gradients = [parameter.grad for parameter in parameters]
    try:
        for parameter in parameters:
            parameter.grad = None
        return Snapshot([optimizer], weights=True)
    finally:
        for parameter, gradient in zip(parameters, gradients, strict=True):
            parameter.grad = gradient


def _scheduler_now(scheduler: Any) -> Snapshot:
    """Remember a scheduler and the rates that it sets."""
    optimizer = getattr(scheduler, "optimizer", None)
    weights = [group["params"] for group in getattr(optimizer, "param_groups", ())]
    return Snapshot([scheduler], weights=False, skip=[getattr(optimizer, "state", None), *weights])
