"""Does one read disturb another in the same process? Shared buffers, and data that is changed in place."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from preflight._core import budget, debug
from preflight._core.failure import Failure
from preflight._data.batches import Batches
from preflight._data.chunks import stream_from
from preflight._data.rereading import can_read, difference, digests_of, read_alike, read_seeded
from preflight._data.split import Split
from preflight._readers.context import WorkerContext
from preflight._readers.pool import Readers, call
from preflight._readers.reader import ReaderDied
from preflight._tensors.digests import Digests, array_digest, digests
from preflight._tensors.fields import as_array
from preflight._tensors.objects import reachable

_MOST_HELD = 1024  # samples at once; no dataset takes turns among more buffers
_MOST_BATCHES = 16  # a reused buffer shows in nearly every batch
_MOST_COLLATED = 8  # a collate function that changes its samples does so in a small batch too
_RETRIES = 8  # a second read that fails this often in a row does not fail by chance
# What a dataset stores is searched far and wide, since it may be one record among many that has changed.
_WIDEST_STORE, _MOST_STORED = 10**6, 300_000
_MOST_HASHED_BYTES = 2**31  # a map of a file may be far larger than the memory


@dataclass
class Aliasing:
    field: str | None
    overwritten: bool = False  # a sample changed when another was read
    stored_in: str | None = None  # what a read changed in the dataset
    failure: Failure | None = None  # of the second read
    spreads: bool = False  # the change shows in other samples too
    by_collation: bool = False  # it is the collate function that changes what is stored


def find_aliasing(split: Split, indices: list[int]) -> Aliasing | None:
    plan = split.plan
    with contextlib.suppress(ReaderDied), contextlib.closing(split.pools.fresh_readers()) as readers:
        if split.is_stream:
            held = min(max(2, plan.batch_size), _MOST_HELD, split.records.described)
            return call(readers, watch_stream, held)  # type: ignore[no-any-return]
        any_pair = plan.order == "shuffled" or plan.batch_size == 1
        aliasing: Aliasing | None = call(readers, read_twice, indices, any_pair)
        if aliasing is None:
            return _in_batches(split, readers)
        budget.lift_end()
        if aliasing.stored_in and not split.pools.is_in_process:
            with split.pools.new() as after, split.pools.new() as alone:
                second = call(after, read_alike, indices[:2]).get(indices[1])
                aliasing.spreads = second != call(alone, read_alike, indices[1:2]).get(indices[1])
        return aliasing
    return None


def read_twice(context: WorkerContext, indices: list[int], any_pair: bool) -> Aliasing | None:
    """See whether a second read gives the same. `any_pair`: any sample that overwrites another matters."""
    deadline = budget.QUICK_PROBE.start()
    for index, other in zip(indices[::2], indices[1::2], strict=False):
        try:
            first, overwritten = _hold(context, [index, other])
        except Exception as error:
            debug.record(error)
            continue
        if overwritten and any_pair:
            return overwritten
        try:
            name = difference(first, digests_of(context, read_seeded(context, index)))
        except Exception as error:
            if not any(can_read(context, index) for _ in range(_RETRIES)):
                return Aliasing(None, failure=Failure.caught(error))
            continue
        if name is not None:
            stored = list(_stored_data(context))
            before = [_fingerprint(value) for _, value in stored]
            can_read(context, index)
            changed = (path for (path, value), old in zip(stored, before, strict=True) if _fingerprint(value) != old)
            return Aliasing(name, stored_in=path) if (path := next(changed, None)) else None
        if deadline.passed:
            break
    return None


def hold_through(context: WorkerContext, batches: list[list[int]]) -> Aliasing | None:
    """Hold each batch's first sample while the rest are read: a dataset may take turns among too few buffers."""
    deadline = budget.QUICK_PROBE.start()
    for indices in batches:
        with debug.suppress(Exception):
            if overwritten := _hold(context, indices)[1]:
                return overwritten
        if deadline.passed:
            break
    return None


