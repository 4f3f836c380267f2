"""A token's output depends on tokens that it must not see.

Why it matters: the training loss looks good or better, and the model fails when it generates or is given other padding.
Found by: changing the later tokens, an earlier packed document or the amount of padding, and comparing the outputs.
Not reported: masked and prefix models, and documents whose positions do not restart. Padding that reaches a recurrent
    or a convolutional model is `info`.
Fix: pass the mask that hides them

Example:
    self.encoder(x)  # a TransformerEncoder that predicts the next token, without a causal mask
"""

from __future__ import annotations

from collections.abc import Iterator

import torch

from preflight._core.finding import Finding
from preflight._rules.rule import Rule, Skip
from preflight._rules.tokens._token_targets import token_targets_of
from preflight._stages import evidence
from preflight._targets.attention import Padding
from preflight._targets.token_targets import TokenTargets

RULE = Rule(__name__, needs=evidence.Taught)

_UNMASKED = (torch.nn.RNNBase, torch.nn.RNNCellBase, torch.nn.Conv1d, torch.nn.Conv2d)  # are seldom given a mask


@RULE.check(evidence.Taught)
def _leaks(taught: evidence.Taught) -> Iterator[Finding]:
    token_targets, attention = token_targets_of(taught), taught.attention
    if attention is None:
        raise Skip("there was no time left")
    if attention.future and token_targets.offset in (1, 2):
        moves = _by(attention.future)
        message = f"The model is asked for the next token, and can see it: {moves} when only later tokens change."
        fix = "pass a causal mask, or is_causal=True; make recurrent layers one-way, and pad convolutions on the left"
        yield RULE.finding("warning", message, fix, effect="it learns to copy its targets, and cannot generate")
    elif attention.documents:
        message = (
            "The positions restart at each packed document, but the documents see each other: "
            f"{_by(attention.documents)} when only an earlier one changes."
        )
        fix = "mask each document apart; for Transformers, drop attention_mask and set use_cache=False"
        yield RULE.finding("warning", message, fix, effect="each text is learnt in the context of unrelated ones")
    elif attention.padding and not token_targets.rows_pooled_at_padding:  # which is token-format's
        yield _sees_padding(attention.padding, token_targets)
    elif attention.obstacles:
        raise Skip(attention.obstacles[0])


def _sees_padding(padding: Padding, token_targets: TokenTargets) -> Finding:
    message = f"A row depends on its padding: {_by(padding.moved)} when its {padding.count:,} pads are taken away."
    fix = "pass the padding mask to attention, and leave the padding out of any mean or maximum"
    if not padding.is_read:
        message += " The padding is on the left, and shifts the positions of the real tokens."
        fix = "pad on the right, or pass position_ids that start at each row's first real token"
    layers = list(token_targets.lookup.call.module.modules())
    attends = padding.moves_tokens or any("attention" in type(layer).__name__.lower() for layer in layers)
    is_meant_hidden = (attends or padding.has_mask) and not any(isinstance(layer, _UNMASKED) for layer in layers)
    effect = "a prediction depends on the longest text in its batch"
    return RULE.finding("warning" if is_meant_hidden else "info", message, fix, effect=effect)


def _by(moved: float) -> str:
    return f"its outputs move by {moved:.{0 if moved > 0.1 else 2}%} of their size"
