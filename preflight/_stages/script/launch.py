"""Start a script: here, or once more in a new process that has a scratch layer of its own."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import NoReturn

from torch.utils.data import DataLoader

from preflight._core.event_sink import EventSink
from preflight._core.settings import Script, Settings
from preflight._device.device import Device
from preflight._device.meta import Oversized, refusing_large_models
from preflight._loop.ending import Ending
from preflight._loop.overseer import overseeing
from preflight._loop.run import Run
from preflight._stages.device import choose_scripts_device
from preflight._system.containment.contain import Containment
from preflight._system.fork_server import Fork
from preflight._tensors.seeds import seed_globals

_TOO_LARGE = "its model is too large for this machine"

# What a new process is to do. It is pickled, and answers through the connection.
Errand = Callable[["Launch", Connection], None]


@dataclass
class Launch:
    settings: Settings
    script: Script
    containment: Containment
    execute: Callable[[Sequence[str]], None]  # takes more arguments
    readable: Callable[[DataLoader], DataLoader | str]  # gives a loader that can be scanned, or why there is none
    # Takes a layer's name, and gives the process. Only the first process has it.
    again: Callable[[str, Errand], AbstractContextManager[Fork]] | None = None
    # Encloses a run, and takes its further arguments. It may follow the script into other processes.
    around: Callable[[Run, Sequence[str]], AbstractContextManager[None]] = lambda *_: contextlib.nullcontext()
    device: Device | None = None  # if it is active already
    first_process: int | None = None  # of the script, if this is another

    def new_run(
        self, sink: EventSink | None = None, seconds: float | None = None, real_steps: int | None = None
    ) -> Run:
        """Make a run with the check's own budget and real steps, unless others are given."""
        checks = self.settings.checks
        device = choose_scripts_device(self.settings, sink or EventSink(lambda _: None))
        seconds = seconds or (math.inf if self.settings.full else checks.budget_s)
        run = Run(self.device or device, seconds, real_steps or checks.real_steps)
        run.excuse, run.machine = self.containment.blame, self.settings.machine
        run.publish, run.pace.max_steps = self.containment.publish, checks.max_steps
        return run

    def carry_out(self, run: Run, more_args: Sequence[str] = ()) -> Ending:
        seed_globals(self.settings.seed)  # so that a second run meets what the first did
        root = self.first_process or os.getpid()

        def refuse(oversized: Oversized) -> NoReturn:
            run.ending = run.ending or Ending(run.history.now(), _TOO_LARGE, oversized=oversized)
            run.stop(_TOO_LARGE)

        may_be_large = self.settings.full or run.device.needs_guard  # a real GPU will hold it
        with (
            self.around(run, more_args),
            contextlib.nullcontext() if may_be_large else refusing_large_models(refuse),
            overseeing(run, self.containment, self.settings.checks.hang_s, root),
        ):
            return run.carry_out(functools.partial(self.execute, more_args))
