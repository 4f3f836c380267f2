"""The stages of `preflight bench`."""

from __future__ import annotations

import contextlib
import os
from typing import Any

import numpy as np

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._core.errors import BatchUnavailable
from preflight._core.event_sink import EventSink
from preflight._core.settings import BenchOptions
from preflight._data.batches import Batches
from preflight._data.files import files_of
from preflight._data.split import Split
from preflight._device.device import Device
from preflight._engine.generated import start_loop
from preflight._engine.pipeline import Shield, unshielded
from preflight._loop.trial import TrialSpec
from preflight._readers.pool import Readers, call
from preflight._readers.reader import ReaderDied
from preflight._stages import evidence, reading
from preflight._stages.loader import compare_with_step, record_rates, report_failure
from preflight._stages.throughput import parts
from preflight._stages.throughput.measure import Iteration, iterate
from preflight._stages.throughput.tune import tune
from preflight._step.copies import has_meta_weights
from preflight._step.job import Job
from preflight._system import host


def run_bench(job: Job, device: Device, sink: EventSink, options: BenchOptions, shield: Shield = unshielded) -> None:
    whole = Deadline(job.settings.checks.budget_s)
    sink.send(("benchmark", ()))
    if "train" not in job.loaders:
        return
    with contextlib.ExitStack() as stack:
        split = reading.open_split("train", job, device, sink, stack)
        if not reading.plan(split, budget.PLANNING.of(whole)):
            return
        # Batches of a stream can be formed only from samples that a scan has kept.
        if split.is_stream:
            reading.scan(split, job, device, budget.BENCH_SCANNING.of(whole))
        elif not split.workers:
            reading.choose_own_process(split, device)
        sample_s = _time_samples(split, budget.BENCH_SAMPLES.of(whole).left)
        batch_s = sample_s * split.plan.batch_size
        sink.progress("timing the loader", 0, None)
        seconds = (budget.BENCH_LOADER_BEFORE_TUNING if options.tune else budget.BENCH_LOADER).of(whole).left
        iteration = iterate(split, seconds, batch_s, in_process=split.pools.is_in_process and not split.workers)
        if (
            iteration.failure
            and iteration.failure.how != "crash"
            and not split.workers
            and not split.pools.is_in_process
        ):
            split.pools.use(
                split.pools.in_process()
            )  # training reads it in this process, so the fork may be all that is wrong
            iteration = iterate(split, seconds, batch_s, in_process=True)
        if iteration.failure or not iteration.arrivals:
            if iteration.failure and not sink.standing.has_failed(split.name):
                report_failure(split, iteration, batch_s)
            sink.skip("throughput", "the loader failed: `preflight run` names the samples at fault")
            return
        iteration = record_rates(split, iteration, budget.BENCH_PARTS.of(whole).left)
        sink.record("throughput", **_steady_state(split, iteration))
        pinning_pays = _time_batch(job, device, split, iteration, budget.BENCH_STEP.of(whole), shield)
        if options.min_samples_per_s is not None:
            sink.observe(evidence.RateDemanded(iteration.samples_per_s, options.min_samples_per_s))
        if options.tune:
            tuning = tune(split, iteration, batch_s, pinning_pays, whole)
            sink.record("tuning", gain=tuning.gain, trials=tuning.trials, notes=tuning.notes)
            if tuning.settings:
                sink.record("recommended", **tuning.settings)


def _time_samples(split: Split, seconds: float) -> float:
    """Returns the seconds that a typical one takes."""
    indices = None if split.is_stream else split.plan.indices
    with contextlib.suppress(ReaderDied), contextlib.closing(_own_readers(split)) as readers:
        count, median, slowest = call(readers, parts.time_samples, indices, seconds)
        asked = [] if split.is_stream else list(slowest)
        files = call(readers, files_of, asked, None, set(asked), split.plan.is_positional)
        named = [{"index": index, "ms": _ms(s), "file": files.get(index, [None])[0]} for index, s in slowest.items()]
        transforms = call(readers, parts.time_transforms, indices, seconds / 2)
        split.sink.record(
            "throughput",
            sample_ms=_ms(median),
            samples_timed=count,
            slowest=named,
            transforms=[{"name": name, "ms": _ms(s)} for name, s in transforms.items()] or None,
        )
        return float(median)
    return 0.0


