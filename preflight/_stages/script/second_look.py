"""Run a script again to where it failed: under other made-up values, and with real, watched steps at the end."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection

from preflight._core import budget, debug
from preflight._core.deadline import Deadline
from preflight._loop.calls import Call
from preflight._loop.ending import Ending
from preflight._loop.follower import Follower
from preflight._loop.pace import LEAST_REAL_STEPS
from preflight._stages.script.launch import Launch
from preflight._system.fork_server import ForkLost

STEPS_BEFORE = 2  # that are real and watched: a failure may come of what the step before it kept
_GOOD_SCORE = 0.9  # the first run's evaluations began badly, so these begin well
_MORE_TIME = 3  # than the first run took to get there, so that no more of it is jumped


def look_again(launch: Launch, first: Ending, run_s: float, watches: bool) -> Ending | None:
    """Return how the second run ended, or None if it did not say. `run_s` is what the first took after its build."""
    if launch.again is None:
        return None
    assert first.failure is not None
    seconds = max(_MORE_TIME * run_s, launch.settings.checks.budget_s / 2)
    seconds = min(seconds, max(2 * run_s, launch.settings.checks.budget_s))
    errand = _SecondLook(first.moment.step, first.was_real, seconds, watches, first.failure.how == "nonfinite")
    with launch.again("second", errand) as fork, debug.suppress(ForkLost):
        ending: Ending = fork.receive(Deadline(budget.SCRIPT_BUILD_S + 2 * seconds))
        return ending
    return None


@dataclass
class _SecondLook(Follower):
    step: int
    is_real: bool
    seconds: float
    watches: bool
    seeks_nonfinite: bool

    def __call__(self, launch: Launch, connection: Connection) -> None:
        real_steps = sys.maxsize if self.is_real else LEAST_REAL_STEPS
        run = self._run = launch.new_run(seconds=self.seconds, real_steps=real_steps)
        run.least_progress, run.watches_what_is_new = _GOOD_SCORE, False
        run.watch.seeks_nonfinite, self._connection = self.seeks_nonfinite, connection
        run.followers.append(self)
        self.step_ends()
        launch.carry_out(run)

    def call_begins(self, call: Call) -> None:
        self.step_ends()  # steps may have been jumped

    def step_ends(self) -> None:
        run = self._run
        is_near = self.step - STEPS_BEFORE <= run.history.steps <= self.step + STEPS_BEFORE
        run.calls.computes_everything, run.watches_everything = is_near, is_near and self.watches

    def run_ends(self, ending: Ending) -> None:
        self._connection.send(ending)
        os._exit(0)
