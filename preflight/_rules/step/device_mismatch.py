"""Tensors meet on different devices, or CUDA refuses an operation that works on the CPU.

Why it matters: the job runs on a laptop, and fails once it has waited for its GPU.
Found by: running the step on the GPU or, without one, following each tensor's device under CUDA's rules.
Not reported: what CUDA allows: CPU scalars and indices, and the lengths of packed sequences and of `ctc_loss`.
Fix: make the tensor on the input's device, or register it as a buffer

Example:
    hidden = torch.zeros(len(x), 64)  # in forward, without device=x.device
"""

from __future__ import annotations

from preflight._core.finding import Finding
from preflight._core.words import sentence
from preflight._rules.rule import NotApplicable, Rule
from preflight._rules.step._wording import step_finding
from preflight._stages import evidence
from preflight._step.diagnose import Diagnosis
from preflight._step.failures import StepFailure

RULE = Rule(__name__, needs=evidence.Looped)


@RULE.check(evidence.JobBuilt)
def _applies(built: evidence.JobBuilt) -> None:
    if not built.device.is_cuda:
        raise NotApplicable("the device is not cuda")


@RULE.explain(evidence.StepFailed)
def _explain(failed: evidence.StepFailed) -> Finding | None:
    if failed.cause != "device":
        return None
    return step_finding(RULE, failed, *_on_another_device(failed.failure, failed.diagnosis))


def _on_another_device(failure: StepFailure, found: Diagnosis) -> tuple[str, str]:
    what = f"On CUDA, {found.module or 'the step'} fails: {sentence(failure.text)}"
    fix = found.refusal.fix or RULE.remedy
    if held := found.refusal.held_as:
        what += f" The stray tensor is {held}, which does not move with the model."
        fix = f"register {held} as a buffer, a parameter or a submodule, or move it where it is used"
    if made := found.refusal.made_at:
        what += f" It was made on the CPU at {made}."
    return what, fix
