"""Stand-ins for the kernels that CUDA has and the CPU lacks, most of them in half precision."""

from __future__ import annotations

from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from preflight._device.refusals import HALVES
from preflight._tensors.fields import map_leaves, tensors_in
from preflight._tensors.torch_internals import operation_name

# On CUDA these reach cuDNN, whose kernel autocast runs in half precision.
_RECURRENT = {"lstm", "gru", "rnn_tanh", "rnn_relu"}
# A GPU adds these up in float32. Most CPUs take a hundred times as long in half precision.
_PRODUCTS = {"mm", "addmm", "bmm", "baddbmm", "convolution", "convolution_backward"}
_ATTENTION = {"scaled_dot_product_attention", "multi_head_attention_forward"}


def call(name: str, function: Any, args: Any, kwargs: Any) -> Any:
    """Run a function as the user calls it."""
    if name in _RECURRENT and torch.is_autocast_enabled("cuda"):
        with torch.autocast("cuda", enabled=False):
            result = _call_widened(function, args, kwargs)
        return _cast(result, (torch.float32,), torch.get_autocast_dtype("cuda"))
    if name in _ATTENTION and not torch.backends.cuda.math_sdp_enabled():  # the caller has chosen among CUDA's kernels
        with sdpa_kernel([SDPBackend.FLASH_ATTENTION, SDPBackend.MATH]):
            return function(*args, **kwargs)
    if half_of_transform(name, args):
        return _call_widened(function, args, kwargs)
    return function(*args, **kwargs)


def half_of_transform(name: str, args: Any) -> torch.dtype | None:
    """Return the half type of a Fourier transform's signal, if it has one."""
    if name == "stft" or (name.startswith("fft_") and not name.endswith("shift")):
        dtypes = {tensor.dtype for tensor in tensors_in(args)}
        if len(dtypes) == 1 and (dtype := dtypes.pop()) in HALVES:
            return dtype
    return None


def run_kernel(operation: Any, args: Any, kwargs: Any) -> Any:
    if (name := operation_name(operation)) in _PRODUCTS:
        dtypes = {tensor.dtype for tensor in tensors_in(args)}
        out_dtype = next((value for value in args if isinstance(value, torch.dtype)), None)
        if out_dtype or (len(dtypes) == 1 and dtypes <= set(HALVES) and "out" not in kwargs):
            operands = [value for value in args if value is not out_dtype] if out_dtype else args
            result = _call_widened(operation.overloadpacket.default, operands, _without_out(kwargs))
            result = _cast(result, (torch.float32,), out_dtype or dtypes.pop())
            return kwargs["out"].resize_as_(result).copy_(result) if "out" in kwargs else result
    try:
        return operation(*args, **kwargs)
    except NotImplementedError:
        halves = [tensor.dtype for tensor in tensors_in(args) if tensor.dtype in HALVES]
        if not halves or name.endswith("_") or name.startswith(("linalg", "_linalg")):
            raise
        return _cast(_call_widened(operation, args, kwargs), (torch.float32,), halves[0])


def _without_out(kwargs: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in kwargs.items() if name != "out"}


def _call_widened(function: Any, args: Any, kwargs: Any) -> Any:
    args, kwargs = _cast([list(args), kwargs], HALVES, torch.float32)
    return function(*args, **kwargs)


def _cast(values: Any, dtypes: tuple[torch.dtype, ...], dtype: torch.dtype) -> Any:
    return map_leaves(values, lambda v: v.to(dtype) if isinstance(v, torch.Tensor) and v.dtype in dtypes else v)
