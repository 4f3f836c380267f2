"""Rows of tokens as a model gets them, and which of their positions are padding."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from preflight._targets.arrays import is_binary
from preflight._targets.vocabulary import Specials

_LEAST_GUESSED = 4  # pads in a batch, where no token is known to pad. A text may well begin or end with one twice
_LEAST_AT_EDGE = 0.8  # of a token's occurrences, for it to be padding. A space or a separator is mostly inside
_LEAST_EVEN_RUN = 4  # a shorter run that every row has is a doubled special token


@dataclass
class Rows:
    """Each array is [rows, positions]."""

    tokens: np.ndarray
    is_real: np.ndarray
    targets: np.ndarray | None  # of the output at each position, or NO_TARGET. None for a model that pools
    pad: int | None = None  # the token that pads them, if any does


def find_padding(
    tokens: np.ndarray, masks: Iterable[np.ndarray], specials: Specials, known: int | None = None
) -> tuple[np.ndarray, int | None]:
    """Return which positions are real, and the token at the others. `known` has been seen to pad other rows."""
    if (hidden := hidden_by(masks, tokens)) is not None:
        return ~hidden, int(tokens[hidden][0])
    known = specials.pad if known is None and specials.is_sure else known
    for side in (-1, 1):  # the right first
        facing = tokens[:, ::side]
        pad = int(np.bincount(facing[:, 0].clip(0)).argmax()) if known is None else known
        run = np.logical_and.accumulate(facing == pad, axis=1)
        is_only_a_pad = pad == known and pad != specials.start and pad not in specials.ends and side == -1
        is_no_chance = run.sum() >= (1 if pad == known else _LEAST_GUESSED)
        if is_no_chance and (is_only_a_pad or _is_padding(run, facing == pad, is_left=side == 1 and pad != known)):
            if side == -1 and pad in specials.ends and specials.is_sure:  # the first of them ends the row
                run = np.pad(run[:, 1:], ((0, 0), (0, 1)))
            return ~run[:, ::side], pad
    return np.ones(tokens.shape, bool), None


def hidden_by(masks: Iterable[np.ndarray], tokens: np.ndarray) -> np.ndarray | None:
    """Return the positions that a mask sets apart, if they are at the rows' edges and all hold one token."""
    for mask in masks:
        for hidden in (mask == 0, mask == 1) if mask.shape == tokens.shape and is_binary(mask) else ():
            if not hidden.any() or hidden.all() or np.ptp(tokens[hidden]):
                continue
            left, right = (np.logical_and.accumulate(hidden[:, ::side], axis=1)[:, ::side] for side in (1, -1))
            is_one_column = not hidden[:, 1:-1].any() and (hidden == hidden[0]).all()  # a mask of special tokens
            if ((left | right) == hidden).all() and not is_one_column:
                return hidden  # type: ignore[no-any-return]
    return None


def _is_padding(run: np.ndarray, occurrences: np.ndarray, is_left: bool) -> bool:
    lengths = run.sum(1)
    if lengths.sum() < _LEAST_AT_EDGE * occurrences.sum() or lengths.max() < 2:
        return False
    if is_left and lengths.min() and lengths.max() == 2:
        return False  # a start token, which some rows have twice
    return bool(np.ptp(lengths) or lengths[0] >= _LEAST_EVEN_RUN)


def shifted(array: np.ndarray, offset: int, fill: int, width: int | None = None) -> np.ndarray:
    """Return the array whose column t is this one's column t + offset."""
    width = array.shape[1] if width is None else width
    result = np.full((len(array), width), fill, np.int64 if array.dtype != bool else bool)
    first, stop = max(0, -offset), min(width, array.shape[1] - offset)
    if stop > first:
        result[:, first:stop] = array[:, first + offset : stop + offset]
    return result