def collate_twice(context: WorkerContext, indices: list[int]) -> Aliasing | None:
    """See whether collation changes stored samples. A change that is neither repeated nor noticed is harmless."""
    try:
        samples = [read_seeded(context, index) for index in indices]
        before, fields = digests_of(context, samples[0]), digests_of(context, context.collate(list(samples))).keys()
        after = digests_of(context, samples[0])
        if (name := difference(before, after)) is None:
            return None
        samples = [read_seeded(context, index) for index in indices]
        if digests_of(context, samples[0]).get(name) != after.get(name):
            return None  # each read makes a new sample
    except Exception as error:
        debug.record(error)
        return None
    found = Aliasing(name, stored_in="the stored sample", by_collation=True)
    try:
        is_alike = digests_of(context, context.collate(list(samples))).keys() == fields
    except Exception as error:
        return replace(found, failure=Failure.caught(error))
    return None if is_alike and digests_of(context, samples[0]).get(name) == after.get(name) else found


def watch_stream(context: WorkerContext, count: int) -> Aliasing | None:
    """See whether a stream overwrites the samples that it has given. Runs in a reader."""
    held, deadline = list[tuple[Any, Digests]](), budget.SHORT_PROBE.start()
    with debug.suppress(Exception):
        for sample in stream_from(context, 0, count):
            held.append((sample, digests(sample)))
            if deadline.passed and len(held) > 1:
                break
    changes = (difference(first, digests_of(context, sample)) for sample, first in held)
    name = next((name for name in changes if name is not None), None)
    return None if name is None else Aliasing(name, overwritten=True)


def _in_batches(split: Split, readers: Readers) -> Aliasing | None:
    """Find what shows only in a whole batch: too few buffers, or a collate function that changes samples."""
    drawn = itertools.islice(Batches(split).epoch(split.settings.seed, budget.SHORT_PROBE.start()), _MOST_BATCHES)
    batches = [list(dict.fromkeys(batch))[:_MOST_HELD] for batch in drawn if batch]
    aliasing: Aliasing | None = None
    if split.plan.batch_size > 1:
        with contextlib.suppress(ReaderDied):
            aliasing = call(readers, hold_through, batches)
    if aliasing is None and batches and not split.has_default_collate:
        aliasing = call(readers, collate_twice, batches[0][:_MOST_COLLATED])
    return aliasing


def _hold(context: WorkerContext, indices: list[int]) -> tuple[Digests, Aliasing | None]:
    """Return the first sample's digests, and whether reading the others changes it."""
    held, deadline = read_seeded(context, indices[0]), budget.QUICK_PROBE.start()
    first = digests_of(context, held)
    for index in indices[1:]:
        context.read(index)
        if deadline.passed:
            break
    name = difference(first, digests_of(context, held))
    if name is None or (context.reads_many and not _repeats_in_batch(context, indices, name)):
        return first, None
    return first, Aliasing(name, overwritten=True)


def _repeats_in_batch(context: WorkerContext, indices: list[int], name: str) -> bool:
    """Return whether one batch's samples share a buffer. `__getitems__` may reuse one from batch to batch."""
    samples = context.read_many(indices) if context.lists_samples else []
    return len({digests_of(context, sample).get(name) for sample in samples}) < len(samples)


def _stored_data(context: WorkerContext) -> Iterator[tuple[str, Any]]:
    for path, value in reachable({"dataset": context.loader_parts.dataset}, width=_WIDEST_STORE, most=_MOST_STORED):
        if type(value) in (list, dict) or (
            isinstance(value, np.ndarray | torch.Tensor) and value.nbytes < _MOST_HASHED_BYTES
        ):
            yield path, value


def _fingerprint(value: Any) -> object:
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return [item for item in items if isinstance(item, int | float | str) and item == item]
    return None if (array := as_array(value)) is None else array_digest(array)
