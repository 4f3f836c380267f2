"""The first stage: learn how the loader forms batches, and read every sample."""

from __future__ import annotations

import contextlib
import socket
import sqlite3

from preflight._budget import Deadline
from preflight._data.batches import Batches
from preflight._data.confirm import cause_of
from preflight._data.objects import reachable
from preflight._data.pickling import find_unpicklable
from preflight._data.plan import Plan, survey
from preflight._data.pool import call
from preflight._data.reader import Lost, Unsendable
from preflight._data.scan import Scan
from preflight._data.split import Split
from preflight._failure import Failure
from preflight._rules import reading, setup, workers


def plan(split: Split, deadline: Deadline) -> bool:
    """Returns whether there is anything to read."""
    try:
        with split.helper() as helper:
            split.plan = call(helper, survey, min(3.0, max(0.5, deadline.left)))
    except Lost as lost:
        split.plan = Plan(failure=lost.failure)
    if split.plan.failure and split.plan.failure.how == "error":
        # A length that comes from a connection may not be had in a forked process.
        split.plan = call(split.here(), survey, 1.0)
    split.recipe.keys = split.plan.keys
    split.journal.cover(split.name, total=split.plan.length)
    split.report(finding := setup.bad_plan(split))
    return finding is None or bool(split.plan.length) and not split.plan.failure


def scan(split: Split, deadline: Deadline, digests: bool, disposable: bool) -> Scan:
    """`disposable`: this process may be lost to a read, because a supervisor will report it."""
    here = split.settings.checks.workers == 0 or not split.workers and _holds_connection(split)
    split.use(split.here() if here else split.pool(split.reader_count()))
    try:
        done = _scan_once(split, deadline, digests)
        causes = {key: cause_of(fault, split, disposable) for key, fault in split.records.faults.items()}
        for cause, when in (("process", "in a worker"), ("company", "when two workers read at once")):
            failures = [split.records.faults[key].failure for key in causes if causes[key] == cause]
            if failures or cause == "process" and done.start_failure:
                if done.start_failure:
                    split.report(workers.cannot_start(done.start_failure))
                elif split.workers > (cause == "company"):
                    split.report(workers.fails_in_workers(failures[0], when))
                split.use(split.here() if cause == "process" else split.pool())
                done, causes = _scan_once(split, deadline.share(1, at_least=2), digests), {}
                break
    except KeyboardInterrupt:
        for key, fault in split.records.faults.items():
            split.report(reading.unreadable(fault, split), ("read", key), name_files=False)
        raise
    for key, fault in split.records.faults.items():
        split.report(reading.unreadable(fault, split, causes.get(key) == "chance"), ("read", key))
    split.excluded |= split.records.failed | set(split.plan.past_end)
    _check_length(split)
    return done


def _scan_once(split: Split, deadline: Deadline, digests: bool) -> Scan:
    try:
        (done := Scan(split, deadline, digests)).carry_out()
    except Unsendable as unsendable:
        part = None if unsendable.unpickling else unpicklable_part(split)
        split.report(workers.unpicklable(split, part and part[:2], unsendable.failure, unsendable.unpickling))
        split.method = "fork"  # so that the samples can still be checked
        split.use(split.pool(split.reader_count()))
        (done := Scan(split, deadline, digests)).carry_out()
    return done


def unpicklable_part(split: Split) -> tuple[str, str, Failure] | None:
    with contextlib.suppress(Lost), split.helper() as helper:
        return call(helper, find_unpicklable)  # type: ignore[no-any-return]
    return None


def _check_length(split: Split) -> None:
    if split.is_stream and split.plan.length == 0:
        split.report(setup.empty_dataset(split.name, split.dataset_name))
    if beyond := split.plan.past_end:
        formed = Batches(split).form(beyond[-1:], 0)
        if formed.failure and formed.stage == "read":  # some datasets wrap around
            split.report(setup.sampler_past_end(split, formed.failure))


def _holds_connection(split: Split) -> bool:
    """Forked readers would all talk over the one connection, and leave it unusable for training."""
    held = reachable({"dataset": split.recipe.dataset}, most=2000, code=False)
    return any(issubclass(type(value), socket.socket | sqlite3.Connection) for _, value in held)
