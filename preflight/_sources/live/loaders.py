"""From what a script iterates over to a plain DataLoader that can be read without using it up."""

from __future__ import annotations

import gc
import io
import itertools
import multiprocessing.connection
import multiprocessing.queues
import queue
import socket
import subprocess
import types
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler

from preflight._core.errors import ConfigError
from preflight._sources.live.wrappers import layers_of
from preflight._tensors.objects import attributes, reachable

_MOST_OBJECTS = 2000  # a stream's source is among its nearest objects, and its samples may be millions
_DRAINED = (
    *(queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue),
    *(multiprocessing.connection.Connection, socket.socket, subprocess.Popen),
)
# The builtin iterators that run code of their own, which may drain anything.
_RUNS_CODE = (types.GeneratorType, type(iter(int, 0)))


class _Batches(IterableDataset):
    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


def plain_loader(loader: Any, argument: str) -> DataLoader:
    if is_accelerated(loader):
        return _rebuilt(loader.base_dataloader)
    if isinstance(loader, DataLoader):
        return loader
    if isinstance(loader, Dataset | str | bytes | dict) or not isinstance(loader, Iterable):
        raise ConfigError(f"{argument} is a {type(loader).__name__}: pass the DataLoader that training iterates over")
    batches: Any = loader if isinstance(loader, list | tuple) else _Batches(loader)
    return DataLoader(batches, batch_size=None, collate_fn=_unchanged)


def is_accelerated(loader: Any) -> bool:
    return "base_dataloader" in getattr(loader, "__dict__", {})


def wrapped_layers(loader: Any) -> list[Any]:
    """Returns a wrapper's layers down to its DataLoader. Empty for a DataLoader, and for what must be read whole."""
    layers = layers_of(loader)
    if len(layers) < 2:
        return []
    inner = set(map(id, attributes(layers[-1]).values()))  # Fabric's wrapper holds all of these too
    own = [part for wrapper in layers[:-1] for part in attributes(wrapper).values() if id(part) not in inner]
    # A copy of the wrapper would share its live iterator or its queue.
    return [] if any(_is_used_up(part, False, set()) for part in own) else layers


def one_shot_part(loader: DataLoader, is_forked: bool = True) -> str | None:
    """Returns what a read would use up, even in a forked process: a generator may be draining a pipe or a queue."""
    if not isinstance(loader.dataset, IterableDataset):
        return None
    for path, value in reachable({"dataset": loader.dataset}, most=_MOST_OBJECTS):
        # A dataset that is its own iterator starts anew in `__iter__`, or else stays as it is in this process.
        if value is not loader.dataset and _is_used_up(value, is_forked, {id(loader.dataset)}):
            return f"{path} ({type(value).__name__})".replace("dataset.batches", "the loader")
    return None


def _is_used_up(value: Any, is_forked: bool, seen: set[int]) -> bool:
    kind = type(value)
    if issubclass(kind, io.IOBase):
        return not value.closed and value.readable() and not value.seekable()
    if not issubclass(kind, Iterator) or kind is itertools.count:
        return issubclass(kind, _DRAINED)
    if not is_forked or kind in _RUNS_CODE or kind.__module__ not in ("builtins", "itertools", "collections"):
        return True
    # A fork has its own copy of this iterator, so all depends on what the iterator draws from.
    seen.add(id(value))
    sources = (part for _, part in reachable({"": gc.get_referents(value)}, most=_MOST_OBJECTS) if id(part) not in seen)
    return any(_is_used_up(part, is_forked, seen) for part in sources)


def _unchanged(batch: Any) -> Any:
    return batch


def _rebuilt(loader: DataLoader) -> DataLoader:
    """Leave out Accelerate's parts, which talk to the other ranks, and torchdata's, which note each read."""
    dataset, batcher = loader.dataset, loader.batch_sampler
    if type(dataset).__name__ == "IterableDatasetShard":
        dataset = dataset.dataset  # type: ignore[attr-defined]
    if type(batcher).__name__ == "BatchSamplerShard":
        batcher = batcher.batch_sampler  # type: ignore[union-attr]
    names = ("num_workers", "collate_fn", "worker_init_fn", "multiprocessing_context", "prefetch_factor")
    options = {name: getattr(loader, name) for name in (*names, "persistent_workers", "pin_memory", "timeout")}
    if isinstance(dataset, IterableDataset):
        return DataLoader(dataset, loader.batch_size, drop_last=loader.drop_last, **options)
    if batcher is None:
        return DataLoader(dataset, None, sampler=loader.sampler, **options)
    if not isinstance(batcher, BatchSampler) or not type(batcher).__module__.startswith(("torch.", "torchdata.")):
        return DataLoader(dataset, batch_sampler=batcher, **options)
    sampler: Any = batcher.sampler
    if type(sampler).__name__ in ("SeedableRandomSampler", "RandomSampler") and type(sampler) is not RandomSampler:
        sampler = RandomSampler(sampler.data_source, sampler.replacement, sampler.num_samples)
    return DataLoader(dataset, batcher.batch_size, sampler=sampler, drop_last=batcher.drop_last, **options)


def readable(loader: DataLoader) -> DataLoader | str:
    """Return a loader that a script iterates in the form that can be scanned, or else why none can."""
    if part := one_shot_part(loader):
        return f"to read it would use up {part}"
    parts = loader.dataset, loader.batch_sampler, getattr(loader.batch_sampler, "sampler", None)
    has_state = any(type(part).__module__.startswith(("accelerate.", "torchdata.")) for part in (loader, *parts))
    return _rebuilt(loader) if has_state else loader
