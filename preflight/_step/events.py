"""What happens in training, as events. They are taken from torch itself, so it does not matter who makes the call."""

from __future__ import annotations

import contextlib
import enum
import functools
import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.optim.lr_scheduler import LRScheduler
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from preflight._core.failure import users_line
from preflight._system.patch import Patch, patched
from preflight._tensors.torch_internals import BACKWARD_ENTRY, CLIPPING_ENTRIES, SAVING_ENTRIES


class Kind(enum.Enum):
    """The kinds of event, each with what its subject is."""

    BATCH = enum.auto()  # the loader that a batch is taken from
    LOSS = enum.auto()  # the value that a step returns as its loss, or calls backward on
    BACKWARD = enum.auto()  # the list of tensors that it starts from
    ZERO_GRAD = enum.auto()  # an optimizer or a module
    UNSCALE = enum.auto()  # the GradScaler
    CLIP = enum.auto()  # the parameters
    OPTIMIZER_STEP = enum.auto()  # the optimizer
    SCHEDULER_STEP = enum.auto()  # the scheduler
    MODE = enum.auto()  # the module, whose `training` says afterwards which mode it is in
    SAVE = enum.auto()  # what is saved
    LOAD = enum.auto()  # the module that is given a state
    SEED = enum.auto()  # the seed


@dataclass(frozen=True, slots=True)
class Event:
    kind: Kind
    subject: Any
    line: str | None  # the user's line that led to it. None for a call that preflight or a framework makes
    is_scaled: bool = False  # of a loss or a backward: by a GradScaler, so that an overflow is no fault
    keeps_graph: bool = False  # of a backward
    options: tuple[Any, ...] = ()  # the further arguments of a call such as a clip


class Observer:
    """Is told of each event of its `kinds`. It should not keep an event, whose subject may hold a whole graph."""

    kinds: frozenset[Kind] = frozenset(Kind)

    def before(self, event: Event) -> None:
        """Receive an event that is about to happen. What this raises takes the call's place."""

    def after(self, event: Event) -> None:
        """Receive an event that has happened without an error."""


