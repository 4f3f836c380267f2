"""Contain the child, and check a script in it. The supervisor imports this, so it imports torch only when called."""

from __future__ import annotations

import contextlib
import functools
import os
import pickle
import signal
import tempfile
from collections.abc import Iterator
from multiprocessing.connection import Connection
from typing import TYPE_CHECKING, Any, NoReturn

from preflight._core import debug
from preflight._core.errors import ConfigError
from preflight._core.event_sink import Activity, EventSink
from preflight._core.settings import BenchOptions
from preflight._session.channel import start_again, uninterrupted
from preflight._session.warm import import_torch
from preflight._sources.config.schema import Config
from preflight._sources.script import execute
from preflight._system.containment.contain import FIRST_LAYER, CannotContain, contain
from preflight._system.containment.keeper import main as keeper
from preflight._system.fork_server import ForkServer, split_off

if TYPE_CHECKING:
    from preflight._stages.script.launch import Launch


def start_keeper(config: Config, scratch: str, lifeline: int | None = None) -> None:
    """Go on in the job's folder, as the child of the process that decides what may leave the check."""
    import_torch()  # the keeper's fork then leaves its threads behind
    os.chdir(config.folder)
    keeper.start(scratch, config.settings.checks.keep, config.settings.checks.connect, lifeline)


def check_script(config: Config, connection: Connection, scratch: str) -> None:
    with _launched(config, scratch) as (launch, clean):
        from preflight._session.family import lead

        _check(lead(launch, _check, connection, tempfile.mkdtemp(dir=scratch), clean), connection)


def _check(launch: Launch, connection: Connection) -> None:
    from preflight._engine.script import ScriptCheck

    send = uninterrupted(connection.send)

    def abandon() -> None:
        send(("finished", ()))
        os.kill(launch.first_process or os.getpid(), signal.SIGKILL)
        os._exit(0)

    ScriptCheck(launch, EventSink(send), abandon).run()


def bench_script(config: Config, sink: EventSink, scratch: str, options: BenchOptions) -> None:
    with launched(config, scratch) as launch:
        from preflight._engine.bench import run_bench
        from preflight._engine.judge import Judge
        from preflight._engine.script_loader import with_loader
        from preflight._step.job import Job

        def bench(loader: Any, run: Any) -> None:
            run_bench(Job(config.settings, {"train": loader}, borrowed=True), run.device, sink, options)

        Judge(sink, config.settings.checks)
        with sink.doing(Activity("script-error", "running the script")):
            with_loader(launch, "train", sink, bench)


@contextlib.contextmanager
def launched(config: Config, scratch: str) -> Iterator[Launch]:
    with _launched(config, scratch) as (launch, _):
        yield launch


@contextlib.contextmanager
def _launched(config: Config, scratch: str) -> Iterator[tuple[Launch, ForkServer]]:
    """Contain this process, after keeping a clean copy of it from which the script can be started again."""
    os.environ.setdefault("MPLBACKEND", "Agg")  # a plot's window would wait for somebody to close it
    clean = split_off()
    if isinstance(clean, Connection):
        _run_task(config, scratch, clean)
    with contextlib.closing(clean):
        launch = _contained(config, scratch, FIRST_LAYER)
        launch.again = functools.partial(start_again, clean)
        yield launch, clean


def _contained(config: Config, scratch: str, layer: str) -> Launch:
    checks, script = config.settings.checks, config.script
    assert script is not None
    try:
        containment = contain(checks.writes, scratch, layer)
    except CannotContain as refusal:
        raise ConfigError(str(refusal)) from None
    from preflight._sources.live.loaders import readable
    from preflight._stages.script.launch import Launch

    return Launch(config.settings, script, containment, functools.partial(execute, script), readable)


def _run_task(config: Config, scratch: str, connection: Connection) -> NoReturn:
    try:
        layer, task = connection.recv()
        launch = _contained(config, scratch, layer)
        from preflight._session.family import lead

        task = pickle.loads(task)
        task(lead(launch, task, connection, tempfile.mkdtemp(dir=scratch)), connection)
    except BaseException as error:  # whoever waits takes the exit code for the answer
        debug.record(error)
        os._exit(1)
    os._exit(0)
