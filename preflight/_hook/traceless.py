"""Put back all that a check changes, however it ends."""

from __future__ import annotations

import contextlib
import multiprocessing
import random
import signal
import threading
import warnings
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from preflight._data import host
from preflight._data.objects import reachable
from preflight._gpu.weightless import weight_bytes
from preflight._job import Job
from preflight._ranks.group import world_size
from preflight._ranks.solo import alone
from preflight._step.state import Snapshot
from preflight._torch import acts_on_its_gradient


@contextlib.contextmanager
def process_restored() -> Iterator[None]:
    """The global generators and the warning filters, which some imports change."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        with warnings.catch_warnings(), torch.inference_mode(False):
            warnings.filterwarnings("ignore", ".* when there are global hooks on modules")  # those are preflight's
            yield
    finally:
        with _uninterrupted():
            random.setstate(states[0])
            np.random.set_state(states[1])
            torch.set_rng_state(states[2])


@contextlib.contextmanager
def objects_restored(job: Job, optimizer: Any, others: list[Any], moves: bool) -> Iterator[None]:
    """`moves`: the check will take the model to another device."""
    on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
    # The weights, their gradients and two moments. Without room for this copy no optimizer will step.
    weights = 4 * sum(map(weight_bytes, job.modules)) < host.available_memory()
    data = [part for loader in job.loaders.values() for part in (loader, loader.dataset)]
    others = [*others, *(loader.sampler for loader in job.loaders.values()), *_in_shared_memory(job)]
    before = Snapshot([*job.modules, optimizer, job.loss, *job.steps.values(), *others], weights, skip=data)
    try:
        for module in job.modules:
            module.zero_grad()  # or backward would add to the caller's
        if moves and optimizer is not None:
            getattr(optimizer, "state", {}).clear()
        hooked = job.model is not None and (world_size() > 1 or any(map(acts_on_its_gradient, job.model.parameters())))
        with alone(job.model, optimizer) if hooked else contextlib.nullcontext():
            yield
    finally:
        with _uninterrupted():
            before.restore()
            if on_gpus:
                torch.cuda.set_rng_state_all(on_gpus)
                torch.cuda.empty_cache()


def _in_shared_memory(job: Job) -> list[torch.Tensor]:
    """A reader's writes to these reach this process. Where other workers or ranks are running, they may be theirs."""
    if multiprocessing.active_children():
        return []
    held = reachable({name: loader.dataset for name, loader in job.loaders.items()}, most=2000, code=False)
    return [v for _, v in held if type(v) is torch.Tensor and v.is_cpu and v.layout == torch.strided and v.is_shared()]


@contextlib.contextmanager
def _uninterrupted() -> Iterator[None]:
    """A second Ctrl-C waits until everything is back."""
    if threading.current_thread() is not threading.main_thread() or signal.getsignal(signal.SIGINT) is None:
        yield
        return
    held = []
    before = signal.signal(signal.SIGINT, lambda number, _: held.append(number))
    try:
        yield
    finally:
        signal.signal(signal.SIGINT, before)
    if held:
        signal.raise_signal(signal.SIGINT)
