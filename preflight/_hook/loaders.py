"""From what a script iterates over to a plain DataLoader that can be read without using it up."""

from __future__ import annotations

import io
import itertools
import multiprocessing.connection
import multiprocessing.queues
import queue
import socket
import subprocess
from collections.abc import Iterable, Iterator
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, Dataset, IterableDataset, RandomSampler

from preflight._data.objects import reachable
from preflight._errors import ConfigError

_DRAINED = (
    *(queue.Queue, queue.SimpleQueue, multiprocessing.queues.Queue, multiprocessing.queues.SimpleQueue),
    *(multiprocessing.connection.Connection, socket.socket, subprocess.Popen),
)


class _Batches(IterableDataset):
    def __init__(self, batches: Iterable[Any]) -> None:
        self.batches = batches

    def __iter__(self) -> Iterator[Any]:
        return iter(self.batches)


def plain_loader(loader: Any, argument: str) -> DataLoader:
    if is_accelerated(loader):
        return _without_accelerate(loader.base_dataloader)
    if isinstance(loader, DataLoader):
        return loader
    if isinstance(loader, Dataset | str | bytes | dict) or not isinstance(loader, Iterable):
        raise ConfigError(f"{argument} is a {type(loader).__name__}: pass the DataLoader that training iterates over")
    batches: Any = loader if isinstance(loader, list | tuple) else _Batches(loader)
    return DataLoader(batches, batch_size=None, collate_fn=_unchanged)


def is_accelerated(loader: Any) -> bool:
    return "base_dataloader" in getattr(loader, "__dict__", {})


def one_shot_part(loader: DataLoader) -> str | None:
    """What a read would use up, even in a forked process: a generator may be draining a pipe or a queue."""
    if not isinstance(loader.dataset, IterableDataset):
        return None
    for path, value in reachable({"dataset": loader.dataset}, most=2000):
        kind = type(value)
        if issubclass(kind, io.IOBase):
            drained = not value.closed and value.readable() and not value.seekable()
        else:
            drained = issubclass(kind, _DRAINED) or issubclass(kind, Iterator) and kind is not itertools.count
        # A dataset that is its own iterator starts anew in `__iter__`, or else stays as it is in this process.
        if drained and value is not loader.dataset:
            return f"{path} ({kind.__name__})".replace("dataset.batches", "the loader")
    return None


def _unchanged(batch: Any) -> Any:
    return batch


def _without_accelerate(loader: DataLoader) -> DataLoader:
    """Its loaders talk to the other ranks, and its shards only divide batches that are formed as usual."""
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
    if type(batcher) is not BatchSampler:
        return DataLoader(dataset, batch_sampler=batcher, **options)
    sampler: Any = batcher.sampler
    if type(sampler).__name__ == "SeedableRandomSampler":
        sampler = RandomSampler(sampler.data_source, sampler.replacement, sampler.num_samples)
    return DataLoader(dataset, batcher.batch_size, sampler=sampler, drop_last=batcher.drop_last, **options)
