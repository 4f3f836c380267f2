"""Read a sample so that two reads of it can be compared, whatever its augmentation."""

from __future__ import annotations

import contextlib
from typing import Any

from preflight._budget import Deadline
from preflight._data.desk import DESCRIBING, Desk
from preflight._data.digests import Digests, digests
from preflight._data.objects import generator_state, private_generators, set_generator_state
from preflight._seeds import seed_globals


def read_alike(desk: Desk, indices: list[int]) -> dict[int, Digests]:
    """A task: each sample's digests, read with every generator in the same state."""
    found, deadline = {}, Deadline(1.0)
    for index in indices:
        with contextlib.suppress(Exception):
            found[index] = digests_of(desk, read_seeded(desk, index))
        if deadline.passed and len(found) > 1:
            break
    return found


def read_seeded(desk: Desk, index: int) -> Any:
    if "generators" not in desk.memory:
        generators = private_generators({"dataset": desk.recipe.dataset}).values()
        desk.memory["generators"] = [(generator, generator_state(generator)) for generator in generators]
    for generator, state in desk.memory["generators"]:
        set_generator_state(generator, state)
    seed_globals(index)
    return desk.read(index)


def can_read(desk: Desk, index: int) -> bool:
    """A task."""
    try:
        desk.read(index)
    except Exception:
        return False
    return True


def digests_of(desk: Desk, sample: Any) -> Digests:
    with desk.phase(DESCRIBING):
        return digests(sample)


def difference(first: Digests, second: Digests) -> str | None:
    return next((name for name in first | second if first.get(name) != second.get(name)), None)
