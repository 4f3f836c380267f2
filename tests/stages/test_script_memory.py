"""A script's memory on the simulated GPU."""

import pytest
from scripts import check_script
from support import assert_clean, only, skipped

pytestmark = pytest.mark.heavy

WIDTH, MIB = 2**12, 2**20
WEIGHTS = 4 * (8 * WIDTH + WIDTH + 3 * WIDTH + 3)
SCRIPT = f"""
import copy, torch
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader

torch.set_num_threads(1)
def rows(count, longest):
    return [(torch.randn(longest if i == count - 1 else 4, 8), i % 3) for i in range(count)]
def pad(samples):
    return nn.utils.rnn.pad_sequence([x for x, _ in samples], True), torch.tensor([y for _, y in samples])
train = DataLoader(rows(128, 4), 16, collate_fn=pad)
val = DataLoader(rows(32, 4), 16, collate_fn=pad)
device = "cuda"
model = nn.Sequential(nn.Linear(8, {WIDTH}), nn.ReLU(), nn.Linear({WIDTH}, 3)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
# more
for x, y in train:
    F.cross_entropy(model(x.to(device)).mean(1), y.to(device)).backward()
    optimizer.step()
    optimizer.zero_grad()
model.eval()
with torch.no_grad():
    for x, y in val:
        model(x.to(device)).cpu()
"""
ACTIVATION = 16 * 4 * WIDTH * 4  # of one ordinary batch


def check(folder, *changes, machine=None, **checks):
    text = SCRIPT
    for old, new in zip(changes[::2], changes[1::2], strict=True):
        assert old in text
        text = text.replace(old, new)
    report = check_script(folder, text, device="cuda", simulate="always", machine=machine or {}, **checks)
    return report, report.to_dict()["memory"]


def test_all_that_is_on_the_gpu_is_counted_and_nothing_else(tmp_path):
    more = "table = torch.zeros(2**18).cuda(); back = table.cpu(); host = torch.zeros(2**22) + 1"
    report, memory = check(tmp_path, "# more", more, machine={"gpu_memory_gib": 1}, real_steps=3)
    assert_clean(report)
    assert memory["verdict"] == "fits" and not memory["uncounted"] and memory["max_batch_size"] > 16
    expected = {"parameters": WEIGHTS, "optimizer_state": 2 * WEIGHTS, "activations": 3 * ACTIVATION}
    assert {name: memory["parts"][name] for name in expected} == pytest.approx(expected, rel=0.02)
    assert memory["parts"]["other_tensors"] == MIB


def test_a_long_sample_that_no_real_step_met_does_not_fit(tmp_path):
    changes = "rows(128, 4)", "rows(128, 64)", "rows(32, 4)", "rows(32, 5)"
    report, memory = check(tmp_path, *changes, machine={"gpu_memory_gib": 0.03}, real_steps=3)
    assert memory["parts"]["activations"] == pytest.approx(3 * 16 * ACTIVATION, rel=0.02)
    assert "lower batch_size to 8 and accumulate 2 batches" in only(report, "device-memory").fix


def test_validation_runs_beside_the_optimizers_state(tmp_path):
    changes = "rows(32, 4), 16", "rows(256, 4), 256"
    report, memory = check(tmp_path, *changes, machine={"gpu_memory_gib": 0.02}, real_steps=3)
    assert only(report, "device-memory").split == "val"
    assert memory["parts"]["optimizer_state"] == pytest.approx(2 * WEIGHTS, rel=0.02)
    assert memory["parts"]["activations"] == pytest.approx(2 * 16 * ACTIVATION, rel=0.02)


def test_a_run_that_stops_short_of_its_update_is_not_said_to_fit(tmp_path):
    report, memory = check(tmp_path, "optimizer.step()", "input()", machine={"gpu_memory_gib": 1})
    assert memory["verdict"] is None and "an optimizer's state" in skipped(report)["device-memory"]


def test_a_step_that_outgrows_this_machine_is_counted_to_its_end(tmp_path):
    huge = "optimizer.step(); held = [torch.empty(2**28, device=device) for _ in range(2**8)]"
    report, memory = check(tmp_path, "optimizer.step()", huge, machine={"gpu_memory_gib": 80}, real_steps=3)
    assert only(report, "device-memory") and memory["peak_bytes"] > 2**38 and report.to_dict()["script"]["finished"]


FRAMEWORKS = {
    "lightning": """
        import torch, lightning
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.fc = torch.nn.Linear(8, 3)
            def training_step(self, batch, _):
                assert (scores := self.fc(batch[0])).is_cuda and scores.dtype == torch.bfloat16
                return torch.nn.functional.cross_entropy(scores, batch[1])
            def configure_optimizers(self):
                return torch.optim.AdamW(self.parameters())
        data = torch.utils.data.TensorDataset(torch.randn(48, 8), torch.arange(48) % 3)
        trainer = lightning.Trainer(accelerator="gpu", precision="bf16-mixed", max_epochs=1, logger=False)
        trainer.fit(Model(), torch.utils.data.DataLoader(data, 16))
        """,
    "transformers": """
        import torch, transformers as T
        sizes = dict(hidden_size=32, intermediate_size=64, num_hidden_layers=1, num_attention_heads=2, vocab_size=64)
        T.LlamaForCausalLM(T.LlamaConfig(**sizes)).save_pretrained("weights")
        model = T.AutoModelForCausalLM.from_pretrained("weights", device_map="auto")
        assert model.lm_head.weight.is_cuda
        rows = [{"input_ids": row, "labels": row} for row in torch.arange(3, 19) + torch.arange(16)[:, None]]
        arguments = T.TrainingArguments("out", num_train_epochs=2, report_to=[], bf16=True)
        T.Trainer(model, arguments, train_dataset=rows).train()
        """,
}


@pytest.mark.parametrize("name", FRAMEWORKS)
def test_a_framework_finds_the_simulated_gpu(tmp_path, name):
    pytest.importorskip(name)
    report = check_script(tmp_path, FRAMEWORKS[name], device="cuda", simulate="always", machine={"gpu_memory_gib": 1})
    assert report.ok and report.to_dict()["script"]["finished"], str(report)
    assert report.to_dict()["memory"]["verdict"] == "fits"
