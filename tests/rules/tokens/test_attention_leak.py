import copy
import functools

import numpy as np
import pytest
import torch
from rule_cases import assert_cannot_run, assert_guilty, assert_innocent
from support import Net, assert_clean, only
from token_cases import (
    PAD,
    WORDS,
    Attending,
    check_classifier,
    check_language,
    collate,
    healthy,
    padded,
    stream,
    without_tokens,
)
from torch import nn
from torch.nn import functional

from preflight._targets.rows import find_padding
from preflight._targets.vocabulary import Specials

SNAPSHOT = """
    warning: The model is asked for the next token, and can see it: its outputs move by ...% of their size when only
        later tokens change.
    effect: it learns to copy its targets, and cannot generate
    fix: pass a causal mask, or is_causal=True; make recurrent layers one-way, and pad convolutions on the left
"""


def warning(report):
    return only(report, "attention-leak", "warning").message


def test_guilty_no_causal_mask():
    assert_guilty(check_language(model=Attending(None)), "attention-leak", SNAPSHOT)


def test_innocent_a_causal_model():
    assert_innocent(healthy(), "attention-leak")


def test_cannot_run_without_tokens():
    assert_cannot_run(without_tokens(), "attention-leak", "not-applicable", "the model embeds no sequence of tokens")


@pytest.mark.parametrize("is_two_way", [False, True])
def test_a_recurrent_model_that_takes_time_first(is_two_way):
    layers = {"embed": nn.Embedding(WORDS, 8), "gru": nn.GRU(8, 8, bidirectional=is_two_way)}
    model = Net(
        lambda net, x: net.head(net.gru(net.embed(x))[0].flatten(0, 1)),
        head=nn.Linear(8 + 8 * is_two_way, WORDS),
        **layers,
    )

    def step(model, ids):
        return functional.cross_entropy(model(ids[:-1]), ids[1:].flatten(), ignore_index=PAD)

    report = check_language(None, model, lambda rows: padded(rows).T, step)
    assert [each.code for each in report.findings] == ["attention-leak"] * is_two_way, str(report)


def test_a_prefix_may_see_itself():
    class Prefix(Attending):
        def forward(self, ids, *_):
            steps, x = torch.arange(ids.shape[1]), self.embed(ids)
            return self.head(self.attention(x, x, x, attn_mask=(steps[None] > steps[:, None]) & (steps >= 5))[0])

    model = Prefix()
    del model.place, model.norm
    after_the_prefix = functools.partial(
        collate, labels=lambda ids, mask: ids.masked_fill(mask.cumsum(1) * mask < 6, -100)
    )
    assert_innocent(check_language(None, model, after_the_prefix), "attention-leak")


def packed(rows):
    ids, positions = torch.tensor([sum(rows, [])]), torch.cat([torch.arange(len(row)) for row in rows])[None]
    return {"ids": ids, "positions": positions, "wanted": ids.masked_fill(positions == 0, -100)}


def other_documents(steps, positions):
    documents = (positions == 0).cumsum(1)
    return documents[:, None] != documents[..., None]


def test_packed_documents():
    assert "the documents see each other" in warning(check_language(collate_fn=packed, batch_size=4))
    assert_innocent(check_language(None, Attending(other_documents), packed, batch_size=4), "attention-leak")


def test_a_streams_documents_may_see_each_other():
    assert_innocent(check_language(stream()), "attention-leak")


def test_padding_that_attention_or_a_mean_takes_in():
    assert "depends on its padding" in warning(check_classifier(lambda x, mask: x[:, 0], passes_mask=False))
    assert "depends on its padding" in warning(check_classifier(lambda x, mask: x.mean(1)))
    assert_clean(check_classifier(lambda x, mask: (x * mask[..., None]).sum(1) / mask.sum(1, keepdim=True)))


def test_padding_on_the_left_shifts_learnt_positions():
    assert "shifts the positions" in warning(check_classifier(lambda x, mask: x[:, -1], "left", hidden="future"))


@pytest.mark.parametrize("options", [{"precision": "bf16-mixed"}, {"device": "cuda", "simulate": "always"}])
def test_it_holds_in_half_precision_and_on_a_gpu(options):
    assert_innocent(check_language(**options), "attention-leak")
    assert "can see it" in warning(check_language(model=Attending(None), **options))


def test_the_probes_leave_no_trace(monkeypatch):
    monkeypatch.setattr("preflight._session.shield.can_fork", lambda splits: False)
    model = Attending(None)
    before, state = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    assert "can see it" in warning(check_language(model=model))
    assert all(torch.equal(before[name], value) for name, value in model.state_dict().items())
    assert all(layer.training for layer in model.modules()) and torch.equal(state, torch.get_rng_state())


def test_a_token_that_one_row_begins_with_twice_is_no_padding():
    tokens = np.arange(3, 35).reshape(4, 8)
    tokens[0, :2] = 1
    assert find_padding(tokens, [], Specials())[1] is None
