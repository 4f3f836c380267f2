"""Keep a scan from blaming the samples that cannot be read without a server that was held back."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Iterator
from typing import Any

from preflight._core.event_sink import EventSink
from preflight._stages import evidence
from preflight._system.containment.contain import Containment
from preflight._system.patch import patched


class _HeldBack(BaseException):
    """Ends the scan. Not an Exception, so that nothing takes it for a failure of preflight's own."""


@contextlib.contextmanager
def unless_held_back(containment: Containment, sink: EventSink) -> Iterator[None]:
    started, observe = time.monotonic(), sink.observe

    def observe_or_stop(found: Any) -> None:
        # A made-up answer can make a sample wrong in any way, so nothing is judged after one.
        if isinstance(found, evidence.OfSplit) and (missed := containment.missed(started)):
            raise _HeldBack(missed)
        observe(found)

    try:
        with patched([(sink, "observe", observe_or_stop)]):
            yield
    except _HeldBack as missed:
        sink.stop(f"the samples cannot be read, since {missed}")
