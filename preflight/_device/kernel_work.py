"""Describe an operation that has run on the CPU as the kernel that CUDA would run for it."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch

from preflight._forecast.work import Kind, Precision, Product, Work
from preflight._hollow.kernels import is_channels_last, kernel_of
from preflight._tensors.fields import is_plain, tensors_in
from preflight._tensors.torch_internals import named_arguments, uses_tf32

# By a part of the operation's name. The first that matches counts.
_KINDS = {
    Kind.BATCH_NORM: ("batch_norm",),
    Kind.NORM: ("layer_norm", "group_norm", "rms_norm", "weight_norm"),
    Kind.SOFTMAX: ("softmax",),
    Kind.POOLING: ("pool", "upsample", "grid_sampler", "roi_", "im2col", "col2im"),
    Kind.INDEXING: ("index", "embedding", "gather", "scatter", "sort", "topk", "nll_loss", "cumsum", "take"),
    Kind.POINTWISE: ("_foreach", "_fused", "dropout", "fill", "zero", "ones", "full", "rand", "bernoulli", "normal"),
}
_REDUCTIONS = {"sum", "mean", "amax", "amin", "max", "min", "var", "std", "var_mean", "linalg_vector_norm", "argmax"}
_FIRST_FACTOR = {"mm": 0, "bmm": 0, "addmm": 1, "baddbmm": 1, "_scaled_mm": 0, "_int_mm": 0, "_grouped_mm": 0}
_LOOK_UPS = {"embedding", "index", "index_select", "gather", "nll_loss_forward", "nll_loss2d_forward"}
_ONLY_WRITE = {"copy_", "fill_", "zero_", "normal_", "uniform_", "bernoulli_"}
_PRECISIONS: dict[torch.dtype, Precision] = {torch.float64: "fp64", torch.float16: "fp16", torch.bfloat16: "bf16"}
_LIST_LAUNCH = 0.1  # for each tensor of a list that one kernel takes
_CUDNN_LAUNCHES = 2.0
_ATTENTION_PRODUCTS, _ATTENTION_BACKWARD_PRODUCTS = 2, 5
_CHANNELS = 8  # cuDNN pads a convolution's channels to a multiple of this


def work_of(operation: Any, args: Any, kwargs: Any, result: Any) -> list[Work]:
    kernel, name = kernel_of(operation), kernel_of(operation).name
    given, outputs = _plain((args, kwargs)), _plain(result)
    if kernel.is_alias or (kernel.is_blank and "empty" in name) or not (given or outputs) or name == "lift_fresh":
        return []
    precision = _PRECISIONS.get((given or outputs)[0].dtype, "fp32")
    read = [] if not kernel.reads else outputs if name in _LOOK_UPS else given[name in _ONLY_WRITE :]
    traffic = _bytes(read) + _bytes(outputs or kernel.targets(args, kwargs))
    if name in _FIRST_FACTOR:
        depth, (*count, rows, columns) = given[_FIRST_FACTOR[name]].shape[-1], outputs[0].shape
        product = Product(math.prod(count), rows, columns, depth)
        return [Work(Kind.PRODUCT, _with_tf32(precision, "matmul"), traffic, product)]
    if name in ("convolution", "convolution_backward"):
        return _of_a_convolution(named_arguments(operation, args, kwargs), outputs, _with_tf32(precision, "conv"))
    if "scaled_dot_product" in name:
        return [_of_attention(named_arguments(operation, args, kwargs), precision, traffic)]
    if name.startswith("mkldnn_rnn_layer"):
        return _of_an_lstm(given, _with_tf32(precision, "rnn"), is_backward=name.endswith("backward"))
    kind = Kind.WAIT if kernel.follows_values else _kind_of(name)
    if kind is Kind.BATCH_NORM:
        kind = Kind.BATCH_NORM_NHWC if is_channels_last(given[0]) else kind
        traffic += _bytes(read) * any(value is True for value in args)  # in training, it first reads them for the sums
    elif kind is None:
        large = [each for each in (*given, *outputs) if each.numel() > 1]
        is_dense = len({(each.shape, each.stride()) for each in large}) <= 1 or name in ("cat", "stack")
        kind = Kind.POINTWISE if is_dense else Kind.STRIDED
    listed = len(args[0]) if args and isinstance(args[0], list | tuple) else 0
    return [Work(kind, precision, traffic, launches=1 + listed * _LIST_LAUNCH)]


def workspace_of(operation: Any, args: Any, result: Any) -> int:
    """Return the bytes that CUDA's kernel holds while it runs, beside its operands and its result."""
    name = kernel_of(operation).name
    if name == "_softmax_backward_data":  # it first multiplies the gradient by the output
        return int(args[0].nbytes)
    if name.startswith("_scaled_dot_product") and name.endswith("backward"):  # the queries' gradient, in float32
        return int(args[1].numel() * torch.float32.itemsize)
    if name in ("convolution", "convolution_backward") and args[0].dtype != torch.float64:
        operands = [*args[:2], result] if name == "convolution" else list(args[:3])
        is_depthwise = min(operands, key=torch.numel).shape[1] == 1
        if not is_depthwise and not any(map(is_channels_last, operands)):  # tensor cores take channels last
            return sum(each.nbytes for each in operands)
    return 0


