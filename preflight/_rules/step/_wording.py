"""The words that the rules about failed steps share: which samples fail, and where."""

from __future__ import annotations

from typing import Any

from preflight._core.finding import Finding
from preflight._core.words import agree, counted, field_name, listed, share_of
from preflight._rules.loop._scripts import when
from preflight._rules.rule import Rule
from preflight._stages import evidence
from preflight._step.diagnose import Diagnosis


def step_finding(rule: Rule, failed: evidence.StepFailed, what: str, fix: str) -> Finding:
    """Make the finding for a failed step, given what is wrong and what to do."""
    fault, failure, found, split = failed.fault, failed.failure, failed.diagnosis, failed.split
    count, trait, field = len(fault.samples), failed.culprits_trait, failed.class_field or found.field
    lead, effect, severity = _lead(failed), None, "error"
    if trait:
        field = trait.field if trait.aspect != "constant" or field is None else field
        fix = _fix_for_trait(failed, field, fix)
    elif fault.by_chance and fault.trait:
        field = fault.trait.field
    elif fault.scope == "unrepeated":
        fix = "look for what the model keeps from one batch to the next, such as a cache, or for a random choice"
    elif not lead and not failed.moment:
        effect = f"the first {'validation' if split.name == 'val' else 'training'} step fails"
    if failed.moment:
        effect = f"training {'is lost to NaN' if failure.how == 'nonfinite' else 'crashes'} {when(failed.moment)}"
    if failed.rows:
        what += f" That is on {counted(failed.rows, 'sample')}: a whole batch is too large to compute here."
        severity, effect = "warning", "unless it is only for want of samples, the first training step fails"
    if fault.presumed:
        what += f" {count - fault.presumed:,} of them were run; the rest are listed because they are alike."
    if failure.phase == "gradient" and split.settings.precision == "fp16-mixed" and fault.scope == "samples":
        severity, effect = "warning", "the GradScaler skips each step that holds one"
    if fault.scope == "always" and failure.what in ("KeyError", "ValueError") and failed.frameworks_advice:
        fix = f"{fix}. {failed.frameworks_advice}"
    # Where every sample fails, none stands out as the one to repair.
    named = fault.samples if fault.scope != "always" or count < split.records.described else None
    details: dict[str, Any] = {"field": field, "module": found.module, "trail": found.trail or None, "effect": effect}
    details["source"] = found.source or failure.source
    return rule.finding(severity, lead[:1].upper() + lead[1:] + what, fix, named, failure, **details)


def _lead(failed: evidence.StepFailed) -> str:
    fault, count = failed.fault, len(failed.fault.samples)
    which = share_of(count, failed.split.records.described)
    if failed.is_of_short_batch:
        holding = f", when it holds only such samples as {fault.batch[0]}" if fault.scope == "alone" else ""
        return f"A batch of {len(fault.batch)} fails{holding}, where one of {failed.split.plan.batch_size} passes. "
    if trait := failed.culprits_trait:
        return f"In {which} {field_name(trait.field)} {trait.words}. "
    if fault.by_chance and fault.trait:
        return f"In a batch that fails, {field_name(fault.trait.field)} {fault.trait.words}. "
    if fault.scope == "alone":
        return f"A batch fails if it holds nothing but such samples as {fault.batch[0]}, as {which} are. "
    if fault.samples:
        company = " among good ones" if fault.among_good else ", where another in the same place passes"
        return f"{which} {agree(count, 'fails', 'fail')}{company}. "
    return {
        "unrepeated": "A batch failed after other steps and passes when it is run first, so no sample is the cause. ",
        "together": f"The batch of samples {listed(fault.batch, 8)} fails, and no one of them is the cause. ",
        "later": "A batch that passed at first fails at a later step. ",
    }.get(fault.scope, "")


def _fix_for_trait(failed: evidence.StepFailed, field: str | None, fix: str) -> str:
    trait, found = failed.culprits_trait, failed.diagnosis
    assert trait is not None
    if trait.aspect == "size" and found.cause == "range" and field != found.field:
        return f"truncate {field_name(trait.field)} in the dataset, or enlarge {found.module or 'the table'}"
    if trait.aspect == "value" and found.cause == "nonfinite":
        return f"if such values mark missing data, replace or mask them in {failed.split.dataset_name}; otherwise {fix}"
    if trait.aspect in ("size", "shape") and found.cause not in ("range", "nonfinite"):
        return f"truncate, pad or drop such samples, or handle that size at {failed.failure.source or 'that layer'}"
    return fix


def layer(found: Diagnosis) -> str:
    return (
        f"{found.module} ({found.layer})" if found.module and found.layer else found.module or found.layer or "The step"
    )


def got(found: Diagnosis) -> str:
    if found.field is None:
        return found.got
    return f"{found.got} {'from' if found.is_direct else 'made from'} {field_name(found.field)}"
