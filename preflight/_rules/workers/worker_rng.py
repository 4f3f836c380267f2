"""Workers, or epochs, repeat the same random numbers.

Why it matters: augmentation gives far less variety than it seems to, so the model overfits sooner.
Found by: following the state of each generator that the reads use, in two workers and two epochs.
Not reported: the global generators, which DataLoader seeds; a generator seeded from the index; the validation split.
Fix: draw from torch's, NumPy's or Python's global generator, or seed yours from get_worker_info().seed % 2**32

Example:
    self.rng = np.random.default_rng(0)  # in __init__, so each worker gets a copy
"""

from __future__ import annotations

import pickle
import random
import zlib
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from preflight._core import budget, debug
from preflight._core.finding import Finding
from preflight._data.split import Split
from preflight._readers.context import WorkerContext
from preflight._readers.pool import call
from preflight._readers.reader import ReaderDied
from preflight._rules.rule import NotApplicable, Rule, Skip
from preflight._stages import evidence
from preflight._tensors.objects import generator_state, private_generators

RULE = Rule(__name__, needs=evidence.Probed)

_LEAST_READS, _MOST_READS = 3, 8  # it takes three to tell a constant seed from one that follows the index
GLOBAL_GENERATORS = {"random": random, "np.random": np.random, "torch's global generator": torch.default_generator}
_States = dict[str, list[int]]  # each generator's state before the first read, and after each


@RULE.check(evidence.Planned)
def _applies(planned: evidence.Planned) -> None:
    # A stream's workers may rightly shuffle alike, so that each can take its own part.
    if planned.split.is_stream or planned.split.name != "train":
        raise NotApplicable("it takes a training set that is not a stream")


@RULE.check(evidence.Probed)
def _repeats(probed: evidence.Probed) -> Finding | None:
    split, indices = probed.split, probed.indices[:_MOST_READS]
    if len(indices) < _LEAST_READS:
        raise Skip("too few samples could be read")
    try:
        # Forked readers are quick to start, and what they do not repeat spawned ones will not.
        found = _compare_workers(split, indices, "fork")
        if found and split.pools.method != "fork":
            found = _compare_workers(split, indices, split.pools.method)
    except ReaderDied as died:
        raise Skip(f"a reader was lost ({died.failure})") from None
    return _finding(found, split) if found else None


def _finding(found: Repetition, split: Split) -> Finding:
    if found.between == ["samples"]:
        message = (
            f"Each read seeds {found.generator} with the same value, so every sample gets the same random numbers."
        )
        return RULE.finding("warning", message, f"do not seed it inside {split.reading_method}")
    who = " and ".join({"workers": "every worker", "epochs": "every epoch"}[what] for what in found.between)
    message = (
        f"{who[0].upper()}{who[1:]} draw{'s' * (len(found.between) == 1)} the same numbers from {found.generator}."
    )
    fix = (
        f"seed {found.generator} in each worker from get_worker_info().seed % 2**32, which differs by worker and epoch"
    )
    return RULE.finding("warning", message, fix, effect="the augmentation is far less varied than it seems")


@dataclass
class Repetition:
    generator: str
    between: list[str]  # "workers", "epochs" or "samples"


def _compare_workers(split: Split, indices: list[int], method: str) -> Repetition | None:
    def states(worker: int, seed: int, count: int | None = None) -> _States:
        role = (worker, split.workers) if split.workers else None
        with split.pools.new(method=method, worker=role, seed=split.settings.seed + seed) as readers:
            return call(readers, trace_generators, indices[:count], count is None)  # type: ignore[no-any-return]

    first = states(0, 1001)
    for name, trace in first.items():
        if trace[0] != trace[1] and len(set(trace[1:-1])) == 1 and len(trace) > 4:
            return Repetition(name, ["samples"])
    # One that is seeded from the index is where it was when the first sample is read again, at the end.
    drawn = [name for name, trace in first.items() if len(set(trace[1:])) > 1 and trace[1] != trace[-1]]
    if not drawn or not split.workers:
        return None
    count = len(next(iter(first.values()))) - 2
    others = {"workers": states(1, 1002, count)} if split.workers > 1 else {}
    others |= {} if split.loader.persistent_workers else {"epochs": states(0, 2001, count)}
    for name in drawn:
        if between := [what for what, other in others.items() if other.get(name, [])[1:] == first[name][1:]]:
            return Repetition(name, between)
    return None


def trace_generators(context: WorkerContext, indices: list[int], timed: bool) -> _States:
    """Follow each generator's state through some reads, the last of which repeats the first. Runs in a reader."""
    roots = {"dataset": context.loader_parts.dataset, "collate_fn": context.loader_parts.collate_fn}
    generators = GLOBAL_GENERATORS | private_generators(roots)
    traces = {name: [_state(generator)] for name, generator in generators.items()}
    deadline = budget.QUICK_PROBE.start()

    def read(index: int) -> None:
        with debug.suppress(Exception):
            sample = context.read(index)
            context.collate([sample, sample])
        if len(traces["random"]) == 1:  # some are made at the first read
            generators.update(private_generators(roots))
        for name, generator in generators.items():
            traces.setdefault(name, [0]).append(_state(generator))

    for number, index in enumerate(indices):
        if number < _LEAST_READS or not timed or not deadline.passed:
            read(index)
    read(indices[0])
    return traces


def _state(generator: Any) -> int:
    state = generator_state(generator)
    return zlib.crc32(state.numpy().tobytes() if isinstance(state, torch.Tensor) else pickle.dumps(state))
