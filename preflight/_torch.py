"""Every private name of torch that preflight uses, so that a new release breaks this file alone."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch._subclasses.fake_tensor import DataDependentOutputException, FakeTensorMode
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.loss import _Loss as LossModule
from torch.utils import _device, _python_dispatch
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker

__all__ = ["BatchNorm", "DataDependentOutputException", "FakeTensorMode", "LossModule"]

# Where the autograd engine is entered: past every `__torch_function__`, and before any of the graph runs.
BACKWARD_ENTRY = torch.autograd, "_engine_run_backward"


class TorchDispatchMode(_python_dispatch.TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # steps run eagerly, and guarding against the compiler would import it, which takes seconds


def eagerly() -> contextlib.AbstractContextManager[Any]:
    """Run compiled code without its compiler. If that has not been imported, nothing is compiled."""
    return torch.compiler.set_stance("force_eager") if "torch._dynamo" in sys.modules else contextlib.nullcontext()


def is_compiled(module: torch.nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or getattr(module, "_compiled_call_impl", None) is not None


def acts_on_its_gradient(parameter: torch.Tensor) -> bool:
    """As one does whose optimizer steps inside backward."""
    return bool(parameter._post_accumulate_grad_hooks)


@contextlib.contextmanager
def after_every_module(hook: Callable[..., Any]) -> Iterator[None]:
    """A global forward hook that gets keyword arguments. torch's own handle leaves a mark of such a hook behind."""
    with torch.nn.modules.module.register_module_forward_hook(hook, with_kwargs=True) as handle:
        try:
            yield
        finally:
            torch.nn.modules.module._global_forward_hooks_with_kwargs.pop(handle.id, None)


def default_device() -> torch.device | None:
    """That of the innermost `with torch.device(...)`."""
    modes = reversed(torch.overrides._get_current_function_mode_stack())
    return next((mode.device for mode in modes if isinstance(mode, _device.DeviceContext)), None)


def replace_tensors(module: torch.nn.Module, change: Callable[[torch.Tensor], torch.Tensor]) -> None:
    """Exchange the parameters and buffers themselves, past any hook or property."""
    for part in module.modules():
        for table in (part._parameters, part._buffers):
            for name, tensor in list(table.items()):
                if tensor is not None:
                    table[name] = change(tensor)  # type: ignore[assignment]


def default_store() -> Any:
    return torch.distributed.distributed_c10d._get_default_store()


def start_fake_group(rank: int, size: int) -> None:
    """A process group that knows its rank and size, and whose collectives do nothing."""
    importlib.import_module("torch.testing._internal.distributed.fake_pg")  # this registers the backend
    torch.distributed.init_process_group("fake", rank=rank, world_size=size, store=torch.distributed.HashStore())


def as_kernel(operation: Any) -> bool:
    """Whether this is an operation as the dispatcher knows it, not a function that a user calls."""
    return isinstance(operation, torch._ops.OpOverload)


def written_arguments(operation: Any) -> list[str]:
    return [a.name for a in operation._schema.arguments if a.alias_info is not None and a.alias_info.is_write]


_asked_of_worker: set[str] = set()


class _WatchedWorkerInfo(worker.WorkerInfo):
    def __getattribute__(self, name: str) -> Any:
        _asked_of_worker.add(name)
        return super().__getattribute__(name)


def asked_of_worker() -> set[str]:
    """The attributes of `get_worker_info()` that have been read since `become_worker`."""
    return set(_asked_of_worker)


def become_worker(number: int, count: int, seed: int, dataset: Any) -> None:
    """Make `get_worker_info()` answer in this process as it does in a DataLoader's worker."""
    worker._worker_info = _WatchedWorkerInfo(id=number, num_workers=count, seed=seed, dataset=dataset)
    _asked_of_worker.clear()


def take_persistent_workers(loader: DataLoader) -> object:
    """Make a forked copy of a loader start its own workers. Keep the result: its finalizer stops the original's."""
    iterator, loader._iterator = loader._iterator, None
    return iterator


def operation_name(operation: Any) -> str:
    """`add_` for `aten.add_.Tensor`."""
    return str(operation._schema.name).partition("::")[2]


def named_arguments(operation: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    """A dispatched operation's arguments by the names in its schema, with the defaults filled in."""
    schema = operation._schema.arguments
    defaults = {argument.name: argument.default_value for argument in schema if argument.has_default_value()}
    return defaults | dict(zip((argument.name for argument in schema), args, strict=False)) | kwargs
