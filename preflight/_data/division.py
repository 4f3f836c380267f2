"""A stream is scanned as the only worker, which gets just a part of one that divides itself by a fixed count."""

from __future__ import annotations

import contextlib

from preflight._budget import Deadline
from preflight._data.chunks import stream_from
from preflight._data.desk import Desk
from preflight._data.digests import whole_digest
from preflight._data.pool import call
from preflight._data.reader import Lost
from preflight._data.split import Split
from preflight._seeds import seed_globals
from preflight._torch import asked_of_worker

_COMPARED = 16


def was_read_in_part(split: Split) -> bool:
    """After a scan: whether the loader's second worker has other samples than those that were read."""
    if not split.is_stream or split.workers < 2 or split.is_read_here:
        return False
    asked: set[str] = set()
    with contextlib.suppress(Lost):
        asked = call(split.readers, questions)
    if "num_workers" in asked or "id" not in asked and not split.loader.worker_init_fn:
        return False
    first, second = (_opening_of(split, number) for number in (0, 1))
    if first and second:  # either may have run out of time
        return any(own != other for own, other in zip(first, second, strict=False))
    return first != second


def goes_further_in_one_process(split: Split, deadline: Deadline) -> bool:
    with contextlib.suppress(Lost), split.pool(worker=None) as readers:
        return bool(call(readers, gives_more_than, split.records.described, deadline.left))
    return False


def questions(desk: Desk) -> set[str]:
    """A task."""
    return asked_of_worker()


def opening(desk: Desk) -> list[int]:
    """A task. Workers that differ only in their random augmentation give the same."""
    seed_globals(0)
    found, deadline = [], Deadline(1.0)
    for sample in stream_from(desk, 0, _COMPARED):
        found.append(whole_digest(sample))
        if deadline.passed:
            break
    return found


def gives_more_than(desk: Desk, count: int, seconds: float) -> bool:
    """A task."""
    deadline = Deadline(seconds)
    for position, _ in enumerate(stream_from(desk, 0, count + 1)):
        if position == count or deadline.passed:
            return position == count
    return False


def _opening_of(split: Split, number: int) -> list[int] | None:
    with contextlib.suppress(Lost), split.pool(worker=(number, split.workers)) as readers:
        return call(readers, opening)  # type: ignore[no-any-return]
    return None
