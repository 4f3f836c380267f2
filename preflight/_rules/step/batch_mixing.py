"""One sample's output depends on the others, or on its row: a wrong `dim`, `batch_first` or `view`.

Why it matters: the shapes fit and the loss falls, but a prediction depends on what else is in the batch.
Found by: replacing the other samples, and permuting the batch, in eval mode.
Not reported: BatchNorm, dropout, losses that span the batch, and batches with no clear batch axis, such as graphs.
Fix: check each `dim`, and use permute or transpose, not view or reshape, to exchange axes

Example:
    self.lstm = nn.LSTM(32, 64)  # without batch_first=True, for [batch, time, 32]
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.nn.modules.module import register_module_forward_hook

from preflight._core import budget
from preflight._core.errors import BatchUnavailable
from preflight._core.failure import Failure
from preflight._core.finding import Finding
from preflight._data.batches import Batches
from preflight._rules.rule import NotApplicable, Rule, Skip
from preflight._search.edge_cases import typical_samples
from preflight._stages import evidence
from preflight._step.wiring import WiredStep
from preflight._tensors.cost import TOO_COSTLY, can_probe
from preflight._tensors.fields import children, is_plain, rebuilt, tensors, tensors_in
from preflight._tensors.seeds import seed_globals
from preflight._tensors.torch_internals import (
    BatchNorm,
    LossModule,
    TorchDispatchMode,
    operation_name,
)

RULE = Rule(__name__, needs=evidence.Called)

SIZES = (6, 4)
_REPLACEMENTS = {0: [0, 1, 1, 1, 1, 1], 5: [4, 4, 4, 4, 4, 5]}  # in order, for batches that are sorted by length
_PERMUTATION = [1, 2, 3, 4, 5, 0]
_STATISTICS = {"var", "std", "var_mean", "std_mean"}


_COST_IN_SAMPLES = 25  # the probe takes about as long as a step on so many
_MOST_HELD_VALUES = 2**26  # of layers' outputs, that are kept to name the first that mixes
# An output has changed if it moves by more than rounding does, and by this share of its spread over the batch.
_LEAST_ROUNDING, _ROUNDING_STEPS, _NOTABLE_SHARE = 3e-4, 30, 0.01
_REFUSALS = ("NotImplementedError", "AssertionError")  # by which a model says that it is only for training
_TOO_SMALL = "the step fails on the small batches that it takes"
_NO_BATCH_AXIS = "an input has no clear batch axis"


class _Failed(Exception):
    """The model has raised in a probe. The argument is the Failure."""


@RULE.check(evidence.Planned)
def _applies(planned: evidence.Planned) -> None:
    if planned.split.plan.batch_size == 1:
        raise NotApplicable("a batch has one sample")


@RULE.check(evidence.Called)
def _mixes(called: evidence.Called) -> Finding | None:
    if not can_probe(called.sample_cost * _COST_IN_SAMPLES):
        raise Skip(TOO_COSTLY)
    if called.run.device.is_sharded:
        raise Skip("a sharded model cannot be called on one rank alone")
    if any(isinstance(module, BatchNorm) and module.running_mean is None for module in called.run.names):
        raise Skip("a BatchNorm without running statistics mixes the batch in every mode")
    chosen = called.passing_batch
    if called.split.plan.order != "drawn":
        chosen = list(dict.fromkeys([*chosen, *typical_samples(Batches(called.split))[:8].tolist()]))
    try:
        found = _probe_each_call(called, chosen)
    except BatchUnavailable:
        raise Skip("no batch could be formed for it") from None
    return _finding(found) if found else None


def _outermost_calls(called: evidence.Called, indices: list[int]) -> list[_Call]:
    if (calls := called.calls_on(indices)) is None:
        raise Skip(_TOO_SMALL, is_listed=not called.job.is_script)
    return [_Call(module, inputs, None) for module, inputs in calls if not isinstance(module, LossModule)]


def _probe_each_call(called: evidence.Called, chosen: list[int]) -> Mixing | None:
    """Run the step on batches of two sizes. The batch axis of each tensor is the one that follows."""
    large, small = (_outermost_calls(called, np.resize(chosen, count).tolist()) for count in SIZES)
    pairs = [pair for pair in zip(large, small, strict=False) if pair[0].module is pair[1].module]
    doubt = None if pairs else Skip("the step calls no module in the same way twice")
    for first, second in pairs:
        probe = _Probe(called, first, second)
        try:
            with called.run.device.hollow.computing():
                if mixing := probe.run():
                    return mixing
        except Skip as skip:
            doubt = skip
        except _Failed as failed:
            doubt = Skip(f"the model could not be probed in eval mode ({failed.args[0]})")
            _hand_on(probe, called)
    if doubt:
        raise doubt
    return None


def _hand_on(probe: _Probe, called: evidence.Called) -> None:
    """Record a failure in eval mode as evidence, where validation would make the same call and none is checked."""
    if "val" not in called.job.loaders and isinstance(called.job.steps.get("val"), WiredStep):
        if (failure := probe.eval_modes_failure()) and failure.what not in _REFUSALS:
            called.split.sink.observe(evidence.EvalModeFailed(called.split, failure))


def _finding(found: Mixing) -> Finding:
    what = "the other samples in its batch" if found.depends_on == "others" else "its row in the batch"
    message = f"A sample's output depends on {what}, from {found.module or 'the model'} ({found.layer}) on."
    fix, effect = None, "the model learns from its neighbours, and predicts differently in another batch"
    if found.sequence_first:
        fix = "pass batch_first=True to that layer: it takes dimension 0 for time"
    elif found.depends_on == "row":
        fix = "look for a table, such as positions, that is indexed or added along the batch's axis"
        effect = "a sample is predicted differently in another row"
    elif "Softmax" in found.layer:
        fix = "take the softmax over the classes (dim=-1), not over the batch"
    if found.deliberate and not found.sequence_first:
        return RULE.finding("info", message + " It compares the samples, so this may be meant.", module=found.module)
    return RULE.finding("warning", message, fix, module=found.module, effect=effect, split="train")


@dataclass
class Mixing:
    depends_on: str  # "others" or "row"
    module: str | None
    layer: str
    sequence_first: bool  # the layer has batch_first=False
    deliberate: bool  # it compares the samples with each other, or takes their statistics


@dataclass
class _Call:
    module: torch.nn.Module
    inputs: Any
    output: Any


class _Probe:
    def __init__(self, called: evidence.Called, large: _Call, small: _Call) -> None:
        self._run, self._ready, self._module = called.run, called.ready, large.module
        self._inputs, self._small_inputs = large.inputs, small.inputs

    def eval_modes_failure(self) -> Failure | None:
        """Return how the module fails in eval mode, if the same call passes in train mode."""
        failures = []
        for split in ("val", "train"):
            try:
                self._forward(self._inputs, split=split)
                break
            except _Failed as failed:
                failures.append(failed.args[0])
        return failures[0] if len(failures) == 1 else None

    def run(self) -> Mixing | None:
        shapes, small_shapes = _Shapes(), _Shapes()
        plain, small = self._forward(self._inputs, watch=shapes), self._forward(self._small_inputs, watch=small_shapes)
        reseeded = self._forward(self._inputs, seed=1)
        if [call.module for call in plain] != [call.module for call in small]:
            plain, small, reseeded = plain[-1:], small[-1:], reseeded[-1:]  # routing differs from batch to batch
        probes = [("others", rows, [kept]) for kept, rows in _REPLACEMENTS.items()]
        if not _differs(
            plain[-1].output, reseeded[-1].output, small[-1].output, list(range(SIZES[0])), range(SIZES[0])
        ):
            probes.append(("row", _PERMUTATION, list(range(SIZES[0]))))  # noise is drawn by row, and rightly so
        for depends_on, rows, compared in probes:
            with self._run.device.active():
                inputs = _take(self._inputs, self._small_inputs, rows)
            changed = self._forward(inputs)
            if _differs(plain[-1].output, changed[-1].output, small[-1].output, rows, compared):
                calls = zip(plain, changed, small, strict=True) if len(plain) == len(changed) else ()
                first = (
                    a.module
                    for a, b, c in calls
                    if _differs(a.output, b.output, c.output, rows, compared)
                    and not _differs(a.inputs, b.inputs, c.inputs, rows, compared)
                )
                module = next(first, self._module)
                sequence_first = any(getattr(part, "batch_first", True) is False for part in module.modules())
                name = self._run.names[module] or None
                return Mixing(depends_on, name, type(module).__name__, sequence_first, shapes.compares(small_shapes))
        return None

    def _forward(self, inputs: Any, seed: int = 0, watch: Any = None, split: str = "val") -> list[_Call]:
        """Every module's output, in eval mode, where dropout and BatchNorm treat each sample apart."""
        run, calls, held = self._run, [], 0

        def note(module: torch.nn.Module, args: Any, output: Any) -> None:
            nonlocal held
            if module in run.names:
                held += sum(tensor.numel() for _, tensor in tensors((args, output)))
                has_room = held < _MOST_HELD_VALUES or module is self._module
                calls.append(_Call(module, *(_copied((args, output)) if has_room else (None, None))))

        ready = self._ready(split)
        seed_globals(seed)
        run.device.seed(seed)
        budget.require_time()
        try:
            with ready, torch.no_grad(), register_module_forward_hook(note):
                args, kwargs = _copied(inputs)
                with watch or contextlib.nullcontext(), warnings.catch_warnings(record=True):
                    self._module(*args, **kwargs)
        except Exception as error:
            raise _Failed(Failure.caught(error)) from None
        return calls


