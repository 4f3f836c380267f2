"""Say what a check has left out of the arithmetic, and do what can be done without it."""

from __future__ import annotations

from collections.abc import Collection

from preflight._core.event_sink import EventSink
from preflight._hollow.mode import Hollow
from preflight._loop.trial import TrialRecord
from preflight._stages.data import DataChecks


def record_left_out(hollow: Hollow, data: Collection[DataChecks], on_few_rows: TrialRecord, sink: EventSink) -> None:
    for what in hollow.kernels:
        sink.skip("kernel", f"{what} was not run")
    for what in hollow.unchecked:
        sink.skip("weights", what)
    if not hollow.has_left_out:
        return
    sink.record("device", hollow=True)
    if hollow.kernels and not hollow.is_triggered:
        why = "a kernel's results were made up"
    elif hollow.has_hollow_weights:
        why = "its weights are too large"
    else:
        why = (
            "even a few samples are too large"
            if data
            else "a batch is too large, and no DataLoader gives a smaller one"
        )
    computed = (
        "only one step on a few samples was computed" if on_few_rows.is_computed else f"no step was computed: {why}"
    )
    sink.skip("loss-nonfinite", computed)
    for checks in data:  # no step can tell whether the model masks a sample's NaN
        checks.observe_unstepped()
