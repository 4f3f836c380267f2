"""What arithmetic costs, from counts alone, so that a plan is the same on every machine.

One unit is about a second on two cores of a laptop.
"""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from preflight._core import budget
from preflight._tensors.fields import tensors_in
from preflight._tensors.torch_internals import operation_name

_OPERATION = 1e-5  # to dispatch one, with the Python around it
_ELEMENT = 3e-10  # to read or write one
_MULTIPLY_ADD = 2e-11
_GPU_SPEED = 50  # a T4's arithmetic and memory, which are the slowest in common use, beside those two cores
_UPDATE_OPERATIONS = 10  # that Adam makes on each parameter
CALL = 3e-4  # of a network, with its batch and the rest of a plain loop
WITH_BACKWARD = 3  # times a forward pass
COSTLY_STEP = 4  # past which the core repeats no step that it can do without
_MOST_PROBE = 20  # that one probe of a model may cost, at the default budget
TOO_COSTLY = "the model is too large to probe here, unless checks.budget_s is raised"

_PRODUCTS = {"mm": 0, "bmm": 0, "matmul": 0, "linear": 0, "addmm": 1, "baddbmm": 1}  # the first factor's position
_CONVOLUTIONS = ("convolution", "conv1d", "conv2d", "conv3d")
_MULTIPLYING = (*_PRODUCTS, *_CONVOLUTIONS, "scaled_dot_product", "_scaled_dot_product", "mkldnn_rnn_layer")


def cost_of(operation: Any, args: tuple[Any, ...], result: Any) -> float:
    if operation.is_view:
        return _OPERATION
    inputs, outputs = _plain(args), _plain(result)
    name = operation_name(operation)
    touched = outputs if "embedding" in name or "index" in name else inputs + outputs
    arithmetic = _ELEMENT * sum(each.numel() for each in touched) + _MULTIPLY_ADD * multiply_adds(
        operation, args, result
    )
    return _OPERATION + (arithmetic / _speed() if isinstance(arithmetic, float) else 0)  # an export's sizes are symbols


def cost_of_update(parameters: Iterable[torch.Tensor]) -> float:
    sizes = [each.numel() for each in parameters if each.grad is not None]
    return _UPDATE_OPERATIONS * (_OPERATION * len(sizes) + _ELEMENT * sum(sizes) / _speed())


def _speed() -> float:
    """The simulated GPU never starts CUDA."""
    return _GPU_SPEED if torch.cuda.is_initialized() else 1


def can_probe(cost: float) -> bool:
    return cost <= _MOST_PROBE * budget.current().scale


def _plain(values: Any) -> list[torch.Tensor]:
    return [each for each in tensors_in(values) if not each.is_nested]


def multiply_adds(operation: Any, args: tuple[Any, ...], result: Any) -> float:
    name = operation_name(operation)
    if operation.namespace != "aten" or not name.startswith(_MULTIPLYING):
        return 0
    if len(inputs := _plain(args)) < 2 or (output := next(iter(_plain(result)), None)) is None:
        return 0
    if name in _PRODUCTS:
        return output.numel() * inputs[_PRODUCTS[name]].shape[-1]
    if name in _CONVOLUTIONS:
        return output.numel() * inputs[1].shape[1:].numel()
    if name == "convolution_backward":
        return 2 * inputs[0].numel() * inputs[2].shape[1:].numel()
    if "scaled_dot_product" in name:
        return 2 * inputs[0].numel() * inputs[1].shape[-2]
    if name.startswith("mkldnn_rnn_layer"):
        return inputs[0].shape[:-1].numel() * (inputs[1].numel() + inputs[2].numel())
    return 0
