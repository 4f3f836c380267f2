"""Try chosen batches in the script's own loop. One has passed when the loop has used it, and asks for another."""

from __future__ import annotations

import os
import pickle
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any, NoReturn

from preflight._core import debug
from preflight._device.footprint import Footprint
from preflight._loop.calls import Call
from preflight._loop.ending import Ending
from preflight._loop.feeds import Feed
from preflight._loop.follower import Follower
from preflight._loop.run import Run
from preflight._step.bounds import Bound
from preflight._step.failures import NotFinite
from preflight._tensors.packing import pack, unpack
from preflight._tensors.seeds import seed_globals

_MOST_AHEAD = 8  # batches that a wrapper may fetch before the first is used
_MOST_CAPTURED = 4  # calls of one trial


@dataclass(frozen=True)
class Order:
    packed_batch: bytes
    seed: int
    is_watched: bool = False
    seeks_nonfinite: bool = False
    captures_calls: bool = False
    accumulates: bool = False  # the loop does, so a bad gradient shows before any update
    uses: int = 1  # of the batch, one after the other


@dataclass
class Result:
    ending: Ending | None = None  # None if the batch has passed
    bounds: list[Bound] = field(default_factory=list)
    calls: list[tuple[str, bytes]] = field(default_factory=list)  # each module's name, and its packed arguments
    footprints: dict[str, Footprint] = field(default_factory=dict)  # on a simulated GPU: training's and validation's


class Trials(Follower):
    """Takes a run over at the first batch of a loader. It serves orders until one fails, and then ends the process."""

    def __init__(self, run: Run, feed: Feed, connection: Connection, is_forked: bool) -> None:
        self._run, self._source, self._connection, self._is_forked = run, feed.source, connection, is_forked
        self._order: Order | None = None
        self._result = Result()
        self._ahead: int | None = None  # how many batches the loop holds that it has not used
        self._given = self._calls = self._steps = 0
        self._left: set[int] = set()  # the feeds, by id, whose workers are another process's
        run.followers, run.take, run.watches_what_is_new = [self], self._take, False
        if run.memory:
            run.followers.insert(0, run.memory)
        run.policy.lift()
        run.publish = lambda _: None

    def call_begins(self, call: Call) -> None:
        order, name = self._order, self._run.names.get(call.module)
        self._ahead = self._given - 1 if self._ahead is None and order else self._ahead
        if order and order.captures_calls and name is not None and len(self._result.calls) < _MOST_CAPTURED:
            with debug.suppress(Exception), self._run.unwatched(), self._run.device.suspended():
                self._result.calls.append((name, pack([list(call.args), call.kwargs])))

    def run_ends(self, ending: Ending) -> None:
        self._result.ending = ending
        self._answer()
        os._exit(0)

    def _take(self, feed: Feed) -> Any:
        if self._is_forked and id(feed) not in self._left:
            self._left.add(id(feed))
            feed.leave_workers()
        run, is_ours = self._run, feed.source is self._source
        uses = self._order.uses if self._order else 1
        is_used = run.history.calls > self._calls and self._given >= (self._ahead or 0) + uses
        if self._order and is_used and (is_ours or self._source.role == "val"):  # a validation may stop at one batch
            self._require_finite_gradients()
            self._answer()
            self._order = None
        if not is_ours:
            return feed.take_without_workers() if self._is_forked else feed.take()
        if self._order is None:
            self._order = self._next_order()
        elif self._given > _MOST_AHEAD:
            run.stop("the loop does not use its batches as it gets them")
        self._given += 1
        feed.served += 1
        with run.unwatched():
            return unpack(self._order.packed_batch)

    def _next_order(self) -> Order:
        run = self._run
        with run.paused():
            try:
                order: Order = self._connection.recv()
            except EOFError:
                self._leave()
        self._result, self._given, self._calls, self._steps = Result(), 0, run.history.calls, run.history.steps
        run.watch.end()
        if run.memory:
            run.memory.take_highest()  # those are of what came before
        run.watches_everything, run.watch.seeks_nonfinite = order.is_watched, order.seeks_nonfinite
        seed_globals(order.seed)
        return order

    def _require_finite_gradients(self) -> None:
        if self._order and self._order.accumulates and self._run.history.steps == self._steps:
            try:
                self._run.updates.require_finite_gradients()
            except NotFinite as error:
                self._run.fail(error)

    def _answer(self) -> None:
        self._run.watch.end()
        self._result.bounds = list(self._run.watch.take_bounds())
        self._result.footprints = self._run.memory.take_highest() if self._run.memory else {}
        try:
            self._connection.send_bytes(pickle.dumps(self._result))
        except OSError as error:
            debug.record(error)
            self._leave()

    def _leave(self) -> NoReturn:
        os._exit(0)
