"""What a resumed run has not restored, by comparison with the run that was not cut off."""

from __future__ import annotations

import bisect
from collections.abc import Hashable, Iterator
from dataclasses import dataclass
from typing import Literal, NamedTuple

import numpy as np
from torch.optim.lr_scheduler import ReduceLROnPlateau

from preflight._core.words import counted, listed
from preflight._loop.accounts import Checkpoint
from preflight._loop.forecast import has_true_rates
from preflight._loop.history import History
from preflight._loop.rank import replicas_in
from preflight._loop.replicas import Replica
from preflight._loop.training_state import Part, Values
from preflight._stages import evidence

_ROUNDING = 2**-7  # a checkpoint may be kept in bfloat16
_LOST = 0.5  # of the way that a value has moved in training
# A rate is off if it is so both for its own size and for the highest of the run.
_RATE_APART, _OF_THE_PEAK = 0.1, 0.01
_SLIGHT = 0.05  # of the steps that are left: a decay that comes one epoch late in a long run


@dataclass(frozen=True)
class Gap:
    what: Literal["weights", "step", "optimizer", "rate", "average", "ranks"]
    words: str  # a clause
    effect: str
    fix: str
    line: str | None = None
    is_slight: bool = False


class _Curve(NamedTuple):
    steps: np.ndarray
    values: np.ndarray


def nearest_checkpoint(resumed: evidence.Resumed) -> tuple[Checkpoint, list[Gap]]:
    """Return the checkpoint that the script has resumed from, which need not be the last, and what is missing."""
    newest_first = [each for each in reversed(resumed.cut.checkpoints) if each.state.parts]
    comparable = [each for each in newest_first if any(_parts(resumed, each))]
    near = [each for each in comparable if _has_equal_weights(resumed, each)]
    near = near or [each for each in comparable if not any(_of_weights(resumed, each))]
    near = near or [each for each in newest_first if not any(_parts(resumed, each))]  # such as the start of a fold
    return min(((each, _gaps(resumed, each)) for each in near or newest_first[:1]), key=lambda pair: len(pair[1]))


def has_restored_weights(resumed: evidence.Resumed, checkpoint: Checkpoint) -> bool:
    """Return whether any weight that training had moved is back."""
    return any(
        _moved(first.weights, saved.weights) - _lost(first.weights, saved.weights, found.weights)
        for first, saved, found in _parts(resumed, checkpoint)
    )


def has_moved_weights(resumed: evidence.Resumed, checkpoint: Checkpoint) -> bool:
    return any(_moved(first.weights, saved.weights) for first, saved, _ in _parts(resumed, checkpoint))


def _gaps(resumed: evidence.Resumed, checkpoint: Checkpoint) -> list[Gap]:
    kinds = [_of_weights, _of_optimizers, _of_averages, _of_ranks]
    if resumed.cut.history.jumped_at is None:  # otherwise the script's own counts lag behind its epochs
        kinds[1:1] = [_of_the_step, _of_rates]
    return [gap for find in kinds if (gap := next(find(resumed, checkpoint), None))]


def _parts(resumed: evidence.Resumed, checkpoint: Checkpoint) -> Iterator[tuple[Part, Part, Part]]:
    """Yield each part as it was at first, at the checkpoint, and in the resumed run."""
    for key, saved in checkpoint.state.parts.items():
        if saved.has_stepped and (found := resumed.resumed.start.parts.get(key)):
            yield resumed.cut.start.parts.get(key, saved), saved, found


def _has_equal_weights(resumed: evidence.Resumed, checkpoint: Checkpoint) -> bool:
    return not any(_moved(saved.weights, found.weights) for _, saved, found in _parts(resumed, checkpoint))


def _moved(first: Values, later: Values) -> set[Hashable]:
    return {key for key in first.keys() & later.keys() if not np.array_equal(first[key], later[key], equal_nan=True)}


def _lost(first: Values, saved: Values, found: Values) -> set[Hashable]:
    def is_lost(key: Hashable) -> bool:
        if np.array_equal(found[key], first[key]):
            return True
        is_far = np.linalg.norm(found[key] - saved[key]) > _LOST * np.linalg.norm(saved[key] - first[key])
        return bool(is_far) and not np.allclose(found[key], saved[key], rtol=_ROUNDING, atol=1e-7)

    return {key for key in _moved(first, saved) & found.keys() if found[key].shape == saved[key].shape and is_lost(key)}


def _of_weights(resumed: evidence.Resumed, checkpoint: Checkpoint) -> Iterator[Gap]:
    names, total = [], 0
    for first, saved, found in _parts(resumed, checkpoint):
        lost = _lost(first.weights, saved.weights, found.weights)
        names += [name for position, name in enumerate(saved.names) if position in lost]
        total += len(_moved(first.weights, saved.weights))
    if names:
        which = f"{len(names):,} of {counted(total, 'trained parameter')} ({listed(names, 2)})"
        yield Gap(
            "weights",
            f"the weights of {which} are not restored" if len(names) < total else "no weight is restored",
            "what they had learnt is lost",
            "load every module that is trained, with strict=True, after whatever initialises it",
        )


def _of_optimizers(resumed: evidence.Resumed, checkpoint: Checkpoint) -> Iterator[Gap]:
    for _, saved, found in _parts(resumed, checkpoint):
        zeros: Values = {key: np.zeros_like(values) for key, values in saved.state.items()}
        lost = _lost(zeros, saved.state, zeros | found.state)
        if keys := sorted({key[1] for key in lost if isinstance(key, tuple)}):
            yield Gap(
                "optimizer",
                f"{saved.kind}'s state ({listed(keys, 3)}) is not restored",
                "the optimizer starts cold on trained weights",
                "save optimizer.state_dict(), and load it into the optimizer that steps",
            )


