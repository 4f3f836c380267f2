"""From a batch that fails to the samples at fault: those that fail when they are put among good ones.

The same search serves the collate function and the step. It knows them only as a trial that passes or fails.
"""

from __future__ import annotations

import bisect
import contextlib
import itertools
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from preflight._core import budget
from preflight._core.deadline import Deadline
from preflight._core.errors import BatchUnavailable
from preflight._core.failure import Failure
from preflight._data.batches import Batches
from preflight._data.plan import LIKELY
from preflight._search.edge_cases import EdgeCase, typical_samples
from preflight._search.traits import Scale, Trait, traits_of

Trial = Callable[[list[int], int], Failure | None]  # of the samples and a seed; may raise BatchUnavailable
Scope = Literal[
    "samples",
    "always",
    "size",  # of the batch
    "together",  # no one sample does it
    "alone",  # a batch of such samples only
    "later",  # a batch that has passed fails after another step
    "unrepeated",  # the batch passes when it is tried again from the start
    "loader",  # only the real loader shows it
    "loop",  # a script's own run has met it, and no sample is the cause
]
_SPOT_CHECKS = 24  # if all fail, at least seven in eight of the samples with the trait do, with 95% confidence
_LEAST_SPOT_CHECKS = 3  # when the time is up
_MOST_GENERALISATIONS = 4  # culprits of one failure whose traits are tried; if theirs explain nothing, none will
_RANDOM_BATCHES = 4  # that must fail before single samples are tried; each of them is then looked into
_RANDOM_SINGLES, _MOST_SINGLES = 10, 16  # the rest are those with the lowest values, which break the fewest bounds
_MOST_SUSPECTS = 8  # a prediction whose first samples all pass is wrong
_COMPANIES = 3  # beside the one in which a sample first failed: an innocent one rarely fails in so many by chance
_CORE_COST, _MOST_CORE_TRIALS = 15, 32  # of edge cases that are tried whatever the time; the rest are depth
_MOST_DRAWS = 4  # of each kind of company; where bad samples are common, few draws pass


@dataclass(eq=False)
class Fault:
    failure: Failure
    scope: Scope
    batch: list[int]  # one that shows it
    seed: int
    samples: set[int] = field(default_factory=set)
    trait: Trait | None = None
    presumed: int = 0  # samples that are listed for their trait, without a trial of their own
    among_good: bool = False  # each sample failed in several companies, which passed with another in its place
    by_chance: bool = False  # a random draw gave the trait to samples that lack it when they are read again


@dataclass
class _Lineup:
    """A good batch with one place open."""

    filler: list[int]
    position: int
    seed: int
    origin: object

    def with_(self, index: int) -> list[int]:
        return [*self.filler[: self.position], index, *self.filler[self.position + 1 :]]


