import functools
import types

import pytest
import torch
from rule_cases import assert_cannot_run, assert_guilty, assert_innocent, data_only, scan
from support import assert_clean, only
from token_cases import (
    END,
    PAD,
    START,
    WORDS,
    Attending,
    Collator,
    Tokenizer,
    check_language,
    collate,
    healthy,
    next_token,
    padded,
    stream,
    text,
    texts,
    without_tokens,
)
from torch.nn import functional

from preflight._core import budget

SNAPSHOT = """
    warning: The end token, '</s>' (id 2), is not a target in any row: it is also the pad token, and is ignored with
        the padding.
    effect: the model never learns to stop, so generation runs on to its limit
    fix: give padding a token of its own, or ignore the labels by position and not by the token's id
"""
LONG = [5, 20, 41]


def by_id(rows):
    ids = padded(rows, END)
    return {"ids": ids, "wanted": ids.masked_fill(ids == END, -100)}


def warning(report):
    return only(report, "token-labels", "warning")


def test_guilty_the_end_token_is_ignored_with_the_padding():
    finding = assert_guilty(check_language(collate_fn=Collator(Tokenizer(END), by_id)), "token-labels", SNAPSHOT)
    assert finding.field == "wanted"


def test_innocent_an_ordinary_job():
    assert_innocent(healthy(), "token-labels")


def test_cannot_run_without_tokens():
    assert_cannot_run(without_tokens(), "token-labels", "not-applicable", "the model embeds no sequence of tokens")
    assert_cannot_run(data_only(), "token-labels", "skipped", "no model")


def test_what_was_counted_is_judged_though_the_time_then_runs_out(monkeypatch):
    def run_out(*_):
        raise budget.OutOfTime

    monkeypatch.setattr("preflight._engine.generated.sweep", run_out)
    assert "also the pad token" in warning(check_language(collate_fn=by_id)).message


def test_a_hidden_end_shows_without_a_tokenizer():
    assert "also the pad token" in warning(check_language(collate_fn=by_id)).message


def test_the_end_may_be_the_pad_where_a_mask_tells_them_apart():
    assert_clean(check_language(collate_fn=Collator(Tokenizer(END), functools.partial(collate, pad=END))))


def test_texts_without_an_end():
    rows = texts(lambda index: text(index, end=()))
    assert "do not end with it" in warning(check_language(rows, collate_fn=Collator(Tokenizer()))).message
    assert_clean(check_language(rows))  # nothing says that there is such a token


@pytest.mark.parametrize("collate_fn", [collate, Collator(Tokenizer())])
def test_truncation_cuts_most_ends_off(collate_fn):
    report = check_language(texts(lambda index: text(index)[:11], 96), collate_fn=collate_fn)
    assert "cut off at 11 tokens" in warning(report).message
    assert report.to_dict()["tokens"]["cut_off"] == pytest.approx(sum(len(text(i)) > 11 for i in range(96)) / 96)


def test_a_few_cut_rows_and_a_streams_windows_are_healthy():
    assert_clean(check_language(texts(lambda index: text(index)[:15]), collate_fn=Collator(Tokenizer())))
    assert_clean(check_language(stream(6), collate_fn=Collator(Tokenizer())))


def prompted(index):
    """Return a row whose first tokens are a prompt, which in a few rows leaves no room for the answer."""
    ids = (text(index) * 3)[:20] if index in LONG else text(index)
    return {"input_ids": ids, "labels": [-100] * 20 if index in LONG else [-100] * 3 + ids[3:]}


def collate_prompted(rows):
    rows = sorted(rows, key=lambda row: len(row["input_ids"]))
    return collate([row["input_ids"] for row in rows]) | {"wanted": padded([row["labels"] for row in rows], -100)}


def test_rows_without_targets_are_named_though_the_collator_sorts():
    finding = warning(check_language(texts(prompted), collate_fn=collate_prompted))
    assert finding.samples == LONG and "truncation has cut its targets off" in finding.message


def test_they_are_an_error_where_the_loss_is_nan():
    report = check_language(texts(prompted), collate_fn=collate_prompted, batch_size=1)
    assert only(report, "token-labels").samples == LONG


def test_no_row_has_a_target():
    nothing = functools.partial(collate, labels=lambda ids, mask: torch.full_like(ids, -100))
    assert (
        "No batch that was tried has a supervised token"
        in only(check_language(collate_fn=nothing), "token-labels").message
    )


