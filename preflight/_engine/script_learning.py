"""The stages that tell what a script's model learns: from which targets, and whether its weights follow."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator

from preflight._core import budget
from preflight._core.event_sink import EventSink
from preflight._data.split import Split
from preflight._engine.judge import isolated
from preflight._loop.ending import Ending
from preflight._loop.run import Run
from preflight._stages.script.loaders import Met
from preflight._stages.script.teaching import Teaching
from preflight._stages.script.weights import Weights
from preflight._tensors.process_state import process_restored


class Learning:
    def __init__(self, run: Run, sink: EventSink) -> None:
        """Become a follower of the run."""
        self._run, self._sink = run, sink
        self._teaching, self._weights = Teaching(run, self._in_the_script), Weights(run)
        run.followers += [self._teaching, self._weights]

    def judge(self, train: Split, loaders: list[Met], ending: Ending) -> None:
        """Give the rules the evidence, once the run and its trials are over."""
        run, sink, supervision = self._run, self._sink, self._teaching.supervision
        if run.history.backwards:
            with isolated("weights", sink), budget.overtime():
                sink.observe(self._weights.evidence(train, ending))
        if threading.current_thread() is not threading.main_thread():
            sink.skip("supervision", "the script did not come back")
            return
        with isolated("supervision", sink):
            self._teaching.finish()
            if not supervision.has_watched:
                sink.skip("supervision", "no backward was seen to follow a call of a network")
                return
            data = {str(met.name): met.data.batches for met in loaders if met.data and met.name == "val"}
            if (taken := self._loader_that_taught(loaders)) and taken.data:
                data["train"] = taken.data.batches
            sink.observe(supervision.taught(train))
            for found in supervision.count(train, data, run.names, budget.current().depth):
                sink.observe(found)

    def _loader_that_taught(self, loaders: list[Met]) -> Met | None:
        if self._teaching.source is None:
            return None
        train = next((met for met in loaders if met.name == "train"), None)
        taken = next((met for met in loaders if met.source is self._teaching.source), train)
        return taken if taken is train else None

    @contextlib.contextmanager
    def _in_the_script(self) -> Iterator[None]:
        run = self._run
        with (
            run.paused(),
            process_restored(),
            budget.running(run.policy.clock),
            isolated("supervision", self._sink),
        ):
            yield
