"""Tensors that pile up from step to step or from batch to batch, counted as real steps would hold them."""

from __future__ import annotations

import gc
import itertools
import weakref
from dataclasses import dataclass, field
from typing import Any

import torch

from preflight._core import debug
from preflight._core.settings import Machine
from preflight._loop.feeds import Feed, Source
from preflight._loop.follower import Follower
from preflight._loop.history import Moment
from preflight._loop.kept import is_kept, is_lent
from preflight._loop.places import current_line
from preflight._loop.run import Run
from preflight._system import host

_OUT_OF_MEMORY = "its memory would run out"
_TOO_MUCH_HERE = "it keeps more tensors than this machine has room for"

_FIRST_BATCH = 2  # of a validation, at which the tensors are counted. So they are at twice and four times that
_FIRST_STEP = 8  # and at each double of it, since a count walks every object of the process
_EVEN = 0.25  # by how much two stretches of a steady growth may differ
_LEAST_BYTES = 256  # for each step. Less is a list of losses
_SAFE_SHARE = 0.5  # of this machine's free memory, that the check lets a script pile up

Held = dict[bool, int]  # bytes, by whether they are on a GPU


@dataclass
class Pile:
    is_of_validation: bool
    on_gpu: bool
    bytes_each: float  # for each step, or each batch of a validation
    count: int  # of those, that add to it in the real run
    limit: float
    line: str | None
    moment: Moment

    @property
    def bytes(self) -> float:
        return self.bytes_each * self.count


@dataclass
class _Counts:
    points: list[tuple[int, Held]] = field(default_factory=list)

    def growth(self, on_gpu: bool) -> float | None:
        """Return the bytes that each turn has added, if that was steady over the last three counts."""
        pairs = itertools.pairwise(self.points[-3:])
        slopes = [(after[on_gpu] - before[on_gpu]) / (end - start) for (start, before), (end, after) in pairs]
        is_steady = len(slopes) == 2 and min(slopes) >= max(_LEAST_BYTES, (1 - _EVEN) * max(slopes))
        return min(slopes) if is_steady else None


class PileLog(Follower):
    def __init__(self, run: Run, machine: Machine) -> None:
        self._run, self._machine = run, machine
        self._piles: list[Pile] = []  # of validations
        self._growing: dict[bool, tuple[Pile, int]] = {}  # of training, with the steps at its last count
        self._steps, self._next_count = _Counts(), _FIRST_STEP
        self._batches: weakref.WeakKeyDictionary[Source, _Counts] = weakref.WeakKeyDictionary()

    def piles(self) -> list[Pile]:
        """List them, each over the stretch of the real run for which it is known to grow."""
        history = self._run.history
        for pile, steps in self._growing.values():
            if 2 * steps == self._next_count:  # it was still growing at the last count
                is_past_an_epoch = history.epoch_steps is None or steps > history.epoch_steps
                whole = history.steps if is_past_an_epoch and not history.jumped_steps else history.epoch_steps
                pile.count = max(pile.count, whole or history.steps)
            elif history.epoch_steps and steps <= history.epoch_steps < 2 * steps:  # it is emptied at each epoch
                pile.count = history.epoch_steps
        return self._piles + [pile for pile, _ in self._growing.values()]

    def batch_is_given(self, feed: Feed, batch: Any) -> None:
        source, batches = feed.source, feed.source.batch_count or 0
        if source.role != "val" or batches <= 4 * _FIRST_BATCH or not self._run.is_own_thread():
            return
        counts = self._batches.setdefault(source, _Counts())
        if len(counts.points) < 3 and feed.served == _FIRST_BATCH << len(counts.points):
            counts.points.append((feed.served, self._held()))
            for on_gpu in (False, True):
                if each := counts.growth(on_gpu):
                    self._piles.append(pile := self._pile(True, on_gpu, each, batches))
                    if pile.bytes > min(pile.limit, _SAFE_SHARE * host.available_memory()):
                        self._run.stop(_OUT_OF_MEMORY if pile.bytes > pile.limit else _TOO_MUCH_HERE)

    def step_ends(self) -> None:
        history = self._run.history
        if (steps := history.steps - history.jumped_steps) < self._next_count:
            return
        self._next_count *= 2
        self._steps.points.append((steps, self._held()))
        for on_gpu in (False, True):
            if each := self._steps.growth(on_gpu):
                self._growing[on_gpu] = (pile := self._pile(False, on_gpu, each, steps)), steps
                if pile.bytes > pile.limit:
                    self._run.stop(_OUT_OF_MEMORY)
                if not self._run.policy.is_replaying and pile.bytes > _SAFE_SHARE * host.available_memory():
                    self._run.stop(_TOO_MUCH_HERE)  # it would have doubled by the next count

    def _pile(self, is_of_validation: bool, on_gpu: bool, each: float, count: int) -> Pile:
        stated = self._machine.gpu_memory_gib if on_gpu else self._machine.ram_gib
        present = (self._run.device.capacity() or float("inf")) if on_gpu else host.total_memory()
        limit = stated * 2**30 if stated else present
        return Pile(is_of_validation, on_gpu, each, count, limit, current_line(), self._run.history.now())

    def _held(self) -> Held:
        """Count the live tensors' bytes. Each loan of a replayed value stands for a tensor of its own."""
        held, storages = {False: 0, True: 0}, set()
        with self._run.paused():
            for tensor in [each for each in gc.get_objects() if type(each) is torch.Tensor]:
                with debug.suppress(Exception):  # a sparse tensor has no storage
                    storage = tensor.untyped_storage()
                    if is_kept(tensor):
                        continue
                    if is_lent(storage):
                        held[tensor.is_cuda] += tensor.numel() * tensor.element_size()
                    elif storage.data_ptr() not in storages:
                        storages.add(storage.data_ptr())
                        held[tensor.is_cuda] += storage.nbytes()
        return held
