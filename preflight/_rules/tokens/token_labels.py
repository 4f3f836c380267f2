"""A language model is supervised on the wrong tokens, or on none.

Why it matters: the loss falls as usual, and the finished model never stops, repeats padding or has learnt nothing.
Found by: reading from one step's gradient what each output is asked for, and then collating the whole training set.
Not reported: masked models' rows that are empty by chance, windows of a stream, and one pad that serves as an end.
Fix: look at a row with `preflight show`, and correct its labels

Example:
    tokenizer.pad_token = tokenizer.eos_token
    DataCollatorForLanguageModeling(tokenizer, mlm=False)  # ignores all padding, and so every end token
"""

from __future__ import annotations

import contextlib
import math

import numpy as np

from preflight._core.errors import BatchUnavailable
from preflight._core.finding import Finding
from preflight._core.words import agree, share_of
from preflight._data.batches import Batches
from preflight._rules.rule import NotApplicable, Rule, Skip
from preflight._rules.tokens._token_targets import rows_of, token_targets_of
from preflight._stages import evidence
from preflight._targets.arrays import arrays_of
from preflight._targets.endings import commonest
from preflight._targets.layout import field_without_targets

RULE = Rule(__name__, needs=evidence.TokensCounted)

_NEARLY_ALL = 0.9  # of a masked model's rows: even rows of three tokens are not empty so often by chance
_NOTABLE_PADDING = 0.05  # of the targets
_MANY_HIDDEN = 0.1  # of the rows. Fewer may be conversations that end with the user's turn
_MANY_CUT = 0.3  # of the rows. To cut off the longest tenth is common practice
_LEAST_ROWS = 8  # for a share of them to mean something
_NEVER_STOPS = "the model never learns to stop, so generation runs on to its limit"
_NO_TARGET = "check the marker or the mask that selects the targets, and raise the maximum length or drop these samples"


@RULE.check(evidence.Taught)
def _shift(taught: evidence.Taught) -> Finding | None:
    offset, attention = token_targets_of(taught).offset, taught.attention
    if offset == 2:
        message = "The targets are shifted twice: each output is asked for the token after the next."
        fix = "shift in one place. Transformers' models shift `labels` themselves, so pass a copy of input_ids"
        return RULE.finding("warning", message, fix, effect="the loss falls, and generation skips every other token")
    # An autoencoder reads the whole row, and a backward model what follows. Only a causal one just copies.
    if offset is not None and offset <= 0 and attention and attention.future == 0 and attention.past:
        what = "are not shifted: each output is asked for its own input"
        what = "are shifted the wrong way: each output is asked for the token before it" if offset else what
        fix = "compare the outputs without the last position with the tokens without the first"
        effect = "the model learns to copy, so the loss falls to zero and generation repeats itself"
        return RULE.finding("warning", f"The targets {what}.", fix, effect=effect)
    return None


@RULE.check(evidence.TokensCounted)
def _equal_pairs(counted: evidence.TokensCounted) -> Finding | None:
    samples, total = counted.tally.equal_pairs, counted.tally.samples
    is_of_preferences = counted.predicts_next or (counted.layout is not None and counted.layout.partner is not None)
    if not samples or (len(samples) == total and not is_of_preferences):  # two views of one text are meant
        return None
    message = f"In {share_of(len(samples), total)} the two sequences of the pair are the same, as the model gets them."
    fix = "drop the pairs that tie, and check that truncation does not cut off where the replies differ"
    return RULE.finding("warning", message, fix, samples, effect="they have no gradient, and count as failures")


@RULE.check(evidence.TokensCounted)
def _no_targets(counted: evidence.TokensCounted) -> Finding | None:
    if not counted.has_targets:
        if counted.tally.has_pairs:
            return None
        if counted.token_targets and counted.token_targets.reads_each_position:
            raise Skip("the targets of the step are in no field of the batch, or there are none", is_listed=False)
        raise NotApplicable("the targets are not tokens")
    rows, samples = counted.tally.rows, counted.tally.without_targets
    is_empty = (rows["targets"] == 0) & (rows["length"] > 1)
    if not is_empty.any() or (not counted.predicts_next and is_empty.mean() < _NEARLY_ALL):
        return None
    if samples and counted.split.excluded.issuperset(samples):
        return None  # each has failed a step, and has been reported
    count = len(samples) or int(is_empty.sum())
    what = share_of(count, counted.tally.samples) if samples else rows_of(count, len(rows))
    message = f"{what[0].upper()}{what[1:]} {agree(count, 'has', 'have')} no supervised token."
    longest = rows["length"].max()
    fix = _NO_TARGET
    if (rows["length"][is_empty] == longest).all() and (rows["length"] < longest).any():
        message += f" Each is {longest:,} tokens long, the most of any, so truncation has cut its targets off."
        fix = "raise the maximum length, shorten the prompt and not the answer, or drop these samples"
    elif is_empty.all():
        fix = "check the marker or the mask that selects the targets: a marker's ids may differ in context"
    loss = (
        counted.token_targets.lookup.call.loss
        if counted.token_targets and not counted.token_targets.has_gradient
        else None
    )
    if loss is not None and not math.isfinite(loss):
        return RULE.finding(
            "error", message, fix, samples, field=counted.target_field, effect="the loss is NaN, and nothing is learnt"
        )
    effect = "nothing is learnt from them, and a batch of only such rows has a loss of NaN or 0"
    return RULE.finding("warning", message, fix, samples, field=counted.target_field, effect=effect)


