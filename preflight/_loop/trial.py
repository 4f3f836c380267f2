"""Try chosen batches in the script's own loop. One has passed when the loop has used it, and asks for another."""

from __future__ import annotations

import os
import pickle
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from preflight._core import debug
from preflight._device.footprint import Footprint
from preflight._loop.callback import LoopCallback
from preflight._loop.calls import Call
from preflight._loop.loader_iterator import LoaderIterator
from preflight._loop.run import Run
from preflight._loop.run_result import RunResult
from preflight._step.bounds import Bound
from preflight._step.failures import NotFinite
from preflight._system.allocator import keep_freed_memory
from preflight._tensors.packing import pack, unpack
from preflight._tensors.seeds import seed_globals

_MOST_AHEAD = 8  # batches that a wrapper may fetch before the first is used
_MOST_CAPTURED = 4  # calls of one trial


@dataclass(frozen=True)
class TrialSpec:
    packed_batch: bytes
    seed: int
    is_watched: bool = False
    seeks_nonfinite: bool = False
    captures_calls: bool = False
    accumulates: bool = False  # the loop does, so a bad gradient shows before any update
    uses: int = 1  # of the batch, one after the other


@dataclass
class TrialRecord:
    result: RunResult | None = None  # None if the batch has passed
    has_left: bool = False  # the loop has gone on to another loader, and may take an epoch to come back
    bounds: list[Bound] = field(default_factory=list)
    calls: list[tuple[str, bytes]] = field(default_factory=list)  # each module's name, and its packed arguments
    footprints: dict[str, Footprint] = field(default_factory=dict)  # on a simulated GPU: training's and validation's


class Trials(LoopCallback):
    """Takes a run over at the first batch of a loader. It serves orders until one fails, and then ends the process."""

    def __init__(self, run: Run, iterator: LoaderIterator, connection: Connection, is_forked: bool) -> None:
        self._run, self._source, self._connection, self._is_forked = run, iterator.source, connection, is_forked
        self._spec: TrialSpec | None = None
        self._trial_record = TrialRecord()
        self._ahead: int | None = None  # how many batches the loop holds that it has not used
        self._given = self._calls = self._steps = 0
        self._only_evaluates = True  # so far. A loader of one batch may never show its role in another way
        self._left: set[int] = set()  # the iterators, by id, whose workers are another process's
        run.callbacks, run.take, run.watches_what_is_new = [self], self._take, False
        if run.memory:
            run.callbacks.insert(0, run.memory)
        run.policy.lift()
        keep_freed_memory()
        run.publish = lambda _: None

    def call_begins(self, call: Call) -> None:
        spec, name = self._spec, self._run.names.get(call.module)
        self._only_evaluates &= not torch.is_grad_enabled() and not call.module.training
        self._ahead = self._given - 1 if self._ahead is None and spec else self._ahead
        if spec and spec.captures_calls and name is not None and len(self._trial_record.calls) < _MOST_CAPTURED:
            with debug.suppress(Exception), self._run.unwatched(), self._run.device.suspended():
                self._trial_record.calls.append((name, pack([list(call.args), call.kwargs])))

    def run_ends(self, result: RunResult) -> None:
        self._trial_record.result = result
        self._answer()
        os._exit(0)

    def _take(self, iterator: LoaderIterator) -> Any:
        if self._is_forked and id(iterator) not in self._left:
            self._left.add(id(iterator))
            iterator.leave_workers()
        run, is_ours = self._run, iterator.source is self._source
        uses = self._spec.uses if self._spec else 1
        is_used = run.history.calls > self._calls and self._given >= (self._ahead or 0) + uses
        validates = self._source.role == "val" or (self._source.role is None and self._only_evaluates)
        if self._spec and is_used and (is_ours or validates):  # a validation may stop at one batch
            self._require_finite_gradients()
            self._trial_record.has_left = not is_ours
            self._answer()
            self._spec = None
        if not is_ours:
            return iterator.take_without_workers() if self._is_forked else iterator.take()
        if self._spec is None:
            self._spec = self._next_spec()
        elif self._given > _MOST_AHEAD:
            run.stop("the loop does not use its batches as it gets them")
        self._given += 1
        iterator.served += 1
        with run.unwatched():
            return unpack(self._spec.packed_batch)

    def _next_spec(self) -> TrialSpec:
        run = self._run
        with run.paused():
            try:
                spec: TrialSpec = self._connection.recv()
            except EOFError:
                self._leave()
        self._trial_record, self._given, self._calls, self._steps = (
            TrialRecord(),
            0,
            run.history.calls,
            run.history.steps,
        )
        run.watch.end()
        if run.memory:
            run.memory.take_highest()  # those are of what came before
        run.watches_everything, run.watch.seeks_nonfinite = spec.is_watched, spec.seeks_nonfinite
        seed_globals(spec.seed)
        return spec

    def _require_finite_gradients(self) -> None:
        if self._spec and self._spec.accumulates and self._run.history.steps == self._steps:
            try:
                self._run.updates.require_finite_gradients()
            except NotFinite as error:
                self._run.fail(error)

    def _answer(self) -> None:
        self._run.watch.end()
        self._trial_record.bounds = list(self._run.watch.take_bounds())
        self._trial_record.footprints = self._run.memory.take_highest() if self._run.memory else {}
        try:
            self._connection.send_bytes(pickle.dumps(self._trial_record))
        except OSError as error:
            debug.record(error)
            self._leave()

    def _leave(self) -> NoReturn:
        os._exit(0)
