"""What the scan suspects about the data, tried in the readers: collation, values, and the workers' behaviour."""

from __future__ import annotations

import contextlib
import dataclasses

import numpy as np

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._core.errors import BatchUnavailable
from preflight._core.failure import Failure
from preflight._data.batches import Batches
from preflight._data.split import Split
from preflight._readers.pool import Pool
from preflight._search.bisector import Bisector, Fault
from preflight._search.edge_cases import edge_cases
from preflight._search.items import odd_item
from preflight._search.screen import screen
from preflight._stages import evidence
from preflight._stages.aliasing import find_aliasing
from preflight._stages.clashes import find_clashes
from preflight._stages.stream_parts import read_parts
from preflight._step.bounds import Bound

_PROBED = 24
_MOST_LOOKED_INTO = 4  # a fault is reported anew with each sample that joins it


class DataChecks:
    def __init__(self, split: Split, deadline: Deadline) -> None:
        self.split, self.batches = split, Batches(split)
        self.short_batches: list[int] = []  # the sizes of those on which the epoch, or a worker's stream, ends
        self.reads_repeat = True  # whether a second read of a sample says anything about training's first
        self._bisector = Bisector(self.batches, self._collate, deadline, self._report)
        self._collation_is_explained = False

    def check_workers(self, deadline: Deadline) -> None:
        split, indices = self.split, self._probed()
        self.short_batches = [split.plan.last_size] if split.plan.last_size else []
        if split.pools.is_in_process:
            for check in ("sample-aliasing", "worker-rng", "worker-duplicates"):
                split.sink.skip(check, "the dataset is read in this process only")
            return
        aliasing = find_aliasing(split, indices)
        if aliasing and aliasing.by_collation:
            split.readers.close()
            split.pools.loader_parts.copies_samples = True
        elif aliasing and not aliasing.overwritten and isinstance(split.readers, Pool):
            split.readers.close()
            split.readers.single_use, self.reads_repeat = True, False
        if split.is_stream and not split.records.failed:
            self._divide_stream(deadline.left)
        split.sink.observe(evidence.Probed(split, indices, aliasing))

    def check_collation(self, will_step: bool, deadline: Deadline) -> None:
        split = self.split
        if split.has_default_collate:
            with budget.overtime():  # it tries only what the scan has seen to differ, on samples that were kept
                clashes = find_clashes(self.batches, deadline)
            for clash in clashes:
                split.sink.observe(evidence.Clashed(split, clash, will_step))
                if clash.failure:
                    split.excluded.update(clash.indices.tolist())
                    self._collation_is_explained = True
            return
        self._bisector.deadline = deadline
        if self._bisector.find_passing_batch():
            self._bisector.test_edge_cases(edge_cases(split), deadline)
        self._collation_is_explained = not self._bisector.passing_batch

    def check_without_model(self, deadline: Deadline) -> None:
        """Do what can be done for data that no step can be run on."""
        self.screen([], deadline)
        self.observe_unstepped()

    def observe_unstepped(self) -> None:
        self.split.sink.observe(evidence.Unstepped(self.split, self._bisector.passing_batch))

    def screen(self, bounds: list[Bound], deadline: Deadline) -> dict[Bound, set[int]]:
        """Collate whatever the records cannot vouch for. Returns the samples that are outside each bound."""
        split, outside, count = self.split, dict[Bound, set[int]](), 0
        unseen_parts = not split.records.has_every_field or split.records.has_long_lists
        everything = (not split.has_default_collate or unseen_parts) and not self._collation_is_explained
        with contextlib.suppress(budget.OutOfTime):  # the deadline has then passed, which is said below
            for screened in screen(self.batches, bounds, everything, deadline) if everything or bounds else ():
                count += screened.count
                split.sink.progress(f"collating {split.name}", count, split.plan.length if everything else None)
                for bound, indices in screened.outside.items():
                    outside.setdefault(bound, set()).update(indices)
                for batch in screened.failing:
                    self.collation_failed(batch, deadline)
        split.pools.rest()
        if deadline.passed and everything:
            split.sink.skip("collate-error", f"{split.name}: there was time to collate only {count:,} samples")
        elif deadline.passed and (outside or (bounds and split.records.sifted_after)):
            split.sink.skip("index-range", f"{split.name}: there was time to look at only {count:,} samples again")
        return outside

    def collation_failed(self, batch: list[int], deadline: Deadline) -> None:
        bisector, plan = self._bisector, self.split.plan
        bisector.deadline = deadline
        budget.lift_end()
        if not self._collation_is_explained and (bisector.passing_batch or bisector.find_passing_batch()):
            usable = [index for index in batch if index not in self.split.excluded]
            size = plan.batch_size if plan.order == "shuffled" else len(batch)
            for start in range(0, len(usable), size):
                bisector.test(bisector.filled(usable[start : start + size], size), natural=True)
        self._collation_is_explained |= not bisector.passing_batch

    def _divide_stream(self, seconds: float) -> None:
        split = self.split
        parts = read_parts(split, seconds)
        lengths = [len(part.digests) for part in parts if part.ended]
        lengths = [split.plan.length] if split.workers < 2 and split.plan.length else lengths
        if not split.loader.drop_last:
            self.short_batches = sorted({length % split.plan.batch_size for length in lengths} - {0})
        split.sink.observe(evidence.StreamDivided(split, parts, lengths))

    def _probed(self) -> list[int]:
        """Neighbours in pairs, since it is they whose data is most likely to overlap."""
        good = self.split.records.indices()[:4096].astype(np.int64)
        chosen, failed, length = (
            good[:: max(1, len(good) // _PROBED)].tolist(),
            self.split.records.failed,
            self.split.plan.length or 0,
        )
        whole = self.split.records.scanned >= length and self.split.plan.ids is None
        pairs = (
            (index, index + 1 if whole and index + 1 < length and index + 1 not in failed else other)
            for index, other in zip(chosen, chosen[1:], strict=False)
        )
        return list(dict.fromkeys(index for pair in pairs for index in pair))[:_PROBED]

    def _collate(self, indices: list[int], seed: int) -> Failure | None:
        formed = self.batches.form(indices, seed)
        if formed.stage == "read":
            raise BatchUnavailable
        if formed.failure and formed.stage == "send":
            return dataclasses.replace(formed.failure, how="send") if self.split.workers else None
        return formed.failure

    def _report(self, fault: Fault) -> None:
        if fault.scope == "samples" and not fault.trait and len(fault.samples) <= _MOST_LOOKED_INTO:
            fault.trait = odd_item(fault, self.batches)
        self.split.sink.observe(evidence.CollateFailed(self.split, fault, key=("collate", id(fault))))
