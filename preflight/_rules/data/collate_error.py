"""The collate function fails for another reason.

Why it matters: a worker raises in mid-epoch, and its traceback names no sample.
Found by: running a custom collate function on the unusual samples and then on every sample, and bisecting a failure.
Not reported: a batch that training has less than one chance in a hundred of forming in a hundred epochs.
Fix: handle these samples in the collate function, or repair them

Example:
    longest = max(len(box) for _, boxes in batch for box in boxes)  # a batch with no box
"""

from __future__ import annotations

from preflight._core.finding import Finding
from preflight._core.words import agree, field_name, listed, sentence, share_of
from preflight._rules.rule import Rule
from preflight._stages import evidence

RULE = Rule(__name__, needs=evidence.Collated)


@RULE.explain(evidence.CollateFailed, last_resort=True)
def _fails(failed: evidence.CollateFailed) -> Finding:
    fault, split = failed.fault, failed.split
    failure, trait, count = fault.failure, fault.trait, len(fault.samples)
    name = getattr(split.pools.loader_parts.collate_fn, "__name__", type(split.pools.loader_parts.collate_fn).__name__)
    verb = {"hang": "hangs", "crash": "kills the process"}.get(failure.how, "fails")
    place = failure.source or name
    if fault.scope == "samples":
        why = f", in which {field_name(trait.field)} {trait.words}" if trait else ""
        message = f"{name} {verb} on {share_of(count, split.records.described)}{why}: {sentence(failure)}"
        handle = (
            "pass a collate_fn that takes that case" if split.has_default_collate else f"handle that case at {place}"
        )
        fix = f"{handle}, or make {agree(count, 'it', 'them')} like the others in the dataset"
        return RULE.finding("error", message, fix, fault.samples, failure, field=trait.field if trait else None)
    when = {
        "always": "every batch",
        "loader": "a batch of the real loader's",
        "size": f"a batch of {len(fault.batch)}",
        "alone": f"a batch of {len(fault.batch)} samples like {listed(fault.batch[:1])}, which training will form",
        "unrepeated": f"the batch of samples {listed(fault.batch, 8)}, though not when it is tried again",
    }.get(fault.scope, f"the batch of samples {listed(fault.batch, 8)}, though on none of them among others")
    fix = f"correct {place}" + (", or set drop_last" if len(fault.batch) == split.plan.last_size else "")
    return RULE.finding("error", f"{name} {verb} on {when}: {sentence(failure)}", fix, fault.samples, failure)
