"""The first of each event that goes by a count is run, however early a slow machine begins to jump."""

import pytest
from scripts import check_script, line_of, loop
from support import assert_clean, loud

pytestmark = pytest.mark.heavy

# So small a budget is spent at once, as the usual one is on a machine that is far too slow.
HURRIED = {"budget_s": 1, "deadline_s": 300, "real_steps": 3}
LONG = "train = DataLoader(TensorDataset(x[:200].repeat(100, 1), y[:200].repeat(100)), 2, shuffle=True); step = 0"
ENUMERATED = "inputs, targets in train", "index, (inputs, targets) in enumerate(train)"
LOOPS = {
    "an interval": ((), "step += 1\nif step % 25_000 == 0: {}", 25_000),
    "an attribute": ((), "model.step += 1\nif model.step == 31_000: {}", 31_000),
    "a limit that moves on": ((), "step += 1\nif step >= due: due += 7000; {}", 7000),
    "a distance": ((), "step += 1\nif 26_000 <= step - last: last = step; {}", 26_000),
    "a count that was restored": ((), "restored += 1\nif restored % 25_000 == 0: {}", 24_000),
    "enumerate": (ENUMERATED, "if (index + 1) % 3000 == 0: {}", 3000),
}
TRAINER = """
    import torch, transformers
    class Model(torch.nn.Linear):
        def forward(self, x, labels):
            scores = super().forward(x)
            return {{"loss": torch.nn.functional.cross_entropy(scores, labels), "logits": scores}}
    rows = [{{"x": x, "labels": int(x[0] > 0)}} for x in torch.randn(2032, 4)]
    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            for _ in range(10**6):
                yield from rows[32:]
    args = transformers.TrainingArguments(
        "out", per_device_train_batch_size=2, gradient_accumulation_steps=4, eval_strategy="steps", eval_steps=9000,
        save_steps=9000, max_steps=20_000, load_best_model_at_end=True, metric_for_best_model="{metric}",
        report_to=[], use_cpu=True, disable_tqdm=True,
    )
    trainer = transformers.Trainer(
        Model(4, 2), args, train_dataset={data}, eval_dataset=rows[:32], compute_metrics=lambda _: {{"accuracy": 0.5}}
    )
    trainer.train()
    assert trainer.state.global_step == 20_000
"""
LIGHTNING = """
    import lightning, torch
    from torch.utils.data import DataLoader, TensorDataset
    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.fc = torch.nn.Linear(4, 2)
        def training_step(self, batch, index):
            return torch.nn.functional.cross_entropy(self.fc(batch[0]), batch[1])
        def validation_step(self, batch, index):
            self.log("loss", torch.nn.functional.cross_entropy(self.fc(batch[0]), batch[1]))
        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), lr=0.1)
    x = torch.randn(100_008, 4)
    train, val = (DataLoader(TensorDataset(part, (part[:, 0] > 0).long()), 2) for part in x.split(100_000))
    callbacks = [lightning.pytorch.callbacks.EarlyStopping("{metric}")]
    callbacks.append(lightning.pytorch.callbacks.ModelCheckpoint(every_n_train_steps=17_000))
    lightning.Trainer(
        accelerator="cpu", max_steps=20_000, accumulate_grad_batches=2, val_check_interval=30_000, callbacks=callbacks,
        num_sanity_val_steps=0, logger=False, enable_progress_bar=False,
    ).fit(Model(), train, val)
"""


def check_loop(folder, kind, event):
    changes, step, _ = LOOPS[kind]
    script = loop(
        *changes, before=f"{LONG}; model.step, due, last, restored = 0, 7000, 0, 1000", step=step.format(event)
    )
    return check_script(folder, script, **HURRIED)


@pytest.mark.parametrize("kind", LOOPS)
def test_a_fault_in_a_rare_branch_is_met(tmp_path, kind):
    [finding] = loud(check_loop(tmp_path, kind, "print(model.wieght)"))
    assert (finding.source, finding.step) == (line_of(tmp_path, "wieght"), LOOPS[kind][2])


@pytest.mark.parametrize("kind", LOOPS)
def test_without_it_the_rest_is_jumped(tmp_path, kind):
    assert_clean(report := check_loop(tmp_path, kind, "print(loss)"))
    script = report.to_dict()["script"]
    assert script["steps"] == 40_000 and script["jumped_steps"] > 35_000


def test_a_failure_that_may_come_of_a_jump_is_confirmed_without_one(tmp_path):
    [finding] = loud(check_loop(tmp_path, "a limit that moves on", "torch.cat([loss, loss])"))
    assert (finding.severity, finding.step) == ("error", 7000)


