"""Before a sample is blamed for failing in a reader, see whether the reader is to blame."""

from __future__ import annotations

import contextlib
import functools
import os
from collections import deque
from typing import Literal

import numpy as np

from preflight._core import budget, debug
from preflight._core.failure import Failure
from preflight._core.finding import place_in_part
from preflight._data.chunks import stream_from
from preflight._data.records import ReadFault
from preflight._data.split import Split
from preflight._readers.context import DESCRIBING, WorkerContext
from preflight._readers.pool import Arguments, Readers, Stalled, Timeouts, call
from preflight._readers.reader import ReaderDied
from preflight._system.inheritance import files_open_for_writing, is_about_a_disowned_handle
from preflight._system.watchdog import can_interrupt
from preflight._tensors.digests import Digests, digests
from preflight._tensors.seeds import sample_seed, seed_globals

_TRIES = 4  # of a failed read: one that fails by chance half the time passes one of them 15 times in 16
_MOST_FRUITLESS_RETRIES = 32  # samples that all fail again, after which the rest are taken to be lasting too
# An error that is not one of input or output, and that strikes more reads than this, comes from the code's own state.
_MOST_ODD_HICCUPS = 3
_MOST_COPIED_BYTES = 2**30  # a copy of more takes too long, so the files get the benefit of the doubt
_EXPECTED_FAILURES = 8  # none of which shows by chance once in 3,000 times
_MOST_WEARING_READS = 1000  # a reader that leaks a handle with each read has usually run out by then

# "chance": the failure comes and goes. "process": the read works in this process. "company": it works alone.
Cause = Literal["sample", "chance", "process", "company"]


def cause_of(fault: ReadFault, split: Split, disposable: bool) -> Cause:
    """Find what is to blame for a failed read. `disposable`: this process may be lost to one."""
    records, failure = split.records, fault.failure
    nothing_read = not records.described
    if failure.what == "KeyboardInterrupt":  # repeated here, it would pass for the user's Ctrl-C
        return "sample"
    if failure.is_loaders_timeout:  # a read that is only slow would pass here
        return "sample"
    indices = fault.samples[:_TRIES] * _TRIES
    if split.pools.is_in_process:
        can_vary = failure.how == "error" and not split.is_stream
        return "chance" if can_vary and _failures(split.readers, indices, split) < len(indices) else "sample"
    # Where training has workers, one that has read other samples is as good a judge as any.
    if split.workers and not nothing_read and (split.is_stream or failure.how == "hang"):
        return "sample"
    if failure.how == "error" and not split.is_stream:
        with (
            split.pools.new(method="fork")
            if split.pools.method == "fork"
            else contextlib.nullcontext(split.readers) as readers
        ):
            if _failures(readers, indices, split) < len(indices):
                if split.readers.size > 1 and _never_fails(fault, readers, split):
                    return "company"
                # A library may run out of something in every forked process, and only there.
                return "process" if _never_fails(fault, split.pools.in_process(), split) else "chance"
    if failure.how == "error" or _can_repeat_here(failure, split, disposable):
        indices = fault.samples[:1] * (1 if failure.how == "hang" or split.is_stream else _TRIES)
        return "sample" if _failures(split.pools.in_process(), indices, split) else "process"
    return "sample"


def waits_only_in_a_fork(split: Split, stalled: Stalled) -> bool:
    """Return whether a read that training makes in this process, and that has stalled in a reader, is quick here."""
    if split.workers or not stalled.is_idle or not can_interrupt():
        return False
    timeout_s = stalled.waited_s / 2
    return not _failures(split.pools.in_process(Timeouts(timeout_s, timeout_s)), [stalled.index], split)


def crashes_for_want_of_writing(split: Split, index: int) -> bool:
    """Return whether a read crashes only because it may not write to an inherited file, as HDF5 does."""
    paths = files_open_for_writing(os.getpid())
    if not paths or split.pools.method != "fork":
        return False
    with split.pools.new() as refused, split.pools.new(copies_files=True) as allowed:
        if not _failures(refused, [index], split):
            return False
        return sum(map(os.path.getsize, paths)) > _MOST_COPIED_BYTES or not _failures(allowed, [index], split)


def met_a_disowned_handle(failure: Failure) -> bool:
    """Return whether a reader failed because it may not write to its parent's files, or use its connections."""
    return failure.how == "write" or is_about_a_disowned_handle(failure.text)