def _of_averages(resumed: evidence.Resumed, checkpoint: Checkpoint) -> Iterator[Gap]:
    for name, saved in checkpoint.state.averages.items():
        first, found = resumed.cut.start.averages.get(name, {}), resumed.resumed.start.averages.get(name, {})
        if _lost(first, saved, found):
            yield Gap("average", f"{name} is not restored", "its average starts again", f"save and load {name} too")


def _of_the_step(resumed: evidence.Resumed, checkpoint: Checkpoint) -> Iterator[Gap]:
    uncut, account = resumed.run.history, resumed.resumed
    if not (resumed.result.is_finished and account.result and account.result.is_finished):
        return
    left, made = uncut.steps - checkpoint.state.step, account.history.steps
    # From the middle of an epoch, a script may well go back to its start or on to the next.
    slack = max(len(checkpoint.state.parts), 0 if checkpoint.is_between_epochs else uncut.epoch_steps or 0)
    # A run may also stop early on its scores, so another count alone proves nothing.
    due, begun = checkpoint.state.epoch, account.start.epoch
    is_elsewhere = made == uncut.steps if due is None or begun is None else begun != due
    if abs(made - left) > slack and (is_elsewhere or not made):
        where = f"it begins at epoch {begun} and not {due}, and makes" if begun not in (None, due) else "it makes"
        yield Gap(
            "step",
            f"{where} {counted(made, 'step')} where {left:,} were left",
            f"{counted(abs(made - left), 'step')} are {'repeated' if made > left else 'left out'}",
            "save the epoch or the step, and go on from the one after it",
        )


def _of_rates(resumed: evidence.Resumed, checkpoint: Checkpoint) -> Iterator[Gap]:
    step, uncut, turn = checkpoint.state.step, resumed.run, len(checkpoint.state.parts)
    is_whole = has_true_rates(uncut.updates.schedules, uncut.history)
    follows_scores = any(isinstance(each.scheduler, ReduceLROnPlateau) for each in uncut.updates.schedules)
    for _, saved, found in _parts(resumed, checkpoint):
        if saved.rate is None or found.rate is None:
            continue
        ours = _curve(uncut.history, saved.curve, is_whole)
        theirs = _curve(resumed.resumed.history, found.curve, resumed.resumed.has_true_rates)
        behind = [line for line, count in saved.schedules.items() if found.schedules.get(line, count) != count]
        steps, due, got = _paired(ours, theirs, step)
        # Later rates may differ by the scores alone, so they count only where the cause shows.
        is_explained = bool(behind) or (_are_equal(ours, theirs, 0) and np.ptp(theirs.values) > 0)
        if follows_scores or not is_explained or not len(due) or not np.isclose(due[0], saved.rate, atol=0):
            steps, due, got = np.array([step]), np.array([saved.rate]), np.array([found.rate])
        apart, peak = np.abs(due - got), np.abs(ours.values).max(initial=abs(saved.rate))
        is_off = (apart > _RATE_APART * np.maximum(due, got)) & (apart > _OF_THE_PEAK * peak)
        # To be one step behind or ahead is no fault, though it shows in a steep warm-up.
        if is_off.any() and not any(_are_equal(ours, theirs, step + shift) for shift in (-turn, turn)):
            at = int(is_off.argmax())
            when = f" at step {steps[at]:,}" if at else ""
            spans = np.diff(steps, append=steps[-1] + 1)  # a step before a jump stands for those that are left out
            share = spans[is_off].sum() / spans.sum()
            yield Gap(
                "rate",
                f"its rate{when} is {got[at]:.3g} where the uncut run's is {due[at]:.3g}",
                "it trains at other rates" + f" for {share:.0%} of the next {spans.sum():,} steps" * (len(due) > 1),
                "save scheduler.state_dict() after its step, and load it with the optimizer's once both are built"
                if saved.schedules
                else "restore the count that the rate is computed from",
                behind[0] if behind else None,
                is_slight=share < _SLIGHT,
            )


def _curve(history: History, place: int | None, is_whole: bool) -> _Curve:
    """Return an optimizer's rates. Unless they are true for the whole run, only those before its first jump."""
    if place is None or place >= len(history.rates):
        return _Curve(np.array([]), np.array([]))
    rates = history.rates[place]
    count = None if is_whole else bisect.bisect_left(rates.steps, history.jumped_at or 0)
    return _Curve(np.array(rates.steps[:count]), np.array(rates.values[:count]))


def _paired(ours: _Curve, theirs: _Curve, offset: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Return the steps that both have if the second begins at `offset`, with the rates of each."""
    steps, first, second = np.intersect1d(ours.steps, theirs.steps + offset, return_indices=True)
    return steps, ours.values[first], theirs.values[second]


def _are_equal(ours: _Curve, theirs: _Curve, offset: int) -> bool:
    _, due, got = _paired(ours, theirs, offset)
    return len(due) > 1 and np.allclose(due, got, atol=0)


def _of_ranks(resumed: evidence.Resumed, _: Checkpoint) -> Iterator[Gap]:
    if _are_apart(resumed.resumed.replicas) and not _are_apart(replicas_in(resumed.run)):
        words = "the ranks' weights differ within its first steps"
        yield Gap("ranks", words, "each rank trains a model of its own", "load the whole checkpoint on every rank")


def _are_apart(replicas: list[Replica]) -> bool:
    return any(
        not np.allclose(weights[name], other.later[step].get(name, weights[name]))
        for other in replicas[1:]
        for step, weights in replicas[0].later.items()
        if step in other.later
        for name in replicas[0].wrapped & weights.keys()
    )
