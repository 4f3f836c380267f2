"""Price a workload for the machine that will train, and tell the report and the rules."""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch

from preflight._core.event_sink import EventSink
from preflight._core.gpus import GPUS, Gpu
from preflight._core.settings import Machine, Settings
from preflight._data.growth import growth_of
from preflight._data.scan import Scan
from preflight._data.split import Split
from preflight._device.device import Device
from preflight._device.sharding import OWN_SHARDING, Layout
from preflight._forecast import request
from preflight._forecast.kernel_time import seconds_by_kind
from preflight._forecast.run_time import MOST_WORKERS, RunTime, Target, run_time, workers_needed
from preflight._forecast.span import Span
from preflight._forecast.workload import Exchange, Feed, Workload
from preflight._stages import evidence
from preflight._stages.fitting import room_on
from preflight._stages.needs import grown_bytes
from preflight._stages.throughput.measure import Iteration
from preflight._system import host

CUDA_HOST_BYTES = 3 * 2**29  # that the driver, cuBLAS and cuDNN take of RAM in each process
_LEAST_CUDA_HOST_BYTES = 2**29  # most of theirs may be pages of files, which ranks share
_WORKER_BYTES = 2**26  # of one that was not measured
_WORTHWHILE_SHARE, _WORTHWHILE_S = 0.1, 10  # of the run, that more workers must save to be advised


def is_wanted(settings: Settings, device: Device) -> bool:
    if device.simulated:
        return settings.machine.gpu is not None
    return device.is_cuda or settings.has_cpu_as_target


def feed_of(scan: Scan, iteration: Iteration | None, batches: float, passes: float) -> Feed:
    """A loader that was not timed costs what its samples did in the scan."""
    split, timed = scan.split, iteration or Iteration()
    batch_s = cpu_s = split.records.sample_s * split.plan.batch_size
    if iteration:
        wait_s = float(iteration.waits.mean())
        cpu_s = min(batch_s, wait_s * max(1, split.workers))
        if iteration.worker_cpu is not None:
            cpu_s = iteration.worker_cpu * max(1, split.workers) * wait_s
        alone_s = iteration.work_s if 0 < iteration.work_s < math.inf else batch_s
        batch_s = max(alone_s, cpu_s) if split.workers else wait_s
    batch_bytes = timed.batch_size_in(split).usual
    own_bytes = (timed.worker_bytes or _WORKER_BYTES + batch_bytes) if split.workers else batch_bytes
    worker_bytes = max(own_bytes, grown_bytes(split, growth_of(scan.usage)))
    prefetch = split.loader.prefetch_factor or 2
    return Feed(batches, passes, split.workers, prefetch, batch_s, cpu_s, batch_bytes, worker_bytes)


def exchange_of(layout: Layout, machine: Machine, ranks: int, batches_per_step: float = 1) -> Exchange:
    """DDP sends the gradients twice for each step. Sharding sends them once, and the weights once or twice a batch."""
    gathers = {"zero2": 1, "fsdp": 2, OWN_SHARDING: 2}.get(machine.sharding)
    whole = layout.whole
    sent = (gathers * whole.all + whole.trained) * batches_per_step if gathers else 2 * whole.trained
    return Exchange(ranks, min(ranks, machine.gpus_per_node), sent)


