"""Tokens that were added to a model's vocabulary, and whose rows nothing trains."""

from __future__ import annotations

import json
import os
import sys
from typing import Any

import torch

from preflight._core import debug
from preflight._targets.token_targets import TokenTargets
from preflight._tensors.marks import is_made_up

# Resizing puts a new row at the mean of the others, and a reserved row is zero. A trained one is far from both.
_NEAR = 0.05
_MOST_SAMPLED_ROWS = 4096
_MOST_ADDED = 4096  # rows at the end of the table that are looked at
_WRAPPED = ("base_layer", "original_module", "token_adapter")  # PEFT's names for the layer inside an adapter


def frozen_new_rows(token_targets: TokenTargets) -> set[int]:
    """Return the ids whose rows in the embedding are both new and frozen."""
    embedding, vocabulary = token_targets.lookup.module, token_targets.vocabulary
    weight = getattr(embedding, "weight", None)
    if vocabulary.config is None or type(weight) is not torch.nn.Parameter or not weight.is_floating_point():
        return set()
    if is_made_up(weight) or any(
        each.requires_grad for each in _with_adapter(embedding, token_targets.lookup.call.module).parameters()
    ):
        return set()
    count = len(weight)
    candidates = sorted({*range(max(0, count - _MOST_ADDED), count), *vocabulary.specials.marks} & set(range(count)))
    sample, rows = weight.detach()[:: 1 + count // _MOST_SAMPLED_ROWS].float(), weight.detach()[candidates].float()
    mean = weight.detach().mean(0, dtype=torch.float32)
    near = _NEAR * (sample - mean).norm(dim=1).median()
    is_blank = ((rows - mean).norm(dim=1) < near) | (rows.norm(dim=1) < near)
    found = {token for token, blank in zip(candidates, is_blank.tolist(), strict=True) if blank}
    found |= set(range(_saved_size(vocabulary.config) or count, count))
    return found - {getattr(embedding, "padding_idx", None), token_targets.rows.pad}


def _with_adapter(embedding: torch.nn.Module, model: torch.nn.Module) -> torch.nn.Module:
    path = next((name for name, module in model.named_modules() if module is embedding), "").split(".")
    while path and path[-1] in _WRAPPED:
        path.pop()
    return model.get_submodule(".".join(path)) if any(path) else embedding


def _saved_size(config: Any) -> int | None:
    """Return the size of the vocabulary with which the model was saved, if its config is on this machine."""
    name = getattr(config, "_name_or_path", "")
    with debug.suppress(Exception):
        path = os.path.join(name, "config.json")
        if name and not os.path.isdir(name) and (hub := sys.modules.get("huggingface_hub")):
            path = hub.try_to_load_from_cache(name, "config.json", revision=getattr(config, "_commit_hash", None))
        if name and isinstance(path, str):
            with open(path, encoding="utf-8") as file:
                return int(json.load(file)["vocab_size"])
    return None
