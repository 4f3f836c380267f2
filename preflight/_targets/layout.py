"""Where a batch holds the tokens and the targets, so that any batch can be read without running the model."""

from __future__ import annotations

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from preflight._targets.arrays import Arrays, is_binary, is_whole
from preflight._targets.rows import Rows, find_padding, shifted
from preflight._targets.vocabulary import Specials
from preflight._targets.watch import NO_TARGET

_OFFSETS = (0, 1, 2, -1)  # by which a step may shift a field, rightly or not
_MOST_TRIMMED = 2  # columns that it may drop in doing so
# A model that is certain of a token has no gradient there, and one that is nearly so has a blurred one.
_LEAST_FIT = 0.95
_USUAL_TOKENS, _USUAL_TARGETS, _USUAL_GATE = "input_ids", "labels", "completion_mask"


@dataclass(frozen=True)
class Window:
    """A field, seen as [rows, positions] and shifted: position t is its column t + offset."""

    field: str
    is_transposed: bool = False
    offset: int = 0

    def whole(self, arrays: Arrays) -> np.ndarray:
        return arrays[self.field].T if self.is_transposed else arrays[self.field]

    def of(self, arrays: Arrays, width: int | None = None, fill: int = NO_TARGET) -> np.ndarray:
        return shifted(self.whole(arrays), self.offset, fill, width)


@dataclass(frozen=True)
class Targets:
    window: Window
    ignored: int | None = None  # beside the negative values
    gate: Window | None = None  # a mask of the positions that count

    def of(self, arrays: Arrays, width: int) -> np.ndarray:
        values = self.window.of(arrays, width)
        counts = (values >= 0) & (values != self.ignored)
        if self.gate:
            counts &= self.gate.of(arrays, width, 0) > 0
        return np.where(counts, values, NO_TARGET)


@dataclass(frozen=True)
class Layout:
    tokens: Window
    targets: Targets | None
    specials: Specials
    predicts_next: bool
    pad: int | None = None
    start: int = 0  # what a decoder puts before its shifted targets
    ignores_padding: bool = False  # taken for granted, because the step was not seen on any
    partner: str | None = None  # the field with the other sequence of a preference pair

    def read(self, arrays: Arrays, lengths: np.ndarray | None = None) -> Rows:
        """Raises KeyError for a batch of another form. `lengths` are the rows' own, before they were collated."""
        tokens = self.tokens.of(arrays, fill=self.start)
        filler = self.pad if self.pad is not None else self.specials.pad or 0
        tokens[tokens < 0] = filler
        is_real, pad = find_padding(tokens, masks_beside(self.tokens, arrays), self.specials, self.pad)
        if lengths is not None and is_real[:, 0].all():
            beyond = np.arange(tokens.shape[1]) >= lengths[:, None]
            if beyond.any() and not np.ptp(tokens[beyond]):
                is_real, pad = ~beyond, int(tokens[beyond][0])
        targets = self.targets.of(arrays, tokens.shape[1]) if self.targets else None
        if targets is not None and self.ignores_padding:
            is_padding = ~is_real | ((targets == pad) & (pad not in self.specials.ends))
            targets[is_padding] = NO_TARGET
        return Rows(tokens, is_real, targets, pad)


def masks_beside(window: Window, arrays: Arrays, width: int | None = None) -> Iterator[np.ndarray]:
    """Yield the other fields of the same shape, seen in the same way."""
    for name, array in arrays.items() if window.offset >= 0 else ():
        if name != window.field and array.shape == arrays[window.field].shape:
            yield Window(name, window.is_transposed, window.offset).of(arrays, width, 0)


def fit_tokens(tokens: np.ndarray, arrays: Arrays) -> Window | None:
    """Find the field that the embedded tokens come from. A decoder's may be its targets, shifted."""
    for window in _windows(tokens.shape, arrays, (0, -1, 1)):
        values = window.of(arrays, tokens.shape[1])
        is_given = values >= 0
        if is_whole(arrays[window.field]) and is_given.any() and (values == tokens)[is_given].all():
            if window.offset == -1 or is_given.all():
                return window
    return None


