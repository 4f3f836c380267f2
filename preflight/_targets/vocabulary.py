"""What the tokenizer and the model's config say of the special tokens, where there is one."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch

from preflight._core import debug
from preflight._core.words import shortened
from preflight._tensors.objects import attributes, reachable

_LONGEST_NAME = 40  # letters of a token in a message
_ITEMS_SEARCHED = 4  # of a list: a tokenizer is not among a dataset's rows


@dataclass(frozen=True)
class Specials:
    """The ids alone, which can be sent to a reader."""

    start: int | None = None
    ends: tuple[int, ...] = ()
    pad: int | None = None
    marks: frozenset[int] = frozenset()  # all the special and the added tokens
    is_sure: bool = False  # they are a tokenizer's. A config may hold its class's defaults
    truncates_at: int | None = None


@dataclass(frozen=True)
class Vocabulary:
    specials: Specials = Specials()
    tokenizer: Any = None
    config: Any = None
    stops: tuple[int, ...] = ()  # at which the model's own `generate` ends

    def name(self, token: int) -> str:
        """Name a token in a message."""
        if self.tokenizer is not None:
            with debug.suppress(Exception):
                return f"{shortened(repr(self.tokenizer.decode([token])), _LONGEST_NAME)} (id {token})"
        return f"id {token}"

    def decode(self, tokens: list[int]) -> str:
        if self.tokenizer is not None:
            with debug.suppress(Exception):
                return str(self.tokenizer.decode(tokens))
        return " ".join(map(str, tokens))


def find_vocabulary(roots: dict[str, Any], model: torch.nn.Module | None, highest: int) -> Vocabulary:
    """Look for the tokenizer among the objects that `roots` lead to. `highest` is an id that it must have."""
    config, tokenizer = _config_of(model), _tokenizer_in(roots, highest)
    ends = _ids(config, "eos_token_id")
    if tokenizer is None or not _ids(tokenizer, "eos_token_id", "sep_token_id", "pad_token_id"):
        start, pad = (next(iter(_ids(config, name)), None) for name in ("bos_token_id", "pad_token_id"))
        return Vocabulary(Specials(start, ends, pad), tokenizer, config)
    marks = frozenset(getattr(tokenizer, "all_special_ids", ())) | frozenset(
        getattr(tokenizer, "added_tokens_decoder", ())
    )
    truncation = getattr(getattr(tokenizer, "backend_tokenizer", None), "truncation", None) or {}
    specials = Specials(
        start=next(iter(_ids(tokenizer, "bos_token_id", "cls_token_id")), None),
        ends=_ids(tokenizer, "eos_token_id") or _ids(tokenizer, "sep_token_id"),
        pad=next(iter(_ids(tokenizer, "pad_token_id")), None),
        marks=marks,
        is_sure=True,
        truncates_at=truncation.get("max_length"),
    )
    generations = (
        (attributes(module).get("generation_config") for module in model.modules()) if model is not None else ()
    )
    stops = ends + tuple(token for each in generations for token in _ids(each, "eos_token_id"))
    return Vocabulary(specials, tokenizer, config, stops)


def _config_of(model: torch.nn.Module | None) -> Any:
    configs = (attributes(module).get("config") for module in (model.modules() if model is not None else ()))
    return next((config for config in configs if hasattr(config, "vocab_size")), None)


def _tokenizer_in(roots: dict[str, Any], highest: int) -> Any:
    """Return the nearest tokenizer, unless another that could be the one disagrees with it, as a source language's."""
    distinct = {id(value): value for _, value in reachable(roots, width=_ITEMS_SEARCHED) if _is_tokenizer(value)}
    found = [each for each in distinct.values() if not hasattr(type(each), "__len__") or len(each) > highest]
    full = [each for each in found if hasattr(type(each), "convert_ids_to_tokens")]
    if len({(len(each), _ids(each, "eos_token_id")) for each in full}) > 1:
        return None
    return next(iter(full or (found if len(found) == 1 else [])), None)


def _is_tokenizer(value: Any) -> bool:
    kind = type(value)
    if issubclass(kind, torch.nn.Module) or not (hasattr(kind, "encode") and hasattr(kind, "decode")):
        return False
    return hasattr(kind, "convert_ids_to_tokens") or "tokenizer" in kind.__name__.lower() or hasattr(kind, "n_vocab")


def _ids(owner: Any, *names: str) -> tuple[int, ...]:
    found: list[Any] = []
    for name in names:
        value = getattr(owner, name, None)
        found += value if isinstance(value, Iterable) else [value]
    return tuple(each for each in found if isinstance(each, int))
