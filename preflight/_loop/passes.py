"""Tell what each pass over a loader is: an epoch, another part of training, or a validation."""

from __future__ import annotations

import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch

from preflight._core.failure import users_line
from preflight._loop.counters import LoopCounters
from preflight._loop.epochs import own_epoch, stated_epochs
from preflight._loop.history import History
from preflight._loop.jumps import Jump
from preflight._loop.loader_iterator import LoaderIterator
from preflight._loop.replay_policy import ReplayPolicy
from preflight._loop.trainer_counters import trainers_counters

_MOST_AHEAD = 1024  # batches that a loop may fetch for one step, before it uses the first


@dataclass
class _Undecided:
    """A pass over a loader whose role is not known yet, with the counts at its first batch."""

    iterator: weakref.ref[LoaderIterator]
    calls: int
    backwards: int
    is_in_a_thread: bool
    is_differentiated: bool = False  # while a batch of it was the last to be given


class Passes:
    def __init__(self, history: History, policy: ReplayPolicy) -> None:
        self._history, self._policy = history, policy
        self.undecided: list[_Undecided] = []
        self.first_epoch: int | None = None  # as the script counts them
        self._lines: weakref.WeakKeyDictionary[LoaderIterator, str | None] = weakref.WeakKeyDictionary()
        self._calls_before: weakref.WeakKeyDictionary[LoaderIterator, int] = weakref.WeakKeyDictionary()
        self._epoch_line: str | None = None
        self._epoch_iterator: Callable[[], LoaderIterator | None] = lambda: None
        self._epoch_began_at = 0
        self._counters = LoopCounters(policy)

    def begin(self, iterator: LoaderIterator, is_in_a_thread: bool) -> None:
        history = self._history
        self._lines[iterator], self._calls_before[iterator] = users_line(sys._getframe()), history.calls
        history.passes += 1
        if iterator.source.role is None:
            self.undecided.append(_Undecided(weakref.ref(iterator), history.calls, history.backwards, is_in_a_thread))

    def decide_roles(self, asking: LoaderIterator | None) -> Iterator[LoaderIterator]:
        """Yield each pass whose loader gets its role now.

        A loader trains if backward follows its batches. That is known once the loop has come back for more.
        """
        history = self._history
        for waiting in list(self.undecided):
            iterator = waiting.iterator()
            if iterator is None or iterator.source.role is not None:
                self.undecided.remove(waiting)
                continue
            calls, has_trained = history.calls - waiting.calls, history.backwards > waiting.backwards
            has_come_back = calls > 0 and iterator is asking
            if iterator.served == iterator.first:  # its workers persist, and much may have come between two passes
                has_trained = waiting.is_differentiated
            if waiting.is_in_a_thread and iterator.served > 1:
                has_come_back = has_trained or (calls > 1 and not torch.is_grad_enabled())
            if has_come_back:
                iterator.source.role = "train" if has_trained else "val"
                yield iterator

    def note_backward(self, iterator: LoaderIterator | None) -> None:
        """Count an epoch at the first backward of each pass over the training loader."""
        history = self._history
        for waiting in self.undecided:
            waiting.is_differentiated |= waiting.iterator() is iterator
        if iterator is None or iterator.is_counted or iterator.source.role == "val":
            return
        if history.epochs and self._lines.get(iterator) != self._epoch_line and not self._has_epoch_ended():
            return
        if not history.epochs:
            history.epoch_batches, history.stated_epochs = iterator.source.batch_count, stated_epochs()
            self.first_epoch = own_epoch()
        elif history.epochs == 1:
            history.epoch_steps = history.steps
        iterator.is_counted = True
        self._epoch_line, self._epoch_iterator = self._lines.get(iterator), weakref.ref(iterator)
        self._epoch_began_at = history.steps
        history.epochs += 1
        history.unread_epochs += iterator.is_unread
        self._policy.begin_epoch()

    def plan_jump(self, iterator: LoaderIterator, most: float) -> Jump:
        """Return what a pass may leave out now, of at most so many batches."""
        if iterator.source.role != "train":
            return Jump(most)
        history = self._history
        if history.calls == self._calls_before.get(iterator) and iterator.served < _MOST_AHEAD:
            return Jump(0)  # it is not yet known whether this pass makes steps
        counters = trainers_counters() or self._counters.find(history.steps, iterator.source.given)
        if counters.accumulation:
            per_batch = 1 / counters.accumulation
        elif history.epoch_steps:
            per_batch = history.epoch_steps / (iterator.source.batch_count or 1)
        else:
            per_batch = (history.steps - self._epoch_began_at) / iterator.served
        batches = counters.room(most, per_batch)
        # Of two loaders that one loop takes from, only one is counted.
        return Jump(batches, per_batch, counters) if iterator.is_counted else Jump(batches)

    def _has_epoch_ended(self) -> bool:
        iterator = self._epoch_iterator()
        return iterator is None or iterator.has_ended
