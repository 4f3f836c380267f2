"""Watch one step closely: its modules, its calls and its operations. Only ever used to learn or to explain."""

from __future__ import annotations

import contextlib
import dataclasses
import enum
import linecache
import re
import sys
from collections import deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, Protocol

import torch
from torch.nn.modules.module import (
    register_module_forward_hook,
    register_module_forward_pre_hook,
    register_module_parameter_registration_hook,
)
from torch.overrides import TorchFunctionMode

from preflight._core import debug
from preflight._core.failure import Frame, is_users, users_line
from preflight._device.device import Device
from preflight._hollow.mode import LEFT_OUT_COST
from preflight._step.backward import nodes_from
from preflight._step.bounds import Bound
from preflight._step.loss_inputs import given_to
from preflight._step.losses import LossDoubt, doubt_about
from preflight._step.provenance import Provenance
from preflight._tensors.cost import cost_of
from preflight._tensors.fields import is_plain, storage_of, tensors, tensors_in
from preflight._tensors.marks import is_hollow, is_made_up
from preflight._tensors.operations import Limit, enforce, limits_of, require_valid_values
from preflight._tensors.torch_internals import (
    TorchDispatchMode,
    function_of,
    is_in_backward,
    operation_name,
    without_any_mode,
)

_TRAIL_LENGTH = 5  # layers before the failing one: enough to see where a shape went wrong
_ALWAYS = re.compile(r"training|, *True\b")
_MOST_CALL_LINES = 5
_MOST_SHAPES = 3  # of one layer's inputs or outputs, so that its entry stays one line


class _Badness(enum.IntEnum):
    FINITE = 0
    INFINITE = 1
    NAN = 2


@dataclass(frozen=True)
class Place:
    module: str | None
    source: str | None
    operation: str


@dataclass
class Invocation:
    function: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    place: Place
    error: str = ""


class Stepped(Protocol):
    """The run that a traced step belongs to."""

    @property
    def device(self) -> Device: ...

    @property
    def models(self) -> dict[str, torch.nn.Module]: ...

    @property
    def names(self) -> dict[torch.nn.Module, str]: ...

    @property
    def parameters(self) -> dict[str, torch.nn.Parameter]: ...

    @property
    def last_loss(self) -> tuple[torch.Size | None, bool]: ...