def _own_readers(split: Split) -> Readers:
    return split.pools.in_process() if split.pools.is_in_process else split.pools.new(method="fork")


def _steady_state(split: Split, iteration: Iteration) -> dict[str, Any]:
    waits, rate = iteration.waits, iteration.samples_per_s
    spread = [iteration.batch_size / max(wait, 1e-9) for wait in iteration.window_waits]
    sample_bytes = float(np.mean(iteration.batch_bytes)) / iteration.batch_size
    count = split.plan.batch_count or (len(iteration.arrivals) if iteration.ended else None)
    return {
        "samples_per_s_range": [round(min(spread), 1), round(max(spread), 1)],
        "bytes_per_s": round(rate * sample_bytes),
        "bytes_per_s_range": [round(bound(spread) * sample_bytes) for bound in (min, max)],
        "latency_ms": dict(zip(("median", "p95", "worst"), map(_ms, np.percentile(waits, (50, 95, 100))), strict=True)),
        "batches_timed": len(waits),
        "startup_s": round(iteration.arrivals[0], 3),
        "epoch_s": count and round(iteration.arrivals[0] + (count - 1) * float(waits.mean()), 2),
        "num_workers": iteration.workers,
        "worker_cpu": iteration.worker_cpu and round(iteration.worker_cpu, 2),
        "worker_bytes": iteration.worker_bytes,
        "host_bytes": {
            "main process": host.allocated_memory(os.getpid()),
            "workers": iteration.workers * (iteration.worker_bytes or 0),
            "prefetched batches": round(iteration.prefetched * float(np.mean(iteration.batch_bytes))),
        },
        "disk_bytes": iteration.disk_bytes,
        "warm_cache": None if iteration.disk_bytes is None else iteration.disk_bytes < 2**20,
    }


def _time_batch(
    job: Job, device: Device, split: Split, iteration: Iteration, deadline: Deadline, shield: Shield
) -> bool | None:
    """One batch's way from a worker through the step. Returns whether pinning pays, if that was measured."""
    sink, batches, pinning_pays = split.sink, Batches(split), None
    size = split.plan.batch_size
    indices = sorted(split.records.kept)[:size] if split.is_stream else next(batches.epoch(0, Deadline()), [])
    with contextlib.suppress(ReaderDied, BatchUnavailable):
        if split.workers:
            with split.pools.new(method="fork") as readers:
                handover_s = call(readers, parts.time_handover, indices, split.is_stream)
            sink.record("throughput", ipc_ms=_ms(handover_s))
        formed = batches.form(indices, 0)
        if device.capacity() is not None:
            both = {pinned: parts.time_transfer(formed.batch, device, pinned) for pinned in (False, True)}
            pin_s, transfer_s = both[split.loader.pin_memory]
            sink.record("throughput", pin_ms=pin_s and _ms(pin_s), transfer_ms=_ms(transfer_s))
            pinning_pays = True if both[False][1] - both[True][1] > max(0.001, 0.2 * both[False][1]) else None

        def time_step() -> None:
            with contextlib.suppress(BatchUnavailable):
                compare_with_step(split, iteration, _step_s(job, device, sink, formed, deadline), device)

        shield([split], time_step)
    return pinning_pays


def _step_s(job: Job, device: Device, sink: EventSink, formed: Any, deadline: Deadline) -> float | None:
    if job.model is None or device.simulated or has_meta_weights(job.model):
        sink.skip("input-bound", job.why_no_step if job.model is None else "a simulated GPU's timings mean nothing")
        return None
    if (loop := start_loop(job, device, sink)) is None:
        return None
    times: list[float] = []
    with loop.undoing_updates() as can_undo:
        while len(times) < 3 or (len(times) < 20 and not deadline.passed):
            failure, seconds = loop.timed(
                formed.batch, TrialSpec("train", 0, updates=can_undo), checks_values=len(times) < 2
            )
            if failure:
                sink.observe(evidence.TimingFailed(failure))
                return None
            if device.hollow.has_left_out:
                sink.skip("input-bound", "the step is too large to be timed on this CPU")
                return None
            times.append(seconds)
    return float(np.median(times[2:]))


def _ms(seconds: float) -> float:
    return round(float(seconds) * 1000, 3)
