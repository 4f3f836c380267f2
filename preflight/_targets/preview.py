"""One row as text, in spans that say which of its tokens are targets."""

from __future__ import annotations

import itertools

import numpy as np

from preflight._targets.rows import Rows, shifted
from preflight._targets.vocabulary import Vocabulary

_MOST_TOKENS = 160  # of a span: about a paragraph. A longer one shows its two ends
_MOST_SPANS = 24  # a masked model's row has very many
_MOST_PADS = 3


def preview(rows: Rows, row: int, offset: int, vocabulary: Vocabulary) -> list[dict[str, object]]:
    """Mark the token that each output is asked for, which is `offset` places after it."""
    tokens, is_real = rows.tokens[row], rows.is_real[row]
    is_target = np.zeros(len(tokens), bool)
    if rows.targets is not None:
        is_target = shifted(rows.targets[row : row + 1] >= 0, -offset, False)[0]
    spans: list[dict[str, object]] = []
    for (is_supervised, is_own), group in itertools.groupby(
        range(len(tokens)), lambda at: (is_target[at], is_real[at])
    ):
        if len(spans) == _MOST_SPANS:
            return [*spans, {"text": " ...", "supervised": False}]
        places = list(group)
        ids = tokens[places].tolist()
        if not is_own and len(ids) > _MOST_PADS:
            text = f"{vocabulary.decode(ids[:1])} x {len(ids):,}"
        elif len(ids) > _MOST_TOKENS:
            text = " ... ".join(map(vocabulary.decode, (ids[: _MOST_TOKENS // 2], ids[-_MOST_TOKENS // 2 :])))
        else:
            text = vocabulary.decode(ids)
        gap = _gap(vocabulary, *tokens[places[0] - 1 : places[0] + 1].tolist()) if spans else ""
        if is_supervised and gap and not spans[-1]["supervised"]:
            spans[-1]["text"], gap = f"{spans[-1]['text']}{gap}", ""
        spans.append({"text": gap + text, "supervised": bool(is_supervised)})
    return spans


def _gap(vocabulary: Vocabulary, before: int, after: int) -> str:
    """Return the space that decoding puts between two tokens, and leaves out of each alone."""
    apart = len(vocabulary.decode([before])) + len(vocabulary.decode([after]))
    return " " if len(vocabulary.decode([before, after])) > apart else ""