class Recorder:
    """Turns calls into events for its observers. Whoever runs the steps says when a batch is taken."""

    def __init__(self, schedulers: Iterable[Any] = ()) -> None:
        """`schedulers` is needed only for those that are no LRScheduler."""
        self.is_on: Callable[[], bool] = lambda: True  # whether a call is of the job, and so an event
        # Encloses the observers. By default what they raise takes the call's place.
        self.around_observers: Callable[[], contextlib.AbstractContextManager[Any]] = contextlib.nullcontext
        self.is_scaled = False  # a GradScaler has scaled something since the batch was taken
        self._scheduler_classes = {type(scheduler) for scheduler in schedulers}
        self._observers: list[Observer] = []
        self._tapped: set[Kind] = set()
        self._patches: dict[Kind, list[Patch]] = {}  # made once, since a sweep applies them thousands of times
        self._open: list[Event] = []  # those that have begun and not ended
        self._hooked_calls: list[tuple[Any, Event | None]] = []  # those that hooks have seen begin, by subject
        self._has_loss = False  # the loss of the next backward has been announced

    @contextlib.contextmanager
    def observing(self, *observers: Observer) -> Iterator[None]:
        """Tell these observers of what happens inside. A kind that nobody observes costs nothing."""
        kinds = {kind for observer in observers for kind in observer.kinds}
        if Kind.LOSS in kinds:
            kinds.add(Kind.BACKWARD)
        earlier = self._observers, self._tapped
        try:
            with contextlib.ExitStack() as stack:
                for kind in kinds - self._tapped:
                    self._tap(kind, stack)
                self._observers, self._tapped = [*self._observers, *observers], self._tapped | kinds
                yield
        finally:
            self._observers, self._tapped = earlier
            if not self._observers:
                self._forget_calls()

    def take_batch(self, loader: Any) -> None:
        """Announce that a batch has been taken, which begins a step."""
        self.is_scaled = self._has_loss = False
        self._forget_calls()
        self._end(self._begin(Kind.BATCH, loader))

    def take_loss(self, loss: Any, is_scaled: bool = False) -> None:
        """Announce a loss. A backward announces its own, unless that has been done."""
        self._end(self._begin(Kind.LOSS, loss, is_scaled=is_scaled))
        self._has_loss = True

    @contextlib.contextmanager
    def happening(self, kind: Kind, subject: Any, **details: Any) -> Iterator[None]:
        """Make one event of the code inside."""
        event = self._begin(kind, subject, **details)
        try:
            yield
        except BaseException:
            self._end(event, has_failed=True)
            raise
        self._end(event)

    def _begin(self, kind: Kind, subject: Any, **details: Any) -> Event | None:
        if kind not in self._tapped or not self.is_on() or self._is_part_of_another(kind, subject):
            return None
        event = Event(kind, subject, users_line(sys._getframe(1)), **details)
        with self.around_observers():
            for observer in self._observers:
                if kind in observer.kinds:
                    observer.before(event)
        self._open.append(event)
        return event

    def _end(self, event: Event | None, has_failed: bool = False) -> None:
        if event is None:
            return
        self._open = [other for other in self._open if other is not event]
        with self.around_observers():
            for observer in self._observers:
                if event.kind in observer.kinds and not has_failed:
                    observer.after(event)

    def _forget_calls(self) -> None:
        """Drop the calls that failed: hooks are not told of that."""
        self._open, self._hooked_calls = [], []

    def _is_part_of_another(self, kind: Kind, subject: Any) -> bool:
        """Return whether a call belongs to an event that is under way, as a layer's `train` does to its model's."""
        if kind is Kind.OPTIMIZER_STEP:  # one that wraps another changes its own state, too
            return any(event.kind is kind and event.subject is subject for event in self._open)
        return any(event.kind is kind for event in self._open)

    def _tap(self, kind: Kind, stack: contextlib.ExitStack) -> None:
        """Have torch's calls of one kind give events until the stack is closed."""

        def begin(subject: Any, *_: Any) -> None:
            self._hooked_calls.append((subject, self._begin(kind, subject)))

        def end(subject: Any, *_: Any) -> None:
            while any(called is subject for called, _ in reversed(self._hooked_calls)):
                called, event = self._hooked_calls.pop()
                self._end(event, has_failed=called is not subject)
                if called is subject:
                    return

        if kind is Kind.OPTIMIZER_STEP:
            stack.enter_context(register_optimizer_step_pre_hook(begin))
            stack.enter_context(register_optimizer_step_post_hook(end))
        elif kind is Kind.BACKWARD:
            stack.enter_context(patched(self._backward_patches()))
        else:
            if kind not in self._patches:
                self._patches[kind] = [self._as_event(kind, *entry) for entry in self._entries_of(kind)]
            stack.enter_context(patched(self._patches[kind]))

    def _entries_of(self, kind: Kind) -> list[tuple[Any, str]]:
        """List the functions, by owner and name, whose calls are of this kind. Each takes the subject first."""
        if kind is Kind.SCHEDULER_STEP:
            classes = {*_with_subclasses(LRScheduler), *self._scheduler_classes}
            return [(each, "step") for each in classes if "step" in vars(each) or not issubclass(each, LRScheduler)]
        entries: dict[Kind, list[tuple[Any, str]]] = {
            Kind.ZERO_GRAD: [(torch.optim.Optimizer, "zero_grad"), (torch.nn.Module, "zero_grad")],
            Kind.MODE: [(torch.nn.Module, "train")],
            Kind.UNSCALE: [(each, "unscale_") for each in _with_subclasses(torch.amp.GradScaler)],
            Kind.CLIP: CLIPPING_ENTRIES,
            Kind.LOAD: [(torch.nn.Module, "load_state_dict")],
            Kind.SEED: [(torch, "manual_seed"), (torch.random, "manual_seed")],
            Kind.SAVE: SAVING_ENTRIES,
        }
        return [entry for entry in entries.get(kind, []) if hasattr(*entry)]

    def _as_event(self, kind: Kind, owner: Any, name: str) -> Patch:
        real = getattr(owner, name)

        @functools.wraps(real)
        def call(*args: Any, **kwargs: Any) -> Any:
            if kind is Kind.CLIP and args and isinstance(args[0], Iterator):  # naming it would use it up
                args = (list(args[0]), *args[1:])
            with self.happening(kind, args[0] if args else None, options=(*args[1:], *kwargs.values())):
                return real(*args, **kwargs)

        return owner, name, call

    def _backward_patches(self) -> list[Patch]:
        engine, real_scale = getattr(*BACKWARD_ENTRY), torch.amp.GradScaler.scale

        def run_backward(roots: Any, gradients: Any, keeps_graph: bool, *args: Any, **kwargs: Any) -> Any:
            losses = [root for root in roots if isinstance(root, torch.Tensor) and root.requires_grad]
            # torch.autograd.grad comes this way too, and so does a checkpointed block inside a backward.
            if not losses or not kwargs.get("accumulate_grad") or self._is_part_of_another(Kind.BACKWARD, losses):
                return engine(roots, gradients, keeps_graph, *args, **kwargs)
            if not self._has_loss:
                self.take_loss(losses[0], self.is_scaled)
            self._has_loss = False
            with self.happening(Kind.BACKWARD, losses, is_scaled=self.is_scaled, keeps_graph=keeps_graph):
                return engine(roots, gradients, keeps_graph, *args, **kwargs)

        def scale(scaler: Any, outputs: Any) -> Any:
            self.is_scaled |= scaler.is_enabled()
            return real_scale(scaler, outputs)

        return [(*BACKWARD_ENTRY, run_backward), (torch.amp.GradScaler, "scale", scale)]


def _with_subclasses(kind: type) -> Iterator[type]:
    yield kind
    subclasses: list[type] = kind.__subclasses__()
    for subclass in subclasses:
        yield from _with_subclasses(subclass)
