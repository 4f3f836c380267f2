"""Count what a run's computed calls cost. The plan goes by that, and not by how long they take."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import Any

import torch

from preflight._hollow.mode import LEFT_OUT_COST, Hollow
from preflight._loop.calls import Call
from preflight._loop.history import History
from preflight._step.trace import Trace
from preflight._tensors import cost
from preflight._tensors.fields import tensors_in

_GROWTH = 2  # of a call's inputs, after which its work is counted again


class CallCosts:
    def __init__(self, history: History, hollow: Hollow) -> None:
        self._history, self._hollow = history, hollow
        self._site_costs: dict[Hashable, tuple[float, float]] = {}  # as it was run, and if all were computed
        self._site_sizes: dict[Hashable, int] = {}

    def compute(self, call: Call, make: Callable[[], Any], trace: Trace | None) -> Any:
        """Make a call, and add it to the run's cost. One that is not watched costs what the last of its site did."""
        operations_before, cost_before = (trace.operations, trace.cost) if trace else (0, 0.0)
        with self._weighing(call):
            output = make()
        if trace:
            full = trace.cost - cost_before
            paid = (trace.operations - operations_before) * LEFT_OUT_COST if self._hollow.is_triggered else full
            self._site_costs[call.site] = paid, full
        self._count(call)
        return output

    def _weighing(self, call: Call) -> contextlib.AbstractContextManager[None]:
        """Have the work of a call counted if it may be large. On a CPU, all other calls run without any mode."""
        hollow = self._hollow
        if not hollow.is_enabled:
            return contextlib.nullcontext()
        hollow.begin_call()
        size = sum(each.numel() for each in tensors_in((call.args, call.kwargs)))
        if not hollow.is_triggered and size <= _GROWTH * self._site_sizes.get(call.site, -1):
            return contextlib.nullcontext()
        self._site_sizes[call.site] = size
        return hollow.engaged()

    def _count(self, call: Call) -> None:
        history, has_graph = self._history, torch.is_grad_enabled()
        times = cost.WITH_BACKWARD if has_graph else 1
        paid, full = self._site_costs.get(call.site, (0.0, 0.0))
        call.cost = cost.CALL + paid * times
        history.cost += call.cost
        if not call.is_evaluation and (has_graph or history.backwards):
            history.training_cost += call.cost
            history.saved_cost += (full - paid) * times
