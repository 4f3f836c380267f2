"""Measure whether the step fits on the GPU that is here."""

from __future__ import annotations

import bisect

import torch

from preflight._core.event_sink import EventSink
from preflight._data.batches import Batches
from preflight._device.sharding import Layout
from preflight._loop.callback import LoopCallback
from preflight._loop.generated import GeneratedLoop
from preflight._loop.trial import TrialSpec
from preflight._stages import evidence
from preflight._stages.fitting import MARGIN, Remedy, room_on, verdict_on
from preflight._stages.largest_batch import LargestBatch
from preflight._stages.memory import is_left_to_framework, uncounted_in
from preflight._step.events import Event, Kind
from preflight._system.patch import patched
from preflight._tensors.torch_internals import scaler_never_skipping

_STEPS = 2  # an optimizer's state appears in the first
_LEAST_HALVED = 4  # of a batch whose half gives the slope. BatchNorm refuses one sample


def measure_memory(loop: GeneratedLoop, data: list[Batches], update: bool, sink: EventSink) -> None:
    """With `update` the optimizer steps, and the caller undoes that."""
    job, meter, measured = loop.job, _Meter(loop, update), []
    for largest in map(LargestBatch, data):
        if (peak := meter.peak(largest, largest.size)) is None:
            fitting = meter.most_that_fit(largest, accumulating=False)
            sink.record("memory", peak_bytes=None, measured=True, max_batch_size=fitting, verdict="does not fit")
            if not is_left_to_framework(job, largest.split, fitting, sink):
                advised = meter.most_that_fit(largest, accumulating=True)
                sink.observe(evidence.OutOfMemory(largest.split, largest.size, advised, loop.device.name))
            return
        measured.append((peak, largest))
    own, largest = max(measured, key=lambda each: each[0])
    size, stated = largest.size, job.settings.machine.gpu_memory_gib
    trained = Layout.of(job.modules).whole.trained
    peak = own + (trained if job.ranks > 1 and job.ddp is None else 0)  # the buckets of a DDP that is yet to come
    capacity = stated * 2**30 if stated else loop.device.capacity() or 0
    room = room_on(capacity) if stated else max(own, capacity / MARGIN)
    half = meter.peak(largest, size // 2) if size >= _LEAST_HALVED else None
    slope = (own - half) / (size - size // 2) if half and own > half else None
    most = max(0, size + int((room - peak) // slope)) if slope else None
    uncounted = uncounted_in(job, [each.split for _, each in measured], meter.has_backward, meter.has_update)
    verdict = verdict_on(peak, capacity, not uncounted) if stated or peak > room else None if uncounted else "fits"
    is_known = not uncounted and (most or verdict != "too close to call")
    sink.record("memory", peak_bytes=peak, measured=True, max_batch_size=most if is_known else None)
    sink.record("memory", verdict=verdict, uncounted=list(uncounted))
    if peak > room and is_left_to_framework(job, largest.split, most, sink):
        return
    remedies = None
    kept = 0 if job.framework.accumulates or largest.split != "train" else trained
    if peak > room and slope and (count := size + int((room - peak - kept) // slope)) > 0:
        remedies = [Remedy(int(peak + kept - (size - count) * slope), count, -(-size // count))]
    sink.observe(evidence.PeakKnown(largest.split, verdict, peak, capacity, size, {}, uncounted, remedies))


class _Meter(LoopCallback):
    kinds = frozenset({Kind.BACKWARD, Kind.OPTIMIZER_STEP})

    def __init__(self, loop: GeneratedLoop, update: bool) -> None:
        self._loop, self._update = loop, update
        self.has_backward = self.has_update = False

    def after(self, event: Event) -> None:
        self.has_backward |= event.kind is Kind.BACKWARD
        self.has_update |= event.kind is Kind.OPTIMIZER_STEP

    def most_that_fit(self, largest: LargestBatch, accumulating: bool) -> int:
        sizes = range(1, largest.size)
        return bisect.bisect_left(sizes, True, key=lambda size: self.peak(largest, size, accumulating) is None)

    def peak(self, largest: LargestBatch, size: int, accumulating: bool = False) -> int | None:
        """Return None if the step runs out of memory. Any other failure is the other stages' business."""
        loop, formed, failures = self._loop, largest.batch(size), []
        accumulates = largest.split == "train" and (accumulating or loop.job.framework.accumulates)

        def steps() -> None:
            for _ in range(_STEPS if formed.packed else 0):
                for name in loop.run.updates.given if accumulates else ():
                    loop.run.parameters[name].grad = torch.zeros_like(loop.run.parameters[name])
                failures.append(loop.try_batch(formed.batch, TrialSpec(largest.split, 0, updates=self._update)).failure)

        try:
            with patched([scaler_never_skipping()]), loop.telling(self):
                peak = loop.device.peak(steps)
        except torch.OutOfMemoryError:  # there is no room for the gradients alone
            return None
        finally:
            loop.step.clear_gradients()
            loop.reset()
        return None if any(failure and failure.is_out_of_gpu_memory for failure in failures) else peak
