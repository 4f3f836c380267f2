"""Does one read disturb another? Shared buffers, data changed in place, and files shared between workers."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from preflight._budget import Deadline
from preflight._data.chunks import stream_from
from preflight._data.descriptors import read_offsets, restore_offsets
from preflight._data.desk import DESCRIBING, Desk
from preflight._data.digests import Digests, array_digest, digests
from preflight._data.fields import as_array
from preflight._data.objects import generator_state, private_generators, reachable, set_generator_state
from preflight._data.pool import call
from preflight._data.reader import Lost
from preflight._data.split import Split
from preflight._failure import Failure
from preflight._seeds import seed_globals

_MOST_HELD = 24


@dataclass
class Aliasing:
    field: str | None
    overwritten: bool = False  # a sample changed when another was read
    stored_in: str | None = None  # what a read changed in the dataset
    failure: Failure | None = None  # of the second read
    spreads: bool = False  # the change shows in other samples too


@dataclass
class Interference:
    file: str
    wrong: int
    reads: int
    failure: Failure | None


def find_aliasing(split: Split, indices: list[int]) -> Aliasing | None:
    held = max(2, min(split.plan.batch_size, _MOST_HELD))
    with contextlib.suppress(Lost), contextlib.closing(split.fresh_readers()) as readers:
        if split.is_stream:
            return call(readers, watch_stream, min(held, split.records.described))  # type: ignore[no-any-return]
        aliasing: Aliasing | None = call(readers, read_twice, indices)
        if not aliasing and len(indices[:held]) > 2:
            aliasing = call(readers, hold_for_a_batch, indices[:held])
        if aliasing and aliasing.stored_in and not split.is_read_here:
            with split.pool() as after, split.pool() as alone:
                second = call(after, read_alike, indices[:2]).get(indices[1])
                aliasing.spreads = second != call(alone, read_alike, indices[1:2]).get(indices[1])
        return aliasing
    return None


def find_interference(split: Split, indices: list[int]) -> Interference | None:
    """Suspect a file whose offset here moves when a worker reads, and convict it by letting two workers race."""
    offsets = read_offsets()
    if not offsets or split.workers < 2 or split.method != "fork" or split.is_stream:
        return None
    try:
        with split.pool(shares_offsets=True) as readers:
            call(readers, read_alike, indices[:4])
        if not (moved := restore_offsets(offsets)):
            return None
        with split.pool() as readers:
            truth = call(readers, read_alike, indices)
        if _race(split, truth, 0.2, shares_offsets=False)[0]:
            return None  # the reads differ by themselves
        wrong, reads, failure = _race(split, truth, 1.5, shares_offsets=True)
        return Interference(moved[0], wrong, reads, failure) if wrong else None
    except Lost:
        return None
    finally:
        restore_offsets(offsets)


def find_other_data(split: Split, indices: list[int]) -> str | None:
    """A field that a spawned worker, which imports everything anew, reads otherwise than the main process."""
    if split.method == "fork" or split.is_stream or private_generators({"dataset": split.recipe.dataset}):
        return None
    with contextlib.suppress(Lost), split.pool(method="fork") as forked:
        pools = (forked, forked, split.readers, split.readers)
        first, again, other, other_again = (call(pool, read_alike, indices[:8]) for pool in pools)
        if first == again and other == other_again and first.keys() == other.keys():
            changed = [_difference(first[index], other[index]) for index in first]
            return changed[0] if changed and None not in changed else None
    return None


def read_alike(desk: Desk, indices: list[int]) -> dict[int, Digests]:
    """A task: each sample's digests, read with every generator in the same state."""
    found, deadline = {}, Deadline(1.0)
    for index in indices:
        with contextlib.suppress(Exception):
            found[index] = _digests_of(desk, _read_alike(desk, index))
        if deadline.passed and len(found) > 1:
            break
    return found


def read_twice(desk: Desk, indices: list[int]) -> Aliasing | None:
    """A task."""
    deadline = Deadline(0.5)
    for index, other in zip(indices[::2], indices[1::2], strict=False):
        try:
            first, overwritten = _hold(desk, [index, other])
        except Exception:
            continue
        if overwritten:
            return overwritten
        try:
            name = _difference(first, _digests_of(desk, _read_alike(desk, index)))
        except Exception as error:
            if all(_fails(desk, index) for _ in range(8)):
                return Aliasing(None, failure=Failure.caught(error))
            continue
        if name is not None:
            stored = list(_stored_data(desk))
            before = [_fingerprint(value) for _, value in stored]
            _fails(desk, index)
            changed = (path for (path, value), old in zip(stored, before, strict=True) if _fingerprint(value) != old)
            return Aliasing(name, stored_in=path) if (path := next(changed, None)) else None
        if deadline.passed:
            break
    return None


