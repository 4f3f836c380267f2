"""A stream is scanned as its only worker would read it. Some give that worker less than they give several."""

from __future__ import annotations

import contextlib
from typing import Literal

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._data.split import Split
from preflight._data.streams import StreamPart, StreamPass, read_stream
from preflight._readers.context import WorkerContext
from preflight._readers.pool import call
from preflight._readers.reader import ReaderDied
from preflight._tensors.torch_internals import asked_of_worker

_COMPARED = 16  # first samples; workers with parts of their own differ among these

# "fixed": the stream never asks how many workers there are. "quota": it gives each as many as it would a lone one.
Division = Literal["fixed", "quota"]


def division_of(split: Split, deadline: Deadline) -> Division | None:
    """Say why the loader's other workers have samples that a scan as the only worker did not read, if they do."""
    if not split.is_stream or split.workers < 2 or split.pools.is_in_process:
        return None
    asked: set[str] = set()
    with contextlib.suppress(ReaderDied):
        asked = call(split.readers, questions)
    if "num_workers" in asked:
        length = split.plan.length
        is_undivided = length and _as_worker(split, 0, StreamPass(deadline.left, most=length)).count == length
        return "quota" if is_undivided and workers_differ(split) else None
    return "fixed" if ("id" in asked or split.loader.worker_init_fn) and workers_differ(split) else None


def is_alike_in_one_process(split: Split, deadline: Deadline) -> bool:
    """Return whether one process gives as many samples as the workers were seen to, or fails as one of them did."""
    length = split.plan.length
    with split.pools.new(worker=None) as readers:
        part = read_stream(
            readers, StreamPass(deadline.left) if length is None else StreamPass(deadline.left, length + 1)
        )
    if part.failure:
        return part.failure.origin in split.records.faults
    return part.ended and part.count == length


def questions(context: WorkerContext) -> set[str]:
    """Return what the dataset has asked of `get_worker_info()`. Runs in a reader."""
    return asked_of_worker()


def workers_differ(split: Split) -> bool:
    """Return whether the first two workers begin with different samples."""
    # With one seed, workers that differ only in their random augmentation give the same.
    first, second = (
        _as_worker(split, number, StreamPass(budget.SHORT_PROBE.start().left, _COMPARED, digested=_COMPARED, seed=0))
        for number in (0, 1)
    )
    if first.failure or second.failure:
        return not (first.failure and second.failure)
    if first.digests and second.digests:  # either may have run out of time
        return any(own != other for own, other in zip(first.digests, second.digests, strict=False))
    return first.digests != second.digests


def _as_worker(split: Split, number: int, wanted: StreamPass) -> StreamPart:
    with split.pools.new(worker=(number, split.workers)) as readers:
        return read_stream(readers, wanted)
