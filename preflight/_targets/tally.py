"""A few numbers for each row of tokens, as the collate function leaves it. Made in the readers."""

from __future__ import annotations

import itertools
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from preflight._core import debug
from preflight._data.batches import samples_for
from preflight._readers.context import DESCRIBING, WorkerContext
from preflight._targets.arrays import Arrays, arrays_of, is_whole
from preflight._targets.layout import Layout
from preflight._targets.rows import Rows, shifted
from preflight._targets.vocabulary import Specials
from preflight._targets.watch import NO_TARGET
from preflight._tensors.fields import as_array, leaves, pick

_MEASURES = (
    *("width", "length", "targets", "padded_targets"),  # counts of positions
    *("first", "second", "third", "before_last", "last", "last_target"),  # tokens
    "first_count",  # how often the first token occurs
    *("end_count", "ends_taught", "ends_hidden", "ends_inside"),  # counts of the known end tokens
    "has_prompt",  # its first output has no target, and a later one has
    "stride",  # 2 or 4 if only every so many tokens is more than a high half; else 1
)
ROW = np.dtype([(name, np.int32) for name in _MEASURES])

_LEAST_STRIDED = 16  # tokens of a row, for its zeros to be no chance
_HIGHEST_HALF = 3  # the upper 16 bits of an id, in a vocabulary of up to 262,144
_MOST_FIELDS = 16  # of a sample, that are compared with its row


@dataclass
class Tally:
    parts: list[np.ndarray] = field(default_factory=list)
    used: set[int] = field(default_factory=set)  # the tokens at real positions
    without_targets: list[int] = field(default_factory=list)  # samples
    equal_pairs: list[int] = field(default_factory=list)
    samples: int = 0
    has_pairs: bool = False
    pad: int | None = None

    @property
    def rows(self) -> np.ndarray:
        self.parts = [np.concatenate(self.parts or [np.empty(0, ROW)])]
        return self.parts[0]

    def add_rows(self, rows: Rows, specials: Specials) -> np.ndarray:
        self.parts.append(measured := measure(rows, specials))
        self.used.update(np.unique(rows.tokens[rows.is_real]).tolist())
        self.pad = rows.pad if self.pad is None else self.pad
        return measured

    def absorb(self, other: Tally) -> None:
        self.parts.append(other.rows)
        self.used |= other.used
        self.without_targets += other.without_targets
        self.equal_pairs += other.equal_pairs
        self.samples += other.samples
        self.has_pairs |= other.has_pairs
        self.pad = other.pad if self.pad is None else self.pad


def tally_batches(context: WorkerContext, batches: list[list[int]], kept: dict[int, bytes], layout: Layout) -> Tally:
    """Collate and measure these batches. Runs in a reader."""
    tally = Tally()
    for indices in batches:
        with debug.suppress(Exception):  # other stages report what cannot be read or collated
            samples = samples_for(context, indices, kept, 0)
            own = _sequences_of(samples)
            batch = context.collate(samples)
            with context.phase(DESCRIBING):
                arrays = arrays_of(batch)
                rows = layout.read(arrays, _own_lengths(own, layout.tokens.whole(arrays)))
                measured = tally.add_rows(rows, layout.specials)
                tally.samples += len(indices)
                tally.has_pairs |= layout.partner is not None or len(rows.tokens) == 2 * len(indices)
                is_suspect = _lacks_targets(measured, layout).any() or _has_equal_pair(layout, arrays, len(indices))
            for index in indices if is_suspect else ():  # a collate function may sort its rows, or join them
                arrays = arrays_of(context.collate(samples_for(context, [index], kept, 0)))
                if _lacks_targets(measure(layout.read(arrays), layout.specials), layout).all():
                    tally.without_targets.append(index)
                if _has_equal_pair(layout, arrays, 1):
                    tally.equal_pairs.append(index)
    tally.parts = [tally.rows]
    return tally


