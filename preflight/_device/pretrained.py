"""Build what Transformers' `from_pretrained` would give, from the model's config file alone and without storage."""

from __future__ import annotations

import contextlib
import copy
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch

from preflight._core import debug
from preflight._system.containment.stand_ins import on_import
from preflight._system.patch import patched

_CHOOSING_KERNELS = ("attn_implementation", "experts_implementation")
_NEEDS_CUDA = "flash_attention"  # it holds what torch's own fused attention does


@dataclass
class Pretrained:
    """A call of `from_pretrained` that has not been made."""

    name: str
    model_class: str  # as a config's `_target_` names it
    weight_bytes: int  # as they are read, before any quantisation
    load: Callable[[], Any]
    without_storage: Callable[[], Any]


_deciders: list[Callable[[Pretrained], Any]] = []
_placer: Callable[[torch.nn.Module], None] | None = None


def placed_by(place: Callable[[torch.nn.Module], None]) -> contextlib.AbstractContextManager[None]:
    """Have a model that `from_pretrained` would put on a GPU be loaded on the CPU, and then given to `place`."""
    return patched([(sys.modules[__name__], "_placer", place)])


@contextlib.contextmanager
def intercepted(decide: Callable[[Pretrained], Any]) -> Iterator[None]:
    """Have `from_pretrained` return what `decide` does. Transformers need not have been imported yet."""
    install()
    _deciders.append(decide)
    try:
        yield
    finally:
        _deciders.pop()


@functools.cache
def install() -> None:
    """Stand in front of `from_pretrained`. It must be done before anyone takes hold of that method."""

    def replace(module: Any) -> None:
        real = module.PreTrainedModel.from_pretrained.__func__

        @functools.wraps(real)
        def from_pretrained(cls: Any, pretrained_model_name_or_path: Any, *args: Any, **options: Any) -> Any:
            name, planned = pretrained_model_name_or_path, None
            load = functools.partial(_load, functools.partial(real, cls, name, *args), options)
            if _deciders and name is not None and not args:
                with debug.suppress(Exception):  # the real call will say what is wrong, if anything is
                    planned = _plan(cls, name, options, load)
            return _deciders[-1](planned) if planned else load()

        module.PreTrainedModel.from_pretrained = classmethod(from_pretrained)

    on_import("transformers.modeling_utils", replace)


def _load(real: Callable[..., Any], options: dict[str, Any]) -> Any:
    where = options.get("device_map")
    places = where.values() if isinstance(where, dict) else [where]
    is_for_gpu = all(str(place) not in ("cpu", "disk", "meta") for place in places)
    if _placer is None or not is_for_gpu or (where is None and options.get("quantization_config") is None):
        return real(**options)
    result = real(**options | {"device_map": "cpu"})
    model = result[0] if isinstance(result, tuple) else result
    if hasattr(model, "hf_device_map"):
        model.hf_device_map = {"": torch.device("cuda", 0)}
    _placer(model)
    return result


def _plan(cls: Any, name: Any, options: dict[str, Any], load: Callable[[], Any]) -> Pretrained:
    transformers = sys.modules["transformers"]
    config = options.get("config")
    if isinstance(config, transformers.PretrainedConfig):
        config, unused = copy.deepcopy(config), options
    else:
        own = ("config", "dtype", "torch_dtype", "quantization_config", *_CHOOSING_KERNELS)
        given = {key: value for key, value in options.items() if key not in own}
        config, unused = cls.config_class.from_pretrained(config or name, return_unused_kwargs=True, **given)
    config.name_or_path = str(name)
    passed = {key: value for key, value in unused.items() if key in inspect.signature(cls.__init__).parameters}
    passed |= {key: options[key] for key in _CHOOSING_KERNELS if _NEEDS_CUDA not in str(options.get(key, _NEEDS_CUDA))}
    passed.pop("config", None)
    dtype = _dtype_of(options, config, transformers.__version__)
    with torch.device("meta"), patched([(sys.modules[__name__], "_deciders", [])]):
        model = cls._from_config(config, **passed, **{_dtype_name(config): dtype})

    def without_storage() -> Any:
        _quantise(model, options.get("quantization_config"))
        return (model.eval(), {}) if options.get("output_loading_info") else model.eval()

    owner = "transformers" if cls.__module__.startswith("transformers.") else cls.__module__
    weight_bytes = sum(weight.nbytes for weight in model.parameters())
    return Pretrained(str(name), f"{owner}.{cls.__name__}", weight_bytes, load, without_storage)


def _dtype_name(config: Any) -> str:
    """Ask the class, where `torch_dtype` became an alias: an instance has any key that its file has."""
    return "dtype" if hasattr(type(config), "torch_dtype") or not hasattr(config, "torch_dtype") else "torch_dtype"


def _dtype_of(options: dict[str, Any], config: Any, version: str) -> torch.dtype:
    dtype = options.get("dtype") or options.get("torch_dtype") or (None if version.startswith("4.") else "auto")
    if dtype == "auto":  # where the config does not say, only the weights would
        dtype = getattr(config, _dtype_name(config))
    return getattr(torch, dtype) if isinstance(dtype, str) else dtype or torch.get_default_dtype()


def _quantise(model: Any, asked: Any) -> None:
    """Put quantised layers in, as loading does. bitsandbytes then packs their weights, which needs only the shapes."""
    from transformers.quantizers import AutoHfQuantizer

    if (stored := getattr(model.config, "quantization_config", None)) is None and asked is None:
        return
    quantizer = AutoHfQuantizer.from_config(stored or asked, pre_quantized=False)
    if (method := quantizer.quantization_config.quant_method) != "bitsandbytes":
        raise NotImplementedError(f"weights that are quantised by {getattr(method, 'value', method)} cannot be counted")
    import bitsandbytes

    dtype = model.dtype
    with torch.device("meta"):
        quantizer.preprocess_model(model=model, dtype=dtype, device_map={"": "meta"})
    with patched([(bitsandbytes.functional, "name2qmap", {})]):  # it would keep its tables on the meta device
        for layer in model.modules():
            if isinstance(layer, bitsandbytes.nn.Linear4bit | bitsandbytes.nn.Linear8bitLt):
                for parameter in layer.parameters():
                    parameter.data = parameter.data.to(dtype)
                layer.weight._quantize("meta")  # type: ignore[attr-defined]
    model.hf_quantizer = quantizer
    quantizer.postprocess_model(model)
