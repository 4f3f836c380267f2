"""Tell what each pass over a loader is: an epoch, another part of training, or a validation."""

from __future__ import annotations

import math
import sys
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import NamedTuple

import torch

from preflight._core.failure import users_line
from preflight._loop.counters import LoopCounters
from preflight._loop.epochs import own_epoch, stated_epochs
from preflight._loop.history import History
from preflight._loop.jumps import Jump
from preflight._loop.loader_iterator import LoaderIterator, Source
from preflight._loop.replay_policy import ReplayPolicy
from preflight._loop.trainer_counters import trainers_counters

_MOST_AHEAD = 1024  # batches that a loop may fetch for one step, before it uses the first
_UNFINISHED = 2  # batches or steps that may be under way when both are counted


class _Start(NamedTuple):
    """The user's line at which a pass began, and the run's counts then."""

    line: str | None
    calls: int
    backwards: int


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
        self._starts: weakref.WeakKeyDictionary[LoaderIterator, _Start] = weakref.WeakKeyDictionary()
        self._epoch_line: str | None = None
        self._epoch_iterator: Callable[[], LoaderIterator | None] = lambda: None
        self._epoch_began_at = 0
        self._counters: weakref.WeakKeyDictionary[Source, LoopCounters] = weakref.WeakKeyDictionary()
        self._jumped_in_epochs = 0  # batches
        self._followed: weakref.WeakKeyDictionary[Source, int] = weakref.WeakKeyDictionary()  # of those

    def begin(self, iterator: LoaderIterator, is_in_a_thread: bool) -> None:
        history = self._history
        self._starts[iterator] = _Start(users_line(sys._getframe()), history.calls, history.backwards)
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
        line = self._starts[iterator].line if iterator in self._starts else None
        if history.epochs and line != self._epoch_line and not self._has_epoch_ended():
            return
        if not history.epochs:
            history.epoch_batches, history.stated_epochs = iterator.source.batch_count, stated_epochs()
            self.first_epoch = own_epoch()
        elif history.epochs == 1:
            history.epoch_steps = history.steps
        iterator.is_counted = True
        self._epoch_line, self._epoch_iterator = line, weakref.ref(iterator)
        self._epoch_began_at = history.steps
        history.epochs += 1
        history.unread_epochs += iterator.is_unread
        self._policy.begin_epoch()

    def plan_jump(self, iterator: LoaderIterator, most: float) -> Jump:
        """Return what a pass may leave out now, of at most so many batches."""
        if iterator.source.role != "train":
            return Jump(most)
        history = self._history
        source, start = iterator.source, self._starts.get(iterator, _Start(None, -1, history.backwards))
        if history.calls == start.calls and iterator.served < _MOST_AHEAD:
            return Jump(0)  # it is not yet known whether this pass makes steps
        if not iterator.is_counted:
            if history.backwards > start.backwards and not self._has_epoch_ended():
                # One loop takes from two loaders, so this one leaves out what the other has.
                followed = self._followed.get(source, 0)
                most = min(most, self._jumped_in_epochs - followed)
                self._followed[source] = followed + int(most)
            return Jump(most)
        own_counters = self._counters.setdefault(source, LoopCounters(self._policy))
        counters = trainers_counters() or own_counters.find(history.steps, source.given)
        per_batch = 1 / counters.accumulation if counters.accumulation else self._steps_per_batch(iterator)
        batches = max(0, counters.room(most, per_batch))
        self._jumped_in_epochs += int(batches) if math.isfinite(batches) else 0
        return Jump(batches, per_batch, counters)

    def _steps_per_batch(self, iterator: LoaderIterator) -> float:
        """A whole number of steps to a batch, or of batches to a step, is taken where it explains the counts."""
        history = self._history
        steps, batches = history.steps - self._epoch_began_at, iterator.served - iterator.first
        if history.epoch_steps and iterator.source.batch_count:
            steps, batches = history.epoch_steps, iterator.source.batch_count
        if not steps or not batches:
            return 0.0
        usual = round(steps / batches) if steps >= batches else 1 / round(batches / steps)
        return usual if abs(usual * batches - steps) <= _UNFINISHED * max(1, usual) else steps / batches

    def _has_epoch_ended(self) -> bool:
        iterator = self._epoch_iterator()
        return iterator is None or iterator.has_ended