def record_forecast(
    workload: Workload, settings: Settings, device: Device, train: Split | None, sink: EventSink
) -> Span | None:
    """Return the whole run's time, if its length is known."""
    target = _target(workload, settings.machine, device)
    time, feed = run_time(workload, target), workload.train_feed
    needed = workers_needed(feed, time) if feed else None
    advised, fed = _with_workers(workload, min(needed or 0, MOST_WORKERS), target)
    saved_s = time.total.expected - fed.total.expected
    if saved_s < _WORTHWHILE_SHARE * time.total.expected or (workload.is_whole and saved_s < _WORTHWHILE_S):
        advised, fed = workload, time
    worst_s = fed.total.high if workload.is_whole else None
    sink.record(
        "forecast",
        gpu=target.gpu.name if target.gpu else torch.cuda.get_device_name() if device.is_cuda else None,
        measured=target.gpu is None,
        step_s=_figures(time.step),
        total_s=_figures(time.total) if workload.is_whole else None,
        parts_s={name: part.expected for name, part in time.parts.items()} if workload.is_whole else None,
        workers=feed and feed.workers,
        workers_needed=needed,
        advised_workers=advised.train_feed.workers if advised.train_feed and advised is not workload else None,
        advised_total_s=_figures(fed.total) if workload.is_whole and advised is not workload else None,
        ram_bytes=request.ram(workload),
        shm_bytes=request.shared_memory(workload),
        disk_bytes=workload.disk_bytes,
        slurm=request.slurm_flags(advised, device.is_cuda, target.step_cpus, needed or 0, worst_s),
        not_modelled=workload.not_modelled,
    )
    if (machine := settings.machine).ram_gib and "host-memory" not in sink.standing.codes:
        ranks, least = workload.exchange.ranks_on_node, request.ram(_at_its_least(workload, device))
        is_on_one_node = ranks == 1 or machine.visible_gpus is not None
        sink.observe(evidence.RamForecast(request.ram(workload), least, machine.ram_gib * 2**30, ranks, is_on_one_node))
    if target.gpu and isinstance(workload.training, list):
        kinds = seconds_by_kind(workload.training, target.gpu).most_common()
        sink.record("forecast", kernels_s={name: seconds / workload.steps for name, seconds in kinds if seconds > 0})
        sink.record("forecast", gpus=[_on(gpu, workload, target, device) for gpu in GPUS])
        if train and feed and needed:
            sink.observe(evidence.WaitForecast(train, feed, time, fed, needed, target))
    return time.total if workload.is_whole else None


def _target(workload: Workload, machine: Machine, device: Device) -> Target:
    cpus = machine.cpus / workload.exchange.ranks_on_node if machine.cpus else math.inf
    if device.simulated:
        return Target(machine.gpu, cpus)
    return Target(None, min(cpus, host.usable_cores()), 1 if device.is_cuda else torch.get_num_threads())


def _at_its_least(workload: Workload, device: Device) -> Workload:
    """Weights may be loaded from a mapped file, whose pages the system can take back."""
    spared = (CUDA_HOST_BYTES - _LEAST_CUDA_HOST_BYTES) * device.simulated
    return dataclasses.replace(workload, process_bytes=workload.process_bytes - spared, loading_bytes=0)


def _with_workers(workload: Workload, workers: int, target: Target) -> tuple[Workload, RunTime]:
    """Return the run with at least so many workers, and with a core for each."""
    feeds: dict[str, Any] = {
        name: dataclasses.replace(feed, workers=max(workers, feed.workers))
        for name in ("train_feed", "val_feed")
        if (feed := getattr(workload, name))
    }
    more = dataclasses.replace(workload, **feeds)
    return more, run_time(more, dataclasses.replace(target, cpus=math.inf))


def _on(gpu: Gpu, workload: Workload, target: Target, device: Device) -> dict[str, Any]:
    """A GPU that takes another kernel for the job's attention needs a check of its own."""
    assert target.gpu is not None
    entry: dict[str, Any] = {"name": gpu.name, "memory_gib": gpu.memory_gib, "step_s": None, "total_s": None}
    entry["room_bytes"] = round(room_on(gpu.memory_gib * 2**30))
    if all(each.is_fused_on(gpu) == each.is_fused_on(target.gpu) for each in device.attentions):
        time = run_time(workload, dataclasses.replace(target, gpu=gpu))
        entry |= {"step_s": _figures(time.step), "total_s": _figures(time.total) if workload.is_whole else None}
    return entry


def _figures(span: Span) -> dict[str, float]:
    return {name: float(f"{value:.4g}") for name, value in dataclasses.asdict(span).items()}