@dataclass
class Trace:
    """Takes down one step. Enclose it in `watching`, and read the fields afterwards."""

    run: Stepped
    seek_nonfinite: bool = False
    batch: Any = None  # as the step got it
    provenance: Provenance = field(default_factory=lambda: Provenance(None))
    trail: deque[str] = field(default_factory=lambda: deque(maxlen=_TRAIL_LENGTH))
    open_modules: list[Invocation] = field(default_factory=list)  # after a failure, those that it came through
    bounds: dict[Bound, None] = field(default_factory=dict)
    doubts: list[tuple[LossDoubt, Place]] = field(default_factory=list)
    failed_call: Invocation | None = None
    broken_limit: tuple[Limit, Place] | None = None
    first_nan: Place | None = None
    last_infinity: Place | None = None
    in_backward: Place | None = None  # the forward call whose gradient is being worked out
    leaves: list[torch.Tensor] = field(default_factory=list)  # of the loss's graph
    made: set[torch.nn.Module] = field(default_factory=set)  # modules that were given parameters during the step
    used: set[torch.UntypedStorage | None] = field(default_factory=set)  # the weights that kernels were given
    saved_by: dict[Place, set[int]] = field(default_factory=dict)  # the storages that each call may have saved
    changed_at: dict[int, Place] = field(default_factory=dict)  # where each was last changed in place
    called: set[torch.nn.Module] = field(default_factory=set)
    drops_in_eval_mode: Place | None = None
    cost: float = 0.0  # of the operations so far, if all were computed
    operations: int = 0
    loss_given: dict[str, Any] | None = None  # of the first loss
    modes: list[Any] = field(default_factory=list)  # that are entered while it watches

    @contextlib.contextmanager
    def watching(self, batch: Any) -> Iterator[None]:
        with self.run.device.suspended():
            self.batch, self.provenance = batch, Provenance(batch)
        with (
            register_module_forward_pre_hook(self._enter_module),
            register_module_forward_hook(self._leave_module),
            register_module_parameter_registration_hook(lambda module, *_: self.made.add(module)),
            _Calls(self) as calls,
            _Operations(self) as operations,
        ):
            self.modes = [calls, operations]
            yield

    def take_graph(self, losses: Any) -> None:
        """Note the leaves of a graph whose backward is about to run, and the functions that the user wrote for it."""
        for node in nodes_from(loss.grad_fn for loss in tensors_in(losses)):
            if hasattr(node, "variable"):
                self.leaves.append(node.variable)
            code = getattr(getattr(function_of(node), "backward", None), "__code__", None)
            if code is not None and is_users(code.co_filename):
                place = Place(None, Frame(code.co_filename, code.co_firstlineno, "").place, function_of(node).__name__)
                node.register_prehook(lambda _, place=place: setattr(self, "in_backward", place))

    @property
    def paid_cost(self) -> float:
        """The cost of the operations as they were run."""
        return self.operations * LEFT_OUT_COST if self.run.device.hollow.is_triggered else self.cost

    def place(self, operation: str) -> Place:
        names = (self.run.names.get(call.function) for call in reversed(self.open_modules))
        return Place(next(filter(None, names), None), users_line(sys._getframe()), operation)

    def check(self, limit: Limit, operation: str, silent: str | None = None) -> None:
        if bound := self.provenance.bound(limit, silent):
            self.bounds[bound] = None
        try:
            if not silent:
                enforce(limit, is_true=self._has_a_label_of_the_batch(limit))
        except IndexError:
            self.broken_limit = limit, self.place(operation)
            raise

    def _has_a_label_of_the_batch(self, limit: Limit) -> bool:
        """A detector picks its labels by made-up scores. A class that is too large is the sample's own all the same."""
        if limit.role != "classes" or not is_made_up(limit.values) or is_hollow(limit.values):
            return False
        with without_any_mode():
            fields, offenders = self.provenance.fields(limit.values), limit.offenders()
            labels = (each for name, each in tensors(self.batch) if name in fields and each.dtype == torch.int64)
            return bool(len(offenders) and offenders.min() > 0) and any(offenders[0] in each for each in labels)

    def _enter_module(self, module: torch.nn.Module, args: tuple[Any, ...]) -> None:
        if is_in_backward():  # a checkpointed block, which is left by an exception and must not be held
            return
        self.called.add(module)
        self.open_modules.append(Invocation(module, args, {}, self.place(type(module).__name__)))

    def _leave_module(self, module: torch.nn.Module, args: tuple[Any, ...], output: Any) -> None:
        if is_in_backward():
            return
        while self.open_modules and self.open_modules.pop().function is not module:
            pass  # the user's code caught a failure of the ones above
        if self.run.names.get(module) and next(module.children(), None) is None:
            self.trail.append(f"{self.run.names[module]} ({type(module).__name__}): {shapes(args)} -> {shapes(output)}")


def describe(tensor: torch.Tensor) -> str:
    extent = "nested" if tensor.is_nested else ", ".join(map(str, tensor.shape))
    return f"{str(tensor.dtype).removeprefix('torch.')}[{extent}]"


def shapes(value: Any) -> str:
    found = [describe(tensor) for _, tensor in tensors(value)]
    return ", ".join(found if len(found) <= _MOST_SHAPES else [*found[:_MOST_SHAPES], "..."]) or "no tensor"