def test_without_a_model_the_usual_names_are_read():
    def collate_by_name(rows):
        return {name: padded([row[name] for row in rows], pad) for name, pad in (("input_ids", PAD), ("labels", -100))}

    assert warning(scan(texts(prompted), collate_fn=collate_by_name)).samples == LONG


def test_supervised_padding():
    report = check_language(collate_fn=functools.partial(collate, labels=lambda ids, mask: ids.clone()))
    assert "of the supervised tokens are padding" in warning(report).message


@pytest.mark.parametrize("how", ["ignore_index", "weights"])
def test_the_step_may_leave_the_padding_out_itself(how):
    def step(model, batch):
        logits, wanted = model(batch["ids"][:, :-1]).transpose(1, 2), batch["ids"][:, 1:]
        if how == "ignore_index":
            return functional.cross_entropy(logits, wanted, ignore_index=PAD)
        return -(logits.log_softmax(1).gather(1, wanted[:, None])[:, 0] * batch["mask"][:, 1:]).mean()

    report = check_language(step=step)
    assert_innocent(report, "token-labels")
    assert report.to_dict()["tokens"]["rows"] == 64


def test_targets_shifted_twice():
    def shifting(rows):
        return {"ids": padded(rows)[:, :-1], "wanted": padded(rows)[:, 1:]}

    assert "shifted twice" in warning(check_language(stream(), collate_fn=shifting)).message


def test_targets_that_are_not_shifted_unless_the_model_is_an_autoencoder():
    unshifted = functools.partial(next_token, shift=0)
    assert "not shifted" in warning(check_language(step=unshifted)).message
    assert_clean(check_language(model=Attending(None), step=unshifted))


def test_a_masked_model_has_empty_rows_by_chance():
    def masking(rows):
        batch = collate(rows)
        chosen = (torch.rand(batch["ids"].shape) < 0.15) & (batch["ids"] > END)
        return batch | {
            "ids": batch["ids"].masked_fill(chosen, START),
            "wanted": batch["ids"].masked_fill(~chosen, -100),
        }

    report = check_language(None, Attending(None), masking, functools.partial(next_token, shift=0), 16)
    assert_innocent(report, "token-labels")


@pytest.mark.parametrize("joined", [True, False])
def test_preference_pairs_that_are_the_same(joined):
    def collate_pairs(pairs):
        good, bad = zip(*pairs, strict=True)
        return {"both": padded(good + bad)} if joined else {"good": padded(good), "bad": padded(bad)}

    def step(model, batch):
        def score(ids):
            return (model(ids)[:, :-1].log_softmax(2).gather(2, ids[:, 1:, None])[..., 0] * (ids[:, 1:] != PAD)).sum(1)

        good, bad = score(batch["both"]).chunk(2) if joined else (score(batch["good"]), score(batch["bad"]))
        return -functional.logsigmoid(0.1 * (good - bad)).mean()

    pairs = texts(lambda index: (text(index), text(index if index in LONG else index + 100)))
    assert warning(check_language(pairs, collate_fn=collate_pairs, step=step)).samples == LONG


def test_the_report_gives_the_shares_and_the_first_loss():
    tokens = healthy().to_dict()["tokens"]
    lengths = list(map(len, texts()))
    assert tokens["supervised"] * tokens["positions"] == pytest.approx(sum(lengths) - len(lengths))
    assert (1 - tokens["padded"]) * tokens["positions"] == pytest.approx(sum(lengths))
    assert (tokens["classes"], tokens["cut_off"]) == (WORDS, 0) and 3 < tokens["first_loss"] < 4
    assert "a blind guess has ln 30 = 3.40" in str(healthy())
    assert tokens["example"][0] == {"text": "<s> ", "supervised": False} and tokens["example"][1]["supervised"]


def test_a_rows_text_stays_text():
    report = check_language(collate_fn=Collator(Tokenizer(word="<b>\x1b[2J\n{}")))
    page = report._repr_html_()
    assert "\x1b" not in str(report) + page
    assert "&lt;mark&gt;&amp;lt;b&amp;gt;" in page


@pytest.mark.parametrize("stops_there", [False, True])
def test_a_template_that_ends_a_turn_with_a_token_of_its_own(stops_there):
    end_of_turn, tokenizer, model = WORDS - 1, Tokenizer(), Attending()
    tokenizer.all_special_ids += (end_of_turn,)
    model.generation_config = types.SimpleNamespace(eos_token_id=[END, end_of_turn] if stops_there else END)
    report = check_language(texts(lambda index: text(index, end=[end_of_turn])), model, Collator(tokenizer))
    if stops_there:
        assert_clean(report)
    else:
        assert "generation stops only at '</s>'" in warning(report).message
