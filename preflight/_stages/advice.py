"""The `step` function to write, where `inputs`, `targets` and `loss` do not describe the job."""

from __future__ import annotations

import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from preflight._core import debug
from preflight._core.words import listed
from preflight._loop.generated import GeneratedLoop
from preflight._loop.trial import TrialSpec
from preflight._step.diagnose import Advice
from preflight._step.failures import Cause, StepFailure
from preflight._step.wiring import Inputs, WiredStep, parameters_of
from preflight._system.patch import patched
from preflight._tensors.fields import children, pick

_NOISE_NAMES = ("z", "noise", "latent", "latents")  # what a generator calls its input
_DATA_NAMES = ("x", "y", "data", "real", "image", "images", "target", "targets", "label", "labels")  # and a loss, data
_MOST_PARTS = 8  # of a model's output: the loss is run for each place that the batch could take among them
_MOST_LISTED = 8  # fields in a comment of the sketch, which should stay one line
_AS_IN_TRAINING = "as your training loop does"


@dataclass(frozen=True)
class _Value:
    code: str  # that gives it, in the step
    value: Any


_Sketch = tuple[str, list[str]]  # what is wrong, and the function's body


def advise(
    loop: GeneratedLoop, split: str, batch: Any, failure: StepFailure | None = None, cause: Cause = "other"
) -> Advice | None:
    """Says what to write if the wiring explains a failure of every batch. Without one, the loss lacks its target."""
    wired = loop.job.steps[split]
    if not isinstance(wired, WiredStep) or cause not in ("other", "shape"):
        return None
    if failure is None or failure.phase == "loss":
        sketch = _sketch_by_running(loop, split, wired, batch, failure is None or _is_bad_call(failure))
    else:
        sketch = _sketch_for_model(loop.job.model, wired, batch, failure, cause)
    if sketch is None:
        return None
    problem, body = sketch
    key = "step" if split == "train" else "val_step"
    if loop.job.borrowed:
        how = f"pass {key}={key} in place of inputs and targets, with a function like this"
    else:
        how = f"set `{key}: FILE.py:{key}` in place of `inputs`, `targets` and `loss`, with a function like this"
    if any("loss_fn(" in line for line in body):
        how += ", where loss_fn is your loss"
    return Advice(problem, "\n".join([f"{how}:", f"def {key}(model, batch):", *(f"    {line}" for line in body)]))


def _is_bad_call(failure: StepFailure) -> bool:
    """Return whether the arguments were refused before any code ran."""
    return failure.what == "TypeError" and not failure.frames


def _sketch_for_model(model: Any, wired: WiredStep, batch: Any, failure: StepFailure, cause: Cause) -> _Sketch | None:
    fields = [_field(batch, str(name)).code for name in children(batch) or [""]]
    first = next(iter(parameters_of(model)), "")
    if [frame.function for frame in failure.frames] == ["_forward_unimplemented"]:
        parts = [_part_of(model, name) for name, _ in model.named_children()]
        return "The model has no forward: it only holds other models.", [
            f"data = {fields[0]}",
            f"return ...  # the loss, from {listed(parts) or 'the model'}, {_AS_IN_TRAINING}",
        ]
    if _is_bad_call(failure):
        takes = parameters_of(model)
        named = [name for name in takes if isinstance(batch, Mapping) and name in batch]
        given = [f"{name}={_field(batch, name).code}" for name in named] or fields[: len(takes)]
        return f"The model takes ({', '.join(takes)}), which `inputs` does not give it.", [
            f"output = model({', '.join(given + ['...'] * (not named and len(takes) > len(fields)))})",
            f"return ...  # the loss, {_AS_IN_TRAINING}; the batch has {listed(fields, _MOST_LISTED)}",
        ]
    if cause == "shape" and wired.is_guessed and first in _NOISE_NAMES and first not in (children(batch) or ()):
        return f"The model takes noise ({first}), as a generator does, and was given the data.", [
            f"real = {fields[0]}",
            "fake = model(torch.randn(len(real), ..., device=real.device))  # the noise's shape",
            f"return ...  # the loss, from real and fake, {_AS_IN_TRAINING}",
        ]
    return None


def _sketch_by_running(loop: GeneratedLoop, split: str, wired: WiredStep, batch: Any, bad_call: bool) -> _Sketch | None:
    sketches = []

    def probe(model: Any, moved: Any) -> None:
        sketches.append(_sketch_for_loss(model, wired, moved, bad_call))

    with patched([(loop.step, "job", dataclasses.replace(loop.job, steps={split: probe}))]):
        failure = loop.try_batch(batch, TrialSpec(split, 0)).failure
    loop.reset()
    if failure:  # the model itself cannot be run in this way
        return _sketch_for_model(loop.job.model, wired, batch, failure, "shape")
    return sketches[-1]


