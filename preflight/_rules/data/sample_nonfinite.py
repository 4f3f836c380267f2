"""NaN or infinity in the data.

Why it matters: one such batch turns every weight to NaN, and training goes on regardless.
Found by: the scan, and then a step on those samples. Where no step can be run it is a warning. NaN that only a random
    transform makes is found in the batch that fails.
Not reported: NaN that the step masks or your collate function fills, and the infinities of an attention mask.
Fix: find where they arise (a division by zero, a missing value), and fill, drop or mask them

Example:
    return (image - image.min()) / (image.max() - image.min())  # one image is blank
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np

from preflight._core.errors import BatchUnavailable
from preflight._core.finding import Finding
from preflight._core.words import field_name, share_of
from preflight._data.batches import Batches
from preflight._data.columns import INFINITY
from preflight._data.split import Split
from preflight._rules.rule import Rule
from preflight._stages import evidence
from preflight._tensors.fields import leaves, stored_values

RULE = Rule(__name__, needs=(evidence.Unstepped, evidence.Looped))

_MOST_COLLATED = 4  # a collate function that cleans so many cleans them all
_BY_CHANCE = "A random draw causes it: samples that are finite in one read are not in another."


@RULE.check(evidence.Unstepped)
def _without_a_step(unstepped: evidence.Unstepped) -> Iterator[Finding]:
    for finding in _in_records(unstepped.split):
        if not _collation_cleans(unstepped, finding.samples or []):
            yield finding


@RULE.refine(evidence.StepFailed)
def _in_the_step(failed: evidence.StepFailed, finding: Finding) -> Finding | None:
    fault, found = failed.fault, failed.diagnosis
    if fault.by_chance:
        return RULE.adopt(finding, message=f"{finding.message} {_BY_CHANCE}", fix=_fix_for_a_draw(finding.field or ""))
    if (field := _field_spoilt_by_a_draw(failed)) is not None:
        message = f"A batch holds NaN or infinity in {field_name(field)}. {_BY_CHANCE}"
        return RULE.adopt(finding, message=message, fix=_fix_for_a_draw(field), field=field, module=None, trail=None)
    if (trait := failed.culprits_trait) and trait.aspect == "nonfinite":
        return RULE.adopt(finding, fix=f"{RULE.remedy}, in {failed.split.dataset_name}")
    is_unplaced = not found.layer and not found.nan_parameter and failed.failure.phase != "weight"
    if finding.code == "loss-nonfinite" and is_unplaced and (fields := found.nonfinite_fields):
        held = f" The batch already holds such a value, in {field_name(fields[0])}."
        return RULE.adopt(finding, message=finding.message + held, fix=RULE.remedy)
    return None


def _field_spoilt_by_a_draw(failed: evidence.StepFailed) -> str | None:
    """Return the field that was not finite in a script's own batch, though it was in every sample of the scan."""
    led_up, split = failed.divergence, failed.split
    if not led_up or led_up.has_blown_up or split.records.described != split.plan.length:
        return None
    was_finite = all(each.nonfinite is None or not each.nonfinite.any() for _, each in split.records.all_columns())
    return led_up.bad_field if was_finite and split.has_default_collate else None


def _fix_for_a_draw(field: str) -> str:
    return (
        f"make the random transforms of {field_name(field)} give finite values for every draw: "
        "look for a division by zero, or a root or a logarithm of a negative number"
    )


def _in_records(split: Split) -> Iterator[Finding]:
    scanned, reported = split.records.described, set()
    for name, column in split.records.all_columns():
        if column.nonfinite is None or not column.nonfinite.any():
            continue
        samples = frozenset(column.indices[column.nonfinite > 0].tolist()) - split.excluded
        flags = set(np.unique(column.nonfinite).tolist()) - {0}
        what = "infinity" if flags == {INFINITY} else "NaN or infinity" if INFINITY in flags else "NaN"
        if samples and samples not in reported:
            reported.add(samples)
            is_mask = what == "infinity" and len(samples) > scanned / 2
            yield RULE.finding(
                "info" if is_mask else "warning",
                f"{field_name(name).capitalize()} holds {what} in {share_of(len(samples), scanned)}.",
                samples=None if is_mask else samples,
                field=name,
                effect="the loss will be NaN unless the step masks them; no step was run to see",
            )


def _collation_cleans(unstepped: evidence.Unstepped, indices: list[int]) -> bool:
    """Return whether the user's collate function fills or drops their NaNs. Only a kept sample is sure to have one."""
    split, others = unstepped.split, unstepped.collated[1:]
    kept = [index for index in indices if index in split.records.kept][:_MOST_COLLATED]
    if split.has_default_collate or not kept or not unstepped.collated:
        return False
    with contextlib.suppress(BatchUnavailable):
        return all(_is_finite(Batches(split).form([index, *others], 0).batch) for index in kept)
    return False


def _is_finite(batch: object) -> bool:
    """False too where it has a part that cannot be looked into, or no array at all."""
    arrays = [stored_values(leaf) for _, leaf in leaves(batch) if not isinstance(leaf, str | bytes | int | None)]
    return bool(arrays) and all(array is not None and np.isfinite(array).all() for array in arrays)
