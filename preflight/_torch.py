"""Every private name of torch that preflight uses, so that a new release breaks this file alone."""

from __future__ import annotations

from typing import Any

import torch
from torch._subclasses.fake_tensor import FakeTensorMode
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm
from torch.nn.modules.loss import _Loss as LossModule
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.data import DataLoader
from torch.utils.data._utils import worker

__all__ = ["BatchNorm", "FakeTensorMode", "LossModule", "TorchDispatchMode"]


def become_worker(number: int, count: int, seed: int, dataset: Any) -> None:
    """Make `get_worker_info()` answer in this process as it does in a DataLoader's worker."""
    worker._worker_info = worker.WorkerInfo(id=number, num_workers=count, seed=seed, dataset=dataset)


def take_persistent_workers(loader: DataLoader) -> object:
    """Make a forked copy of a loader start its own workers. Keep the result alive: its finalizer stops the original's."""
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


def storage_id(tensor: torch.Tensor) -> int:
    return int(tensor.untyped_storage()._cdata)
