import subprocess
import sys

import pytest
import torch
from scripts import check_script
from support import RARE, Samples, assert_clean, features, loader, only, rarely, row, skipped, write
from torch import nn
from torch.nn import functional as F

import preflight

L = pytest.importorskip("lightning")
pytestmark = [
    pytest.mark.heavy,
    pytest.mark.filterwarnings("ignore:.*(num_workers|shuffling enabled|training batches|GPU available)"),
]


class Classifier(L.LightningModule):
    def __init__(self):
        super().__init__()
        import torchmetrics

        self.net = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.Dropout(), nn.Linear(16, 3))
        self.seen = torchmetrics.SumMetric()

    def on_train_epoch_start(self):
        self.losses = []

    def on_after_batch_transfer(self, batch, dataloader_idx):
        return {"x": batch[0], "y": batch[1]}

    def training_step(self, batch, batch_idx):
        loss = F.cross_entropy(self.net(batch["x"]), batch["y"])
        self.losses.append(loss.detach())
        self.seen.update(len(batch["y"]))
        self.log("loss", loss, on_epoch=True, batch_size=16)
        self.logger.log_metrics({"direct": 1.0})
        return loss

    def validation_step(self, batch):
        self.log("val", F.cross_entropy(self.net(batch["x"]), batch["y"]), batch_size=16)

    def configure_optimizers(self):
        optimizer = torch.optim.AdamW(self.parameters())
        return [optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)]


class ByHand(Classifier):
    def __init__(self):
        super().__init__()
        self.automatic_optimization = False

    def training_step(self, batch, batch_idx):
        for optimizer in self.optimizers():
            self.toggle_optimizer(optimizer)
            self.manual_backward(super().training_step(batch, batch_idx))
            optimizer.step(), optimizer.zero_grad()
            self.untoggle_optimizer(optimizer)

    def configure_optimizers(self):
        return [torch.optim.Adam(part.parameters()) for part in (self.net[:2], self.net[2:])]


def fit(kind, folder, checked, dataset=None, **options):
    from preflight.integrations.lightning import PreflightCallback

    L.seed_everything(0)
    model, callbacks, logger = kind(), [PreflightCallback()] * checked, L.pytorch.loggers.CSVLogger(folder, version=0)
    quiet = {"enable_checkpointing": False, "enable_progress_bar": False, "enable_model_summary": False}
    trainer = L.Trainer(accelerator="cpu", max_epochs=2, logger=logger, callbacks=callbacks, **quiet, **options)
    train = loader(dataset or Samples(lambda i: (features(i) + torch.rand(8), i % 3)), persistent_workers=True)
    trainer.fit(model, train, loader(Samples(lambda i: row(i + 500), 32), shuffle=False, num_workers=0))
    logged = (folder / "lightning_logs" / "version_0" / "metrics.csv").read_text()
    return model, (logged, trainer.global_step, model.seen.compute().item()), callbacks


@pytest.mark.parametrize(
    ("kind", "precision"), [(Classifier, "32-true"), (Classifier, "bf16-mixed"), (ByHand, "32-true")]
)
def test_weights_logs_and_metrics_are_the_same(tmp_path, kind, precision):
    plain, plain_logs, _ = fit(kind, tmp_path / "plain", False, precision=precision)
    checked, logs, (callback,) = fit(kind, tmp_path / "checked", True, precision=precision)
    assert_clean(callback.report)
    assert [split["stepped"] for split in callback.report.to_dict()["coverage"].values()] == [160, 32]
    assert logs == plain_logs
    assert all(torch.equal(value, checked.state_dict()[name]) for name, value in plain.state_dict().items())


def test_it_stops_on_a_rare_sample_and_names_it(tmp_path):
    with pytest.raises(preflight.PreflightError) as raised:
        fit(Classifier, tmp_path, True, rarely(lambda i: (features(i), 3)))
    assert only(raised.value.report, "index-range").samples == RARE


class Reliant(Classifier):
    def on_train_batch_start(self, batch, batch_idx):
        self.scale = 1.0

    def configure_callbacks(self):
        return Annealing()

    def training_step(self, batch, batch_idx):
        loss = super().training_step(batch, batch_idx) * self.scale * self.weight
        self.trainer.should_stop = len(self.losses) > 12 and self.trainer.callback_metrics["loss"] > 0
        return loss if batch_idx else None


class Annealing(L.Callback):
    epochs = 0

    def on_train_epoch_start(self, trainer, module):
        self.epochs += 1
        module.weight = 1 / self.epochs


@pytest.mark.filterwarnings("ignore:`training_step` returned `None`")
def test_a_step_that_relies_on_hooks_and_on_the_trainer(tmp_path):
    (_, plain_logs, _), (_, logs, (callback,)) = fit(Reliant, tmp_path / "a", False), fit(Reliant, tmp_path / "b", True)
    assert_clean(callback.report)
    assert logs == plain_logs and "backward" not in skipped(callback.report)


@pytest.mark.parametrize("ending", [lambda self, loss: {"los": loss}, lambda self, loss: self.log("v", loss.repeat(2))])
def test_what_lightning_itself_refuses(tmp_path, ending):
    class Wrong(Classifier):
        def training_step(self, batch, batch_idx):
            return ending(self, super().training_step(batch, batch_idx))

    with pytest.raises(preflight.PreflightError, match="forward-error"):
        fit(Wrong, tmp_path, True)


