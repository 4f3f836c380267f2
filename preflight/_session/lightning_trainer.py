"""Check what a Lightning Trainer is about to run."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from preflight._core.event_sink import EventSink
from preflight._report.report import Report
from preflight._session.in_process import check_in_process
from preflight._sources.live.lightning_trainer import changeable_parts, job_of_trainer


def check_trainer(trainer: Any, module: Any, options: dict[str, Any]) -> Report:
    job, left_out = job_of_trainer(trainer, module, options)

    @contextlib.contextmanager
    def noting(sink: EventSink) -> Iterator[None]:
        for reason in left_out:
            sink.stop(reason, early=False)
        yield

    return check_in_process(job, False, around=noting, others=changeable_parts(trainer))