def hiccups_among(fault: ReadFault, split: Split, seed: int) -> list[int]:
    """Return the samples that can be read after all, with the same random numbers as when they failed."""
    failure = fault.failure
    if failure.how != "error" or not (failure.is_io or len(fault.samples) <= _MOST_ODD_HICCUPS):
        return []
    readers = split.readers if split.pools.method != "fork" else split.pools.fresh_readers()
    found, deadline = list[int](), budget.LONG_PROBE.start()
    try:
        for number, index in enumerate(fault.samples):
            if (number and deadline.passed) or (number >= _MOST_FRUITLESS_RETRIES and not found):
                return fault.samples if len(found) == number else found
            if call(readers, reads_again, index, seed, failure.is_io, split.is_stream):
                found.append(index)
    except ReaderDied:
        return []
    finally:
        if readers is not split.readers:
            readers.close()
    return found


def hiccups_in_parts(fault: ReadFault, split: Split) -> list[int]:
    """Return the positions at which a worker's part of a stream met a failure of the storage, and now does not."""
    if fault.failure.how != "error" or not fault.failure.is_io:
        return []
    starts = split.pools.part_starts
    places = dict(place_in_part(starts, position) for position in fault.samples)
    pending = {worker: (own, split.pools.seed + worker, True, True) for worker, own in places.items()}

    def take(worker: int) -> Arguments | None:
        return pending.pop(worker, None)

    with split.pools.side_by_side() as readers:
        results = readers.run_by_seat(reads_again, {worker: functools.partial(take, worker) for worker in places})
        return [starts[worker] + places[worker] for worker, works in results if works is True]


def reads_again(context: WorkerContext, index: int, seed: int, is_io: bool, stream: bool) -> bool:
    """Return whether a read that has failed now works, and not thanks to other random numbers. Runs in a reader."""

    def read() -> Digests | None:
        seed_globals(seed if stream else sample_seed(seed, index))
        return _try_reading(context, index, stream)

    if is_io:
        return any(read() is not None for _ in range(1 if stream else _TRIES))
    return (first := read()) is not None and all(read() == first for _ in range(_TRIES))


def count_failures(context: WorkerContext, indices: list[int], stream: bool, limit: budget.Probe) -> tuple[int, int]:
    """Return how many reads failed, and how many there were. Runs in a reader."""
    failed, deadline = 0, limit.start()
    for number, index in enumerate(indices, 1):
        failed += _try_reading(context, index, stream) is None
        if deadline.passed:
            return failed, number
    return failed, len(indices)


def _try_reading(context: WorkerContext, index: int, stream: bool) -> Digests | None:
    try:
        sample = deque(stream_from(context, 0, index + 1), maxlen=1).pop() if stream else context.read(index)
        with context.phase(DESCRIBING, index):
            return digests(sample)
    except (Exception, SystemExit) as error:
        debug.record(error)
        return None


def _can_repeat_here(failure: Failure, split: Split, disposable: bool) -> bool:
    """Return whether this process can afford to crash or hang as a reader did."""
    if failure.how == "hang" and not split.workers:
        waits_for_a_thread = any(frame.file.endswith("threading.py") for frame in failure.frames)
        # A stream's scan does not look into a read that stalls, and an indexed one only into the first.
        return waits_for_a_thread or (can_interrupt() and (split.is_stream or not split.records.described))
    return disposable and not split.records.described


def _failures(readers: Readers, indices: list[int], split: Split) -> float:
    """Count the reads that fail, scaled up to all the indices where the time ran out first."""
    try:
        failed, reads = call(readers, count_failures, indices, split.is_stream, budget.SHORT_PROBE)
    except ReaderDied:
        return len(indices)
    return float(failed * len(indices) / reads)


def _never_fails(fault: ReadFault, readers: Readers, split: Split) -> bool:
    """Return whether one reader by itself gets through so many reads that several should have failed."""
    records = split.records
    if len(fault.samples) < _EXPECTED_FAILURES:
        return False
    needed = _EXPECTED_FAILURES * records.scanned // len(fault.samples)
    # A reader may fail only after it has read for a while.
    needed = max(needed, min(2 * records.described, _MOST_WEARING_READS))
    indices = np.resize([*fault.samples[: needed // 2], *records.indices()[:needed]], needed).astype(int).tolist()
    with contextlib.suppress(ReaderDied):
        return bool(call(readers, count_failures, indices, False, budget.LONG_PROBE) == (0, needed))
    return False
