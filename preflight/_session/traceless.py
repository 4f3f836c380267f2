"""Put back all that a check changes, however it ends."""

from __future__ import annotations

import contextlib
import multiprocessing
from collections.abc import Iterator
from typing import Any

import torch

from preflight._device.device import Device
from preflight._ranks.group import world_size
from preflight._ranks.solo import without_ddp
from preflight._sources.live.arguments import device_of
from preflight._step.copies import COPIES_TO_RESTORE, has_room_for
from preflight._step.job import Job
from preflight._tensors.objects import reachable
from preflight._tensors.process_state import uninterrupted
from preflight._tensors.snapshot import Snapshot
from preflight._tensors.torch_internals import acts_on_its_gradient

_MOST_OBJECTS = 2000  # a dataset's tensors are among its nearest, and its samples may be millions


@contextlib.contextmanager
def objects_restored(job: Job, others: list[Any], is_thorough: bool = True) -> Iterator[None]:
    """Put back the job's objects. Unless `is_thorough`, leave out the weights and the insides of libraries' objects."""
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    weights = is_thorough and has_room_for(COPIES_TO_RESTORE, torch.nn.ModuleList(job.modules).parameters())
    data = [part for loader in job.loaders.values() for part in (loader, loader.dataset)]
    roots = [*job.modules, *job.optimizers.values(), job.loss, *job.steps.values(), *job.wrappers.values(), *others]
    roots += [loader.sampler for loader in job.loaders.values()]
    before = Snapshot(roots, weights, skip=data, libraries=is_thorough)
    try:
        yield
    finally:
        with uninterrupted():
            before.restore()
            if on_gpus:
                torch.cuda.set_rng_state_all(on_gpus)
                torch.cuda.empty_cache()


@contextlib.contextmanager
def ready_to_step(job: Job, device: Device) -> Iterator[None]:
    """Take the model out of the caller's run. Only inside `objects_restored`, or in a fork."""
    for module in job.modules:
        module.zero_grad()  # or backward would add to the caller's
    moves = device.simulated or device_of(job.model).partition(":")[0] != device.name.partition(":")[0]
    if moves:
        for each in job.optimizers.values():
            getattr(each, "state", {}).clear()
    hooked = world_size() > 1 or any(map(acts_on_its_gradient, job.named_parameters().values()))
    with without_ddp(job.models.values(), job.optimizers.values()) if hooked else contextlib.nullcontext():
        yield


@contextlib.contextmanager
def named_storages_restored(job: Job) -> Iterator[None]:
    """Put back the datasets' tensors that are shared by file name: the one kind of memory that a reader can change."""
    # Where other workers or ranks are running, a change may be theirs.
    is_exposed = torch.multiprocessing.get_sharing_strategy() == "file_system" and not multiprocessing.active_children()
    datasets = {name: loader.dataset for name, loader in job.loaders.items() if is_exposed}
    held = (value for _, value in reachable(datasets, most=_MOST_OBJECTS, code=False) if type(value) is torch.Tensor)
    before = Snapshot(
        [each for each in held if each.is_cpu and each.layout == torch.strided and each.is_shared()], False
    )
    try:
        yield
    finally:
        before.restore()