@RULE.check(evidence.TokensCounted)
def _supervised_padding(counted: evidence.TokensCounted) -> Finding | None:
    rows = counted.tally.rows
    padded, total = (int(rows[name].sum(dtype=np.int64)) for name in ("padded_targets", "targets"))
    if padded <= _NOTABLE_PADDING * total:
        return None
    message = f"{padded / total:.0%} of the supervised tokens are padding."
    fix = "set the labels to -100, or the loss's ignore_index, wherever the row is padded"
    effect = "the loss looks better than the model is, and the real tokens get that much less of the gradient"
    # Without a step, a loss that ignores the pad cannot be told from one that does not.
    return RULE.finding(
        "warning" if counted.token_targets else "info", message, fix, field=counted.target_field, effect=effect
    )


@RULE.check(evidence.TokensCounted)
def _no_end(counted: evidence.TokensCounted) -> Finding | None:
    endings, rows, specials = counted.endings, counted.tally.rows, counted.vocabulary.specials
    if endings is None or len(rows) < _LEAST_ROWS:
        return None
    name = "" if endings.token is None else counted.vocabulary.name(endings.token)
    is_the_pad = endings.token is not None and endings.token in (counted.tally.pad, specials.pad)
    is_surely_the_end = specials.is_sure or is_the_pad or endings.token in specials.ends
    if endings.hidden >= _MANY_HIDDEN * len(rows) and endings.hidden > endings.taught and is_surely_the_end:
        where = f"in {rows_of(endings.hidden, len(rows))}" if endings.taught else "in any row"
        message, fix = f"The end token, {name}, is not a target {where}", "include it in the labels"
        if is_the_pad:
            message += ": it is also the pad token, and is ignored with the padding"
            fix = "give padding a token of its own, or ignore the labels by position and not by the token's id"
        return RULE.finding("warning", message + ".", fix, field=counted.target_field, effect=_NEVER_STOPS)
    supervised = rows[rows["targets"] > 0]
    cut = endings.cut - int(((rows["targets"] == 0) & (rows["length"] == endings.longest)).sum())  # those are named
    if counted.cut_share is not None and cut >= _MANY_CUT * len(rows):
        what = rows_of(cut, len(rows))
        message = f"{what[0].upper()}{what[1:]} are cut off at {endings.longest:,} tokens, before their end token."
        fix = "raise the maximum length, or drop or split the long samples"
        effect = "the model learns to stop only on short texts" if endings.taught else _NEVER_STOPS
        return RULE.finding("warning", message, fix, field=counted.target_field, effect=effect)
    are_texts = (
        len(supervised) >= _LEAST_ROWS
        and np.ptp(supervised["targets"])
        and (rows["length"] < endings.longest).mean() > _MANY_HIDDEN
    )
    if specials.is_sure and specials.ends and not endings.taught and are_texts:
        message = f"The end token, {name}, is not a target in any row: the texts do not end with it."
        fix = "append tokenizer.eos_token to each text" + (
            ", and give padding a token of its own" if is_the_pad else ""
        )
        return RULE.finding("warning", message, fix, field=counted.target_field, effect=_NEVER_STOPS)
    return None


@RULE.check(evidence.TokensCounted)
def _another_end(counted: evidence.TokensCounted) -> Finding | None:
    rows, vocabulary, endings = counted.tally.rows, counted.vocabulary, counted.endings
    if endings is None or not vocabulary.stops or rows["ends_taught"].any() or endings.hidden:
        return None
    last, specials = commonest(rows["last_target"][rows["targets"] > 0]), vocabulary.specials
    if last is None or last not in specials.marks or last in (*vocabulary.stops, *specials.ends, specials.pad):
        return None
    message = (
        f"The rows end with {vocabulary.name(last)}, and generation stops only at "
        f"{vocabulary.name(vocabulary.stops[0])}, which is not a target in any row."
    )
    fix = "make the template's end of a turn the eos_token of the tokenizer, and of the model's generation_config"
    return RULE.finding("warning", message, fix, field=counted.target_field, effect=_NEVER_STOPS)


@RULE.refine(evidence.StepFailed)
def _mean_over_no_targets(failed: evidence.StepFailed, finding: Finding) -> Finding | None:
    fault = failed.fault
    if failed.cause != "nonfinite" or failed.diagnosis.nonfinite_fields or not fault.batch:
        return None
    with contextlib.suppress(BatchUnavailable):
        if field := field_without_targets(arrays_of(Batches(failed.split).form(fault.batch, fault.seed).batch)):
            what = "No batch that was tried has a" if fault.scope == "always" else "A batch can have no"
            message = f"{what} supervised token, and its loss, a mean over nothing, is NaN."
            return RULE.adopt(finding, message=message, fix=_NO_TARGET, field=field)
    return None
