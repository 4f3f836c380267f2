"""The step will not fit on the GPU.

Why it matters: the job runs out of memory, often not at its first step but at its longest batch or its first
    validation.
Found by: measuring the largest batch on the GPU or, without one, counting live storages in a step on hollow tensors.
Not reported: any estimate, unless `machine.gpu_memory_gib` says what to hold it against; running out on this GPU,
where that key names a larger one.
Fix: lower batch_size and accumulate gradients, use bf16-mixed, checkpoint the activations, or shard the model

Example:
    loader: {batch_size: 512}
    machine: {gpu_memory_gib: 8}
"""

from __future__ import annotations

from preflight._core.finding import Finding
from preflight._core.words import agree, counted, sentence, size
from preflight._rules.rule import NotApplicable, Rule, Skip
from preflight._rules.system._retained import retained_finding
from preflight._stages import evidence
from preflight._stages.fitting import Remedy

RULE = Rule(__name__, needs=evidence.PeakKnown)


@RULE.check(evidence.JobBuilt)
def _applies(built: evidence.JobBuilt) -> None:
    device = built.device
    if not (device.is_cuda or device.capacity() or built.job.settings.machine.gpu_memory_gib):
        raise NotApplicable("the device is not cuda, and machine.gpu_memory_gib is not set")


@RULE.check(evidence.PeakKnown)
def _too_large(known: evidence.PeakKnown) -> Finding | None:
    if known.verdict is None:
        raise Skip(f"the peak of {size(known.peak)} leaves out {' and '.join(known.uncounted)}")
    if known.verdict == "fits":
        return None
    step = "A validation step" if known.split_name == "val" else "A step"
    step += f" on a batch of {known.batch_size:,}" if known.batch_size else ""
    where = f" on each of {known.ranks:,} GPUs" if known.ranks > 1 else ""
    message = (
        f"{step} peaks at about {size(known.peak)}{where}, and the GPU has {size(known.capacity)}: {known.verdict}."
    )
    severity = "error" if known.verdict == "does not fit" else "warning"
    fix = _fix(known)
    if count := len(known.outliers):
        are = f"{counted(count, 'sample')} {agree(count, 'is', 'are')}"
        message += f" {are} far larger than the rest, and that batch holds the largest."
        fix = f"truncate or drop {agree(count, 'that sample', 'those samples')}; or {fix}"
    return RULE.finding(severity, message, fix, known.outliers, split=known.split_name)


@RULE.check(evidence.OutOfMemory)
def _ran_out(out: evidence.OutOfMemory) -> Finding:
    what = f"A step on a batch of {out.batch_size:,}" if out.batch_size else "The model itself"
    message = f"{what} runs out of memory on {out.device}."
    return RULE.finding("error", message, _smaller_batch(out.most_fitting), split=out.split_name)


@RULE.explain(evidence.StepFailed)
def _script_ran_out(failed: evidence.StepFailed) -> Finding | None:
    if failed.cause != "memory":
        return None
    return RULE.finding("error", f"A step runs out of memory: {sentence(failed.failure)}", failure=failed.failure)


@RULE.explain(evidence.GraphsRetained)
def _piles_up(kept: evidence.GraphsRetained) -> Finding | None:
    return retained_finding(RULE, kept) if kept.on_gpu else None


def _fix(known: evidence.PeakKnown) -> str:
    if known.remedies is None:
        return RULE.remedy
    if not known.remedies:
        return _smaller_batch(0)
    lacking = f". These peaks leave out {' and '.join(known.uncounted)}" if known.uncounted else ""
    return "; or ".join(f"{_in_words(each, known)} ({size(each.peak)})" for each in known.remedies) + lacking


def _in_words(remedy: Remedy, known: evidence.PeakKnown) -> str:
    changes = []
    if remedy.batch_size and known.split_name == "val":
        changes.append(f"lower validation's batch_size to {remedy.batch_size:,}")
    elif remedy.batch_size:
        changes.append(f"lower batch_size to {remedy.batch_size:,} and accumulate {remedy.accumulation:,} batches")
    if remedy.precision:
        changes.append(f"use {remedy.precision}")
    if remedy.checkpoints:
        changes.append("checkpoint the activations of each block")
    if remedy.sharding:
        changes.append(f"shard with {remedy.sharding} over {remedy.ranks:,} GPUs")
    return ", and ".join(changes)


def _smaller_batch(most: int | None) -> str:
    if most == 0:
        return "no batch size fits: shard the model, freeze most of it, checkpoint the activations or use a larger GPU"
    return RULE.remedy if most is None else f"lower batch_size to {most:,} and accumulate gradients"
