"""A batch's shape or layout does not suit the layer that it reaches.

Why it matters: the step fails, often only on the rare sample that is longer or smaller than the rest.
Found by: the failing call fails whatever its values and dtypes. The longest and shortest samples are always tried.
Not reported: any layout that the model takes, such as time-major or graph batches.
Fix: make the data and the layer agree

Example:
    return torch.from_numpy(image), label  # height, width and channels, for a Conv2d
"""

from __future__ import annotations

from preflight._core.finding import Finding
from preflight._core.words import field_name, sentence
from preflight._rules.rule import Rule
from preflight._rules.step._wording import got, layer, step_finding
from preflight._stages import evidence
from preflight._step.diagnose import Diagnosis
from preflight._step.failures import StepFailure

RULE = Rule(__name__, needs=evidence.Looped)


@RULE.explain(evidence.StepFailed)
def _wrong_shape(failed: evidence.StepFailed) -> Finding | None:
    found = failed.diagnosis
    if failed.cause != "shape":
        return None
    wants = f"wants {found.wanted}, and gets" if found.wanted else "cannot take"
    also = f" It also wants {dtype}." if (dtype := found.also_wants_dtype) else ""
    what = f"{layer(found)} {wants} {got(found)}: {sentence(failed.failure)}{also}"
    return step_finding(RULE, failed, what, _shape_fix(found, failed.failure))


def _shape_fix(found: Diagnosis, failure: StepFailure) -> str:
    wrong = found.wrong_size
    if wrong and wrong.has_channels_last:
        return "the channels are last: move them first in the dataset, as image.permute(2, 0, 1) does"
    if wrong and wrong.lacks_channels:
        return "the channel dimension is missing: add it in the dataset with unsqueeze(0)"
    if wrong:
        return f"set {wrong.attribute} of {found.module or found.layer} to {wrong.size}, or change the data's size"
    if found.has_float_classes:
        what = "the target" if found.field is None else field_name(found.field)
        return f"class numbers must be int64, with no dimension of size 1: convert {what} with .long(), and squeeze it"
    if failure.phase == "loss":
        return "squeeze, flatten or transpose the output or the target to the shapes that the loss documents"
    return f"make the shapes agree at {failure.source or 'that call'}"