def test_one_that_does_come_of_a_jump_is_no_finding(tmp_path):
    step = "step += 1; losses.append(0)\nif step % 5000 == 0: torch.tensor(losses).view(step)"
    report = check_script(tmp_path, loop(before=f"{LONG}; losses = []", step=step), **HURRIED)
    assert not loud(report) and "a second run did not repeat" in str(report)


def test_a_second_loader_of_the_loop_leaves_out_as_much_as_the_first(tmp_path):
    both = "inputs, targets in train", "_, (inputs, targets) in zip(other, train)"
    before = f"{LONG}; other = DataLoader(range(10_000))"
    script = loop(*both, before=before, step="step += 1\nif step % 25_000 == 0: print(loss)")
    assert check_script(tmp_path, script, **HURRIED).to_dict()["script"]["steps"] == 40_000


def test_the_rates_of_a_scheduler_that_was_left_behind_are_not_called_the_runs(tmp_path):
    before = f"{LONG}; scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, 40_000)"
    script = loop(before=before, step="scheduler.step(); step += 1\nif step >= 40_000: break")
    assert_clean(report := check_script(tmp_path, script, **HURRIED))
    assert "in the steps that ran" in str(report) and not report.to_dict()["script"]["has_true_rates"]


def test_a_jump_does_not_pass_the_scripts_last_step(tmp_path):
    script = loop(before=LONG, step="step += 1\nif step >= 15_000: sys.exit()")
    assert_clean(report := check_script(tmp_path, script, **HURRIED))
    assert report.to_dict()["script"]["steps"] == 15_000


def test_a_count_that_times_nothing_is_left_alone(tmp_path):
    drawn = "import numpy; numpy.stack([range(step), losses])"
    script = loop(before=f"{LONG}; losses = []", step="step += 1; losses.append(loss.item())", after=drawn)
    assert_clean(check_script(tmp_path, script, **HURRIED))


@pytest.mark.parametrize("data", ["rows[32:] * 50", "Stream()"])
def test_the_trainer_evaluates_and_saves_and_stops_at_its_steps(tmp_path, data):
    pytest.importorskip("transformers")
    assert_clean(report := check_script(tmp_path, TRAINER.format(metric="accuracy", data=data), **HURRIED))
    script = report.to_dict()["script"]
    assert script["steps"] == 20_000 and script["jumped_steps"] > 19_000
    assert script["validations"][0] == script["checkpoints"][0] == 9000


def test_the_trainer_lacks_its_metric_at_the_first_evaluation(tmp_path):
    pytest.importorskip("transformers")
    [finding] = loud(check_script(tmp_path, TRAINER.format(metric="f1", data="rows[32:] * 50"), **HURRIED))
    assert (finding.severity, finding.step) == ("error", 9000) and "eval_f1" in finding.message


def test_lightning_validates_and_saves_and_stops_at_its_steps(tmp_path):
    pytest.importorskip("lightning")
    assert_clean(report := check_script(tmp_path, LIGHTNING.format(metric="loss"), **HURRIED))
    script = report.to_dict()["script"]
    assert (script["steps"], script["validations"], script["checkpoints"]) == (20_000, [15_000], [17_000])
    assert script["jumped_steps"] > 19_000


def test_lightning_lacks_its_metric_at_the_first_validation(tmp_path):
    pytest.importorskip("lightning")
    [finding] = loud(check_script(tmp_path, LIGHTNING.format(metric="val_loss"), **HURRIED))
    assert (finding.severity, finding.step) == ("error", 15_000) and "val_loss" in finding.message


def test_a_metric_that_the_script_logs_at_a_jumped_step_is_not_said_to_be_missing(tmp_path):
    pytest.importorskip("lightning")
    step = "def training_step(self, batch, index):"
    script = LIGHTNING.format(metric="rare").replace("30_000", "1000")
    script = script.replace(step, f"{step}\n            if index % 1000 == 900: self.log('rare', 1.0)")
    report = check_script(tmp_path, script, **HURRIED)
    assert not loud(report) and "a second run did not repeat" in str(report)


def test_a_numbered_checkpoint_far_into_the_run_is_resumed_from(tmp_path):
    load = "if sys.argv[1:]: weights, state, step = torch.load(sys.argv[1])"
    load += "; model.load_state_dict(weights); optimizer.load_state_dict(state)"
    save = "if step % 900_000 == 0: torch.save([model.state_dict(), optimizer.state_dict(), step], f'step_{step}.pt')"
    step = f"step += 1\n{save}\nif step >= 10**6: sys.exit()"
    script = loop("range(4)", "range(100)", before=f"{LONG}\n{load}", step=step)
    assert_clean(report := check_script(tmp_path, script, resume_args=["step_900000.pt"], **HURRIED))
    assert report.to_dict()["script"]["cut_at"] == 900_000