def fit_targets(is_read: np.ndarray, targets: np.ndarray | None, arrays: Arrays) -> Iterator[Targets]:
    """Yield the ways in which the fields give these targets, or without them these positions, the best first."""
    width, fits = is_read.shape[1], []
    windows = list(_windows(is_read.shape, arrays, _OFFSETS))
    gates = [window for window in windows if window.offset in (0, 1) and is_binary(arrays[window.field])]
    for window in (window for window in windows if is_whole(arrays[window.field])):
        values = window.of(arrays, width)
        is_known = is_read & (targets >= 0) if targets is not None else None
        if is_known is not None and (not is_known.any() or (values == targets)[is_known].mean() < _LEAST_FIT):
            continue
        left_out = values[~is_read & (values >= 0)]
        ignored = [None, int(np.bincount(left_out).argmax())] if len(left_out) else [None]
        for value, gate in itertools.product(ignored, [None, *gates]):
            fit = Targets(window, value, gate)
            counts = fit.of(arrays, width) >= 0
            if not (is_read & ~counts).any() and is_read.sum() >= _LEAST_FIT * counts.sum():
                # Of equals, labels with their own marks go before a copy of the tokens, which might differ elsewhere.
                rank = counts.sum(), gate is not None and value is not None, value is not None, gate is not None
                fits.append(((*rank, arrays[window.field].min() >= 0), fit))
    yield from (fit for _, fit in sorted(fits, key=lambda each: each[0]))


def field_without_targets(arrays: Arrays) -> str | None:
    """Name a field of labels in which all are ignored, beside one of tokens."""
    matrices = {name: array for name, array in arrays.items() if array.ndim == 2 and is_whole(array)}
    has_tokens = any(array.min() >= 0 and array.max() > 1 for array in matrices.values())
    ignored = (name for name, array in matrices.items() if array.shape[1] > 1 and array[:, 1:].max() < 0)
    return next(ignored, None) if has_tokens else None


def usual_layout(arrays: Arrays, specials: Specials) -> Layout | None:
    """Go by the names that Transformers and TRL use, where no step can tell."""
    name = next((name for name in arrays if name.rpartition(".")[2] == _USUAL_TOKENS), None)
    if name is None or arrays[name].ndim != 2 or not is_whole(arrays[name]):
        return None
    tokens, field = arrays[name], name.removesuffix(_USUAL_TOKENS) + _USUAL_TARGETS
    labels = arrays.get(field)
    if (gate := name.removesuffix(_USUAL_TOKENS) + _USUAL_GATE) in arrays and labels is None:
        return Layout(Window(name), Targets(Window(name, offset=1), gate=Window(gate, offset=1)), specials, True)
    if labels is None or labels.shape != tokens.shape or not is_whole(labels):
        return Layout(Window(name), None, specials, False)
    for offset in (1, 0):  # labels that equal the tokens are for a model that shifts them itself
        window = Window(field, offset=offset)
        values = window.of(arrays)[:, :-1]
        if not (values >= 0).any() or (values == tokens[:, 1:])[values >= 0].mean() >= _LEAST_FIT:
            return Layout(Window(name), Targets(window), specials, bool((values >= 0).any()))
    return Layout(Window(name), Targets(Window(field)), specials, False)


def likely_layout(arrays: Arrays, specials: Specials) -> Layout | None:
    """Find two fields of which one repeats the other, as labels do. A guess that is good enough only to show a row."""
    matrices = [name for name, array in arrays.items() if array.ndim == 2 and is_whole(array) and array.max() > 1]
    for offset, (name, other) in itertools.product((0, 1), itertools.permutations(matrices, 2)):
        tokens, window = arrays[name], Window(other, offset=offset)
        if tokens.min() >= 0 and arrays[other].shape == tokens.shape:
            values = window.of(arrays)[:, :-1]
            if (values >= 0).any() and (values == tokens[:, 1:])[values >= 0].mean() >= _LEAST_FIT:
                return Layout(Window(name), Targets(window), specials, True)
    return Layout(Window(matrices[0]), None, specials, False) if matrices else None


def _windows(shape: tuple[int, ...], arrays: Arrays, offsets: tuple[int, ...]) -> Iterator[Window]:
    for offset, is_transposed, name in itertools.product(offsets, (False, True), arrays):
        if arrays[name].ndim == 2:
            rows, width = arrays[name].shape[:: -1 if is_transposed else 1]
            if rows == shape[0] and abs(width - shape[1]) <= _MOST_TRIMMED:
                yield Window(name, is_transposed, offset)