def _sketch_for_loss(model: Any, wired: WiredStep, batch: Any, bad_call: bool) -> _Sketch | None:
    """Looks for the arguments, among the output's parts and the batch's fields, that the loss does take."""
    if wired.loss is None:
        return None
    inputs, target_fields = wired.roles(model, batch)
    output = wired.forward(model, batch, inputs)
    call = f"output = model({_arguments(model, wired, batch, inputs)})"
    parts, names = _parts(output), _parameters_of_loss(wired.loss)
    targets = [_field(batch, field) for field in target_fields]
    given = [_field(batch, field) for field in (inputs.values() if isinstance(inputs, dict) else inputs)]
    own = given[:1] if wired.is_guessed and _is_reconstructed(given, parts, targets, wired.loss) else []
    # One tensor and its targets are what has just failed.
    choices = [own] if isinstance(output, torch.Tensor) else [own, targets]
    for data in filter(None, choices):
        if arguments := next((each for each in _orders(parts, data, names) if _takes(wired.loss, each)), None):
            problems = ["The model returns several values, and the loss was given them as one."] * (len(parts) > 1)
            problems += ["The output is a reconstruction of the input, so the input is the target."] * (data is own)
            problem = " ".join(problems) or "The loss takes a part of the model's output."
            return problem, [call, f"return loss_fn({', '.join(argument.code for argument in arguments)})"]
    if not bad_call:
        return None
    problem = f"The loss takes ({', '.join(names)}), and `targets` gives it the output and {len(targets)} more."
    return problem, [call, f"return loss_fn(...)  # {', '.join(names)}, {_AS_IN_TRAINING}"]


def _is_reconstructed(given: list[_Value], parts: list[_Value], targets: list[_Value], loss: Any) -> bool:
    """Return whether an output has the input's shape, while the batch offers no target but one label a sample."""
    if not given or not isinstance(source := given[0].value, torch.Tensor) or source.ndim < 2:
        return False
    if isinstance(loss, torch.nn.CrossEntropyLoss | torch.nn.NLLLoss):  # a classifier's output fits only by chance
        return False
    if any(getattr(target.value, "ndim", 0) > 1 for target in targets):
        return False
    return any(part.value.numel() == source.numel() for part in parts)


def _orders(parts: list[_Value], data: list[_Value], names: list[str]) -> Iterator[list[_Value]]:
    """Yields lists of arguments, the likeliest first: all of the output with the data at each place, then one part."""
    named = [place for place, name in enumerate(names[: len(parts) + 1]) if name in _DATA_NAMES]
    if len(parts) > 1 and len(parts) + len(data) <= len(names):
        for place in dict.fromkeys([*named, 1, len(parts), 0]):
            yield [*parts[:place], *data, *parts[place:]]
    yield from ([part, *data] for part in parts)


def _takes(loss: Any, arguments: list[_Value]) -> bool:
    with debug.suppress(Exception):
        loss(*(argument.value for argument in arguments))
        return True
    return False


def _parts(output: Any) -> list[_Value]:
    if isinstance(output, torch.Tensor):
        return [_Value("output", output)]
    parts = (_Value(f"output{_access(output, key)}", part) for key, part in (children(output) or {}).items())
    return [part for part in parts if isinstance(part.value, torch.Tensor)][:_MOST_PARTS]


def _arguments(model: Any, wired: WiredStep, batch: Any, inputs: Inputs) -> str:
    if isinstance(inputs, dict):
        return ", ".join(f"{name}={_field(batch, field).code}" for name, field in inputs.items())
    stars = "**" if wired.unpacks(model, batch, inputs) else ""
    return stars + ", ".join(_field(batch, field).code for field in inputs)


def _field(batch: Any, field: str) -> _Value:
    code, holder = "batch", batch
    whole = field in map(str, children(batch) or ())  # a key may have a dot in it
    for name in [field] if whole else filter(None, field.split(".")):
        keys = {str(key): key for key in children(holder) or ()}
        code, holder = code + _access(holder, keys.get(name, name)), pick(holder, name)
    return _Value(code, holder)


def _access(holder: Any, key: Any) -> str:
    if isinstance(holder, Mapping):
        return f"[{key!r}]"
    return f"[{key}]" if str(key).isdecimal() else f".{key}"


def _part_of(model: Any, name: str) -> str:
    if isinstance(model, torch.nn.ModuleDict):
        return f"model[{name!r}]"
    return f"model{_access(model, name)}"


def _parameters_of_loss(loss: Any) -> list[str]:
    if isinstance(loss, torch.nn.Module):
        return parameters_of(loss)
    try:
        return list(inspect.signature(loss).parameters)
    except (TypeError, ValueError):  # compiled code has no signature
        return []