def test_a_module_in_a_config_needs_no_step_or_optimizer(tmp_path):
    pipeline = """
        import lightning, torch
        def data():
            labels = torch.arange(99) % 2 + (torch.arange(99) == 42) * 2
            return torch.utils.data.TensorDataset(torch.randn(99, 4), labels)
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.fc = torch.nn.Linear(4, 2)
            def training_step(self, batch, batch_idx):
                logits = self.fc(batch[0]) + torch.zeros(2, device=self.device)
                self.log("rate", self.optimizers().param_groups[0]["lr"] * self.current_epoch)
                return {"loss": torch.nn.functional.cross_entropy(logits, batch[1])}
            def configure_optimizers(self):
                optimizer = torch.optim.SGD(self.parameters(), lr=0.1)
                steps = self.trainer.estimated_stepping_batches
                return [optimizer], [torch.optim.lr_scheduler.OneCycleLR(optimizer, 1, steps)]
        """
    config = "{dataset: {_target_: 'pipeline.py:data'}, model: {_target_: 'pipeline.py:Model'}, device: cuda}"
    report = preflight.run(write(tmp_path, pipeline_py=pipeline, job_yaml=config))
    assert only(report, "index-range").samples == [42] and "optimizer" not in skipped(report)


class SharpnessAware(torch.optim.SGD):
    def step(self, closure=None):
        closure()
        self.zero_grad()
        closure()
        assert all(parameter.grad is not None for parameter in self.param_groups[0]["params"])
        super().step()


class Staged(Classifier):
    def on_after_batch_transfer(self, batch, dataloader_idx):
        assert self.trainer.training == self.training
        return super().on_after_batch_transfer(batch, dataloader_idx)

    def configure_optimizers(self):
        return SharpnessAware(self.parameters())


def test_closures_stages_and_validation_in_a_later_epoch(tmp_path):
    *_, (callback,) = fit(Staged, tmp_path, True, check_val_every_n_epoch=2, num_sanity_val_steps=0)
    assert_clean(callback.report)
    assert not {"step", "optimizer"} & skipped(callback.report).keys()
    assert callback.report.to_dict()["coverage"]["val"]["stepped"] == 32


def test_a_batch_hook_that_raises_is_reported(tmp_path):
    class Broken(Classifier):
        def on_train_batch_start(self, batch, batch_idx):
            return batch["image"]

    with pytest.raises(preflight.PreflightError, match="KeyError"):
        fit(Broken, tmp_path, True)


def test_a_script_whose_epochs_are_shortened_still_validates_after_each(tmp_path):
    script = """
        import time, lightning, torch
        from torch.utils.data import DataLoader, TensorDataset
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.fc, self.validated_after = torch.nn.Linear(4, 2), []
            def training_step(self, batch, batch_idx):
                time.sleep(0.05)
                return torch.nn.functional.cross_entropy(self.fc(batch[0]), batch[1])
            def validation_step(self, batch, batch_idx):
                self.fc(batch[0])
                self.validated_after.append(self.trainer.fit_loop.epoch_loop.total_batch_idx + 1)
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        x = torch.randn(1608, 4)
        train, val = (DataLoader(TensorDataset(part, (part[:, 0] > 0).long()), 8) for part in x.split(1600))
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=6, num_sanity_val_steps=0, **quiet)
        trainer.fit(model := Model(), train, val)
        assert model.validated_after == [200, 400, 600, 800, 1000, 1200], model.validated_after
        """
    report = check_script(tmp_path, script, budget_s=30, real_steps=3)
    plan = report.to_dict()["script"]
    assert report.ok and plan["finished"] and plan["jumped_steps"], str(report)


def test_the_callback_imports_with_only_pytorch_lightning():
    script = """if True:
        import random, sys
        sys.modules["lightning"], state = None, random.getstate()
        from preflight.integrations.lightning import PreflightCallback
        assert PreflightCallback.__base__.__module__.startswith("pytorch_lightning") and random.getstate() == state
        """
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, timeout=200)
    assert done.returncode == 0, done.stderr


@pytest.mark.heavy
def test_an_epoch_between_two_trials_of_a_script_that_cannot_be_forked_is_no_hang(tmp_path):
    script = """
        import time, lightning, torch
        from torch.utils.data import DataLoader, TensorDataset
        import preflight._stages.script.loaders as loaders
        loaders.Loaders._can_fork = lambda self: False  # as on a GPU
        class Model(lightning.LightningModule):
            def __init__(self):
                super().__init__()
                self.fc = torch.nn.Linear(4, 2)
                self.fc.forward = lambda x, forward=self.fc.forward: time.sleep(0.05) or forward(x)
            def training_step(self, batch, batch_idx):
                return torch.nn.functional.cross_entropy(self.fc(batch[0]), batch[1])
            def validation_step(self, batch, batch_idx):
                self.fc(batch[0])
            def configure_optimizers(self):
                return torch.optim.SGD(self.parameters(), lr=0.1)
        x = torch.randn(4008, 4)
        train, val = (DataLoader(TensorDataset(part, (part[:, 0] > 0).long()), 8) for part in x.split(4000))
        quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False}
        lightning.Trainer(accelerator="cpu", max_epochs=2, num_sanity_val_steps=0, **quiet).fit(Model(), train, val)
        """
    report = check_script(tmp_path, script, real_steps=3, deadline_s=600)
    assert report.ok and "its loop has left that loader" in str(report), str(report)
