"""Read a sample so that two reads of it can be compared, whatever its augmentation."""

from __future__ import annotations

from typing import Any

from preflight._core import budget, debug
from preflight._readers.context import DESCRIBING, WorkerContext
from preflight._tensors.digests import Digests, digests
from preflight._tensors.objects import generator_state, private_generators, set_generator_state
from preflight._tensors.seeds import seed_globals


class _FirstStates:
    """The dataset's own generators, each with the state in which this reader first saw it."""

    generators: list[tuple[Any, Any]] | None = None


def read_alike(context: WorkerContext, indices: list[int]) -> dict[int, Digests]:
    """Return each sample's digests, read with every generator in the same state. Runs in a reader."""
    found, deadline = {}, budget.SHORT_PROBE.start()
    for index in indices:
        with debug.suppress(Exception):
            found[index] = digests_of(context, read_seeded(context, index))
        if deadline.passed and len(found) > 1:
            break
    return found


def read_seeded(context: WorkerContext, index: int) -> Any:
    first = context.state(_FirstStates)
    if first.generators is None:
        generators = private_generators({"dataset": context.loader_parts.dataset}).values()
        first.generators = [(generator, generator_state(generator)) for generator in generators]
    for generator, state in first.generators:
        set_generator_state(generator, state)
    seed_globals(index)
    return context.read(index)


def can_read(context: WorkerContext, index: int) -> bool:
    """Return whether the read works. Runs in a reader."""
    try:
        context.read(index)
    except Exception as error:
        debug.record(error)
        return False
    return True


def digests_of(context: WorkerContext, sample: Any) -> Digests:
    with context.phase(DESCRIBING):
        return digests(sample)


def difference(first: Digests, second: Digests) -> str | None:
    return next((name for name in first | second if first.get(name) != second.get(name)), None)
