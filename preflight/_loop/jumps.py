"""How far a pass may jump. The first of each event that goes by a count is core, however early the jumps begin."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

_MARGIN = 2  # counts that run before an event: one is under way at the jump, and a wrapper may have fetched the next


@dataclass(frozen=True)
class Counter:
    """A count by which the code around a loop times its validations, its saves or its end."""

    value: int
    events: Sequence[int]
    is_of_steps: bool  # otherwise of batches
    advance: Callable[[int], None] | None = None  # None where the loop can only run up to its events


@dataclass
class Counters:
    counters: list[Counter] = field(default_factory=list)
    accumulation: int | None = None  # the batches of a step, where a trainer says so

    def room(self, most: float, steps_per_batch: float) -> float:
        """Return how many batches may be left out, up to `most`, without passing an event."""
        for counter in self.counters:
            ahead = [event - counter.value for event in counter.events if event > counter.value]
            per_batch = steps_per_batch if counter.is_of_steps else 1
            if ahead and per_batch:
                most = min(most, math.floor((min(ahead) - _MARGIN) / per_batch) if counter.advance else 0)
        return most - most % self.accumulation if self.accumulation and math.isfinite(most) else most


@dataclass(frozen=True)
class Jump:
    batches: float  # infinite in a stream that has neither a known end nor an event ahead
    steps_per_batch: float = 0.0
    told: Counters = field(default_factory=Counters)

    @property
    def steps(self) -> int:
        return round(self.batches * self.steps_per_batch)

    def advance_counters(self) -> None:
        for counter in self.told.counters:
            if counter.advance:
                counter.advance(self.steps if counter.is_of_steps else int(self.batches))
