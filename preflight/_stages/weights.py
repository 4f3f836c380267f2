"""Follow what a run's real steps do to its weights."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator, Sequence

from preflight._core import debug
from preflight._data.split import Split
from preflight._loop.callback import LoopCallback
from preflight._loop.run import Run
from preflight._stages import evidence
from preflight._step.events import Event, Kind
from preflight._step.movement import Movement, Moves, Stillness, trainable_in


class Weights(LoopCallback):
    kinds = frozenset({Kind.BACKWARD, Kind.OPTIMIZER_STEP})

    def __init__(self, run: Run) -> None:
        self._run = run
        self._movement, self._stillness = Movement(self._aside, self._is_due), Stillness()
        self._trainable: set[int] = set()

    def before(self, event: Event) -> None:
        if event.kind is Kind.OPTIMIZER_STEP:
            self._movement.before(event)
        elif self._is_due(self._stillness.backwards):
            with debug.suppress(Exception), self._aside():
                self._stillness.compare()

    def after(self, event: Event) -> None:
        if event.kind is Kind.OPTIMIZER_STEP:
            self._movement.after(event)
        elif self._is_real():
            run = self._run
            with debug.suppress(Exception), self._aside():
                self._stillness.note_backward(run.parameters.values())
                if self._is_due(self._stillness.backwards - 1):
                    self._trainable |= trainable_in(run.parameters.values(), run.updates.optimizers)

    def evidence(self, train: Split, is_finished: bool, on_few_rows: Sequence[Moves] = ()) -> evidence.WeightsWatched:
        """`on_few_rows` are the updates of a computed trial, where the run's own were left out."""
        run, history = self._run, self._run.history
        trainable = self._trainable | trainable_in(run.parameters.values(), run.updates.optimizers)
        watched = evidence.WeightsWatched(
            train, run.parameters, run.updates.optimizers, self._movement.moves, trainable
        )
        watched.is_whole_run = is_finished and history.jumped_at is None
        watched.is_hollow = history.left_out_from is not None
        has_losses = bool(history.losses) and all(math.isfinite(loss) and loss != 0 for loss in history.losses)
        watched.has_signal = has_losses and not self._stillness.has_gradient
        for moves, computed in zip(watched.moves, on_few_rows, strict=False):
            moves.updates, moves.resolutions, moves.dtype = computed.updates, computed.resolutions, computed.dtype
            moves.is_assumed = computed.is_assumed
        # An optimizer that was built and has not stepped is a fault of the order, or is still accumulating.
        if (watched.moves or not run.updates.has_optimizer) and history.left_out_from is None:
            watched.stillness = self._stillness
        return watched

    def _is_real(self) -> bool:
        return self._run.history.is_real and not self._run.policy.is_replaying and self in self._run.callbacks

    def _is_due(self, count: int) -> bool:
        """Measure the first three steps, and then ever fewer."""
        return (count <= 2 or not count & (count - 1)) and self._is_real()

    @contextlib.contextmanager
    def _aside(self) -> Iterator[None]:
        with self._run.unwatched(), self._run.device.suspended():
            yield
