"""A label or a token id is outside what the loss or the embedding takes.

Why it matters: on a GPU this is a device-side assert, which names neither the sample nor the line.
Found by: learning the bounds that one step puts on each field, and holding them against every sample.
Not reported: `ignore_index`, and values that the step maps into range.
Fix: correct these samples, or enlarge the head or the table

Example:
    return image, row["class"]  # the classes are numbered from 1
"""

from __future__ import annotations

from preflight._core.finding import Finding
from preflight._core.words import listed
from preflight._rules.rule import Rule
from preflight._rules.step._wording import got, layer, step_finding
from preflight._stages import evidence
from preflight._step.diagnose import Diagnosis

RULE = Rule(__name__, needs=evidence.Looped)

_MOST_LISTED = 12
_VOID_LABEL = 255  # segmentation masks mark unlabelled pixels with it


@RULE.explain(evidence.StepFailed)
def _explain(failed: evidence.StepFailed) -> Finding | None:
    if failed.cause != "range":
        return None
    return step_finding(RULE, failed, *_out_of_range(failed.diagnosis))


@RULE.check(evidence.KernelAsserted)
def _asserted(asserted: evidence.KernelAsserted) -> Finding:
    batch = f" in the batch of samples {listed(asserted.samples, _MOST_LISTED)}" if asserted.samples else ""
    message = f"A kernel's assertion fails on the GPU{batch}, as it does for an index or a probability out of range."
    fix = "check again with checks.simulate: always, which names the line and the samples"
    effect = "training crashes, and this process cannot use the GPU again"
    return RULE.finding("error", message, fix, failure=asserted.failure, split=asserted.split_name, effect=effect)


def _out_of_range(found: Diagnosis) -> tuple[str, str]:
    outside = found.out_of_range
    assert outside is not None
    role, high, value = outside.role, outside.high, outside.value
    noun = {"table": "ids", "classes": "classes", "probability": "values"}.get(role, "indices")
    what = f"{layer(found)} takes {noun} from {outside.low} to {high:,}, and gets {got(found)}."
    if role == "probability":
        return what, "scale the targets to 0-1, and give raw scores to BCEWithLogitsLoss instead"
    if value < 0 or (role == "classes" and value == _VOID_LABEL):
        fix = f"pass ignore_index={value} to the loss" if role == "classes" else "map it to an id of the table"
        return what, f"if {value} means unlabelled or missing, {fix}; otherwise correct these samples"
    if role == "classes":
        return what, f"number the classes from 0, or give the model at least {value + 1:,} outputs"
    return (
        what,
        f"give {found.module or 'the table'} at least {value + 1:,} rows, or map such ids to a known one",
    )
