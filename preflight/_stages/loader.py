"""The real loader: whether it works, how fast it is, and what it needs of the host."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import math
from typing import Any

import numpy as np

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._core.errors import BatchUnavailable
from preflight._core.failure import Failure
from preflight._data.batches import Batches
from preflight._data.confirm import met_a_disowned_handle
from preflight._data.growth import growth_of
from preflight._data.records import ReadFault
from preflight._data.scan import Scan
from preflight._data.split import Split
from preflight._device.device import Device
from preflight._readers.pool import call
from preflight._readers.reader import ReaderDied
from preflight._search.bisector import Fault
from preflight._search.edge_cases import typical_samples
from preflight._stages import evidence
from preflight._stages.needs import growth_needs, loader_needs, on_node
from preflight._stages.reading import record_hiccups
from preflight._stages.throughput.measure import Iteration, iterate, time_parts
from preflight._stages.throughput.parts import time_transfer

# A random failure is taken for the workers' only if it recurs with them this often, and never without them.
_ATTEMPTS = 3
# A timing lasts for five reads of a batch: three rounds of the workers, their last, and one for its parts. It may take
# twice its share.
_LEAST_BATCH_TIMES = 2.5
_NOT_IN_A_FORK = "it cannot be run in a forked process, so it was not timed"


def check_loader(scan: Scan, device: Device, deadline: Deadline) -> Iteration | None:
    split = scan.split
    for need in growth_needs(split, growth_of(scan.usage)):
        split.sink.observe(evidence.HostNeeded(split, on_node(need, split.settings.machine)))
    _check_needs(split, Iteration(tensor_count=1))
    batch_s = split.records.sample_s * split.plan.batch_size
    if reason := _reason_not_to_iterate(split, batch_s, deadline):
        split.sink.skip("loader", f"{split.name}: {reason}")
        return None
    budget.lift_end()  # a timing cannot be cut short, and its few batches are known to fit
    iteration = iterate(split, min(budget.LOADER_TIMING_S, deadline.left), batch_s)
    # A loader that runs out of descriptors or shared memory may never give a batch to measure.
    _check_needs(split, iteration if iteration.arrivals or not iteration.failure else _as_if_iterated(split))
    if iteration.failure and not split.sink.standing.has_failed(split.name):
        report_failure(split, iteration, batch_s)
    if iteration.failure or not iteration.arrivals:
        return None
    if split.name == "train":
        iteration = record_rates(split, iteration, budget.PARTS_TIMING_S)
        if device.capacity() is not None:
            _time_transfer(split, device)
    return iteration


def compare_with_step(split: Split, iteration: Iteration, step_s: float | None, device: Device) -> None:
    if step_s is not None and not device.simulated:
        split.sink.record("throughput", step_ms=round(step_s * 1000, 3))
        split.sink.observe(evidence.Timed(split, iteration, step_s, device.name))


def record_rates(split: Split, iteration: Iteration, seconds: float) -> Iteration:
    """Times the reading and the collating of a batch, and returns the iteration with their sum."""
    size, parts = split.plan.batch_size, None
    batches = [list(range(size))] * 9 if split.is_stream else Batches(split).epoch(split.settings.seed, Deadline())
    with contextlib.suppress(ReaderDied):
        chosen = list(itertools.islice(filter(None, batches), 9 if seconds < 1 else 200))
        parts = call(split.readers, time_parts, chosen, split.is_stream, seconds)
    read_ms, collate_ms = (round(part * 1000, 3) for part in parts) if parts else (None, None)
    measured = {"samples_per_s": round(iteration.samples_per_s, 1), "read_ms": read_ms, "collate_ms": collate_ms}
    split.sink.record("throughput", **measured, transfer_ms=None, step_ms=None)
    return dataclasses.replace(iteration, work_s=sum(parts or (math.inf,)))


def report_failure(split: Split, iteration: Iteration, batch_s: float) -> None:
    """Find out why the real loader has failed where the readers did not, and report that."""
    failure: Failure | None = iteration.failure
    assert failure is not None
    most = len(iteration.arrivals) + iteration.prefetched + 1
    attempts = range(1, 1 + (_ATTEMPTS if failure.how == "error" else 0))

    def run(attempt: int = 0, in_process: bool = False, **options: Any) -> Failure | None:
        return iterate(split, budget.LOADER_ATTEMPT_S, batch_s, most, attempt, in_process, **options).failure

    is_refused = failure.is_io and split.workers and not split.pools.may_write  # its workers are under the ban too
    if is_refused or met_a_disowned_handle(failure):
        split.sink.skip("loader", f"{split.name}: {_NOT_IN_A_FORK}")
        return
    if failure.is_io and split.records.hiccups:
        record_hiccups(split, failure)
        return
    if not all(run(attempt) for attempt in attempts):
        if failure.is_io and not run():
            record_hiccups(split, failure)
        else:
            split.sink.observe(evidence.ReadFailed(split, ReadFault(failure), by_chance=True))
        return
    if split.workers:
        alone = next(filter(None, (run(attempt, num_workers=0) for attempt in (0, *attempts))), None)
        if alone is None:
            split.sink.observe(evidence.WorkerFailed(split, failure, "in the loader"))
            return
        failure = alone
    if failure.how == "error" and not any(run(in_process=True, num_workers=0) for _ in attempts):
        split.sink.skip("loader", f"{split.name}: {_NOT_IN_A_FORK} ({failure})")
        return
    if any(
        "collate" in frame.function or frame.function == getattr(split.loader.collate_fn, "__name__", "")
        for frame in failure.frames
    ):
        split.sink.observe(evidence.CollateFailed(split, Fault(failure, "loader", [], 0)))
    else:
        split.sink.observe(evidence.ReadFailed(split, ReadFault(failure)))


def _typical_batch(split: Split) -> Any:
    """Raises BatchUnavailable."""
    batches = Batches(split)
    if not len(typical := typical_samples(batches)):
        raise BatchUnavailable
    return batches.form(np.resize(typical, split.plan.batch_size).tolist(), 0).batch


def _as_if_iterated(split: Split) -> Iteration:
    iteration = Iteration()
    with contextlib.suppress(BatchUnavailable):
        iteration.weigh(_typical_batch(split))
    return iteration


def _time_transfer(split: Split, device: Device) -> None:
    with contextlib.suppress(BatchUnavailable):
        _, seconds = time_transfer(_typical_batch(split), device, split.loader.pin_memory)
        split.sink.record("throughput", transfer_ms=round(seconds * 1000, 3))


def _reason_not_to_iterate(split: Split, batch_s: float, deadline: Deadline) -> str | None:
    at_fault = np.fromiter(split.excluded - set(split.plan.past_end), np.int64)
    if split.sink.standing.has_failed(split.name) or split.plan.reaches(at_fault).any():
        return "it would only meet the errors above"
    if split.pools.is_in_process:
        return "the dataset is read in this process only"
    budget.require_time()
    if _LEAST_BATCH_TIMES * batch_s > deadline.left:
        return f"one batch takes {batch_s:.1f} s to read, which the budget does not allow"
    return None


def _check_needs(split: Split, iteration: Iteration) -> None:
    batch = iteration.batch_size_in(split)
    # Before the loader has run, the size of a batch is known only where the collate function just stacks.
    if iteration.batch_bytes or split.has_default_collate:
        for need in loader_needs(split, batch, split.workers, split.loader.prefetch_factor or 0):
            split.sink.observe(evidence.HostNeeded(split, on_node(need, split.settings.machine), key=need.resource))