class Bisector:
    def __init__(
        self,
        batches: Batches,
        trial: Trial,
        deadline: Deadline,
        report: Callable[[Fault], None],
        reset: Callable[[], None] = lambda: None,
    ) -> None:
        """Past `deadline` it looks for no further culprits. `reset` undoes what earlier trials have left behind."""
        self.batches, self.split, self.deadline = batches, batches.split, deadline
        self.trial_batch_size = self.split.plan.batch_size
        self.passing_batch: list[int] = []  # a batch that passes
        self.passing_seed = 0
        self.faults: list[Fault] = []
        self.trial_s = 0.0
        self.sample_cost = 0.0  # of a trial, for each of its samples
        self._trial, self._report, self._reset = trial, report, reset
        self._passing: dict[int, list[list[int]]] = {}  # companies, by their size
        self._random = np.random.default_rng(self.split.settings.seed)
        self._seeds = itertools.count(self.split.settings.seed * 1000 % 2**31)
        self._generalisations: dict[object, int] = {}

    def new_seed(self) -> int:
        return next(self._seeds)

    def attempt(self, batch: list[int], seed: int) -> Failure | None:
        started = time.monotonic()
        failure = self._trial(batch, seed)
        self.trial_s = time.monotonic() - started if failure is None else self.trial_s
        if failure:
            budget.lift_end()
        return failure

    def find_passing_batch(self) -> bool:
        """Find a batch that passes, or else record that all fail. Neither happens if none can be formed."""
        typical = typical_samples(self.batches)
        failed: list[tuple[list[int], int, Failure]] = []
        for batch in self._passing_candidates(typical, failed) if len(typical) else ():
            with contextlib.suppress(BatchUnavailable):
                if (failure := self.attempt(batch, seed := self.new_seed())) is None:
                    self.passing_batch, self.passing_seed = batch, seed
                    for earlier in failed[:_RANDOM_BATCHES]:
                        with contextlib.suppress(BatchUnavailable):
                            self.investigate(*earlier, natural=len(set(earlier[0])) > 1)
                    return True
                failed.append((batch, seed, failure))
                is_costly = failure.how != "error" and len(failed) > 1
                if is_costly or (self.deadline.passed and len(failed) >= _RANDOM_BATCHES):
                    break
        if failed:
            self.add(Fault(failed[0][2], "always", *failed[0][:2]))
        return False

    def _passing_candidates(
        self, typical: np.ndarray, failed: list[tuple[list[int], int, Failure]]
    ) -> Iterable[list[int]]:
        for _ in range(_RANDOM_BATCHES):
            drawn = np.resize(self._random.permutation(typical), self.trial_batch_size).tolist()
            real = self.split.plan.order == "drawn" and self.split.plan.batch_of(drawn[0])
            yield self.fit([i for i in real if i not in self.split.excluded]) if real else drawn
        # So many samples may be at fault that every batch has one. Then look for single good ones.
        lowest = (c.indices[c.high.argmin()] for _, c in self.split.records.all_columns() if c.high is not None)
        singles = [
            *self._random.permutation(typical)[:_RANDOM_SINGLES].tolist(),
            *(int(i) for i in lowest if i in typical),
        ]
        yield from ([index] * self.trial_batch_size for index in singles[:_MOST_SINGLES] if failed)

    def fit(self, batch: list[int]) -> list[int]:
        """Cut a batch down where the trials run on narrower ones than training's."""
        return batch[: self.trial_batch_size] if self.trial_batch_size < self.split.plan.batch_size else batch

    def test(self, batch: list[int], natural: bool = False) -> None:
        """Try a batch. `natural`: training could have formed it, so a failure counts even without a culprit."""
        with contextlib.suppress(BatchUnavailable):
            if failure := self.attempt(batch, seed := self.new_seed()):
                self.investigate(batch, seed, failure, natural)

    def test_edge_cases(self, edge_cases: list[EdgeCase], deadline: Deadline) -> int:
        """Try each edge case among good samples. Returns how many there was no time for."""
        self.batches.fetch((edge_case.index for edge_case in edge_cases), deadline)
        pending = list(edge_cases)
        trial_cost = self.trial_batch_size * max(self.sample_cost, self.batches.slow_read_s)
        core = max(1, int(_CORE_COST / max(trial_cost, _CORE_COST / _MOST_CORE_TRIALS)))
        while pending and (core > 0 or not deadline.passed):
            core -= 1
            alone = pending[0].rank == 0 or self.split.plan.order != "shuffled"
            count = 1 if alone else max(1, len(self.passing_batch) // 2)
            group, pending = pending[:count], pending[count:]
            if not (indices := [edge_case.index for edge_case in group if edge_case.index not in self.split.excluded]):
                continue
            if self.split.plan.order != "shuffled" and not self.split.is_stream:
                if real := self.split.plan.batch_of(indices[0]):
                    usable = [index for index in real if index not in self.split.excluded]
                    narrow = self.trial_batch_size < min(len(usable), self.split.plan.batch_size)
                    self.test(self.fit(indices + usable) if narrow else self.filled(usable, len(real)), natural=True)
                continue
            self.test(indices + self.passing_batch[len(indices) :])
            if group[0].rank == 0 and len(self.passing_batch) > 1:  # in collation the first sample sets the rules
                self.test(self.passing_batch[:-1] + indices)
            for edge_case in group:
                self._test_alone(edge_case)
        return len(pending)

    def _test_alone(self, edge_case: EdgeCase) -> None:
        """Try a batch of such samples only, where training may form one: above all a short last one."""
        plan, share = self.split.plan, len(edge_case.alike) / max(1, self.split.records.described)
        for size, count in ((plan.last_size, 1), (plan.batch_size, plan.batch_count or 1)):
            known = any(fault.scope == "size" for fault in self.faults) or edge_case.index in self.split.excluded
            if (
                size
                and not known
                and 1 < self.trial_batch_size >= size <= len(edge_case.alike)
                and share**size * count >= LIKELY
            ):
                batch = edge_case.alike[:size].tolist()
                with contextlib.suppress(BatchUnavailable):
                    if failure := self.attempt(batch, seed := self.new_seed()):
                        if self._fails(self.passing_batch[:size], seed, failure.origin):
                            self.add(Fault(failure, "size", self.passing_batch[:size], seed))
                        else:
                            self.add(Fault(failure, "alone", batch, seed, set(edge_case.alike.tolist())))

    def filled(self, batch: list[int], size: int) -> list[int]:
        """Make up for samples that were left out, so that the batch's size is not an artefact."""
        spare = (
            batch
            if self.split.plan.order == "drawn"
            else [i for i in self.passing_batch if i not in batch] or self.passing_batch
        )
        return batch + np.resize(spare, max(0, size - len(batch))).tolist()

    def investigate(self, batch: list[int], seed: int, failure: Failure, natural: bool) -> None:
        if any(fault.scope == "size" and fault.failure.origin == failure.origin for fault in self.faults):
            return
        filler = self._filler_for(batch, seed)
        if self._fails(filler, seed, failure.origin):
            if len(batch) != len(self.passing_batch) and not self._fails(self.passing_batch, seed, failure.origin):
                self.add(Fault(failure, "size", filler, seed))
            else:
                self._add_blameless(filler, seed, failure)
            return
        remaining: Failure | None = failure
        while remaining is not None:
            lineup = _Lineup(filler, 0, seed, remaining.origin)
            if (position := self._find_culprit(batch, lineup)) is None:
                others = [index for index in filler if index not in batch]
                if others and filler[0] in batch[1:]:  # the filler may pass only because the culprit leads it
                    filler = np.resize(others, len(batch)).tolist()
                    if self.attempt(filler, seed) is None:
                        continue
                if natural:
                    self._add_blameless(batch, seed, remaining)
                return
            lineup.position = position
            if not self._convict(batch[position], lineup, remaining):
                if natural or self.split.plan.order == "shuffled":
                    self._add_blameless(batch, seed, remaining)
                return
            if self.deadline.passed:
                return
            batch = [good if index in self.split.excluded else index for index, good in zip(batch, filler, strict=True)]
            remaining = self.attempt(batch, seed) if batch != filler else None

    def confirm(self, suspects: Trait) -> None:
        """Try samples that a prediction names."""
        indices = suspects.indices[~np.isin(suspects.indices, list(self.split.excluded))]
        self.batches.fetch(indices.tolist(), self.deadline)
        for index in self.batches.at_hand(indices)[:_MOST_SUSPECTS].tolist():
            with contextlib.suppress(BatchUnavailable):
                filler = self._filler_for(self.split.plan.batch_of(index) or [index], seed := self.new_seed())
                batch = [index, *np.resize(filler, len(self.passing_batch)).tolist()[1:]]
                if failure := self.attempt(batch, seed):
                    lineup = _Lineup([filler[0], *batch[1:]], 0, seed, failure.origin)
                    if not self._fails(lineup.filler, seed, failure.origin):
                        suspects.indices = indices
                        if self._convict(index, lineup, failure, suspects):
                            return

    def add(self, fault: Fault) -> None:
        for known in self.faults:
            fields = {
                other.trait.field for other in (known, fault) if other.trait and other.trait.aspect == "nonfinite"
            }
            if known.failure.origin != fault.failure.origin:
                continue
            alone, other = (known, fault) if known.scope == "alone" else (fault, known)
            if (alone.scope, other.scope) == ("alone", "together") and alone.samples.issuperset(other.batch):
                known.scope, known.batch, known.seed, known.samples = "alone", alone.batch, alone.seed, alone.samples
                fault = known
                break
            if known.scope == fault.scope and len(fields) < 2:
                known.among_good &= fault.among_good
                known.by_chance |= fault.by_chance
                known.samples |= fault.samples
                known.presumed += fault.presumed
                traits = (trait for trait in (known.trait, fault.trait) if trait)
                known.trait = max(traits, key=lambda trait: len(trait.indices), default=None)
                fault = known
                break
        else:
            self.faults.append(fault)
        if fault.scope == "samples":
            self.split.excluded |= fault.samples
        self._report(fault)

    def _add_blameless(self, batch: list[int], seed: int, failure: Failure) -> None:
        """Record a failure that is no one sample's."""
        if any(fault.by_chance and fault.failure.origin == failure.origin for fault in self.faults):
            return  # chance explains it, and spoils the trials that could say more
        self._reset()
        repeats = failure.how == "hang" or self._fails(batch, seed, failure.origin)
        self.add(Fault(failure, "together" if repeats else "unrepeated", batch, seed))

    def _filler_for(self, batch: list[int], seed: int) -> list[int]:
        filler: list[int] = np.resize(self.passing_batch, len(batch)).tolist()
        if self.split.plan.order == "drawn" and len(batch) > 1:
            # A sampler that groups like with like never puts these samples beside those of the passing batch.
            for index in batch[:2] + batch[-2:]:
                with contextlib.suppress(BatchUnavailable):
                    if self.attempt([index] * len(batch), seed) is None:
                        return [index] * len(batch)
        return filler

    def _fails(self, batch: list[int], seed: int, origin: object) -> bool:
        with contextlib.suppress(BatchUnavailable):
            return (failure := self.attempt(batch, seed)) is not None and failure.origin == origin
        return False

    def _find_culprit(self, batch: list[int], lineup: _Lineup) -> int | None:
        def fails(positions: list[int]) -> bool:
            mixed = list(lineup.filler)
            for position in positions:
                mixed[position] = batch[position]
            return self._fails(mixed, lineup.seed, lineup.origin)

        positions = [position for position, index in enumerate(batch) if index != lineup.filler[position]]
        proven = False
        while len(positions) > 1:
            half = len(positions) // 2
            proven = fails(positions[:half])
            positions = positions[:half] if proven else positions[half:]
        return positions[0] if positions and (proven or fails(positions)) else None

    def _cross_check(self, culprit: int, lineup: _Lineup) -> int | None:
        """Count the other companies in which a suspect fails too. Returns None if it passes in any."""
        count = 0
        for company in self._companies(culprit, lineup):
            with contextlib.suppress(BatchUnavailable):
                self._reset()
                if self.attempt(replace(lineup, filler=company).with_(culprit), lineup.seed) is None:
                    return None
                count += 1
            if count == _COMPANIES or self.deadline.passed:
                break
        return count

    def _companies(self, culprit: int, lineup: _Lineup) -> Iterator[list[int]]:
        """Yield batches other than the lineup's that pass. The sample that a suspect replaces is its control."""
        # A sampler that groups like with like has other company for each sample.
        grouped = self.split.plan.order == "drawn"
        passing = [] if grouped else self._passing.setdefault(len(lineup.filler), [])
        # A batch may pass only because the suspect comes first in it: default_collate takes anything after a string.
        yield from [company for company in passing if culprit not in company]
        for company in self._draw_companies(culprit, lineup.filler, grouped):
            if company == lineup.filler or company in passing:
                continue
            with contextlib.suppress(BatchUnavailable):
                self._reset()
                if self.attempt(company, lineup.seed) is None:
                    passing.append(company)
                    yield company
            if self.deadline.passed:
                return

    def _draw_companies(self, culprit: int, filler: list[int], grouped: bool) -> Iterator[list[int]]:
        """Yield random batches and then, in case each of those holds a bad sample, batches of one repeated."""
        if not grouped:
            typical = typical_samples(self.batches)
            typical = typical[typical != culprit]
            for _ in range(_MOST_DRAWS if len(typical) else 0):
                yield np.resize(self._random.permutation(typical), len(filler)).tolist()
        neighbours = (self.split.plan.batch_of(culprit) or filler) if grouped else filler
        singles = [index for index in dict.fromkeys(neighbours) if index != culprit]
        yield from ([index] * len(filler) for index in singles[:_MOST_DRAWS] if index not in self.split.excluded)

    def _convict(self, culprit: int, lineup: _Lineup, failure: Failure, hint: Trait | None = None) -> bool:
        """Blame a sample that failed in the lineup, and those like it. Returns False if it passes in other company."""
        # Each trial of a hang costs its whole time limit.
        companies = 0 if failure.how == "hang" else self._cross_check(culprit, lineup)
        if companies is None:
            return False
        fault = Fault(failure, "samples", lineup.with_(culprit), lineup.seed, {culprit})
        among_good = companies == _COMPANIES and len(lineup.filler) > 1
        verdicts = {culprit: True}
        attempts = self._generalisations[lineup.origin] = self._generalisations.get(lineup.origin, 0) + 1
        good = list(set(lineup.filler + self.passing_batch))
        guesses = traits_of(culprit, good, self.split.records) if attempts <= _MOST_GENERALISATIONS else ()
        for guess in itertools.chain([hint] if hint else [], guesses):
            if self.deadline.passed and fault.trait:
                break
            trait = self._threshold(guess, lineup, verdicts) if isinstance(guess, Scale) else guess
            best = fault.trait
            # Being the largest of all is how an edge case was chosen, and explains nothing by itself.
            # Nor does the size of a long list's first item.
            weak = trait.aspect == "value" or (trait.aspect == "size" and "*" in trait.field)
            chance = weak and len(trait.indices) == 1 and trait is not hint
            telling = best is hint and trait.aspect != "value" and best and len(trait.indices) == len(best.indices)
            if not chance and (best is None or telling or len(trait.indices) > len(best.indices)):
                if self._holds(trait, lineup, verdicts):
                    fault.trait = trait
        fault.samples = {index for index, fails in verdicts.items() if fails}
        if fault.trait:
            fault.presumed = len(presumed := set(fault.trait.indices.tolist()) - verdicts.keys())
            fault.samples |= presumed
        fault.among_good = among_good and fault.samples == {culprit}
        self.add(fault)
        return True

    def _verdict(self, index: int, lineup: _Lineup, verdicts: dict[int, bool]) -> bool:
        if index not in verdicts:
            verdicts[index] = self._fails(lineup.with_(index), lineup.seed, lineup.origin)
        return verdicts[index]

    def _threshold(self, scale: Scale, lineup: _Lineup, verdicts: dict[int, bool]) -> Trait:
        steps = np.flatnonzero(np.r_[True, scale.values[1:] != scale.values[:-1]])
        steps = steps[scale.values[steps] != scale.values[scale.culprit_at]]
        nearer = steps[steps < scale.culprit_at].tolist()
        self.batches.fetch(scale.indices[nearer[::-1]].tolist(), self.deadline)

        def fails(position: int) -> bool:
            return not self.deadline.passed and self._verdict(int(scale.indices[position]), lineup, verdicts)

        if not nearer or not fails(nearer[-1]):
            return scale.from_(scale.culprit_at)
        return scale.from_(nearer[min(bisect.bisect_left(nearer, True, key=fails), len(nearer) - 1)])

    def _holds(self, trait: Trait, lineup: _Lineup, verdicts: dict[int, bool]) -> bool:
        """Return whether every sample with the trait fails. Each is tried where that is cheap, or else a few."""
        trait.indices = trait.indices[~np.isin(trait.indices, list(self.split.excluded))]
        if np.isin(trait.indices, [index for index, fails in verdicts.items() if not fails]).any():
            return False
        order = self._random.permutation(trait.indices).tolist()
        self.batches.fetch(order, self.deadline)
        spot_checks = budget.SHORT_PROBE.start()
        for number, index in enumerate(self.batches.at_hand(np.array(order)).tolist()):
            if (number >= _SPOT_CHECKS and spot_checks.passed) or (
                number >= _LEAST_SPOT_CHECKS and self.deadline.passed
            ):
                break
            if not self._verdict(index, lineup, verdicts):
                return False
        return bool(order)
