"""Read every sample, or as many as the time allows, whatever the reads do to their processes."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import itertools
import math
import time
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field

import numpy as np

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._core.failure import Failure
from preflight._data.chunks import Chunk, ChunkOptions, scan_indices, scan_stream
from preflight._data.confirm import crashes_for_want_of_writing, met_a_disowned_handle, waits_only_in_a_fork
from preflight._data.division import workers_differ
from preflight._data.growth import Usage
from preflight._data.order import SpreadOrder
from preflight._data.records import Records
from preflight._data.split import Split
from preflight._data.throttle import Throttle, mostly_waits
from preflight._readers.context import STARTING
from preflight._readers.pool import Arguments, Stalled, call
from preflight._readers.reader import ReaderDied
from preflight._system import host

_MOST_IN_CHUNK = 32_768  # a larger task saves nothing more, and a crash loses all of it
_CHUNK_GROWTH = 8  # from one task to the next: the first reads may have been quick by chance
_LEAST_READS, _LEAST_READS_S = 16, 1.0  # for a pace, even if starting the readers has taken the scan's time
_PARTS = 4  # a reader's share of what is left, or a chunk that was lost, is cut into this many
_LEAST_PART = 32  # near the end, tasks shrink to no less than this part of their size
_LONGEST_RUN, _LEAST_RUNS = 64, 1000  # neighbours are read together only while the draws stay this many
_STALL_FACTOR = 200  # times the mean read; ordinary reads vary far less
_MOST_FAILURES = 1_000_000  # they are all held in memory
_HOPELESS_HANGS, _HOPELESS_CRASHES = 4, 200  # with not one good read; each hang costs its whole time limit
_RECORDS_SHARE = 16  # --full may fill this part of the free memory
_MOST_SAVED_BYTES, _SAVED_SHARE = 2**29, 8  # of slow samples: little beside a training job, or beside what is free
_PART_STRIDE = 2**40  # between the positions of two workers' parts, until their lengths are known


@dataclass
class _Doubts:
    """Reads that failed among more readers than training has. They count only if they fail among few as well."""

    unread: list[int] = field(default_factory=list)
    failures: dict[int, Failure] = field(default_factory=dict)  # by sample, or -1 where that is not known


@dataclass
class _Part:
    """How far a stream, or one worker's part of it, has been read."""

    position: int = 0
    has_stopped: bool = False
    has_ended: bool = False  # without a failure


