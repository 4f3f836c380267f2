"""Spend what is left of the budget on a second run whose steps are all real, to see whether training diverges."""

from __future__ import annotations

import os
import sys
from dataclasses import dataclass
from multiprocessing.connection import Connection

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._loop.ending import Ending
from preflight._loop.follower import Follower
from preflight._loop.history import History, Moment
from preflight._stages.script.launch import Launch
from preflight._step.failures import StepFailure
from preflight._system.fork_server import ForkLost

_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGFPE", "SIGILL")
_WORTH_IT = 3  # times the real steps that the first run began with


def is_worth_running(history: History, seconds: float) -> bool:
    if history.made_up_from is None or history.step_s is None:
        return False
    return seconds > _WORTH_IT * history.made_up_from * history.step_s


def run_real_steps(launch: Launch, seconds: float, build_s: float) -> Ending:
    """Return how far that run came."""
    assert launch.again is not None
    deadline, moment = Deadline(2 * build_s + seconds + budget.GRACE_S), Moment(0, None)
    with launch.again("real", _RealSteps(seconds)) as fork:
        try:
            while isinstance(news := fork.receive(deadline), Moment):
                moment = news
        except ForkLost as lost:
            if str(lost) not in _CRASHES:  # two runs at once may take more memory than there is
                return Ending(moment, f"its process was lost ({lost})")
            return Ending(moment, None, StepFailure("crash", f"its process dies with {lost}"), was_real=True)
    ending: Ending = news
    return ending


@dataclass
class _RealSteps(Follower):
    seconds: float

    def __call__(self, launch: Launch, connection: Connection) -> None:
        run = self._run = launch.new_run(seconds=self.seconds, real_steps=sys.maxsize)
        run.watches_what_is_new, self._connection = False, connection
        run.followers.append(self)
        launch.carry_out(run)

    def step_ends(self) -> None:
        self._connection.send(self._run.history.now())

    def run_ends(self, ending: Ending) -> None:
        self._connection.send(ending)
        os._exit(0)
