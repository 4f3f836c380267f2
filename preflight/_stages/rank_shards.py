"""What one rank's loader gives in an epoch, in a form that can be compared with another's."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np
from torch.utils.data import DataLoader

from preflight._core import budget
from preflight._core.event_sink import EventSink
from preflight._core.failure import Failure
from preflight._core.settings import Settings
from preflight._data.ids import admit_ids
from preflight._data.plan import survey
from preflight._data.rereading import read_alike
from preflight._data.split import Split
from preflight._data.streams import StreamPass, read_stream
from preflight._ranks.launch import pretend
from preflight._readers.context import READING_MANY, WorkerContext
from preflight._readers.pool import Timeouts, call
from preflight._readers.reader import ReaderDied

_MOST_COMPARED = 20_000  # indices; ranks that read the same samples show it among their first
_MOST_DIGESTED = 4096  # the same for a stream, whose samples must be read to be compared
_MOST_KEYS = 1000  # enough to tell two datasets apart, and small enough to send
_SEEDS_PER_RANK = 1000  # more than any rank has workers
_SHARED_PER_REPEAT = 4  # a sampler that draws with replacement shares about twice as many as it repeats; doubled
_MOST_LISTED = 20_000_000  # a sampler lists all its indices before it gives the first


@dataclass
class RankShard:
    rank: int
    batch_count: int | None = None
    last_size: int | None = None
    samples: np.ndarray = field(default_factory=lambda: np.empty(0, np.uint64))  # the first ones' indices or digests
    dataset: object = None  # equal between ranks whose indices mean the same samples
    knows_ranks: bool = False  # it is a stream, or its sampler has a rank
    build_failure: Failure | None = None


def identity_of(split: Split) -> object:
    """Return the dataset's length and a few of its samples. None for a stream, whose samples have no fixed place."""
    if split.is_stream or not (length := split.plan.length):
        return None
    found, indices = [], split.plan.indices
    with split.pools.helper(Timeouts(*[split.pools.timeouts.read_s] * 2)) as helper:
        for place in sorted({0, len(indices) // 2, len(indices) - 1}):
            with contextlib.suppress(ReaderDied):
                found.append(call(helper, read_alike, [int(indices[place])]))
    return length, found, split.plan.keys and split.plan.keys[:_MOST_KEYS]


def shard_of(split: Split, rank: int, identity: object, seconds: float) -> RankShard:
    shard = RankShard(rank, split.plan.batch_count, split.plan.last_size, dataset=identity)
    samplers = split.loader.sampler, split.loader.batch_sampler, getattr(split.loader.batch_sampler, "sampler", None)
    shard.knows_ranks = split.is_stream or any(hasattr(sampler, "rank") for sampler in samplers)
    with contextlib.suppress(ReaderDied):
        if split.is_stream:
            _count_stream(split, shard, seconds)
        elif split.plan.keys is None and (split.plan.length or 0) <= _MOST_LISTED:
            with split.pools.helper() as helper:
                shard.samples = call(helper, first_indices)
    return shard


def play_rank(
    context: WorkerContext,
    rebuild: Callable[[], DataLoader | Failure | None],
    settings: Settings,
    rank: int,
    size: int,
    seconds: float,
) -> RankShard:
    """Build the loader anew as that rank would, and return its shard. Runs in a forked reader."""
    pretend(rank, size)
    if (loader := rebuild()) is None or isinstance(loader, Failure):
        return RankShard(rank, build_failure=loader)
    with Split("train", loader, settings, EventSink(lambda _: None)) as split, contextlib.suppress(ReaderDied):
        split.pools.method = "fork"
        with split.pools.helper() as helper:
            split.plan = call(helper, survey, budget.SHORT_PROBE.start().left)
        split.pools.loader_parts.keys = split.plan.keys
        admit_ids(split)
        return shard_of(split, rank, identity_of(split), seconds)
    return RankShard(rank)


def first_indices(context: WorkerContext) -> np.ndarray:
    """Return the first indices of an epoch. Runs in a reader."""
    assert context.loader is not None
    batches = context.loader.batch_sampler
    with context.phase(READING_MANY):
        indices = context.loader.sampler if batches is None else itertools.chain.from_iterable(batches)
        return np.fromiter(itertools.islice(indices, _MOST_COMPARED), np.int64).astype(np.uint64)


def _count_stream(split: Split, shard: RankShard, seconds: float) -> None:
    workers, parts = max(1, split.workers), []
    for number in range(workers):
        with split.pools.new(
            worker=(number, workers) if split.workers else None, seed=_SEEDS_PER_RANK * shard.rank + number
        ) as readers:
            parts.append(read_stream(readers, StreamPass(seconds / workers, digested=_MOST_DIGESTED // workers)))
        if parts[-1].failure:
            return
    shard.samples = np.array([digest for part in parts for digest in part.digests], np.uint64)
    if all(part.ended for part in parts):
        whole = math.floor if split.loader.drop_last else math.ceil
        shard.batch_count = sum(whole(part.count / split.plan.batch_size) for part in parts)


def shared_between(first: RankShard, second: RankShard, size: int) -> int:
    """Count how many of the compared samples two ranks have in common, or 0 where padding or chance explains that."""
    if first.dataset != second.dataset or (length := min(len(first.samples), len(second.samples))) < 2:
        return 0
    sets = [np.unique(shard.samples) for shard in (first, second)]
    shared, repeats = (
        len(np.intersect1d(sets[0], sets[1])),
        len(first.samples) + len(second.samples) - sum(map(len, sets)),
    )
    if np.array_equal(first.samples[:length], second.samples[:length]) and shared > 1:
        return shared
    return shared if shared > size + _SHARED_PER_REPEAT * repeats else 0
