"""Step a scheduler on, once its script is over, to see where it was heading."""

from __future__ import annotations

import warnings
from array import array
from typing import Any

from preflight._core import debug
from preflight._loop.history import History
from preflight._loop.updates import Schedule

_MOST_STEPS = 300_000  # which take a few seconds


def rates_to_come(scheduler: Any, steps: int) -> list[float]:
    """Return its rate after each further step, until it fails or has made too many. The scheduler is used up."""
    rates: list[float] = []
    with debug.suppress(Exception), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        while len(rates) < min(steps, _MOST_STEPS):
            scheduler.step()
            rates.append(max(float(group["lr"]) for group in scheduler.optimizer.param_groups))
    return rates


def left_behind(schedules: list[Schedule], history: History) -> Schedule | None:
    """Return the scheduler that takes a step with each update, and so has missed those that were jumped."""
    if not history.jumped_steps or history.cut_streams or len(history.rates) != 1:
        return None
    made = history.steps - history.jumped_steps
    return next((each for each in schedules if each.is_in_a_plain_loop and each.steps == made), None)


def complete_rates(schedules: list[Schedule], history: History) -> None:
    """Give a finished run the rates that it would have had without its jumps, if they can all be told."""
    if (schedule := left_behind(schedules, history)) is None:
        return
    rates, next_rate = history.rates[0], max(float(each["lr"]) for each in schedule.scheduler.optimizer.param_groups)
    values = [*rates.values, next_rate, *rates_to_come(schedule.scheduler, history.jumped_steps - 1)]
    if len(values) == history.steps:
        rates.steps, rates.values = array("q", range(history.steps)), array("d", values)


def has_true_rates(schedules: list[Schedule], history: History) -> bool:
    """Return whether no jump has shifted a run's rates: there was none, they were completed, or they go by epochs."""
    if history.jumped_at is None or (len(history.rates) == 1 and len(history.rates[0].values) == history.steps):
        return True
    return bool(schedules) and all(0 < each.steps <= history.epochs + 1 for each in schedules)
