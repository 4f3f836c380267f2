"""What one watched step says of a model of tokens: which they are, and what each output is asked for."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from preflight._targets.arrays import Arrays, arrays_of
from preflight._targets.layout import (
    Layout,
    Targets,
    Window,
    field_without_targets,
    fit_targets,
    fit_tokens,
    masks_beside,
)
from preflight._targets.rows import Rows, find_padding, hidden_by, shifted
from preflight._targets.vocabulary import Vocabulary, find_vocabulary
from preflight._targets.watch import NO_TARGET, Head, Lookup, Seen

# The share of targets that must equal the token so many places on. A denoiser's targets are mostly its own inputs.
_AGREEMENTS = {1: 0.9, 2: 0.9, 0: 0.995, -1: 0.995}
_LEAST_COMPARED = 4  # targets: fewer may agree by chance
_LEAST_COUNTING = 0.7  # of the changes along a row that are by 1, for it to be positions and not tokens
_MOST_SCORED = 256  # positions whose loss is worked out


@dataclass
class TokenTargets:
    lookup: Lookup
    head: Head | None
    is_time_first: bool  # the embedding takes [positions, rows]
    rows: Rows
    is_read: np.ndarray | None  # the positions whose outputs the loss reads, where that is known
    offset: int | None  # the target of output t is token t + offset. None for masked models, taggers and classifiers
    vocabulary: Vocabulary
    has_mask: bool  # the model is given one for its padding
    layout: Layout | None = None  # None where the step's tokens or targets are not in a batch
    first_loss: float | None = None  # for each supervised token
    source: Lookup | None = None  # an encoder's tokens, beside those of its decoder

    @property
    def has_gradient(self) -> bool:
        return self.is_read is None or bool(self.is_read.any())

    @property
    def reads_each_position(self) -> bool:
        """Return whether the loss asks for classes at several positions of a row, or for nothing at all."""
        return self.head is not None and (
            (self.head.targets >= 0).sum() > len(self.rows.tokens) or not self.has_gradient
        )

    @property
    def rows_pooled_at_padding(self) -> int:
        """Count the rows of which the loss reads only padding, in a model that reads one position of each."""
        if self.is_read is None or self.rows.targets is not None or self.is_read.sum(1).max() != 1:
            return 0
        return int((self.is_read & ~self.rows.is_real).sum())

    @property
    def class_count(self) -> int:
        """Return how many tokens the model chooses among."""
        has_logits = self.head is not None and (self.head.targets >= 0).any()
        return self.head.width if self.head and has_logits else self.lookup.table_size


@dataclass
class _Reading:
    head: Head | None
    is_time_first: bool
    targets: np.ndarray | None = None
    offset: int | None = None


def learn(
    seen: Seen, batches: Sequence[Arrays], batch_size: int | None, roots: dict[str, Any], earlier: TokenTargets | None
) -> TokenTargets | None:
    """Return None if the step embeds no sequences. Its batch is one of `batches`, and `roots` lead to the tokenizer."""
    lookups = [each for each in seen.lookups if each.call in seen.calls and max(each.tokens.shape) > 1]
    lookups = [each for each in lookups if each.call.trains] or lookups
    if not lookups:
        return None
    lookups.reverse()  # of equals, the last is the decoder's
    lookups.sort(key=lambda each: (_counts(each.tokens), -each.table_size))
    readings = [(lookup, _reading_of(lookup, seen.heads, batch_size)) for lookup in lookups]
    lookup, reading = min(readings, key=lambda each: (each[1].offset is None, _counts(each[0].tokens)))
    turn = np.transpose if reading.is_time_first else np.asarray
    tokens, given = turn(lookup.tokens), _given_to(lookup)
    vocabulary = earlier.vocabulary if earlier else find_vocabulary(roots, lookup.call.module, int(tokens.max()))
    window, arrays = next(((found, each) for each in batches if (found := fit_tokens(tokens, each))), (None, {}))
    own_masks = masks_in(given, tokens)
    masks = [*own_masks, *(masks_beside(window, arrays, tokens.shape[1]) if window else ())]
    is_real, pad = find_padding(tokens, masks, vocabulary.specials)
    is_read = None if reading.head is None else turn(reading.head.is_read)
    has_mask = hidden_by(own_masks, tokens) is not None
    rows = Rows(tokens, is_real, reading.targets, pad)
    token_targets = TokenTargets(
        lookup, reading.head, reading.is_time_first, rows, is_read, reading.offset, vocabulary, has_mask
    )
    others = [each for each in lookups if each is not lookup and not _counts(each.tokens)]
    if token_targets.offset is not None:
        token_targets.source = next((each for each in others if each.call is lookup.call), None)
    fit = _fitting_targets(token_targets, arrays)
    if token_targets.offset is None:
        rows.targets = fit.of(arrays, tokens.shape[1]) if fit else None
    if window and (fit or token_targets.offset is None):
        has_seen_padding = (~is_real[:, :-1]).any()
        token_targets.layout = Layout(
            window,
            fit,
            vocabulary.specials,
            predicts_next=token_targets.offset == 1,
            pad=pad,
            start=int(tokens[0, 0]),
            ignores_padding=not has_seen_padding,
            partner=_partner(token_targets, window, others, arrays),
        )
    token_targets.first_loss = _first_loss(token_targets)
    return token_targets


def masks_in(given: Arrays, tokens: np.ndarray) -> list[np.ndarray]:
    """Return the arguments that could be a mask of these tokens, as [rows, positions]."""
    squeezed = (array.reshape(len(array), -1) if array.ndim > 2 else array for array in given.values())
    return [each for array in squeezed for each in (array, array.T) if each.shape == tokens.shape]


def _given_to(lookup: Lookup) -> Arrays:
    return arrays_of([list(lookup.call.args), lookup.call.kwargs])


def _counts(tokens: np.ndarray) -> bool:
    """Return whether these look like positions or types: they mostly count up, or have only a few values."""
    if tokens.max() < 2:
        return True
    steps = (np.diff(tokens, axis=axis) for axis in (0, 1) if tokens.shape[axis] > 1)
    return any((step == 1).sum() > _LEAST_COUNTING * (step != 0).sum() for step in steps)


def _reading_of(lookup: Lookup, heads: list[Head], batch_size: int | None) -> _Reading:
    """Choose the head, and the axis of time, under which the targets are the tokens at some offset."""
    heads = [head for head in heads if head.is_read.shape == lookup.tokens.shape]
    found = []
    for head in heads:
        for is_time_first in (False, True):
            turn = np.transpose if is_time_first else np.asarray
            tokens = turn(lookup.tokens)
            if head.width > tokens.max() and (offset := _offset_of(tokens, turn(head.targets))) is not None:
                found.append(_Reading(head, is_time_first, turn(head.targets), offset))
    rows, columns = lookup.tokens.shape
    is_time_first = columns == batch_size and rows not in (1, batch_size, 2 * columns)  # one packed row, or pairs
    if found:
        return min(
            found, key=lambda each: (list(_AGREEMENTS).index(each.offset or 0), each.is_time_first != is_time_first)
        )
    if heads and (fused := _fused_reading(lookup, heads[0])):
        return fused
    return _Reading(heads[0] if heads else None, is_time_first)


def _fused_reading(lookup: Lookup, head: Head) -> _Reading | None:
    """Read a step that makes no logits: its targets are the argument that marks the very positions that it reads."""
    given = _given_to(lookup)
    if (window := fit_tokens(lookup.tokens, given)) is not None:
        given.pop(window.field)
    for fit in fit_targets(head.is_read, None, given) if head.is_read.any() else ():
        targets = fit.of(given, lookup.tokens.shape[1])
        offset = _offset_of(lookup.tokens, targets)
        if fit.gate is None and fit.ignored is None and offset in (1, 2):
            return _Reading(head, False, targets, offset)
    return None


def _offset_of(tokens: np.ndarray, targets: np.ndarray) -> int | None:
    # A run of one token, such as padding, agrees at any offset, and an end token may be only among the targets.
    is_in_a_run = (tokens == shifted(tokens, 1, NO_TARGET)) | (tokens == shifted(tokens, -1, NO_TARGET))
    for offset, least in _AGREEMENTS.items():
        there = shifted(np.where(is_in_a_run, NO_TARGET, tokens), offset, NO_TARGET)
        compared = (there >= 0) & (targets >= 0)
        if (
            compared.sum() >= _LEAST_COMPARED
            and np.ptp(targets[compared])
            and (there == targets)[compared].mean() >= least
        ):
            return offset
    return None


def _fitting_targets(token_targets: TokenTargets, arrays: Arrays) -> Targets | None:
    if token_targets.head is None or token_targets.is_read is None:
        return None
    if not token_targets.is_read.any():
        field = field_without_targets(arrays)
        fits = field is not None and len(arrays[field]) == len(token_targets.is_read)
        return Targets(Window(field)) if field is not None and fits else None
    targets = token_targets.rows.targets
    if targets is None:
        targets = token_targets.head.targets.T if token_targets.is_time_first else token_targets.head.targets
    return next(fit_targets(token_targets.is_read, targets, arrays), None)


def _partner(token_targets: TokenTargets, window: Window, others: list[Lookup], arrays: Arrays) -> str | None:
    """Name the field with the other reply. A model that pools may rightly be given two equal texts, so names decide."""
    for one, other in (("chosen", "rejected"), ("rejected", "chosen")):
        if one in window.field and (name := window.field.replace(one, other)) in arrays:
            return name
    for each in others if token_targets.offset == 1 else ():
        if each.module is token_targets.lookup.module and each.call is not token_targets.lookup.call:
            fit = fit_tokens(each.tokens.T if token_targets.is_time_first else each.tokens, arrays)
            if fit and fit.field != window.field:
                return fit.field
    return None


def _first_loss(token_targets: TokenTargets) -> float | None:
    head, targets, call = token_targets.head, token_targets.rows.targets, token_targets.lookup.call
    if head is None or targets is None or not (count := int((targets >= 0).sum())):
        return None
    values, head.values = head.values, None
    if values is not None and (head.targets >= 0).any() and head.width > targets.max():
        rows, columns = (each[:: -(-count // _MOST_SCORED)].tolist() for each in np.nonzero(targets >= 0))
        scores = (values[columns, rows] if token_targets.is_time_first else values[rows, columns]).float().cpu()
        return float(torch.nn.functional.cross_entropy(scores, torch.as_tensor(targets[rows, columns], device="cpu")))
    if call.loss is None:
        return None
    # Under accumulation, Transformers divides by the targets of all the batches of the step.
    items = call.kwargs.get("num_items_in_batch")
    return call.loss * (1 if items is None else float(items) / count)
