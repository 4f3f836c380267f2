"""A sample's rows of tokens, as the collate function leaves them, with the supervised ones marked."""

from __future__ import annotations

from typing import Any

from preflight._data.split import Split
from preflight._stages.target_tracer import scripts_variables
from preflight._targets.arrays import arrays_of
from preflight._targets.layout import likely_layout, usual_layout
from preflight._targets.preview import preview
from preflight._targets.token_targets import TokenTargets
from preflight._targets.vocabulary import find_vocabulary


def token_lines(split: Split, sample: Any, token_targets: TokenTargets | None) -> list[str]:
    """Return nothing for a sample without tokens. Only a script's step is run, and gives `token_targets`."""
    parts = split.pools.loader_parts
    arrays = arrays_of(parts.collate_fn([sample] if parts.batched else sample))
    if token_targets and token_targets.layout and token_targets.layout.tokens.field in arrays:
        layout, vocabulary, offset = token_targets.layout, token_targets.vocabulary, token_targets.offset or 0
    else:
        roots = {"collate_fn": parts.collate_fn, "dataset": parts.dataset} | scripts_variables()
        vocabulary = find_vocabulary(roots, None, 0)
        if not (guess := usual_layout(arrays, vocabulary.specials) or likely_layout(arrays, vocabulary.specials)):
            return []
        layout, offset = guess, int(guess.predicts_next)
    if not layout.targets and vocabulary.tokenizer is None:
        return []
    rows = layout.read(arrays)
    heading = "As collated, with the [[supervised]] tokens marked:" if layout.targets else "As collated:"
    return ["", heading, *(_marked(preview(rows, row, offset, vocabulary)) for row in range(len(rows.tokens)))]


def _marked(spans: list[dict[str, Any]]) -> str:
    text = "".join(f"[[{span['text']}]]" if span["supervised"] else span["text"] for span in spans)
    return text.replace("\n", "\\n").replace("\t", "\\t")
