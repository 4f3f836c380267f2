"""An empty dataset, no batches, an epoch that never ends, or a `__len__` or a sampler that reaches past the data.

Why it matters: training makes no step, stays in its first epoch, or crashes when it first reaches the missing index.
Found by: comparing the sampler's indices with the length, and seeing that only the last samples fail. An epoch never
    ends if neither the stream's `__iter__` nor the script's loop over it has a way out.
Not reported: an endless stream that the loop leaves by itself, and a sampler that leaves samples out or repeats them.
Fix: make `__len__` and the sampler agree with the data

Example:
    self.paths = glob("images/*.jpg")  # the files end in .JPG
"""

from __future__ import annotations

from collections.abc import Iterator

from preflight._core.failure import Failure
from preflight._core.finding import Finding
from preflight._core.words import counted, sentence
from preflight._data.batches import Batches
from preflight._data.records import ReadFault
from preflight._data.split import Split
from preflight._rules.rule import Rule
from preflight._stages import evidence

RULE = Rule(__name__, needs=evidence.Scanned)


@RULE.explain(evidence.BuildFailed)
def _built_empty(failed: evidence.BuildFailed) -> Finding | None:
    return _empty_dataset(failed.split_name or "train", failed.empty_dataset) if failed.empty_dataset else None


@RULE.explain(evidence.ReadFailed)
def _ends_early(failed: evidence.ReadFailed) -> Finding | None:
    fault, split = failed.fault, failed.split
    return _length_past_data(split, fault.samples, fault.failure) if _is_tail(fault, split) else None


@RULE.explain(evidence.NeverEnds)
def _never_ends(endless: evidence.NeverEnds) -> Finding:
    stream, count = endless.stream, endless.stream.stated_batches
    message = f"{stream.dataset} never runs out, since its loop at {stream.loop_line} has no way out"
    message += f": it goes on past its length of {counted(count, 'batch', 'batches')}." if count else "."
    fix = f"loop over itertools.islice(loader, {'len(loader)' if count else 'steps'}), or give the stream an end"
    effect = "this pass over the loader never ends, so what follows it, such as validation and saving, never runs"
    return RULE.finding("error", message, fix, failure=endless.failure, effect=effect)


@RULE.check(evidence.Scanned)
def _after_the_scan(scanned: evidence.Scanned) -> Iterator[Finding]:
    split = scanned.split
    if split.is_stream and split.plan.length == 0:
        yield _empty_dataset(split.name, split.dataset_name)
    if beyond := split.plan.past_end:
        formed = Batches(split).form(beyond[-1:], 0)
        if formed.failure and formed.stage == "read":  # some datasets wrap around
            yield _sampler_past_end(split, formed.failure)


@RULE.check(evidence.StreamDivided)
def _streams_epochs(divided: evidence.StreamDivided) -> Iterator[Finding]:
    split, lengths = divided.split, divided.lengths
    has_one_iterator = not split.workers or split.loader.persistent_workers
    if has_one_iterator and not all(part.repeats for part in divided.parts):
        message = f"{_name(split)} gives samples once: its second pass is empty, so later epochs have no batch."
        yield RULE.finding("warning", message, "open the file, or make the generator, inside __iter__")
    if len(lengths) == len(divided.parts) and max(lengths) < (split.plan.batch_size if split.loader.drop_last else 1):
        yield _no_batch(split)


def _empty_dataset(split: str, name: str) -> Finding:
    fix = (
        f"check the path, the file pattern (its extension and letter case) and any filter in {name}. "
        "A relative path starts at the config's folder."
    )
    return RULE.finding("error", f"{name} is empty: it has no samples.", fix, split=split)


@RULE.check(evidence.Planned)
def _bad_plan(planned: evidence.Planned) -> Finding | None:
    split = planned.split
    plan = split.plan
    if plan.failure:
        message = f"Taking the length of {_name(split)}, or drawing from the sampler, fails: {sentence(plan.failure)}"
        return RULE.finding("error", message, "correct `__len__`, or the sampler", failure=plan.failure)
    if plan.length == 0:
        return _empty_dataset(split.name, _name(split))
    if plan.batch_count == 0:
        return _no_batch(split)
    return None


def _no_batch(split: Split) -> Finding:
    message = f"The loader gives no batch from {counted(split.plan.length or 0, 'sample')}."
    if split.loader.drop_last:
        message += f" drop_last drops any batch smaller than {split.loader.batch_size}."
        return RULE.finding("error", message, "lower batch_size, or turn drop_last off")
    return RULE.finding("error", message, "correct the sampler, or the stream, which yields nothing")


def _sampler_past_end(split: Split, failure: Failure) -> Finding:
    beyond = split.plan.past_end
    message = (
        f"The sampler can ask for {counted(len(beyond), 'index', 'indices')} ({beyond[0]:,} to {beyond[-1]:,}) that "
        f"{_name(split)}, of length {split.plan.length:,}, does not have: {sentence(failure)}"
    )
    fix = "build the sampler's weights or indices from this very dataset, after any split or filter"
    return RULE.finding("error", message, fix, failure=failure)


def _length_past_data(split: Split, samples: list[int], failure: Failure) -> Finding:
    first = min(samples)
    message = f"__len__ says {split.plan.length:,}, but every read from index {first:,} on fails: {sentence(failure)}"
    fix = f"make {_name(split)}.__len__ count what __getitem__ can reach, which is about {first:,}"
    return RULE.finding("error", message, fix, samples, failure)


def _name(split: Split) -> str:
    """A length is the outermost dataset's."""
    return type(split.loader.dataset).__name__


def _is_tail(fault: ReadFault, split: Split) -> bool:
    failure, length = fault.failure, split.plan.length
    past_end = failure.what in ("IndexError", "StopIteration") or (
        failure.what == "KeyError" and failure.text.isdecimal()
    )
    if split.is_stream or not fault.samples or not past_end or length is None or not split.records.described:
        return False
    return (
        split.plan.ids is None
        and max(fault.samples) == length - 1
        and min(fault.samples) > split.records.indices().max()
    )
