"""The rules for tokens, from a config and from both callbacks."""

import json

import pytest
import torch
from support import cli, loader, only, write
from token_cases import END, PAD, START, WORDS, Attending, Collator, Tokenizer, collate, next_token, padded, texts

pytestmark = pytest.mark.heavy

PIPELINE = """
    import torch
    from torch import nn

    class WordTokenizer:
        def encode(self, text):
            return [int(word[1:]) for word in text.split()]
        def decode(self, ids):
            return " ".join(f"<w{each}>" for each in ids)

    class Answers(torch.utils.data.Dataset):
        tokenizer = WordTokenizer()
        def __len__(self):
            return 24
        def __getitem__(self, index):
            ids = (torch.arange(8) * 7 + index) % 20
            return {"input_ids": ids, "labels": ids.masked_fill(torch.arange(8) < (8 if index == 5 else 6), -100)}

    def bigrams():
        return nn.Sequential(nn.Embedding(20, 8), nn.Linear(8, 20))

    def step(model, batch):
        return nn.functional.cross_entropy(model(batch["input_ids"])[:, :-1].transpose(1, 2), batch["labels"][:, 1:])
"""
CONFIG = """
    dataset: {_target_: pipeline.py:Answers}
    loader: {batch_size: 8, num_workers: 0}
    model: {_target_: pipeline.py:bigrams}
    step: pipeline.py:step
"""


def test_a_config_is_checked_and_its_rows_are_shown(tmp_path):
    write(tmp_path, pipeline_py=PIPELINE, job_yaml=CONFIG)
    cli("run", "job.yaml", "--json", "report.json", "--html", "report.html", cwd=tmp_path)
    findings = json.loads((tmp_path / "report.json").read_text())["findings"]
    assert [(each["code"], each["samples"]) for each in findings] == [("token-labels", [5])]
    assert "<mark>&lt;w" in (tmp_path / "report.html").read_text()
    assert "<w15> [[<w2> <w9>]]" in cli("show", "job.yaml", 0, cwd=tmp_path).stdout


@pytest.mark.filterwarnings("ignore:.*(num_workers|training batches|GPU available)")
def test_lightnings_callback():
    lightning = pytest.importorskip("lightning")
    from preflight.integrations.lightning import PreflightCallback

    class Writer(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.net = Attending(None)

        def training_step(self, batch):
            return next_token(self.net, batch)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters())

    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
    trainer = lightning.Trainer(max_steps=1, accelerator="cpu", callbacks=[callback := PreflightCallback()], **quiet)
    trainer.fit(Writer(), loader(texts(), num_workers=0, collate_fn=collate))
    assert "can see it" in only(callback.report, "attention-leak", "warning").message


def test_the_trainers_callback(tmp_path):
    transformers = pytest.importorskip("transformers")
    from preflight.integrations.transformers import PreflightCallback

    # Accelerate 1.1 shares an earlier test's unfinished loader, and so a second tokenizer, with every later Trainer.
    pytest.importorskip("accelerate.state").GradientState._reset_state()

    def without_ends(rows):
        ids = padded(rows)
        return {"input_ids": ids, "labels": ids.masked_fill((ids == PAD) | (ids == END), -100)}

    config = transformers.GPT2Config(
        vocab_size=WORDS, n_embd=16, n_layer=1, n_head=1, bos_token_id=START, eos_token_id=END
    )
    options = {"report_to": "none", "save_strategy": "no", "remove_unused_columns": False, "use_cpu": True}
    transformers.Trainer(
        transformers.GPT2LMHeadModel(config),
        transformers.TrainingArguments(str(tmp_path), max_steps=1, **options),
        Collator(Tokenizer(), without_ends),
        texts(),
        callbacks=[callback := PreflightCallback()],
    ).train()
    assert "'</s>' (id 2), is not a target" in only(callback.report, "token-labels", "warning").message
