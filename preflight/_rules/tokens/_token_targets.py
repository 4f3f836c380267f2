"""What the rules for tokens share."""

from __future__ import annotations

from preflight._rules.rule import NotApplicable
from preflight._stages import evidence
from preflight._targets.token_targets import TokenTargets


def token_targets_of(taught: evidence.Taught) -> TokenTargets:
    if taught.token_targets is None:
        raise NotApplicable("the model embeds no sequence of tokens")
    return taught.token_targets


def rows_of(count: int, total: int) -> str:
    return f"all {total:,} rows" if count == total else f"{count:,} of {total:,} rows"