def measure(rows: Rows, specials: Specials) -> np.ndarray:
    tokens, is_real = rows.tokens, rows.is_real
    count, width = tokens.shape
    targets = np.full(tokens.shape, NO_TARGET) if rows.targets is None else rows.targets
    is_taught, each = targets >= 0, np.arange(count)
    lengths, starts = is_real.sum(1), is_real.argmax(1)
    stops = width - 1 - is_real[:, ::-1].argmax(1)

    def token_at(columns: np.ndarray, least_length: int) -> np.ndarray:
        return np.where(lengths >= least_length, tokens[each, columns.clip(0, width - 1)], NO_TARGET)

    found = np.zeros(count, ROW)
    found["width"], found["length"], found["targets"] = width, lengths, is_taught.sum(1)
    # The output at the last pad on the left is asked for the row's first token, which is no padding.
    found["padded_targets"] = (is_taught & ~is_real & ~shifted(is_real, 1, False)).sum(1)
    for place, name in enumerate(("first", "second", "third")):
        found[name] = token_at(starts + place, place + 1)
    found["before_last"], found["last"] = token_at(stops - 1, 2), token_at(stops, 1)
    is_real_target = is_taught & is_real
    found["last_target"] = targets[each, width - 1 - is_real_target[:, ::-1].argmax(1)]
    found["first_count"] = (is_real & (tokens == found["first"][:, None])).sum(1)
    is_end = is_real & np.isin(tokens, specials.ends)
    found["end_count"] = is_end.sum(1)
    found["ends_taught"] = (is_taught & np.isin(targets, specials.ends)).sum(1)
    found["ends_hidden"] = (is_end & shifted(is_taught, -2, False) & ~shifted(is_taught, -1, False)).sum(1)
    found["ends_inside"] = (is_end & shifted(is_real & ~is_end, 1, False) & shifted(is_real, -1, False)).sum(1)
    found["has_prompt"] = ~is_taught[each, starts] & is_taught.any(1)
    found["stride"] = _strides(tokens) if width >= _LEAST_STRIDED else 1
    return found


def _strides(tokens: np.ndarray) -> np.ndarray:
    strides = np.ones(len(tokens), np.int32)
    # With many ids the high halves are not all zero. In a small vocabulary, such values would be real tokens.
    is_blank = tokens <= (_HIGHEST_HALF if tokens.max() > 2**15 else 0)
    for stride in (2, 4):
        blank_phases = sum(is_blank[:, phase::stride].all(1).astype(int) for phase in range(stride))
        strides[blank_phases == stride - 1] = stride
    return strides


def _lacks_targets(measured: np.ndarray, layout: Layout) -> np.ndarray:
    """Return which rows have no target, though they are long enough to have one."""
    return (measured["targets"] == 0) & (measured["length"] > 1) & (layout.targets is not None)  # type: ignore[no-any-return]


def _has_equal_pair(layout: Layout, arrays: Arrays, count: int) -> bool:
    """Return whether one of `count` samples has the same tokens twice: in two fields, or in two rows of one."""
    tokens = layout.tokens.whole(arrays)
    if layout.partner is not None:
        other = arrays[layout.partner].T if layout.tokens.is_transposed else arrays[layout.partner]
        width = min(tokens.shape[1], other.shape[1])
        halves = [(tokens[:, :width], other[:, :width]), (tokens[:, -width:], other[:, -width:])]
        halves = halves if count > 1 or tokens.shape == other.shape else []
    else:
        halves = [(tokens[:count], tokens[count:]), (tokens[::2], tokens[1::2])] if len(tokens) == 2 * count else []
    return any((one == other).all(1).any() for one, other in halves)


def _sequences_of(samples: Any) -> list[tuple[np.ndarray, np.ndarray]]:
    """Return, for each sequence of integers that varies in length, the first sample's and each sample's length."""
    found = []
    for name, leaf in itertools.islice(leaves(samples[0]), _MOST_FIELDS) if isinstance(samples, list) else ():
        if (first := as_array(leaf)) is not None and first.ndim == 1 and is_whole(first):
            lengths = np.array([len(pick(sample, name)) for sample in samples])
            if np.ptp(lengths):
                found.append((first.copy(), lengths))
    return found


def _own_lengths(sequences: list[tuple[np.ndarray, np.ndarray]], tokens: np.ndarray) -> np.ndarray | None:
    for first, lengths in sequences:
        if len(lengths) == len(tokens) and np.array_equal(first, tokens[0, : len(first)]):
            return lengths
    return None