@functools.cache
def _kind_of(name: str) -> Kind | None:
    if name in _REDUCTIONS:
        return Kind.REDUCTION
    return next((kind for kind, parts in _KINDS.items() if any(part in name for part in parts)), None)


def _of_a_convolution(named: dict[str, Any], outputs: list[torch.Tensor], precision: Precision) -> list[Work]:
    """It is a product for its output or its input's gradient, and another for its weights' gradient."""
    source, weight, groups = named["input"], named["weight"], named["groups"]
    output = named["grad_output"] if "grad_output" in named else outputs[0]
    places = (source if named["transposed"] else output).numel() // max(1, weight.shape[0])
    columns, inputs, window = weight.shape[0] // groups, weight.shape[1], weight.shape[2:].numel()
    kinds = Kind.CONVOLUTION, Kind.CONVOLUTION_NHWC
    if groups > 1:
        kinds = (Kind.DEPTHWISE, Kind.DEPTHWISE_NHWC) if inputs == 1 else (Kind.GROUPED, Kind.GROUPED_NHWC)
    if groups == 1:
        inputs = math.ceil(inputs / _CHANNELS) * _CHANNELS
    kind, traffic = kinds[is_channels_last(source) or is_channels_last(weight)], _bytes([source, weight, output])
    products = [Product(groups, places, columns, inputs * window)]
    if "output_mask" in named:
        both = Product(groups, places, inputs, columns * window), Product(groups, columns, inputs * window, places)
        products = [product for product, is_wanted in zip(both, named["output_mask"], strict=False) if is_wanted]
    work = [Work(kind, precision, traffic, product, _CUDNN_LAUNCHES) for product in products]
    if named.get("bias") is not None:  # cuDNN leaves it to kernels of torch's own
        work.append(Work(Kind.STRIDED, precision, 2 * output.nbytes))
    elif "output_mask" in named and named["output_mask"][2]:
        work.append(Work(Kind.REDUCTION, precision, output.nbytes))
    return work


def _of_attention(named: dict[str, Any], precision: Precision, traffic: int) -> Work:
    (*heads, queries, width), keys = named["query"].shape, named["key"].shape[-2]
    products = _ATTENTION_BACKWARD_PRODUCTS if "grad_out" in named else _ATTENTION_PRODUCTS
    is_flash = named.get("attn_mask") is None and precision != "fp32"
    product = Product(products * math.prod(heads), queries, width, keys // (2 if named.get("is_causal") else 1))
    # In float32 it multiplies three times in TF32, which its kind's share allows for.
    kind = Kind.ATTENTION if is_flash else Kind.MASKED_ATTENTION
    return Work(kind, "tf32" if precision == "fp32" else precision, traffic, product, _CUDNN_LAUNCHES)


def _of_an_lstm(given: list[torch.Tensor], precision: Precision, is_backward: bool) -> list[Work]:
    """One product takes all positions' inputs. The state's has to wait for the position before."""
    (length, batch, width), (gates, hidden) = given[0].shape, given[2].shape
    inputs = Work(Kind.PRODUCT, precision, _bytes(given[:2]), Product(1, length * batch, gates, width))
    state = Work(Kind.RECURRENT, precision, given[2].nbytes, Product(1, batch, gates, hidden), launches=0.5)
    return [inputs, *[state] * length] * (2 if is_backward else 1)


def _with_tf32(precision: Precision, family: str) -> Precision:
    return "tf32" if precision == "fp32" and uses_tf32(family) else precision


def _plain(values: Any) -> list[torch.Tensor]:
    return [each for each in tensors_in(values) if is_plain(each)]


def _bytes(tensors: list[torch.Tensor]) -> int:
    """What is broadcast is read once."""
    return sum(
        each.itemsize * math.prod(size for size, step in zip(each.shape, each.stride(), strict=True) if step)
        for each in tensors
    )