@dataclass
class Scan:
    """One pass. Its findings are in `split.records`; what is here is about the pass itself."""

    split: Split
    deadline: Deadline
    digests: bool
    share: tuple[int, int] = (0, 1)  # this rank, and the number of ranks that divide the samples
    saving: Deadline | None = None  # a later one, which holds for as long as the samples are saved for the steps
    seconds: float = 0.0
    waited_s: float = 0.0  # the part of `read_s` in which the readers waited for the storage
    readers: int = 1
    refusal: Failure | None = None  # with which the storage answered more readers than that
    run: int = 1  # how many neighbours were taken at a time
    usage: list[Usage] = field(default_factory=list)
    start_failure: Failure | None = None  # a reader that could not start
    finished: bool = False
    is_paused: bool = False  # the stream waits, and its workers have parts that can be read side by side
    needs_own_process: bool = False  # no reader may or can read the dataset
    disowned: Failure | None = None  # of a read that was refused a write, or an inherited connection
    # When the count of samples had last doubled, and the time before. The pace is taken from the earlier on.
    _marks: deque[tuple[float, int]] = field(default_factory=lambda: deque(maxlen=2))
    _rate: float = 0.0
    _chunk_size: int = 1
    _has_doubted_fork: bool = False
    _hangs: int = 0
    _crashes: int = 0

    @property
    def read_s(self) -> float:
        return self.split.records.read_s

    def read_all(self) -> None:
        self._empty_records()
        with self._reading() as options:
            if self.split.is_stream:
                self._scan_stream(options)
            else:
                self._scan_indices(options)

    def full_s(self) -> float | None:
        """Return how long it would take to read every sample at this scan's pace, where their number is known."""
        if (length := self.split.plan.length) is None or not self._rate:
            return None
        return self.seconds + max(0, length - self.split.records.scanned) / self._rate / self.share[1]

    def read_again(self, indices: list[int]) -> None:
        """Record samples whose first read failed, and whose second did not."""
        self.split.records.forgive(indices)
        with self._reading() as options, contextlib.suppress(ReaderDied):
            while indices:
                chunk = call(self.split.readers, scan_indices, indices, options)
                self._take(dataclasses.replace(chunk, failures=[]))
                self.split.records.described += len(chunk.failures)  # the storage has failed again
                indices = indices[chunk.taken :]

    def add_workers_parts(self, first: int) -> None:
        """Read the stream as each of the workers from `first` on, side by side, and number the parts end to end."""
        split = self.split
        parts = {number: _Part(number * _PART_STRIDE) for number in range(first, split.workers)}
        lengths = [split.plan.length or 0] * first
        if not first:
            self._empty_records()
        split.plan.length, self._chunk_size = None, 1
        with self._reading() as options, split.pools.side_by_side() as readers:
            self.readers = min(readers.size, len(parts))
            supplies = {number: functools.partial(self._next_of, part, options) for number, part in parts.items()}
            try:
                for number, result in readers.run_by_seat(scan_stream, supplies):
                    self._take_part(parts[number], result)
            finally:
                lengths += [part.position % _PART_STRIDE for part in parts.values()]
                starts = np.array([0, *itertools.accumulate(lengths)])
                split.records.renumber(lambda index: starts[index // _PART_STRIDE] + index % _PART_STRIDE)
                split.pools.part_starts = starts[:-1].tolist()
            self.finished = all(part.has_stopped for part in parts.values())
            split.plan.length = sum(lengths) if all(part.has_ended for part in parts.values()) else None

    def _empty_records(self) -> None:
        free = host.available_memory()
        most_saved = min(_MOST_SAVED_BYTES, free // _SAVED_SHARE) // self.share[1]
        self.split.records = Records(free // _RECORDS_SHARE if self.split.settings.full else 0, most_saved)
        self.waited_s = 0.0
        self._marks.extend([(time.monotonic(), 0)] * 2)

    @contextlib.contextmanager
    def _reading(self) -> Iterator[ChunkOptions]:
        started = time.monotonic()
        try:
            yield ChunkOptions(
                started + self.deadline.left, self.digests, self.split.plan.batch_size, self.split.pools.seed
            )
        finally:
            self.seconds += time.monotonic() - started
            self.split.sink.cover(self.split.name, scanned=self.split.records.scanned, total=self.split.plan.length)

    def _scan_indices(self, options: ChunkOptions) -> None:
        split, length = self.split, self.split.plan.length or 0
        self.run = 1 if split.plan.order != "sequential" else max(1, min(_LONGEST_RUN, length // _LEAST_RUNS))
        order = SpreadOrder(split.plan.indices, split.settings.seed, self.run, self.share)
        again: deque[Arguments] = deque()
        throttle = Throttle(split.pools, self.deadline)

        def supply() -> Arguments | None:
            if self._is_over(self.deadline):
                return None
            if again:
                return again.popleft()
            fair = self._unread() // (_PARTS * split.readers.size)
            indices = order.take(min(self._chunk_size, max(1, fair, self._chunk_size // _LEAST_PART)))
            return (indices, options) if indices else None

        def supply_again(retrying: Deadline) -> Arguments | None:
            return again.popleft() if again and not self._is_over(retrying) else None

        while (doubts := self._read(supply, again, options, throttle)).failures and not self.needs_own_process:
            throttle.calm()
            again.extendleft(([index], options) for index in reversed(doubts.unread))
            self._read(functools.partial(supply_again, budget.LONG_PROBE.start()), again, options, throttle)
            read = set(split.records.indices().tolist())
            if refusals := [failure for index, failure in doubts.failures.items() if index in read or index < 0]:
                throttle.back_off(refusals[0])
            else:
                throttle.acquit()
        self.readers, self.refusal = split.readers.size, throttle.refusal
        throttle.finish()
        self.finished = not again and not order.take(1) and not self.start_failure and not self.needs_own_process

    def _read(
        self, supply: Callable[[], Arguments | None], again: deque[Arguments], options: ChunkOptions, throttle: Throttle
    ) -> _Doubts:
        """Run the supply's tasks until it has no more, or there are doubts. What must be repeated goes to `again`."""
        split, doubts = self.split, _Doubts()
        moved: dict[int, int] = {}  # chunks, by id, that stalled at an index and whose others were handed on

        def next_task() -> Arguments | None:
            args = None if doubts.failures else supply()
            return args and (args[0], self._with_room(args[1], split.readers.size))

        def stall_s() -> float:
            if not split.records.described:
                return math.inf if split.workers else budget.FIRST_STALL_S
            return max(budget.LEAST_STALL_S, _STALL_FACTOR * self.read_s / split.records.described)

        def retry(indices: list[int], with_options: ChunkOptions = options) -> None:
            # In parts, so that a chunk with many crashes is not read from its start after each.
            part = max(1, -(-len(indices) // _PARTS))
            again.extend((indices[start : start + part], with_options) for start in range(0, len(indices), part))

        for (indices, used), result in split.readers.run(scan_indices, next_task, stall_s):
            if self._gives_way(result):
                break
            if isinstance(result, Stalled):
                if len(indices) > 1 and result.index in indices:
                    moved[id(indices)] = result.index
                    retry([index for index in indices if index != result.index])
                continue
            if id(indices) in moved:
                indices = [moved.pop(id(indices))]
                if not isinstance(result, ReaderDied) or result.index != indices[0]:
                    retry(indices)
                    continue
            if not isinstance(result, ReaderDied):
                throttle.take(result, self._unread())
                if throttle.is_crowded:
                    doubts.failures |= {index: failure for index, failure, _ in result.failures}
                    doubts.unread += [index for index, _, _ in result.failures]
                    result.failures = []
                self._take(result)
                retry(indices[result.taken :], used)
            elif throttle.is_crowded:
                culprits = [result.index] if result.index in indices else indices
                doubts.failures |= dict.fromkeys([-1] if result.phase == STARTING else culprits, result.failure)
                doubts.unread += culprits
                retry([] if culprits is indices else [index for index in indices if index != result.index], used)
            elif result.phase == STARTING:
                self.start_failure = result.failure
            elif len(indices) == 1 or result.index in indices:
                culprit = indices[0] if len(indices) == 1 else result.index
                self._blame(culprit, result.failure)
                retry([index for index in indices if index != culprit], used)
            else:
                retry(indices, dataclasses.replace(options, singly=True))
        return doubts

    def _unread(self) -> int:
        return (self.split.plan.length or 0) // self.share[1] - self.split.records.scanned

    def _with_room(self, options: ChunkOptions, readers: int) -> ChunkOptions:
        """Give a task its reader's part of the room that is left for slow samples, and what the user's rules want."""
        records = self.split.records
        room = (records.most_saved_bytes - records.saved_bytes) // readers
        return dataclasses.replace(options, room=room, given_keys=self.split.feed and self.split.feed.wanted)

    def _scan_stream(self, options: ChunkOptions) -> None:
        split, part = self.split, _Part()

        @functools.cache
        def has_parts() -> bool:
            return split.workers > 1 and not split.pools.is_in_process and workers_differ(split)

        def supply() -> Arguments | None:
            args = self._next_of(part, options)
            is_slow = self.read_s > budget.LONE_STREAM_S and mostly_waits(self.waited_s, self.read_s)
            self.is_paused = args is not None and is_slow and not split.records.failed and has_parts()
            return None if self.is_paused else args

        for _, result in split.readers.run(scan_stream, supply):
            if self._gives_way(result):
                return
            self._take_part(part, result)
            self.finished = part.has_stopped
            if part.has_ended:
                split.plan.length = part.position

    def _next_of(self, part: _Part, options: ChunkOptions) -> Arguments | None:
        if part.has_stopped or self._is_over(self.deadline):
            return None
        return part.position, self._chunk_size, self._with_room(options, self.readers)

    def _take_part(self, part: _Part, result: Chunk | ReaderDied) -> None:
        if not isinstance(result, ReaderDied):
            part.position += result.taken + len(result.failures) * result.ended
            part.has_stopped, part.has_ended = result.ended or result.spent, result.ended and not result.failures
            self._take(result)
        elif result.phase == STARTING:
            self.start_failure = result.failure
        else:  # a stream cannot be resumed past the read that was lost
            self._blame(lost := max(part.position, result.index), result.failure)
            part.position, part.has_stopped = lost + 1, True

    def _gives_way(self, result: Chunk | ReaderDied | Stalled) -> bool:
        """Return whether this shows that the scan must be left to the process that holds the dataset."""
        if self.split.pools.is_in_process:
            return False
        if isinstance(result, Stalled):
            self.needs_own_process = not self._has_doubted_fork and waits_only_in_a_fork(self.split, result)
            self._has_doubted_fork = True
        elif isinstance(result, ReaderDied) and result.failure.how == "crash":
            is_first = not self._crashes and result.index >= 0
            self.needs_own_process = is_first and crashes_for_want_of_writing(self.split, result.index)
            self.disowned = result.failure if self.needs_own_process else None
        else:
            failures = (
                [result.failure] if isinstance(result, ReaderDied) else [failure for _, failure, _ in result.failures]
            )
            self.disowned = next(filter(met_a_disowned_handle, failures), None)
            self.needs_own_process = self.disowned is not None
        return self.needs_own_process

    def _take(self, chunk: Chunk) -> None:
        split, records = self.split, self.split.records
        for parcel in chunk.parcels:
            split.feed.take(parcel)
        records.add_columns(chunk.columns)
        records.described += chunk.described
        records.sample_bytes += chunk.bytes
        records.kept |= chunk.kept
        records.save(chunk.saved)
        for index, failure, file in chunk.failures:
            records.add_failure(index, failure, file)
        records.read_s += chunk.seconds
        self.waited_s += chunk.waited_s
        if chunk.taken == 1 and len(records.first_reads_s) < split.readers.size:
            records.first_reads_s.append(chunk.seconds)
        now, (since, before) = time.monotonic(), self._marks[0]
        self._rate = (records.scanned - before) / (now - since)
        if records.scanned >= 2 * self._marks[-1][1]:
            self._marks.append((now, records.scanned))
        self.usage += [chunk.usage] if chunk.usage else []
        task_s = min(max(budget.TASK_S, split.readers.size * budget.TASK_S_PER_READER), budget.LONGEST_TASK_S)
        fitting = int(chunk.taken * task_s / max(chunk.seconds, 1e-6))
        self._chunk_size = max(1, min(fitting, _CHUNK_GROWTH * self._chunk_size, _MOST_IN_CHUNK))
        coverage = {split.name: {"scanned": records.scanned}}
        split.sink.progress(f"reading {split.name}", records.scanned, split.plan.length, **coverage)

    def _blame(self, index: int, failure: Failure) -> None:
        self.split.records.add_failure(index, failure)
        self._hangs += failure.how == "hang"
        self._crashes += failure.how != "hang"
        self._chunk_size = max(1, self._chunk_size // _PARTS)

    def _is_over(self, deadline: Deadline) -> bool:
        records = self.split.records
        hopeless = not records.described and (self._hangs >= _HOPELESS_HANGS or self._crashes >= _HOPELESS_CRASHES)
        too_many = len(records.failed) > _MOST_FAILURES and not self.split.settings.full
        may_go_on = self.saving is not None and not self.saving.passed and records.is_saving
        has_a_pace = records.scanned >= _LEAST_READS or (records.scanned > 0 and self.read_s > _LEAST_READS_S)
        out_of_time = deadline.passed and (has_a_pace or bool(records.failed)) and not may_go_on
        return hopeless or too_many or out_of_time or self.start_failure is not None
