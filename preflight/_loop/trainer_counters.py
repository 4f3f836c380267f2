"""The counts by which Lightning and the Trainer of Transformers know when to validate, to save and to stop."""

from __future__ import annotations

import functools
import itertools
import math
import sys
import traceback
from collections.abc import Sequence
from typing import Any

from preflight._core.failure import Frame, is_users
from preflight._loop.jumps import Counter, Counters
from preflight._loop.places import variables_of

# The function that runs the epochs, with the end of its file's name.
_TRANSFORMERS_LOOP = "_inner_training_loop", "trainer.py"
_LIGHTNINGS_LOOP = "run", "fit_loop.py"


def trainers_counters() -> Counters | None:
    """Return None unless one of those trainers is running."""
    for frame, line in traceback.walk_stack(sys._getframe()):
        place = Frame(frame.f_code.co_filename, line, frame.f_code.co_name)
        if _is_in(place, _TRANSFORMERS_LOOP):
            return _of_transformers(variables_of(frame)["self"])
        if _is_in(place, _LIGHTNINGS_LOOP):
            return _of_lightning(variables_of(frame)["self"])
    return None


def is_raised_by_a_trainer(frames: Sequence[Frame]) -> bool:
    """Return whether a failure is of a trainer's own loop, whose counts no jump leaves behind."""
    below_the_script = itertools.takewhile(lambda frame: not is_users(frame.file), reversed(frames))
    return any(_is_in(frame, loop) for frame in below_the_script for loop in (_TRANSFORMERS_LOOP, _LIGHTNINGS_LOOP))


def _is_in(frame: Frame, loop: tuple[str, str]) -> bool:
    return frame.function == loop[0] and frame.file.endswith(loop[1])


def _of_transformers(trainer: Any) -> Counters:
    state, args = trainer.state, trainer.args

    def advance(steps: int) -> None:
        state.global_step += steps

    evaluation = state.eval_steps
    if evaluation and args.eval_delay:
        evaluation *= math.ceil(args.eval_delay / evaluation)
    events = _counts(evaluation, state.save_steps, state.logging_steps, state.max_steps)
    return Counters([Counter(state.global_step, events, True, advance)], args.gradient_accumulation_steps)


def _of_lightning(fit_loop: Any) -> Counters:
    loop, fetcher = fit_loop.epoch_loop, fit_loop._data_fetcher
    trainer, batches = loop.trainer, loop.batch_progress
    is_automatic = trainer.lightning_module.automatic_optimization
    if is_automatic:
        steps = loop.automatic_optimization.optim_progress.optimizer.step
    else:
        steps = loop.manual_optimization.optim_step_progress

    def advance_batches(count: int) -> None:
        _advance(batches, count)
        fetcher.fetched += count

    saves = (getattr(each, "_every_n_train_steps", None) for each in trainer.checkpoint_callbacks)
    validating = batches.total if trainer.check_val_every_n_epoch is None else batches.current
    counters = [
        Counter(loop.global_step, _counts(trainer.max_steps, *saves), True, functools.partial(_advance, steps)),
        Counter(batches.current.ready, _counts(trainer.num_training_batches), False, advance_batches),
        Counter(validating.ready, _counts(trainer.val_check_batch), False, lambda _: None),  # it moves with the last
    ]
    return Counters(counters, trainer.accumulate_grad_batches if is_automatic else None)


def _advance(progress: Any, count: int) -> None:
    """Lightning has `increment_by` for this only from 2.5."""
    for tracker in (progress.total, progress.current):
        for stage, value in vars(tracker).items():
            setattr(tracker, stage, value + count)


def _counts(*settings: Any) -> list[int]:
    """Leave out those that are switched off, by None or by infinity."""
    return [each for each in settings if isinstance(each, int)]
