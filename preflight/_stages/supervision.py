"""Learn from a watched step what the loss asks for, probe what the model sees, and then go through all the data."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from preflight._core import budget, debug
from preflight._core.deadline import Deadline
from preflight._core.errors import BatchUnavailable
from preflight._data.batches import Batches
from preflight._data.split import Split
from preflight._device.device import Device
from preflight._ranks.solo import is_sharded
from preflight._search.edge_cases import typical_samples
from preflight._stages import evidence
from preflight._stages.class_counts import counts_of
from preflight._stages.collated import CollatedPass
from preflight._step.bounds import Bound
from preflight._targets.added_tokens import frozen_new_rows
from preflight._targets.arrays import Arrays, arrays_of
from preflight._targets.attention import AttentionProbe, probe_attention
from preflight._targets.classes import Labels, find_labels
from preflight._targets.endings import endings_of
from preflight._targets.layout import Layout, usual_layout
from preflight._targets.preview import preview
from preflight._targets.rows import Rows
from preflight._targets.tally import Tally, tally_batches
from preflight._targets.token_targets import TokenTargets, learn
from preflight._targets.vocabulary import Vocabulary, find_vocabulary
from preflight._targets.watch import Around, Seen
from preflight._tensors.cost import TOO_COSTLY, can_probe

MOST_WATCHED = 4  # steps, in search of one with both targets and padding
_PROBE_ROWS = 4  # a probe is half a dozen calls on two rows, which cost about as much as a step on so many
_ENOUGH_ROWS = 32  # for a share of them to tell, where the watched ones are all that can be had
_LEAST_FOR_A_VOCABULARY = 0.9  # a head with about as many classes as the embedding has rows predicts tokens


class Supervision:
    def __init__(self, device: Device) -> None:
        self._device = device
        self.token_targets: TokenTargets | None = None
        self.labels: Labels | None = None
        self.has_watched = False
        self.stepped = Tally()  # the rows of the watched steps
        self.is_probe_due = False
        self._head: torch.nn.Module | None = None
        self._attention: AttentionProbe | None = None
        self._new_rows: set[int] = set()
        self._first_loss: float | None = None

    @property
    def has_learnt_all(self) -> bool:
        """Return whether a further step could show nothing new."""
        return self.has_watched and (self.token_targets is None or _worth(self.token_targets) == (True, True, True))

    def may_learn_from(self, batches: Sequence[Arrays]) -> bool:
        """Return whether a step on one of these batches is worth watching."""
        token_targets = self.token_targets
        if token_targets is None or not token_targets.has_gradient:
            return True
        if token_targets.layout is None:
            return len(self.stepped.rows) < _ENOUGH_ROWS
        with debug.suppress(KeyError):
            return any(not token_targets.layout.read(arrays).is_real[:, :-1].all() for arrays in batches[:2])
        return False

    def learn(
        self,
        seen: Seen,
        batches: Sequence[Arrays],
        batch_size: int | None,
        roots: dict[str, Any],
        bounds: Sequence[Bound],
    ) -> None:
        """Take in a watched step, whose batch is one of `batches`."""
        self.has_watched = True
        with self._device.suspended():
            if token_targets := learn(seen, batches, batch_size, roots, self.token_targets):
                self.stepped.add_rows(token_targets.rows, token_targets.vocabulary.specials)
                self._first_loss = token_targets.first_loss if self._first_loss is None else self._first_loss
                self.token_targets = max(filter(None, [self.token_targets, token_targets]), key=_worth)
                if self.token_targets is token_targets:
                    self.is_probe_due = True
                    self._new_rows = (
                        set() if is_sharded(token_targets.lookup.call.module) else frozen_new_rows(token_targets)
                    )
            if self.labels is None and (found := find_labels(seen, batches, bounds)):
                self.labels, self._head = found

    def probe(self, around: Around, step_cost: float) -> None:
        """Call the model again. `around` is what must be around any such call."""
        self.is_probe_due = False
        if self.token_targets is not None and is_sharded(self.token_targets.lookup.call.module):
            self._attention = AttentionProbe(obstacles=["a sharded model cannot be called on one rank alone"])
        elif self.token_targets is not None and not can_probe(
            step_cost / len(self.token_targets.rows.tokens) * _PROBE_ROWS / self._device.hollow.probe_saving
        ):
            self._attention = AttentionProbe(obstacles=[TOO_COSTLY])
        elif self.token_targets is not None:
            # Where the time runs out, the rule says that it was not run.
            with contextlib.suppress(budget.OutOfTime), budget.stage(), self._device.hollow.computing():
                self._attention = probe_attention(self.token_targets, self._device, around)

    def taught(self, split: Split) -> evidence.Taught:
        return evidence.Taught(split, self.token_targets, self._attention, self._class_labels())

    def count(
        self, split: Split, data: dict[str, Batches], names: dict[torch.nn.Module, str], depth: Deadline
    ) -> list[evidence.Evidence]:
        """Go through the data, and return the evidence. `split` is the training split, or stands for one."""
        token_targets, labels = self.token_targets, self._class_labels()
        found: list[evidence.Evidence] = []
        if token_targets or not self.has_watched:
            found += filter(None, [self._count_tokens(split, data.get("train"), names, budget.COLLATING.of(depth))])
        if labels and "train" in data:
            deadline = budget.COLLATING.of(depth)
            train = counts_of(data["train"], labels, deadline, lambda met: len(met) == labels.count)
            val = None
            if "val" in data:
                val = counts_of(data["val"], labels, deadline, lambda met: len(met & set(train.by_class)) > 1)
            head = names.get(self._head) if self._head is not None else None
            found.append(evidence.ClassesCounted(split, labels, head or None, train, val))
        return found

    def _class_labels(self) -> Labels | None:
        return (
            None
            if self.labels and self.token_targets and _predicts_tokens(self.token_targets, self.labels)
            else self.labels
        )

    def _count_tokens(
        self, split: Split, batches: Batches | None, names: dict[torch.nn.Module, str], deadline: Deadline
    ) -> evidence.TokensCounted | None:
        token_targets, tally, rows = (
            self.token_targets,
            self.stepped,
            self.token_targets.rows if self.token_targets else None,
        )
        layout, vocabulary = (token_targets.layout, token_targets.vocabulary) if token_targets else (None, Vocabulary())
        if batches and (layout is None or (layout.targets is None and token_targets and token_targets.is_read is None)):
            if guessed := _by_name(batches, token_targets):
                layout, vocabulary, rows = guessed
        if rows is None:
            return None
        if batches and layout:
            tally, collated, started = Tally(), CollatedPass(batches, deadline), time.monotonic()
            for part in collated.results(tally_batches, layout):
                tally.absorb(part)
            split.sink.record("timings", tokens_s=round(time.monotonic() - started, 3))
            if not tally.samples:
                tally, layout = self.stepped, None
            elif not collated.has_ended:
                split.sink.skip("tokens", f"there was time to look at the tokens of only {tally.samples:,} samples")
        if not tally.samples and token_targets:
            split.sink.skip("tokens", f"only the {len(tally.rows):,} rows of the first steps were looked at")
        if not len(tally.rows):
            return None
        predicts_next = layout.predicts_next if layout else bool(token_targets and token_targets.offset == 1)
        counted = evidence.TokensCounted(split, tally, vocabulary, layout, token_targets, predicts_next)
        counted.has_targets = rows.targets is not None
        counted.endings = endings_of(tally.rows, vocabulary.specials) if predicts_next else None
        counted.frozen_tokens = sorted(self._new_rows & tally.used)
        counted.embedding = (names.get(token_targets.lookup.module) or None) if token_targets else None
        if counted.has_targets or vocabulary.tokenizer is not None:
            offset = 1 if predicts_next else (token_targets and token_targets.offset) or 0
            _record(counted, rows, offset, self._first_loss)
        return counted


def check_tokens_by_name(batches: Batches, deadline: Deadline) -> None:
    """Do what can be done for tokens that no step can be run on."""
    split = batches.split
    if any(not column.kind.is_float and column.kind.ndim for _, column in split.records.all_columns()):
        for found in Supervision(Device()).count(split, {"train": batches}, {}, deadline):
            split.sink.observe(found)


def _roots_of(split: Split) -> dict[str, Any]:
    return {"collate_fn": split.loader.collate_fn, "dataset": split.loader.dataset}


def _worth(token_targets: TokenTargets) -> tuple[bool, bool, bool]:
    """Rank a watched step by whether it shows the targets, where the batch has them, and what becomes of padding."""
    return (
        token_targets.has_gradient,
        token_targets.offset is None or token_targets.layout is not None,
        not token_targets.rows.is_real[:, :-1].all(),
    )


def _predicts_tokens(token_targets: TokenTargets, labels: Labels) -> bool:
    """Return whether the classes are tokens, or positions in the row. Many of those are rightly never a target."""
    is_a_vocabulary = _LEAST_FOR_A_VOCABULARY * token_targets.lookup.table_size <= labels.count
    return token_targets.offset is not None or is_a_vocabulary or labels.count == token_targets.rows.tokens.shape[1]


def _by_name(batches: Batches, token_targets: TokenTargets | None) -> tuple[Layout, Vocabulary, Rows] | None:
    split = batches.split
    with debug.suppress(BatchUnavailable):
        indices = np.resize(typical_samples(batches), split.plan.batch_size).tolist()
        arrays = arrays_of(batches.form(indices, 0).batch)
        vocabulary = token_targets.vocabulary if token_targets else find_vocabulary(_roots_of(split), None, 0)
        if layout := usual_layout(arrays, vocabulary.specials):
            layout = dataclasses.replace(
                layout, ignores_padding=layout.targets is not None and token_targets is not None
            )
            return layout, vocabulary, layout.read(arrays)
    return None


def _record(counted: evidence.TokensCounted, rows: Rows, offset: int, first_loss: float | None) -> None:
    measured, token_targets = counted.tally.rows, counted.token_targets
    positions = int(measured["width"].sum(dtype=np.int64))
    classes = token_targets.class_count if token_targets and first_loss is not None else None
    counted.split.sink.record(
        "tokens",
        rows=len(measured),
        positions=positions,
        supervised=int(measured["targets"].sum(dtype=np.int64)) / positions if counted.has_targets else None,
        padded=1 - int(measured["length"].sum(dtype=np.int64)) / positions,
        cut_off=counted.cut_share,
        first_loss=first_loss if first_loss is not None and math.isfinite(first_loss) else None,
        classes=classes or None,
        example=preview(rows, 0, offset, counted.vocabulary),
    )
