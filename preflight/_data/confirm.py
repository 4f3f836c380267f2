"""Before a sample is blamed for failing in a reader, see whether the reader is to blame."""

from __future__ import annotations

import contextlib

import numpy as np

from preflight._budget import Deadline
from preflight._data.chunks import stream_from
from preflight._data.desk import DESCRIBING, Desk
from preflight._data.digests import digests
from preflight._data.pool import Readers, call
from preflight._data.reader import Lost
from preflight._data.records import ReadFault
from preflight._data.split import Split

_TRIES = 4


def cause_of(fault: ReadFault, split: Split, disposable: bool) -> str:
    """Returns "sample"; "chance" if it comes and goes; "process" if it works here; "company" if it works alone."""
    records, failure = split.records, fault.failure
    nothing_read = not records.described
    if split.is_read_here or split.is_stream and not nothing_read or failure.how == "hang" and not nothing_read:
        return "sample"
    if failure.what == "KeyboardInterrupt":  # repeated here, it would pass for the user's Ctrl-C
        return "sample"
    indices = fault.samples[:1] * _TRIES if failure.how != "hang" else fault.samples[:1]
    if failure.how == "error" and not split.is_stream:
        with split.pool(method="fork") if split.method == "fork" else contextlib.nullcontext(split.readers) as readers:
            if _failures(readers, fault.samples[:_TRIES] * _TRIES, split) < len(fault.samples[:_TRIES]) * _TRIES:
                return "company" if _works_alone(fault, readers, split) else "chance"
    # A crash or a hang is repeated here only if no read at all has worked, and this process can afford it.
    affordable = disposable or failure.how == "hang" and not split.workers
    if failure.how == "error" or nothing_read and affordable:
        return "sample" if _failures(split.here(), indices, split) else "process"
    return "sample"


def count_failures(desk: Desk, indices: list[int], stream: bool, seconds: float) -> tuple[int, int]:
    """A task: how many reads failed, and how many there were."""
    failed, deadline = 0, Deadline(seconds)
    for number, index in enumerate(indices, 1):
        try:
            sample = list(stream_from(desk, 0, index + 1)) if stream else desk.read(index)
            with desk.phase(DESCRIBING, index):
                digests(sample)
        except (Exception, SystemExit):
            failed += 1
        if deadline.passed:
            return failed, number
    return failed, len(indices)


def _failures(readers: Readers, indices: list[int], split: Split) -> float:
    """Scaled up to all the indices, where the time ran out first."""
    try:
        failed, reads = call(readers, count_failures, indices, split.is_stream, 1.0)
    except Lost:
        return len(indices)
    return float(failed * len(indices) / reads)


def _works_alone(fault: ReadFault, readers: Readers, split: Split) -> bool:
    """Whether one reader by itself gets through so many reads that eight should have failed."""
    records = split.records
    if split.readers.size < 2 or len(fault.samples) < 8:
        return False
    needed = 8 * records.scanned // len(fault.samples)
    indices = np.resize([*fault.samples[: needed // 2], *records.indices()[:needed]], needed).astype(int).tolist()
    with contextlib.suppress(Lost):
        return bool(call(readers, count_failures, indices, False, 3.0) == (0, needed))
    return False
