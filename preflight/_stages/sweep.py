"""Each sample once through the step, with the time that is left, for the faults that nothing predicts."""

from __future__ import annotations

import contextlib
import time

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._core.errors import BatchUnavailable
from preflight._data.batches import CollateResult, as_formed, form
from preflight._data.confirm import cause_of, hiccups_among, met_a_disowned_handle
from preflight._data.records import ReadFault
from preflight._data.split import Split
from preflight._readers.pool import Arguments
from preflight._stages import evidence
from preflight._stages.reading import record_hiccups
from preflight._stages.trials import Trials


@budget.stage()
def sweep(checks: Trials, deadline: Deadline) -> bool:
    """Returns whether it got through the whole split."""
    split, bisector, batches = checks.split, checks.bisector, checks.data.batches
    bisector.deadline = deadline
    step_s, supplied = 0.0, 0
    before, swept, busy_s, cut_short = set(checks.tried), 0, 0.0, False
    stepped, own = len(before), dict[int, list[int]]()
    epoch = (
        part
        for batch in batches.epoch(split.settings.seed, deadline)
        for part in _parts(batch, bisector.trial_batch_size, checks)
    )

    def supply() -> Arguments | None:
        nonlocal cut_short, supplied
        if cut_short := cut_short or deadline.passed or not _is_worth_going_on(checks, deadline, swept, busy_s):
            return None
        for indices in epoch:
            if cut_short := _is_past_the_saved(split, supplied := supplied + len(indices)):
                return None
            with contextlib.suppress(BatchUnavailable):
                # Short batches have had their own check.
                size = (
                    len(indices)
                    if split.plan.order == "drawn" and split.loader.batch_size is None
                    else bisector.trial_batch_size
                )
                own[seed := bisector.new_seed()] = indices
                return batches.arguments(bisector.filled(indices, size), seed)
        return None

    checks.loop.reset()
    started = time.monotonic()
    with contextlib.suppress(budget.OutOfTime):  # the deadline has then passed, so the sweep is not whole
        for (indices, kept, seed), result in split.readers.run(form, supply):
            formed, members = as_formed(result), own.pop(seed)
            busy_s += time.monotonic() - started
            with contextlib.suppress(BatchUnavailable), batches.holding(kept):
                if formed.failure:
                    _report_unformed(checks, indices, formed, seed, deadline)
                else:
                    started = time.monotonic()
                    failure = checks.step_on(indices, formed.batch, seed)
                    busy_s += (taken_s := time.monotonic() - started)
                    step_s += taken_s
                    stepped += len(set(members) - before)
                    if failure and not split.excluded.intersection(indices):
                        bisector.investigate(indices, seed, failure, natural=True)
                    elif failure:  # it was formed before one of its samples was convicted
                        bisector.test(
                            bisector.filled([i for i in indices if i not in split.excluded], len(indices)), natural=True
                        )
            swept += len(members)
            split.sink.progress(
                f"stepping {split.name}", swept, split.plan.length, **{split.name: {"stepped": stepped}}
            )
            started = time.monotonic()
    split.pools.rest()
    sample_s = step_s / swept if step_s and swept else bisector.trial_s / bisector.trial_batch_size
    split.sink.record("full_sweep_s", **{split.name: _full_s(split, sample_s)})
    split.sink.cover(split.name, stepped=min(stepped, split.plan.length or stepped))
    # Only a shuffled batch's samples are drawn one by one. Neighbours are one draw, and a stream's start is none.
    draws = swept if split.plan.order == "shuffled" else swept // split.plan.batch_size
    split.sink.record("step_draws", **{split.name: 0 if split.is_stream or split.plan.order == "drawn" else draws})
    return not cut_short and not deadline.passed


def _full_s(split: Split, step_s: float) -> float:
    """Return how long a whole sweep would take, at `step_s` a sample. Reading goes on beside the steps."""
    records, length = split.records, split.plan.length or 0
    saved = records.most_saved_bytes * records.saved / records.saved_bytes if records.has_saved_reads else 0
    return max(length * step_s, (length - saved) * records.sample_s / split.readers.size)


def _parts(batch: list[int], trial_batch_size: int, checks: Trials) -> list[list[int]]:
    if trial_batch_size == checks.split.plan.batch_size:
        return [batch] if batch else []
    return [batch[start : start + trial_batch_size] for start in range(0, len(batch), trial_batch_size)]


def _is_past_the_saved(split: Split, count: int) -> bool:
    """Return whether so many samples need more slow reads, whose time has gone to the scan."""
    records = split.records
    return records.is_saving and not split.settings.full and records.scanned < min(count, split.plan.length or count)


def _is_worth_going_on(checks: Trials, deadline: Deadline, swept: int, busy_s: float) -> bool:
    split, faults = checks.split, checks.bisector.faults
    if checks.out_of_memory or checks.loop.obstacle or sum(fault.scope != "samples" for fault in faults) > 4:
        return False
    if not split.sink.standing.has_failed(split.name) or split.settings.full or busy_s < 0.5:
        return True
    rest_s = busy_s / swept * ((split.plan.length or 2**62) - swept)
    unexplained = any(fault.trait is None and fault.scope in ("samples", "together") for fault in faults)
    return rest_s < (deadline.left if unexplained else min(budget.CHEAP_SWEEP.start().left, deadline.left))


def _report_unformed(checks: Trials, indices: list[int], formed: CollateResult, seed: int, deadline: Deadline) -> None:
    split, failure = checks.split, formed.failure
    budget.lift_end()
    if formed.stage != "read":
        checks.data.collation_failed(indices, deadline)
    elif failure and formed.index in indices and checks.data.reads_repeat:
        if met_a_disowned_handle(failure):
            return
        was_read, fault = formed.index in split.records.indices(), ReadFault(failure, [formed.index])
        if hiccups_among(fault, split, seed):
            record_hiccups(split, failure)
            return
        split.excluded.add(formed.index)
        if not was_read and not split.workers and cause_of(fault, split, disposable=False) == "process":
            return
        split.records.add_failure(formed.index, failure)
        split.records.described -= was_read
        if known := split.records.faults.get(failure.origin):
            split.sink.observe(evidence.ReadFailed(split, known, was_read, key=("read", failure.origin)))
