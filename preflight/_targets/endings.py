"""How a dataset's rows end: with a token that the model is taught, with one that is hidden from it, or cut off."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from preflight._targets.vocabulary import Specials

_NEARLY_ALL = 0.9
_LEAST_ROWS = 8  # that share a token, for it to be no chance


@dataclass(frozen=True)
class Endings:
    token: int | None  # the end token, if it is known or the rows show it
    taught: int  # rows in which it, or another special token that closes a turn, is a target
    hidden: int  # rows in which the targets stop just before it
    cut: int  # rows that have the greatest length, and no end
    longest: int
    is_stream: bool  # the rows may be windows of a longer text, which need not hold an end


def endings_of(rows: np.ndarray, specials: Specials) -> Endings:
    """`rows` are measured, and of a model that predicts the next token."""
    longest = int(rows["length"].max(initial=0))
    is_full = rows["length"] == longest
    is_last_taught = rows["last_target"] == rows["last"]
    # Where the dataset shifts the targets itself, a row's end is among them only.
    is_closed = rows["targets"] > 0
    token = commonest(rows["last"][~is_full])
    if specials.is_sure and specials.ends:
        token = specials.ends[0]
        is_taught = (rows["ends_taught"] > 0) | np.isin(rows["last_target"], list(specials.marks))
        is_hidden = ~is_taught & (rows["ends_hidden"] > 0)
        has_end = is_taught | is_hidden | np.isin(rows["last"], specials.ends)
    elif (final := commonest(rows["last_target"][~is_full & is_closed])) is not None and token in (None, final):
        token, is_hidden = final, np.zeros(len(rows), bool)
        is_taught = has_end = (rows["last_target"] == final) | (rows["ends_taught"] > 0)
    else:
        token = commonest(rows["last"]) if token is None else token
        has_end = rows["last"] == token if token is not None else np.ones(len(rows), bool)
        is_taught = (has_end & is_last_taught) | (rows["ends_taught"] > 0)
        is_hidden = has_end & ~is_taught & is_closed & (token is not None)
    is_inside = rows["ends_inside"][has_end].mean() > 0.5 if has_end.any() and not rows["has_prompt"].any() else False
    are_documents = (
        commonest(rows["first"]) is not None or rows["has_prompt"].mean() > 0.5 or specials.truncates_at == longest
    )
    cut = int((is_full & ~has_end).sum()) if is_full.sum() > 1 else 0
    is_stream = bool(is_inside or not are_documents)
    return Endings(token, int(is_taught.sum()), int(is_hidden.sum()), cut, longest, is_stream)


def commonest(tokens: np.ndarray) -> int | None:
    """Return the token that nearly all of these are."""
    if len(tokens) < _LEAST_ROWS:
        return None
    values, counts = np.unique(tokens, return_counts=True)
    return (
        int(values[counts.argmax()])
        if counts.max() >= _NEARLY_ALL * len(tokens) and values[counts.argmax()] >= 0
        else None
    )
