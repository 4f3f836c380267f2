"""NaN or infinity in the outputs, the loss, the gradients or the updated weights.

Why it matters: the weights never recover, and later checkpoints overwrite the good ones.
Found by: checking each step, and running a failed one again to find the first operation that made one. A
    script's real steps, at its own rates, show whether it diverges.
Not reported: masked logits, and the overflows by which a GradScaler finds its scale.
Fix: guard that operation (an epsilon, a clamp, a mask), or remove these samples

Example:
    distance = (a - b).pow(2).sum(1).sqrt()  # its gradient at zero is infinite
"""

from __future__ import annotations

from preflight._core.finding import Finding
from preflight._rules.rule import Rule
from preflight._rules.step._wording import step_finding
from preflight._stages import evidence
from preflight._step.diagnose import Diagnosis
from preflight._step.failures import StepFailure

RULE = Rule(__name__, needs=evidence.Looped)


@RULE.explain(evidence.StepFailed)
def _explain(failed: evidence.StepFailed) -> Finding | None:
    if failed.cause != "nonfinite":
        return None
    what, fix = _nonfinite(failed.failure, failed.diagnosis)
    led_up = failed.divergence
    rate = f" The learning rate is {led_up.rate:.2g} there." if led_up and led_up.rate is not None else ""
    if led_up and led_up.has_blown_up:
        what = f"Training diverges: the loss grows from {led_up.first_loss:.3g} to {led_up.highest_loss:.2g}, then NaN."
        fix = "lower the learning rate, or clip the gradients. A smaller batch or larger inputs need a lower rate"
    return step_finding(RULE, failed, what + rate * bool(failed.moment and failed.moment.step), fix)


def _nonfinite(failure: StepFailure, found: Diagnosis) -> tuple[str, str]:
    what = {"gradient": "A gradient", "weight": "After the optimizer's step a weight"}.get(failure.phase)
    what = f"{what or 'The ' + failure.phase} is not finite."
    if name := found.nan_parameter:
        return f"{what} {name} holds NaN from the start.", "initialise it: torch.empty does not"
    if failure.phase == "weight":
        return what, "lower the learning rate; for float16 weights use float32 ones under autocast"
    if not found.layer:
        return what, "lower the learning rate, or scale the inputs"
    backward = "the gradient of " if failure.phase == "gradient" else ""
    what += f" The first to make such a value is {backward}{found.layer}" + (
        f", in {found.module}." if found.module else "."
    )
    hints = {
        ("sqrt", "pow", "std", "norm"): "add an epsilon under the root: its gradient at zero is infinite",
        ("log", "log2", "log10"): "clamp its argument above zero, or use log_softmax",
        ("ctc",): "a target needs a frame for each token and each repeat: drop those too long, or set zero_infinity",
        ("softmax",): "leave at least one position of each row unmasked, or skip the samples that have none",
        ("div",): "add an epsilon to the divisor, or skip the samples that make it zero",
        (
            "nll_loss",
            "mean",
        ): "it averages over nothing: skip the samples, or the batches, whose targets are all ignored",
    }
    fix = next((hint for names, hint in hints.items() if any(name in found.layer for name in names)), None)
    return what, fix or RULE.remedy
