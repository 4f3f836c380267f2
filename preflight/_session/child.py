"""The process that runs the user's code. It hands each result to the supervisor as soon as it has it."""

from __future__ import annotations

import atexit
import dataclasses
import faulthandler
import functools
import os
import signal
import sys
import time
import traceback
from dataclasses import dataclass
from multiprocessing import spawn
from multiprocessing.connection import Connection
from typing import Any

from preflight._core import budget, debug
from preflight._core.errors import ConfigError
from preflight._core.event_sink import EventSink
from preflight._core.settings import BenchOptions
from preflight._session.channel import uninterrupted
from preflight._session.scripted import bench_script, check_script, start_keeper
from preflight._sources.config.schema import Config
from preflight._system.containment.redirect import divert_writes
from preflight._system.inheritance import files_open_for_writing
from preflight._system.lifeline import end_with_pipe
from preflight._system.processes import use_scratch

IMPORTING_MAIN = "PREFLIGHT_IMPORTING_MAIN"


@dataclass
class RunRequest:
    config: Config
    bench: BenchOptions | None = None  # None for the whole check
    may_join: bool = False  # the group of a launcher such as torchrun
    main_file: str | None = None  # the caller's script, for targets in __main__


def main(channel: int, lifeline: int, stacks: int, scratch: str) -> None:
    use_scratch(scratch)
    for descriptor in (channel, lifeline, stacks):
        os.set_inheritable(descriptor, False)
    connection = Connection(channel)
    request = connection.recv()
    if request.config.script:
        start_keeper(request.config, scratch, lifeline)
    # multiprocessing's resource tracker is in this group and ignores SIGTERM, so it lives to remove semaphores.
    end_with_pipe(lifeline, -os.getpid(), signal.SIGTERM)
    end_with_pipe(lifeline, os.getpid())
    faulthandler.enable(stacks, all_threads=False)
    faulthandler.register(signal.SIGUSR1, stacks, all_threads=False)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    send = uninterrupted(connection.send)
    try:
        if request.config.script and request.bench:
            bench_script(request.config, EventSink(send), scratch, request.bench)
        elif request.config.script:
            check_script(request.config, connection, scratch)
        else:
            _check_config(request, EventSink(send), scratch)
    except ConfigError as error:
        send(("refused", (str(error),)))
    except KeyboardInterrupt:  # which the user's code may raise without any signal
        EventSink(send).stop("interrupted")
    except Exception:
        send(("failed", (traceback.format_exc(),)))
    send(("finished", ()))
    if files_open_for_writing(os.getpid()):
        return  # a library flushes and closes its files only when the interpreter ends as usual
    # The user's temporary folders go in atexit. The rest of the interpreter's shutdown takes a second with torch.
    with debug.suppress(BaseException):
        atexit._run_exitfuncs()
        sys.stdout.flush()
    os._exit(0)


def _check_config(request: RunRequest, sink: EventSink, scratch: str) -> None:
    from preflight._ranks import launch
    from preflight._ranks.group import joined
    from preflight._rules.system import environment
    from preflight._session.agreement import on_all_ranks

    settings = request.config.settings
    if request.may_join and launch.is_launched():
        try:
            launch.join_launchers_group()
        except (RuntimeError, ValueError) as error:
            sink.finding(environment.no_rendezvous(error))
            return
    elif (settings.machine.world_size or 1) > 1:
        launch.pretend(0, 1)  # a DistributedSampler can then be built, and a dataset that shards itself is whole
    with joined(budget.RANK_ARRIVAL_S) as group:
        on_all_ranks(group, settings.checks, sink, functools.partial(_build_and_check, request, group, scratch))


def _build_and_check(request: RunRequest, group: Any, scratch: str, sink: EventSink) -> None:
    from preflight._device.device import Device
    from preflight._engine.bench import run_bench
    from preflight._engine.judge import Judge
    from preflight._engine.pipeline import run_stages
    from preflight._sources.config.build import Builder, enter_folder
    from preflight._stages.device import choose_device, may_start_cuda

    Judge(sink, request.config.settings.checks)
    if request.main_file:
        os.environ[IMPORTING_MAIN] = "1"
        spawn.import_main_path(request.main_file)
    enter_folder(request.config)
    started = time.monotonic()
    if may_start_cuda(settings := request.config.settings):
        builder = Builder(request.config, Device(), sink)
        builder.import_targets()  # the user's file may set CUDA_VISIBLE_DEVICES
        builder.device = device = choose_device(settings, sink)
    else:
        builder = Builder(request.config, device := choose_device(settings, sink), sink)
    device.hollow.before_leaving_out.append(functools.partial(divert_writes, scratch))  # such as a cache of features
    job = builder.job(("train",) if request.bench else ("train", "val"))
    job = dataclasses.replace(job, group=group)
    sink.record("timings", build_s=round(time.monotonic() - started, 3))
    if request.bench:
        run_bench(job, device, sink, request.bench)
    else:
        run_stages(job, device, sink)
