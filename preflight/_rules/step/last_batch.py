"""Only the short final batch fails.

Why it matters: training crashes at the very end of its first epoch, usually before its first checkpoint.
Found by: running a batch of that size between two full ones.
Not reported: a short batch that `drop_last` removes.
Fix: set drop_last, or take the batch's size from the input

Example:
    DataLoader(dataset, batch_size=32)  # 1,025 samples, for a model with BatchNorm
"""

from __future__ import annotations

from preflight._core.finding import Finding
from preflight._rules.rule import NotApplicable, Rule, Skip
from preflight._stages import evidence

RULE = Rule(__name__, needs=evidence.Looped)


@RULE.check(evidence.Looped)
def _applies(looped: evidence.Looped) -> None:
    if looped.short_sizes == []:
        raise NotApplicable("no batch is short")
    if looped.short_sizes and min(looped.short_sizes) >= looped.trial_batch_size:
        raise Skip("the steps ran on batches smaller than the last")


@RULE.refine(evidence.StepFailed)
def _only_when_short(failed: evidence.StepFailed, finding: Finding) -> Finding | None:
    if not failed.is_of_short_batch:
        return None
    fix = "set drop_last: true"
    if "BatchNorm" not in failed.diagnosis.layer:
        fix = f"take the batch's size from the input, and give squeeze a dimension; or {fix}"
    return RULE.adopt(finding, fix=fix, effect="training fails at the end of an epoch")