class _Shapes(TorchDispatchMode):
    """Notes the products and the statistics that are taken, to tell whether any runs over the batch."""

    def __init__(self) -> None:
        super().__init__()
        self._notes: list[tuple[str, torch.Size]] = []

    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operation(*args, **(kwargs or {}))
        if (name := operation_name(operation)) in _STATISTICS or name in ("mm", "_cdist_forward", "_euclidean_dist"):
            self._notes.append((name, next(tensors_in(result)).shape))
        return result

    def compares(self, small: _Shapes) -> bool:
        for (name, shape), (_, other) in zip(self._notes, small._notes, strict=False):
            following = sum(a * SIZES[1] == b * SIZES[0] for a, b in zip(shape, other, strict=False))
            if following == 0 if name in _STATISTICS else following == 2:
                return True
        return False


def _copied(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.detach().clone()
    parts = children(value)
    return (
        rebuilt(value, {name: _copied(part) for name, part in parts.items()}) if parts and _is_plain(value) else value
    )


def _is_plain(value: Any) -> bool:
    return isinstance(value, list | tuple | dict) or hasattr(value, "__dataclass_fields__") or hasattr(value, "keys")


def _batch_axes(large: torch.Tensor, small: torch.Tensor) -> list[int]:
    if not is_plain(large) or large.ndim != small.ndim:
        return []
    return [axis for axis, sizes in enumerate(zip(large.shape, small.shape, strict=True)) if sizes == SIZES]


def _take(large: Any, small: Any, rows: list[int]) -> Any:
    if isinstance(large, torch.Tensor) and isinstance(small, torch.Tensor):
        if len(axes := _batch_axes(large, small)) == 1:
            return large.index_select(axes[0], torch.tensor(rows, device=large.device))
        if large.shape != small.shape or not torch.equal(large, small):
            raise Skip(_NO_BATCH_AXIS)
        return large
    if isinstance(large, list | tuple) and isinstance(small, list | tuple) and (len(large), len(small)) == SIZES:
        return type(large)(large[row] for row in rows)
    parts, small_parts = children(large), children(small)
    if parts is None or small_parts is None:
        if not isinstance(large, type(None) | bool | int | float | str) and large is not small:
            raise Skip(_NO_BATCH_AXIS)
        return large
    if parts.keys() != small_parts.keys():
        raise Skip(_NO_BATCH_AXIS)
    return rebuilt(large, {name: _take(part, small_parts[name], rows) for name, part in parts.items()})


def _differs(plain: Any, changed: Any, small: Any, rows: list[int], compared: Any) -> bool:
    """Whether the `compared` rows of `changed` are not those of `plain` that they were made from."""
    for before, after, axis in _aligned(plain, changed, small):
        expected = before.movedim(axis, 0)[rows][list(compared)].double().nan_to_num(0, 0, 0)
        actual = after.movedim(axis, 0)[list(compared)].double().nan_to_num(0, 0, 0)
        finite = before.double().nan_to_num(0, 0, 0).clamp(-1e4, 1e4)
        rounding = max(_LEAST_ROUNDING, _ROUNDING_STEPS * torch.finfo(before.dtype).eps) * finite.abs().max()
        if (expected - actual).abs().max() > max(
            rounding.item(), _NOTABLE_SHARE * finite.std(axis).mean().item(), 1e-7
        ):
            return True
    return False


def _aligned(plain: Any, changed: Any, small: Any) -> Iterator[tuple[torch.Tensor, torch.Tensor, int]]:
    if isinstance(plain, list) and len(plain) == SIZES[0]:
        return  # a detector's boxes, whose number is no batch axis
    others, smaller = dict(tensors(changed)), dict(tensors(small))
    for name, before in tensors(plain):
        if name in others and name in smaller and before.is_floating_point() and before.numel():
            if len(axes := _batch_axes(before, smaller[name])) == 1 and before.shape == others[name].shape:
                yield before, others[name], axes[0]
