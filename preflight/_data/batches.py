"""Form batches of chosen samples where training would form them: in a reader, by the user's collate function."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from multiprocessing.reduction import ForkingPickler
from typing import Any, Literal

import numpy as np

from preflight._core import budget, debug
from preflight._core.deadline import Deadline
from preflight._core.errors import BatchUnavailable
from preflight._core.failure import Failure
from preflight._data.chunks import stream_from
from preflight._data.order import SpreadOrder
from preflight._data.split import Split
from preflight._readers.context import COLLATING, LEFT_OUT, READING, WorkerContext
from preflight._readers.pool import Arguments, call
from preflight._readers.reader import ReaderDied
from preflight._tensors.fields import tensors
from preflight._tensors.packing import pack, unpack
from preflight._tensors.seeds import sample_seed, seed_globals

_MOST_REPLAYED = 512  # samples that one more pass over a stream brings into memory
_PER_TASK = 256  # samples of such a pass, or batches of a fixed order, that are taken at once
_SHUFFLED_AT_ONCE = 4096  # an epoch is shuffled in parts, so that its order takes constant memory

Stage = Literal["", "read", "collate", "send"]


@dataclass
class CollateResult:
    packed: bytes | None = None
    failure: Failure | None = None
    stage: Stage = ""  # of the failure
    index: int = -1  # the sample that could not be read, if that is known

    @property
    def batch(self) -> Any:
        if self.packed is None:
            raise BatchUnavailable
        return unpack(self.packed)


def samples_for(context: WorkerContext, indices: Sequence[int], kept: dict[int, bytes], seed: int) -> Any:
    """Read each sample under its own seed, so that it is augmented alike in every batch that it is tried in."""
    if context.reads_many and not context.lists_samples:
        context.read(indices[0])
    if context.reads_many and (not kept or not context.lists_samples):
        seed_globals(seed)
        return context.read_many(indices)
    samples = []
    for index in indices:
        if index in kept:
            samples.append(unpack(kept[index]))
        else:
            seed_globals(sample_seed(seed, index))
            samples.append(context.read(index))
    return [sample for sample in samples if sample is not LEFT_OUT]


def form(context: WorkerContext, indices: list[int], kept: dict[int, bytes], seed: int) -> CollateResult:
    """Read and collate one batch. Runs in a reader."""
    try:
        samples = samples_for(context, indices, kept, seed)
    except (Exception, SystemExit) as error:
        return CollateResult(failure=Failure.caught(error), stage="read", index=context.last_read)
    seed_globals(seed)
    try:
        batch = context.collate(samples)
    except (Exception, SystemExit) as error:
        return CollateResult(failure=Failure.caught(error), stage="collate")
    try:
        with context.phase(COLLATING):
            for _, tensor in tensors(batch):
                if context.in_worker and tensor.requires_grad and not tensor.is_leaf:
                    ForkingPickler.dumps(tensor)  # torch's own refusal
            return CollateResult(pack(batch))
    except Exception as error:
        return CollateResult(failure=Failure.caught(error), stage="send")


def stream_samples(
    context: WorkerContext, start: int, count: int, wanted: set[int] | None
) -> tuple[int, dict[int, bytes]]:
    """Return how many more samples the stream gave, and those of them that are wanted. Runs in a reader."""
    found, taken = {}, 0
    with debug.suppress(Exception):  # the scan has reported it
        for taken, sample in enumerate(stream_from(context, start, count), 1):
            if wanted is None or start + taken - 1 in wanted:
                found[start + taken - 1] = pack(sample)
            if taken < count:
                budget.require_time()
    return taken, found


class Batches:
    def __init__(self, split: Split) -> None:
        self.split = split
        self._passing: dict[int, bytes] = {}  # a stream's samples that are being swept

    def form(self, indices: list[int], seed: int) -> CollateResult:
        return self._formed(self.arguments(indices, seed))

    def redraw(self, indices: list[int], seed: int) -> CollateResult:
        """Form a batch from new reads where that can be done: a kept sample holds the draw that it was read with."""
        return self.form(indices, seed) if self.split.is_stream else self._formed((indices, {}, seed))

    def _formed(self, arguments: Arguments) -> CollateResult:
        try:
            return call(self.split.readers, form, *arguments)  # type: ignore[no-any-return]
        except ReaderDied as lost:
            return as_formed(lost)

    def arguments(self, indices: list[int], seed: int) -> Arguments:
        held = self.split.records.kept
        kept = {index: held.get(index) or self._passing[index] for index in indices if self._holds(index)}
        if self.split.is_stream and not kept.keys() >= set(indices):
            raise BatchUnavailable
        return indices, kept, seed

    @contextlib.contextmanager
    def holding(self, kept: dict[int, bytes]) -> Iterator[None]:
        """Keep a swept batch's samples at hand while the stream moves on."""
        self._passing, before = self._passing | kept, self._passing
        yield
        if self.split.is_stream:  # the stream cannot give a culprit again
            self.split.records.kept |= {index: kept[index] for index in kept.keys() & self.split.excluded}
        self._passing = before

    def at_hand(self, indices: np.ndarray) -> np.ndarray:
        """Return those that can be put in a batch without going through a stream again."""
        return indices[np.isin(indices, list(self.split.records.kept))] if self.split.is_stream else indices

    @property
    def slow_read_s(self) -> float:
        """What each sample of a batch takes to read again, if that is slow. A read has no count to go by."""
        records = self.split.records
        is_slow = records.sample_s > budget.SLOW_READ_S and not self.split.is_stream
        return records.sample_s * max(0.0, 1 - len(records.kept) / max(1, records.described)) if is_slow else 0.0

    def fetch(self, indices: Iterable[int], deadline: Deadline) -> None:
        """Go through a stream again for samples that the scan did not keep."""
        if self.split.is_stream:
            missing = (index for index in indices if not self._holds(index))
            if wanted := set(itertools.islice(missing, _MOST_REPLAYED)):
                for found in self._replay(wanted, max(wanted) + 1, _PER_TASK, deadline):
                    self.split.records.kept |= found

    def epoch(self, seed: int, deadline: Deadline) -> Iterator[list[int]]:
        """Yield batches as training forms them, with each sample once and none that is known to be at fault.

        Where reading is slow, those whose samples the scan has saved come first.
        """
        split = self.split
        if split.is_stream:
            batches = self._streamed_batches(deadline)
        elif split.plan.order == "shuffled":
            batches = self._shuffled_batches(seed, deadline)
        else:
            batches = self._fixed_batches(seed)
        return ([index for index in batch if index not in split.excluded] for batch in batches)

    def _streamed_batches(self, deadline: Deadline) -> Iterator[list[int]]:
        records, plan, starts = self.split.records, self.split.plan, self.split.pools.part_starts
        stop, given = min(records.failed, default=plan.length), set[int]()
        if records.has_saved_reads:
            for start, end in zip(starts, [*starts[1:], plan.length or max(records.kept) + 1], strict=True):
                for first in range(start, end, plan.batch_size):
                    batch = list(range(first, min(first + plan.batch_size, end)))
                    if not all(map(records.kept.__contains__, batch)):
                        break
                    given.update(batch)
                    yield batch
        if len(given) != plan.length:
            for passing in self._replay(None, stop, plan.batch_size, deadline):
                self._passing = passing
                yield [index for index in passing if index not in given]

    def _shuffled_batches(self, seed: int, deadline: Deadline) -> Iterator[list[int]]:
        records, plan = self.split.records, self.split.plan
        saved = set(records.kept) if records.has_saved_reads else set()
        order, pending = SpreadOrder(plan.indices, seed + 1), []
        rest = iter(lambda: order.take(_SHUFFLED_AT_ONCE), [])
        unsaved = ([index for index in indices if index not in saved] for indices in rest)
        for indices in itertools.chain([sorted(saved)], unsaved):
            if deadline.passed:
                break
            shuffled = np.random.default_rng(seed).permutation(np.array(indices, np.int64))
            pending += shuffled[plan.reaches(shuffled)].tolist()
            whole = len(pending) - len(pending) % plan.batch_size
            yield from (pending[start : start + plan.batch_size] for start in range(0, whole, plan.batch_size))
            pending = pending[whole:]
        yield pending

    def _fixed_batches(self, seed: int) -> Iterator[list[int]]:
        records, plan = self.split.records, self.split.plan
        saved = records.kept if records.has_saved_reads else {}
        if plan.order == "drawn":
            drawn: Iterable[list[int]] = itertools.islice(plan.drawn_batches(), plan.batch_count)
            yield from sorted(drawn, key=lambda batch: sum(index not in saved for index in batch)) if saved else drawn
            return
        fullest = dict(Counter(index // plan.batch_size for index in saved).most_common())
        order = SpreadOrder(range(count := plan.batch_count or 0), seed)
        rest = itertools.chain.from_iterable(iter(lambda: order.take(_PER_TASK), []))
        for number in itertools.chain(fullest, (number for number in rest if number not in fullest)):
            if number < count:
                yield plan.batch_of(number * plan.batch_size) or []

    def _holds(self, index: int) -> bool:
        return index in self.split.records.kept or index in self._passing

    def _replay(
        self, wanted: set[int] | None, stop: int | None, count: int, deadline: Deadline
    ) -> Iterator[dict[int, bytes]]:
        # Its own readers, seeded as the scan's were, so that the positions are the same where they can be.
        starts = self.split.pools.part_starts
        for number, (position, end) in enumerate(zip(starts, [*starts[1:], math.inf], strict=True)):
            end = min(end, math.inf if stop is None else stop)
            with contextlib.closing(self.split.pools.part_readers(number)) as readers, contextlib.suppress(ReaderDied):
                while position < end and not deadline.passed:
                    asked = int(min(count, end - position))
                    taken, found = call(readers, stream_samples, position, asked, wanted)
                    yield found
                    if taken < asked:
                        break
                    position += taken


def as_formed(result: CollateResult | ReaderDied) -> CollateResult:
    if isinstance(result, CollateResult):
        return result
    stage: Stage = "collate" if result.phase == COLLATING else "read"
    return CollateResult(failure=result.failure, stage=stage, index=result.index if result.phase == READING else -1)
