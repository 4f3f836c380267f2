"""Run a script only as far as one of its loaders, for `bench` and `show`."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

from torch.utils.data import DataLoader

from preflight._core import debug
from preflight._core.errors import ConfigError
from preflight._core.event_sink import EventSink
from preflight._loop.run import Run
from preflight._stages.script.launch import Launch
from preflight._stages.script.loaders import Loaders, SeenLoader
from preflight._stages.target_tracer import TargetTracer, scripts_variables
from preflight._tensors.process_state import process_restored


def with_loader(
    launch: Launch, name: str, sink: EventSink, work: Callable[[DataLoader, Run], None], learns_targets: bool = False
) -> None:
    """Do the work on a split's loader, while the script stands at it. Raises ConfigError if it never does."""
    run, errors = launch.new_run(launch.spec(real_steps=1), sink), list[Exception]()
    found: list[SeenLoader] = []

    def take(seen: SeenLoader) -> None:
        if seen.name != name:
            return
        found.append(seen)
        try:
            if isinstance(loader := launch.readable(seen.loader), str):
                raise ConfigError(f"the script's {name} loader cannot be read: {loader}")
            with run.paused(), process_restored():
                work(loader, run)
        except Exception as error:  # it is raised below, where the script cannot catch it
            errors.append(error)
        if run.result is None:
            run.stop("it has come to the loader")

    @contextlib.contextmanager
    def aside() -> Iterator[None]:
        with debug.suppress(Exception), run.paused(), process_restored():
            yield

    run.callbacks += [TargetTracer(run, aside, scripts_variables, probes=False)] if learns_targets else []
    run.callbacks.append(loaders := Loaders(run, sink, take, takes_snapshots=False))
    result = launch.run(run)
    if not found:
        loaders.name_the_rest()
    if errors:
        raise errors[0]
    if not found:
        how = f"it raises {result.failure}" if result.failure else result.reason or "it has ended"
        raise ConfigError(f"the script has iterated no DataLoader for {name}: {how}")
