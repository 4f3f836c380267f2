"""One process that reads the dataset and can be thrown away. To the dataset it is a DataLoader's worker."""

from __future__ import annotations

import contextlib
import faulthandler
import gc
import multiprocessing
import os
import pickle
import signal
import sys
import time
import traceback
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from multiprocessing.connection import Connection
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch.utils.data import DataLoader

from preflight._data.descriptors import unshare_offsets
from preflight._data.desk import INDEX, OURS, PHASE, STARTING, Desk, Recipe
from preflight._data.files import watch_opened_files
from preflight._failure import Failure
from preflight._lifeline import describe_exit, end_with_pipe, signal_group
from preflight._seeds import seed_globals
from preflight._torch import become_worker

Task = Callable[..., Any]  # a module's function whose first argument is the Desk


@dataclass(frozen=True)
class Role:
    method: str  # how the process starts
    worker: tuple[int, int] | None  # its id and the number of workers; None to read as the main process does
    seed: int
    shares_offsets: bool = False  # as a real worker does
    notes_files: bool = True  # which slows whatever opens sockets or unpickles, as a loader does


class Lost(Exception):
    """The reader crashed, hung, or could not start."""

    def __init__(self, failure: Failure, phase: int, index: int = -1) -> None:
        super().__init__(failure, phase, index)
        self.failure, self.phase, self.index = failure, phase, index


class Unsendable(Exception):
    """The dataset could not be pickled for a spawned reader, or unpickled in it."""

    def __init__(self, failure: Failure, unpickling: bool) -> None:
        super().__init__(failure, unpickling)
        self.failure, self.unpickling = failure, unpickling


class Reader:
    def __init__(self, recipe: Recipe, loader: DataLoader, role: Role) -> None:
        context: Any = multiprocessing.get_context(role.method)
        self.role = role
        self.fresh = True  # its first read may have files to open and tables to load
        self._shared = context.RawArray("q", 3)
        self._shared[PHASE] = STARTING
        self.connection, theirs = context.Pipe()
        self._stacks, their_stacks = context.Pipe(duplex=False)
        parcel = (recipe, loader) if role.method == "fork" else _Parcel(recipe)
        self._process = context.Process(target=_serve, args=(parcel, role, self._shared, theirs, their_stacks))
        with warnings.catch_warnings(), theirs, their_stacks:
            warnings.simplefilter("ignore", DeprecationWarning)  # about forking with threads, as DataLoader does
            self._process.start()
        self.pid: int = self._process.pid
        self.sentinel: int = self._process.sentinel
        self._last_pulse: list[int] = []
        self._moved_at = time.monotonic()

    def send(self, task: Task, *args: Any) -> None:
        self._moved_at = time.monotonic()
        with contextlib.suppress(OSError):  # its death is noticed by whoever waits for the answer
            self.connection.send((task, args))

    @property
    def alive(self) -> bool:
        return bool(self._process.is_alive())

    @property
    def position(self) -> tuple[int, int]:
        """Its phase, and the index that it is reading."""
        return self._shared[PHASE], self._shared[INDEX]

    def stalled_s(self) -> float:
        if (pulse := self._shared[:]) != self._last_pulse:
            self._last_pulse, self._moved_at = pulse, time.monotonic()
        return time.monotonic() - self._moved_at

    def receive(self) -> Any:
        """The task's result, or a Lost."""
        try:
            status, result = self.connection.recv() if self.connection.poll() else ("dead", None)
        except (EOFError, OSError):
            status = "dead"
        if status == "dead":
            self._process.join(1)
            return self._lost("crash", describe_exit(self._process.exitcode))
        if status == "bug":
            raise RuntimeError(f"in a reader:\n{result}")
        if isinstance(result, Unsendable):
            raise result
        if isinstance(result, Lost):
            self.stop()
        self.fresh = False
        return result

    def give_up(self, waited_s: float) -> Lost:
        os.kill(self.pid, signal.SIGUSR1)
        self._stacks.poll(0.5)
        time.sleep(0.02)  # the stack is written a few bytes at a time
        return self._lost("hang", f"no answer in {waited_s:.3g} s")

    def stop(self) -> None:
        if not self.connection.closed:
            # SIGTERM for the group spares only a resource tracker, which then removes the semaphores of a loader.
            signal_group(self.pid, signal.SIGTERM)
            self._process.kill()
            self._process.join(5)
            self.connection.close()
            self._stacks.close()

    def _lost(self, how: str, what: str) -> Lost:
        dump = os.read(self._stacks.fileno(), 2**16).decode(errors="replace") if self._stacks.poll() else ""
        lost = Lost(Failure.dumped(how, what, dump), *self.position)
        self.stop()
        return lost