def hold_for_a_batch(desk: Desk, indices: list[int]) -> Aliasing | None:
    """A task. A dataset may take turns among a few buffers, which must be as many as a batch has samples."""
    with contextlib.suppress(Exception):
        return _hold(desk, indices)[1]
    return None


def watch_stream(desk: Desk, count: int) -> Aliasing | None:
    """A task."""
    held, deadline = list[tuple[Any, Digests]](), Deadline(1.0)
    with contextlib.suppress(Exception):
        for sample in stream_from(desk, 0, count):
            held.append((sample, digests(sample)))
            if deadline.passed and len(held) > 1:
                break
    changes = (_difference(first, _digests_of(desk, sample)) for sample, first in held)
    name = next((name for name in changes if name is not None), None)
    return None if name is None else Aliasing(name, overwritten=True)


def count_wrong_reads(desk: Desk, truth: dict[int, Digests], seconds: float) -> tuple[int, int, Failure | None]:
    """A task."""
    wrong, reads, failure, deadline = 0, 0, None, Deadline(seconds)
    for index in itertools.cycle(truth):
        if deadline.passed or wrong >= 20:
            break
        reads += 1
        try:
            wrong += _digests_of(desk, _read_alike(desk, index)) != truth[index]
        except Exception as error:
            wrong, failure = wrong + 1, Failure.caught(error)
    return wrong, reads, failure


def _hold(desk: Desk, indices: list[int]) -> tuple[Digests, Aliasing | None]:
    """The first sample's digests, and whether reading the others changes it."""
    held, deadline = _read_alike(desk, indices[0]), Deadline(0.3)
    first = _digests_of(desk, held)
    for index in indices[1:]:
        desk.read(index)
        if deadline.passed:
            break
    name = _difference(first, _digests_of(desk, held))
    if name is None or desk.reads_many and not _repeats_in_batch(desk, indices, name):
        return first, None
    return first, Aliasing(name, overwritten=True)


def _repeats_in_batch(desk: Desk, indices: list[int], name: str) -> bool:
    """`__getitems__` may fill one buffer for each batch, which is collated before the next."""
    samples = desk.read_many(indices) if desk.lists_samples else []
    return len({_digests_of(desk, sample).get(name) for sample in samples}) < len(samples)


def _race(split: Split, truth: dict[int, Digests], seconds: float, **role: Any) -> tuple[int, int, Failure | None]:
    orders = [(truth, seconds), (dict(reversed(truth.items())), seconds)]
    with split.pool(2, **role) as readers:
        results = [result for _, result in readers.run(count_wrong_reads, lambda: orders.pop() if orders else None)]
    results = [(1, 1, result.failure) if isinstance(result, Lost) else result for result in results]
    wrong, reads, failures = zip(*results, strict=True)
    return sum(wrong), sum(reads), next(filter(None, failures), None)


def _read_alike(desk: Desk, index: int) -> Any:
    if "generators" not in desk.memory:
        generators = private_generators({"dataset": desk.recipe.dataset}).values()
        desk.memory["generators"] = [(generator, generator_state(generator)) for generator in generators]
    for generator, state in desk.memory["generators"]:
        set_generator_state(generator, state)
    seed_globals(index)
    return desk.read(index)


def _digests_of(desk: Desk, sample: Any) -> Digests:
    with desk.phase(DESCRIBING):
        return digests(sample)


def _fails(desk: Desk, index: int) -> bool:
    try:
        desk.read(index)
    except Exception:
        return True
    return False


def _difference(first: Digests, second: Digests) -> str | None:
    return next((name for name in first | second if first.get(name) != second.get(name)), None)


def _stored_data(desk: Desk) -> Iterator[tuple[str, Any]]:
    for path, value in reachable({"dataset": desk.recipe.dataset}, width=10**6, most=300_000):
        # A map of a file may be far larger than the memory.
        if type(value) in (list, dict) or isinstance(value, np.ndarray | torch.Tensor) and value.nbytes < 2**31:
            yield path, value


def _fingerprint(value: Any) -> object:
    if isinstance(value, list | dict):
        items = value.values() if isinstance(value, dict) else value
        return [item for item in items if isinstance(item, int | float | str) and item == item]
    return None if (array := as_array(value)) is None else array_digest(array)
