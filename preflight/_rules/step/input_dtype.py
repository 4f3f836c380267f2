"""A batch's dtype does not suit the layer that it reaches.

Why it matters: the step fails, or quietly computes on values that have overflowed.
Found by: running the failing call again with other dtypes, until one works.
Not reported: uint8 or float64 data that the model or the step converts.
Fix: convert the field to the dtype that the layer takes

Example:
    return np.load(path), label  # float64, for a float32 model
"""

from __future__ import annotations

from preflight._core.finding import Finding
from preflight._core.words import field_name
from preflight._rules.rule import Rule
from preflight._rules.step._wording import got, layer, step_finding
from preflight._stages import evidence
from preflight._step.diagnose import Diagnosis
from preflight._step.failures import StepFailure

RULE = Rule(__name__, needs=evidence.Looped)


@RULE.explain(evidence.StepFailed)
def _wrong_dtype(failed: evidence.StepFailed) -> Finding | None:
    found = failed.diagnosis
    if failed.cause != "dtype":
        return None
    what = f"{layer(found)} wants {found.wanted}, and gets {got(found)}."
    return step_finding(RULE, failed, what, _dtype_fix(found, failed.failure))


def _dtype_fix(found: Diagnosis, failure: StepFailure) -> str:
    method = {"float32": ".float()", "int64": ".long()", "bool": ".bool()"}.get(
        found.wanted, f".to(torch.{found.wanted})"
    )
    if found.field is None or not found.is_direct:
        return f"convert it with {method} before {failure.source or 'that call'}"
    if found.is_image_of_bytes and "float" in found.wanted:
        return f"convert {field_name(found.field)} in the dataset, and scale it: image{method} / 255"
    return f"convert {field_name(found.field)} in the dataset: torch.as_tensor(value){method}"