class _Parcel:
    """Arrives as bytes, so that the reader can say why they do not unpickle instead of dying before it starts."""

    def __init__(self, recipe: Recipe) -> None:
        self._recipe = recipe

    def __reduce__(self) -> tuple[Any, ...]:
        # Locks and shared values can be pickled only now, while a process is being started.
        try:
            return bytes, (bytes(ForkingPickler.dumps(self._recipe)),)
        except Exception as error:
            raise Unsendable(Failure.caught(error), unpickling=False) from None


def _serve(parcel: Any, role: Role, shared: Any, connection: Connection, stacks: Connection) -> None:
    _isolate(stacks)
    pulse = memoryview(shared).cast("B").cast("q")
    desk: Desk | Exception
    try:
        recipe, loader = (pickle.loads(parcel), None) if isinstance(parcel, bytes) else parcel
    except Exception as error:
        desk = Unsendable(Failure.caught(error), unpickling=True)
    else:
        desk = _open_desk(Desk(recipe, pulse, role.worker is not None, loader), role)
    with contextlib.suppress(EOFError, OSError):
        while True:
            task, args = connection.recv()
            try:
                answer = pickle.dumps(("done", task(desk, *args) if isinstance(desk, Desk) else desk), protocol=5)
            except BaseException as error:
                if isinstance(desk, Desk) and desk.raised and desk.raised[0] is error:
                    answer = pickle.dumps(("done", Lost(Failure.caught(error), *desk.raised[1:])))
                elif pulse[PHASE] == OURS:
                    answer = pickle.dumps(("bug", traceback.format_exc()))
                else:
                    answer = pickle.dumps(("done", Lost(Failure.caught(error), pulse[PHASE], pulse[INDEX])))
            connection.send_bytes(answer)
    os._exit(0)


def _isolate(stacks: Connection) -> None:
    os.setpgid(0, 0)  # whatever a read starts ends with the reader, and Ctrl-C reaches neither
    if parent := multiprocessing.parent_process():
        end_with_pipe(parent.sentinel, -os.getpid(), signal.SIGTERM)
        end_with_pipe(parent.sentinel, os.getpid())
    signal.set_wakeup_fd(-1)
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGCHLD, signal.SIGALRM, signal.SIGUSR1):
        signal.signal(number, signal.SIG_DFL)
    faulthandler.enable(stacks.fileno(), all_threads=False)
    faulthandler.unregister(signal.SIGUSR1)
    faulthandler.register(signal.SIGUSR1, stacks.fileno(), all_threads=False)
    # A collection would touch, and so copy, every object of the parent's, and could run its finalizers.
    gc.freeze()
    gc.set_threshold(10_000)
    torch.set_num_threads(1)
    if sys.platform == "linux":
        with contextlib.suppress(OSError), open("/proc/self/oom_score_adj", "w") as score:
            score.write("1000")  # when memory runs out, a reader is the process to lose


def _open_desk(desk: Desk, role: Role) -> Desk | Lost:
    if not role.shares_offsets:
        unshare_offsets()
    seed_globals(role.seed)
    if role.worker:
        become_worker(*role.worker, role.seed, desk.recipe.dataset)
        try:
            if desk.recipe.worker_init_fn:
                desk.recipe.worker_init_fn(role.worker[0])
        except Exception as error:
            return Lost(Failure.caught(error), STARTING)
    if role.notes_files:
        watch_opened_files(desk)
    desk.beat(OURS)
    return desk
