"""Feed a script's own loop the batches that another process sends."""

from __future__ import annotations

import dataclasses
import os
import pickle
from multiprocessing.connection import Connection
from typing import Any, NoReturn

import torch

from preflight._core import debug
from preflight._loop.callback import LoopCallback
from preflight._loop.calls import Call
from preflight._loop.loader_iterator import LoaderIterator
from preflight._loop.run import Run
from preflight._loop.run_result import RunResult
from preflight._loop.trial import Trial, TrialRecord, TrialSpec
from preflight._step.failures import NotFinite
from preflight._system.allocator import keep_freed_memory
from preflight._tensors.packing import pack, unpack

_MOST_AHEAD = 8  # batches that a wrapper may fetch before the first is used


class TrialServer(LoopCallback):
    """Takes a script over at a loader's first batch. It serves trials until one fails, and then ends the process."""

    def __init__(self, run: Run, iterator: LoaderIterator, connection: Connection, is_forked: bool) -> None:
        self._run, self._source, self._connection, self._is_forked = run, iterator.source, connection, is_forked
        self._trial: Trial | None = None
        self._packed_batch = b""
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
        self._only_evaluates &= not torch.is_grad_enabled() and not call.module.training
        if self._trial:
            self._ahead = self._given - 1 if self._ahead is None else self._ahead
            self._trial.call_begins(call)

    def run_ends(self, result: RunResult) -> None:
        self._answer(self._trial.finish(result) if self._trial else TrialRecord(result))
        os._exit(0)

    def _take(self, iterator: LoaderIterator) -> Any:
        if self._is_forked and id(iterator) not in self._left:
            self._left.add(id(iterator))
            iterator.leave_workers()
        run, trial, is_ours = self._run, self._trial, iterator.source is self._source
        is_used = trial and run.history.calls > self._calls and self._given >= (self._ahead or 0) + trial.spec.uses
        validates = self._source.role == "val" or (self._source.role is None and self._only_evaluates)
        if trial and is_used and (is_ours or validates):  # a validation may stop at one batch
            self._require_finite_gradients(trial.spec)
            self._answer(dataclasses.replace(trial.finish(), has_left=not is_ours))
            self._trial = None
        if not is_ours:
            return iterator.take_without_workers() if self._is_forked else iterator.take()
        if self._trial is None:
            self._begin_trial()
        elif self._given > _MOST_AHEAD:
            run.stop("the loop does not use its batches as it gets them")
        self._given += 1
        iterator.served += 1
        with run.unwatched():
            return unpack(self._packed_batch)

    def _begin_trial(self) -> None:
        run = self._run
        with run.paused():
            try:
                self._packed_batch, spec = self._connection.recv()
            except EOFError:
                self._leave()
        self._given, self._calls, self._steps = 0, run.history.calls, run.history.steps
        self._trial = Trial(run, spec, keep=pack)

    def _require_finite_gradients(self, spec: TrialSpec) -> None:
        if spec.accumulates and self._run.history.steps == self._steps:
            try:
                self._run.updates.require_finite_gradients()
            except NotFinite as error:
                self._run.fail(error)

    def _answer(self, record: TrialRecord) -> None:
        try:
            self._connection.send_bytes(pickle.dumps(record))
        except OSError as error:
            debug.record(error)
            self._leave()

    def _leave(self) -> NoReturn:
        os._exit(0)
