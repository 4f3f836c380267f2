"""Step a model that belongs to a process group without the other ranks taking part."""

from __future__ import annotations

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy

from preflight._ranks.group import world_size
from preflight._system.patch import patched
from preflight._tensors.torch_internals import BatchNorm, TorchDispatchMode, replace_tensors


class NeedsOtherRanks(Exception):
    """The step was about to enter a collective."""


class NoCollectives(TorchDispatchMode):
    def __torch_dispatch__(self, operation: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if "c10d" in operation.namespace:
            raise NeedsOtherRanks(operation.name())
        return operation(*args, **(kwargs or {}))


def is_sharded(model: torch.nn.Module) -> bool:
    names = {kind.__name__ for part in (*model.modules(), *model.parameters()) for kind in type(part).__mro__}
    return bool(names & {"FullyShardedDataParallel", "FSDPModule", "DTensor", "DeepSpeedEngine"}) or any(
        hasattr(parameter, "ds_id") for parameter in model.parameters()
    )


@contextlib.contextmanager
def without_ddp(models: Iterable[torch.nn.Module], optimizers: Iterable[Any]) -> Iterator[None]:
    """Run the models without DDP's hooks and collectives. The caller's Snapshot puts the parameters back."""
    # DDP hooks each parameter, and counts every backward that reaches one. An alias has the storage but no hooks.
    aliases: dict[torch.Tensor, torch.Tensor] = {}

    def alias(tensor: torch.Tensor) -> torch.Tensor:
        if type(tensor) is not torch.nn.Parameter or is_lazy(tensor):
            return tensor
        if tensor not in aliases:
            aliases[tensor] = torch.nn.Parameter(tensor.data, tensor.requires_grad)
            vars(aliases[tensor]).update(vars(tensor))
        return aliases[tensor]

    # In one go, or a layer that two models share would get an alias of its alias.
    replace_tensors(torch.nn.ModuleList(models), alias)
    for each in optimizers:
        each.state = defaultdict(dict, {aliases.get(key, key): value for key, value in each.state.items()})
        for group in each.param_groups:
            group["params"] = [aliases.get(parameter, parameter) for parameter in group["params"]]
    forwards = [
        (DistributedDataParallel, "forward", lambda self, *args, **kwargs: self.module(*args, **kwargs)),
        (torch.nn.SyncBatchNorm, "forward", BatchNorm.forward),
    ]
    with patched(forwards):
        yield


def alone() -> contextlib.AbstractContextManager[Any]:
    """Return the context for a call of the model that the other ranks do not make."""
    return NoCollectives() if world_size() > 1 else contextlib.nullcontext()
