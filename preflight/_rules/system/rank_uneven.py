"""Distributed ranks get different numbers of batches, or the same samples.

Why it matters: the job hangs at the end of an epoch, or more GPUs bring no more data.
Found by: comparing the ranks' loaders in a real group, or playing each rank of `machine.world_size` in turn.
Not reported: the few samples that DistributedSampler repeats to even the ranks out, and the validation split.
Fix: use a DistributedSampler, or give each rank its own part of the data and the same number of batches

Example:
    files = all_files[rank::world_size]  # 10 files among 4 ranks
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator

from preflight._core.finding import Finding
from preflight._core.words import listed
from preflight._ranks.group import world_size
from preflight._rules.loop._ranks import replicas_of
from preflight._rules.rule import NotApplicable, Rule, Skip
from preflight._stages import evidence
from preflight._stages.rank_shards import shared_between

RULE = Rule(__name__, needs=(evidence.Looped, evidence.RanksCompared))

_REPEATED = "the ranks repeat each other's work"
_FOR_A_SCRIPT = "pass a DistributedSampler, or give each rank its own part of a stream, or a seed of its own"


@RULE.check(evidence.JobBuilt)
def _applies(built: evidence.JobBuilt) -> None:
    if built.job.ranks == 1 and world_size() == 1 and not built.job.is_script:
        raise NotApplicable("there is one rank")


@RULE.check(evidence.Looped)
def _compare_a_scripts(looped: evidence.Looped) -> Finding | None:
    """A script's loop may end before its loader does, so unequal counts are left to show as a `rank-mismatch`."""
    if not looped.job.is_script:
        return None
    if looped.split.name != "train":
        raise NotApplicable("only the training data is compared")
    first, *others = replicas_of(looped.run)
    if not first.has_ddp:
        raise Skip("no model is wrapped in DDP, so the ranks may be meant to share their batches", is_listed=False)
    for rank, other in enumerate(others, 1):
        if other.batches == first.batches and len(set(first.batches)) > 1:
            message = f"Ranks 0 and {rank} get the same samples: their first {len(first.batches)} batches are equal."
            return RULE.finding("warning", message, _FOR_A_SCRIPT, split="train", effect=_REPEATED)
    return None


@RULE.check(evidence.RanksCompared)
def _compare(compared: evidence.RanksCompared) -> Iterator[Finding]:
    job, shards, train = compared.job, compared.shards, compared.split
    counts = {shard.rank: shard.batch_count for shard in shards if shard.batch_count is not None}
    if len(set(counts.values())) > 1:
        yield _unequal_counts(counts)
    for first, second in itertools.pairwise(sorted(shards, key=lambda shard: shard.rank)):
        if shared := shared_between(first, second, job.ranks):
            # torchrun may be there only to divide the scan of a job that will train in one process.
            if not (first.knows_ranks or job.borrowed or job.settings.machine.world_size):
                raise Skip("the loader has no sampler for ranks, and machine.world_size is not set")
            certain = first.knows_ranks or job.divided_by == "user"
            yield _same_samples(first.rank, second.rank, shared, len(first.samples), train.is_stream, certain)
            break
    if len(counts) < len(shards):
        raise Skip("some ranks' batches could not be counted to their end")


def _unequal_counts(counts: dict[int, int]) -> Finding:
    ordered = sorted(counts.items(), key=lambda item: item[1])
    shown = sorted(ordered if len(ordered) <= 6 else ordered[:3] + ordered[-3:])
    message = (
        f"The ranks get different numbers of batches: {listed([f'{n:,} on rank {rank}' for rank, n in shown], 6)}."
    )
    effect = f"after step {ordered[0][1]:,} the others wait for rank {ordered[0][0]} until the collective times out"
    fix = "cut every rank to the same number of batches. Under DDP's Join context, ignore this rule."
    return RULE.finding("error", message, fix, split="train", effect=effect)


def _same_samples(first: int, second: int, shared: int, compared: int, is_stream: bool, certain: bool) -> Finding:
    message = f"Ranks {first} and {second} get the same samples: {shared:,} of {compared:,} compared."
    fix = "pass a DistributedSampler, with one seed on all the ranks"
    if is_stream:
        fix = "give each rank its own part in __iter__, by torch.distributed.get_rank() and get_world_size()"
    if not certain:
        message += " The config names no sampler: this is harmless if the training code adds one, as Lightning does."
    return RULE.finding("warning" if certain else "info", message, fix, split="train", effect=_REPEATED)