class _Calls(TorchFunctionMode):
    """Sees calls as the user wrote them."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace, kwargs, name = self._trace, kwargs or {}, getattr(function, "__name__", "")
        if name == "backward":
            trace.take_graph(args[0])
        if name in ("__get__", "__set__", "backward"):
            return function(*args, **kwargs)
        try:
            self._inspect(name, args, kwargs)
            result = function(*args, **kwargs)
        except Exception as error:
            if not is_in_backward():
                trace.failed_call = Invocation(function, args, kwargs, trace.place(name), str(error))
            raise
        if trace.loss_given is None and ("loss" in name or "entropy" in name):
            with debug.suppress(Exception), without_any_mode():
                trace.loss_given = given_to(name, args, kwargs, result)
        returns_its_input = bool(args) and isinstance(args[0], torch.Tensor) and result is args[0]
        if name == "__setitem__" or (returns_its_input and (name.endswith("_") or kwargs.get("inplace"))):
            trace.changed_at[id(storage_of(args[0]))] = trace.place(name)
        # Without gradients no node is made, and a view that was written to refuses to tell its own.
        for output in tensors_in(result) if torch.is_grad_enabled() else ():
            node: Any = output.grad_fn
            if node is not None and "preflight" not in node.metadata:
                node.metadata["preflight"] = place = trace.place(name)
                storages = (id(storage_of(tensor)) for tensor in tensors_in((args, output)))
                trace.saved_by.setdefault(place, set()).update(storages)
                node.register_prehook(lambda _, place=place: setattr(trace, "in_backward", place))
        return result

    def _inspect(self, name: str, args: Any, kwargs: Any) -> None:
        trace = self._trace
        if name == "one_hot" and args and (classes := args[1] if len(args) > 1 else kwargs.get("num_classes", -1)) > 0:
            trace.check(Limit("classes", args[0], 0, int(classes) - 1), name)
        if name == "binary_cross_entropy_with_logits" and kwargs.get("reduction") != "none":
            trace.check(Limit("probability", args[1], 0, 1), name, silent=name)
        if _drops(name, args, kwargs) and not torch.is_grad_enabled() and trace.open_modules:
            known = [call.function for call in trace.open_modules if call.function in trace.run.names]
            if known and not any(each.training for each in known) and not _says_so(sys._getframe()):
                trace.drops_in_eval_mode = trace.drops_in_eval_mode or trace.place(name)
        doubt = doubt_about(name, args, kwargs, trace.provenance)
        if doubt and not (doubt.problem == "one-choice" and trace.open_modules):  # a layer may pool or route so
            place = trace.place(name)
            if doubt.problem != "broadcast" and doubt.maker and (made := doubt.maker.metadata.get("preflight")):
                place = Place(made.module or place.module, place.source or made.source, name)
            trace.doubts.append((dataclasses.replace(doubt, maker=None), place))


def _drops(name: str, args: Any, kwargs: Any) -> bool:
    if name == "scaled_dot_product_attention":
        return bool(kwargs.get("dropout_p"))
    return "dropout" in name and bool(kwargs.get("training") and kwargs.get("p"))


def _says_so(frame: Any) -> bool:
    """Return whether the dropout is a library's, or the user's line asks for it in any mode, as MC dropout does."""
    while frame and str(frame.f_globals.get("__name__")).partition(".")[0] in ("torch", "preflight"):
        frame = frame.f_back
    if frame is None or not is_users(frame.f_code.co_filename):
        return True
    lines = linecache.getlines(frame.f_code.co_filename)[frame.f_lineno - 1 :][:_MOST_CALL_LINES]
    return any(map(_ALWAYS.search, lines))


class _Operations(TorchDispatchMode):
    """Sees what reaches the kernels, from TorchScript and from backward too."""

    def __init__(self, trace: Trace) -> None:
        super().__init__()
        self._trace = trace

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        trace, kwargs, name = self._trace, kwargs or {}, operation_name(operation)
        suspended = trace.run.device.suspended
        with suspended():
            for limit in limits_of(operation, args, kwargs):
                trace.check(limit, name)
            seeking = trace.seek_nonfinite and not trace.first_nan and "empty" not in name and not operation.is_view
            before = _worst((args, kwargs)) if seeking else _Badness.NAN
        try:
            if trace.run.device.needs_guard:
                require_valid_values(operation, args, kwargs)
            result = operation(*args, **kwargs)
        except Exception as error:
            trace.failed_call = Invocation(operation, args, kwargs, trace.place(name), str(error))
            raise
        with suspended():
            if not is_in_backward():  # where a view of an activation is a leaf too, and would be kept alive
                trace.used.update(storage_of(t) for t in tensors_in(args) if t.is_leaf and t.requires_grad)
            trace.cost, trace.operations = trace.cost + cost_of(operation, args, result), trace.operations + 1
            trace.provenance.follow(name, args, kwargs, result)
            if before < _Badness.NAN and (after := _worst(result)) > before:
                place = trace.in_backward or trace.place(name)
                if trace.in_backward and before == _Badness.INFINITE and trace.last_infinity:
                    place = trace.last_infinity  # an infinite gradient becomes NaN at the next zero that it meets
                trace.first_nan, trace.last_infinity = (place, None) if after == _Badness.NAN else (None, place)
        return result


def _worst(values: Any) -> _Badness:
    found = [t for t in tensors_in(values) if t.is_floating_point() and is_plain(t)]
    if any(tensor.isnan().any() for tensor in found):
        return _Badness.NAN
    return _Badness.INFINITE if any(tensor.isinf().any() for tensor in found) else _Badness.FINITE
