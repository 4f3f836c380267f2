"""Run a script again to where it failed: under other made-up values, and with real, watched steps at the end."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection

from preflight._core import debug
from preflight._loop.callback import LoopCallback
from preflight._loop.calls import Call
from preflight._loop.replay_policy import LEAST_REAL_STEPS, RunSpec
from preflight._loop.run_result import RunResult
from preflight._stages.script.launch import Launch
from preflight._system.fork_server import ForkLost

STEPS_BEFORE = 2  # that are real and watched: a failure may come of what the step before it kept
_GOOD_SCORE = 0.9  # the first run's evaluations began badly, so these begin well


def look_again(launch: Launch, first: RunResult, whole_steps: int, watches: bool) -> RunResult | None:
    """Return how the second run ended, or None if it did not say. It jumps after `whole_steps`."""
    if launch.start_again is None:
        return None
    assert first.failure is not None
    spec = launch.spec(
        real_steps=sys.maxsize if first.was_real else LEAST_REAL_STEPS,
        whole_steps=whole_steps,
    )
    task = _SecondLook(spec, first.moment.step, watches, first.failure.how == "nonfinite")
    with debug.suppress(ForkLost):
        result: RunResult = launch.answer_of("second", task, spec)
        return result
    return None


@dataclass
class _SecondLook(LoopCallback):
    spec: RunSpec
    step: int
    watches: bool
    seeks_nonfinite: bool

    def __call__(self, launch: Launch, connection: Connection) -> None:
        run = self._run = launch.new_run(self.spec)
        run.least_progress, run.watches_what_is_new = _GOOD_SCORE, False
        run.watch.seeks_nonfinite, self._connection = self.seeks_nonfinite, connection
        run.callbacks.append(self)
        self.step_ends()
        launch.run(run)

    def call_begins(self, call: Call) -> None:
        self.step_ends()  # steps may have been jumped

    def step_ends(self) -> None:
        run = self._run
        is_near = self.step - STEPS_BEFORE <= run.history.steps <= self.step + STEPS_BEFORE
        run.calls.computes_everything, run.watches_everything = is_near, is_near and self.watches

    def run_ends(self, result: RunResult) -> None:
        self._connection.send(result)
        os._exit(0)
